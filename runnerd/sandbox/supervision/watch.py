"""A sandbox from its launch to its last process: relays what it says, and stops it when it must."""

import os
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import trio
from msgspec.structs import asdict

from runnerd.config.profiles import MIB
from runnerd.contract import envelope
from runnerd.contract.messages import EventType
from runnerd.contract.outcome import Outcome
from runnerd.contract.secrets import Secrets
from runnerd.egress.dialer import Dialer
from runnerd.egress.network import Network
from runnerd.guest.privileged.watchdog import SAMPLE_SEC
from runnerd.sandbox.limits.reading import Reading
from runnerd.sandbox.plan import LaunchPlan
from runnerd.sandbox.sandbox import ABORT, Report, Sandbox, watching
from runnerd.sandbox.supervision import verdict
from runnerd.sandbox.supervision.control import Control, Tally
from runnerd.sandbox.supervision.disk import Disk, DiskSampler
from runnerd.sandbox.supervision.output import (
    TAIL,
    Call,
    Channel,
    Forget,
    Progress,
    Stream,
    Tail,
    printed_outcome,
    text_outcome,
)
from runnerd.sandbox.supervision.traffic import Traffic

GRACE_SEC = 2  # from a cancel to the kill
_REPORT_SEC = 0.5  # for init to kill the rest and report, before it is killed itself
_INIT_LATE_SEC = 1  # past the wall limit, after which the daemon no longer leaves it to init
_CHUNK = 64 * 1024


@dataclass(frozen=True)
class Staged:
    """A job that is ready to be launched."""

    plan: LaunchPlan
    disk: Disk | None
    secrets: Secrets
    network: Network | None
    keep_bytes: int = TAIL  # of the end of each stream
    prints_text: bool = False  # its stdout is never read as a value


class CallServer(Protocol):
    """Serves the calls that a handler makes on its channel."""

    def take(self, message: Call | Forget) -> None: ...

    def send(self, line: bytes) -> object:
        """Write a line to the handler, after the answers that are on their way."""


OpenCallServer = Callable[[socket.socket, trio.Nursery], CallServer]


