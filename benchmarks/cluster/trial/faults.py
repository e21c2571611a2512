"""The failures. Each returns once the cluster is whole again."""

import random
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import trio
from trio.to_thread import run_sync

from benchmarks.cluster.nodes import Node
from benchmarks.cluster.servers import S3, Server
from benchmarks.cluster.trial import secrecy
from benchmarks.cluster.trial.balancer import FAILURES, Balancer
from benchmarks.cluster.trial.caller import Caller
from benchmarks.cluster.trial.ledger import OK, Ledger
from benchmarks.cluster.trial.rules import Rule

_SETTLE_SEC = 3  # Clients of a server that is back take a moment to connect again.


class Faults:
    def __init__(self, balancer: Balancer, ledger: Ledger, s3: S3 | None, lease_sec: int, seed: int) -> None:
        self._balancer = balancer
        self._cluster = balancer.cluster
        self._ledger = ledger
        self._s3 = s3
        self._lease_sec = lease_sec
        self._seed = seed
        self._random = random.Random(seed)
        self._witnesses = 0

    async def cause(self, name: str) -> None:
        fault: Callable[[], Awaitable[None]] = getattr(self, f"_{name}")
        with self._balancer.fault():
            await fault()
            await run_sync(self._cluster.wait_until_joined, abandon_on_cancel=True)
            await trio.sleep(_SETTLE_SEC)

    async def _kill(self) -> None:
        """The node comes back, with its old files, after the others have taken its workspaces."""
        caller, node = await self._caller_and_its_node()
        with self._out_of_service(node):
            await self._kill_now(node)
            await self._wait_with_a_detached_run(caller)
            await self._write_newer(caller)
            await run_sync(node.start)

    async def _bounce(self) -> None:
        """The node is back before its lease has run out."""
        with self._out_of_service(node := self._random.choice(self._cluster.nodes)):
            await self._kill_now(node)
            await run_sync(node.start)

    async def _pause(self) -> None:
        """A run goes on changing a file on the paused node, while a newer one is written elsewhere."""
        caller, _ = await self._caller_and_its_node()
        contested = Path(caller.workspace.context["role_id"], caller.workspace.context["session_id"], "contested")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(caller.place, "straggling")
            while not (node := next((one for one in self._cluster if (one.workspaces / contested).exists()), None)):
                await trio.sleep(0.02)
            with self._out_of_service(node):
                node.pause()
                await self._write_newer(caller)
                read_journals(node, self._ledger)
                node.resume()
                found = await self._read_through(node, caller)
        is_current = found in (b"newer", None)
        self._ledger.findings.require(Rule.FENCE, is_current, f"{node.name} served {found!r} after its pause")

    async def _drain(self) -> None:
        caller, node = await self._caller_and_its_node()
        await self._balancer.client(self._cluster.others(node.name)[0]).drain_node(node.name)
        order = await caller.place("plain")
        has_moved = order.is_finished and order.result.node != node.name
        self._ledger.findings.require(Rule.ENDING, has_moved, f"{order}, after {node.name} was drained: {order.result}")
        with self._out_of_service(node):
            status = await run_sync(node.stop, signal.SIGTERM)
            self._ledger.findings.require(Rule.HEALTH, status == 0, f"{node.name} exited with {status}")
            await run_sync(node.start)

    async def _temporal(self) -> None:
        """Temporal is away for longer than a lease."""
        await self._restart(self._cluster.temporal, self._lease_sec + 1)

    async def _store(self) -> None:
        await self._restart(self._s3, 3)

    async def _restart(self, server: Server, after_sec: float) -> None:
        await run_sync(server.stop)
        await trio.sleep(after_sec)
        await run_sync(server.start)

    async def _caller_and_its_node(self) -> tuple[Caller, Node]:
        self._witnesses += 1
        caller = Caller("witness", self._witnesses, self._seed, self._balancer, self._ledger)
        while not (order := await caller.place("plain")).is_finished:
            await trio.sleep(0.2)
        return caller, self._cluster[order.result.node]

    async def _kill_now(self, node: Node) -> None:
        await run_sync(node.kill)
        read_journals(node, self._ledger)

    async def _wait_with_a_detached_run(self, caller: Caller) -> None:
        """Its workspace's node is dead. While it waits its request must be unreadable, and then it must run."""
        order = await caller.place("abandoned")
        if order.run_id:
            words = [self._ledger.marker, order.token]
            found = await run_sync(secrecy.readable_in_request, self._cluster, order.run_id, words)
            self._ledger.requests_searched += found is not None
            for evidence in found or ():
                self._ledger.findings.fail(Rule.SECRECY, evidence)
            await caller.follow(order, partial(self._ledger.witness, order))
        self._ledger.findings.require(Rule.ENDING, order.ending == OK, f"{order} waited, and ended as {order.ending}")

    async def _write_newer(self, caller: Caller) -> None:
        workspace = caller.workspace
        await self._balancer.insist(lambda client: client.write_file(workspace.context, "contested", b"newer"))
        workspace.files["contested"] = b"newer"

    async def _read_through(self, node: Node, caller: Caller) -> bytes | None:
        """Return None if the node declines to answer, as it may when it has just woken."""
        with suppress(*FAILURES):
            return (await self._balancer.client(node).read_file(caller.workspace.context, "contested")).data
        return None

    @contextmanager
    def _out_of_service(self, node: Node) -> Iterator[None]:
        self._balancer.unhealthy.add(node.name)
        yield
        self._balancer.unhealthy.remove(node.name)


def read_journals(node: Node, ledger: Ledger) -> None:
    """Note what began on a node, from its own disk. The cluster forgets a run whose files never reached the store."""
    for pattern in ("*/*/journal", ".homes/orgs/*/*/*/*/journal"):
        with suppress(FileNotFoundError):
            for journal in node.workspaces.glob(pattern):
                with suppress(FileNotFoundError):
                    ledger.note_executions(journal.read_text())
