"""Which skill a name means."""

import difflib
import os
from collections.abc import Sequence

import trio

from runnerd.contract.outcome import Rejected
from runnerd.skills.shelf import Shelf
from runnerd.skills.skill import Skill


class Catalogue:
    def __init__(self, roots: Sequence[str]) -> None:
        self._shelves = [Shelf(root, "global") for root in reversed(roots)]  # the later root wins

    async def find(self, name: str) -> Skill:
        shelves = self._shelves
        for shelf in shelves:
            await shelf.refresh_for(name)
        if not (skill := _look_up(name, shelves)):
            for shelf in shelves:
                await shelf.refresh()
            skill = _look_up(name, shelves)
        if not skill:
            raise await trio.to_thread.run_sync(_unknown, name, shelves)
        if skill.problem:
            raise Rejected("invalid_skill", f"The skill '{skill.name}' can't be loaded. {skill.problem}")
        return skill


def _look_up(name: str, shelves: list[Shelf]) -> Skill | None:
    found = [shelf.index.by_name.get(name) for shelf in shelves]
    found += [shelf.index.by_other_name.get(name.casefold()) for shelf in shelves]
    return next(filter(None, found), None)


def _unknown(name: str, shelves: list[Shelf]) -> Rejected:
    names = {name for shelf in shelves for name in shelf.index.by_name}
    nearest = difflib.get_close_matches(name, names, cutoff=0.5)
    hint = f" The nearest: {', '.join(nearest)}." if nearest else ""
    for path, problem in (found for shelf in shelves for found in shelf.index.problems):
        if os.path.basename(path) == name:
            hint = f" {path}: {problem}"
    return Rejected("unknown_skill", f"There is no skill named '{name}'.{hint}")
