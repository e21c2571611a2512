"""Puts detached runs into Temporal's queue, and offers each to a node when Temporal says that it is its turn.

A node without room declines, and the run goes back into the queue, so it holds up no other. A node that takes a run
only tries it: the run is the node's once its start is in the store, and until then Temporal keeps offering it.
"""

import math
import random
import time
from contextlib import AsyncExitStack, nullcontext, suppress
from datetime import timedelta
from enum import Enum

import structlog
import trio
from msgspec import Struct, msgpack
from temporalio import activity
from temporalio.client import Client
from temporalio.common import Priority, WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from runnerd.cluster.bucket import StoreUnavailable
from runnerd.cluster.members import Lease, Member
from runnerd.cluster.node import Node
from runnerd.cluster.peers import messages
from runnerd.cluster.peers.peers import PeerError
from runnerd.cluster.routing.router import Router
from runnerd.cluster.runs.keeper import RunKeeper
from runnerd.cluster.runs.ledger import RETRY_SEC, Ledger, busy, waited_too_long
from runnerd.cluster.runs.stored import End, Ticket
from runnerd.cluster.runs.workflow import OFFER, DetachedRun
from runnerd.cluster.temporal import TemporalUnavailable
from runnerd.cluster.workspaces.journal import Moved
from runnerd.contract.messages import RunRequest
from runnerd.contract.outcome import Outcome, Rejected
from runnerd.contract.rpc import RpcError
from runnerd.history.database import FAULTS
from runnerd.history.entry import Entry
from runnerd.runs.run import Run
from runnerd.sharing.share import Share, acting_for

log = structlog.get_logger()

_OTHERS_ASKED = 2  # by a node that has no free slot itself
_OFFERS = 8  # that one node makes at a time
_AHEAD = 2  # of a tenant's runs wait in a full node's own queue, where they take turns with those that aren't detached
_DECISION_SEC = 0.25  # for which an offer waits to see its run begin
_PAUSE_SEC = 0.25
_SPACING_SEC = 0.1  # between a tenant's offers that were declined, so that a backlog doesn't keep Temporal busy
_LONGEST_PAUSE_SEC = 20
_QUEUE_SEC = 4  # for Temporal to take a run
_FAULTS = (StoreUnavailable, TemporalUnavailable, PeerError, Moved, Rejected, RpcError)


class Answer(Enum):
    DONE = "done"  # it has begun, or it is over
    TAKEN = "taken"
    FULL = "full"
    MOVED = "moved"


class _Offer(Struct):
    ticket: Ticket
    lease: Lease | None
    may_wait: bool


