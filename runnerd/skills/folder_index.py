"""The skills beneath one folder, read once and kept up to date by their time stamps."""

import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import trio

from runnerd.sharing.pacing import Pace
from runnerd.sharing.share import acting_for
from runnerd.sharing.threads import in_thread
from runnerd.skills.folders import MAX_DEPTH, MAX_IN_A_SKILL, NOT_SEARCHED, Listing, listing_of, too_deep
from runnerd.skills.loading import Unloaded, load_all, reader_of
from runnerd.skills.ranking import Postings
from runnerd.skills.skill import Place, Skill
from runnerd.skills.tools import tool_name

# A run checks its own skill and this many stamps, outermost folders first. A small index has no more than that.
_STAMPS_FOR_A_RUN = 48
_ALL_STAMPS_EVERY_SEC = 60
# A file can change twice within one tick of the kernel's clock, and keep its stamp.
TICK_NS = 20_000_000

_Stamp = tuple[int, int] | None  # an inode and its ctime, or None for a path that is missing
_TOO_RECENT = (0, 0)


@dataclass(frozen=True)
class _Folder:
    stamp: _Stamp
    in_skill: bool
    listing: Listing


@dataclass(frozen=True)
class _Scan:
    folders: dict[str, _Folder]
    found: dict[str, tuple[_Stamp, Skill | Unloaded]]
    stamps: dict[str, _Stamp]
    problems: list[tuple[str, str]]


@dataclass(frozen=True)
class Index:
    """The result of one scan. A later scan replaces it whole, so a reader never sees half of one."""

    by_name: dict[str, Skill] = field(default_factory=dict)
    by_other_name: dict[str, Skill] = field(default_factory=dict)  # case-folded
    problems: list[tuple[str, str]] = field(default_factory=list)
    passed_over: tuple[str, str] | None = None  # the first problem that kept a folder from being searched

    @cached_property
    def postings(self) -> Postings:
        return Postings(self.by_name)


