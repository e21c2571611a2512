"""The client for code that may block. One can be shared between threads."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, Self, TypeVar, Unpack

from runnerd.client.connections import Address, Connections
from runnerd.client.exchange import CHUNK, Context, Exchange, RunOptions
from runnerd.contract.messages import (
    Cancelled,
    Chunk,
    DaemonStatus,
    Event,
    Explanation,
    FileList,
    Installed,
    LoadedSkill,
    Removed,
    RunResult,
    SkillList,
    Written,
)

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

    def cancel(self, run_id: str, *, context: Context | None = None) -> bool:
        """False if the run was over already."""
        return self._call(Cancelled, "cancel", {"run_id": run_id, "context": context}).cancelled

    def status(self) -> DaemonStatus:
        return self._call(DaemonStatus, "status", {})

    def list_skills(
        self,
        *,
        context: Context | None = None,
        query: str | None = None,
        format: Literal["openai", "anthropic"] | None = None,
        limit: int | None = None,
    ) -> SkillList:
        params = {"context": context, "query": query, "format": format, "limit": limit}
        return self._call(SkillList, "skills.list", params)

    def load_skill(self, skill: str, *, context: Context | None = None, file: str | None = None) -> LoadedSkill:
        return self._call(LoadedSkill, "skills.load", {"skill": skill, "context": context, "file": file})

    def install_skill(
        self, skill: str, *, context: Context | None = None, on_event: Callable[[Event], object] | None = None
    ) -> Installed:
        """Check a skill that is in the catalogue, and build its packages ahead of its first run."""
        return self._call(Installed, "skills.install", {"skill": skill, "context": context}, on_event)

    def list_files(self, context: Context, path: str = "") -> FileList:
        return self._call(FileList, "workspace.list", {"context": context, "path": path})

    def read_file(self, context: Context, path: str, *, offset: int = 0, length: int | None = None) -> Chunk:
        params = {"context": context, "path": path, "offset": offset, "length": length}
        return self._call(Chunk, "workspace.read", params)

    def write_file(self, context: Context, path: str, data: bytes, *, offset: int = 0) -> Written:
        """Offset 0 begins the file anew. One call carries up to 8 MiB."""
        params = {"context": context, "path": path, "data": data, "offset": offset}
        return self._call(Written, "workspace.write", params)

    def remove_file(self, context: Context, path: str) -> bool:
        """A file or a folder; "." is the whole workspace, with its skills' homes."""
        return (self._call(Removed, "workspace.remove", {"context": context, "path": path})).removed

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