class Dispatcher:
    def __init__(self, node: Node, router: Router, ledger: Ledger) -> None:
        self._router = router
        self._node = node
        self._ledger = ledger
        self._stored = ledger.stored
        self._task_queue = node.temporal.name("runs")
        self._taken: dict[str, RunKeeper] = {}  # by run id, until the node's record of each is settled
        self._offered: set[str] = set()  # the runs that this node keeps offering in Temporal's place
        self._next_offer: dict[str, float] = {}  # by tenant
        node.peers.register("runs.take", self._answer)
        node.temporal.add_worker(self._task_queue, [DetachedRun], [self._activity], max_concurrent_activities=_OFFERS)

    # Into the queue

    async def enqueue_new(self, ticket: Ticket) -> End | None:
        """Queue a run that this node has just stored. Return its end if it has to be refused."""
        if refusal := await self.enqueue(ticket):
            with suppress(StoreUnavailable, Rejected):  # It is stored, so the caller had better be told that it waits.
                return await self._ledger.end_unbegun(ticket, refusal)
            self._start_offering(ticket)
        return None

    async def enqueue(self, ticket: Ticket) -> Outcome | None:
        """Have a stored run wait for a node, or return why it can't now. Doing this twice is harmless.

        While Temporal is down, the run goes straight to its node, and any node gives it to Temporal once that is back.
        """
        try:
            await self.start_workflow(ticket)
            return None
        except (TemporalUnavailable, Rejected) as error:
            refusal = busy(f"{str(error).rstrip('.')}.")
        try:
            await self._ledger.call(self._stored.mark_unqueued, ticket.run_id)
            answer = await self._offer(ticket, may_wait=True)
        except _FAULTS:
            return refusal
        if answer is not Answer.DONE:
            self._start_offering(ticket)
        return None

    async def start_workflow(self, ticket: Ticket) -> None:
        """Doing this twice is harmless."""
        name, fairness_key = self._node.temporal.name("run", ticket.run_id), self._stored.tenant(ticket.owner.org_id)

        async def start(client: Client) -> None:
            await client.start_workflow(
                DetachedRun.run,
                ticket,
                id=name,
                task_queue=self._task_queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                priority=Priority(fairness_key=fairness_key),
                task_timeout=timedelta(seconds=3),
            )

        await self._node.temporal.call(start, seconds=_QUEUE_SEC)

    def _start_offering(self, ticket: Ticket) -> None:
        if ticket.run_id not in self._offered:  # A tenant's retries must not multiply the tasks.
            self._offered.add(ticket.run_id)
            self._node.nursery.start_soon(self._keep_offering, ticket)

    async def _keep_offering(self, ticket: Ticket) -> None:
        while (pause := await self._try(ticket, 2)) is not None:
            await trio.sleep(max(pause, RETRY_SEC))
        self._offered.remove(ticket.run_id)

    # Out of the queue

    @activity.defn(name=OFFER)
    async def _activity(self, ticket: Ticket) -> None:
        pause = await self._node.temporal.in_trio(self._try, ticket, activity.info().attempt)
        if pause is not None:
            delay = timedelta(seconds=pause)
            raise ApplicationError("It still waits.", next_retry_delay=delay, category=ApplicationErrorCategory.BENIGN)

    async def _try(self, ticket: Ticket, attempt: int) -> float | None:
        """Offer a run once. Return how long until the next try, or None if it needs none."""
        tenant = ticket.owner.org_id
        with acting_for(Share(tenant, queue_sec=1)), suppress(*_FAULTS):
            answer = Answer.FULL
            with suppress(*_FAULTS):
                answer = await self._offer(ticket, may_wait=attempt > 1)
            if answer is Answer.DONE:
                return None
            if answer is Answer.FULL and ticket.is_overdue() and not await self._ledger.is_being_tried(ticket.run_id):
                if await self._ledger.call(self._stored.ticket, ticket.run_id):
                    await self._ledger.end_unbegun(ticket, waited_too_long(ticket))
                return None
        now = time.time()
        self._next_offer = {one: moment for one, moment in self._next_offer.items() if moment > now}
        moment = max(self._next_offer.get(tenant, 0) + _SPACING_SEC, now + _PAUSE_SEC)
        self._next_offer[tenant] = moment = min(moment, now + _LONGEST_PAUSE_SEC)
        return max(min(moment, ticket.deadline) - now, _PAUSE_SEC)

    async def _offer(self, ticket: Ticket, *, may_wait: bool) -> Answer:
        """A run without a workspace goes to a node with a free slot, and only on later tries to a full one."""
        if ticket.unit:
            unit_id = self._node.key.name("workspace", *ticket.unit)
            lease = await self._router.lease_of(unit_id, None)
            with suppress(PeerError):
                if (answer := await self._ask(lease.member, _Offer(ticket, lease, True))) is not Answer.MOVED:
                    return answer
            lease = await self._router.lease_of(unit_id, lease)
            return await self._ask(lease.member, _Offer(ticket, lease, True))
        me = self._node.placement.me
        others = [member for member in self._node.placement.members() if member != me]
        for member in (me, *random.sample(others, min(len(others), _OTHERS_ASKED))):
            with suppress(PeerError):
                if (answer := await self._ask(member, _Offer(ticket, None, False))) is not Answer.FULL:
                    return answer
        return await self._take(_Offer(ticket, None, True)) if may_wait else Answer.FULL

    async def _ask(self, member: Member, offer: _Offer) -> Answer:
        if self._ledger.is_here(member):
            return await self._take(offer)
        return Answer((await self._node.peers.ask(member, "runs.take", msgpack.encode(offer))).decode())

    async def _answer(self, payload: bytes) -> bytes:
        try:
            return (await self._take(msgpack.decode(payload, type=_Offer))).value.encode()
        except (StoreUnavailable, TemporalUnavailable):
            return Answer.FULL.value.encode()

    # On the node that is to run it

    async def _take(self, offer: _Offer) -> Answer:
        ticket = offer.ticket
        if keeper := self._taken.get(ticket.run_id):
            if keeper.has_begun:
                return Answer.DONE
            return Answer.TAKEN if offer.may_wait else Answer.FULL
        if offer.lease and offer.lease.member != self._node.placement.me:
            return Answer.MOVED
        if not self._has_room(offer):
            return Answer.FULL
        keeper = self._taken[ticket.run_id] = RunKeeper(self._node, self._ledger, ticket)
        # The asker may give up, and restoring a workspace may take long, so the run doesn't depend on this task.
        answers: list[Answer] = []
        self._node.nursery.start_soon(self._carry, keeper, offer.lease, answers)
        with trio.move_on_after(_DECISION_SEC):
            await keeper.is_decided.wait()
        return Answer.DONE if keeper.has_begun else answers[0] if answers else Answer.TAKEN

    def _has_room(self, offer: _Offer) -> bool:
        assembly, tenant = self._node.assembly, offer.ticket.owner.org_id
        if assembly.engine.draining or (self._node.placement.draining and not offer.lease):
            return False
        unbegun = [one for one in self._taken.values() if not one.is_decided.is_set()]
        ahead = sum(one.ticket.owner.org_id == tenant for one in unbegun)
        if ahead < assembly.queue.free_slots(tenant):
            return True
        return offer.may_wait and ahead < _AHEAD and not offer.ticket.is_overdue()

    async def _carry(self, keeper: RunKeeper, lease: Lease | None, answers: list[Answer]) -> None:
        ticket, assembly = keeper.ticket, self._node.assembly
        self._ledger.arriving.add(ticket.run_id)
        try:
            with acting_for(Share(ticket.owner.org_id)):
                if not (entry := await self._start(keeper, lease)):
                    answers.append(Answer.DONE)
                    return
                await assembly.registry.state(entry, math.inf)
                if keeper.is_void:
                    while assembly.registry.is_in_memory(ticket.run_id):
                        await trio.sleep(RETRY_SEC)
                    # This node may have ended it while it was in memory, and then no other has its record.
                    end = await self._ledger.insist(ticket, self._stored.end, ticket.run_id)
                    await self._ledger.replace_record(ticket, end.record if end else None)
        except Moved:
            answers.append(Answer.MOVED)
        except (*_FAULTS, *FAULTS):
            answers.append(Answer.FULL)
        except Exception:  # a bug costs this try, and not the node
            log.exception("offer_broke", run_id=ticket.run_id)
        finally:
            keeper.is_decided.set()
            del self._taken[ticket.run_id]
            self._ledger.arriving.discard(ticket.run_id)

    async def _start(self, keeper: RunKeeper, lease: Lease | None) -> Entry | None:
        """Give a run to the engine, or return None if it no longer waits."""
        ticket, assembly = keeper.ticket, self._node.assembly
        if not (sealed := await self._ledger.call(self._stored.request, ticket)):
            return None
        request = await self._router.with_own_paths(messages.decode(sealed))
        assert isinstance(request, RunRequest)
        async with AsyncExitStack() as stack:
            if ticket.unit and lease:
                await stack.enter_async_context(self._node.held.using(ticket.unit, lease))
            await stack.enter_async_context(self._ledger.lock(ticket.run_id))
            start = await self._ledger.call(self._stored.start, ticket.run_id)
            if start or assembly.registry.is_in_memory(ticket.run_id):
                return None
            await assembly.registry.replace_record(ticket.run_id, ticket.owner, None)  # that of an earlier try
            run = Run(request, size=len(sealed), token=ticket.record.caller.get("token"), keeper=keeper)
            run.share.count_wait(max(time.time() - ticket.record.created_at, 0))
            return await assembly.engine.start(run, nullcontext())
