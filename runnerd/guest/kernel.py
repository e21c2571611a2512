"""The system calls that Python's `os` lacks, under their own names."""

from __future__ import annotations

import ctypes
import os
import struct

CLONE_NEWUSER = 0x10000000

RESOLVE_NO_SYMLINKS = 0x04
RESOLVE_BENEATH = 0x08

PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
PR_SET_NO_NEW_PRIVS = 38

_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION_3 = 0x20080522
_SYS_OPENAT2 = 437  # calls added since Linux 5.1 have one number on every architecture

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: int | bytes | None, number: int | None = None) -> int:
    words = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    result: int = _libc.syscall(ctypes.c_long(number), *words) if number else getattr(_libc, name)(*words)
    if result < 0:
        errno = ctypes.get_errno()
        raise OSError(errno, f"{name}: {os.strerror(errno)}")
    return result


def prctl(option: int, value: int) -> None:
    _call("prctl", option, value, 0, 0, 0)


def unshare(flags: int) -> None:
    _call("unshare", flags)


def capset_nothing() -> None:
    """Empty the effective, permitted and inheritable sets, and with them the ambient one."""
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def seccomp(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    sock_fprog = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _call("prctl", PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, sock_fprog, 0, 0)


def openat2(folder: int, path: str, flags: int, resolve: int) -> int:
    how = struct.pack("QQQ", flags, 0o644 if flags & os.O_CREAT else 0, resolve)
    return _call("openat2", folder, os.fsencode(path), how, len(how), number=_SYS_OPENAT2)
