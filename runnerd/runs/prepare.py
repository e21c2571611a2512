"""Turns a request and its skill into work that is ready to be queued, or refuses it."""

from collections.abc import Container, Sequence
from dataclasses import replace

from runnerd import beneath
from runnerd.config.live import LiveConfig
from runnerd.contract.messages import CommandRequest, RunRequest
from runnerd.contract.outcome import Rejected
from runnerd.runs.kinds.command import CommandKind
from runnerd.runs.kinds.kind import Kind, Work
from runnerd.runs.kinds.sandboxed import SandboxedWork
from runnerd.runs.policy.decide import decide
from runnerd.runs.policy.given import entries_of
from runnerd.runs.policy.inheritance import Caller, with_own_configs
from runnerd.runs.run import Run
from runnerd.sharing.pacing import Pace
from runnerd.sharing.sized import on_whole
from runnerd.skills import joining
from runnerd.skills.catalogue import Catalogue
from runnerd.skills.content import ContentHashes
from runnerd.skills.holding import HeldSkills
from runnerd.skills.skill import Skill
from runnerd.workspaces.locations import Workspaces


async def check_quotas(run: Run, work: Work) -> None:
    """Raise Rejected if the run's tenant is out of something that this work can use."""
    assert run.tally.account
    network = work.decision.network
    await run.tally.account.admit(
        memory_mb=work.memory_mb,
        has_workspace=work.decision.workspace is not None,
        has_model=bool(network and network.model),
    )


class Preparer:
    def __init__(
        self,
        config: LiveConfig,
        catalogue: Catalogue,
        workspaces: Workspaces,
        kinds: Sequence[Kind],
        commands: CommandKind,
    ) -> None:
        """The first of the `kinds` that takes a request gets it."""
        self._config = config
        self._catalogue = catalogue
        self._workspaces = workspaces
        self._kinds = kinds
        self._commands = commands
        self._hashes = ContentHashes()

    async def find(
        self, request: RunRequest, highest_scope: str | None = None, held: HeldSkills | None = None
    ) -> Skill:
        """Return the request's skill, or for a command the one that stands for all of its skills."""
        if isinstance(request, CommandRequest):
            return await joining.find_joined(self._catalogue, request.skills, request.context, held)
        return await self._catalogue.find(request.skill, request.context, highest_scope, held)

    async def hashes_of(self, skill: Skill) -> dict[str, str]:
        """Return the hash of each skill that would be mounted, by its name."""
        hashes = {}
        pace = Pace()
        for one in skill.mounted:
            await pace.step()
            with beneath.held(one.open()) as folder:
                hashes[one.name] = await self._hashes.of(folder)
        return hashes

    async def prepare(
        self,
        request: RunRequest,
        skill: Skill,
        caller: Caller | None,
        host_skills: Container[str],
        skill_hash: str = "",
    ) -> Work:
        """Nothing is built or started. Raises Rejected."""
        if isinstance(request, CommandRequest):
            return await self.prepare_command(request, skill)
        warnings: list[str] = []
        if caller and request.callee_configs:
            entries = await on_whole(entries_of, request.callee_configs, [skill.name, f"{skill.scope}/{skill.name}"])
            shadows = skill.name in entries and await self._catalogue.shadows(skill, request.context)
            request, warnings = with_own_configs(request, skill, entries, shadows=shadows)
        if skill.api:
            skill = await self._with_its_api(skill, request)
        decision = await decide(request, skill, self._config.profiles, self._workspaces, caller, skill_hash)
        decision = decision.with_warnings(warnings)
        kind = next(kind for kind in self._kinds if kind.takes(decision))
        with beneath.held(skill.open()) as folder:
            return await kind.prepare(decision, folder, host_skills)

    async def prepare_command(self, request: CommandRequest, skill: Skill) -> SandboxedWork:
        """`skill` is what `find` has returned."""
        if any(one.api for one in skill.mounted):
            skill = joining.joined(
                [await self._with_its_api(one, request) if one.api else one for one in skill.mounted]
            )
        return await self._commands.prepare(await decide(request, skill, self._config.profiles, self._workspaces))

    async def _with_its_api(self, skill: Skill, request: RunRequest) -> Skill:
        try:
            api = await self._catalogue.api_files.api_of(skill)
        except Rejected:
            if request.script is None and not isinstance(request, CommandRequest):
                raise
            return skill  # a script may call the same server, but doesn't depend on the file
        return replace(skill, api_description=api, hosts=(*api.hosts, *skill.hosts))
