"""The cap on concurrent runs, and the line of those that wait."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from runnerd.contract.outcome import Rejected
from runnerd.runs.run import Run


class Queue:
    def __init__(self, slots: int, max_waiting: int) -> None:
        self._free = trio.Semaphore(slots)
        self._max_waiting = max_waiting
        self.running = 0
        self.waiting = 0

    @asynccontextmanager
    async def slot(self, run: Run, patience: float) -> AsyncIterator[None]:
        try:
            self._free.acquire_nowait()
        except trio.WouldBlock:
            await self._wait(run, patience)
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1
            self._free.release()

    async def _wait(self, run: Run, patience: float) -> None:
        if self.waiting >= self._max_waiting:
            raise Rejected("busy", f"{self.waiting} runs are waiting already. Try again later.")
        self.waiting += 1
        since = trio.current_time()
        try:
            await run.emit("queued")
            with trio.move_on_at(since + patience):
                await self._free.acquire()
                return
            raise Rejected("busy", f"No slot came free within queue_sec ({patience:g} s). Try again later.")
        finally:
            self.waiting -= 1
            run.usage.queued_ms = round((trio.current_time() - since) * 1000, 1)
