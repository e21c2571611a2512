"""Pid 1 of a run. It starts the worker, reaps processes, enforces the limits, and tells the daemon how the run ended.

Init talks to the daemon on the run's control socket. The skill never holds that socket, so the daemon can believe
what comes from it. sandbox/sandbox.py is the other end of this handshake:

    init:   {ready}                 The worker is confined and waits. Init's pidfd and network.py's exits come along.
    daemon: {steps, binds, ports}   The order, with limits. Init mounts, checks, drops privileges and starts the worker.
    init:   {opened}                Sent only if the order had ports. Their listeners come along.
    daemon: {signal}                Sent at any time after the order. Init signals every other process of the run.
    init:   {exit_code, cpu_sec}    Every other process of the run is gone. Its usage comes along, and `stopped_for`.
    init:   {error}                 Sent in place of any of the above. No skill code has run.

In a kept sandbox the worker never starts, and kept.py takes over after the order.

What must hold:

- The worker starts the skill only after the mounts have been checked and init has dropped its privileges.
- Init stops the run at its limits of time, CPU and memory without the daemon, which may be busy.
- When init exits, for whatever reason, the kernel kills the rest of the pid namespace.
- Init exits when the daemon's end of the socket closes, so a run can't outlive a daemon that was killed.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # see packets.py
import errno
import os
import resource
import select
import time
from contextlib import suppress
from typing import Any, NoReturn

from .. import kernel, packets
from . import command, kept, network, privileges, watchdog, worker
from .interpreters import Interpreters

Order = dict[str, Any]

# What a start fails with when a process is killed, or when the machine is short of something for a moment.
_PASSING = (errno.EPIPE, errno.ECONNRESET, errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class Setup(worker.Setup):
    """The steps of init's start in which the two launchers differ.

    Under the fresh launcher bwrap has made the namespaces and mounts, so these do nothing. The template overrides
    them.
    """

    preloaded = watchdog.Preloaded()

    def separate(self) -> None:
        """Enter the run's own namespaces. Init calls this before it forks the worker."""

    def fork_worker(self) -> int:
        """Return the worker's pid, and 0 in the worker."""
        return kernel.fork()

    def build_root(self) -> None:
        """Make the mounts that every run has. Init calls this before it reports that it is ready."""

    def mount(self, order: Order, sources: list[int]) -> None:
        """Make the run's own mounts. Init calls this when the order has come."""

    def interpreters(self, order: Order, confiner: command.Confiner) -> Interpreters | None:
        """Return what forks a warm Python for each `python` in a command, if this sandbox can."""
        return None


class _WithOwnNetwork(Setup):
    def separate(self) -> None:
        network.enter_own_namespace()


def main(launcher_control_fd: int) -> NoReturn:
    """The fresh launcher's entry point: receive the run's descriptors from the daemon, and serve the run."""
    launcher_control = packets.Socket(fileno=launcher_control_fd)
    greeting, fds = packets.receive(launcher_control)
    launcher_control.close()
    serve(greeting["account"], fds, _WithOwnNetwork() if greeting["own_network"] else Setup())


def serve(account: list[int] | None, fds: list[int], setup: Setup) -> NoReturn:
    """Be init for one run, from the handshake to the final report, and then exit.

    `fds` are the run's control socket, the handler's channel, stdout, stderr, the watchdog's eventfd and, if the run
    has a cgroup, its cpu.stat and cgroup.procs. `account` is the host uid and gid to change to, under a daemon that is
    root.
    """
    try:
        try:
            pid, to_worker = _start_worker(account, fds, setup)
        except (OSError, EOFError) as error:
            _fail(packets.Socket(fileno=fds[0]), error)
        control = packets.Socket(fileno=fds[0])
        try:
            setup.build_root()
            children = _watch_children()
            own_pidfd = kernel.pidfd_open(1)
            packets.send(control, {"ready": True}, [own_pidfd, *network.open_exits()], close=True)

            order, sources = packets.receive(control)
            setup.mount(order, sources)
            _check_binds(order["binds"])
            if order["ports"]:
                opened = network.open_ports(order["networks"], order["ports"])
                packets.send(control, {"opened": list(opened)}, list(opened.values()), close=True)
            privileges.confine_init(account)
            limits = watchdog.Watchdog(order["limits"], fds[4], fds[5] if fds[5:] else None, setup.preloaded)
            interpreters = commands = None
            if order["commands"]:
                confiner = command.Confiner(pid, setup.seccomp, order["commands"]["rlimits"], limits)
                interpreters = setup.interpreters(order, confiner)
                commands = kept.Commands(control, children, pid, confiner, interpreters) if order["kept"] else None
            if not commands:
                packets.send(to_worker, {})  # The skill may start now.
        except (OSError, EOFError) as error:
            _fail(control, error)
        if commands:
            exit_code, stopped_for = -_signal.SIGKILL, commands.serve(limits)
        else:
            exit_code, stopped_for = _wait(pid, control, children, limits, interpreters)
        _kill_and_reap_all()
        usage = _usage(order["limits"]["in_memory"], limits)
        if not stopped_for and limits.passed_disk_limit(usage["stored"], []):
            stopped_for = "disk"
        packets.send(control, {"exit_code": exit_code, "stopped_for": stopped_for, **usage})
    finally:
        os._exit(0)


