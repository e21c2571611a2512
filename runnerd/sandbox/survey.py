"""What a workspace holds: its size for the disk limit, and which files a run made or changed."""

import mimetypes
import os
import stat
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, field

from runnerd import beneath
from runnerd.contract.messages import Artifact
from runnerd.contract.outcome import printable
from runnerd.sandbox import ownership, tree

MAX_ENTRIES = 250_000  # bounds a survey's time and memory
MAX_ARTIFACTS = 1000
MAX_PATH = 2048
_BLOCK = 4096  # what any entry counts as at least, so that empty files aren't free
_SET_ID = stat.S_ISUID | stat.S_ISGID
_READABLE = stat.S_IRUSR | stat.S_IRGRP  # a host under another uid reads artifacts through the group


@dataclass
class Survey:
    size: int = 0
    entries: int = 0
    largest_file: int = 0
    stamps: dict[int, int] = field(default_factory=dict)
    artifacts: list[Artifact] = field(default_factory=list)
    unlisted: int = 0

    @property
    def overfull(self) -> bool:
        return self.entries > MAX_ENTRIES

    def _walk(self, *roots: int) -> Generator[tuple[int, tree.Entry], None, None]:
        linked: set[int] = set()
        for root in roots:
            for entry in tree.walk(root):
                found = entry[3]
                self.entries += 1
                if self.overfull:
                    return
                self.size += _BLOCK if found.st_ino in linked else max(found.st_blocks * 512, _BLOCK)
                if found.st_nlink > 1:
                    linked.add(found.st_ino)
                yield root, entry


async def before(workspace: int, home: int, account: ownership.Account | None) -> Survey:
    """Remember every file. With an `account`, also let it use them."""
    survey = Survey()

    def steps() -> Generator[None, None, None]:
        if account:
            ownership.let_in(account, workspace, ".", os.fstat(workspace))
        for root, (folder, fd, name, found) in survey._walk(workspace, home):
            if account:
                found = ownership.let_in(account, fd, name, found)
            if stat.S_ISREG(found.st_mode):
                survey.largest_file = max(survey.largest_file, found.st_size)
                if root == workspace:
                    survey.stamps[hash((folder.key, name))] = _stamp(found)
            yield

    await tree.finish(steps())
    return survey


async def during(workspace: int, home: int) -> Survey:
    survey = Survey()
    await tree.finish(None for _ in survey._walk(workspace, home))
    return survey


async def after(workspace: int, home: int, earlier: Survey) -> Survey:
    """List the files that are new or changed, and take the set-id bits off them."""
    survey = Survey()

    def steps() -> Generator[None, None, None]:
        for root, (folder, fd, name, found) in survey._walk(workspace, home):
            if stat.S_ISREG(found.st_mode) and earlier.stamps.get(hash((folder.key, name))) != _stamp(found):
                if found.st_mode & _SET_ID or found.st_mode & _READABLE != _READABLE:
                    _make_plain(fd, name)
                if root == workspace:
                    listed = len(survey.artifacts) < MAX_ARTIFACTS and folder.length + len(name) <= MAX_PATH
                    if listed and (path := folder.path(name)) == printable(path):
                        survey.artifacts.append(Artifact(path, found.st_size, mime_of(name)))
                    else:
                        survey.unlisted += 1
            yield

    await tree.finish(steps())
    survey.artifacts.sort(key=lambda artifact: artifact.path)
    return survey


def mime_of(name: str) -> str:
    return mimetypes.guess_type("file" + os.path.splitext(name)[1])[0] or "application/octet-stream"


def _make_plain(folder: int, name: str) -> None:
    with suppress(OSError), beneath.held(beneath.open_file(folder, name, os.O_PATH, links=False)) as fd:
        os.chmod(beneath.path_of(fd), stat.S_IMODE(os.fstat(fd).st_mode) & ~_SET_ID | _READABLE)


def _stamp(found: os.stat_result) -> int:
    # A skill can set mtime back, but not ctime.
    return hash((found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
