"""How init measures its run, and finds that it has passed a limit.

Each run has its own init, so neither a busy daemon nor another tenant can delay this. Init has dropped its privileges
by now. It reads only what the kernel says in the run's own /proc, and the skill can't signal or trace it.
"""

from __future__ import annotations

import os
import resource
import struct
import time
from contextlib import suppress
from typing import Any

from .. import kernel
from . import hidden_bytes

SAMPLE_SEC = 0.05
_MAX_SAMPLE_SEC = 1
_MAX_IDLE_SAMPLE_SEC = 0.25
_CONFINES_ITSELF_SEC = 1  # how long a child of init may take for that
_EMPTY_TMPFS = 1024  # as `stored_bytes` counts it
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, from which files get their times
_MAX_LOOKS, _MAX_PATH = 64, 160  # so that what `files_in` returns fits a packet
_TICKS_PER_SEC = os.sysconf("SC_CLK_TCK")


class Preloaded:
    """The bytes that a package template has in memory. A run inherits them, and they don't count against it."""

    def __init__(self, private: int = 0, mapped: int = 0) -> None:
        self.private = private
        self.mapped = mapped  # of files

    @classmethod
    def of_this_process(cls) -> Preloaded:
        return cls(*_read_sizes("/proc/self/status", [b"RssAnon:", b"RssFile:"]))

    def peak_of(self, usage: resource.struct_rusage) -> int:
        """Return the most that a process had of its own. The kernel's high-water mark includes what it inherited."""
        peak = usage.ru_maxrss * 1024
        at_least, at_most = peak - self.private - self.mapped, peak - self.private
        return max(at_least, min(usage.ru_minflt * resource.getpagesize(), at_most), 0)


class Watchdog:
    """`limits` comes with the daemon's order. `activity` is an eventfd, to which each sample of a run that has done
    something adds its new CPU time, in nanoseconds. `cpu_stat` is the cgroup's file of that name, if there is a
    cgroup, and then memory is the kernel's job.
    """

    def __init__(self, limits: dict[str, Any], activity: int, cpu_stat: int | None, preloaded: Preloaded) -> None:
        self.preloaded = preloaded
        self._limits = limits
        self._activity = activity
        self._cpu_stat = cpu_stat
        self._last_active = time.monotonic()
        self._deadline = self._last_active + limits["wall_sec"]
        self._next_sample = self._last_active + SAMPLE_SEC  # most runs are over before then
        self._clocks: dict[int, float] = {}  # each process's CPU time at the last sample, oldest process first
        self._began = time.clock_gettime(_FILE_CLOCK)
        self._last_pid = 0
        self._forked_at: dict[int, float] = {}  # init's newest children
        self._threads = 0  # of all processes, at the last sample
        self.cpu_sec = 0.0  # these three are the highest that any sample found
        self.memory = 0
        self.mapped = 0  # what one process has of files on disk, which the kernel can drop

    def seconds_to_wait(self) -> float:
        seconds: float = min(self._deadline, self._next_sample) - time.monotonic()
        return max(seconds, 0)

    def note_fork(self, pid: int) -> None:
        """Until a child of init has confined itself it is undumpable, and seems to own all of the preloaded pages."""
        self._forked_at = {child: then for child, then in self._forked_at.items() if self._is_new(child)}
        self._forked_at[pid] = time.monotonic()

    def _is_new(self, pid: int) -> bool:
        return pid in self._forked_at and time.monotonic() < self._forked_at[pid] + _CONFINES_ITSELF_SEC

    def sample_soon(self) -> None:
        """Have the next `limit_passed` take a sample."""
        self._next_sample = 0

    def limit_passed(self) -> str | None:
        """Take a sample if one is due. Return the reason for which the run must be stopped, if there is one."""
        now = time.monotonic()
        if now >= self._deadline:
            return "wall"
        if now < self._next_sample:
            return None
        if self._is_idle():
            self._next_sample = now + min(max((now - self._last_active) / 20, SAMPLE_SEC), _MAX_IDLE_SAMPLE_SEC)
            return None
        began, cpu_before = time.process_time(), self.cpu_sec
        reason = self._sample()
        os.write(self._activity, struct.pack("Q", max(int((self.cpu_sec - cpu_before) * 1e9), 1)))
        self._last_active = time.monotonic()
        pause = 4 * (time.process_time() - began)  # so sampling takes at most about a fifth of a core
        self._next_sample = self._last_active + min(max(pause, SAMPLE_SEC), _MAX_SAMPLE_SEC)
        return reason

    def passed_disk_limit(self, stored: dict[str, int], pids: list[int]) -> bool:
        """Whether what the daemon's walks can't see is over the limit: folders in memory, and files without a name."""
        used = [folder for folder in self._limits["as_disk"] if stored.get(folder, 0) > _EMPTY_TMPFS]
        size = sum(stored[folder] + hidden_bytes.in_holes(folder) for folder in used)
        if pids and self._limits["on_disk"]:
            size += hidden_bytes.in_deleted_files(pids, self._limits["on_disk"], self._began)
        return bool(size > self._limits["disk"])

    def _is_idle(self) -> bool:
        """Whether no process has started or run since the last sample. If so, nothing can have grown."""
        return last_pid() == self._last_pid and all(_cpu_clock(pid) == then for pid, then in self._clocks.items())

    def _sample(self) -> str | None:
        self._last_pid = last_pid()
        alive = other_pids()
        # Parents come before their children, so that a child that is reaped meanwhile counts once.
        pids = [pid for pid in self._clocks if pid in alive] + sorted(alive - self._clocks.keys())
        self._clocks = {pid: _cpu_clock(pid) for pid in pids}
        stored = {folder: stored_bytes(folder) for folder in self._limits["in_memory"]}
        if self._cpu_stat is None:
            self._sample_processes(pids, sum(stored.values()))
        else:
            words = os.pread(self._cpu_stat, 4096, 0).split()
            with_init = int(words[words.index(b"usage_usec") + 1]) / 1e6
            self.cpu_sec = max(self.cpu_sec, with_init - time.process_time())
        if self.passed_disk_limit(stored, pids):
            return "disk"
        if self.memory >= self._limits["memory"]:
            return "memory"
        if self._threads > self._limits["pids"]:
            return "pids"
        return "cpu" if self.cpu_sec > self._limits["cpu_sec"] else None

    def _sample_processes(self, pids: list[int], stored: int) -> None:
        own = os.times()
        cpu_sec, private, shared = own.children_user + own.children_system, 0, 0
        # Init has the preloaded pages too, so its share of them is as large as that of each other process that has.
        share = _sizes(1)[0] if self.preloaded.private and pids else 0
        inherited = 0
        self._threads = 0
        for pid in pids:
            with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
                cpu_sec += sum(map(int, fields[11:15])) / _TICKS_PER_SEC  # its own, and its reaped children's
                self._threads += int(fields[17])
                if not kernel.share_memory(int(fields[1]), pid):  # as a child of vfork does, until it calls exec
                    from_init = self.preloaded.private if self._is_new(pid) else 0
                    anonymous, swapped, shared_memory, mapped = _sizes(pid, from_init)
                    private += anonymous + swapped
                    inherited += min(anonymous, share)
                    shared += shared_memory
                    self.mapped = max(self.mapped, mapped)
        private -= min(inherited, self.preloaded.private)
        self.cpu_sec = max(self.cpu_sec, cpu_sec)
        self.memory = max(self.memory, private + max(shared, stored))  # a mapped file of a tmpfs is in both


