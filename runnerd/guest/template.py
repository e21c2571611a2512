"""The warm launcher's template: a Python with its imports done, that forks a sandbox for each run.

It never runs a skill's code and never sees a request: it gets a run's sockets, forks, and closes
them. Its child is privileged until the mounts are in place. This file and privileges.py are all
that happens in that time.
"""

from __future__ import annotations

import fcntl
import gc
import os
import signal
import socket
import struct
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from . import handler, init, kernel, layout, packets

_OWN_NAMESPACES = (
    kernel.CLONE_NEWNS | kernel.CLONE_NEWNET | kernel.CLONE_NEWIPC | kernel.CLONE_NEWUTS | kernel.CLONE_NEWCGROUP
)
_PLAIN = kernel.MS_NOSUID | kernel.MS_NODEV
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def main(door_fd: int) -> NoReturn:
    door = socket.socket(fileno=door_fd)
    skeleton = packets.receive(door)[0]["steps"]
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps; the daemon watches each init by pidfd
    os.umask(0o022)
    handler.rehearse()
    gc.collect()
    gc.freeze()  # a child's collector then doesn't write to, and so copy, the pages that it shares
    with suppress(EOFError):
        while True:
            opening, fds = packets.receive(door)
            kernel.unshare(kernel.CLONE_NEWPID)
            with suppress(OSError):  # no fork: the daemon sees this run's sockets close, and the others go on
                if kernel.fork() == 0:
                    door.close()
                    os.close(own_pids)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    init.serve(opening, fds, partial(_isolate, skeleton), _finish_mounts, handler.prepare)
            kernel.setns(own_pids, kernel.CLONE_NEWPID)
            for fd in fds:
                os.close(fd)
    os._exit(0)


def _isolate(skeleton: list[list[Any]]) -> None:
    """New namespaces, and a new root that has only the system's mounts. Done before any run is known."""
    kernel.unshare(_OWN_NAMESPACES)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    root = layout.NEXT_ROOT
    kernel.mount("tmpfs", root, "tmpfs", _PLAIN, "mode=755")
    for step in skeleton:
        _mount(root, [], *step)
    os.chdir(root)
    kernel.pivot_root(".", ".")
    kernel.umount2(".", kernel.MNT_DETACH)
    os.chdir("/")


def _finish_mounts(order: init.Order, sources: list[int]) -> None:
    for step in order["steps"]:
        _mount("", sources, *step)
    for fd in sources:
        os.close(fd)


def _mount(root: str, sources: list[int], kind: str, target: str, detail: Any) -> None:
    path = root + target
    if kind == "system":  # the template's own mount, with its flags
        _make_mount_point(path, folder=os.path.isdir(target))
        kernel.mount(target, path, None, kernel.MS_BIND | kernel.MS_REC, None)
    elif kind == "new":  # a file system that belongs to this run
        _make_mount_point(path, folder=True)
        fstype, options = detail
        kernel.mount(fstype, path, fstype, kernel.MS_NOSUID if fstype == "devpts" else _PLAIN, options)
    elif kind == "resize":
        kernel.mount(None, path, None, kernel.MS_REMOUNT | _PLAIN, f"size={detail}")
    elif kind == "attach":  # a detached mount, from the mounter
        index, folder = detail
        _make_mount_point(path, folder=folder)
        kernel.move_mount(sources[index], path)
    elif kind == "file":
        _make_folder(path.rpartition("/")[0])
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)
        while os.sendfile(fd, sources[detail], None, 2**30):
            pass
        os.close(fd)
    elif kind == "link":
        _make_folder(path.rpartition("/")[0])
        os.symlink(detail, path)
    else:
        assert kind == "read-only"
        kernel.mount(None, path, None, kernel.MS_REMOUNT | kernel.MS_BIND | kernel.MS_RDONLY | _PLAIN, None)


def _make_mount_point(path: str, *, folder: bool) -> None:
    if folder:
        _make_folder(path)
    elif not os.access(path, os.F_OK):
        _make_folder(path.rpartition("/")[0])
        os.mknod(path)


def _make_folder(path: str) -> None:
    if path and not os.access(path, os.F_OK):
        _make_folder(path.rpartition("/")[0])
        os.mkdir(path)
