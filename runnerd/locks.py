"""Taking a free lock without the turn of the event loop that trio spends on it, on paths that every run takes."""

import trio


class taken:
    def __init__(self, lock: trio.StrictFIFOLock) -> None:
        self._lock = lock

    async def __aenter__(self) -> None:
        if self._lock.locked():
            await self._lock.acquire()
        else:
            self._lock.acquire_nowait()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()
