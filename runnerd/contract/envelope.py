"""From what a skill gave back to the envelope that the host gets."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from runnerd.contract import rpc
from runnerd.contract.folding import fold, kept
from runnerd.contract.messages import Json
from runnerd.contract.outcome import Outcome, failure

MAX_BYTES = 8 * 2**20
# A response wraps the value in three more levels: message, result and envelope.
MAX_DEPTH = rpc.MAX_DEPTH - 3

TOO_LARGE = failure(
    "output",
    f"The skill's result is larger than {MAX_BYTES >> 20} MiB. "
    "Write it to a file in the workspace and return the file's path.",
)

TOO_COMPLEX = failure(
    "output",
    "What the skill said takes too much memory or time to read, or to mask. "
    "Write it to a file in the workspace and return the file's path.",
)

_READ_BY_THE_DAEMON = kept("success", "data", "error", "error_type", "need_param", "step")
_LENIENT = json.JSONDecoder(parse_constant=lambda _: None)
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class TooDeep(ValueError):
    pass


def read_value(text: bytes) -> Any:
    """Parse JSON as programs really print it: NaN and Infinity are null, and broken characters are replaced."""
    if rpc.is_deeper(text, MAX_DEPTH):
        raise TooDeep(f"it is nested more than {MAX_DEPTH} levels deep")
    value = _LENIENT.decode(text.decode("utf-8-sig", "replace"))
    if _ESCAPED_SURROGATE.search(text):
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value


def printed_value(stdout: bytes) -> tuple[Any, bytes]:
    """Return a program's value, and the lines that it leaves out.

    The value is its stdout as JSON, else its last line if that is an object, else the text.
    """
    with suppress(ValueError):
        return read_value(stdout), b""
    with suppress(ValueError):
        earlier, _, line = stdout.rstrip().rpartition(b"\n")
        if isinstance(last := read_value(line), dict):
            return last, earlier.strip()
    return stdout.decode(errors="replace"), b""


def envelope_of(value: Any) -> Json:
    if not isinstance(value, dict):
        return {"success": True, "data": value}
    public = {key: member for key, member in value.items() if not key.startswith("_")}
    if value.get("success") is True:
        return public
    if value.get("success") is False or value.get("error"):
        reason = value.get("error") or value.get("user_message") or "The skill failed and gave no reason."
        text = reason if isinstance(reason, str) else msgspec.json.encode(reason).decode()
        return {**public, "success": False, "error": text}
    return {"success": True, "data": value}


def outcome_of(value: Any) -> Outcome:
    envelope = envelope_of(value)
    if len(msgspec.json.encode(envelope)) > MAX_BYTES:
        return TOO_LARGE
    return Outcome(None if envelope["success"] else "skill_error", folded(envelope))


def outcome_of_printed(stdout: bytes, is_whole: bool) -> Outcome:
    """Return a program's outcome from the end of its stdout. Of more than fits, only a last line can be the value."""
    value, left_out = printed_value(stdout)
    if not (is_whole or isinstance(value, dict)):
        return TOO_LARGE
    outcome = outcome_of(value)
    if left_out and outcome is not TOO_LARGE:
        return msgspec.structs.replace(outcome, warning=_last_line_warning(left_out, is_whole))
    return outcome


def _last_line_warning(left_out: bytes, is_whole: bool) -> str:
    count = left_out.count(b"\n") + 1
    lines = "the line" if count == 1 else f"the {count} lines"
    text = f"Only the last line of stdout is the result, without {lines if is_whole else 'the lines'} before it."
    with suppress(ValueError):
        if isinstance(read_value(left_out.rpartition(b"\n")[2]), dict):
            return f"{text} That looks like JSON Lines: to return every row, print one JSON array, or write a file."
    return f"{text} Print logs to stderr, and all that belongs to the result as one JSON value."


def folded(envelope: Json) -> Json:
    return fold(envelope, _READ_BY_THE_DAEMON)
