"""The launchers that work on this machine."""

from collections.abc import Callable

from runnerd.contract.messages import LauncherName
from runnerd.sandbox.bwrap import Bwrap
from runnerd.sandbox.fresh import FreshLauncher
from runnerd.sandbox.plan import LaunchPlan
from runnerd.sandbox.probe import probe
from runnerd.sandbox.sandbox import Confinement, Launcher, Unavailable
from runnerd.sandbox.system import System


class Launchers:
    def __init__(self, confinement: Confinement) -> None:
        self._confinement = confinement
        self._fresh: FreshLauncher | None = None
        self.default: LauncherName = "fresh"
        self.problem: str | None = None  # why no sandbox started, when the probe tried

    async def probe(self, system: Callable[[], System]) -> None:
        try:
            await probe(self._fresh_launcher(), system())
        except Unavailable as error:
            self.problem = str(error)

    def choose(self, plan: LaunchPlan) -> Launcher:
        return self._fresh_launcher()

    def _fresh_launcher(self) -> FreshLauncher:
        if self._fresh is None:  # looked for until it is found, so that installing bwrap needs no restart
            self._fresh = FreshLauncher(Bwrap.find(), self._confinement)
        return self._fresh
