"""JSON and variables as people type them on a command line."""

import argparse
import os
import sys
from typing import Any

import msgspec

from runnerd.cli.terminal import Stop
from runnerd.contract import rpc
from runnerd.contract.messages import Json


def text(word: str) -> str:
    """An argparse type for what has to travel as JSON."""
    try:
        word.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError(f"{word!a} is not UTF-8") from None
    return word


def json_object(flag: str, given: str | None) -> Json:
    """JSON itself, `@file`, or `-` for stdin."""
    if given is None:
        return {}
    try:
        if given.startswith("@"):
            with open(given[1:], "rb") as file:
                data = file.read(rpc.MAX_LINE + 1)
        else:
            data = sys.stdin.buffer.read(rpc.MAX_LINE + 1) if given == "-" else os.fsencode(given)
        if len(data) > rpc.MAX_LINE or rpc.is_deeper(data, rpc.MAX_DEPTH):
            raise Stop(f"{flag} can have 16 MiB and {rpc.MAX_DEPTH} levels of nesting.")
        return msgspec.json.decode(data.decode("utf-8-sig"), type=Json)
    except OSError as error:
        raise Stop(f"{flag} {given}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise Stop(f"{flag} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    except msgspec.DecodeError as error:
        raise Stop(f"{flag} must be a JSON object: {error}.") from None


def pairs(words: list[str], what: str) -> Json:
    """`key=value`, where a value is JSON if it can be, and else text."""
    found = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not key or not equals:
            raise Stop(f"{what} is written key=value, and '{word}' isn't. A script's arguments go after --.")
        found[key] = _json_or_text(value)
    return found


def variables(words: list[str]) -> dict[str, str]:
    """`NAME=VALUE`, or `NAME` for this process's own, which keeps a secret out of `ps`."""
    found = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals and name not in os.environ:
            raise Stop(f"--env {name}: that variable isn't set.")
        found[name] = value if equals else os.environb[name.encode()].decode(errors="replace")
    return found


def _json_or_text(value: str) -> Any:
    try:
        return msgspec.json.decode(value)
    except (msgspec.DecodeError, RecursionError):
        return value
