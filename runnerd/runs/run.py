"""One run, as the engine and its caller share it."""

import os
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from runnerd.contract.messages import Artifact, EventType, Json, LauncherName, RunRequest, RunResult, Usage
from runnerd.contract.outcome import Outcome, printable
from runnerd.contract.secrets import Secrets

Listener = Callable[[Json], Awaitable[None]]


class Run:
    def __init__(self, request: RunRequest, listener: Listener) -> None:
        self.id = os.urandom(12).hex()
        self.request = request
        self._listener = listener
        self._seq = 0

        self.stop_reason: str | None = None
        self.stopping = trio.Event()
        self.before_launch = trio.CancelScope()

        # Filled in as the run gets that far.
        self.skill = request.skill
        self.secrets = Secrets()
        self.profile: str | None = None
        self.launcher: LauncherName | None = None
        self.workspace_dir: str | None = None
        self.exit_code: int | None = None
        self.stdout = self.stderr = ""
        self.truncated = False
        self.artifacts: list[Artifact] = []
        self.usage = Usage()
        self.warnings: list[str] = []

    def stop(self, reason: str) -> None:
        """End the run, wherever it is. The first reason is the one reported."""
        self.stop_reason = self.stop_reason or reason
        self.stopping.set()
        self.before_launch.cancel()

    async def emit(self, type_: EventType, **members: Any) -> None:
        """Waits for a slow listener, and so in the end does the skill, on its full pipe."""
        self._seq += 1
        with trio.CancelScope(shield=True):  # a cancelled send would leave a gap in `seq`
            await self._listener({"run_id": self.id, "seq": self._seq, "type": type_, **members})

    async def progress(self, message: str) -> None:
        await self.emit("progress", message=message)

    def result(self, outcome: Outcome) -> RunResult:
        return RunResult(
            run_id=self.id,
            skill=self.skill,
            status=outcome.status,
            reason=outcome.reason,
            envelope=self.secrets.in_envelope(outcome.envelope),
            exit_code=self.exit_code,
            stdout=self.stdout,
            stderr=self.stderr,
            truncated=self.truncated,
            artifacts=self.artifacts,
            usage=self.usage,
            workspace_dir=self.workspace_dir,
            launcher=self.launcher,
            warnings=[printable(self.secrets.in_value(warning)) for warning in self.warnings],
        )
