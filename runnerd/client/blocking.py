"""The client for code that may block. One can be shared between threads."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from runnerd.client.connections import Address, Connections, receive
from runnerd.client.exchange import Context, Exchange, OnEvent, RunOptions
from runnerd.client.host_skills import Asked, HostSkills
from runnerd.contract.messages import (
    Cancelled,
    Chunk,
    DaemonStatus,
    Event,
    Explanation,
    FileList,
    Installed,
    LiveStatus,
    LoadedSkill,
    Pending,
    Pruned,
    Removed,
    RunList,
    RunResult,
    RunStatus,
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
        while self._exchange.events or not self._exchange.answered:
            if not self._exchange.events:
                self._exchange.feed(receive(self._sock))
            elif isinstance(event := self._exchange.events.popleft(), Event):
                return event
            elif not self._exchange.answered:
                self._serve(event)
        raise StopIteration

    def _serve(self, asked: Asked) -> None:
        """On the caller's own thread, where its database session is."""
        try:
            line = asked.answer(asked.start(self._exchange.host_skills))
        except Exception as error:
            line = asked.failure(error)
        self._send(line)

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

    @overload
    def run(
        self, skill: str, *, detach: Literal[False] = False, on_event: OnEvent = None, **options: Unpack[RunOptions]
    ) -> RunResult: ...

    @overload
    def run(
        self, skill: str, *, detach: bool, on_event: OnEvent = None, **options: Unpack[RunOptions]
    ) -> RunResult | Pending: ...

    def run(
        self, skill: str, *, detach: bool = False, on_event: OnEvent = None, **options: Unpack[RunOptions]
    ) -> RunResult | Pending:
        """A run that fails, is killed or is rejected is a result too; only a malformed call raises."""
        return self._call(RunResult, "run", {"skill": skill, "detach": detach or None, **options}, on_event)

    def stream(self, skill: str, **options: Unpack[RunOptions]) -> RunStream:
        return RunStream(self._connections, Exchange("run", {"skill": skill, **options}))

    def explain(self, skill: str, **options: Unpack[RunOptions]) -> Explanation:
        """The mounts, limits and variable names that this run would get."""
        return self._call(Explanation, "explain", {"skill": skill, **options})

    def cancel(self, run_id: str, *, context: Context | None = None) -> bool:
        """False if the run was over already."""
        return self._call(Cancelled, "cancel", {"run_id": run_id, "context": context}).cancelled

    def get_run(
        self, run_id: str, *, wait: bool | float = False, context: Context | None = None
    ) -> RunResult | Pending:
        """`wait` is True, or the seconds to wait for the result."""
        return self._call(RunResult, "runs.get", {"run_id": run_id, "wait": wait, "context": context})

    def attach(
        self,
        run_id: str,
        *,
        after_seq: int = 0,
        follow: bool = True,
        host_skills: HostSkills | None = None,
        on_event: OnEvent = None,
        context: Context | None = None,
    ) -> RunResult | Pending:
        """Replay a run's events, and follow it to its result. Leaving early doesn't cancel it."""
        params = {"run_id": run_id, "after_seq": after_seq, "follow": follow, "context": context}
        return self._call(RunResult, "runs.attach", params | {"host_skills": host_skills}, on_event)

    def list_runs(
        self,
        *,
        skill: str | None = None,
        status: RunStatus | LiveStatus | None = None,
        limit: int | None = None,
        cursor: str | None = None,
        context: Context | None = None,
    ) -> RunList:
        """Audit records, the newest first."""
        params = {"skill": skill, "status": status, "limit": limit, "cursor": cursor, "context": context}
        return self._call(RunList, "runs.list", params)

    def prune(
        self,
        *,
        runs_days: float | None = None,
        environments_days: float | None = None,
        workspaces_days: float | None = None,
        dry_run: bool = False,
    ) -> Pruned:
        """Remove what is older than these ages. Workspaces go only if theirs is given."""
        ages = {"runs_days": runs_days, "environments_days": environments_days, "workspaces_days": workspaces_days}
        return self._call(Pruned, "prune", {**ages, "dry_run": dry_run})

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

    def install_skill(self, skill: str, *, context: Context | None = None, on_event: OnEvent = None) -> Installed:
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
        on_event: OnEvent = None,
    ) -> _T:
        exchange = Exchange(method, params)
        with RunStream(self._connections, exchange) as events:
            for event in events:
                if on_event:
                    on_event(event)
        return exchange.result(shape)
