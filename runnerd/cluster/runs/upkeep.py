"""Removes old runs from the store, and mends what a crash or an outage has left. Every node does it."""

import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import structlog
import trio

from runnerd.cluster.bucket import StoreUnavailable, Unreadable
from runnerd.cluster.node import Node
from runnerd.cluster.routing.results import busy
from runnerd.cluster.runs import removal
from runnerd.cluster.runs.dispatch import Dispatcher
from runnerd.cluster.runs.ledger import OVERDUE_SEC, Going, Ledger
from runnerd.cluster.temporal import TemporalUnavailable
from runnerd.config.settings import DAY
from runnerd.sharing.processes import WorkerError, in_process

log = structlog.get_logger()

_SWEEP_SEC = 10
_PRUNE_SEC = 3600
_PRUNE_CPU_SEC = 3600
_RETRY_SEC = 2


@contextmanager
def _passing_over_damage() -> Iterator[None]:
    """One run's damaged object must not keep the other runs from their upkeep."""
    try:
        yield
    except Unreadable as error:
        log.warning("damaged_object", error=str(error))


class Upkeep:
    def __init__(self, node: Node, ledger: Ledger, dispatcher: Dispatcher) -> None:
        self._node = node
        self._ledger = ledger
        self._stored = ledger.stored
        self._dispatcher = dispatcher

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._correct_history)
            nursery.start_soon(self._repeat, self._sweep, _SWEEP_SEC)
            nursery.start_soon(self._repeat, self._prune, _PRUNE_SEC)

    async def prune_now(self, days: float, dry_run: bool) -> int:
        try:
            return await self._prune(days, dry_run=dry_run)
        except StoreUnavailable as error:
            raise busy(f"The store is unavailable: {error}") from None

    async def _prune(self, days: float | None = None, *, dry_run: bool = False) -> int:
        """Remove the store's runs that ended more than so many days ago, with their keys. Return how many."""
        days = self._node.runtime.config.settings.keep_runs_days if days is None else days
        before = time.time() - days * DAY
        if not dry_run:
            await in_process(removal.collect_strays, self._stored, cpu_sec=_PRUNE_CPU_SEC)
            # A dead node's run that nobody has asked about has no end yet.
            for ticket in await in_process(removal.unfinished_before, self._stored, before, cpu_sec=_PRUNE_CPU_SEC):
                with _passing_over_damage():
                    await self._ledger.standing(ticket)
        return await in_process(removal.prune, self._stored, before, dry_run, cpu_sec=_PRUNE_CPU_SEC)

    async def _repeat(self, job: Callable[[], Awaitable[object]], seconds: float) -> None:
        """The pause grows with the cluster, so that all nodes together do it about as often as a few would."""
        while True:
            await trio.sleep(seconds * random.uniform(0.5, 1.5) * max(len(self._node.placement.members()) / 3, 1))
            try:
                await job()
            except (StoreUnavailable, TemporalUnavailable, WorkerError, OSError) as error:
                log.warning("upkeep_of_runs_failed", error=str(error))

    async def _sweep(self) -> None:
        """End the runs that have waited too long, and give Temporal those that it has missed."""
        call, stored = self._ledger.call, self._stored
        for marker in await call(stored.waiting):
            if time.time() > marker.deadline + OVERDUE_SEC:
                with _passing_over_damage():
                    ticket = await call(stored.ticket, marker.run_id)
                    standing = await self._ledger.standing(ticket) if ticket else None
                    if not isinstance(standing, Going) or standing.node:
                        await call(stored.bucket.delete, [marker.name])
        for run_id in [] if self._node.temporal.problem else await call(stored.unqueued):
            with _passing_over_damage():
                if ticket := await call(stored.ticket, run_id):
                    await self._dispatcher.start_workflow(ticket)
                await call(stored.mark_queued, run_id)

    async def _correct_history(self) -> None:
        """At its start the daemon has marked its unfinished runs `interrupted`. The store may know better."""
        unchecked = list(self._node.assembly.registry.store.interrupted)
        while unchecked:
            try:
                with _passing_over_damage():
                    await self._correct(unchecked[-1])
                unchecked.pop()
            except StoreUnavailable:
                await trio.sleep(_RETRY_SEC)

    async def _correct(self, run_id: str) -> None:
        if not (ticket := await self._ledger.call(self._stored.ticket, run_id)):
            return
        standing = await self._ledger.standing(ticket)
        await self._ledger.replace_record(ticket, None if isinstance(standing, Going) else standing.record)
