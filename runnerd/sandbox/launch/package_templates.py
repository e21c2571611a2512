"""The templates that have imported packages (guest/privileged/preloader.py): starting, finding and evicting them.

A template is started once a run that could have used it is over, so that run isn't slowed. Until it is ready, and
whenever there is no room for it, runs take the system's plain template and start a Python of their own.
"""

import math
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace

import structlog
import trio

from runnerd.child import Child
from runnerd.config.profiles import MIB
from runnerd.config.settings import Settings
from runnerd.contract.messages import TemplateStatus
from runnerd.guest import layout, packets
from runnerd.sandbox.confinement import Confinement
from runnerd.sandbox.launch.bwrap import Bwrap
from runnerd.sandbox.launch.eviction import Room, Standing, to_evict
from runnerd.sandbox.launch.template import Template, bwrap_options, first_order
from runnerd.sandbox.mounts import Bind, File, Mask, RunMount, Tmpfs
from runnerd.sandbox.plan import LaunchPlan, Preload
from runnerd.sandbox.sandbox import Unavailable
from runnerd.sandbox.system import HOME, System
from runnerd.sharing.memo import Memo
from runnerd.sharing.pool import Pool
from runnerd.sharing.share import Share, acting_for, current_share

log = structlog.get_logger()

_STARTS = Pool("starts of package templates", size=2, per_tenant=1)
_IMPORT_SEC = 120
_KEPT_WAITS_SEC = 10  # for its template, after which it does without
_RESULT_FIRST_SEC = 0.02  # from a run's end to its template's start, which would compete with the run's last steps
_RETRY_SEC = 600  # after a template has failed to start
_HALF_LIFE_SEC = 120  # of a use
_REMEMBERED = 1024
_SCRATCH_BYTES = 64 * MIB

_Key = tuple[System, Preload]


@dataclass
class _Demand:
    """What is known of one set of imports, whether or not it has a template."""

    memory: int = 0  # of its last template
    not_before: float = 0
    _uses: float = 0
    _counted_at: float = 0

    @property
    def uses(self) -> float:
        return self._uses * math.pow(0.5, (trio.current_time() - self._counted_at) / _HALF_LIFE_SEC)

    def count_use(self) -> None:
        self._uses, self._counted_at = self.uses + 1, trio.current_time()


@dataclass(eq=False)
class _Entry:
    key: _Key
    demand: _Demand
    template: Template
    started_for: str  # a tenant
    is_ready: bool = False
    settled: trio.Event = field(default_factory=trio.Event)  # once it is ready, or never will be
    latest_of: set[str] = field(default_factory=set)
    kept_by: Counter[str] = field(default_factory=Counter)

    @property
    def holders(self) -> frozenset[str]:
        return frozenset(+self.kept_by) | (set() if self.template.retired else {self.started_for})

    def standing(self) -> Standing:
        is_busy = bool(self.template.active_runs) or not self.is_ready
        return Standing(self.demand.uses, self.demand.memory, self.holders, frozenset(self.latest_of), is_busy)


