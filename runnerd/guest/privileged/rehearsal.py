"""Finds out which pages an init and a worker write to, by taking code of our own through one sandbox.

The template does this before it serves the daemon. A child of it plays the daemon's part in init.py's handshake, so
the template's own memory stays as later sandboxes will find it. No skill's code and no request is involved, and what
the template learns says nothing about any tenant.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .. import kernel, layout, packets
from . import pages

# It takes the descriptors of a sandbox, and those that init must close. It closes the first, and returns init's pid.
ForkInit = Callable[[list[int], list[int]], int]

_SOURCE = "/.runnerd/rehearsed.py"
_SECONDS = 5  # after which init ends the sandbox, and nothing is learnt

_HANDLER = """import os, sys
async def execute(input_data, runtime_context):
    os._exit = sys.stand_still
    return input_data
"""
# It uses what most skills' scripts do.
_SCRIPT = """import argparse, json, os, re, sys
from pathlib import Path
os._exit = sys.stand_still
parser = argparse.ArgumentParser()
parser.add_argument("--some")
parser.parse_args()
Path("file").write_text(json.dumps({"some": [f"{word}." for word in re.findall("[a-z]+", "some text")]}))
json.loads(Path("file").read_text())
"""
_FILES = {
    layout.STDIN: '{"some": "text"}',
    layout.CONTEXT: json.dumps({f"key_{number}": ["text", 0.0][number % 2] for number in range(25)}),
}
_VARIABLES = {b"VARIABLE_%d" % number: b"some value" * (1 + number % 4) for number in range(30)}
_JOB = {"import_path": [], "foreign_modules": [], "cwd": "/tmp", "rlimits": {"RLIMIT_CORE": 0}}
_STEPS = [
    ("resize", "/tmp", 2**20),
    ("link", "/.runnerd/some/link", "/tmp"),
    *(("file", path, text.encode()) for path, text in _FILES.items()),
]
_ORDER = {
    "binds": {},
    "limits": {
        "wall_sec": _SECONDS,
        **dict.fromkeys(("pids", "cpu_sec", "memory", "disk"), float("inf")),
        **dict.fromkeys(("in_memory", "as_disk", "on_disk"), ()),
    },
    "ports": (),
    "kept": False,
    "commands": False,
}


def of_a_handler(fork_init: ForkInit) -> tuple[bytes, bytes]:
    return _copied_pages(fork_init, _HANDLER, {"argv": [], "handler": _SOURCE, "env": _VARIABLES}, with_init=True)


def of_a_script(variables: dict[bytes, bytes], fork_init: ForkInit) -> tuple[bytes, bytes]:
    """This is for a package template, which has these variables. Nobody may look into the inits of such a template."""
    job = {"argv": [sys.executable, _SOURCE], "env": _VARIABLES | variables}
    return _copied_pages(fork_init, _SCRIPT, job, with_init=False)


def _copied_pages(fork_init: ForkInit, source: str, job: dict[str, Any], *, with_init: bool) -> tuple[bytes, bytes]:
    """Return the pages of init and those of the worker. Raise OSError or EOFError if the sandbox fails."""
    ours, theirs = packets.pair()
    try:
        if kernel.fork() == 0:
            try:
                ours.close()
                _rehearse(fork_init, theirs, source, job, with_init)
            finally:
                os._exit(0)
        theirs.close()
        found = packets.receive(ours)[0]
        return found["init"], found["worker"]
    finally:
        ours.close()
        theirs.close()


def _stand_still(exit_code: int) -> None:
    """The worker calls this in place of exiting. It hands over its pagemap on stdout, and waits while that is read."""
    stdout = packets.Socket(fileno=1)
    packets.send(stdout, {}, [os.open("/proc/self/pagemap", os.O_RDONLY)])
    stdout.recv(1)


def _rehearse(fork_init: ForkInit, template: packets.Socket, source: str, job: dict[str, Any], with_init: bool) -> None:
    """This process exits afterwards. However it ends, that closes its sockets, and so ends the sandbox."""
    vars(sys)["stand_still"] = _stand_still
    (control, channel, stdout), guests_ends = zip(packets.pair(), packets.pair(), packets.pair())
    stderr, activity = os.open(os.devnull, os.O_WRONLY), os.open(os.devnull, os.O_WRONLY)
    own = [one.fileno() for one in (template, control, channel, stdout)]
    pid = fork_init([*map(packets.Socket.detach, guests_ends), stderr, activity], own)
    packets.receive(control)
    # After the order, init is out of our reach.
    of_init = os.open(f"/proc/{pid}/pagemap", os.O_RDONLY) if with_init else None
    job_fd = kernel.memfd_create("job")
    os.pwrite(job_fd, packets.encode(_JOB | job), 0)
    packets.send(channel, {}, [job_fd])
    packets.send(control, {**_ORDER, "steps": [*_STEPS, ("file", _SOURCE, source.encode()), ("read-only", "/", None)]})
    _, (of_worker,) = packets.receive(stdout)
    packets.send(
        template, {"init": b"" if of_init is None else pages.copied(of_init), "worker": pages.copied(of_worker)}
    )
