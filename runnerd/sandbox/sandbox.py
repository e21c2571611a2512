"""The daemon's end of one run's sandbox, whichever launcher made it. guest/privileged/init.py is the other end."""

import math
import os
import select
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, suppress
from typing import Any, Protocol, Self

import msgspec
import trio

from runnerd import beneath
from runnerd.child import START_SEC, is_readable
from runnerd.config.profiles import MIB
from runnerd.contract.messages import LauncherName
from runnerd.contract.outcome import Rejected
from runnerd.guest import kernel, packets
from runnerd.sandbox import mounts
from runnerd.sandbox.confinement import Confinement
from runnerd.sandbox.plan import SCRATCH, LaunchPlan
from runnerd.sandbox.system import HOME

ABORT = b"abort\n"


class Unavailable(Rejected):
    """No sandbox can be made. The message says why, and what to do about it.

    A `passing` fault, such as a process that was killed, is nothing for an operator to mend, and is worth a retry.
    """

    def __init__(self, cause: str, *, passing: bool = False) -> None:
        super().__init__("sandbox_unavailable", cause, error_type="runtime" if passing else None)


class Report(msgspec.Struct, frozen=True):
    """Init's final message. The defaults stand for an init that was killed before it could send one."""

    error: str | None = None
    passing: bool = False  # whether the error is worth a retry
    exit_code: int | None = None
    stopped_for: str | None = None  # the limit at which init ended the run
    cpu_sec: float = 0.0
    own_cpu_sec: float = 0.0  # init's
    max_rss: int = 0
    sampled_memory: int = 0
    mapped: int = 0
    last_pid: int = 0
    stored: dict[str, int] = {}
    in_tmp: list[str] = []  # some of the files that the run left there


_NO_REPORT = Report()


class Launcher(Protocol):
    name: LauncherName

    def launch(self, plan: LaunchPlan) -> AbstractAsyncContextManager["Sandbox"]:
        """Yield a sandbox in which the job has begun. Leaving the block ends all of the job's processes."""


