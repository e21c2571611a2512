"""The client for asyncio and trio. One can be shared between tasks."""

import math
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import suppress
from typing import Any, Literal, Self, TypeVar, Unpack, overload

import anyio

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


class AsyncRunStream:
    """A run's events, then its `result`. Leaving the `async with` block early cancels the run."""

    def __init__(self, connections: Connections, exchange: Exchange) -> None:
        self._connections = connections
        self._exchange = exchange
        self._sending = anyio.Lock(fast_acquire=True)
        self._serving = anyio.create_task_group() if exchange.host_skills else None

    async def __aenter__(self) -> Self:
        self._sock = self._connections.take()
        self._sock.setblocking(False)
        try:
            await self._send(self._exchange.request)
        except BaseException:
            self._sock.close()
            raise
        if self._serving:
            await self._serving.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._serving:
                if not self._exchange.answered:  # else a skill could cut a function short, by ending when it likes
                    self._serving.cancel_scope.cancel()
                await self._serving.__aexit__(None, None, None)  # the block's own exception stays out of a group
        finally:
            if self._exchange.answered and self._exchange.reusable:
                self._connections.give_back(self._sock)
            else:
                self._sock.close()

    def __aiter__(self) -> AsyncIterator[Event]:
        return self

    async def __anext__(self) -> Event:
        while self._exchange.events or not self._exchange.answered:
            if not self._exchange.events:
                await anyio.wait_readable(self._sock)
                with suppress(BlockingIOError):
                    self._exchange.feed(receive(self._sock))
            elif isinstance(event := self._exchange.events.popleft(), Event):
                return event
            elif self._serving and not self._exchange.answered:
                self._serving.start_soon(self._serve, event)
        raise StopAsyncIteration

    async def _serve(self, asked: Asked) -> None:
        line = b""  # past its time, the daemon no longer waits
        with anyio.move_on_after(asked.call.timeout_sec):
            try:
                value = asked.start(self._exchange.host_skills)
                line = asked.answer(await value if isinstance(value, Awaitable) else value)
            except (Exception, anyio.get_cancelled_exc_class()) as error:
                if not isinstance(error, Exception) and anyio.current_effective_deadline() == -math.inf:
                    raise
                line = asked.failure(error)  # also where only something that it waited for was cancelled
        if not self._exchange.answered:
            await self._send(line)

    @property
    def run_id(self) -> str | None:
        """Known from the first event on."""
        return self._exchange.run_id

    @property
    def result(self) -> RunResult:
        return self._exchange.result(RunResult)

    async def cancel(self) -> None:
        """Cancel the run. Its last events and its result still come."""
        await self._send(self._exchange.cancellation())

    async def _send(self, line: bytes) -> None:
        rest = memoryview(line)
        async with self._sending:
            with suppress(ConnectionError):  # reading will find out why
                while rest:
                    try:
                        rest = rest[self._sock.send(rest) :]
                    except BlockingIOError:
                        await anyio.wait_writable(self._sock)


class AsyncClient:
    def __init__(self, socket_path: Address = None) -> None:
        """By default $RUNNERD_SOCKET, this user's daemon, or the system's. Connects at the first call."""
        self._connections = Connections(socket_path)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        self._connections.close()

    @overload
    async def run(
        self, skill: str, *, detach: Literal[False] = False, on_event: OnEvent = None, **options: Unpack[RunOptions]
    ) -> RunResult: ...

    @overload
    async def run(
        self, skill: str, *, detach: bool, on_event: OnEvent = None, **options: Unpack[RunOptions]
    ) -> RunResult | Pending: ...

    async def run(
        self, skill: str, *, detach: bool = False, on_event: OnEvent = None, **options: Unpack[RunOptions]
    ) -> RunResult | Pending:
        """Cancelling the task cancels the run. `on_event` may be a coroutine function."""
        return await self._call(RunResult, "run", {"skill": skill, "detach": detach or None, **options}, on_event)

    def stream(self, skill: str, **options: Unpack[RunOptions]) -> AsyncRunStream:
        return AsyncRunStream(self._connections, Exchange("run", {"skill": skill, **options}))

    async def explain(self, skill: str, **options: Unpack[RunOptions]) -> Explanation:
        """The mounts, limits and variable names that this run would get."""
        return await self._call(Explanation, "explain", {"skill": skill, **options})

    async def cancel(self, run_id: str, *, context: Context | None = None) -> bool:
        """False if the run was over already."""
        return (await self._call(Cancelled, "cancel", {"run_id": run_id, "context": context})).cancelled

    async def get_run(
        self, run_id: str, *, wait: bool | float = False, context: Context | None = None
    ) -> RunResult | Pending:
        """`wait` is True, or the seconds to wait for the result."""
        return await self._call(RunResult, "runs.get", {"run_id": run_id, "wait": wait, "context": context})

    async def attach(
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
        return await self._call(RunResult, "runs.attach", params | {"host_skills": host_skills}, on_event)

    async def list_runs(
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
        return await self._call(RunList, "runs.list", params)

    async def prune(
        self,
        *,
        runs_days: float | None = None,
        environments_days: float | None = None,
        workspaces_days: float | None = None,
        dry_run: bool = False,
    ) -> Pruned:
        """Remove what is older than these ages. Workspaces go only if theirs is given."""
        ages = {"runs_days": runs_days, "environments_days": environments_days, "workspaces_days": workspaces_days}
        return await self._call(Pruned, "prune", {**ages, "dry_run": dry_run})

    async def status(self) -> DaemonStatus:
        return await self._call(DaemonStatus, "status", {})

    async def list_skills(
        self,
        *,
        context: Context | None = None,
        query: str | None = None,
        format: Literal["openai", "anthropic"] | None = None,
        limit: int | None = None,
    ) -> SkillList:
        params = {"context": context, "query": query, "format": format, "limit": limit}
        return await self._call(SkillList, "skills.list", params)

    async def load_skill(self, skill: str, *, context: Context | None = None, file: str | None = None) -> LoadedSkill:
        return await self._call(LoadedSkill, "skills.load", {"skill": skill, "context": context, "file": file})

    async def install_skill(self, skill: str, *, context: Context | None = None, on_event: OnEvent = None) -> Installed:
        """Check a skill that is in the catalogue, and build its packages ahead of its first run."""
        return await self._call(Installed, "skills.install", {"skill": skill, "context": context}, on_event)

    async def list_files(self, context: Context, path: str = "") -> FileList:
        return await self._call(FileList, "workspace.list", {"context": context, "path": path})

    async def read_file(self, context: Context, path: str, *, offset: int = 0, length: int | None = None) -> Chunk:
        params = {"context": context, "path": path, "offset": offset, "length": length}
        return await self._call(Chunk, "workspace.read", params)

    async def write_file(self, context: Context, path: str, data: bytes, *, offset: int = 0) -> Written:
        """Offset 0 begins the file anew. One call carries up to 8 MiB."""
        params = {"context": context, "path": path, "data": data, "offset": offset}
        return await self._call(Written, "workspace.write", params)

    async def remove_file(self, context: Context, path: str) -> bool:
        """A file or a folder; "." is the whole workspace, with its skills' homes."""
        return (await self._call(Removed, "workspace.remove", {"context": context, "path": path})).removed

    async def _call(
        self,
        shape: type[_T],
        method: str,
        params: Mapping[str, Any],
        on_event: OnEvent = None,
    ) -> _T:
        exchange = Exchange(method, params)
        async with AsyncRunStream(self._connections, exchange) as events:
            async for event in events:
                if on_event and isinstance(called := on_event(event), Awaitable):
                    await called
        return exchange.result(shape)
