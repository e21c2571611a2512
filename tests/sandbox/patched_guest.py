"""A profile whose Python changes the guest's code before it runs that, so that a test can plant a fault there."""

from tests.lab import write

_PYTHON = """#!/usr/bin/python3 -I
import sys
sys.path.insert(0, "/.runnerd/guest.zip")
{patch}
exec(sys.argv[sys.argv.index("-c") + 1])
"""


def profile_with_patch(folder, patch):
    """`patch` is Python source, which can import the guest as `_runnerd`."""
    python = write(folder / "tools", {"python": _PYTHON.format(patch=patch)}) / "python"
    python.chmod(0o755)
    return {"extends": "default", "mounts": [str(python.parent)], "python": str(python)}
