"""A daemon that can be killed and started again on the same state, and what it holds."""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import trio

from benchmarks.soak import processes
from benchmarks.soak.findings import Findings, Rule
from benchmarks.soak.wire import connected


class Footprint(NamedTuple):
    """Of the daemon with its template and spare sandboxes."""

    processes: int
    descriptors: int
    memory_mb: float  # resident and anonymous; the page cache is the kernel's to drop


class Daemon:
    def __init__(self, folder: Path, findings: Findings, **config: object) -> None:
        self.socket, self.workspaces = folder / "runnerd.sock", folder / "workspaces"
        self._config, self._log = folder / "config.yaml", folder / "log"
        self._findings = findings
        self._process: subprocess.Popen[bytes] | None = None
        self._told_to_end = False
        places = {"socket": self.socket, "workspaces": self.workspaces, "state": folder / "state"}
        skills = [Path(__file__).parent / "skills"]
        self._config.write_text(json.dumps({**places, "skills": skills, "cgroups": "never", **config}, default=str))

    async def start(self) -> None:
        argv = [sys.executable, "-m", "runnerd", "serve", "--config", self._config]
        self._told_to_end = False
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stderr=log, preexec_fn=processes.die_with_parent
            )
        while b'"event": "ready"' not in self._log.read_bytes():
            await trio.sleep(0.02)

    async def watch(self) -> None:
        """Returns if the daemon ends by itself."""
        while self._told_to_end or not self._process or self._process.poll() is None:
            await trio.sleep(0.2)

    async def end(self, number: signal.Signals) -> None:
        if not (process := self._process):
            return
        self._told_to_end = True
        process.send_signal(number)
        while process.poll() is None:
            await trio.sleep(0.01)
        self._process = None
        expected = -number if number == signal.SIGKILL else 0
        self._findings.require(Rule.HEALTH, process.returncode == expected, f"it exited with {process.returncode}")
        for line in self._log.read_text(errors="replace").split("\n")[:-1]:
            is_fine = line.startswith("{") and '"level": "error"' not in line
            self._findings.require(Rule.HEALTH, is_fine, f"it logged {line[-1000:]}")

    async def at_rest(self) -> Footprint:
        """Once no run is left. The least of some samples, since sandboxes are torn down after their results."""
        async with connected(self.socket, self._findings) as wire:
            while (status := await wire.call("status", {})) and any(map(status["result"].get, ("running", "queued"))):
                await trio.sleep(0.05)
        samples = []
        while len(samples) < 3:
            await trio.sleep(0.2)
            with suppress(psutil.NoSuchProcess):
                samples.append(self._footprint())
        return Footprint(*map(min, *samples))

    def _footprint(self) -> Footprint:
        daemon = psutil.Process(self._process.pid)
        family = [daemon, *daemon.children(recursive=True)]
        memory = sum(sizes.rss - sizes.shared for sizes in map(psutil.Process.memory_info, family))
        return Footprint(len(family), sum(map(_descriptors, family)), memory / 2**20)


def _descriptors(process: psutil.Process) -> int:
    with suppress(psutil.AccessDenied):  # only root can look into a sandbox's init
        return process.num_fds()
    return 0
