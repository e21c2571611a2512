"""The daemon's settings: defaults, then a YAML file, then flags."""

import os
from typing import Any

import msgspec
from msgspec import field

from runnerd import places
from runnerd.runs.settings import Positive, Settings
from runnerd.sandbox.profiles import ConfigError, read_config_file

_PATHS = ("socket", "skills", "workspaces", "attachments", "state", "profiles")


class Config(Settings, frozen=True, kw_only=True):
    socket: str = field(default_factory=lambda: os.environ.get("RUNNERD_SOCKET") or places.own_socket())
    socket_group: str | None = None
    max_connections: Positive = 2048


def load_config(file: str | None, flags: dict[str, Any]) -> Config:
    """Relative paths start at the file's folder if they are in the file, and else at the working one."""
    config = _anchored(read_config_file(file, Config), os.path.dirname(file)) if file else Config()
    given = {key: value for key, value in flags.items() if value is not None}
    try:
        return _anchored(msgspec.convert(msgspec.structs.asdict(config) | given, Config), "")
    except msgspec.ValidationError as error:
        raise ConfigError(f"a flag is wrong: {error}") from None


def _anchored(config: Config, folder: str) -> Config:
    def absolute(path: str) -> str:
        return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))

    paths = {key: getattr(config, key) for key in _PATHS if getattr(config, key)}
    return msgspec.structs.replace(
        config,
        **{k: absolute(v) if isinstance(v, str) else tuple(map(absolute, v)) for k, v in paths.items()},
    )
