"""Join standard input and output to the daemon's socket. A client on another machine runs this through ssh."""

import argparse
import os
import select
import socket
import threading
from contextlib import suppress

from runnerd.cli import connect
from runnerd.cli.terminal import Exit
from runnerd.client.connections import Connections

_CHUNK = 256 * 1024


def describe(parser: argparse.ArgumentParser) -> None:
    connect.describe_daemon(parser)
    parser.add_argument("--close-at-eof", action="store_true", help="at the end of input, don't wait for answers")


def main(options: argparse.Namespace) -> Exit:
    with Connections(options.socket).take() as sock:
        threading.Thread(target=_forward_requests, args=(sock, options.close_at_eof), daemon=True).start()
        threading.Thread(target=_close_with_the_reader, args=(sock,), daemon=True).start()
        with open(1, "wb", closefd=False) as output, suppress(ConnectionResetError):
            while data := sock.recv(_CHUNK):
                output.write(data)
                output.flush()
    return Exit.OK


def _forward_requests(sock: socket.socket, close_at_eof: bool) -> None:
    with suppress(OSError):
        try:
            while data := os.read(0, _CHUNK):
                sock.sendall(data)
        finally:
            sock.shutdown(socket.SHUT_RDWR if close_at_eof else socket.SHUT_WR)


def _close_with_the_reader(sock: socket.socket) -> None:
    """Or a silent run would go on until it had something to say to nobody."""
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    poll.poll()
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
