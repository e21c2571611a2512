"""The packages that a skill declares, reduced to names, versions, markers and hashes.

An installer never sees a skill's own files: a requirements file or a package.json can make it run code.
"""

import functools
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from runnerd.contract.outcome import Rejected
from runnerd.packages import npm_manifest, pyproject, well_known
from runnerd.packages.declaring_files import MAX_FILE, DeclarationError, DeclaringFiles
from runnerd.skills.skill import HANDLER, Skill

MAX_PACKAGES = 500
_MAX_FILES = 16
_MAX_IGNORED = 50
_MAX_REQUIREMENT = 500
_FOLDERS = ("", "scripts/")

_INLINE = re.compile(r"^# /// script[ \t]*\n((?:#(?: .*)?\n){0,1000}?)# ///[ \t]*$", re.MULTILINE)  # PEP 723
_HASH = re.compile(r"\s--hash[= ](sha(?:256|384|512):[0-9a-fA-F]{64,128})")
_WITH_CONTENT = re.compile(r"^[ \t]*+[^#\s].*", re.MULTILINE)
_INCLUDE = re.compile(r"(?:-r|--requirement)[= ]?\s*(\S+)")
_NAME_BESIDE_A_PLACE = re.compile(r"^([\w.-]+)(?:\[.*\])? *@|[#&]egg=([\w.-]+)")

_NOT_PYTHON = frozenset(
    {
        "none",
        "node",
        "nodejs",
        "node-js",
        "npm",
        "bun",
        "bash",
        "curl",
        "git",
        "gh",
        "jq",
        "ffmpeg",
        "pandoc",
        "poppler",
    }
    | {"libreoffice", "imagemagick", "tesseract", "chrome", "chromium", "python3"}
)


@dataclass(frozen=True)
class IgnoredLine:
    """Something among a skill's requirements that is not a package, and was left out."""

    message: str
    file: str | None = None  # None for the front matter
    excerpt: str = ""  # text of that file by which the line can be found
    language: str = ""
    package: str = ""  # its name, if it is a package from somewhere else than the index


@dataclass(frozen=True)
class Inferred:
    """A package that a skill seems to need, and hasn't declared."""

    language: str
    name: str
    spec: str  # a whole requirement for Python, and a version for Node
    is_imported: bool

    def __str__(self) -> str:
        if self.language == "Python":
            return self.spec
        return self.name if self.spec == "*" else f"{self.name}@{self.spec}"


@dataclass(frozen=True)
class Packages:
    python: tuple[str, ...] = ()  # lines of a requirements file, sorted
    node: tuple[tuple[str, str], ...] = ()  # names and versions, sorted
    ignored: tuple[IgnoredLine, ...] = ()
    optional_node: tuple[str, ...] = ()  # those of `node` that npm may leave out
    own_node: tuple[tuple[str, str], ...] = ()  # packages inside a skill: names, and folders below /skill
    node_overrides: str = ""  # as JSON
    python_versions: tuple[tuple[str, str], ...] = ()  # each file that has a `requires-python`, and its value
    inferred: tuple[Inferred, ...] = ()
    imported: tuple[tuple[str, str], ...] = ()  # the language and name of each module that only a package can give
    of_the_system: tuple[str, ...] = ()  # the Python modules that it imports, and that need no package
    of_scripts: tuple[str, ...] = ()  # for a command: those of `python` that only scripts' headers ask for
    unreadable: tuple[IgnoredLine, ...] = ()  # those of `ignored` that are whole files, and stop what needs them
    other_python: str = ""  # for a command: a warning that the skill, or a script of it, requires another Python

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(line.message for line in self.ignored[:10])


def declared(folder: int, skill: Skill, scripts: Sequence[str], extra: Sequence[str] = ()) -> Packages:
    """Return the packages needed to run these `scripts` of a skill, with the request's `extra` Python packages."""
    return declared_in(DeclaringFiles(folder), skill, scripts, extra)


def check_count(packages: int) -> None:
    if packages > MAX_PACKAGES:
        raise DeclarationError(f"A run can have {MAX_PACKAGES} declared packages.")


def declared_in(files: DeclaringFiles, skill: Skill, scripts: Sequence[str], extra: Sequence[str]) -> Packages:
    files.charge("\n".join((*skill.requirements, *extra)))
    ignored: list[IgnoredLine] = []
    found: list[tuple[str, str | None]] = []  # each requirement, and the file that it is from
    for line in skill.requirements[: MAX_PACKAGES + 1]:
        if _is_package(line):
            found.append((line, None))
        else:
            message = f"{line[:100]!r} in the front matter was ignored: it is not a Python package's name and version."
            ignored.append(IgnoredLine(message))
    projects: dict[str, pyproject.Project] = {}
    manifests: dict[str, npm_manifest.Manifest] = {}
    unreadable: list[IgnoredLine] = []
    for prefix in _FOLDERS if skill.top_level - {HANDLER} else ():
        with _noting(unreadable, "Python"):
            found += list(_requirements_file(files, f"{prefix}requirements.txt", {}, ignored))
        with _noting(unreadable, "Python"):
            if text := files.text(path := f"{prefix}pyproject.toml"):
                projects[path] = pyproject.parse(text, path)
        with _noting(unreadable, "Node"):
            if text := files.text(path := f"{prefix}package.json"):
                manifests[path] = npm_manifest.parse(text, path)
    for script in scripts:
        if "# /// script" in (head := files.head(script)) and (block := _INLINE.search(files.charge(head))):
            projects[script] = pyproject.parse(re.sub("(?m)^# ?", "", block[1]), script, inline=True)
    if not (found or projects or manifests or ignored or unreadable or extra):
        return Packages()
    found += [(line, path) for path, project in projects.items() for line in project.requirements]
    own = npm_manifest.own_packages(files, manifests)
    every_manifest = [*own.manifests.values(), *manifests.values()]  # the skill's versions win over its packages'
    node = {
        name: version
        for manifest in every_manifest
        for name, version in (manifest.dependencies | manifest.optional).items()
        if name not in own.folders
    }
    for path, manifest in (manifests | own.manifests).items():
        for name, place in manifest.elsewhere.items():
            if name not in own.folders:
                ignored.append(_from_elsewhere(path, f"{name[:100]}: {place}", name, "Node", name))
    check_count(len(found) + len(extra) + len(node))

    python = {_skill_requirement(line, file, ignored) for line, file in found}
    python |= {_request_requirement(line) for line in extra}
    overrides = {key: value for manifest in manifests.values() for key, value in manifest.overrides.items()}
    return Packages(
        tuple(sorted(python - {""})),
        tuple(sorted(node.items())),
        (*unreadable, *ignored[:_MAX_IGNORED]),
        unreadable=tuple(unreadable),
        optional_node=tuple(sorted({name for manifest in every_manifest for name in manifest.optional})),
        own_node=tuple(sorted((name, f"{skill.folder_in_sandbox}/{folder}") for name, folder in own.folders.items())),
        node_overrides=json.dumps(overrides, sort_keys=True) if overrides else "",
        python_versions=tuple((path, project.python) for path, project in projects.items() if project.python),
    )


