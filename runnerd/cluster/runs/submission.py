"""Gives a detached or keyed request its run: the one that has its key, or a new one, here or in Temporal's queue."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import trio
from msgspec import structs

from runnerd import beneath
from runnerd.cluster.bucket import StoreUnavailable
from runnerd.cluster.members import Member
from runnerd.cluster.node import Node
from runnerd.cluster.peers import messages
from runnerd.cluster.peers.peers import PeerError, PeerLost
from runnerd.cluster.routing.router import Router
from runnerd.cluster.runs.dispatch import Dispatcher
from runnerd.cluster.runs.finding import Finder, InOrder
from runnerd.cluster.runs.keeper import RunKeeper
from runnerd.cluster.runs.ledger import RETRY_SEC, Going, Ledger, busy
from runnerd.cluster.runs.stored import KeyContested, Marker, Ticket
from runnerd.config.profiles import MIB
from runnerd.config.settings import Settings
from runnerd.contract import caller
from runnerd.contract.messages import CommandRequest, ExecRequest, Pending, RunRequest, RunResult
from runnerd.contract.outcome import Outcome, Rejected
from runnerd.runs.engine import key_of_another
from runnerd.runs.queue import MAX_BYTES, MAX_BYTES_PER_ORG
from runnerd.runs.run import Run
from runnerd.service.principal import Principal
from runnerd.service.run_methods import AwaitRun
from runnerd.sharing.share import Share, acting_for
from runnerd.sharing.sized import by_size
from runnerd.workspaces.locations import Workspace

_CONTESTED = busy("Another node was taking the same key.", seconds=1)


class Submitter:
    def __init__(self, node: Node, router: Router, ledger: Ledger, finder: Finder, dispatcher: Dispatcher) -> None:
        self._router = router
        self._node = node
        self._ledger = ledger
        self._stored = ledger.stored
        self._finder = finder
        self._dispatcher = dispatcher
        node.peers.register("runs.detach", self._detach_here)

    async def route(self, method: str, request: RunRequest | ExecRequest, principal: Principal) -> Any:
        """Any node takes a detached run, unless it needs a kept sandbox. Other runs go to their node first."""
        if request.detach and not getattr(request, "sandbox_id", None):
            return await self._node.assembly.service.call_here(method, request, principal)
        if not request.idempotency_key:
            return await self._router.to_owner(method, request, principal)
        principal = replace(principal, link=InOrder(principal.link))
        while True:
            # The key makes it safe to ask again, and only the store can say how a lost node's run has ended.
            with suppress(PeerLost):
                if not getattr(request, "sandbox_id", None):
                    return await self._router.to_owner(method, request, principal)
                with suppress(Rejected):  # The sandbox has gone with its node, but the key's run may be known.
                    return await self._router.to_owner(method, request, principal)
                return await self._node.assembly.service.call_here(method, request, principal)
            with principal.until_it_leaves():
                await trio.sleep(RETRY_SEC)

    async def run(self, request: RunRequest, principal: Principal) -> RunResult | Pending:
        waits_in_temporal = request.detach and not (isinstance(request, CommandRequest) and request.sandbox_id)
        try:
            ours = await self._ticket(request, principal, waits_in_temporal)
            async with self._ledger.lock(ours.key or ours.run_id):
                ticket = await self._enter(ours, request)
                if ticket.run_id == ours.run_id and ticket.node:
                    keeper = RunKeeper(self._node, self._ledger, ticket)
                    link = principal.link
                    run = Run(request, size=link.request_size, token=principal.token_name, keeper=keeper)
                    try:
                        entry = await self._node.assembly.engine.start(run, link.keeping_request())
                    finally:
                        self._ledger.arriving.discard(run.id)
        except StoreUnavailable as error:
            return await self._refuse(request, principal, _refusal_for(error))
        except Rejected as rejection:
            return await self._refuse(request, principal, rejection.outcome)
        if ticket.run_id != ours.run_id:
            if ticket.fingerprint != ours.fingerprint:
                raise key_of_another(ticket.run_id)
            try:
                return await self._join(ticket, request, principal)
            except StoreUnavailable as error:
                return await self._refuse(request, principal, _refusal_for(error))
        if ticket.node:
            return await self._node.assembly.runs.follow(entry, request, principal)
        refused = await self._dispatcher.enqueue_new(ticket)
        return refused.decoded() if refused else Pending(ticket.run_id, "queued")

    async def _refuse(self, request: RunRequest, principal: Principal, outcome: Outcome) -> RunResult:
        return await self._node.assembly.engine.refuse(Run(request, token=principal.token_name), outcome)

    async def _ticket(self, request: RunRequest, principal: Principal, waits_in_temporal: bool) -> Ticket:
        run, key = Run(request, token=principal.token_name), request.idempotency_key
        if self._node.assembly.engine.draining:
            raise Rejected("busy", "The daemon is stopping. Try again in 5 s.", retry_after_sec=5)
        workspace = self._workspace(request)
        roots = self._router.roots.own
        profiles = self._node.runtime.config.profiles
        profile = profiles.get(request.profile or "default") or profiles["default"]
        asked = profile.limits.queue_sec if request.limits.queue_sec is None else request.limits.queue_sec
        record = run.record()
        return Ticket(
            record=record,
            owner=run.owner,
            key=self._stored.key_name(run.owner, key) if key else None,
            fingerprint=await by_size(principal.link.request_size, fingerprint, request, roots) if key else None,
            node=None if waits_in_temporal else self._node.placement.me,
            unit=workspace.outermost if workspace else None,
            deadline=record.created_at + min(asked, profile.max_limits.queue_sec),
        )

    def _workspace(self, request: RunRequest) -> Workspace | None:
        try:
            return self._node.runtime.workspaces.locate(request.context)
        except Rejected:  # The run itself will say so.
            return None

    async def _enter(self, ticket: Ticket, request: RunRequest) -> Ticket:
        """Put a ticket into the store, and return it; or return that of the run which has its key."""
        while ticket.key:
            holder, attempt = await self._ledger.call(self._stored.holder_of, ticket.key)
            if not holder:
                ticket = structs.replace(ticket, attempt=attempt)
                break
            standing = await self._ledger.standing(holder)
            if isinstance(standing, Going) or not standing.frees_key:
                return holder
        if ticket.node:
            return await self._write(ticket, None)
        sealed = messages.encode(request)
        async with self._ledger.lock(f"queue {ticket.owner.org_id}"):
            tenant = ticket.owner.org_id
            waiting = await self._ledger.call(self._stored.waiting)
            settings, free = self._node.runtime.config.settings, self._node.assembly.queue.free_slots(tenant)
            if cause := why_full(waiting, self._stored.tenant(tenant), len(sealed), settings, free):
                raise Rejected("busy", f"The queue is full: {cause}. Try again in 5 s.", retry_after_sec=5)
            return await self._write(ticket, sealed)

    async def _write(self, ticket: Ticket, request: bytes | None) -> Ticket:
        self._ledger.arriving.add(ticket.run_id)
        first, ending = None, busy("The cluster's store was unavailable.")
        try:
            await self._ledger.call(self._ledger.announce)
            first = await self._ledger.call(self._stored.enter, ticket, self._ledger.history, request)
        except KeyContested:
            ending = _CONTESTED
            raise
        finally:
            if not (first is ticket and ticket.node):
                self._ledger.arriving.discard(ticket.run_id)
            if first is None:
                self._node.nursery.start_soon(self._abandon, ticket, ending)
        return first

    async def _abandon(self, ticket: Ticket, ending: Outcome) -> None:
        """A write that failed may still have taken the key, for a run that nobody is going to begin."""
        with acting_for(Share(ticket.owner.org_id)):
            while True:
                try:
                    if await self._ledger.call(self._stored.ticket, ticket.run_id):
                        await self._ledger.end_unbegun(ticket, ending)
                    return
                except StoreUnavailable:
                    await trio.sleep(4 * RETRY_SEC)

    async def _join(self, ticket: Ticket, request: RunRequest, principal: Principal) -> RunResult | Pending:
        """Answer a retry with the run that has its key."""
        if not ticket.node and not await self._ledger.call(self._stored.start, ticket.run_id):
            # The node that stored the run may have died before it had secured the key, or had queued the run.
            await self._ledger.call(self._stored.claim, ticket)
            if refusal := await self._dispatcher.enqueue(ticket):  # The run stays, since it may be queued after all.
                return await self._refuse(request, principal, refusal)
        if request.detach:
            if ticket.node and not ticket.record.detached:
                await self._detach(ticket.node, ticket.run_id)
            return await self._finder.state(ticket)
        link = InOrder(principal.link)

        async def wait_at(member: Member) -> Any:
            rest = AwaitRun(ticket.run_id, link.seq, host_skills=request.host_skills, context=request.context)
            return await self._finder.call_at(member, "runs.attach", rest, replace(principal, link=link))

        return await self._finder.replay(ticket, await self._finder.follow(ticket, principal, wait_at), link)

    async def _detach(self, member: Member, run_id: str) -> None:
        if self._ledger.is_here(member):
            await self._detach_here(run_id.encode())
            return
        with suppress(PeerError):  # Its run is lost then, or ends when its caller's connection does.
            await self._node.peers.ask(member, "runs.detach", run_id.encode())

    async def _detach_here(self, run_id: bytes) -> bytes:
        if run := self._node.assembly.engine.active.get(run_id.decode()):
            run.detached = True
        return b""


def _refusal_for(error: StoreUnavailable) -> Outcome:
    return _CONTESTED if isinstance(error, KeyContested) else busy(f"The store is unavailable: {error}.")


def fingerprint(request: RunRequest, roots: tuple[str, ...]) -> str:
    """Hash a request, which may be folded, without this node's roots in the paths of its context."""
    folded = {name: getattr(request, name) for name in ("input", "context")}
    whole = msgspec.json.decode(msgspec.json.encode(folded))
    context, attachments = whole["context"], whole["context"].get("attachments")
    entries = [one for one in attachments if isinstance(one, dict)] if isinstance(attachments, list) else []
    for holder, name in ((context, "workspace_dir"), *((entry, "local_path") for entry in entries)):
        if isinstance(path := holder.get(name), str):
            holder[name] = next(([path.removeprefix(root)] for root in roots if beneath.is_within(path, root)), path)
    return caller.fingerprint_of_whole(structs.replace(request, **whole))


def why_full(waiting: list[Marker], tenant: str, size: int, settings: Settings, free_slots: int) -> str | None:
    """Apply the limits of one daemon's queue to the runs that wait in Temporal."""
    counts = Counter(marker.tenant for marker in waiting)
    own = counts.pop(tenant, 0)
    flood = max(max(counts.values(), default=0) - math.ceil(settings.max_queued / 2), 0)
    if len(waiting) - flood >= settings.max_queued + free_slots:
        return f"{settings.max_queued} runs can wait"
    if own >= settings.max_queued_per_org + free_slots:
        return f"{settings.max_queued_per_org} of one organisation can wait"
    own_size = sum(marker.size for marker in waiting if marker.tenant == tenant)
    if own_size + size > MAX_BYTES_PER_ORG or sum(marker.size for marker in waiting) + size > MAX_BYTES:
        return (
            f"it holds requests of {MAX_BYTES_PER_ORG // MIB} MiB of one organisation and {MAX_BYTES // MIB} MiB in all"
        )
    return None