class FolderIndex:
    def __init__(self, path: str, scope: str, not_entered: frozenset[str] = frozenset()) -> None:
        """`not_entered` are names of folders at the top that would hold other callers' skills."""
        self._not_entered = {f"./{name}" for name in not_entered}
        self._path = path
        self.scope = scope
        self._folders: dict[str, _Folder] = {}
        self._skills: dict[str, tuple[_Stamp, Skill]] = {}
        self._stamps: dict[str, _Stamp] = {}
        self._checked_at = -float("inf")
        self._lock = trio.Lock()
        self.index = Index()

    async def refresh_for(self, name: str) -> None:
        """Refresh the index if this skill or an outer folder has changed, or a full check is due.

        Unless it refreshes, this costs the same however many skills there are.
        """
        paths = list(islice(self._stamps, _STAMPS_FOR_A_RUN))
        if skill := self.index.by_name.get(name) or self.index.by_other_name.get(name.casefold()):
            paths += [skill.place.path, os.path.join(skill.place.path, skill.place.file)]
        overdue = time.monotonic() > self._checked_at + _ALL_STAMPS_EVERY_SEC
        if overdue or any(_stamp(path) != self._stamps.get(path) for path in paths):
            await self.refresh()

    async def refresh(self) -> None:
        """Check every stamp in a thread, and scan again if one has changed."""
        asked_at = time.monotonic()
        async with self._lock:
            if self._checked_at < asked_at:  # otherwise a check began while we waited, and that is enough
                began = time.monotonic()
                with acting_for(reader_of(self.scope)):
                    if scan := await in_thread(self._scan_if_changed):
                        await self._adopt(scan)
                self._checked_at = began

    async def _adopt(self, scan: _Scan) -> None:
        """Load the skills that are new or changed, and replace the index."""
        loaded = iter(await load_all([one for _, one in scan.found.values() if isinstance(one, Unloaded)], self.scope))
        found = {
            relative: (stamp, next(loaded) if isinstance(one, Unloaded) else one)
            for relative, (stamp, one) in scan.found.items()
        }
        self.index = await index_of([skill for _, skill in found.values()], scan.problems)
        self._folders, self._skills, self._stamps = scan.folders, found, scan.stamps

    def _scan_if_changed(self) -> _Scan | None:
        changed = not self._stamps or any(_stamp(path) != stamp for path, stamp in self._stamps.items())
        return self._scan() if changed else None

    def _scan(self) -> _Scan:
        """Walk the folder breadth first. A listing or a skill whose stamp is unchanged is reused."""
        folders: dict[str, _Folder] = {}
        found: dict[str, tuple[_Stamp, Skill | Unloaded]] = {}
        outer_stamps: dict[str, _Stamp] = {}
        inner_stamps: dict[str, _Stamp] = {}
        problems = []
        folders_in: Counter[str] = Counter()  # by the nearest skill above them
        pending: deque[tuple[str, str | None]] = deque([(".", None)])  # a folder, and the skill that it is in
        while pending:
            relative, owner = pending.popleft()
            path = os.path.normpath(os.path.join(self._path, relative))
            folder = folders[relative] = self._list(relative, path, in_skill=owner is not None)
            if name := folder.listing.file:
                owner = relative
                file = os.path.join(path, name)
                inner_stamps[file] = stamp = _settled_stamp(file)
                known = self._skills.get(relative)
                if known and known[0] == stamp != _TOO_RECENT and folder is self._folders.get(relative):
                    found[relative] = known
                else:
                    found[relative] = (stamp, Unloaded(Place(self._path, relative, name), _size(file)))
            (inner_stamps if owner else outer_stamps)[path] = folder.stamp
            subfolders = folder.listing.subfolders
            if relative in self._not_entered:
                if subfolders and not folder.listing.file:
                    problems.append((path, f"{NOT_SEARCHED}: a folder with a scope's name isn't searched. Rename it."))
                continue
            problems += folder.listing.problems
            if subfolders and relative.count("/") >= MAX_DEPTH:
                problems.append(too_deep(path))
                continue
            if owner:
                allowed = max(MAX_IN_A_SKILL - folders_in[owner], 0)
                folders_in[owner] += len(subfolders)
                subfolders = subfolders[:allowed]
            pending += [(f"{relative}/{name}", owner) for name in subfolders]
        for owner, count in folders_in.items():
            if count > MAX_IN_A_SKILL:
                message = f"{NOT_SEARCHED}: only {MAX_IN_A_SKILL} folders inside a skill are searched."
                problems.append((os.path.normpath(os.path.join(self._path, owner)), message))
        return _Scan(folders, found, outer_stamps | inner_stamps, problems)

    def _list(self, relative: str, path: str, *, in_skill: bool) -> _Folder:
        stamp = _settled_stamp(path)
        known = self._folders.get(relative)
        if known and known.stamp == stamp != _TOO_RECENT and known.in_skill == in_skill:
            return known
        return _Folder(stamp, in_skill, listing_of(path, in_skill=in_skill))


_OTHER_NAMES: tuple[Callable[[Skill], Iterable[str]], ...] = (
    lambda skill: (tool_name(skill.name), skill.name),
    lambda skill: (skill.place.folder_name,),
    lambda skill: skill.aliases,
)


async def index_of(found: list[Skill], problems: list[tuple[str, str]]) -> Index:
    """Index skills by their names.

    Of two with the same name, the one in a folder of that name wins, and otherwise the outer one.
    """
    index = Index(problems=problems, passed_over=next(iter(problems), None))
    pace = Pace()
    by_rank: defaultdict[tuple[bool, bool], list[Skill]] = defaultdict(list)
    for skill in found:
        by_rank[bool(skill.problem), skill.name != skill.place.folder_name].append(skill)
        await pace.step()
    for skill in [skill for rank in sorted(by_rank) for skill in by_rank[rank]]:
        await pace.step()
        first = index.by_name.setdefault(skill.name, skill)
        if skill.problem:
            problems.append((skill.place.path, skill.problem))
        elif first is not skill:
            problems.append((skill.place.path, f"The name '{skill.name}' is taken by {first.place.path}."))
    # Aliases come last, so that a skill can't use one to take another's tool name or folder name.
    for names_of in _OTHER_NAMES:
        for skill in (*index.by_name.values(), *found):
            for name in names_of(skill):
                index.by_other_name.setdefault(name.casefold(), skill)
            await pace.step()
    if found and found[0].place.relative == ".":
        index.by_other_name["."] = found[0]
    return index


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0  # loading it will say why


def _stamp(path: str) -> _Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns


def _settled_stamp(path: str) -> _Stamp:
    """Return a stamp to remember. One that is too recent to trust matches no later stamp, so the path is read again."""
    stamp = _stamp(path)
    return _TOO_RECENT if stamp and abs(time.time_ns() - stamp[1]) < TICK_NS else stamp