def _fail(control: packets.Socket, error: Exception) -> NoReturn:
    if isinstance(error, OSError):
        packets.send(control, {"error": str(error), "passing": error.errno in _PASSING})
    else:
        packets.send(control, {"error": "its worker died", "passing": True})
    os._exit(0)


def _start_worker(account: list[int] | None, fds: list[int], setup: Setup) -> tuple[int, packets.Socket]:
    """Fork the worker and wait until it is confined. Return its pid and a socket to it.

    The fork comes as early as it can, because every page that init touches before it has to be copied again after
    it.
    """
    if os.getpid() != 1:
        raise OSError("the sandbox has no pid namespace of its own")
    for cgroup_procs in fds[6:]:
        os.write(cgroup_procs, b"0")
    setup.separate()
    to_worker, to_init = packets.pair()
    pid = setup.fork_worker()
    if pid == 0:
        worker.main(account, to_init, fds[1:4], setup)
    to_init.close()
    for fd in fds[1:4] + fds[6:]:
        os.close(fd)
    answer, _ = packets.receive(to_worker)
    if "error" in answer:
        raise OSError(answer["error"])
    return pid, to_worker


def _watch_children() -> int:
    """Return a descriptor that becomes readable when a child exits."""
    readable, writable = os.pipe2(os.O_NONBLOCK)
    _signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # pid 1 gets only the signals that it handles
    return readable


def _check_binds(binds: dict[str, list[int]]) -> None:
    """Check that each mount is the file that the daemon opened. A symlink could have redirected a mount by path."""
    for target, identity in binds.items():
        found = os.stat(target)
        if [found.st_dev, found.st_ino] != identity:
            raise OSError(f"{target} was replaced while the sandbox started")


def _wait(
    worker_pid: int,
    control: packets.Socket,
    children: int,
    limits: watchdog.Watchdog,
    interpreters: Interpreters | None,
) -> tuple[int, str | None]:
    """Reap children and pass on the daemon's signals until the worker exits or a limit is passed.

    Return the worker's exit code, and that limit. The caller kills whatever still runs.
    """
    watched = [control.fileno(), children, *([interpreters.fileno()] if interpreters else [])]
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == worker_pid:
            return os.waitstatus_to_exitcode(status), None
        if interpreters:
            interpreters.note_exit(pid, status)
        if reason := limits.limit_passed():
            return -_signal.SIGKILL, reason
        readable, _, _ = select.select(watched, [], [], 0 if pid else limits.seconds_to_wait())
        if interpreters and interpreters.fileno() in readable:
            interpreters.take_events()
        if children in readable:
            os.read(children, 4096)
        if control.fileno() in readable:
            number = packets.receive(control)[0]["signal"]
            with suppress(ProcessLookupError):
                os.kill(-1, number)


def _kill_and_reap_all() -> None:
    try:
        os.kill(-1, _signal.SIGKILL)
        while True:
            os.wait()
    except (ProcessLookupError, ChildProcessError):  # There was no process to kill, or all have been reaped.
        return


def _usage(in_memory: list[str], sampled: watchdog.Watchdog) -> dict[str, Any]:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "cpu_sec": max(children.ru_utime + children.ru_stime, sampled.cpu_sec),
        "own_cpu_sec": time.process_time(),
        "max_rss": sampled.preloaded.peak_of(children),
        "sampled_memory": sampled.memory,
        "mapped": sampled.mapped,
        "last_pid": watchdog.last_pid(),
        "stored": {folder: watchdog.stored_bytes(folder) for folder in in_memory},
        "in_tmp": watchdog.files_in("/tmp"),
    }
