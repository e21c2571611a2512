"""Decides what a run is allowed, from its request, its skill and the profiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from runnerd.config.profiles import Limits, LlmAccess, Profile
from runnerd.contract import context as contexts
from runnerd.contract import environment
from runnerd.contract.caller import traceparent
from runnerd.contract.confined import grants_of
from runnerd.contract.messages import AskedLimits, FoldedRunRequest, Json, LauncherName, RunRequest
from runnerd.contract.outcome import Rejected
from runnerd.contract.secrets import Secrets
from runnerd.egress.network import Network
from runnerd.egress.rules import Rule
from runnerd.runs.policy.access import access
from runnerd.runs.policy.given import GivenContext, LikelySecrets, TenantSettings, read_context, script_call
from runnerd.runs.policy.inheritance import Caller
from runnerd.sharing.sized import by_size, on_whole
from runnerd.skills.skill import Skill
from runnerd.skills.tools import SCRIPT_CALL
from runnerd.workspaces.locations import Workspace, Workspaces

_SECRET_LENGTH = 16  # a declared value this long is taken for a secret whatever its name; `markdown` isn't


@dataclass(frozen=True)
class Decision:
    """All that a run is given and allowed. Nothing in it is changed later: a step that needs another makes a copy."""

    request: RunRequest
    skill: Skill
    input: Json  # this and the context may be folded
    context: Json
    variables: dict[str, str]
    network: Network | None
    llm: LlmAccess
    allow_installs: bool
    secrets: Secrets  # its own, without its callers'
    caller: Caller | None
    workspace: Workspace | None
    profile: Profile
    limits: Limits
    launcher: LauncherName
    warnings: tuple[str, ...]
    skill_hash: str = ""  # of the skill's files, if that is known already

    @cached_property
    def masked(self) -> Secrets:
        """All that must be masked in what it says."""
        return self.secrets | self.caller.secrets if self.caller else self.secrets

    @property
    def hosts(self) -> tuple[Rule, ...]:
        return self.network.grants.rules if self.network else ()

    def with_input(self, input_data: Json) -> "Decision":
        return self if input_data is self.input else replace(self, input=input_data)

    def with_warnings(self, warnings: Sequence[str]) -> "Decision":
        return replace(self, warnings=(*self.warnings, *warnings)) if warnings else self


async def decide(
    request: RunRequest,
    skill: Skill,
    profiles: Mapping[str, Profile],
    workspaces: Workspaces,
    caller: Caller | None = None,
    skill_hash: str = "",
) -> Decision:
    """Raises Rejected for a request that may not run. `caller` is given for a callee."""
    needs = skill.prerequisites
    given = await on_whole(read_context, request.context, needs.required_env + needs.optional_env)
    context, tenant = given.for_the_skill, given.tenant
    for mounted in skill.mounted:
        _check_team_role(mounted, context["team_role"])
    request = await _with_script_from_input(request, skill)
    input_data, input_warnings = contexts.skill_input(request.input)
    if isinstance(request, FoldedRunRequest) and request.command_fault:
        raise Rejected("invalid_input", request.command_fault)
    environment.check_request(request)
    profile, profile_warnings = _profile(request, tenant, skill, profiles, caller)
    limits, limit_warnings = profile.grant(
        [_wished_limits(skill, profile), tenant.limits or AskedLimits(), request.limits]
    )
    if caller:
        limits, limit_warnings = caller.narrowed(limits, skill)
    with_model = msgspec.structs.replace(request, context={"_llm_conn": given.llm_conn})
    granted = access(with_model, tenant.allow_hosts, skill, profile, limits, caller, grants_of(request.context))
    declared = _declared_variables(request, skill, profile, given, caller)
    secrets = await _secrets(request, given.secrets, granted.variables, declared)
    context.pop("traceparent", None)
    if trace := traceparent(request):
        context["traceparent"] = declared["TRACEPARENT"] = trace
    elif request.traceparent or request.context.get("traceparent"):
        input_warnings.append("The traceparent was ignored: it is not in the form of W3C Trace Context.")
    return Decision(
        request,
        skill,
        input_data,
        context,
        variables=dict(profile.plain_env)
        | granted.variables
        | declared
        | request.plain_env
        | request.env
        | granted.placeholders,
        network=granted.network,
        llm=granted.llm,
        allow_installs=granted.allow_installs,
        secrets=secrets,
        caller=caller,
        workspace=workspaces.locate(request.context),
        profile=profile,
        limits=limits,
        launcher="fresh" if "fresh" in (request.launcher, profile.launcher) else "warm",
        warnings=(*input_warnings, *profile_warnings, *limit_warnings, *granted.warnings),
        skill_hash=skill_hash,
    )


def _check_team_role(skill: Skill, role: str) -> None:
    if skill.team_roles is not None and role not in skill.team_roles:
        allowed = ", ".join(skill.team_roles) or "nobody"
        raise Rejected("forbidden", f"'{skill.name}' is for these team roles: {allowed}. The caller's is {role}.")


def _wished_limits(skill: Skill, profile: Profile) -> AskedLimits:
    """A command's skills can only raise its limits: that one of them needs little says nothing about the command."""
    if skill.members is None:
        return skill.limits
    wished = msgspec.to_builtins(skill.limits)
    return AskedLimits(**{key: value for key, value in wished.items() if value > getattr(profile.limits, key)})


