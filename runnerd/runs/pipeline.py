"""An admitted run's steps: find the skill, prepare, build packages, wait for a slot, do the work, check the output."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from dataclasses import replace
from typing import NamedTuple

import structlog
import trio

from runnerd.config.live import LiveConfig
from runnerd.contract.envelope import TOO_COMPLEX
from runnerd.contract.messages import CommandRequest
from runnerd.contract.outcome import Outcome, Rejected, failure
from runnerd.packages.environments import Environments
from runnerd.quotas.accounts import Account, Quotas
from runnerd.runs import hints
from runnerd.runs.calls.calls import Calls, RunCallee
from runnerd.runs.calls.tree import CallPosition
from runnerd.runs.kept import command as kept_command
from runnerd.runs.kept.sandboxes import KeptSandboxes
from runnerd.runs.kinds.kind import Work
from runnerd.runs.kinds.sandboxed import build_packages
from runnerd.runs.policy.failure_budget import FailureBudget
from runnerd.runs.prepare import Preparer, check_quotas
from runnerd.runs.queue import Queue
from runnerd.runs.run import Resolved, Run
from runnerd.runs.tails import with_folded_tails
from runnerd.sandbox.supervision import verdict
from runnerd.sharing.share import acting_for
from runnerd.sharing.sized import TooComplex
from runnerd.skills.catalogue import Catalogue
from runnerd.skills.holding import HeldSkills
from runnerd.skills.schemas import Schemas
from runnerd.skills.skill import Skill
from runnerd.workspaces.locations import Workspaces

log = structlog.get_logger()

_MAX_VERSIONS = 5  # of its skill, that one run is prepared for
_RECENT_SEC = 0.005  # about as long as a sandbox takes to start, during which an edit goes unnoticed anyway


class _Moment(NamedTuple):
    time: float
    queued_ms: float

    @classmethod
    def now(cls, run: Run) -> "_Moment":
        return cls(trio.current_time(), run.tally.usage.queued_ms)

    def is_recent(self, run: Run) -> bool:
        """Whether the run has hardly waited since, so that what it saw then needs no second look."""
        return run.tally.usage.queued_ms == self.queued_ms and trio.current_time() - self.time < _RECENT_SEC


class _Found(NamedTuple):
    skill: Skill
    at: _Moment


class Pipeline:
    def __init__(
        self,
        config: LiveConfig,
        catalogue: Catalogue,
        preparer: Preparer,
        environments: Environments,
        workspaces: Workspaces,
        queue: Queue,
        schemas: Schemas,
        sandboxes: KeptSandboxes,
        quotas: Quotas,
    ) -> None:
        self._config = config
        self._catalogue = catalogue
        self._preparer = preparer
        self._environments = environments
        self._workspaces = workspaces
        self._queue = queue
        self._schemas = schemas
        self._sandboxes = sandboxes
        self._quotas = quotas
        self._budget = FailureBudget(lambda: config.settings)

    async def outcome(
        self, run: Run, position: CallPosition | None, run_callee: RunCallee, on_running: Callable[[], object]
    ) -> Outcome:
        """Take a run through its steps. Whatever goes wrong on the way is an outcome, never an exception.

        `position` is given for a callee. `on_running` is called when the run has its slot.
        """
        asked = run.request.limits.queue_sec  # until the skill and its profile are known
        run.share.queue_sec = self._config.profiles["default"].limits.queue_sec if asked is None else asked
        callers_account = run.tally.caller.account if run.tally.caller else None
        account = run.tally.account = Account(self._quotas, run.share.tenant, callers_account)
        try:
            with acting_for(run.share):
                outcome = await self._steps(run, position, run_callee, on_running)
        except TooComplex as rejection:  # a run that has begun can't be rejected, which would free its key
            outcome = TOO_COMPLEX if run.control.has_begun else rejection.outcome
        except Rejected as rejection:
            outcome = rejection.outcome
        except Exception as error:  # out of descriptors, a full disk, a bug: it costs this run and no other
            log.exception("run_broke", run_id=run.id)
            cause = f"{type(error).__name__}: {error}"
            if run.control.has_begun:
                outcome = failure("interrupted", f"runnerd failed while the skill ran ({cause}). Its log has more.")
            else:
                message = f"The run could not be set up ({cause})."
                outcome = failure("sandbox_unavailable", message, error_type="runtime")
        outcome = account.judge(outcome, has_begun=run.control.has_begun)
        run.tally.warnings += hints.for_need_param(outcome)
        if run.request.budget_key:
            self._budget.settle(run.request, run.resolved.skill, outcome)
        return await run.mask(outcome)

    async def _steps(
        self, run: Run, position: CallPosition | None, run_callee: RunCallee, on_running: Callable[[], object]
    ) -> Outcome:
        if isinstance(run.request, CommandRequest) and run.request.sandbox_id:
            return await self._steps_in_kept_sandbox(run, run.request.sandbox_id, on_running)
        async with AsyncExitStack() as resources:
            in_use = resources.enter_context(ExitStack())
            held = await resources.enter_async_context(AsyncExitStack())
            with run.control.until_stopped():
                work = await self._ready(run, position, held, in_use)
                await _begin(run, work, on_running)
            if run.control.stop_reason:
                return verdict.stopped(run.control.stop_reason)
            calls = Calls(run, work.decision, position, self._catalogue, self._config, run_callee)
            finished = await with_folded_tails(await work.run(run.control, run.tally, calls))
        run.output = finished.output
        if finished.outcome.status == "ok" and work.output_schema is not None:
            return await self._schemas.check_output(work.output_schema, finished.outcome)
        return finished.outcome

    async def _steps_in_kept_sandbox(self, run: Run, sandbox_id: str, on_running: Callable[[], object]) -> Outcome:
        """The sandbox has its skills, packages and memory already, so its command waits only for a slot."""
        if run.request.budget_key:
            self._budget.admit(run.request, run.resolved.skill)
        kept = self._sandboxes.find(sandbox_id, run.request.context)
        async with AsyncExitStack() as resources:
            resources.enter_context(kept.in_use())
            with run.control.until_stopped():
                command = await kept_command.prepare(run, kept)
                run.share.queue_sec = command.limits.queue_sec
                await resources.enter_async_context(self._queue.slot_in_kept_sandbox(run, command.limits.queue_sec))
                await _begin(run, kept.work, on_running)
            if run.control.stop_reason:
                return verdict.stopped(run.control.stop_reason)
            finished = await with_folded_tails(await command.run())
        run.output = finished.output
        return finished.outcome

    async def _ready(self, run: Run, position: CallPosition | None, slot: AsyncExitStack, in_use: ExitStack) -> Work:
        """Return the work for the skill as it is now, with its packages built and its slot held in `slot`.

        A skill that was edited while the run waited is prepared again. The run keeps its slot, unless it now needs
        more memory than the slot was granted for, or a build. Publishing and installing are not edits: the run keeps
        the version that it found first.
        """
        versions = HeldSkills(in_use)
        found = await self._find_within_budget(run, position, versions)
        earlier_warnings = len(run.tally.warnings)
        granted_mb = None
        for _ in range(_MAX_VERSIONS):
            run.tally.warnings[earlier_warnings:] = found.skill.warnings
            hashes = await self._preparer.hashes_of(found.skill)
            hashed = _Moment.now(run)
            work = await self._prepare(run, found.skill, hashes, position)
            await check_quotas(run, work)
            await self._keep_from_pruning(work, in_use)
            if granted_mb is not None and (work.memory_mb > granted_mb or not self._has_its_packages(work)):
                await slot.aclose()
                granted_mb = None
            work, warnings = await build_packages(work, run.events.progress, in_use)
            run.tally.warnings += warnings
            if granted_mb is None:
                await slot.enter_async_context(self._slot(run, work, position))
                granted_mb = work.memory_mb
            if found.at.is_recent(run):
                return work
            prepared, resolved = found.skill, run.resolved
            run.resolved = replace(
                resolved, skill_hash=None, skills=None, profile=None
            )  # those were of the old version
            found = await self._find(run, position, versions)
            if found.skill == prepared and (
                hashed.is_recent(run) or await self._preparer.hashes_of(prepared) == hashes
            ):
                run.resolved = resolved
                return work
        raise Rejected("busy", "The skill's files keep changing. Try again in 1 s.", retry_after_sec=1)

    def _has_its_packages(self, work: Work) -> bool:
        return all(map(self._environments.is_built, work.packages))

    async def _find_within_budget(self, run: Run, position: CallPosition | None, versions: HeldSkills) -> _Found:
        try:
            return await self._find(run, position, versions)
        finally:
            if run.request.budget_key and not run.control.stop_reason:  # a model can also loop on an unknown name
                self._budget.admit(run.request, run.resolved.skill)

    async def _find(self, run: Run, position: CallPosition | None, versions: HeldSkills) -> _Found:
        highest_scope = position.caller.scope if position else None
        skill = await self._preparer.find(run.request, highest_scope, versions)
        if skill.name != run.resolved.skill:  # It was asked for by an alias.
            run.resolved = replace(run.resolved, skill=skill.name)
        return _Found(skill, _Moment.now(run))

    async def _prepare(self, run: Run, skill: Skill, hashes: dict[str, str], position: CallPosition | None) -> Work:
        caller = position.caller if position else None
        work = await self._preparer.prepare(run.request, skill, caller, run.host_skills, hashes.get(skill.name, ""))
        decision = work.decision
        run.resolved = Resolved(
            skill=skill.name,
            secrets=decision.masked,
            own_secrets=decision.secrets,
            skill_hash=hashes[skill.name] if skill.members is None else None,
            skills=None if skill.members is None else hashes,
            profile=decision.profile.name,
            workspace_dir=decision.workspace.path if decision.workspace else None,
        )
        run.tally.warnings += decision.warnings
        run.share.queue_sec = decision.limits.queue_sec
        return work

    async def _keep_from_pruning(self, work: Work, held: ExitStack) -> None:
        if work.decision.workspace:
            await self._workspaces.use(work.decision.workspace, held)

    def _slot(self, run: Run, work: Work, position: CallPosition | None) -> AbstractAsyncContextManager[None]:
        hold = self._queue.memory if position else self._queue.slot
        return hold(run, work.memory_mb, work.decision.limits.queue_sec)


async def _begin(run: Run, work: Work, on_running: Callable[[], object]) -> None:
    """The run has its slot. Raises Rejected if it must not begin after all."""
    await check_quotas(run, work)  # others may have used the rest while it waited
    if run.keeper:
        await run.keeper.begin()
    run.status = "running"
    on_running()
