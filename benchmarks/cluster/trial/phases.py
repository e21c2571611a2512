"""The trial from start to end: load with failures, an audit, and a second audit from the store alone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import trio
from trio.to_thread import run_sync

from benchmarks.cluster.nodes import Cluster
from benchmarks.cluster.servers import S3
from benchmarks.cluster.trial import secrecy
from benchmarks.cluster.trial.audit import Audit
from benchmarks.cluster.trial.balancer import Balancer
from benchmarks.cluster.trial.caller import KINDS, Caller
from benchmarks.cluster.trial.faults import Faults, read_journals
from benchmarks.cluster.trial.ledger import Ledger
from benchmarks.cluster.trial.rules import Rule

FAULTS = ("kill", "pause", "drain", "temporal", "bounce", "store", "pause", "kill")
CONFIG = {"skills": [Path(__file__).parent / "skills"], "max_concurrent": 8}
_RUNS_BETWEEN_FAULTS = 30  # at least


@dataclass(frozen=True)
class Plan:
    runs: int = 2000
    clients: int = 12
    seed: int = 1
    lease: int = 8
    deadline: int = 900
    faults: tuple[str, ...] = FAULTS


class Trial:
    def __init__(self, plan: Plan, cluster: Cluster, s3: S3 | None) -> None:
        self.plan = plan
        self.cluster = cluster
        self.ledger = Ledger()
        self.balancer = Balancer(cluster, plan.seed)
        self.audit = Audit(self.balancer, self.ledger)
        self.places_searched = 0
        self._faults = Faults(self.balancer, self.ledger, s3, plan.lease, plan.seed)
        self._stage = "the start"

    async def run(self) -> None:
        with trio.move_on_after(self.plan.deadline) as patience:
            await self.load()
            await self.check()
            await self.check_from_the_store()
        await self.balancer.aclose()
        self.ledger.findings.require(Rule.COMPLETE, not patience.cancelled_caught, f"it stopped in {self._stage}")
        self.conclude()

    async def load(self) -> None:
        plan, orders, is_over = self.plan, self.ledger.orders, trio.Event()
        async with trio.open_nursery() as nursery:
            for number in range(plan.clients):
                nursery.start_soon(self._caller("user", number).work_until, is_over.is_set)
            for number, name in enumerate(plan.faults, 1):
                due = plan.runs * number // (len(plan.faults) + 1)
                await self._until_runs(max(due, len(orders) + _RUNS_BETWEEN_FAULTS))
                with self._in(f"the failure `{name}`"):
                    await self._faults.cause(name)
            await self._until_runs(plan.runs)
            self._stage = "the last runs"
            is_over.set()
        with self._in("one order of each kind, on the healed cluster"):
            last = self._caller("last", 0)
            for kind in KINDS:
                await last.place(kind)

    async def check(self) -> None:
        with self._in("the audit"):
            await self.audit.results()
            await self.audit.rest()
            await self.audit.files()
            await self.audit.shared()
            await self.audit.usage()
            words = [self.ledger.marker, "trial_act", "journal", *self.ledger.tokens]
            self.places_searched, found = await run_sync(secrecy.readable, self.cluster, words)
            for evidence in found:
                self.ledger.findings.fail(Rule.SECRECY, evidence)

    async def check_from_the_store(self) -> None:
        """Kill every node, and ask a new one, whose disk is empty."""
        with self._in("the audit on a new node"):
            for node in self.cluster:
                self.ledger.findings.require(Rule.HEALTH, node.is_running, f"{node.name} ended by itself")
                self.balancer.unhealthy.add(node.name)
                node.kill()
            await run_sync(self.cluster.add().start)
            await self.audit.results()
            await self.audit.files()
            await self.audit.shared()
            await self.audit.usage()

    def conclude(self) -> None:
        """These checks need no node, so they are made however the trial ended."""
        for node in self.cluster:
            read_journals(node, self.ledger)
            for error in node.errors():
                self.ledger.findings.fail(Rule.HEALTH, f"{node.name} logged {error[-1500:]}")
        self.audit.executions_and_endings()
        if "kill" in self.plan.faults and not self.ledger.requests_searched:
            self.ledger.findings.fail(Rule.COMPLETE, "no run waited long enough for its request to be searched")

    def _caller(self, name: str, number: int) -> Caller:
        return Caller(name, number, self.plan.seed, self.balancer, self.ledger)

    async def _until_runs(self, count: int) -> None:
        self._stage = f"the runs up to {count}"
        while len(self.ledger.orders) < count:
            await trio.sleep(0.05)

    @contextmanager
    def _in(self, stage: str) -> Iterator[None]:
        self._stage, began, runs = stage, time.monotonic(), len(self.ledger.orders)
        yield
        print(f"After {runs:,} runs, {stage}: {time.monotonic() - began:.0f} s", flush=True)
