"""One run, as the engine and its caller share it."""

import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio

from runnerd.contract import caller
from runnerd.contract.messages import (
    Artifact,
    EventType,
    Json,
    LauncherName,
    LiveStatus,
    RunRecord,
    RunRequest,
    RunResult,
    Usage,
)
from runnerd.contract.outcome import Outcome, printable
from runnerd.contract.secrets import Secrets

Listener = Callable[[Json], Awaitable[None]]


class Run:
    def __init__(self, request: RunRequest, *listeners: Listener, size: int = 0) -> None:
        self.id = os.urandom(12).hex()
        self.request = request
        self.size = size  # of that request, in bytes
        self.owner = caller.Owner.of(request.context)
        self.detached = request.detach
        self.listeners = list(listeners)
        self._seq = 0
        self._created_at = time.time()
        self._holders = 0

        self.stop_reason: str | None = None
        self.stopping = trio.Event()
        self.before_launch = trio.CancelScope()

        # Filled in as the run gets that far.
        self.skill = request.skill
        self.skill_hash: str | None = None
        self.status: LiveStatus = "queued"
        self.secrets = Secrets()
        self.environments: list[str] = []
        self.hosts: set[str] = set()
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

    @contextmanager
    def held(self) -> Iterator[None]:
        """By a caller who waits for it. When the last one leaves, a run that isn't detached is cancelled."""
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders and not self.detached:
                self.stop("cancelled")

    async def emit(self, type_: EventType, **members: Any) -> None:
        """Waits for a slow listener, and so in the end does the skill, on its full pipe."""
        self._seq += 1
        event = {"run_id": self.id, "seq": self._seq, "type": type_, **members}
        with trio.CancelScope(shield=True):  # a cancelled send would leave a gap in `seq`
            for listener in self.listeners:
                await listener(event)

    async def progress(self, message: str) -> None:
        await self.emit("progress", message=message)

    def record(self, outcome: Outcome | None = None) -> RunRecord:
        """Nothing that the skill said, and nothing that it was given."""
        return RunRecord(
            run_id=self.id,
            skill=self.skill,
            skill_hash=self.skill_hash,
            status=outcome.status if outcome else self.status,
            reason=outcome.reason if outcome else None,
            caller=caller.audited(self.request.context),
            profile=self.profile,
            created_at=self._created_at,
            finished_at=time.time() if outcome else None,
            usage=self.usage,
            hosts=sorted(self.hosts),
            workspace_dir=self.workspace_dir,
            detached=self.detached,
            traceparent=caller.traceparent(self.request),
        )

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
