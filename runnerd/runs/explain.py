"""What a run would get, taken from the very plan that it would be launched with."""

from contextlib import ExitStack

import msgspec

from runnerd.contract.messages import Explanation, RunRequest
from runnerd.contract.outcome import Rejected, printable
from runnerd.runs.engine import Engine
from runnerd.runs.stage import stage


async def explain(engine: Engine, request: RunRequest) -> Explanation:
    """Runs and builds nothing, but makes the workspace if it is new. Gives variables' names, and never their values."""
    try:
        skill = await engine.site.catalogue.find(request.skill, request.context)
        prepared = await engine.preparer.prepare(request, skill, host_skills=request.host_skills)
        decision = prepared.decision
        hosts = [str(rule) for rule in decision.hosts]
        if decision.runs_chain:  # it has no sandbox, but its steps get no more than this
            return Explanation(
                profile=decision.profile.name,
                command=[step.skill for step in skill.steps],
                limits=msgspec.structs.asdict(decision.limits),
                hosts=hosts,
                warnings=[printable(warning) for warning in (*skill.warnings, *decision.warnings)],
            )
        with ExitStack() as descriptors:
            staged = await stage(prepared, engine.site, descriptors)
    except Rejected as rejection:
        return Explanation(rejected=rejection.outcome.reason, envelope=rejection.outcome.envelope)
    plan = staged.plan
    return Explanation(
        profile=decision.profile.name,
        launcher=engine.launchers.default if plan.launcher == "warm" else "fresh",
        command=[printable(word) for word in plan.job.argv or [plan.system.python, plan.job.handler]],
        limits=msgspec.structs.asdict(plan.limits),
        mounts=[printable(str(mount)) for mount in (*plan.system.mounts, *plan.mounts)],
        hosts=hosts,
        variables=sorted(plan.job.env),
        warnings=[printable(warning) for warning in (*skill.warnings, *decision.warnings, *staged.warnings)],
    )
