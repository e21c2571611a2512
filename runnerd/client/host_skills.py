"""Answering the daemon's `call_skill` with one of the host's own functions. No I/O."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from runnerd.client.sendable import plain
from runnerd.contract import rpc
from runnerd.contract.messages import HostCall, Json
from runnerd.contract.outcome import printable

HostSkills = Mapping[str, Callable[[Json, Json], Any]]  # each takes the input and the context


class Asked(NamedTuple):
    id: rpc.RequestId
    call: HostCall

    def start(self, skills: HostSkills) -> Any:
        return skills[self.call.skill](self.call.input, self.call.context)

    def answer(self, value: Any) -> bytes:
        """Raises for a value that the daemon would refuse, without knowing which call it was for."""
        line = rpc.line(id=self.id, result=plain(value))
        if len(line) > rpc.MAX_LINE or rpc.is_deeper(line, rpc.MAX_DEPTH):
            raise ValueError("its result is too large, or nested too deeply")
        return line

    def failure(self, error: BaseException) -> bytes:
        """The skill gets the exception's words, and the host's log its traceback."""
        import logging

        logging.getLogger("runnerd").error("The host skill %r failed", self.call.skill, exc_info=error)
        return rpc.error_line(self.id, rpc.RpcError(rpc.INTERNAL_ERROR, printable(f"{type(error).__name__}: {error}")))
