"""The socket's methods."""

from collections.abc import Awaitable, Callable
from typing import Any

from runnerd.contract import rpc
from runnerd.contract.messages import (
    Cancelled,
    CancelRequest,
    DaemonStatus,
    Explanation,
    Json,
    Params,
    RunRequest,
    RunResult,
)
from runnerd.runs.engine import Engine
from runnerd.runs.explain import explain
from runnerd.runs.run import Run
from runnerd.server.connection import Connection


class Methods:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._table: dict[str, Callable[[Connection, rpc.Call], Awaitable[Any]]] = {
            "run": self._run,
            "explain": self._explain,
            "cancel": self._cancel,
            "status": self._status,
        }

    async def __call__(self, connection: Connection, call: rpc.Call) -> Any:
        name = call.method()
        if name not in self._table:
            raise rpc.RpcError(rpc.UNKNOWN_METHOD, f"There is no method '{name[:80]}', only: {', '.join(self._table)}.")
        return await self._table[name](connection, call)

    async def _run(self, connection: Connection, call: rpc.Call) -> RunResult:
        async def notify(event: Json) -> None:
            await connection.send(rpc.line(method="event", params={"id": call.id, **event}))

        run = Run(call.params(RunRequest), notify)
        connection.runs.add(run)
        if connection.gone:
            run.stop("cancelled")
        try:
            return await self._engine.run(run)
        finally:
            connection.runs.remove(run)

    async def _explain(self, connection: Connection, call: rpc.Call) -> Explanation:
        return await explain(self._engine, call.params(RunRequest))

    async def _cancel(self, connection: Connection, call: rpc.Call) -> Cancelled:
        request = call.params(CancelRequest)
        return Cancelled(self._engine.cancel(request.run_id, request.context))

    async def _status(self, connection: Connection, call: rpc.Call) -> DaemonStatus:
        call.params(Params)
        return self._engine.status()
