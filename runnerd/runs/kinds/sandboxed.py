"""The work of every kind that runs in a sandbox of its own."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from runnerd.config.live import LiveConfig
from runnerd.contract.messages import AskedLimits, Explanation, Json, LauncherName
from runnerd.contract.outcome import printable
from runnerd.packages import combining, declarations, supply
from runnerd.packages.environments import OnProgress
from runnerd.packages.inference import Inferrer
from runnerd.packages.recipes import PackageSet, package_sets
from runnerd.runs import hints, other_profiles
from runnerd.runs.calls.answers import Answers
from runnerd.runs.calls.calls import Calls
from runnerd.runs.kinds import misplaced, no_model
from runnerd.runs.kinds.kind import Work
from runnerd.runs.kinds.staging import EntryPoint, Stager
from runnerd.runs.policy.decide import Decision
from runnerd.sandbox.launch.launchers import Launchers
from runnerd.sandbox.supervision import verdict
from runnerd.sandbox.supervision.control import Control, Tally
from runnerd.sandbox.supervision.supervisor import Finished, Supervisor
from runnerd.sandbox.systems import Systems


@dataclass(frozen=True)
class Sandboxing:
    """Makes sandboxed work, for the kinds."""

    systems: Systems
    stager: Stager
    supervisor: Supervisor
    launchers: Launchers
    inferrer: Inferrer
    supplier: supply.Supplier
    config: LiveConfig

    async def with_inferred(
        self, declared: declarations.Packages, decision: Decision, script: str
    ) -> declarations.Packages:
        found = await self.inferrer.scan(decision.skill, [script], decision.skill_hash)
        if found.is_empty and not (declared.python_versions or declared.unreadable):
            return declared
        return await self.inferrer.complete(declared, decision.skill, found, self.systems.of(decision.profile))

    def work(
        self, decision: Decision, entry: EntryPoint, declared: declarations.Packages, output_schema: Json | None
    ) -> "SandboxedWork":
        if decision.request.npm_packages:
            work = self.work_for_several(decision, entry, {f"the skill '{decision.skill.name}'": declared})
            return replace(work, output_schema=output_schema)
        return self._work(decision, entry, declared, output_schema)

    def work_for_several(
        self, decision: Decision, entry: EntryPoint, wishes: dict[str, declarations.Packages]
    ) -> "SandboxedWork":
        """Make work that has the packages of all who wish for some, and the request's `npm_packages`."""
        if specs := decision.request.npm_packages:
            requested = wishes.get(combining.THE_REQUEST, declarations.Packages())
            wishes = wishes | {combining.THE_REQUEST: replace(requested, node=combining.requested_npm(specs).node)}
        return replace(self._work(decision, entry, combining.combined(wishes), None), wishes=wishes)

    def _work(
        self, decision: Decision, entry: EntryPoint, declared: declarations.Packages, output_schema: Json | None
    ) -> "SandboxedWork":
        packages = []
        if declared.of_the_system:
            entry = replace(entry, system_modules=declared.of_the_system)
        if declared.python or declared.node or declared.own_node or declared.inferred:
            packages = package_sets(declared, self.systems.of(decision.profile))
        return SandboxedWork(
            self, decision.with_warnings(declared.warnings), entry, packages, output_schema, declared.imported
        )


async def build_packages(work: Work, on_progress: OnProgress, in_use: ExitStack) -> tuple[Work, list[str]]:
    """Return the work with the sets that could be built, and warnings. They aren't pruned until `in_use` closes.

    If several asked for packages, a failure says whose it is about.
    """
    if not (work.packages and isinstance(work, SandboxedWork)):
        return work, []
    built, warnings = await work.sandboxing.supplier.supply_for_several(work.packages, work.wishes, on_progress, in_use)
    return replace(work, packages=built), warnings


@dataclass(frozen=True)
class SandboxedWork:
    sandboxing: Sandboxing
    decision: Decision
    entry: EntryPoint
    packages: Sequence[PackageSet]
    output_schema: Json | None
    imported: Sequence[tuple[str, str]] = ()  # as in `Packages`
    wishes: Mapping[str, declarations.Packages] = field(default_factory=dict)  # who asked for which of the packages

    @property
    def memory_mb(self) -> int:
        return self.decision.limits.memory_mb

    async def run(self, control: Control, tally: Tally, calls: Calls) -> Finished:
        with ExitStack() as descriptors:
            with control.until_stopped():
                stager = self.sandboxing.stager
                staged, warnings = await stager.stage(self.decision, self.entry, self.packages, descriptors)
                tally.warnings += warnings
            if control.stop_reason:
                return Finished(verdict.stopped(control.stop_reason, self.decision.limits))
            open_answers = partial(Answers, control, calls, self.decision.masked)
            finished = await self.sandboxing.supervisor.run(staged, control, tally, open_answers)
        return no_model.with_advice(await self.with_advice(finished), self.decision, tally)

    async def with_advice(self, finished: Finished) -> Finished:
        """Add to a failure what would mend it. Models often send a command's stderr to its stdout."""
        outcome, output = finished.outcome, finished.output
        if outcome.reason is None:
            return finished
        profiles = self.sandboxing.config.profiles.values()
        limits, own = self.decision.limits, self.decision.profile
        outcome = other_profiles.with_larger_profile(outcome, output.stderr, limits, own, profiles)
        streams, imported = [output.stdout, output.stderr], self.imported
        if self.decision.skill.members:
            outcome = supply.with_other_python(outcome, streams, self.wishes)
            imported = supply.imports_at_fault(streams, self.wishes)
        advised = await misplaced.with_right_paths(outcome, streams, self.decision)
        if not advised and imported:
            folders = self.sandboxing.supplier.folders_of(self.packages)
            outcome = supply.with_all_missing(outcome, output.stderr, imported, folders)

        def elsewhere(program: str) -> str:
            return other_profiles.with_program([program], self.decision.profile, profiles, self.sandboxing.systems)

        return replace(finished, outcome=advised or hints.with_hint(outcome, output.stderr, elsewhere))

    async def explain(self) -> Explanation:
        """Take the answer from the very plan that would be launched. This makes the workspace if it is new."""
        decision = self.decision
        with ExitStack() as descriptors:
            staged, warnings = await self.sandboxing.stager.stage(decision, self.entry, self.packages, descriptors)
        warnings += supply.inferred_warning(self.packages)
        plan = staged.plan
        launcher: LauncherName = self.sandboxing.launchers.default if plan.launcher == "warm" else "fresh"
        return Explanation(
            profile=decision.profile.name,
            launcher=launcher,
            command=[printable(word) for word in plan.job.argv or [plan.system.python, plan.job.handler]],
            limits={key: getattr(plan.limits, key) for key in AskedLimits.__struct_fields__},
            mounts=[printable(str(mount)) for mount in (*plan.system.mounts, *plan.mounts)],
            hosts=[str(rule) for rule in decision.hosts],
            variables=sorted(plan.job.env),
            warnings=[printable(warning) for warning in (*decision.skill.warnings, *decision.warnings, *warnings)],
        )
