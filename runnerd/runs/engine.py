"""A run's life: find, prepare, queue, stage, launch, watch, judge. Whatever happens, it ends in one result."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import msgspec
import structlog
import trio

from runnerd.contract import rpc
from runnerd.contract.messages import DaemonStatus, Enforcement, Json, RunResult
from runnerd.contract.outcome import Outcome, Rejected, failure
from runnerd.contract.version import PROTOCOL, __version__
from runnerd.runs import cures, verdict
from runnerd.runs.builds.environments import Environments
from runnerd.runs.execute import execute
from runnerd.runs.prepare import Preparer
from runnerd.runs.queue import Queue
from runnerd.runs.run import Run
from runnerd.runs.schemas import Schemas
from runnerd.runs.site import Site
from runnerd.runs.stage import stage
from runnerd.sandbox.launchers import Launchers

log = structlog.get_logger()

MIN_PREFIX = 6
_REMEMBERED = 10_000  # finished runs that `cancel` can tell from ones that never were
_MAX_LOGGED = 200


class Engine:
    def __init__(self, site: Site, nursery: trio.Nursery) -> None:
        """The nursery holds what outlives a run: templates, builds and schema checkers."""
        self.site = site
        self.launchers = Launchers(site.confinement)
        self.schemas = Schemas(nursery)
        self.preparer = Preparer(site, self.schemas, Environments(site, self.launchers, nursery))
        self._queue = Queue(site.settings.max_concurrent, site.settings.max_queued)
        self._active: dict[str, Run] = {}
        self._finished: deque[tuple[str, int]] = deque(maxlen=_REMEMBERED)
        self._stopping = False

    def status(self) -> DaemonStatus:
        limits = Enforcement("cgroup" if self.site.confinement.cgroups else "watchdog", self.launchers.default)
        return DaemonStatus(__version__, PROTOCOL, self._queue.running, self._queue.waiting, limits)

    def cancel(self, prefix: str, context: Json | None = None) -> bool:
        """False for a run that is over already. With a `context`, only that user's runs can be seen."""
        known = [*self._finished, *((run.id, _owner(run.request.context)) for run in self._active.values())]
        matches = [
            run_id
            for run_id, owner in known
            if run_id.startswith(prefix) and (context is None or owner == _owner(context))
        ]
        if len(prefix) < MIN_PREFIX or len(matches) != 1:
            raise rpc.RpcError(
                rpc.UNKNOWN_RUN,
                f"No run has the id '{prefix}', or alone begins with it ({MIN_PREFIX} or more).",
            )
        run = self._active.get(matches[0])
        if run:
            run.stop("cancelled")
        return run is not None

    def interrupt(self) -> None:
        """Stop every run, and any that still comes."""
        self._stopping = True
        for run in self._active.values():
            run.stop("interrupted")

    async def run(self, run: Run) -> RunResult:
        self._active[run.id] = run
        if self._stopping:
            run.stop("interrupted")
        try:
            outcome = await self._live(run)
        except Rejected as rejection:
            outcome = rejection.outcome
        except Exception as error:  # out of descriptors, a full disk, a bug: it costs this run and no other
            log.exception("run_broke", run_id=run.id)
            cause = f"{type(error).__name__}: {error}"
            outcome = (
                failure("interrupted", f"runnerd failed while the skill ran ({cause}). Its log has more.")
                if run.launcher
                else failure("sandbox_unavailable", f"The run could not be set up ({cause}).", error_type="runtime")
            )
        finally:
            del self._active[run.id]
            self._finished.append((run.id, _owner(run.request.context)))
        _log(run, outcome)
        return run.result(outcome)

    async def _live(self, run: Run) -> Outcome:
        async with AsyncExitStack() as held:
            with run.before_launch:
                skill = await self.site.catalogue.find(run.request.skill, run.request.context)
                run.skill = skill.name
                run.warnings += skill.warnings
                prepared = await self.preparer.prepare(run.request, skill)
                decision = prepared.decision
                run.profile, run.secrets = decision.profile.name, decision.secrets
                run.warnings += decision.warnings
                await self.preparer.build(prepared, run.progress)
                await held.enter_async_context(self._queue.slot(run, decision.limits.queue_sec))
                staged = await stage(prepared, self.site, held.enter_context(ExitStack()))
                run.warnings += staged.warnings
                run.workspace_dir = decision.workspace.path if decision.workspace else None
            if run.stop_reason:
                return verdict.stopped(run.stop_reason)
            outcome = await execute(run, staged, self.launchers, self.site.dialer)
        if outcome.status == "ok" and skill.output_schema is not None and not decision.request.script:
            return await self.schemas.check_output(skill.output_schema, outcome)
        return cures.with_cure(outcome, run.stderr)


@asynccontextmanager
async def open_engine(site: Site, *, one_off: bool = False) -> AsyncIterator[Engine]:
    """A `one_off` run gains nothing from a template, and needs no probe: the run itself will tell."""
    async with trio.open_nursery() as nursery:
        engine = Engine(site, nursery)
        if not one_off:
            idle_sec = site.settings.template_idle_sec
            await engine.launchers.probe(lambda: site.system(site.profiles["default"]), idle_sec, nursery)
        yield engine
        nursery.cancel_scope.cancel()


def _owner(context: Json) -> int:
    return hash(tuple(str(context.get(key) or "") for key in ("org_id", "user_id")))


def _log(run: Run, outcome: Outcome) -> None:
    """Who ran what and how it went. Nothing that the skill said: that may hold a tenant's data or a secret."""
    context = run.request.context
    who = {
        key: str(context[key])[:_MAX_LOGGED]
        for key in ("org_id", "user_id", "role_id", "session_id")
        if isinstance(context.get(key), str | int)
    }
    why = {"error": outcome.envelope["error"]} if outcome.reason == "sandbox_unavailable" else {}
    log.info(
        "run",
        run_id=run.id,
        skill=run.skill,
        status=outcome.status,
        reason=outcome.reason,
        profile=run.profile,
        launcher=run.launcher,
        **who,
        **msgspec.structs.asdict(run.usage),
        **why,
    )
