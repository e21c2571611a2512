"""After the last restart: what the callers saw, against what the store has and what the skills did."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import trio

from benchmarks.soak.daemon import Daemon
from benchmarks.soak.findings import Findings, Rule
from benchmarks.soak.orders import Order, context_of
from benchmarks.soak.wire import OnEvent, Wire, connected
from benchmarks.soak.witness import LIVE, Witness
from runnerd.contract.messages import Json

INTERRUPTED = ("killed", "interrupted")
_AT_ONCE = 16


async def audit(daemon: Daemon, orders: list[Order], findings: Findings) -> None:
    async def look_up_all(wire: Wire, known: Iterator[Order]) -> None:
        for order in known:
            await _look_up(wire, order, findings)

    async with connected(daemon.socket, findings) as wire:
        for status in LIVE:
            listed = await _ask(wire, "runs.list", {"status": status})
            findings.require(Rule.KEPT, not listed["result"]["runs"], f"the store still has runs that are {status}")
        known = (order for order in orders if order.run_id)
        async with trio.open_nursery() as nursery:
            for _ in range(_AT_ONCE):
                nursery.start_soon(look_up_all, wire, known)

    for order in orders:
        if order.result:
            as_expected = ending(order) == order.kind.ending or (ending(order) == INTERRUPTED and order.amid_kills)
            error = order.result["envelope"].get("error")
            findings.require(Rule.ENDING, as_expected, f"{order} ended as {ending(order)}: {error}")


def count_tokens(workspaces: Path, orders: list[Order], findings: Findings) -> None:
    """The skills' own account of how often they ran. It needs no daemon, so it is taken however the soak ended."""
    ran = Counter(token for file in workspaces.glob("*/*/tokens") for token in file.read_text().split())
    for order in orders:
        findings.require(Rule.ONCE, ran[order.token] <= 1, f"{order} ran {ran[order.token]} times")
        findings.require(Rule.KEPT, ran[order.token] or not order.began, f"{order} left no token in its workspace")


def ending(order: Order) -> tuple[str, str | None] | None:
    return order.result and (order.result["status"], order.result["reason"])


async def _look_up(wire: Wire, order: Order, findings: Findings) -> None:
    witness, which = Witness(order, findings), {"run_id": order.run_id, "context": order.context}
    stored = await _ask(wire, "runs.attach" if order.durable else "runs.get", which, witness.event)
    if "error" in stored and order.amid_kills and not (order.durable or order.result):
        return  # a plain run's first record may lag its first event
    witness.response(stored)
    foreign = await _ask(wire, "runs.get", which | {"context": context_of(order.user + 1)})
    findings.require(Rule.CALLER, "error" in foreign, f"{order} can be read by another user")
    if order.keyed:  # detached, so that a second run of a skill that waits can't hold the audit up
        witness.response(await _ask(wire, "run", order.params() | {"detach": True}))


async def _ask(wire: Wire, method: str, params: Json, on_event: OnEvent | None = None) -> Json:
    """Nobody kills this daemon. If it goes anyway, its watcher or the deadline ends the soak."""
    return await wire.call(method, params, on_event) or await trio.sleep_forever()
