"""One template process (guest/privileged/template.py), and the sandboxes that it has forked ahead.

What must hold:

- A sandbox serves one run and is then destroyed. The template never sees a job, so it carries nothing between runs.
- A retired template gets no new launches. It is stopped only after its last run, since its pid namespace holds theirs.
"""

import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

import structlog
import trio

from runnerd.child import Child
from runnerd.guest import layout, packets
from runnerd.sandbox import seccomp
from runnerd.sandbox.confinement import Confinement
from runnerd.sandbox.launch import steps
from runnerd.sandbox.launch.bwrap import start_failure
from runnerd.sandbox.sandbox import Sandbox, Unavailable
from runnerd.sandbox.system import System
from runnerd.sharing.pool import Pool

log = structlog.get_logger()

SPARES = 3  # With two, a busy daemon's cores sometimes wait for a fork. A fourth gains nothing.
# Spares go to those who wait in order of arrival. With few places for each tenant in that line, they take turns.
_TURNS = Pool("turns at a spare sandbox", size=4 * SPARES, per_tenant=SPARES)
_FORK_ATTEMPTS = 3  # in a row, before the template itself is taken to be at fault
_RETRY_SEC = 0.1
# A template holds on to the files that it mounted and imported, so even a busy one is replaced to pick up upgrades.
_MAX_AGE_SEC = 3600

_CAPABILITIES = (
    "CAP_SYS_ADMIN",  # namespaces and mounts
    "CAP_NET_ADMIN",  # bringing a run's loopback up, and giving it the addresses of granted hosts
    "CAP_NET_BIND_SERVICE",  # listening there on ports such as 53 and 443
)
_AS_ROOT = ("CAP_SETUID", "CAP_SETGID")
# Uid 0 of its own user namespace, or bwrap would nest a second one that has no power over the first's
# pid namespace. Mapping a run's uid onto that 0 takes CAP_SETFCAP.
_AS_USER = ["--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "CAP_SETFCAP"]


Started = AbstractAsyncContextManager[tuple[Child, socket.socket]]  # the process and its control socket


def bwrap_options(confinement: Confinement) -> list[str]:
    options = ["--setenv", "LD_BIND_NOW", "1"]  # Resolve symbols once, and not again in every fork.
    options += ["--dir", layout.NEXT_ROOT]
    for capability in _CAPABILITIES + (_AS_ROOT if confinement.account else ()):
        options += ["--cap-add", capability]
    return options if confinement.account else options + _AS_USER


def first_order(system: System, confinement: Confinement) -> dict[str, object]:
    """Return what every template is sent when it starts."""
    filters = seccomp.compile_in_two_steps(cgroup=bool(confinement.cgroups))
    return {"steps": steps.for_system(system), "account": confinement.account, "filters": filters}


async def _log_failed_rehearsal(control: socket.socket) -> None:
    """A template that has started sends the daemon no message but this one."""
    await trio.lowlevel.wait_readable(control)
    with suppress(EOFError, OSError):
        log.warning("rehearsal_failed", error=packets.receive(control)[0]["rehearsal_failed"])


class Template:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._send_spare, self._spares = trio.open_memory_channel[Sandbox](0)
        self._failure = Unavailable("The template has ended.")
        self.active_runs = 0
        self._last_used = trio.current_time()
        self._running = trio.CancelScope()
        self.retired = False
        self.has_failed = False  # whether it could not fork

    @asynccontextmanager
    async def sandbox(self) -> AsyncIterator[Sandbox]:
        """Yield a spare sandbox for one run, and close it afterwards."""
        self.active_runs += 1
        sandbox = None
        try:
            sandbox = await self._take_spare()
            yield sandbox
        finally:
            self.active_runs -= 1
            self._last_used = trio.current_time()
            if sandbox:
                await self._close(sandbox)

    async def _close(self, sandbox: Sandbox) -> None:
        """After its report only init is left, and it is exiting. The result needn't wait for that."""
        if sandbox.report().exit_code is None:
            await sandbox.aclose()
        elif sandbox.cgroup:  # That can be removed only once it is empty.
            self._nursery.start_soon(sandbox.aclose)
        else:
            sandbox.close_descriptors()

    async def _take_spare(self) -> Sandbox:
        """Return a spare that is still alive, waiting if none is ready. Raise Unavailable if no more will come."""
        with suppress(trio.WouldBlock, trio.EndOfChannel):
            spare = self._spares.receive_nowait()  # This saves a turn of the event loop.
            if not spare.is_gone():
                return spare
            await spare.aclose()
        async with _TURNS.place():
            async for spare in self._spares:
                if not spare.is_gone():
                    return spare
                await spare.aclose()
        raise Unavailable(str(self._failure))

    def stop_if_idle(self) -> None:
        """Retire it. It ends at once if it has no run, and else soon after its last."""
        self.retired = True
        if not self.active_runs:
            self._running.cancel()

    async def run(self, started: Started, confinement: Confinement, idle_sec: float) -> None:
        """Start the template and keep spares ready, until it dies, has been idle for `idle_sec`, or grows old."""
        with self._send_spare, self._running:
            try:
                async with started as (process, control), trio.open_nursery() as nursery:
                    for _ in range(SPARES):
                        nursery.start_soon(self._fork_ahead, process, control, confinement)
                    nursery.start_soon(_log_failed_rehearsal, control)
                    nursery.start_soon(self._expire, idle_sec, nursery.cancel_scope)
                    await trio.lowlevel.wait_readable(process.pidfd)
                    self.retired = True
                    nursery.cancel_scope.cancel()
                    stderr, killed_by = process.read_stderr(), process.killed_by()
                    self._failure = start_failure(stderr, killed_by)
                    log.warning("template_died", signal=killed_by, stderr=stderr, runs=self.active_runs)
            except (OSError, Unavailable) as error:
                self._failure = Unavailable(f"The template did not start: {error}.")
                log.warning("template_did_not_start", error=str(error))
            finally:
                self.retired = True

    async def _fork_ahead(self, process: Child, control: socket.socket, confinement: Confinement) -> None:
        """Keep one spare ready: fork it, wait until a run takes it, and fork the next."""
        failures = 0
        while True:
            spare = None
            try:
                spare = Sandbox(confinement)
                spare.send_guest_ends(control)
                await spare.await_ready(process.pidfd)
                failures = 0
                await self._send_spare.send(spare)
                spare = None
            except (OSError, EOFError, Unavailable) as error:
                await trio.sleep(_RETRY_SEC)  # If the template is dying, let `run` report its stderr, which says more.
                failures += 1
                log.warning("spare_failed", error=str(error) or "it was killed", in_a_row=failures)
                if failures < _FORK_ATTEMPTS:
                    continue
                self._failure = error if isinstance(error, Unavailable) else Unavailable(f"No fork: {error!r}.")
                self.retired = self.has_failed = True  # the runs that it has may finish
                self._send_spare.close()
                return
            except trio.ClosedResourceError:
                return
            finally:
                if spare:
                    await spare.aclose()

    async def _expire(self, idle_sec: float, scope: trio.CancelScope) -> None:
        """Cancel `scope` once the template has no runs, and is either retired or has been idle for `idle_sec`."""
        too_old = trio.current_time() + _MAX_AGE_SEC
        while self.active_runs or not (self.retired or trio.current_time() >= self._last_used + idle_sec):
            await trio.sleep(min(idle_sec, 5))
            if trio.current_time() > too_old:
                self.retired = True
        self.retired = True
        scope.cancel()
