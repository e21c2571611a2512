"""The launchers that work on this machine."""

from runnerd.contract.messages import LauncherName
from runnerd.sandbox.bwrap import Bwrap
from runnerd.sandbox.fresh import FreshLauncher
from runnerd.sandbox.plan import LaunchPlan
from runnerd.sandbox.sandbox import Confinement, Launcher


class Launchers:
    def __init__(self, confinement: Confinement) -> None:
        self._confinement = confinement
        self._fresh: FreshLauncher | None = None
        self.default: LauncherName = "fresh"

    def choose(self, plan: LaunchPlan) -> Launcher:
        if self._fresh is None:  # looked for until it is found, so that installing bwrap needs no restart
            self._fresh = FreshLauncher(Bwrap.find(), self._confinement)
        return self._fresh
