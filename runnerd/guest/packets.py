"""One JSON object and some descriptors, over a SOCK_SEQPACKET socket that no skill holds."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

from . import layout


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(sock: socket.socket, message: dict[str, Any], fds: Sequence[int] = ()) -> None:
    data = json.dumps(message).encode()
    if len(data) > layout.MAX_PACKET:
        raise OSError(f"the run's paths take more than {layout.MAX_PACKET // 1024} KiB")
    socket.send_fds(sock, [data], fds)


def receive(sock: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """The next packet. Raises EOFError once the other side is gone."""
    try:
        data, fds, flags, _ = socket.recv_fds(sock, layout.MAX_PACKET, layout.MAX_FDS)
    except ConnectionResetError:
        return receive(sock)  # it left with packets unread, and what it had sent is still queued
    if flags & socket.MSG_CTRUNC:
        for fd in fds:
            os.close(fd)
        raise OSError("too many open files to receive a descriptor")
    if not data:
        raise EOFError
    for fd in fds:
        os.set_inheritable(fd, False)
    return json.loads(data), fds
