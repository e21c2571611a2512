"""Loads a daemon with mixed runs, kills it again and again, and exits with 1 if it broke a promise."""

import argparse
import faulthandler
import resource
import tempfile
import time
from pathlib import Path

import trio

from benchmarks.soak import report
from benchmarks.soak.phases import Plan, Soak

_CLEAN_UP_SEC = 30
_FLAGS = {  # the least value, and the meaning
    "runs": (1, "mixed runs in all"),
    "clients": (1, "callers, each with two runs in flight"),
    "idle": (0, "connections that send nothing"),
    "stalled": (0, "readers that stall, for each daemon"),
    "kills": (0, "times that the daemon gets SIGKILL"),
    "seed": (0, "decides the mix"),
    "growth": (0, "MiB by which memory may grow after the warm-up"),
    "deadline": (1, "seconds until the soak stops and fails"),
}


def read_plan() -> Plan:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    for name, (_, meaning) in _FLAGS.items():
        default = getattr(Plan, name)
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} ({default})")
    plan = Plan(**vars(parser.parse_args()))
    for name, (least, _) in _FLAGS.items():
        if getattr(plan, name) < least:
            parser.error(f"--{name} must be at least {least}")
    return plan


def main() -> int:
    plan, began = read_plan(), time.monotonic()
    print(plan, flush=True)
    # In case the event loop or the clean-up hangs too. The daemon dies with this process.
    faulthandler.dump_traceback_later(plan.deadline + _CLEAN_UP_SEC, exit=True)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))
    with tempfile.TemporaryDirectory(prefix="runnerd-soak-") as folder:
        soak = Soak(plan, Path(folder))
        trio.run(soak.run)
    print("", report.table(soak, time.monotonic() - began), "", *report.verdict(soak.findings), sep="\n")
    return int(bool(soak.findings.broken))


raise SystemExit(main())
