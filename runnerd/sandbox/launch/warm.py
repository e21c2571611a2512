"""The warm launcher: each run's sandbox is forked, ahead of time, from a template that bwrap confines.

Starting bwrap and Python is most of the cost of a short run. So each `System` gets one long-lived template, which
keeps sandboxes waiting, each with its own namespaces and a confined worker. A launch takes a spare, and sends it the
run's mounts and job. A job that runs Python takes its spare from a package template, if one is ready for it.

A launch that fails has not started the job, so the caller may safely try the fresh launcher.
"""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress

import trio

from runnerd import beneath
from runnerd.child import Child
from runnerd.config.settings import Settings
from runnerd.contract.messages import LauncherName
from runnerd.guest import layout, packets
from runnerd.sandbox.confinement import Confinement
from runnerd.sandbox.launch import steps
from runnerd.sandbox.launch.bwrap import Bwrap
from runnerd.sandbox.launch.mounter import Mounter
from runnerd.sandbox.launch.package_templates import PackageTemplates
from runnerd.sandbox.launch.template import Template, bwrap_options, first_order
from runnerd.sandbox.plan import LaunchPlan
from runnerd.sandbox.sandbox import Sandbox
from runnerd.sandbox.system import System


class WarmLauncher:
    name: LauncherName = "warm"

    def __init__(
        self, bwrap: Bwrap, confinement: Confinement, settings: Callable[[], Settings], nursery: trio.Nursery
    ) -> None:
        self._bwrap = bwrap
        self._confinement = confinement
        self._settings = settings
        self._nursery = nursery
        self._mounter = Mounter(nursery)
        self._templates: dict[System, Template] = {}
        self.package_templates = PackageTemplates(bwrap, confinement, settings, nursery)

    @asynccontextmanager
    async def launch(self, plan: LaunchPlan) -> AsyncIterator[Sandbox]:
        if plan.preload and plan.kept:  # It stays with its template for all of its commands, so that is worth a wait.
            await self.package_templates.wait_for(plan)
        with self.package_templates.use(plan) as preloaded:
            async with (preloaded or self._template(plan.system)).sandbox() as sandbox:
                run_steps, binds, files = steps.for_run(plan.mounts)
                if preloaded and plan.is_command:
                    run_steps[:0] = steps.for_python_relay(plan.system)
                    sandbox.variables["BASH_ENV"] = layout.BASH_ENV
                with ExitStack() as sources:
                    fds = [sources.enter_context(beneath.held(tree)) for tree in await self._mounter.detach(binds)]
                    fds += [sources.enter_context(beneath.held(file.open())) for file in files]
                    sandbox.begin(plan, run_steps, fds)
                yield sandbox

    def _template(self, system: System) -> Template:
        template = self._templates.get(system)
        if template is None or template.retired:
            template = self._templates[system] = Template(self._nursery)
            idle_sec = self._settings().template_idle_sec
            self._nursery.start_soon(template.run, self._start(system), self._confinement, idle_sec)
        return template

    @asynccontextmanager
    async def _start(self, system: System) -> AsyncIterator[tuple[Child, socket.socket]]:
        async with self._bwrap.start(system, [], bwrap_options(self._confinement), "template") as (process, control):
            with suppress(ConnectionError):
                packets.send(control, first_order(system, self._confinement))
            yield process, control
