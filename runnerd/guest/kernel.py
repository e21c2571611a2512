"""The system calls that Python's `os` lacks, under their own names.

A Python has only the calls and constants of the libc that it was built against, and portable builds, such as
conda-forge's, use an old one. So the memfd and pidfd calls are made here too, on every Python.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import struct
import sys
from collections.abc import Callable

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_RDONLY = 1  # these three are also mount_setattr's MOUNT_ATTR_*
MS_NOSUID = 2
MS_NODEV = 4
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MNT_DETACH = 2

RESOLVE_NO_SYMLINKS = 0x04
RESOLVE_BENEATH = 0x08

MFD_ALLOW_SEALING = 2
F_ADD_SEALS = 1033
F_SEAL_SHRINK = 2
F_SEAL_GROW = 4
F_SEAL_WRITE = 8

P_PIDFD = 3  # for `os.waitid`

SIOCSIFFLAGS = 0x8914  # the ioctl that brings a network interface up

PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
PR_SET_NO_NEW_PRIVS = 38

_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION_3 = 0x20080522
_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4
_MFD_CLOEXEC = 1

# Calls added since Linux 5.1 have one number on every architecture, and older libcs lack them.
_NUMBERS = {
    "pidfd_send_signal": 424,
    "open_tree": 428,
    "move_mount": 429,
    "pidfd_open": 434,
    "openat2": 437,
    "mount_setattr": 442,
}
# These are older, and have one number on x86-64 and another on arm64.
if os.uname().machine == "x86_64":
    _NUMBERS |= {"kcmp": 312, "renameat2": 316, "memfd_create": 319}
else:
    _NUMBERS |= {"kcmp": 272, "renameat2": 276, "memfd_create": 279}
_RENAME_EXCHANGE = 2
_KCMP_VM = 1
_IOVEC_SIZE = struct.calcsize("PN")
_ENCODING = sys.getfilesystemencoding()

# How many arguments each call takes.
_ARGUMENTS = {
    "capset": 2,
    "fork": 0,
    "kcmp": 5,
    "memfd_create": 2,
    "mount": 5,
    "mount_setattr": 5,
    "move_mount": 5,
    "open_tree": 3,
    "openat2": 4,
    "pidfd_open": 2,
    "pidfd_send_signal": 4,
    "pivot_root": 2,
    "prctl": 5,
    "process_vm_writev": 6,
    "renameat2": 5,
    "setns": 2,
    "umount2": 2,
    "unshare": 1,
}

_libc = ctypes.PyDLL(None, use_errno=True)  # keeps the GIL, as `fork` needs; no call here waits for long


def _function(name: str, arguments: int) -> Callable[..., int]:
    """Return a call whose arguments are whole machine words: numbers, bytes or None, and never a `str`."""
    number = _NUMBERS.get(name)
    function = _libc["syscall" if number else name]
    function.argtypes = [ctypes.c_void_p] * (arguments + 1 if number else arguments)
    return functools.partial(function, number) if number else function


_FUNCTIONS = {name: _function(name, arguments) for name, arguments in _ARGUMENTS.items()}


def _call(name: str, *arguments: int | bytes | None) -> int:
    result = _FUNCTIONS[name](*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _encoded(text: str | None) -> bytes | None:
    """Do what `os.fsencode` does, in a third of the time."""
    return None if text is None else text.encode(_ENCODING, "surrogateescape")


def fork() -> int:
    """Call libc's fork. The process must have one thread and hold no lock.

    `os.fork` also rebuilds the state of threading and logging, which writes to some 200 pages, and copying them
    costs more than the fork. `handler.prepare` repairs the little that goes stale.
    """
    return _call("fork")


def prctl(option: int, value: int) -> None:
    _call("prctl", option, value, 0, 0, 0)


def unshare(flags: int) -> None:
    _call("unshare", flags)


def setns(fd: int, kind: int) -> None:
    _call("setns", fd, kind)


def mount(source: str | None, target: str, fstype: str | None, flags: int, options: str | None) -> None:
    _call("mount", _encoded(source), _encoded(target), _encoded(fstype), flags, _encoded(options))


def umount2(target: str, flags: int) -> None:
    _call("umount2", _encoded(target), flags)


def pivot_root(new_root: str, put_old: str) -> None:
    _call("pivot_root", _encoded(new_root), _encoded(put_old))


def open_tree(path: str) -> int:
    """Return a descriptor for a detached copy of the mounts at and below a path."""
    return _call("open_tree", _AT_FDCWD, _encoded(path), _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC)


def mount_setattr(tree: int, flags: int) -> None:
    """Set flags on a whole tree, and cut it off from the mounts that the host makes later."""
    attributes = struct.pack("QQQQ", flags, 0, MS_PRIVATE, 0)
    _call("mount_setattr", tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, attributes, len(attributes))


def move_mount(tree: int, target: str) -> None:
    _call("move_mount", tree, b"", _AT_FDCWD, _encoded(target), _MOVE_MOUNT_F_EMPTY_PATH)


def memfd_create(name: str, flags: int = 0) -> int:
    """Return a descriptor for a new file in memory. Like those that `os` makes, it is closed on exec."""
    return _call("memfd_create", _encoded(name), flags | _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return _call("pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _call("pidfd_send_signal", pidfd, number, None, 0)


def share_memory(one: int, other: int) -> bool:
    """Return whether two processes have one address space, or False if the kernel won't tell."""
    try:
        return _call("kcmp", one, other, _KCMP_VM, 0, 0) == 0
    except OSError:
        return False


def rewrite(iovecs: bytes) -> None:
    """Overwrite some parts of this process's memory with what they hold already. `iovecs` is a C array."""
    count = len(iovecs) // _IOVEC_SIZE
    _call("process_vm_writev", os.getpid(), iovecs, count, iovecs, count, 0)


def exchange(one: str, other: str) -> None:
    """Swap what two paths name, in one step."""
    _call("renameat2", _AT_FDCWD, _encoded(one), _AT_FDCWD, _encoded(other), _RENAME_EXCHANGE)


def syncfs(fd: int) -> None:
    ctypes.CDLL(None).syncfs(fd)  # This call can wait for long, so it releases the GIL.


def capset_nothing() -> None:
    """Empty the effective, permitted and inheritable sets, and with them the ambient one."""
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def drop_bounding_set() -> None:
    prctl_ = _FUNCTIONS["prctl"]
    for capability in range(64):
        if prctl_(PR_CAPBSET_DROP, capability, 0, 0, 0) < 0:
            if ctypes.get_errno() == errno.EINVAL:  # past the last one that this kernel knows
                return
            raise OSError(ctypes.get_errno(), "the bounding set can't be emptied")


def seccomp(program: bytes) -> None:
    sock_fprog = struct.pack("HP", len(program) // 8, ctypes.cast(ctypes.c_char_p(program), ctypes.c_void_p).value)
    _call("prctl", PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, sock_fprog, 0, 0)


def openat2(folder: int, path: str, flags: int, resolve: int) -> int:
    how = struct.pack("QQQ", flags, 0o644 if flags & os.O_CREAT else 0, resolve)
    return _call("openat2", folder, _encoded(path), how, len(how))
