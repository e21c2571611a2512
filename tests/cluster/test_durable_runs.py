"""Detached and keyed runs on real nodes: one run for a key, one result for a run, and a queue that outlives a node."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

import pytest
from msgspec import structs

from runnerd import Client, Pending, RpcError
from runnerd.cluster.peers import messages
from runnerd.cluster.runs.stored import KeyContested, StoredRuns, Ticket
from runnerd.cluster.runs.submission import fingerprint
from runnerd.contract.messages import RunRequest
from runnerd.runs.run import Run, new_run_id
from tests.cluster.outage import store_down
from tests.lab import PATIENCE, data, ending, eventually, handler_source, sleeping, unique_sleep, write

pytestmark = pytest.mark.slow

numbers = itertools.count()
SKILLS = {
    "echo": "print('hello', flush=True)\nreturn {'n': os.urandom(8).hex(), 'size': len(input.get('text', ''))}",
    "large": "return {'text': input['text']}",
    "nap": "subprocess.run(['sleep', input['seconds']])\nreturn {}",
    "asks": "return await ctx['call_skill']('hosts', {})",
}


@pytest.fixture(scope="module")
def cluster_options():
    return {"count": 2, "max_concurrent": 2, "max_concurrent_per_org": 1, "max_queued_per_org": 6}


@pytest.fixture
def nodes(cluster):
    for name, body in SKILLS.items():
        text = f"---\nname: {name}\ndescription: A test.\n---\n"
        write(cluster.skills / name, {"SKILL.md": text, "handler.py": handler_source(body)})
    eventually(lambda: all(len(node.client.cluster_status().nodes) == 2 for node in cluster))
    return cluster.nodes


@pytest.fixture
def who():
    """A tenant of this test's own, with no workspace."""
    return {"org_id": f"org{next(numbers)}"}


def running(client, run_id):
    eventually(lambda: client.get_run(run_id).status == "running")


def events_of(node, run_id, **options):
    events = []
    node.client.attach(run_id, on_event=events.append, **options)
    return events


def node_of(nodes, context):
    """The node that has the workspace, and the other."""
    name = nodes[0].client.run("echo", context=context).node
    return sorted(nodes, key=lambda node: node.name != name)


@contextmanager
def slots_taken(nodes, context):
    """Fill the tenant's one slot on each node."""
    seconds = unique_sleep()
    with ThreadPoolExecutor() as threads:
        for node in nodes:
            threads.submit(Client(node.socket).run, "nap", input={"seconds": seconds}, context=context)
        eventually(lambda: len(sleeping(seconds)) == len(nodes))
        try:
            yield
        finally:
            for process in sleeping(seconds):
                process.kill()


def requests_in_store(cluster):
    return list((cluster.folder / "store/runs/waiting").glob("*"))


@pytest.mark.parametrize("workspace", [{}, {"role_id": "keys"}])
def test_concurrent_retries_through_all_nodes_share_one_run(nodes, who, workspace):
    def ask(number):
        with Client(nodes[number % 2].socket) as client:
            answer = client.run("echo", context=who | workspace, idempotency_key="k", detach=number % 3 == 2)
            return client.get_run(answer.run_id, wait=True) if isinstance(answer, Pending) else answer

    with ThreadPoolExecutor(8) as threads:
        first, *others = threads.map(ask, range(8))
    assert data(first) and others == [first] * 7
    assert [record.run_id for record in nodes[0].client.list_runs(context=who).runs] == [first.run_id]
    for node in nodes:
        with pytest.raises(RpcError, match="belongs to another request"):
            node.client.run("echo", input={"text": "other"}, context=who | workspace, idempotency_key="k")
    assert nodes[1].client.run("echo", context=who | {"user_id": "u"}, idempotency_key="k").run_id != first.run_id


def test_a_retry_may_name_the_workspace_by_another_nodes_root(nodes, who):
    contexts = [who | {"workspace_dir": str(node.workspaces / "roots/s")} for node in nodes]
    results = [n.client.exec("echo $RANDOM", context=c, idempotency_key="k") for n in nodes for c in contexts]
    assert results[0].status == "ok" and results == [results[0]] * 4


def test_a_rejected_run_gives_its_key_up(nodes, who):
    assert nodes[0].client.run("none", context=who, idempotency_key="k").reason == "unknown_skill"
    late = nodes[1].client.run("none", context=who, idempotency_key="k", detach=True)
    assert nodes[0].client.get_run(late.run_id, wait=True).reason == "unknown_skill"
    assert data(nodes[1].client.run("echo", context=who, idempotency_key="k"))


