"""Checks each message about a run as it arrives, and notes what its caller now knows."""

from benchmarks.soak.findings import Findings, Rule
from benchmarks.soak.orders import TOKEN, Order
from runnerd.contract.messages import Json

LIVE = ("queued", "running")


class Witness:
    """Of one call."""

    def __init__(self, order: Order, findings: Findings) -> None:
        self._order = order
        self._findings = findings
        self.seq = 0

    async def event(self, event: Json) -> None:
        order = self._order
        self.seq += 1
        self._findings.require(Rule.KEPT, event["seq"] == self.seq, f"{order}: event {self.seq} is missing")
        order.began |= self._is_own(event)

    def response(self, response: Json) -> None:
        order, require = self._order, self._findings.require
        if not require(Rule.KEPT, "result" in response, f"{order}: {response.get('error')}"):
            return
        result = response["result"]
        order.began |= self._is_own(result)
        if result["status"] in LIVE:
            return
        if result["status"] == "ok":
            own = {"token": order.token, "user_id": order.context["user_id"]}
            require(Rule.CALLER, result["envelope"]["data"] == own, f"{order} got {result['envelope']}")
        if first := order.result:
            changed = [key for key in first if first[key] != result.get(key)]
            require(Rule.KEPT, not changed, f"{order}: {changed} of its result changed after delivery")
        else:
            order.result = result

    def _is_own(self, message: Json) -> bool:
        """Whether it bears this run's token. Another run's is a finding."""
        order, require = self._order, self._findings.require
        tokens = set(TOKEN.findall(str(message)))
        require(Rule.CALLER, tokens <= {order.token}, f"{order} got the output of {tokens - {order.token}}")
        order.run_id = order.run_id or message["run_id"]
        require(Rule.ONCE, message["run_id"] == order.run_id, f"{order} is also the run {message['run_id']}")
        return order.token in tokens
