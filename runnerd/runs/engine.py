"""A run's life: find, decide, queue, stage, launch, watch, judge. Whatever happens, it ends in one result."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import msgspec
import structlog
import trio

from runnerd.contract import rpc
from runnerd.contract.messages import DaemonStatus, Enforcement, Json, RunRequest, RunResult
from runnerd.contract.outcome import Outcome, Rejected, failure
from runnerd.contract.version import PROTOCOL, __version__
from runnerd.runs import verdict
from runnerd.runs.decide import Decision, decide
from runnerd.runs.queue import Queue
from runnerd.runs.run import Run
from runnerd.runs.site import Site
from runnerd.runs.stage import Staged, stage
from runnerd.runs.watch import Watch
from runnerd.sandbox import survey
from runnerd.sandbox.launchers import Launchers

log = structlog.get_logger()

MIN_PREFIX = 6
_REMEMBERED = 10_000  # finished runs that `cancel` can tell from ones that never were
_MAX_LOGGED = 200


class Engine:
    def __init__(self, site: Site, launchers: Launchers) -> None:
        self.site = site
        self.launchers = launchers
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

    async def decide(self, request: RunRequest) -> Decision:
        skill = await self.site.catalogue.find(request.skill)
        return decide(request, skill, self.site.profiles, self.site.workspaces)

    async def _live(self, run: Run) -> Outcome:
        async with AsyncExitStack() as held:
            with run.before_launch:
                decision = await self.decide(run.request)
                run.skill, run.profile = decision.skill.name, decision.profile.name
                run.warnings += decision.warnings
                await held.enter_async_context(self._queue.slot(run, decision.limits.queue_sec))
                staged = await stage(decision, self.site, held.enter_context(ExitStack()))
                run.warnings += staged.warnings
                run.workspace_dir = decision.workspace.path if decision.workspace else None
            if run.stop_reason:
                return verdict.stopped(run.stop_reason)
            return await self._execute(run, staged)

    async def _execute(self, run: Run, staged: Staged) -> Outcome:
        async with self.launchers.launch(staged.plan) as (run.launcher, sandbox):
            evidence = await Watch(run, staged, sandbox).until_gone()

        disk_passed = False
        if disk := staged.disk:
            after = await survey.after(disk.workspace, disk.home, disk.before)
            disk_passed = verdict.grew_too_much(staged.plan.limits, disk.before, after)
            run.artifacts = after.artifacts
            if after.unlisted:
                run.warnings.append(
                    f"{after.unlisted} new or changed files are not among the artifacts: those are at most "
                    f"{survey.MAX_ARTIFACTS}, with paths that are UTF-8 and at most {survey.MAX_PATH} long."
                )
        return verdict.verdict(evidence, staged.plan.limits, disk_passed=disk_passed)


@asynccontextmanager
async def open_engine(site: Site, *, one_off: bool = False) -> AsyncIterator[Engine]:
    """A `one_off` run gains nothing from a template, and needs no probe: the run itself will tell."""
    engine = Engine(site, Launchers(site.confinement))
    async with trio.open_nursery() as nursery:
        if not one_off:
            idle_sec = site.settings.template_idle_sec
            await engine.launchers.probe(lambda: site.system(site.profiles["default"])[0], idle_sec, nursery)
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