@pytest.mark.parametrize("options", [{}, {"idempotency_key": "k"}, {"detach": True}])
def test_any_node_finds_a_run_for_those_who_may_see_it(nodes, who, options):
    run_id = nodes[0].client.run("echo", context=who, **options).run_id
    result = nodes[0].client.get_run(run_id, wait=True)
    for node in nodes:
        assert node.client.get_run(run_id[:8], context=who) == result
        events = events_of(node, run_id)
        assert "".join(event.text or "" for event in events) == ("hello\n" if options else "")  # as on one daemon
        assert [event.seq for event in events_of(node, run_id, after_seq=1)] == [e.seq for e in events[1:]]
        assert not node.client.cancel(run_id)
        with pytest.raises(RpcError, match="No run has"):
            node.client.get_run(run_id, context={"org_id": "stranger"})


def test_a_token_sees_only_its_own_runs_on_other_nodes(nodes, who):
    hosts = [nodes[1].client.run("echo", context=who, idempotency_key=key).run_id for key in ("k", None)]
    token = nodes[0].client.create_token(who["org_id"], org_id=who["org_id"])
    with Client(nodes[0].url, token=token.secret) as client:
        own = client.run("echo", idempotency_key="k").run_id
        assert [record.run_id for record in client.list_runs().runs] == [own]
        for run_id in hosts:
            with pytest.raises(RpcError, match="No run has"):
                client.get_run(run_id)


def test_pages_have_the_runs_of_all_nodes_newest_first(nodes, who):
    ids = [nodes[number % 2].client.run("echo", context=who).run_id for number in range(5)]
    listed, cursor = [], None
    while not listed or cursor:
        page = nodes[0].client.list_runs(context=who, limit=2, cursor=cursor)
        listed, cursor = listed + [record.run_id for record in page.runs], page.next_cursor
    assert listed == ids[::-1]


def test_a_large_request_and_result_pass_through_the_store(cluster, nodes, who):
    text = "private" * 300_000
    run_id = nodes[0].client.run("large", input={"text": text}, context=who, detach=True, idempotency_key="k").run_id
    assert [data(node.client.get_run(run_id, wait=True))["text"] == text for node in nodes] == [True, True]
    assert not requests_in_store(cluster)


def test_a_backlog_waits_within_its_limits_and_holds_up_no_other_tenant(cluster, nodes, who):
    a, b = (node.client for node in nodes)
    with slots_taken(nodes, who):
        late = a.run("echo", context=who, detach=True, limits={"queue_sec": 0.3})
        assert ending(b.get_run(late.run_id, wait=True)) == ("rejected", "busy")
        asks = a.run("asks", context=who, detach=True, host_skills=["hosts"])
        waiting = [(a, b)[number % 2].run("echo", context=who, detach=True).run_id for number in range(5)]
        assert "6 of one organisation" in a.run("echo", context=who, detach=True).envelope["error"]
        assert {one.run_id for one in b.list_runs(context=who, status="queued").runs} == {asks.run_id, *waiting}
        assert b.get_run(waiting[0], wait=0.1) == Pending(waiting[0], "queued")
        assert data(b.get_run(a.run("echo", context={"org_id": "other"}, detach=True).run_id, wait=True))
        cancelled = waiting.pop(0)
        assert b.cancel(cancelled)
    answered = b.attach(asks.run_id, host_skills={"hosts": lambda *_: {"success": True, "data": {"from": "host"}}})
    assert data(answered) == {"from": "host"}
    assert all(data(b.get_run(run_id, wait=True)) for run_id in waiting)
    assert [ending(client.get_run(cancelled)) for client in (a, b)] == [("killed", "cancelled")] * 2
    eventually(lambda: [one.run_id for one in a.list_runs(context=who, status="killed").runs] == [cancelled])
    assert not requests_in_store(cluster)