class Sandbox:
    """The sockets, pipes and cgroup of one run, and the handshake with its init.

    A launcher calls `send_guest_ends`, `await_ready` and `begin`, in that order. No skill code runs before `begin`.
    Once `aclose` returns, every process of a sandbox that became ready is gone.
    """

    def __init__(self, confinement: Confinement) -> None:
        self._account = confinement.account
        self._init: int | None = None  # a pidfd
        self._report = _NO_REPORT
        self.variables: dict[str, str] = {}  # what its launcher adds to the environment of each job
        with ExitStack() as ours, ExitStack() as theirs:
            self.control, control = packet_pair()
            ours.enter_context(self.control)
            self._guests_ends = [theirs.enter_context(control).fileno()]
            self.channel, channel = socket.socketpair()
            ours.enter_context(self.channel)
            self._guests_ends.append(theirs.enter_context(channel).fileno())
            self.stdout, stdout = output_pipe(ours, theirs)
            self.stderr, stderr = output_pipe(ours, theirs)
            self._guests_ends += [stdout, stderr]
            self._activity = ours.enter_context(beneath.held(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)))
            self._guests_ends.append(self._activity)
            self.cgroup = confinement.cgroups.add() if confinement.cgroups else None
            if self.cgroup:
                ours.callback(self.cgroup.remove)
                self._guests_ends.append(theirs.enter_context(beneath.held(self.cgroup.open_cpu_stat())))
                self._guests_ends.append(theirs.enter_context(beneath.held(self.cgroup.open_procs())))
            self.control.setblocking(False)
            self.channel.setblocking(False)
            self._ours = ours.pop_all()
            self._theirs = theirs.pop_all()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        try:
            if self._init is not None and not self.is_gone():
                self.kill()
                with trio.CancelScope(shield=True):
                    await trio.lowlevel.wait_readable(self._init)
        finally:
            self.close_descriptors()

    def close_descriptors(self) -> None:
        """Let go of the sandbox without waiting for its init. This may be called again."""
        with self._ours, self._theirs:
            self._init = None  # Its number is about to be another run's.

    # Starting

    def send_guest_ends(self, launcher_control: socket.socket, *, own_network: bool = False) -> None:
        """Send the guest its ends of the sockets and pipes, over the control socket of bwrap's guest or the
        template.
        """
        with self._theirs:
            packets.send(launcher_control, {"account": self._account, "own_network": own_network}, self._guests_ends)

    async def await_ready(self, parent_pidfd: int) -> None:
        """Wait until init reports a confined worker.

        Raise EOFError if no report comes, as when init's parent (bwrap or the template) exits first. The socket alone
        wouldn't tell: a bwrap that dies can leave a blocked child, which holds the guest's end.
        """
        with trio.move_on_after(START_SEC, shield=True), watching(self.control.fileno(), parent_pidfd) as either:
            await trio.lowlevel.wait_readable(either)
        try:
            answer, fds = packets.receive(self.control)
        except BlockingIOError:
            raise EOFError from None
        if "error" in answer:
            cause = f"The sandbox could not be set up: {answer['error']}. `runnerd doctor` checks why."
            raise Unavailable(cause, passing=answer["passing"])
        self._init = self._ours.enter_context(beneath.held(fds[0]))
        self.exit_listener: int = self._ours.enter_context(beneath.held(fds[1]))
        self.resolver: int | None = self._ours.enter_context(beneath.held(fds[2])) if fds[2:] else None

    def begin(self, plan: LaunchPlan, steps: Sequence[Any] = (), sources: Sequence[int] = ()) -> None:
        """Send the job and the order. The job starts once init has carried out the mount `steps`, if there are any."""
        if self.cgroup:
            self.cgroup.limit(plan.limits)
        binds = {
            mount.target: identity(mount.fd)
            for mount in plan.mounts
            if isinstance(mount, mounts.Bind) and mount.fd is not None
        }
        env = {name.encode(): value.encode() for name, value in (self.variables | plan.job.env).items()}
        with beneath.held(mounts.sealed(packets.encode(msgspec.structs.asdict(plan.job) | {"env": env}))) as job:
            packets.send(self.channel, {}, [job])  # The worker holds the job until init has carried out the order.
            order = {"steps": steps, "binds": binds, "limits": _limits_for_init(plan)}
            order |= {"ports": plan.ports, "networks": plan.networks}
            commands = plan.is_command and {"rlimits": plan.job.rlimits, "foreign_modules": plan.job.foreign_modules}
            packets.send(self.control, order | {"kept": plan.kept, "commands": commands}, sources)

    async def opened_ports(self) -> dict[int, int]:
        """Return the listeners for the plan's ports, by position. Call this after `begin`, if the plan has ports."""
        with trio.move_on_after(START_SEC):
            await trio.lowlevel.wait_readable(self.control)
        with suppress(EOFError, BlockingIOError):
            answer, fds = packets.receive(self.control)
            if "opened" in answer:
                listeners = [self._ours.enter_context(beneath.held(fd)) for fd in fds]
                return dict(zip(answer["opened"], listeners, strict=True))
            self._report = msgspec.convert(answer, Report)
        return {}

    async def takes_commands(self) -> bool:
        """Wait until the init of a kept sandbox is ready. If it never will be, `report` says why."""
        await trio.lowlevel.wait_readable(self.control)
        with suppress(EOFError):
            answer, _ = packets.receive(self.control)
            if "kept" in answer:
                return True
            self._report = msgspec.convert(answer, Report)
        return False

    def close_exit(self) -> None:
        """Refuse connections to the proxy's port. This is for a run that has no network and no model."""
        with socket.fromfd(self.exit_listener, socket.AF_INET, socket.SOCK_STREAM) as listener:
            listener.shutdown(socket.SHUT_RDWR)

    # Watching

    @property
    def pidfd(self) -> int:
        """Init's pidfd, which is readable once every process of the sandbox is gone."""
        assert self._init is not None
        return self._init

    def is_gone(self) -> bool:
        return is_readable(self.pidfd)

    async def await_activity(self) -> float:
        """Wait until init has seen the run do anything since this last returned. Return how many CPU seconds."""
        await trio.lowlevel.wait_readable(self._activity)
        return os.eventfd_read(self._activity) / 1e9

    def report(self) -> Report:
        """Return init's final report, or an empty one if it has not come. This never waits."""
        if self._report is _NO_REPORT:
            with suppress(EOFError, BlockingIOError):
                self._report = msgspec.convert(packets.receive(self.control)[0], Report)
        return self._report

    def is_over(self) -> bool:
        """Whether all of the skill's processes are gone. Init knows that first: it has reaped them."""
        return self.report().exit_code is not None or self.is_gone()

    # Ending

    def ask_handler_to_stop(self) -> None:
        with suppress(OSError):
            self.channel.send(ABORT)

    def signal(self, number: signal.Signals) -> None:
        """Have init send a signal to all the others. It lives on, to report what they used."""
        with suppress(OSError):
            packets.send(self.control, {"signal": int(number)})

    def kill(self) -> None:
        """End init, and so the whole pid namespace. Nothing inside can refuse or delay this."""
        with suppress(ProcessLookupError):
            kernel.pidfd_send_signal(self.pidfd, signal.SIGKILL)
        if self.cgroup:
            self.cgroup.kill()


def _limits_for_init(plan: LaunchPlan) -> dict[str, Any]:
    return {
        "wall_sec": plan.limits.life_sec if plan.kept else plan.limits.wall_sec,
        "pids": plan.limits.pids if plan.kept else math.inf,  # a run may handle a refused fork, and go on
        "cpu_sec": plan.limits.cpu_sec,
        "memory": plan.limits.memory_mb * MIB,
        "disk": plan.limits.disk_mb * MIB,
        "in_memory": plan.in_memory,
        "as_disk": [SCRATCH, HOME],  # where these are in memory, they count toward the disk limit too
        "on_disk": [mount.target for mount in plan.mounts if isinstance(mount, mounts.Bind) and mount.writable],
    }


def output_pipe(ours: ExitStack, theirs: ExitStack) -> tuple[int, int]:
    """Return the daemon's end and the guest's end of a new stdout or stderr."""
    readable, writable = os.pipe()
    ours.callback(os.close, readable)
    theirs.callback(os.close, writable)
    os.set_blocking(readable, False)
    os.fchmod(writable, 0o622)  # `echo >/dev/stderr` opens it anew, perhaps under another uid
    return readable, writable


def packet_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def identity(fd: int) -> list[int]:
    """Return the device and inode of an open file, which the guest checks its mount against."""
    found = os.fstat(fd)
    return [found.st_dev, found.st_ino]


@contextmanager
def watching(*fds: int) -> Iterator[select.epoll]:
    """Yield one descriptor that is readable when any of these is."""
    with select.epoll() as poll:
        for fd in fds:
            poll.register(fd, select.EPOLLIN)
        yield poll
