"""What init does in a kept sandbox, in place of waiting for one worker. It has no capability by now.

Init forks each command itself, so a sandbox has no process of runnerd's that a command could kill or stop, and every
exit status comes from the kernel. While the sandbox has no other process, it forks the next command ahead of time.
sandbox/command.py is the other end of these messages:

    init:   {kept}        On the control socket, once: commands may come.
    daemon: {wall_sec}    On the control socket. The command's own socket, its stdout, stderr and job come along.
    daemon: {signal}      On the command's socket. From now on the command is over only when all of its processes are.
    init:   {exit_code}   On the command's socket, once, with its usage.
    daemon: {discard}     On the control socket. The pipes that come along are still held by background processes.

If the daemon closes a command's socket before the report, the command is killed. Init never reads a job.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # see packets.py
import errno
import os
import select
import time
from contextlib import suppress

from .. import packets
from . import command, lineage, watchdog
from .interpreters import Interpreters

_MAX_DISCARDED = 512  # pipes; past that, the oldest is closed
_ENDING_POLL_SEC = 0.01
_REAPED_AT_ONCE = 256  # so that a stream of orphans can't keep init from its limits


class _Child:
    """The process of a command that has not been given its job yet."""

    def __init__(self, number: int, pid: int, socket: packets.Socket) -> None:
        self.number = number
        self.pid = pid
        self.socket = socket


class _Command:
    def __init__(self, number: int, pid: int, daemon: packets.Socket, wall_sec: float) -> None:
        self.number = number
        self.pid = pid
        self.daemon = daemon
        self.deadline = time.monotonic() + wall_sec
        self.signal = 0  # the latest that all of its processes were sent
        self.stopped_for: str | None = None
        self.exit_code: int | None = None
        self.cpu_sec = 0.0
        self.max_rss = 0

    def send_signal(self, signal: int) -> None:
        self.signal = signal
        lineage.signal_all(self.number, signal)

    def is_over(self) -> bool:
        """A command that ends by itself may leave processes behind. One that was stopped may not."""
        if not self.signal and time.monotonic() >= self.deadline and self.exit_code is None:
            self.signal, self.stopped_for = _signal.SIGKILL, "wall"
        if self.signal and (self.signal == _signal.SIGKILL or self.exit_code is not None):
            return not lineage.signal_all(self.number, _signal.SIGKILL) and self.exit_code is not None
        return self.exit_code is not None


class Commands:
    def __init__(
        self,
        control: packets.Socket,
        children: int,
        worker_pid: int,
        confiner: command.Confiner,
        interpreters: Interpreters | None,
    ) -> None:
        """The worker never starts. It has only made the user namespace that commands join."""
        self._control = control
        self._children = children
        self._confiner = confiner
        self._interpreters = interpreters
        os.kill(worker_pid, _signal.SIGKILL)
        os.waitpid(worker_pid, 0)
        self._forked = 0
        self._spare: _Child | None = None
        self._running: dict[int, _Command] = {}  # by the descriptor of its socket
        self._discarded: list[int] = []
        self._poll = select.poll()
        for fd in (control.fileno(), children):
            self._poll.register(fd, select.POLLIN)
        if interpreters:
            self._poll.register(interpreters, select.POLLIN)

    def serve(self, limits: watchdog.Watchdog) -> str | None:
        """Run commands until the sandbox passes a limit, and return that limit. The caller kills what still runs."""
        packets.send(self._control, {"kept": True})
        is_empty = True
        while True:
            if is_empty and not self._running and not self._spare:
                self._spare = self._fork()
            for fd, _ in self._poll.poll(1000 * self._seconds_to_wait(limits, is_empty)):
                if fd == self._children:
                    os.read(fd, 4096)
                elif fd in self._running:
                    self._hear(self._running[fd])
                elif fd in self._discarded:
                    self._discard_from(fd)
                elif self._interpreters and fd == self._interpreters.fileno():
                    self._interpreters.take_events()
                elif fd == self._control.fileno() and not self._take_order():
                    return "pids"
            if self._spare:  # No command has come.
                continue
            is_empty = not self._reap(limits.preloaded)
            over = [one for one in self._running.values() if one.is_over()]
            if over or is_empty:  # A command that passed a limit in its last moment must not be reported as a success.
                limits.sample_soon()
            if reason := limits.limit_passed():
                return reason
            for one in over:
                self._report(one)

    def _seconds_to_wait(self, limits: watchdog.Watchdog, is_empty: bool) -> float:
        if is_empty:  # Nothing can grow, and the daemon ends the sandbox when its time is up.
            return -1
        now = time.monotonic()
        waits = [_ENDING_POLL_SEC if one.signal else max(one.deadline - now, 0) for one in self._running.values()]
        return min([limits.seconds_to_wait(), *waits])

    def _take_order(self) -> bool:
        """Return False if the sandbox has no room for another process."""
        order, fds = packets.receive(self._control)
        if "discard" in order:
            for fd in fds:
                self._discarded.append(fd)
                self._poll.register(fd, select.POLLIN)
            for fd in self._discarded[:-_MAX_DISCARDED]:
                self._stop_discarding(fd)
            return True
        spare, self._spare = self._spare, None
        if spare and _hand_over(spare, fds[1:]):
            child = spare
        elif forked := self._fork():
            child = forked
            _hand_over(child, fds[1:])
        else:
            return False
        for fd in fds[1:]:
            os.close(fd)
        self._running[fds[0]] = _Command(child.number, child.pid, packets.Socket(fileno=fds[0]), order["wall_sec"])
        self._poll.register(fds[0], select.POLLIN)
        return True

    def _fork(self) -> _Child | None:
        """Return None if the sandbox has no room for another process."""
        self._forked += 1
        ours, theirs = packets.pair()
        try:
            pid = self._confiner.fork()
        except OSError as error:
            if error.errno != errno.EAGAIN:
                raise
            ours.close()
            theirs.close()
            return None
        if pid == 0:
            shortcut = self._interpreters.shortcut if self._interpreters else None
            command.main(self._forked, self._confiner, theirs, shortcut)
        theirs.close()
        with suppress(OSError):  # The child does this too, but it may be stopped before it gets that far.
            lineage.mark(pid, self._forked)
        return _Child(self._forked, pid, ours)

    def _hear(self, one: _Command) -> None:
        try:
            one.send_signal(packets.receive(one.daemon)[0]["signal"])
        except EOFError:
            self._poll.unregister(one.daemon.fileno())
            one.send_signal(_signal.SIGKILL)

    def _reap(self, preloaded: watchdog.Preloaded) -> bool:
        """Reap what has exited, and count it toward its command. Return whether any process is left."""
        for _ in range(_REAPED_AT_ONCE):
            try:
                exited = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return False
            if not exited:
                break
            pid = exited.si_pid
            leaders = [one for one in self._running.values() if one.pid == pid and one.exit_code is None]
            owners = leaders or [one for one in self._running.values() if lineage.belongs_to(pid, one.number)]
            _, status, usage = os.wait4(pid, 0)
            if self._interpreters:
                self._interpreters.note_exit(pid, status)
            if leaders:
                leaders[0].exit_code = os.waitstatus_to_exitcode(status)
            if owners:
                owners[0].cpu_sec += usage.ru_utime + usage.ru_stime
                owners[0].max_rss = max(owners[0].max_rss, preloaded.peak_of(usage))
        return True

    def _report(self, one: _Command) -> None:
        report = {name: getattr(one, name) for name in ("exit_code", "stopped_for", "cpu_sec", "max_rss")}
        with suppress(OSError):
            packets.send(one.daemon, {**report, "last_pid": watchdog.last_pid()})
        with suppress(KeyError):
            self._poll.unregister(one.daemon.fileno())
        del self._running[one.daemon.fileno()]
        one.daemon.close()

    def _discard_from(self, pipe: int) -> None:
        with suppress(BlockingIOError):
            if not os.read(pipe, 65536):
                self._stop_discarding(pipe)

    def _stop_discarding(self, pipe: int) -> None:
        self._discarded.remove(pipe)
        self._poll.unregister(pipe)
        os.close(pipe)


def _hand_over(child: _Child, fds: list[int]) -> bool:
    """Send a child its stdout, stderr and job. Return False if it has been killed."""
    try:
        packets.send(child.socket, {}, fds)
    except ConnectionError:
        return False
    finally:
        child.socket.close()
    return True
