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
        prepared = await engine.preparer.prepare(request, skill)
        decision = prepared.decision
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
        hosts=[str(rule) for rule in decision.network.grants.rules] if decision.network else [],
        variables=sorted(plan.job.env),
        warnings=[printable(warning) for warning in (*skill.warnings, *decision.warnings, *staged.warnings)],
    )
