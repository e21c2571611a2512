"""Loads three nodes with mixed runs while nodes and servers fail, and exits with 1 if the cluster broke a promise."""

import argparse
import faulthandler
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import trio

from benchmarks.cluster.nodes import open_cluster
from benchmarks.cluster.servers import S3, Temporal
from benchmarks.cluster.trial.ledger import INTERRUPTED
from benchmarks.cluster.trial.phases import CONFIG, FAULTS, Plan, Trial
from benchmarks.cluster.trial.rules import Rule
from benchmarks.soak import processes, report
from runnerd.workspaces.temporary import temporary_folder

_START_AND_END_SEC = 300
_FLAGS = {
    "runs": "mixed runs, at least",
    "clients": "callers, each with one order in flight",
    "seed": "decides the mix",
    "lease": "the nodes' lease_sec",
    "deadline": "seconds until the trial stops and fails",
}


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def figures(trial: Trial) -> Iterator[tuple[str, str]]:
    orders = trial.ledger.orders
    kinds = Counter(order.kind.replace("_", " ") for order in orders)
    yield "runs", f"{len(orders):,}: " + ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    nodes = Counter(order.result.node for order in orders if order.is_finished)
    yield "finished, by node", ", ".join(f"{count:,} on {node}" for node, count in sorted(nodes.items()))
    yield "interrupted", f"{sum(order.ending == INTERRUPTED for order in orders):,}"
    yield "without an answer", f"{sum(not order.result for order in orders):,}"
    yield "`busy` answers", f"{trial.ledger.busy_answers:,}"
    yield "workspaces", f"{len(trial.ledger.workspaces):,}"
    yield "histories, files and objects searched", f"{trial.places_searched:,}"
    yield "requests searched while they waited", f"{trial.ledger.requests_searched:,}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster.trial", description=__doc__)
    for name, meaning in _FLAGS.items():
        default = getattr(Plan, name)
        parser.add_argument(f"--{name}", type=positive, default=default, metavar="N", help=f"{meaning} ({default})")
    without_s3 = "the failures, in order; without `store` the store is a folder"
    parser.add_argument("--faults", nargs="*", choices=sorted(set(FAULTS)), default=FAULTS, help=without_s3)
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep the nodes' logs there")
    options = vars(parser.parse_args())
    logs, began = options.pop("logs"), time.monotonic()
    print(plan := Plan(**options), flush=True)
    # In case the event loop or the clean-up hangs too. The servers and nodes die with this process.
    faulthandler.dump_traceback_later(plan.deadline + _START_AND_END_SEC, exit=True)
    processes.adopt_orphans()
    with (
        temporary_folder() as folder,
        Temporal(folder / "temporal") as temporal,
        S3(folder / "s3") if "store" in plan.faults else nullcontext() as s3,
        open_cluster(temporal, s3=s3, lease_sec=plan.lease, **CONFIG) as cluster,
    ):
        cluster.wait_until_joined()
        trial = Trial(plan, cluster, s3)
        try:
            trio.run(trial.run)
        finally:
            if logs:
                logs.mkdir(parents=True, exist_ok=True)
                for node in cluster:
                    (logs / f"{node.name}.log").write_bytes(node.log_file.read_bytes())
    findings = trial.ledger.findings
    for process in trio.run(processes.end_leftovers, trial.ledger.marker):
        findings.fail(Rule.LEFTOVERS, process)
    rows = [*figures(trial), ("time", f"{time.monotonic() - began:.0f} s")]
    print("", report.as_table(rows), "", *report.verdict(findings, Rule), sep="\n")
    return int(bool(findings.broken))


raise SystemExit(main())