def test_a_node_dies_with_a_result_a_begun_run_and_a_waiting_one(nodes, who):
    context = who | {"role_id": "dies"}
    owner, other = node_of(nodes, context)
    done = owner.client.run("echo", context=context, idempotency_key="done")
    nap = {"input": {"seconds": unique_sleep()}, "context": context, "idempotency_key": "nap"}
    begun = owner.client.run("nap", detach=True, **nap).run_id
    running(other.client, begun)
    waiting = owner.client.run("echo", context=context, detach=True).run_id
    eventually(lambda: owner.client.status().queued)
    owner.kill()

    assert other.client.get_run(done.run_id) == done
    assert any(event.text for event in events_of(other, done.run_id))
    interrupted = other.client.get_run(begun, wait=True)
    assert ending(interrupted) == ("killed", "interrupted")
    moved = other.client.get_run(waiting, wait=True)
    assert (moved.status, moved.node) == ("ok", other.name)
    assert other.client.run("nap", **nap) == interrupted
    expected = [(waiting, "ok"), (begun, "killed"), (done.run_id, "ok")]
    assert [(one.run_id, one.status) for one in other.client.list_runs(context=who).runs] == expected

    owner.start()
    assert [owner.client.get_run(one.run_id) for one in (done, interrupted, moved)] == [done, interrupted, moved]
    eventually(lambda: [one.run_id for one in owner.client.list_runs(context=who, status="killed").runs] == [begun])


def stored_but_not_queued(bucket, context, **fields):
    """Leave in the store what a node leaves that dies just before it gives a run with the key `k` to Temporal."""
    stored, request = StoredRuns(bucket), RunRequest(skill="echo", context=context, idempotency_key="k", detach=True)
    run = Run(request)
    ticket = Ticket(record=run.record(), owner=run.owner, key=stored.key_name(run.owner, "k"))
    ticket = structs.replace(ticket, fingerprint=fingerprint(request, ()), deadline=time.time() + PATIENCE)
    return stored.enter(structs.replace(ticket, **fields), "of-a-dead-node", messages.encode(request))


@pytest.mark.parametrize("detach", [True, False])
def test_a_retry_queues_a_run_that_its_node_only_stored(bucket, nodes, who, detach):
    stranded = stored_but_not_queued(bucket, who)
    a, b = (node.client for node in nodes)
    with pytest.raises(RpcError, match="belongs to another request"):
        a.run("echo", input={"text": "other"}, context=who, idempotency_key="k", detach=detach)
    assert a.run("echo", context=who, idempotency_key="k", detach=detach).run_id == stranded.run_id
    assert data(b.get_run(stranded.run_id, wait=True))


def test_without_temporal_a_retry_starts_such_a_run_or_is_busy_as_a_new_one_would_be(cluster, bucket, nodes, who):
    a, b = (node.client for node in nodes)
    unplaced = who | {"user_id": "other", "role_id": "unplaced"}
    stranded = stored_but_not_queued(bucket, who)
    homeless = stored_but_not_queued(bucket, unplaced, unit=("unplaced",))
    cluster.temporal.stop()
    try:
        assert a.run("echo", context=who, idempotency_key="k", detach=True).run_id == stranded.run_id
        assert data(b.get_run(stranded.run_id, wait=True))
        refused = a.run("echo", context=unplaced, idempotency_key="k", detach=True)
        assert refused.reason == "busy" and "Temporal" in refused.envelope["error"]
        assert b.get_run(homeless.run_id) == Pending(homeless.run_id, "queued")
        assert b.cancel(homeless.run_id)
    finally:
        cluster.temporal.start()


def test_a_damaged_run_keeps_no_other_from_the_sweep(cluster, bucket, nodes, who):
    stored = StoredRuns(bucket)
    damaged = stored_but_not_queued(bucket, who | {"user_id": "damaged"}, deadline=0)
    (file := cluster.folder / "store" / stored.parts(damaged.run_id)[0]).write_bytes(b"")
    try:
        whole = stored_but_not_queued(bucket, who)
        stored.mark_unqueued(whole.run_id)
        assert data(nodes[0].client.get_run(whole.run_id, wait=True))
        logged = [line["error"] for node in nodes for line in node.log() if line["event"] == "damaged_object"]
        assert damaged.run_id in logged[0]
    finally:
        file.unlink()
        stored.drop_request(damaged)


def test_a_retry_queues_no_run_whose_key_another_has_claimed_too(bucket, nodes, who):
    stored, first = StoredRuns(bucket), stored_but_not_queued(bucket, who)
    rival = structs.replace(first, record=structs.replace(first.record, run_id=new_run_id()), attempt=1)
    with pytest.raises(KeyContested):
        stored.enter(rival, "of-a-dead-node")
    retry = nodes[0].client.run("echo", context=who, idempotency_key="k", detach=True)
    assert retry.reason == "busy" and "the same key" in retry.envelope["error"]
    assert all(nodes[1].client.cancel(one.run_id) for one in (first, rival))