def other_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1}


def last_pid() -> int:
    return int(_read("/proc/loadavg").split()[-1])


def stored_bytes(tmpfs: str) -> int:
    """Return how many bytes a tmpfs holds. Each file adds a KiB, which is about what it costs the kernel."""
    found = os.statvfs(tmpfs)
    return (found.f_blocks - found.f_bfree) * found.f_frsize + (found.f_files - found.f_ffree) * 1024


def files_in(tmpfs: str) -> list[str]:
    """Return the relative paths of a tmpfs's first few files. The run's other processes must be gone."""
    usage = os.statvfs(tmpfs)
    if usage.f_bfree == usage.f_blocks:  # as after most runs
        return []
    device, files, folders, looks_left = os.stat(tmpfs).st_dev, [], [tmpfs], _MAX_LOOKS
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for _, entry in zip(range(looks_left), entries):
                looks_left -= 1
                if len(entry.path) > _MAX_PATH or not entry.name.isprintable():
                    continue
                if entry.stat(follow_symlinks=False).st_dev != device:  # A workspace may be mounted below.
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    files.append(entry.path[len(tmpfs) + 1 :])
    return files


def _cpu_clock(pid: int) -> float:
    """Return the CPU time of a process's threads, to the nanosecond, or -1 if it is gone."""
    try:
        return time.clock_gettime(~pid << 3 | 2)  # the number that clock_getcpuclockid(3) gives
    except OSError:
        return -1


def _sizes(pid: int, from_init: int = 0) -> list[int]:
    """Return the bytes that a process has of anonymous, swapped, shared and file-backed memory.

    They are proportional sizes, so that a pool's workers don't each pay for what they share.
    """
    try:
        return _read_sizes(f"/proc/{pid}/smaps_rollup", [b"Pss_Anon:", b"SwapPss:", b"Pss_Shmem:", b"Pss_File:"])
    except PermissionError:  # A process that has made itself undumpable pays in full for what it shares.
        anonymous, *others = _read_sizes(f"/proc/{pid}/status", [b"RssAnon:", b"VmSwap:", b"RssShmem:", b"RssFile:"])
        return [max(anonymous - from_init, 0), *others]


def _read_sizes(path: str, names: list[bytes]) -> list[int]:
    lines = {words[0]: words for words in map(bytes.split, _read(path).split(b"\n")) if words}
    return [int(lines[name][1]) * 1024 if name in lines else 0 for name in names]


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 65536)
    finally:
        os.close(fd)