@contextmanager
def _noting(unreadable: list[IgnoredLine], language: str) -> Iterator[None]:
    """Note a file that can't be read and go on, since what is run may be in another language."""
    try:
        yield
    except DeclarationError as error:
        unreadable.append(IgnoredLine(str(error), error.file, "", language))


def _is_package(line: str) -> bool:
    """In front matter, `dependencies` is often prose for a reader: `Node.js 18+`, `ffmpeg`, `none`."""
    try:
        return re.split(r"[^\w.-]", canonical(line))[0] not in _NOT_PYTHON
    except (ValueError, RecursionError):
        return False


def _skill_requirement(line: str, file: str | None, ignored: list[IgnoredLine]) -> str:
    try:
        return canonical(line)
    except (ValueError, RecursionError):
        named = _NAME_BESIDE_A_PLACE.search(line[:_MAX_REQUIREMENT])
        package = well_known.name_of(named[1] or named[2]) if named else ""
        ignored.append(_from_elsewhere(file, line, line, "Python", package))
        return ""


def _from_elsewhere(file: str | None, asked: str, excerpt: str, language: str, package: str) -> IgnoredLine:
    """Such a package is left out, so that only the scripts that import it fail."""
    message = f"{_not_from_the_index(file or 'the front matter', asked)} It was left out."
    return IgnoredLine(message, file, excerpt[:100], language, package[:214])


def _request_requirement(line: str) -> str:
    try:
        return canonical(line)
    except (ValueError, RecursionError):
        raise Rejected("invalid_input", _not_from_the_index("packages", line)) from None


def _not_from_the_index(source: str, line: str) -> str:
    return (
        f"{source} asks for {line[:100]!r}. Only packages from the index can be installed, by name and version: "
        "no URL, path or -e."
    )


@functools.lru_cache(maxsize=4096)
def canonical(line: str) -> str:
    """Return a requirement in its one spelling, or "" if it is part of Python. Raise `ValueError` if it is refused."""
    text = _HASH.sub("", line).strip()
    if len(text) > _MAX_REQUIREMENT or not text.isprintable():
        raise ValueError(line)
    found = Requirement(text)
    # Installers take a name that ends like an archive for a file, and `===` is followed by free text.
    if found.url or re.search(r"\.(whl|zip|tar|t?gz|t?bz2?|t?xz|zst)$", found.name, re.IGNORECASE) or "===" in text:
        raise ValueError(line)
    if found.name.lower() == "python" or found.name in sys.stdlib_module_names:
        return ""
    found.name = canonicalize_name(found.name)
    return " --hash=".join([str(found), *sorted(set(_HASH.findall(line)))])


def _requirements_file(
    files: DeclaringFiles, path: str, seen: dict[str, int], ignored: list[IgnoredLine]
) -> Iterator[tuple[str, str]]:
    if path in seen:
        return
    text = files.text(path, required=bool(seen))
    seen[path] = len(text)
    lines = _WITH_CONTENT.findall(text.replace("\\\n", " "))
    if sum(seen.values()) > MAX_FILE or len(lines) + len(ignored) > 2 * MAX_PACKAGES:
        raise DeclarationError(f"Requirements can have {MAX_FILE >> 10} KiB and {MAX_PACKAGES} packages in all.")
    for line in lines:
        line = line.replace("\t", " ").partition(" #")[0].strip()
        if include := _INCLUDE.fullmatch(line):
            if len(seen) >= _MAX_FILES:
                raise DeclarationError(f"{path}: requirements can span {_MAX_FILES} files.", path)
            included = os.path.normpath(os.path.join(os.path.dirname(path), include[1]))
            yield from _requirements_file(files, included, seen, ignored)
        elif line.startswith("-") and not line.startswith(("-e", "--editable")):
            option = re.split("[ =]", line)[0][:40]
            message = f"{option} in {path} was ignored: packages come from the operator's index."
            ignored.append(IgnoredLine(message, path, option))
        elif line:
            yield line, path


def requested(lines: Sequence[str]) -> Packages:
    """Return a request's Python packages alone."""
    return Packages(tuple(sorted(set(map(_request_requirement, lines)) - {""})))
