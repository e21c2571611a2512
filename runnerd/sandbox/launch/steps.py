"""Turns mounts into the steps that guest/privileged/template.py carries out. bwrap.py does the same for bwrap."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runnerd.guest import layout
from runnerd.sandbox.mounts import Bind, File, Link, Mask, RunMount
from runnerd.sandbox.system import System

Step = tuple[str, str, Any]

_MAX_INLINE_BYTES = 8 * 1024
_MADE_AHEAD = ("/tmp", "/dev/shm")  # every run has them; only their size waits for its limits

_RELAY_SOURCE = (Path(layout.__file__).parent / "on_demand/python_relay.py").read_bytes()
# Only the command's own shell is told of the relay, and bash forgets it when PATH is set, as a virtualenv does.
_BASHRC = f"hash -p {layout.RELAYS}/python python; hash -p {layout.RELAYS}/python3 python3; unset BASH_ENV\n".encode()


def for_system(system: System) -> list[Step]:
    """Return the steps that all runs of a system share. A spare sandbox takes them before its run is known."""
    steps: list[Step] = [
        ("new", "/proc", ("proc", None)),
        ("system", "/dev", True),
        ("new", "/dev/pts", ("devpts", "newinstance,ptmxmode=0666,mode=620")),
        *(("new", target, ("tmpfs", "mode=1777,size=1m")) for target in _MADE_AHEAD),
        ("system", "/etc", True),  # in one piece: no run's mount lies below it
    ]
    for mount in system.mounts:
        if isinstance(mount, Link) and not mount.target.startswith("/etc/"):
            steps.append(("link", mount.target, mount.leads_to))
        elif mount.target != "/etc" and not mount.target.startswith("/etc/"):
            steps.append(("system", mount.target, isinstance(mount, Bind) and os.path.isdir(mount.source)))
    return steps


def for_run(mounts: Sequence[RunMount]) -> tuple[list[Step], list[Bind], list[File]]:
    """Return the steps for one run, and the binds and files that they need descriptors for.

    A step refers to a descriptor by its position: first come the binds' detached mounts, then the files' contents.
    """
    outer_first = sorted(mounts, key=lambda mount: mount.target.count("/"))
    binds = [mount for mount in outer_first if isinstance(mount, Bind)]
    files: list[File] = []
    steps: list[Step] = []
    last_steps: list[Step] = []
    attached = 0
    for mount in outer_first:
        target = mount.target
        if isinstance(mount, Bind):
            assert mount.fd is not None
            steps.append(("attach", target, (attached, stat.S_ISDIR(os.fstat(mount.fd).st_mode))))
            attached += 1
        elif isinstance(mount, Link):
            steps.append(("link", target, mount.leads_to))
        elif isinstance(mount, File) and _fits_inline(mount):
            steps.append(("file", target, mount.content))
        elif isinstance(mount, File):
            steps.append(("file", target, len(binds) + len(files)))
            files.append(mount)
        elif isinstance(mount, Mask):
            steps.append(("new", target, ("tmpfs", "mode=755")))
            last_steps.append(("read-only", target, None))
        elif target in _MADE_AHEAD:
            steps.append(("resize", target, mount.size))
        else:
            steps.append(("new", target, ("tmpfs", f"mode=1777,size={mount.size}")))
    return [*steps, *last_steps, ("read-only", "/", None)], binds, files


def for_python_relay(system: System) -> list[Step]:
    """Return the steps that make `python` in a command ask init for a warm interpreter."""
    return [
        ("program", f"{layout.RELAYS}/python3", f"#!{system.python} -IS\n".encode() + _RELAY_SOURCE),
        ("link", f"{layout.RELAYS}/python", "python3"),
        ("file", layout.BASH_ENV, _BASHRC),
    ]


def _fits_inline(file: File) -> bool:
    """Return whether a file is small enough to travel in the order itself, which saves a descriptor."""
    return isinstance(file.content, bytes) and len(file.content) <= _MAX_INLINE_BYTES