async def _with_script_from_input(request: RunRequest, skill: Skill) -> RunRequest:
    """A call of an instruction skill's tool has `script`, `args` and `stdin` as its arguments."""
    if skill.kind != "instructions" or request.script or "script" not in request.input:
        return request
    script, args, stdin, rest = await on_whole(script_call, request.input, list(SCRIPT_CALL["properties"]))
    return msgspec.structs.replace(request, input=rest, script=script, args=args, stdin=stdin)


def how_to_set(skill: Skill, caller: Caller | None, variable: str = "NAME") -> str:
    """The advice for a variable that is missing."""
    if caller:
        return f"A callee has only its entry of callee_configs (--callee-configs): '{skill.scope}/{skill.name}'."
    return (
        f"Set that in the context's skill_configs, or in the request's env (--env {variable}), "
        "or in its plain_env if it is no secret."
    )


def _declared_variables(
    request: RunRequest, skill: Skill, profile: Profile, given: GivenContext, caller: Caller | None
) -> dict[str, str]:
    found = {name: value for name, value in given.configured.items() if name not in request.secrets}
    variables = dict(profile.plain_env) | found | request.plain_env | request.env
    for one in skill.mounted:
        needed = [name for name in one.prerequisites.required_env if name not in request.secrets]
        if missing := [name for name in needed if not variables.get(name)]:
            hint = how_to_set(one, caller, missing[0])
            raise Rejected("missing_config", f"'{one.name}' needs {', '.join(missing)}. {hint}")
    return found


async def _secrets(
    request: RunRequest, in_configs: LikelySecrets, provided: dict[str, str], declared: dict[str, str]
) -> Secrets:
    if environment.is_placeholder_key(provided.get("MYINC_LLM_API_KEY", "")):
        provided = provided | {"MYINC_LLM_API_KEY": ""}
    in_variables = LikelySecrets.among(provided, declared)
    found = [*in_variables.by_name, *in_configs.by_name, *in_variables.in_urls, *in_configs.in_urls]
    not_plain = {name: value for name, value in declared.items() if request.plain_env.get(name) != value}
    long = [value for value in environment.maskable(not_plain) if len(value) >= _SECRET_LENGTH]
    values = [*environment.maskable(request.env), *long, *found[: environment.MAX_VARIABLES]]
    return await by_size(sum(map(len, values)), Secrets, values)


def _profile(
    request: RunRequest, tenant: TenantSettings, skill: Skill, profiles: Mapping[str, Profile], caller: Caller | None
) -> tuple[Profile, list[str]]:
    if caller and (request.profile or tenant.profile or skill.profile in (None, caller.profile.name)):
        return caller.profile, []
    if request.profile:
        if request.profile not in profiles:
            raise Rejected("invalid_input", f"There is no profile '{request.profile}', only: {', '.join(profiles)}.")
        return profiles[request.profile], []
    name, source = (tenant.profile, "skill_config.sandbox") if tenant.profile else (skill.profile, "The skill")
    if name is None or name == "default":
        return profiles["default"], []
    if name not in profiles:
        return profiles["default"], [f"{source} names the profile '{name[:80]}', which doesn't exist."]
    token = grants_of(request.context)
    if not profiles[name].skill_selectable and not (token and name in token.profiles):
        raise Rejected(
            "forbidden",
            f"{source} asks for the profile '{name}', which only the host can choose: pass it as `profile` "
            f"(--profile {name}), or have the operator make it skill_selectable.",
        )
    return profiles[name], []
