"""The sockets through which the daemon is a sandbox's network. Init makes them before it drops its capabilities.

A sandbox has only its own loopback. The daemon answers on these sockets, and there is no other way out.
"""

from __future__ import annotations

import _socket
import fcntl
import os
import struct
from contextlib import suppress

from .. import kernel, layout, packets
from . import privileges

_LOOPBACK_UP = struct.pack("16sH22x", b"lo", 1)
_LOOPBACK_INDEX = 1

# See rtnetlink(7).
_RTM_NEWADDR = 20
_REQUEST_TO_CREATE = 0x401
_IFA_F_NODAD = 2
_IFA_LOCAL = 2


def bring_loopback_up() -> None:
    sock = packets.Socket()
    fcntl.ioctl(sock, kernel.SIOCSIFFLAGS, _LOOPBACK_UP)
    sock.close()


def enter_own_namespace() -> None:
    """Leave the network that bwrap made for an ordinary user, since nobody inside may configure that one.

    The new user namespace owns the new network and nothing else, so its capabilities can't change a mount.
    """
    try:
        privileges.enter_user_namespace(os.getuid(), os.getgid(), kernel.CLONE_NEWNET)
        kernel.drop_bounding_set()
        bring_loopback_up()
    except PermissionError:
        raise OSError(layout.NO_OWN_NETWORK) from None


def open_exits() -> list[int]:
    """Return the proxy's listener and, if this sandbox may bind port 53, the resolver's socket."""
    exits = [_listen("127.0.0.1", layout.EXIT_PORT)]
    resolver = packets.Socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        resolver.bind((layout.RESOLVER, 53))
    except PermissionError:
        resolver.close()
        return exits
    return [*exits, resolver.detach()]


def open_ports(networks: list[tuple[str, int]], ports: list[tuple[str, int]]) -> dict[int, int]:
    """Give the loopback these networks, and listen on these ports. Return the listeners by position.

    What fails, as it does without IPv6 or without the capability, is left out. The daemon warns of it.
    """
    for address, prefix_length in networks:
        with suppress(OSError):
            _add_network(address, prefix_length)
    opened = {}
    for number, (address, port) in enumerate(ports):
        with suppress(OSError):
            opened[number] = _listen(address, port)
    return opened


def _family(address: str) -> int:
    return _socket.AF_INET6 if ":" in address else _socket.AF_INET


def _listen(address: str, port: int) -> int:
    sock = packets.Socket(_family(address))
    try:
        sock.bind((address, port))
        sock.listen(128)
        return sock.detach()
    finally:
        sock.close()


def _add_network(address: str, prefix_length: int) -> None:
    """On a loopback interface, every address of an IPv4 network is the machine's own."""
    packed = _socket.inet_pton(_family(address), address)
    body = struct.pack("BBBBI", _family(address), prefix_length, _IFA_F_NODAD, 0, _LOOPBACK_INDEX)
    body += struct.pack("HH", 4 + len(packed), _IFA_LOCAL) + packed
    sock = packets.Socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _socket.NETLINK_ROUTE)
    try:
        sock.send(struct.pack("IHHII", 16 + len(body), _RTM_NEWADDR, _REQUEST_TO_CREATE, 0, 0) + body)
    finally:
        sock.close()
