"""Keeps the versions that a run or a kept sandbox was admitted with, whatever is published or installed meanwhile."""

from contextlib import ExitStack, suppress
from weakref import WeakValueDictionary

from runnerd.skills.published import PublishedSkills
from runnerd.skills.skill import Skill
from runnerd.workspaces.uses import Uses

_uses: WeakValueDictionary[str, Uses] = WeakValueDictionary()


def uses_in(scope_folder: str) -> Uses:
    """Which folders of a root's scope are in use, by their inode numbers. `runnerd install` deletes none of those."""
    if not (uses := _uses.get(scope_folder)):
        uses = _uses[scope_folder] = Uses(scope_folder, 0o755)
    return uses


class HeldSkills:
    """The skills that one request has found, by the names that it asked for. They are held until `held` closes."""

    def __init__(self, held: ExitStack) -> None:
        self._held = held
        self._found: dict[str, Skill] = {}

    def admitted(self, name: str) -> Skill | None:
        """Return the version that was found before, unless it is a folder that people may have edited since."""
        skill = self._found.get(name)
        return skill if skill and (skill.version or skill.place.was_replaced()) else None

    async def hold(self, name: str, skill: Skill, published: PublishedSkills | None) -> None:
        self._found[name] = skill
        if skill.version and published:
            self._held.enter_context(published.holding(skill.version))
        elif skill.place.relative != ".":  # a sandbox has that folder, so its skill could take the locks
            with suppress(OSError):  # opening the skill will say what is wrong
                await uses_in(skill.place.search_root).use(str(skill.place.inode), self._held)
