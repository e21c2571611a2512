"""The files that a skill bundles."""

import os
from collections import deque
from contextlib import suppress
from itertools import islice

from runnerd import beneath
from runnerd.contract.outcome import printable
from runnerd.skills import interpreters

NOT_ITS_OWN = frozenset({".git", "node_modules", "__pycache__", ".venv", "venv"})
MAX_LISTED = 1000
_MAX_LOOKED_AT = 5000
_MAX_PATH = 512


def list_files(folder: int) -> list[str]:
    """Regular files, the outer ones first. Bounded, and follows no link."""
    found: list[str] = []
    pending, allowance = deque([""]), _MAX_LOOKED_AT
    while pending and allowance:
        prefix = pending.popleft()
        with (
            suppress(OSError),
            beneath.held(beneath.open_path(folder, prefix or ".", beneath.FOLDER, links=False)) as fd,
            os.scandir(fd) as scan,
        ):
            for entry in sorted(islice(scan, allowance), key=lambda entry: entry.name):
                allowance -= 1
                path = prefix + entry.name
                if entry.name in NOT_ITS_OWN or len(path) > _MAX_PATH or path != printable(path):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(path + "/")
                elif entry.is_file(follow_symlinks=False):
                    found.append(path)
    return found[:MAX_LISTED]


def scripts(files: list[str]) -> list[str]:
    def is_script(path: str) -> bool:
        stem, extension = os.path.splitext(os.path.basename(path))
        runnable = extension.lower() in interpreters.EXTENSIONS
        return (runnable or (not extension and path.startswith(("scripts/", "bin/")))) and stem != "__init__"

    return list(filter(is_script, files))
