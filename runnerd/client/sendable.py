"""A host's Python values as what can go over the socket."""

import os
from collections.abc import Mapping, Set
from datetime import date, time
from enum import Enum
from numbers import Number
from types import NoneType
from typing import Any
from uuid import UUID

import msgspec

from runnerd.contract.context import HOST_ONLY
from runnerd.contract.messages import Json

_DATA = (str, Number, NoneType, Mapping, list, tuple, Set, date, time, UUID, Enum, os.PathLike)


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


def plain(value: Any) -> Any:
    def convert(unknown: Any) -> Any:
        if isinstance(unknown, os.PathLike):
            return os.fsdecode(unknown)
        if isinstance(unknown, Mapping):
            return dict(unknown)
        raise TypeError(f"a value of type {type(unknown).__name__} can't be sent as JSON")

    return msgspec.to_builtins(value, enc_hook=convert, str_keys=True)
