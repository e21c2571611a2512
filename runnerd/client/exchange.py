"""One call and its answers as bytes, with no I/O: what the two clients have in common."""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import date, time
from enum import Enum
from numbers import Number
from types import NoneType
from typing import Any, TypedDict, TypeVar, cast
from uuid import UUID

import msgspec

from runnerd.client.connections import DaemonUnavailable
from runnerd.contract import rpc
from runnerd.contract.context import HOST_ONLY
from runnerd.contract.messages import Event, Json, LauncherName, Pending, RunResult

_DATA = (str, Number, NoneType, Mapping, list, tuple, Set, date, time, UUID, Enum, os.PathLike)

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


class Exchange:
    _ID = 1
    _CANCEL_ID = 2

    def __init__(self, method: str, params: Mapping[str, Any]) -> None:
        given = {key: value for key, value in params.items() if value is not None}
        if "context" in given:
            given["context"] = sendable_context(given["context"])
        self.request = rpc.line(id=self._ID, method=method, params=_plain(given))
        if len(self.request) > rpc.MAX_LINE:
            raise rpc.RpcError(rpc.INVALID_REQUEST, "The request is larger than 16 MiB. Pass large data as a file.")
        self.events: deque[Event] = deque()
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


def sendable_context(context: Mapping[str, Any]) -> Json:
    """A host's own dict, without its live objects and its internal keys but `_llm_conn`."""
    sendable: Json = _data_in({key: value for key, value in context.items() if key not in HOST_ONLY})
    return sendable | ({"_llm_conn": _data_in(context["_llm_conn"])} if "_llm_conn" in context else {})


def _data_in(value: Any) -> Any:
    """An object that isn't plain data may be a connection or hold a secret. It is left out, and nothing beside it."""
    if isinstance(value, Mapping):
        return {k: _data_in(v) for k, v in value.items() if not str(k).startswith("_") and isinstance(v, _DATA)}
    if isinstance(value, list | tuple | Set):
        return [_data_in(item) for item in value]
    return value if isinstance(value, _DATA) else None


def _plain(value: Any) -> Any:
    def convert(unknown: Any) -> Any:
        if isinstance(unknown, os.PathLike):
            return os.fsdecode(unknown)
        if isinstance(unknown, Mapping):
            return dict(unknown)
        raise TypeError(f"a value of type {type(unknown).__name__} can't be sent as JSON")

    return msgspec.to_builtins(value, enc_hook=convert, str_keys=True)
