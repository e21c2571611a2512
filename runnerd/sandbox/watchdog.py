"""Measuring a run from outside, where there is no cgroup to do it."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Reading:
    cpu_sec: float = 0.0
    memory: int = 0
    out_of_memory: bool = False
    fork_refused: bool = False

    def merged(self, other: "Reading") -> "Reading":
        """The higher of each."""
        return Reading(*map(max, vars(self).values(), vars(other).values()))


def sample(init_pid: int) -> Reading:
    """The CPU time and memory of init's descendants. Blocks, for longer the larger they are."""
    cpu_sec, memory = 0.0, 0
    for pid in _tree(init_pid):
        with suppress(psutil.Error):  # it has just ended
            process = psutil.Process(pid)
            times = process.cpu_times()
            cpu_sec += times.children_user + times.children_system
            if pid != init_pid:
                cpu_sec += times.user + times.system
                memory += _memory(process)
    return Reading(cpu_sec, memory)


def _memory(process: psutil.Process) -> int:
    """Proportional size, so that the workers of a pool don't each pay for what they share."""
    try:
        sizes = process.memory_full_info()
    except psutil.AccessDenied:
        return process.memory_info().rss
    return sizes.pss + sizes.swap


def _tree(root: int) -> Iterator[int]:
    """Parents before children, so that a child that is reaped meanwhile isn't counted twice.

    psutil finds children by reading every process of the machine; this costs only as much as the run.
    """
    pending = [root]
    while pending:
        yield (pid := pending.pop())
        for path in glob.glob(f"/proc/{pid}/task/*/children"):
            with suppress(OSError), open(path) as children:
                pending += map(int, children.read().split())