class PackageTemplates:
    def __init__(
        self, bwrap: Bwrap, confinement: Confinement, settings: Callable[[], Settings], nursery: trio.Nursery
    ) -> None:
        self._bwrap = bwrap
        self._confinement = confinement
        self._settings = settings
        self._nursery = nursery
        self._entries: list[_Entry] = []  # A retired one stays here, and takes its place, until its last run is over.
        self._demands: Memo[_Key, _Demand] = Memo(_REMEMBERED)

    def statuses(self) -> list[TemplateStatus]:
        return [
            TemplateStatus(list(entry.key[1].distributions), entry.demand.memory // MIB, entry.template.active_runs)
            for entry in self._entries
            if entry.is_ready
        ]

    @contextmanager
    def use(self, plan: LaunchPlan) -> Iterator[Template | None]:
        """Yield the plan's template if it is ready. If it has none, one may be started when the block ends."""
        if not plan.preload:
            yield None
            return
        key, tenant = (plan.system, plan.preload), current_share().tenant
        entry = self._find(key)
        (entry.demand if entry else self._demand(key)).count_use()
        if not (entry and entry.is_ready) or (plan.kept and not self._may_hold(entry, tenant)):
            yield None
            self._start(key, plan, after_sec=_RESULT_FIRST_SEC)
            return
        for other in self._entries:
            other.latest_of.discard(tenant)
        entry.latest_of.add(tenant)
        entry.kept_by[tenant] += plan.kept
        try:
            yield entry.template
        finally:
            entry.kept_by[tenant] -= plan.kept

    async def wait_for(self, plan: LaunchPlan) -> None:
        """Start the plan's template if there is room for it, and wait a while for it to be ready."""
        assert plan.preload
        share, began = current_share(), trio.current_time()
        if entry := self._start((plan.system, plan.preload), plan):
            with trio.move_on_after(max(min(_KEPT_WAITS_SEC, share.seconds_left), 0)):
                await entry.settled.wait()
            share.count_wait(trio.current_time() - began)

    def _find(self, key: _Key) -> _Entry | None:
        return next((entry for entry in self._entries if entry.key == key and not entry.template.retired), None)

    def _demand(self, key: _Key) -> _Demand:
        demand = self._demands.get(key) or _Demand()
        self._demands.put(key, demand)
        return demand

    def _room(self) -> Room:
        return Room(self._settings().max_templates, self._settings().templates_mb * MIB)

    def _may_hold(self, entry: _Entry, tenant: str) -> bool:
        """A kept sandbox keeps its template from being evicted, so it counts toward its tenant's places."""
        others = sum(tenant in other.holders for other in self._entries if other is not entry)
        return others < self._room().places_for_one

    def _start(self, key: _Key, plan: LaunchPlan, after_sec: float = 0) -> _Entry | None:
        if entry := self._find(key):
            return entry
        entry = _Entry(key, self._demand(key), Template(self._nursery), current_share().tenant)
        if trio.current_time() < entry.demand.not_before or not self._make_room(entry):
            return None
        self._entries.append(entry)
        with acting_for(Share(entry.started_for)):  # it outlives this request, and has no queue_sec
            self._nursery.start_soon(self._run, entry, plan, after_sec)
        return entry

    def _make_room(self, newcomer: _Entry) -> bool:
        present = {entry.standing(): entry for entry in self._entries if entry is not newcomer and _takes_room(entry)}
        evicted = to_evict(list(present), newcomer.standing(), newcomer.started_for, self._room())
        for standing in evicted or ():
            present[standing].template.stop_if_idle()
        return evicted is not None

    async def _run(self, entry: _Entry, plan: LaunchPlan, after_sec: float) -> None:
        as_it_runs = replace(self._confinement, account=None)  # it has become that account itself
        try:
            await trio.sleep(after_sec)
            await entry.template.run(self._started(entry, plan), as_it_runs, self._settings().template_idle_sec)
        except Exception:  # Runs can do without it, so a fault here must cost nothing else.
            log.exception("template_broke")
        finally:
            self._entries.remove(entry)
            entry.settled.set()
            if not entry.is_ready or entry.template.has_failed:
                entry.demand.not_before = trio.current_time() + _RETRY_SEC

    @asynccontextmanager
    async def _started(self, entry: _Entry, plan: LaunchPlan) -> AsyncIterator[tuple[Child, socket.socket]]:
        system, preload = entry.key
        options = bwrap_options(self._confinement)
        options += [word for name, value in preload.variables for word in ("--setenv", name, value)]
        # Packages try these at import. Without /dev/shm, joblib would settle on one process for good.
        mounts: list[RunMount] = [Tmpfs(folder, _SCRATCH_BYTES) for folder in ("/tmp", "/dev/shm", HOME)]
        mounts += [mount for mount in plan.mounts if isinstance(mount, File) and mount.target.startswith("/sys/")]
        order = first_order(system, self._confinement) | {
            "modules": preload.modules,
            "masked": [mount.target for mount in plan.mounts if isinstance(mount, Mask)],
        }
        async with AsyncExitStack() as always:
            # Each run mounts its own set, which has the same files, in the folder's place. The folder stays all the
            # same, or /proc/self/maps would call the libraries deleted, and threadpoolctl would not find them.
            async with _STARTS.place():
                if preload.distributions:
                    folder = await always.enter_async_context(preload.assembled())
                    mounts.append(Bind(layout.PYTHON_PACKAGES, folder))
                started = self._bwrap.start(system, mounts, options, "preloader", flags=())
                process, control = await always.enter_async_context(started)
                entry.demand.memory, failed = await _import_packages(process, control, order)
            if not self._make_room(entry):
                raise Unavailable(f"There is no room for its {entry.demand.memory // MIB} MiB (max_templates_mb)")
            entry.is_ready = True
            entry.settled.set()
            memory_mb = entry.demand.memory // MIB
            log.info("template_ready", packages=preload.distributions, memory_mb=memory_mb, not_imported=failed)
            yield process, control


def _takes_room(entry: _Entry) -> bool:
    return not entry.template.retired or bool(entry.template.active_runs)


async def _import_packages(process: Child, control: socket.socket, order: dict[str, object]) -> tuple[int, list[str]]:
    """Have a new template do its imports. Return its memory, and the modules that it could not import."""
    with suppress(ConnectionError, EOFError), trio.move_on_after(_IMPORT_SEC):
        packets.send(control, order)
        await trio.lowlevel.wait_readable(control)
        report = packets.receive(control)[0]
        return report["memory"], report["failed"]
    raise Unavailable(await process.stderr_after_exit() or f"Its imports took over {_IMPORT_SEC} s")
