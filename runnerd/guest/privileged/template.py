"""The warm launcher's template: a Python that has done its imports, and forks a sandbox for each run.

The template never runs a skill's code and never sees a request. It receives a run's sockets, forks, and closes them,
so no run can leave anything in it for a later one. The child is pid 1 of a new pid namespace and continues in
init.py, which calls `Setup` below to make the namespaces and mounts that bwrap makes for the fresh launcher.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # see packets.py
import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from .. import kernel, layout, packets
from ..runtime import handler
from . import init, network, pages, rehearsal

_OWN_NAMESPACES = (
    kernel.CLONE_NEWNS | kernel.CLONE_NEWNET | kernel.CLONE_NEWIPC | kernel.CLONE_NEWUTS | kernel.CLONE_NEWCGROUP
)
_NOSUID_NODEV = kernel.MS_NOSUID | kernel.MS_NODEV

_Made = TypeVar("_Made")


def main(control_fd: int) -> NoReturn:
    control = packets.Socket(fileno=control_fd)
    order = packets.receive(control)[0]
    setup = Setup(order["steps"])
    handler.warm_up()
    pages.make_room_for_names()
    prepare_to_fork(control, setup, order["filters"])
    pages.fill_gaps()
    learn_pages(setup, order["account"], rehearsal.of_a_handler)
    serve(control, setup)


def prepare_to_fork(control: packets.Socket, setup: Setup, filters: tuple[bytes, bytes]) -> None:
    """`filters` are the template's own seccomp filter, and the one with which each worker narrows that."""
    kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
    kernel.seccomp(filters[0])
    setup.seccomp = filters[1]  # Only now, since it confines nothing by itself.
    setup.pid_namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
    setup.inherited = (control.fileno(), setup.pid_namespace)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # the kernel reaps; the daemon watches each init by pidfd
    os.umask(0o022)
    os.environ.clear()
    gc.collect()
    gc.freeze()  # a child's collector then doesn't write to, and so copy, the pages that it shares


def learn_pages(
    setup: Setup, account: list[int] | None, rehearse: Callable[[rehearsal.ForkInit], tuple[bytes, bytes]]
) -> None:
    """Find out which pages each init and each worker should copy at once. Call this after `prepare_to_fork`."""
    try:
        setup.init_pages, setup.worker_pages = rehearse(partial(_fork_init_for_rehearsal, setup, account))
    except (OSError, EOFError) as error:  # Sandboxes are only slower for it. If they fail too, they will say why.
        setup.why_no_pages = str(error) if isinstance(error, OSError) else "its process died"


def serve(control: packets.Socket, setup: Setup) -> NoReturn:
    """Fork one init for each packet on the control socket, until the daemon closes it."""
    if setup.why_no_pages:
        packets.send(control, {"rehearsal_failed": setup.why_no_pages})
    with suppress(EOFError):
        while True:
            try:
                greeting, fds = packets.receive(control)
            except OSError:  # It is out of descriptors. The daemon sees this sandbox's sockets close.
                continue
            _fork_init(setup, greeting["account"], fds)
    os._exit(0)


def _fork_init(setup: Setup, account: list[int] | None, fds: list[int]) -> int:
    """Hand a sandbox's descriptors to a new init. Return its pid, or 0 if there is none."""
    pid = 0
    try:
        kernel.unshare(kernel.CLONE_NEWPID)
        if (pid := kernel.fork()) == 0:
            init.serve(account, fds, setup)
    except OSError as error:  # Only this sandbox fails. If the template ended, so would every run on it.
        _refuse(fds[0], error)
    kernel.setns(setup.pid_namespace, kernel.CLONE_NEWPID)
    for fd in fds:
        os.close(fd)
    return pid


def _fork_init_for_rehearsal(setup: Setup, account: list[int] | None, fds: list[int], to_close: list[int]) -> int:
    """A child of the template calls this, so the template's own `setup` stays as it is."""
    setup.inherited += tuple(to_close)
    return _fork_init(setup, account, fds)


def _refuse(sandbox_control_fd: int, error: OSError) -> None:
    """Tell the daemon why there is no init, in the words that init would use."""
    sandbox_control = packets.Socket(fileno=sandbox_control_fd)
    with suppress(OSError):
        packets.send(sandbox_control, {"error": str(error), "passing": True})
    sandbox_control.detach()


