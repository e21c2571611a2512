"""One client of the daemon. It behaves as each order says, and after a kill sends the keyed ones again."""

from collections.abc import Iterator
from pathlib import Path

import trio

from benchmarks.soak.findings import Findings, Rule
from benchmarks.soak.orders import Order
from benchmarks.soak.wire import OnEvent, Wire, connected
from benchmarks.soak.witness import LIVE, Witness
from runnerd.contract.messages import Json

_IN_FLIGHT = 2  # on one connection, so that answers can be mixed up within it too


class Caller:
    def __init__(self, user: int, socket: Path, findings: Findings) -> None:
        self._user = user
        self._socket = socket
        self._findings = findings
        self._unanswered: list[Order] = []

    async def work_through(self, orders: Iterator[Order]) -> None:
        """All callers draw from the one iterator."""
        while True:
            async with connected(self._socket, self._findings) as wire, trio.open_nursery() as lanes:
                for _ in range(_IN_FLIGHT):
                    lanes.start_soon(self._lane, wire, orders)
            if not (wire.dropped or self._unanswered):
                return

    async def _lane(self, wire: Wire, orders: Iterator[Order]) -> None:
        while not wire.dropped and (order := self._unanswered.pop() if self._unanswered else next(orders, None)):
            order.user = self._user
            if await self._place(wire, order):
                continue
            self._findings.require(Rule.CONNECTIONS, order.amid_kills, f"{order}: the daemon hung up")
            if order.keyed:  # without a key, a second try could rightly be a second run
                order.resent += 1
                self._unanswered.append(order)

    async def _place(self, wire: Wire, order: Order) -> bool:
        """False if the daemon went first."""
        if order.kind.caller == "leaves":
            async with connected(self._socket, self._findings) as own:
                return await self._abandon(own, order)
        async with trio.open_nursery() as meanwhile:
            if order.kind.caller == "repeats":
                meanwhile.start_soon(self._await_result, wire, order, meanwhile)
            return await self._await_result(wire, order, meanwhile)

    async def _await_result(self, wire: Wire, order: Order, meanwhile: trio.Nursery) -> bool:
        witness, to_cancel = Witness(order, self._findings), order.kind.caller == "cancels"

        async def on_event(event: Json) -> None:
            nonlocal to_cancel
            await witness.event(event)
            if to_cancel and (order.early or order.began):
                to_cancel = False
                meanwhile.start_soon(wire.call, "cancel", {"run_id": order.run_id, "context": order.context})

        if response := await submit(wire, order, on_event):
            witness.response(response)
        if response and response.get("result", {}).get("status") in LIVE:
            which = {"run_id": order.run_id, "context": order.context}
            if response := await wire.call("runs.attach", which, on_event):
                witness.response(response)
        return bool(response)

    async def _abandon(self, wire: Wire, order: Order) -> bool:
        witness, left = Witness(order, self._findings), False

        async def on_event(event: Json) -> None:
            nonlocal left
            await witness.event(event)
            if not left and (order.early or order.began):
                left = True
                wire.leave()

        if response := await submit(wire, order, on_event):
            witness.response(response)
        return left or bool(response)


async def submit(wire: Wire, order: Order, on_event: OnEvent) -> Json | None:
    """Tries again for as long as the queue is full."""
    while True:
        response = await wire.call("run", order.params(), on_event)
        if not response or response.get("result", {}).get("reason") != "busy":
            return response
        order.busy += 1
        await trio.sleep(response["result"]["envelope"]["retry_after_sec"])
