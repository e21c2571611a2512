"""`runnerd serve`: accepts clients until a signal says to stop."""

import errno
import gc
import os
import resource
import signal
import socket
from contextlib import suppress

import structlog
import trio

from runnerd.contract import rpc
from runnerd.runs.engine import Engine, open_engine
from runnerd.runs.site import Site
from runnerd.runs.watch import GRACE_SEC
from runnerd.server import listener, systemd
from runnerd.server.config import Config
from runnerd.server.connection import Connection
from runnerd.server.lines import Budget
from runnerd.server.methods import Methods

log = structlog.get_logger()

# After these, accepting works again once something has been freed.
_SURVIVABLE = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.ECONNABORTED}
_STOP_SEC = GRACE_SEC + 3


class Daemon:
    def __init__(self, config: Config, engine: Engine, gid: int | None) -> None:
        self._config = config
        self._engine = engine
        self._gid = gid
        self._methods = Methods(engine)
        self._budget = Budget()
        self._connections: set[Connection] = set()

    async def accept(self, sock: socket.socket, clients: trio.Nursery) -> None:
        sock.setblocking(False)
        while True:
            await trio.lowlevel.wait_readable(sock)
            try:
                self._admit(sock.accept()[0], clients)
            except BlockingIOError:
                continue
            except OSError as error:
                if error.errno not in _SURVIVABLE:
                    raise
                log.error("accept_failed", error=error.strerror)
                await trio.sleep(0.1)

    def _admit(self, sock: socket.socket, clients: trio.Nursery) -> None:
        if refusal := listener.refusal(sock, self._gid):
            error = rpc.RpcError(rpc.PEER_REFUSED, refusal)
        elif len(self._connections) >= self._config.max_connections:
            error = rpc.RpcError(rpc.OVERLOADED, f"The daemon has its {len(self._connections)} connections.")
        else:
            connection = Connection(sock, self._methods, self._budget)
            self._connections.add(connection)
            clients.start_soon(self._serve, connection)
            return
        log.warning("client_refused", error=error.message)
        with sock, suppress(OSError):
            sock.send(rpc.error_line(None, error), socket.MSG_DONTWAIT)

    async def _serve(self, connection: Connection) -> None:
        try:
            await connection.serve()
        except Exception:  # no client takes the daemon down
            log.exception("connection_broke")
        finally:
            self._connections.remove(connection)

    async def stop(self) -> None:
        """Every run gets its result; a client that doesn't read it in time is dropped."""
        self._engine.interrupt()
        for connection in self._connections:
            connection.finish()
        deadline = trio.current_time() + _STOP_SEC
        while self._connections and trio.current_time() < deadline:
            await trio.sleep(0.02)
        for connection in self._connections:
            connection.abandon()


async def serve(config: Config) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))
    # Decoding a large message makes millions of objects, and the default would sweep them again and again.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)
    gid = listener.group_id(config.socket_group)
    activated = systemd.activated_socket()
    path = os.fsdecode(activated.getsockname()) if activated else config.socket
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        site = Site(config, hidden=[os.path.dirname(path)])
        async with open_engine(site) as engine, trio.open_nursery() as clients:
            daemon = Daemon(config, engine, gid)
            with activated or listener.listening(path, gid) as sock:
                if problem := engine.launchers.problem:
                    log.error("sandbox_unavailable", error=problem)
                if reason := engine.launchers.why_not_warm:
                    log.warning("launcher_is_fresh", because=reason)
                if site.why_no_cgroups:
                    log.warning("limits_are_sampled", because=site.why_no_cgroups)
                status = engine.status().enforcement
                log.info("ready", socket=path, limits=status.limits, launcher=status.launcher)
                systemd.notify("READY=1")
                async with trio.open_nursery() as serving:
                    serving.start_soon(daemon.accept, sock, clients)
                    serving.start_soon(systemd.keep_alive)
                    log.info("stopping", signal=signal.Signals(await anext(signals)).name)
                    serving.cancel_scope.cancel()
            systemd.notify("STOPPING=1")
            await daemon.stop()
