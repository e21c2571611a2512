"""The process that becomes the skill. It confines itself first, and only then learns of a job."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # see packets.py
import marshal
import os
import resource
from typing import Any, NoReturn

from .. import layout, packets
from ..runtime import surroundings
from . import privileges

CANNOT_START = 126  # as in a shell


class Setup:
    """The steps of a worker in which the launchers differ. The templates override them."""

    def __init__(self) -> None:
        with open(layout.SECCOMP, "rb", buffering=0) as program:
            self.seccomp = program.read()  # A template, whose own filter is inherited, puts a shorter one here.

    def prepare_worker(self) -> None:
        """Get ready for a job. The worker calls this once it is confined."""

    def start_job(self, job: dict[str, Any], channel: packets.Socket) -> NoReturn:
        if job["argv"]:
            execute(job["argv"])

        from ..runtime import handler

        handler.main(job, channel)


def main(account: list[int] | None, to_init: packets.Socket, fds: list[int], setup: Setup) -> NoReturn:
    """Confine this process, receive the job, wait for init's permission, and run the skill.

    The order matters. The job holds secrets and is read only once the process is confined. Nothing of the skill's is
    opened until init has checked the mounts. `fds` are the handler's channel, stdout and stderr.
    """
    try:
        channel, stdout, stderr = fds
        try:
            os.setsid()  # A skill's `kill 0` then reaches only its own processes.
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            close_all_but(to_init.fileno(), channel)
            # A worker that isn't root stays in init's user namespace, where init counts against RLIMIT_NPROC too.
            shares_init_count = os.getuid() != 0
            privileges.confine_worker(account, setup.seccomp)
        except OSError as error:
            packets.send(to_init, {"error": str(error)})
            raise
        packets.send(to_init, {})

        daemon = packets.Socket(fileno=channel)
        setup.prepare_worker()
        job = _receive_job(daemon)
        packets.receive(to_init)  # Wait until init has checked the mounts and dropped its privileges.
        to_init.close()
        lower_rlimits(job["rlimits"], shares_init_count)
        stdin = os.open(layout.STDIN, os.O_RDONLY)
        os.dup2(stdin, 0)
        os.close(stdin)
        apply_job_settings(job)
        setup.start_job(job, daemon)
    except Exception as error:
        os.write(2, f"runnerd: the skill could not be started: {error}\n".encode(errors="replace"))
    finally:
        os._exit(CANNOT_START)


def close_all_but(*kept: int) -> None:
    start = 3
    for fd in sorted(kept):
        os.closerange(start, fd)
        start = fd + 1
    os.closerange(start, resource.getrlimit(resource.RLIMIT_NOFILE)[0])


def _receive_job(daemon: packets.Socket) -> Any:
    """Read the job from the descriptor that the daemon sends on the channel."""
    # The channel is a stream, and an abort may follow at once, so read no more than this one packet.
    _, (fd,) = packets.receive(daemon, len(packets.encode({})))
    job = marshal.loads(os.read(fd, os.fstat(fd).st_size))
    os.close(fd)
    return job


def lower_rlimits(rlimits: dict[str, int], shares_init_count: bool) -> None:
    for name, value in rlimits.items():
        which = getattr(resource, name)
        hard = resource.getrlimit(which)[1]
        wanted = value + 1 if shares_init_count and which == resource.RLIMIT_NPROC else value
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(which, (allowed, allowed))


def apply_job_settings(job: dict[str, Any]) -> None:
    """Set the job's working directory and environment."""
    os.umask(0o022)
    os.chdir(job["cwd"])
    surroundings.set_variables(job["env"])


def execute(argv: list[str]) -> NoReturn:
    for number in range(1, _signal.SIGRTMIN):  # Python ignores some, and whoever started the daemon may have too
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, _signal.SIG_DFL)
    os.execv(argv[0], argv)
