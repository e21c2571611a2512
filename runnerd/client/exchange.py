"""One call and its answers as bytes, with no I/O: what the two clients have in common."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, cast

import msgspec

from runnerd.client.connections import DaemonUnavailable
from runnerd.client.host_skills import Asked, HostSkills
from runnerd.client.sendable import plain, sendable_context
from runnerd.contract import rpc
from runnerd.contract.messages import Event, HostCall, Json, LauncherName, Pending, RunResult

Context = Mapping[str, Any]
OnEvent = Callable[[Event], object] | None
_T = TypeVar("_T")


class RunOptions(TypedDict, total=False):
    """The params of `run`; docs/protocol.md describes them."""

    input: Mapping[str, Any] | None
    context: Mapping[str, Any] | None
    script: str | None
    args: Sequence[str] | None
    stdin: str | None
    env: Mapping[str, str] | None
    packages: Sequence[str] | None
    profile: str | None
    limits: Mapping[str, float] | None
    allow_hosts: Sequence[str] | None
    launcher: LauncherName | None
    idempotency_key: str | None
    traceparent: str | None
    budget_key: str | None
    host_skills: HostSkills | None
    callee_configs: Mapping[str, Mapping[str, Any]] | None


class Exchange:
    _ID = 1
    _CANCEL_ID = 2

    def __init__(self, method: str, params: Mapping[str, Any]) -> None:
        given = {key: value for key, value in params.items() if value is not None}
        if "context" in given:
            given["context"] = sendable_context(given["context"])
        self.host_skills: HostSkills = given.pop("host_skills", {})
        if self.host_skills:
            given["host_skills"] = list(self.host_skills)
        self.request = rpc.line(id=self._ID, method=method, params=plain(given))
        if len(self.request) > rpc.MAX_LINE:
            raise rpc.RpcError(rpc.INVALID_REQUEST, "The request is larger than 16 MiB. Pass large data as a file.")
        self.events: deque[Event | Asked] = deque()
        self.run_id: str | None = None
        self.answered = False
        self.reusable = True
        self._answer: Json = {}
        self._line = bytearray()

    def feed(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._line += end
            try:
                self._read(msgspec.json.decode(self._line, type=Json))
            except msgspec.DecodeError:  # over ssh, a login script that prints
                raise DaemonUnavailable(f"What answered is not runnerd: {bytes(self._line[:100])!r}") from None
            self._line.clear()
        self._line += rest

    def _read(self, message: Json) -> None:
        if message.get("method") == "event":
            self.events.append(event := msgspec.convert(message["params"], Event))
            self.run_id = event.run_id
        elif message.get("method") == "call_skill":
            self.events.append(Asked(message["id"], msgspec.convert(message["params"], HostCall)))
            self.reusable = False  # its answer may still be on the way when the run is over
        elif "method" not in message and message.get("id") != self._CANCEL_ID:
            self._answer, self.answered = message, True
            self.reusable &= message.get("id") == self._ID

    def cancellation(self) -> bytes:
        """A `cancel` for this run. Its answer may come last, so the connection can't be used again."""
        if self.run_id is None:
            raise RuntimeError("A run can be cancelled once its first event has come; until then, leave the block.")
        self.reusable = False
        return rpc.line(id=self._CANCEL_ID, method="cancel", params={"run_id": self.run_id})

    def result(self, shape: type[_T]) -> _T:
        if not self.answered:
            raise RuntimeError("There is no result until every event has been taken.")
        if error := self._answer.get("error"):
            raise rpc.RpcError(error["code"], error["message"])
        result = self._answer["result"]
        if shape is RunResult and "envelope" not in result:  # only where the caller asked not to wait
            return cast(_T, msgspec.convert(result, Pending))
        return msgspec.convert(result, shape)
