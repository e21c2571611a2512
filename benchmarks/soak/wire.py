"""A bare JSON-RPC connection. The real client would hide a stray message, and never stops reading."""

import itertools
import json
import select
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import trio

from benchmarks.soak.findings import Findings, Rule
from runnerd.contract.messages import Json

OnEvent = Callable[[Json], Awaitable[None]]


@dataclass
class _Call:
    on_event: OnEvent | None
    over: trio.Event = field(default_factory=trio.Event)
    response: Json | None = None


class Wire:
    def __init__(self, stream: trio.SocketStream, findings: Findings) -> None:
        self._stream = stream
        self._findings = findings
        self._ids = itertools.count(1)  # the same on every connection, so an id alone can't route an answer
        self._calls: dict[int, _Call] = {}
        self._sending = trio.Lock()
        self.dropped = False

    async def call(self, method: str, params: Json, on_event: OnEvent | None = None) -> Json | None:
        """The whole response, or None if the connection ended first. Nothing is read while `on_event` runs."""
        if self.dropped:
            return None
        id_ = next(self._ids)
        call = self._calls[id_] = _Call(on_event)
        line = json.dumps({"jsonrpc": "2.0", "id": id_, "method": method, "params": params}) + "\n"
        with suppress(trio.BrokenResourceError):  # reading will find out
            async with self._sending:
                await self._stream.send_all(line.encode())
        await call.over.wait()
        return call.response

    def leave(self) -> None:
        self.dropped = True
        self._stream.socket.shutdown(socket.SHUT_RDWR)

    async def closed_by_daemon(self) -> None:
        poll = select.poll()
        poll.register(self._stream.socket, select.POLLHUP)
        while not poll.poll(0):
            await trio.sleep(0.1)

    async def keep_reading(self) -> None:
        rest = b""
        with suppress(trio.BrokenResourceError):
            async for data in self._stream:
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    await self._deliver(json.loads(line))
        self.dropped = True
        for call in self._calls.values():
            call.over.set()

    async def _deliver(self, message: Json) -> None:
        event = message.get("params")
        id_ = (event or message)["id"]
        call = self._calls.get(id_)
        if not call or (event and not call.on_event):
            self._findings.fail(Rule.CALLER, f"nobody on this connection asked for {str(message)[:200]}")
        elif event:
            await call.on_event(event)
        else:
            del self._calls[id_]
            call.response = message
            call.over.set()


async def dial(path: Path) -> trio.SocketStream:
    """Waits out a restart."""
    while True:
        with suppress(FileNotFoundError, ConnectionError, BlockingIOError):
            return await trio.open_unix_socket(path)
        await trio.sleep(0.1)


@asynccontextmanager
async def connected(path: Path, findings: Findings) -> AsyncIterator[Wire]:
    async with await dial(path) as stream, trio.open_nursery() as nursery:
        wire = Wire(stream, findings)
        nursery.start_soon(wire.keep_reading)
        yield wire
        nursery.cancel_scope.cancel()
