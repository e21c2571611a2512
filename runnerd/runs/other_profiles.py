"""Names the profile that can serve a run which its own profile could not."""

from collections.abc import Iterable
from contextlib import suppress

from runnerd.config.profiles import Limits, Profile
from runnerd.contract.outcome import Outcome, Rejected
from runnerd.sandbox.supervision import refusals
from runnerd.sandbox.systems import Systems

_LOOKED_AT = 8000


def with_program(names: Iterable[str], own: Profile, profiles: Iterable[Profile], systems: Systems) -> str:
    """Return a sentence, after a space, on the first profile that has one of these programs. It may be empty."""
    for profile in profiles:
        if (profile.mounts, profile.python) != (own.mounts, own.python):
            with suppress(Rejected):
                if any(map(systems.of(profile).which, names)):
                    return f" The profile `{profile.name}` has it. {_who_chooses(profile)}"
    return ""


def with_larger_profile(
    outcome: Outcome, stderr: str, limits: Limits, own: Profile, profiles: Iterable[Profile]
) -> Outcome:
    """Add a profile that gives more to the error of a run that was short of memory or of threads."""
    if outcome.reason in ("memory", "pids"):
        key, cause = "memory_mb" if outcome.reason == "memory" else "pids", ""
    elif outcome.reason in ("wall", "signal") and refusals.of_a_process(stderr[-_LOOKED_AT:]):
        # A browser that is refused a thread hangs or crashes, and so ends for another reason than the limit.
        key, cause = "pids", f"It was refused a thread, and may have {limits.pids} (the limit pids). "
    else:
        return outcome
    larger = [one for one in profiles if getattr(one.limits, key) > getattr(limits, key)]
    advice = cause
    if own in larger:  # Another profile wouldn't lift the lower limit.
        advice += f"Its profile `{own.name}` gives {key} {getattr(own.limits, key)}, but a lower limit was set."
    elif profile := min(larger, key=lambda one: getattr(one.limits, key), default=None):
        advice += f"The profile `{profile.name}` gives {key} {getattr(profile.limits, key)}. {_who_chooses(profile)}"
    return Outcome(outcome.reason, outcome.envelope | {"error": f"{outcome.envelope['error']}\n{advice}".strip()})


def _who_chooses(profile: Profile) -> str:
    return "The skill or the host can choose that one." if profile.skill_selectable else "The host can choose that one."