def test_a_paused_node_takes_the_result_that_others_have_given(nodes, who):
    paused, other = nodes
    seconds = unique_sleep()
    nap = {"input": {"seconds": seconds}, "context": who, "idempotency_key": "nap"}
    with ThreadPoolExecutor() as threads, Client(paused.socket) as client:
        first = threads.submit(client.run, "nap", **nap)
        (process,) = eventually(lambda: sleeping(seconds))
        paused.pause()
        try:
            process.kill()
            retry = other.client.run("nap", **nap)
        finally:
            paused.resume()
        assert ending(retry) == ("killed", "interrupted")
        assert first.result() == paused.client.get_run(retry.run_id) == retry


def test_pruning_frees_a_key(nodes, who):
    first = nodes[0].client.run("echo", context=who, idempotency_key="k")
    nodes[1].client.prune(runs_days=0)
    assert nodes[0].client.run("echo", context=who, idempotency_key="k").run_id != first.run_id


def test_a_run_that_waited_on_one_node_and_ran_on_another_does_not_run_again_once_it_is_pruned(nodes, who):
    with ExitStack() as first, ExitStack() as second:
        slots = dict(zip((node.name for node in nodes), (first, second), strict=True))
        for node in nodes:
            slots[node.name].enter_context(slots_taken([node], who))
        run_id = nodes[0].client.run("echo", context=who, detach=True).run_id
        full = eventually(lambda: next((node for node in nodes if node.client.status().queued), None))
        (free,) = (node for node in nodes if node is not full)
        slots[free.name].close()
        assert free.client.get_run(run_id, wait=True).node == free.name
        free.client.prune(runs_days=0)
    assert data(full.client.run("large", input={"text": "after it in the queue"}, context=who))
    rows = full.client.usage(org_id=who["org_id"], group_by="skill").rows
    assert [row.runs for row in rows if row.skill == "echo"] == [1]


def test_a_keyed_result_is_held_until_the_store_has_it(cluster, nodes, who):
    a, b = nodes
    seconds = unique_sleep()
    nap = {"input": {"seconds": seconds}, "context": who, "idempotency_key": "nap"}
    with ThreadPoolExecutor() as threads, Client(a.socket) as client:
        first = threads.submit(client.run, "nap", **nap)
        (process,) = eventually(lambda: sleeping(seconds))
        with store_down(cluster):
            process.kill()
            for refused in (b.client.run("nap", **nap), b.client.run("echo", context=who, detach=True)):
                assert refused.reason == "busy" and "store is unavailable" in refused.envelope["error"]
            assert not wait([first], timeout=2).done
        assert first.result().status == "ok"
        assert b.client.run("nap", **nap) == first.result()


def test_detached_runs_that_wait_on_a_draining_node_all_run_once(nodes, who):
    context = who | {"role_id": "drains"}
    owner, other = node_of(nodes, context)
    with ThreadPoolExecutor() as threads, Client(other.socket) as client:
        with slots_taken([owner], who):
            ids = [owner.client.exec(f"echo {n} >> log", context=context, detach=True).run_id for n in range(4)]
            eventually(lambda: owner.client.status().queued)
            drain = threads.submit(client.drain_node, owner.name)
            eventually(lambda: "draining" in {one.state for one in other.client.cluster_status().nodes})
        assert [other.client.get_run(run_id, wait=True).status for run_id in ids] == ["ok"] * 4
        assert drain.result().state == "drained"
    assert sorted(other.client.read_file(context, "log").data.split()) == [b"0", b"1", b"2", b"3"]
    owner.restart()


def test_without_temporal_a_placed_workspace_takes_detached_runs_and_a_new_one_is_busy(cluster, nodes, who):
    context = who | {"role_id": "placed"}
    owner, other = node_of(nodes, context)
    cluster.temporal.stop()
    try:
        assert data(owner.client.get_run(other.client.run("echo", context=context, detach=True).run_id, wait=True))
        refused = other.client.run("echo", context=who | {"role_id": "new"}, detach=True)
        assert refused.reason == "busy" and "Temporal" in refused.envelope["error"]
    finally:
        cluster.temporal.start()
    # A sweep tells Temporal of the runs that it has missed.
    eventually(lambda: not list((cluster.folder / "store/runs/unqueued").glob("*")))
