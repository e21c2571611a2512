"""The fresh launcher: a new bwrap, and a new Python in it, for each run."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from runnerd.contract.messages import LauncherName
from runnerd.guest import layout
from runnerd.sandbox.confinement import Confinement
from runnerd.sandbox.launch.bwrap import Bwrap, start_failure
from runnerd.sandbox.plan import LaunchPlan
from runnerd.sandbox.sandbox import Sandbox, Unavailable

_AS_USER = ["--unshare-user", "--uid", str(layout.UID), "--gid", str(layout.GID)]
# A user namespace made by root would map to root, whom no process limit binds. So the guest
# starts with the power to change to the unprivileged account, and makes the namespace itself.
_AS_ROOT = ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
_AS_ROOT += ["--cap-add", "CAP_NET_ADMIN", "--cap-add", "CAP_NET_BIND_SERVICE"]  # see guest/privileged/network.py


class FreshLauncher:
    name: LauncherName = "fresh"

    def __init__(self, bwrap: Bwrap, confinement: Confinement) -> None:
        self._bwrap = bwrap
        self._confinement = confinement
        self._own_network = not confinement.account

    @asynccontextmanager
    async def launch(self, plan: LaunchPlan) -> AsyncIterator[Sandbox]:
        async with AsyncExitStack() as stack:
            try:
                sandbox = await stack.enter_async_context(self._launch(plan))
            except Unavailable as error:
                if layout.NO_OWN_NETWORK not in str(error):
                    raise
                # AppArmor may deny it. The network that bwrap made is as closed, but only the proxy can serve it.
                self._own_network = False
                sandbox = await stack.enter_async_context(self._launch(plan))
            yield sandbox

    @asynccontextmanager
    async def _launch(self, plan: LaunchPlan) -> AsyncIterator[Sandbox]:
        privileges = _AS_ROOT if self._confinement.account else _AS_USER
        async with (
            self._bwrap.start(plan.system, plan.mounts, privileges, "init") as (bwrap, control),
            Sandbox(self._confinement) as sandbox,
        ):
            try:
                sandbox.send_guest_ends(control, own_network=self._own_network)
                await sandbox.await_ready(bwrap.pidfd)
                sandbox.begin(plan)
            except (EOFError, ConnectionError):
                raise start_failure(await bwrap.stderr_after_exit(), bwrap.killed_by()) from None
            yield sandbox
            await sandbox.aclose()
            with trio.move_on_after(1):  # If bwrap were killed before it has reaped init, the host would have to.
                await trio.lowlevel.wait_readable(bwrap.pidfd)