class Setup(init.Setup):
    """Gives a child of the template its own namespaces and its own root."""

    def __init__(self, system_steps: list[list[Any]]) -> None:
        super().__init__()
        self._system_steps = system_steps
        self.inherited: tuple[int, ...] = ()  # the template's own descriptors
        self.pid_namespace = -1
        self.init_pages = self.worker_pages = b""  # those that a rehearsal has seen each of them copy
        self.why_no_pages = ""

    def separate(self) -> None:
        for fd in self.inherited:
            os.close(fd)
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        kernel.unshare(_OWN_NAMESPACES)

    def fork_worker(self) -> int:
        pid = kernel.fork()
        pages.copy(self.init_pages if pid else self.worker_pages)
        return pid

    def prepare_worker(self) -> None:
        if "random" in sys.modules:  # the one at-fork hook that matters; see kernel.fork
            sys.modules["random"].seed()
        handler.prepare()

    def build_root(self) -> None:
        """Bring up the loopback, and enter a root with only the system's mounts. The waiting worker moves too."""
        network.bring_loopback_up()
        kernel.mount("tmpfs", layout.NEXT_ROOT, "tmpfs", _NOSUID_NODEV, "mode=755")
        for step in self._system_steps:
            _mount(layout.NEXT_ROOT, [], *step)
        os.chdir(layout.NEXT_ROOT)
        kernel.pivot_root(".", ".")
        kernel.umount2(".", kernel.MNT_DETACH)
        os.chdir("/")
        # Init's files in /proc belong to the template's root. Under a daemon that isn't root, that is the skill's own
        # uid, so the skill could lower init's priority through `autogroup`.
        kernel.mount("/proc/1", "/proc/1", None, kernel.MS_BIND, None)
        _mount("", [], "read-only", "/proc/1", None)

    def mount(self, order: init.Order, sources: list[int]) -> None:
        for step in order["steps"]:
            _mount("", sources, *step)
        for fd in sources:
            os.close(fd)


def _mount(root: str, sources: list[int], kind: str, target: str, detail: Any) -> None:
    """Carry out one of the steps that sandbox/launch/steps.py makes. `sources` came with the order."""
    path = root + target
    if kind == "system":  # the template's own mount, with its flags
        _make_mount_point(path, folder=detail)
        kernel.mount(target, path, None, kernel.MS_BIND | kernel.MS_REC, None)
    elif kind == "new":  # a file system that belongs to this run
        _make_mount_point(path, folder=True)
        fstype, options = detail
        kernel.mount(fstype, path, fstype, kernel.MS_NOSUID if fstype == "devpts" else _NOSUID_NODEV, options)
    elif kind == "resize":
        kernel.mount(None, path, None, kernel.MS_REMOUNT | _NOSUID_NODEV, f"size={detail}")
    elif kind == "attach":  # a detached mount, from the mounter
        index, folder = detail
        _make_mount_point(path, folder=folder)
        kernel.move_mount(sources[index], path)
    elif kind in ("file", "program"):
        mode = 0o444 if kind == "file" else 0o555
        fd = _create(partial(os.open, flags=os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode=mode), path)
        if isinstance(detail, bytes):
            os.write(fd, detail)
        else:
            while os.sendfile(fd, sources[detail], None, 2**30):
                pass
        os.close(fd)
    elif kind == "link":
        _create(partial(os.symlink, detail), path)
    else:
        assert kind == "read-only"
        kernel.mount(None, path, None, kernel.MS_REMOUNT | kernel.MS_BIND | kernel.MS_RDONLY | _NOSUID_NODEV, None)


def _make_mount_point(path: str, *, folder: bool) -> None:
    with suppress(FileExistsError):  # It lies below an earlier mount.
        _create(os.mkdir if folder else os.mknod, path)


def _create(create: Callable[[str], _Made], path: str) -> _Made:
    """Make a file of any kind. The folders above it are made only if that fails, since most are there already."""
    try:
        return create(path)
    except FileNotFoundError:
        _create(os.mkdir, path.rpartition("/")[0])
        return create(path)
