"""From a decision to a launch plan: opens the skill, the workspace and the attachments."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import msgspec

from runnerd import beneath
from runnerd.contract import environment
from runnerd.contract.outcome import Rejected
from runnerd.guest import layout
from runnerd.runs.decide import Decision
from runnerd.runs.site import Site
from runnerd.sandbox import attachments, ownership, plan, survey
from runnerd.sandbox.mounts import Bind, File
from runnerd.sandbox.system import HOME, System
from runnerd.skills import interpreters
from runnerd.skills.skill import HANDLER


@dataclass(frozen=True)
class Disk:
    """The folders on disk that a run may write, and what was in them."""

    workspace: int
    home: int
    before: survey.Survey


@dataclass(frozen=True)
class Staged:
    plan: plan.LaunchPlan
    disk: Disk | None
    warnings: list[str]


async def stage(decision: Decision, site: Site, descriptors: ExitStack) -> Staged:
    """What is opened stays open until `descriptors` closes, so that no path has to be trusted twice."""
    limits, account = decision.limits, site.confinement.account
    system, masks = site.system(decision.profile)
    skill = _open_skill(decision, account, descriptors)
    argv = [] if decision.runs_handler else _command(decision, skill, system)
    mounts = [*masks, *plan.private_mounts(limits, site.cores, scratch=not decision.workspace), skill]
    context = decision.context
    variables = plan.system_variables(system, limits, site.cores) | decision.variables

    disk = None
    if workspace := decision.workspace:
        plan.check_workspace(workspace.path, system, mounts)
        folder = descriptors.enter_context(beneath.held(workspace.open()))
        homes = site.workspaces.home(workspace, decision.skill.place.path)
        home = descriptors.enter_context(beneath.held(homes.open()))
        if account:
            ownership.let_in(account, home, ".", os.fstat(home))
        mounts += [Bind(workspace.path, workspace.path, True, folder), Bind(HOME, homes.path, True, home)]
        context["workspace_dir"] = variables["SKILL_WORKSPACE"] = workspace.path
        disk = Disk(folder, home, await survey.before(folder, home, site.account_to_let_in))
        if disk.before.overfull:
            raise Rejected("invalid_context", f"The workspace has over {survey.MAX_ENTRIES} files. Remove some.")

    own = (workspace.path, disk.workspace) if workspace and disk else None
    attached, warnings = attachments.attach(
        context["attachments"], own, site.settings.attachments, account, descriptors
    )
    variables["SKILL_CONTEXT"], context_warnings = environment.context_variable(context)
    variables |= {"SKILL_CONTEXT_FILE": layout.CONTEXT, "SKILL_DIR": skill.target}
    mounts += [
        *attached,
        File(layout.CONTEXT, msgspec.json.encode(context)),
        File(layout.STDIN, _stdin(decision)),
    ]

    job = plan.Job(
        argv=argv,
        handler=f"{skill.target}/{HANDLER}",
        import_path=[skill.target],
        cwd=workspace.path if workspace else plan.SCRATCH,
        env=variables,
        rlimits=plan.rlimits(limits, disk.before.largest_file if disk else 0, cgroup=bool(site.confinement.cgroups)),
    )
    return Staged(
        plan.LaunchPlan(system, tuple(mounts), job, limits, decision.launcher),
        disk,
        warnings + context_warnings,
    )


def _open_skill(decision: Decision, account: ownership.Account | None, descriptors: ExitStack) -> Bind:
    place = decision.skill.place
    try:
        fd = descriptors.enter_context(beneath.held(place.open()))
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise Rejected("invalid_skill", f"The skill's folder can't be opened: {error.strerror}.") from None
    main = decision.request.script or (HANDLER if decision.runs_handler else decision.skill.entry)
    if account and not all(_can_read(account, fd, name) for name in (".", main or ".")):
        raise Rejected(
            "invalid_skill",
            f"Skills run as an unprivileged user, who can't read this one. Run: chmod -R a+rX {place.path}",
        )
    return Bind(f"{plan.SKILLS}/{place.folder_name}", place.path, fd=fd)


def _can_read(account: ownership.Account, folder: int, name: str) -> bool:
    with suppress(OSError), beneath.held(beneath.open_path(folder, name, os.O_PATH)) as fd:
        return ownership.can_read(account, os.fstat(fd))
    return True  # a file that is missing gets its own message


def _command(decision: Decision, skill: Bind, system: System) -> list[str]:
    script = decision.request.script
    name = script or decision.skill.entry
    if name is None:
        raise Rejected(
            "invalid_input",
            f"'{decision.skill.name}' has no handler.py and no entry. Name one of its files as `script`.",
            need_param="script",
        )
    assert skill.fd is not None
    try:
        with beneath.held(beneath.open_file(skill.fd, name)) as file:
            head, mode = os.read(file, interpreters.HEAD), os.fstat(file).st_mode
    except OSError as error:
        beneath.raise_if_exhausted(error)
        reason, what = ("invalid_input", "script") if script else ("invalid_skill", "entry")
        raise Rejected(reason, f"The {what} '{name[:200]}' can't be run: {error.strerror}.") from None

    command = [f"{skill.target}/{name}", *decision.request.args]
    interpreter = interpreters.interpreter_of(name, head)
    if not interpreter:
        if not mode & 0o111:
            raise Rejected("invalid_skill", f"{name} is a compiled program, and needs its exec bit: chmod +x.")
        return command
    program = system.python if interpreter[0] == "python3" else system.which(interpreter[0])
    if program is None:
        raise Rejected(
            "missing_dependency",
            f"{name} needs {interpreter[0][:80]}, which the sandbox doesn't have. "
            "Install it under /usr, or add its folder to the profile's `mounts`.",
        )
    return [program, *interpreter[1:], *command]


def _stdin(decision: Decision) -> bytes:
    request = decision.request
    if request.stdin is not None and not decision.runs_handler:
        return request.stdin.encode()
    return msgspec.json.encode(decision.input) + b"\n" if decision.input or not request.script else b""
