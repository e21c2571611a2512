"""One dict and some descriptors, over a SOCK_SEQPACKET socket that no skill holds.

Every page that a forked Python touches has to be copied, so this stays with the C modules:
marshal for json, and _socket for socket. Nothing that a skill wrote is ever unmarshalled.
"""

from __future__ import annotations

import _socket
import marshal
import os
import struct
from collections.abc import Sequence
from typing import Any

from . import layout

Socket = _socket.socket

_FORMAT = 4  # every Python since 3.4 reads it
_ROOM_FOR_FDS = _socket.CMSG_SPACE(4 * layout.MAX_FDS)


def pair() -> tuple[Socket, Socket]:
    return _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def encode(message: dict[str, Any]) -> bytes:
    return marshal.dumps(message, _FORMAT)


def send(sock: Socket, message: dict[str, Any], fds: Sequence[int] = (), *, close: bool = False) -> None:
    data = encode(message)
    if len(data) > layout.MAX_PACKET:
        raise OSError(f"the run's paths take more than {layout.MAX_PACKET // 1024} KiB")
    sock.sendmsg([data], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))])
    for fd in fds if close else ():
        os.close(fd)


def receive(sock: Socket, size: int = layout.MAX_PACKET) -> tuple[dict[str, Any], list[int]]:
    """The next packet. Raises EOFError once the other side is gone."""
    try:
        data, rights, flags, _ = sock.recvmsg(size, _ROOM_FOR_FDS, _socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:
        return receive(sock, size)  # it left with packets unread, and what it had sent is still queued
    fds = list(struct.unpack(f"{len(rights[0][2]) // 4}i", rights[0][2])) if rights else []
    if flags & _socket.MSG_CTRUNC:
        for fd in fds:
            os.close(fd)
        raise OSError("too many open files to receive a descriptor")
    return marshal.loads(data), fds  # of no bytes, that is an EOFError
