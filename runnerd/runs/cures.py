"""What to do about the failures that come from a sandbox not being the author's laptop. Pure."""

import re

from runnerd.contract.outcome import Outcome, failure
from runnerd.skills.packages import distribution_of

_PYTHON_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)'")
_NODE_MODULE = re.compile(r"Cannot find (?:module|package) '((?:@[\w.-]+/)?\w[\w.-]*)")
_PROGRAM = re.compile(
    r": ([\w.+-]+): (?:command )?not found$"  # shells
    r"|spawn(?:Sync)? ([\w.+-]+) ENOENT"  # Node
    r"|_execute_child\n.*\n.*No such file or directory: '([\w.+-]+)'$",  # Python's subprocess
    re.MULTILINE,
)
_READ_ONLY = re.compile(r"^(?=.*/skill/).*(?:[Rr]ead-only file system|EROFS|EACCES|Errno 13)", re.MULTILINE)
_LOOKED_AT = 4000


def with_cure(outcome: Outcome, stderr: str) -> Outcome:
    if outcome.reason not in ("exception", "exit_code"):
        return outcome
    error = outcome.envelope["error"]
    if "No space left on device" in error or "ENOSPC" in error:
        hint = "/tmp and /dev/shm are in memory, and hold up to the limit memory_mb. Else the workspace's disk is full."
        return failure(outcome.reason, f"{error}\n{hint}")
    cure = _cure(f"{stderr[-_LOOKED_AT:]}\n{error}")
    return failure(outcome.reason, f"{error}\n{cure}", error_type="config") if cure else outcome


def _cure(words: str) -> str | None:
    if found := _PYTHON_MODULE.search(words):
        package = distribution_of(found[1])
        return f"Add {package} to the skill's requirements.txt, or to the request's `packages` (--with {package})."
    if found := _NODE_MODULE.search(words):
        return f"Add {found[1]} to `dependencies` in the skill's package.json."
    if found := _PROGRAM.search(words):
        return missing_program(found[found.lastindex or 1])
    if _READ_ONLY.search(words):
        return "The skill's folder is read-only. Write results to the working folder, and state to $HOME."
    return None


def missing_program(name: str) -> str:
    return f"The sandbox has no {name[:200]}. Install it under /usr, or add its folder to the profile's `mounts`."
