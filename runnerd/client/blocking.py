"""The client for code that may block. One can be shared between threads."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self, TypeVar, Unpack

from runnerd.client.connections import Address, Connections
from runnerd.client.exchange import CHUNK, Exchange, RunOptions
from runnerd.contract.messages import Cancelled, DaemonStatus, Event, Explanation, RunResult

_T = TypeVar("_T")


class RunStream:
    """A run's events, then its `result`. Leaving the `with` block early cancels the run."""

    def __init__(self, connections: Connections, exchange: Exchange) -> None:
        self._connections = connections
        self._exchange = exchange

    def __enter__(self) -> Self:
        self._sock = self._connections.take()
        try:
            self._send(self._exchange.request)
        except BaseException:
            self._sock.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._exchange.answered and self._exchange.reusable:
            self._connections.give_back(self._sock)
        else:
            self._sock.close()

    def __iter__(self) -> Iterator[Event]:
        return self

    def __next__(self) -> Event:
        while not self._exchange.events:
            if self._exchange.answered:
                raise StopIteration
            data = b""
            with suppress(ConnectionError):
                data = self._sock.recv(CHUNK)
            self._exchange.feed(data)
        return self._exchange.events.popleft()

    @property
    def run_id(self) -> str | None:
        """Known from the first event on."""
        return self._exchange.run_id

    @property
    def result(self) -> RunResult:
        return self._exchange.result(RunResult)

    def cancel(self) -> None:
        """Cancel the run. Its last events and its result still come."""
        self._send(self._exchange.cancellation())

    def _send(self, line: bytes) -> None:
        with suppress(ConnectionError):  # reading will find out why
            self._sock.sendall(line)


class Client:
    def __init__(self, socket_path: Address = None) -> None:
        """By default $RUNNERD_SOCKET, this user's daemon, or the system's. Connects at the first call."""
        self._connections = Connections(socket_path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connections.close()

    def run(
        self, skill: str, *, on_event: Callable[[Event], object] | None = None, **options: Unpack[RunOptions]
    ) -> RunResult:
        """A run that fails, is killed or is rejected is a result too; only a malformed call raises."""
        return self._call(RunResult, "run", {"skill": skill, **options}, on_event)

    def stream(self, skill: str, **options: Unpack[RunOptions]) -> RunStream:
        return RunStream(self._connections, Exchange("run", {"skill": skill, **options}))

    def explain(self, skill: str, **options: Unpack[RunOptions]) -> Explanation:
        """The mounts, limits and variable names that this run would get."""
        return self._call(Explanation, "explain", {"skill": skill, **options})

    def cancel(self, run_id: str, *, context: Mapping[str, Any] | None = None) -> bool:
        """False if the run was over already."""
        return self._call(Cancelled, "cancel", {"run_id": run_id, "context": context}).cancelled

    def status(self) -> DaemonStatus:
        return self._call(DaemonStatus, "status", {})

    def _call(
        self,
        shape: type[_T],
        method: str,
        params: Mapping[str, Any],
        on_event: Callable[[Event], object] | None = None,
    ) -> _T:
        exchange = Exchange(method, params)
        with RunStream(self._connections, exchange) as events:
            for event in events:
                if on_event:
                    on_event(event)
        return exchange.result(shape)