class Watch:
    """Two tasks look after a sandbox. One relays its output, and may be held up by a slow listener. The other
    stops it for a cancel or for its disk limit, and so must never wait for a listener. Init enforces the limits on
    time, CPU and memory.
    """

    def __init__(
        self,
        staged: Staged,
        sandbox: Sandbox,
        control: Control,
        tally: Tally,
        dialer: Dialer,
        open_call_server: OpenCallServer | None,
    ) -> None:
        self._traffic = Traffic(staged.network, dialer, control, tally, staged.secrets)
        self._control = control
        self._tally = tally
        self._usage = tally.usage
        self._staged = staged
        self._sandbox = sandbox
        self._limits = staged.plan.limits
        self._is_handler = not staged.plan.job.argv
        self._stdout = Stream(staged.secrets, staged.keep_bytes)
        self._stderr = Stream(staged.secrets, staged.keep_bytes)
        self._printed = Tail(envelope.MAX_BYTES)
        self._channel = Channel(staged.secrets)
        self._open_call_server = open_call_server
        self._call_server: CallServer | None = None
        self._stopped_for: str | None = None
        self._over_a_limit = trio.Event()
        self._disk_sampler = DiskSampler()

    async def until_gone(self) -> verdict.Evidence:
        """Return when the skill's last process is gone and all that it wrote has been relayed."""
        control = self._control
        began = trio.current_time()
        backstop = min(control.deadline, began + self._limits.wall_sec + _INIT_LATE_SEC)  # a caller's may come first
        control.begin(self._limits)
        ports = await self._sandbox.opened_ports() if self._staged.plan.ports else {}
        self._tally.on_more_cpu, self._tally.on_new_sizes = self._check_cpu, self._check_growth
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._enforce, backstop)
                await control.emit("started")
                if self._staged.plan.ports:
                    self._traffic.serve_ports(self._sandbox, ports, nursery)
                await self._relay(nursery)
                if ports and self._sandbox.report().exit_code == 0:
                    await self._traffic.flush()
                self._traffic.warn_of_unused_names()
                nursery.cancel_scope.cancel()
        finally:
            self._tally.on_more_cpu = self._tally.on_new_sizes = None
        if not control.has_said_too_much:  # output that was cut may end inside a secret
            await self._emit_text("stdout", await self._stdout.feed(b"", final=True))
            await self._emit_text("stderr", await self._stderr.feed(b"", final=True))

        report = self._sandbox.report()
        reading = self._last_reading(report)
        self._usage.wall_ms = round((trio.current_time() - began) * 1000, 1)
        self._usage.cpu_ms = round(self._usage.cpu_ms + reading.cpu_sec * 1000, 1)  # it has its callees' already
        self._tally.own.cpu_ms = round(self._tally.own.cpu_ms + reading.cpu_sec * 1000, 1)
        self._usage.peak_memory_mb = round(reading.memory / MIB, 1)
        stdout = self._stdout.tail()
        return verdict.Evidence(
            stopped_for=self._stopped_for or ("output" if control.has_said_too_much else None),
            report=report,
            reading=self._with_callees(reading),
            in_cgroup=bool(self._sandbox.cgroup),
            channel=self._channel if self._is_handler else None,
            printed=await self._printed_outcome(stdout),
            stdout=stdout,
            stderr=self._stderr.tail(),
            truncated=self._stdout.truncated or self._stderr.truncated,
            masked_stdout=self._stdout.has_masked,
            masked_stderr=self._stderr.has_masked,
        )

    async def _printed_outcome(self, stdout: str) -> Outcome | None:
        if self._is_handler:
            return None
        return text_outcome(stdout) if self._staged.prints_text else await printed_outcome(self._printed)

    def _with_callees(self, reading: Reading) -> Reading:
        """`cpu_sec` binds a job and its callees together."""
        together = self._tally.note_cpu(reading.cpu_sec)
        return reading if together == reading.cpu_sec else replace(reading, cpu_sec=together)

    def _last_reading(self, report: Report) -> Reading:
        if self._sandbox.cgroup:
            reading = self._sandbox.cgroup.read(report.max_rss)
            return replace(reading, cpu_sec=max(reading.cpu_sec - report.own_cpu_sec, report.cpu_sec))
        # The kernel's high-water mark catches a peak between samples, but it also counts mapped files.
        mapped = max(report.mapped, self._staged.disk.before.largest_file if self._staged.disk else 0)
        return Reading(report.cpu_sec, max(report.sampled_memory, report.max_rss - mapped, sum(report.stored.values())))

    # Relaying

    async def _relay(self, nursery: trio.Nursery) -> None:
        sandbox = self._sandbox
        sources = [sandbox.stdout, sandbox.stderr, sandbox.channel.fileno()]
        control = sandbox.control.fileno()
        exits = {sandbox.exit_listener: self._traffic.serve_http}
        if sandbox.resolver is not None:
            exits[sandbox.resolver] = self._traffic.serve_names
        with watching(sandbox.pidfd, control, *exits, *sources) as poll:
            over = False
            while True:
                if not over:
                    await trio.lowlevel.wait_readable(poll)
                ready = [fd for fd, _ in poll.poll(0)]
                for fd in exits.keys() & ready:  # only now does the run pay for having a network
                    poll.unregister(fd)
                    exits[fd](sandbox, nursery)
                if not over and (control in ready or sandbox.pidfd in ready):
                    over = sandbox.is_over()
                    if control in ready:
                        poll.unregister(control)
                    continue
                ready = [fd for fd in sources if fd in ready]
                for fd in ready:
                    if not await self._read(fd, nursery):
                        poll.unregister(fd)
                # End-of-file may never come: a skill can pass its pipe to a run that shares its workspace.
                if over and not ready:
                    return

    async def _read(self, fd: int, nursery: trio.Nursery) -> bool:
        """Relay one chunk. False once nothing more is wanted from this descriptor."""
        try:
            data = os.read(fd, _CHUNK)
        except BlockingIOError:
            return True
        except ConnectionResetError:
            data = b""
        if fd == self._sandbox.channel.fileno():
            await self._read_channel(data, nursery)
            if self._channel.overflowed or self._channel.ending:
                return False
        else:
            await self._read_stream(fd, data)
        return bool(data) and not self._control.has_said_too_much

    async def _read_stream(self, fd: int, data: bytes) -> None:
        allowed = data[: max(self._control.output_bytes_left, 0)]
        self._control.spend(len(data))
        if fd == self._sandbox.stderr:
            await self._emit_text("stderr", await self._stderr.feed(allowed))
            return
        if not (self._is_handler or self._staged.prints_text):
            self._printed.add(allowed)
        await self._emit_text("stdout", await self._stdout.feed(allowed))

    async def _read_channel(self, data: bytes, nursery: trio.Nursery) -> None:
        for line in self._channel.lines(data):
            message = await self._channel.read(line)
            if isinstance(message, Progress):
                if self._control.spend_on_event(message.message):
                    members = {key: value for key, value in asdict(message).items() if value is not None}
                    await self._control.emit("progress", **members)
            elif message and self._open_call_server:
                self._call_server = self._call_server or self._open_call_server(self._sandbox.channel, nursery)
                self._call_server.take(message)
            if not self._channel.ending:
                await trio.lowlevel.checkpoint()  # one chunk can hold thousands
        if self._channel.overflowed:
            self._control.stop("output")

    async def _emit_text(self, stream: EventType, text: str) -> None:
        if text:
            await self._control.emit(stream, text=text)

    # Enforcing

    async def _enforce(self, deadline: float) -> None:
        """Wait until the job is stopped or its time is up, and then end it: politely first, for a cancel."""
        control, sandbox = self._control, self._sandbox
        # Most runs are over before init's first sample, and so need no tasks to follow the samples.
        with trio.move_on_at(min(deadline, trio.current_time() + SAMPLE_SEC)):
            await control.stopping.wait()
        async with trio.open_nursery() as samplers:
            samplers.start_soon(self._follow_samples)
            if self._staged.disk:
                samplers.start_soon(self._enforce_disk, self._staged.disk)
            with trio.move_on_at(deadline):
                await control.stopping.wait()
            if sandbox.is_over():  # it ended by itself, and only a slow reader kept us here
                samplers.cancel_scope.cancel()
                return
            self._stopped_for = control.stop_reason or "wall"
            if self._stopped_for in ("cancelled", "interrupted"):
                if self._call_server:  # not into the middle of an answer
                    self._call_server.send(ABORT)
                elif self._is_handler:
                    sandbox.ask_handler_to_stop()
                else:
                    sandbox.signal(signal.SIGTERM)
                with trio.move_on_after(GRACE_SEC):
                    await self._over_a_limit.wait()
            sandbox.signal(signal.SIGKILL)
            await trio.sleep(_REPORT_SEC)
            sandbox.kill()

    async def _follow_samples(self) -> None:
        """Add up what init reports. It knows only its own sandbox, and `cpu_sec` also covers the job's callees."""
        while True:
            more = await self._sandbox.await_activity()
            self._tally.note_cpu(self._tally.own_cpu_sec + more)
            self._disk_sampler.note_activity()

    def _check_cpu(self) -> None:
        if self._tally.own_cpu_sec + self._tally.callees_cpu_sec > self._limits.cpu_sec:
            self._stop_at("cpu")
        elif self._tally.account and self._tally.account.is_out_of_cpu():
            self._stop_at("quota")

    def _check_growth(self) -> None:
        """The job's own samples don't cover its callees' homes, and it takes none while it only waits for them."""
        if self._tally.grown_bytes > self._limits.disk_mb * MIB:
            self._stop_at("disk")

    def _stop_at(self, limit: str) -> None:
        self._control.stop(limit)
        self._over_a_limit.set()  # it also cuts a cancel's grace short

    async def _enforce_disk(self, disk: Disk) -> None:
        tally = self._tally
        self._stop_at(await self._disk_sampler.until_too_large(disk, self._limits, tally.account, tally.note_sizes))
