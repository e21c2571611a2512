"""One skill, as its folder declares it."""

import os
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import msgspec

from runnerd import beneath
from runnerd.contract.messages import AskedLimits, Json, Name
from runnerd.contract.outcome import printable
from runnerd.skills import front_matter

Kind = Literal["handler", "program", "instructions"]

HANDLER = "handler.py"
MAX_FILE = 2**20

_T = TypeVar("_T")


@dataclass(frozen=True)
class Place:
    """A skill's folder: `relative` is not trusted, and stays beneath `shelf`, which is."""

    shelf: str
    relative: str
    file: str  # SKILL.md, as it is spelt there

    @property
    def path(self) -> str:
        return os.path.normpath(os.path.join(self.shelf, self.relative))

    @property
    def folder_name(self) -> str:
        return printable(os.path.basename(self.path))

    def open(self) -> int:
        with beneath.held(os.open(self.shelf, os.O_PATH | os.O_DIRECTORY)) as shelf:
            return beneath.open_path(shelf, self.relative, beneath.FOLDER, links=False)


@dataclass(frozen=True)
class Skill:
    place: Place
    scope: str
    name: str
    description: str = ""
    kind: Kind = "instructions"
    entry: str | None = None
    profile: str | None = None
    limits: AskedLimits = AskedLimits()  # noqa: RUF009 (it is frozen)
    llm: bool = True
    warnings: tuple[str, ...] = ()
    problem: str | None = None  # why it can't run


class _Declared:
    """Front matter. Other runners give the same keys other shapes, so a wrong one is only a warning."""

    def __init__(self, values: Json, warnings: tuple[str, ...]) -> None:
        self.values = values
        self.warnings = list(warnings)

    def get(self, key: str, shape: Any, default: _T) -> _T:
        if self.values.get(key) is None:
            return default
        try:
            return cast(_T, msgspec.convert(self.values[key], shape, strict=False))
        except (msgspec.ValidationError, UnicodeError) as error:
            self.warnings.append(f"`{key}` in the front matter was ignored: {str(error)[:200]}.")
            return default


def load(place: Place, scope: str) -> Skill:
    """Never raises: a skill that can't be read has a `problem`."""
    try:
        with beneath.held(place.open()) as folder:
            document = front_matter.parse(beneath.read_file(folder, place.file, MAX_FILE))
            has_handler = beneath.has_file(folder, HANDLER)
    except (OSError, front_matter.FrontMatterError) as error:
        beneath.raise_if_exhausted(error)
        cause = error.strerror if isinstance(error, OSError) else error
        return Skill(place, scope, place.folder_name, problem=f"{place.file}: {cause}.")

    declared = _Declared(document.declared, document.warnings)
    entry = declared.get("entry", str, None)
    limits = declared.get("limits", AskedLimits, AskedLimits())
    declared.values = declared.values | {"wall_sec": {"wall_sec": declared.values.get("wall_sec")}}
    wall_sec = limits.wall_sec or declared.get("wall_sec", AskedLimits, limits).wall_sec
    return Skill(
        place,
        scope,
        name=declared.get("name", Name, "").strip() or place.folder_name,
        description=" ".join(declared.get("description", str, "").split()),
        kind="handler" if has_handler else "program" if entry else "instructions",
        entry=entry,
        profile=declared.get("profile", Name, None),
        limits=msgspec.structs.replace(limits, wall_sec=wall_sec),
        llm=declared.get("llm", bool, True),
        warnings=tuple(declared.warnings),
    )
