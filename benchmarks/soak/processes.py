"""Finding every process that the soak caused, and no other of the machine."""

import ctypes
import os
import signal
from contextlib import suppress

import psutil
import trio

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_DYING_SEC = 5  # the kernel takes a moment to tear namespaces down
_libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    """Templates and bwraps bear no marker. With this they stay our descendants when their daemon dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def marked(marker: str) -> list[psutil.Process]:
    return [process for process in psutil.process_iter(["cmdline"]) if marker in (process.info["cmdline"] or ())]


async def end_leftovers(marker: str) -> list[str]:
    """For when no daemon runs. Kills and describes whatever doesn't go by itself."""
    with trio.move_on_after(_DYING_SEC):
        while _remaining(marker):
            await trio.sleep(0.02)
    found = []
    for process in _remaining(marker):
        with suppress(psutil.NoSuchProcess):
            found.append(f"pid {process.pid}, {process.status()}: {' '.join(process.cmdline())[:80]}")
            process.kill()
    return found


def _remaining(marker: str) -> set[psutil.Process]:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return {*psutil.Process().children(recursive=True), *marked(marker)}
