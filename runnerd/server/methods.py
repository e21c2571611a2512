"""The socket's methods."""

from collections.abc import Awaitable, Callable
from typing import Any

from runnerd.contract import rpc
from runnerd.contract.messages import (
    Cancelled,
    CancelRequest,
    DaemonStatus,
    Explanation,
    Installed,
    InstallRequest,
    Json,
    ListRequest,
    LoadedSkill,
    LoadRequest,
    Params,
    RunRequest,
    RunResult,
    SkillList,
)
from runnerd.contract.outcome import Rejected
from runnerd.runs import browse
from runnerd.runs.engine import Engine
from runnerd.runs.explain import explain
from runnerd.runs.run import Listener, Run
from runnerd.server.connection import Connection
from runnerd.server.workspace_methods import WorkspaceMethods


class Methods:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        files = WorkspaceMethods(engine.site.workspaces)
        self._table: dict[str, Callable[[Connection, rpc.Call], Awaitable[Any]]] = {
            "run": self._run,
            "explain": self._explain,
            "cancel": self._cancel,
            "status": self._status,
            "skills.list": self._list_skills,
            "skills.load": self._load_skill,
            "skills.install": self._install_skill,
            "workspace.list": files.list,
            "workspace.read": files.read,
            "workspace.write": files.write,
            "workspace.remove": files.remove,
        }

    async def __call__(self, connection: Connection, call: rpc.Call) -> Any:
        name = call.method()
        if name not in self._table:
            raise rpc.RpcError(rpc.UNKNOWN_METHOD, f"There is no method '{name[:80]}', only: {', '.join(self._table)}.")
        try:
            return await self._table[name](connection, call)
        except Rejected as rejection:  # only a run has a result to carry this
            raise rpc.RpcError(rpc.INVALID_PARAMS, rejection.outcome.envelope["error"]) from None

    async def _run(self, connection: Connection, call: rpc.Call) -> RunResult:
        with connection.holding(Run(call.params(RunRequest), _notifier(connection, call))) as run:
            return await self._engine.run(run)

    async def _explain(self, connection: Connection, call: rpc.Call) -> Explanation:
        return await explain(self._engine, call.params(RunRequest))

    async def _cancel(self, connection: Connection, call: rpc.Call) -> Cancelled:
        request = call.params(CancelRequest)
        return Cancelled(self._engine.cancel(request.run_id, request.context))

    async def _status(self, connection: Connection, call: rpc.Call) -> DaemonStatus:
        call.params(Params)
        return self._engine.status()

    async def _list_skills(self, connection: Connection, call: rpc.Call) -> SkillList:
        return await browse.list_skills(self._engine.site.catalogue, self._engine.schemas, call.params(ListRequest))

    async def _load_skill(self, connection: Connection, call: rpc.Call) -> LoadedSkill:
        return await browse.load_skill(self._engine.site.catalogue, call.params(LoadRequest))

    async def _install_skill(self, connection: Connection, call: rpc.Call) -> Installed:
        request = call.params(InstallRequest)
        with connection.holding(Run(RunRequest(request.skill), _notifier(connection, call))) as run, run.before_launch:
            return await self._engine.preparer.install(request, run.progress)
        return Installed(request.skill, False, "cancelled", "The client left.")


def _notifier(connection: Connection, call: rpc.Call) -> Listener:
    async def notify(event: Json) -> None:
        await connection.send(rpc.line(method="event", params={"id": call.id, **event}))

    return notify
