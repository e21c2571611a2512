"""Finds out which pages an init and a worker write to, by taking a handler of our own through one sandbox.

The template does this before it serves the daemon. A child of it plays the daemon's part in init.py's handshake, so
the template's own memory stays as later sandboxes will find it. No skill's code and no request is involved, and what
the template learns says nothing about any tenant.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable

from .. import kernel, layout, packets
from . import pages

# It takes the descriptors of a sandbox, and those that init must close. It closes the first, and returns init's pid.
ForkInit = Callable[[list[int], list[int]], int]

_HANDLER = "/.runnerd/handler.py"
_SECONDS = 5  # after which init ends the sandbox, and nothing is learnt

_FILES = {
    _HANDLER: f"""import os, sys
async def execute(input_data, runtime_context):
    os._exit = sys.modules[{__name__!r}].stand_still
    return input_data
""",
    layout.STDIN: '{"some": "text"}',
    layout.CONTEXT: json.dumps({f"key_{number}": ["text", 0.0][number % 2] for number in range(25)}),
}
_JOB = {
    "argv": [],
    "handler": _HANDLER,
    "import_path": [],
    "cwd": "/tmp",
    "env": {b"VARIABLE_%d" % number: b"some value" * (1 + number % 4) for number in range(30)},
    "rlimits": {"RLIMIT_CORE": 0},
}
_ORDER = {
    "steps": [
        ("resize", "/tmp", 2**20),
        ("link", "/.runnerd/some/link", "/tmp"),
        *(("file", path, text.encode()) for path, text in _FILES.items()),
        ("read-only", "/", None),
    ],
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


def copied_pages(fork_init: ForkInit) -> tuple[bytes, bytes]:
    """Return the pages of init and those of the worker. Raise OSError or EOFError if the sandbox fails."""
    ours, theirs = packets.pair()
    try:
        if kernel.fork() == 0:
            try:
                ours.close()
                _rehearse(fork_init, theirs)
            finally:
                os._exit(0)
        theirs.close()
        found = packets.receive(ours)[0]
        return found["init"], found["worker"]
    finally:
        ours.close()
        theirs.close()


def stand_still(exit_code: int) -> None:
    """The worker calls this in place of exiting. It hands over its pagemap on stdout, and waits while that is read."""
    stdout = packets.Socket(fileno=1)
    packets.send(stdout, {}, [os.open("/proc/self/pagemap", os.O_RDONLY)])
    stdout.recv(1)


def _rehearse(fork_init: ForkInit, template: packets.Socket) -> None:
    """This process exits afterwards. However it ends, that closes its sockets, and so ends the sandbox."""
    (control, channel, stdout), guests_ends = zip(packets.pair(), packets.pair(), packets.pair())
    stderr, activity = os.open(os.devnull, os.O_WRONLY), os.open(os.devnull, os.O_WRONLY)
    own = [one.fileno() for one in (template, control, channel, stdout)]
    pid = fork_init([*map(packets.Socket.detach, guests_ends), stderr, activity], own)
    packets.receive(control)
    of_init = os.open(f"/proc/{pid}/pagemap", os.O_RDONLY)  # After the order, init is out of our reach.
    job = kernel.memfd_create("job")
    os.pwrite(job, packets.encode(_JOB), 0)
    packets.send(channel, {}, [job])
    packets.send(control, _ORDER)
    _, (of_worker,) = packets.receive(stdout)
    packets.send(template, {"init": pages.copied(of_init), "worker": pages.copied(of_worker)})
