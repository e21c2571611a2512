"""Pid 1 of a run: starts the worker, reaps, and tells the daemon how it all ended.

It talks on a control socket that the skill never holds, so the daemon can believe it. When it
exits, for whatever reason, the kernel kills the rest of the pid namespace. It exits when the
daemon's end closes, so a run can't outlive a daemon that was killed.

    guest:  {ready} and init's pidfd    the worker is confined, and waits
    daemon: {binds, …}                  init checks the mounts and lets the worker go
    daemon: {signal}                    at any time after that
    guest:  {exit_code, cpu_sec, …}     every other process of the run is gone
    guest:  {error}                     instead of any of the above: no skill code has run
"""

from __future__ import annotations

import os
import resource
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from . import kernel, packets, privileges, worker

Order = dict[str, Any]


def main(door: int) -> NoReturn:
    """The fresh launcher's way in: bwrap has already made the namespaces and the mounts."""
    with socket.socket(fileno=door) as sock:
        opening, fds = packets.receive(sock)
    serve(opening, fds)


def serve(
    opening: Order,
    fds: list[int],
    isolate: Callable[[], None] = lambda: None,
    mount: Callable[[Order, list[int]], None] = lambda order, fds: None,
    prepare: Callable[[], None] = lambda: None,
) -> NoReturn:
    try:
        control = socket.socket(fileno=fds[0])
        try:
            if os.getpid() != 1:
                raise OSError("the sandbox has no pid namespace of its own")
            channel, stdout, stderr, *cgroup = fds[1:]
            for procs in cgroup:
                os.write(procs, b"0")
                os.close(procs)
            isolate()
            pid, gate = _start_worker(opening["account"], channel, stdout, stderr, prepare)
            children = _watch_children()
            packets.send(control, {"ready": True}, [os.pidfd_open(os.getpid())])

            order, sources = packets.receive(control)
            mount(order, sources)
            _check_binds(order["binds"])
            privileges.confine_init(opening["account"])
            packets.send(gate, {})
        except (OSError, EOFError) as error:
            packets.send(control, {"error": str(error) or "the sandbox's worker died while it started"})
        else:
            exit_code = _wait(pid, control, children)
            _end_everything()
            packets.send(control, {"exit_code": exit_code, **_usage(order["in_memory"])})
    finally:
        os._exit(0)


def _start_worker(
    account: list[int] | None, channel: int, stdout: int, stderr: int, prepare: Callable[[], None]
) -> tuple[int, socket.socket]:
    gate, workers_gate = packets.pair()
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
    pid = kernel.fork()
    if pid == 0:
        worker.main(account, workers_gate, channel, stdout, stderr, prepare)
    workers_gate.close()
    for fd in (channel, stdout, stderr):
        os.close(fd)
    answer, _ = packets.receive(gate)
    if "error" in answer:
        raise OSError(answer["error"])
    return pid, gate


def _watch_children() -> int:
    """A descriptor that becomes readable when a child exits."""
    readable, writable = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # pid 1 gets only the signals that it handles
    return readable


def _check_binds(binds: dict[str, list[int]]) -> None:
    """A mount made by path could have been steered by a link. It must be what the daemon opened."""
    for target, identity in binds.items():
        found = os.stat(target)
        if [found.st_dev, found.st_ino] != identity:
            raise OSError(f"{target} was replaced while the sandbox started")


def _wait(worker_pid: int, control: socket.socket, children: int) -> int:
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == worker_pid:
            return os.waitstatus_to_exitcode(status)
        readable, _, _ = select.select([control.fileno(), children], [], [], 0 if pid else None)
        if children in readable:
            os.read(children, 4096)
        if control.fileno() in readable:
            number = packets.receive(control)[0]["signal"]
            with suppress(ProcessLookupError):
                os.kill(-1, number)


def _end_everything() -> None:
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()


def _usage(in_memory: list[str]) -> dict[str, Any]:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    with open("/proc/loadavg", "rb", buffering=0) as loadavg:
        last_pid = int(loadavg.read().split()[-1])
    return {
        "cpu_sec": children.ru_utime + children.ru_stime,
        "max_rss": children.ru_maxrss * 1024,
        "last_pid": last_pid,
        "stored": {folder: stored_bytes(folder) for folder in in_memory},
    }


def stored_bytes(tmpfs: str) -> int:
    """What a tmpfs holds. An empty file still costs the kernel about a KiB."""
    found = os.statvfs(tmpfs)
    return (found.f_blocks - found.f_bfree) * found.f_frsize + (found.f_files - found.f_ffree) * 1024
