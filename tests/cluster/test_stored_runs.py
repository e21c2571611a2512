"""The store's part of detached and keyed runs, on a folder, and the pure rules beside it."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import msgpack

from runnerd.cluster.bucket import Bucket
from runnerd.cluster.keys import ClusterKey
from runnerd.cluster.members import Member
from runnerd.cluster.runs import removal
from runnerd.cluster.runs.listing import Part, merged
from runnerd.cluster.runs.stored import TICKS, End, KeyContested, Start, StoredRuns, Ticket
from runnerd.cluster.runs.submission import fingerprint
from runnerd.config.settings import DAY
from runnerd.contract.caller import Owner
from runnerd.contract.folding import fold
from runnerd.contract.messages import RunRecord, RunRequest
from runnerd.contract.outcome import CANCELLED, INTERRUPTED, Outcome
from runnerd.runs.run import new_run_id

A, B = Member("a", "1", "http://a"), Member("b", "1", "http://b")
OK = Outcome(None, {"success": True})


@pytest.fixture
def stored(tmp_path):
    return StoredRuns(Bucket(tmp_path.as_uri(), ClusterKey(bytes(32))))


def record(created_at=None):
    return RunRecord(run_id=new_run_id(), skill="skill", status="queued", created_at=created_at or time.time())


def ticket(stored, org="acme", key="key", attempt=0):
    owner = Owner(org, "")
    return Ticket(record=record(), owner=owner, key=stored.key_name(owner, key), attempt=attempt)


def given_up(stored, attempt=0):
    one = stored.enter(ticket(stored, attempt=attempt), "h")
    stored.end_unbegun(one, End.of(one.record, INTERRUPTED))
    return one


def entered_without_a_claim(stored, attempt=0):
    """Return a run whose node has died between its attempt and its claim."""
    one = ticket(stored, attempt=attempt)
    stored.index(one, "h")
    for name in (f"runs/ids/{one.run_id[:3]}/{one.run_id}.ticket", f"runs/keys/{one.key}/{attempt}"):
        stored.bucket.put(name, msgpack.encode(one))
    return one


def names(stored):
    return [found.name for found in stored.bucket.list("runs")]


def test_of_many_that_want_a_key_at_once_one_gets_it_and_the_others_leave_nothing(stored):
    tickets = [ticket(stored) for _ in range(16)]
    with ThreadPoolExecutor(16) as threads:
        (winner,) = {one.run_id for one in threads.map(lambda one: stored.enter(one, "h", b"request"), tickets)}
    assert stored.holder_of(tickets[0].key)[0].run_id == winner
    assert all(winner in name for name in names(stored) if "/keys/" not in name)


@pytest.mark.parametrize("is_overtaken", [True, False])
def test_pruning_between_the_look_at_a_key_and_its_taking_gives_it_to_no_two_runs(stored, is_overtaken):
    old = given_up(stored)
    slow = ticket(stored, attempt=stored.holder_of(old.key)[1])
    removal.prune(stored, time.time())
    quick = ticket(stored, attempt=stored.holder_of(old.key)[1])
    first, second = (quick, slow) if is_overtaken else (slow, quick)
    stored.enter(first, "h")
    with pytest.raises(KeyContested):
        stored.enter(second, "h")
    assert stored.holder_of(old.key)[0] == first


def test_a_node_that_was_paused_after_it_found_a_key_unused_does_not_take_it_from_a_later_attempt(stored):
    slow = ticket(stored)
    given_up(stored)
    holder = stored.enter(ticket(stored, attempt=1), "h")
    assert removal.prune(stored, time.time()) == 1
    with pytest.raises(KeyContested):
        stored.enter(slow, "h")
    assert stored.holder_of(slow.key) == (holder, 2)


def test_a_later_attempt_whose_node_died_does_not_hide_the_run_that_has_the_key(stored):
    holder = stored.enter(ticket(stored), "h")
    later = entered_without_a_claim(stored, attempt=1)
    stored.end_unbegun(later, End.of(later.record, INTERRUPTED))
    assert stored.holder_of(holder.key) == (holder, 2)
    with pytest.raises(KeyContested):
        stored.enter(ticket(stored, attempt=2), "h")


def test_an_older_attempt_without_a_claim_does_not_hide_the_run_that_has_the_key(stored, monkeypatch):
    entered_without_a_claim(stored)
    holder = ticket(stored)  # Its `create` has met an earlier attempt 0, which was given up and then pruned.
    monkeypatch.setattr(Bucket, "create", lambda *_: None)
    assert stored.enter(holder, "h") == stored.holder_of(holder.key)[0] == holder


def test_a_run_that_another_node_has_claimed_the_key_for_keeps_it_without_its_attempt(stored):
    holder = entered_without_a_claim(stored)
    stored.claim(holder)
    stored.bucket.delete([f"runs/keys/{holder.key}/0"])
    assert stored.holder_of(holder.key)[0] == holder


def test_a_claim_that_is_checked_again_and_meets_a_rival_stays_the_first(stored):
    holder = stored.enter(ticket(stored), "h")
    time.sleep(0.02)  # A file's time is coarse.
    with pytest.raises(KeyContested):
        stored.enter(ticket(stored, attempt=1), "h")
    time.sleep(0.02)
    with pytest.raises(KeyContested):
        stored.claim(holder)
    assert stored.holder_of(holder.key)[0] == holder


def test_a_run_keeps_its_key_when_a_paused_prune_deletes_its_attempt(stored):
    holder = stored.enter(ticket(stored), "h")
    stored.bucket.delete([f"runs/keys/{holder.key}/0"])
    with pytest.raises(KeyContested):
        stored.enter(ticket(stored), "h")
    assert stored.holder_of(holder.key)[0] == holder


def test_a_run_that_was_given_up_is_no_answer_to_one_that_wanted_the_key_at_the_same_time(stored):
    slow = ticket(stored)
    given_up(stored)
    assert stored.enter(slow, "h") == stored.holder_of(slow.key)[0] == slow


def test_a_key_that_is_given_up_again_and_again_keeps_only_its_last_run(stored):
    for attempt in range(5):
        given_up(stored, attempt)
    assert sum("/keys/" in name for name in names(stored)) == 2


def test_pruning_leaves_a_run_that_is_being_entered_but_not_what_a_crash_left_long_ago(stored):
    entering = ticket(stored)
    for one in (entering, Ticket(record=record(time.time() - 2 * DAY), owner=entering.owner)):
        stored.index(one, "h")
    assert removal.prune(stored, time.time()) == 1
    assert [marker.run_id for marker in stored.indexed("h")] == [entering.run_id]


def test_a_run_that_is_entered_after_a_prune_has_taken_it_for_a_leftover_stays(stored, monkeypatch):
    late = Ticket(record=record(time.time() - 2 * DAY), owner=Owner("acme", ""))
    stored.index(late, "h")

    def is_entered_right_after_the_look(self, run_id):
        monkeypatch.undo()
        stored.enter(late, "h")

    monkeypatch.setattr(StoredRuns, "has_ticket", is_entered_right_after_the_look)
    removal.prune(stored, time.time())
    assert stored.ticket(late.run_id) == late
    assert stored.indexed("h")


def test_the_first_start_and_the_first_end_hold(stored):
    one = stored.enter(ticket(stored), "h", b"request")
    assert stored.write_start(one, Start(A, one.record)).node == A
    assert stored.request(one) is None
    assert stored.write_start(one, Start(B, one.record)).node == A
    assert stored.end_unbegun(one, End.of(one.record, CANCELLED)) is None
    first = stored.write_end(End.of(one.record, INTERRUPTED))
    assert stored.write_end(End.of(one.record, OK)) == first


@pytest.mark.parametrize(("outcome", "is_free"), [(CANCELLED, False), (INTERRUPTED, True)])
def test_a_run_that_was_ended_while_it_waited_never_begins(stored, outcome, is_free):
    one = stored.enter(ticket(stored), "h", b"request")
    assert stored.end_unbegun(one, End.of(one.record, outcome)).decoded().reason == outcome.reason
    assert stored.write_start(one, Start(A, one.record)).node is None
    assert stored.holder_of(one.key) == (None if is_free else one, 1)


def test_pruning_removes_all_of_the_runs_that_have_ended_and_none_of_the_others(stored):
    going = stored.enter(ticket(stored, key="going"), "h", b"request")
    before = set(names(stored))
    over = stored.enter(ticket(stored), "h")
    stored.index(over, "other")
    stored.write_events(over.run_id, 0, [{"seq": 1}])
    stored.write_end(End.of(over.record, OK))
    assert removal.prune(stored, time.time() - 60) == 0
    assert removal.prune(stored, time.time(), dry_run=True) == removal.prune(stored, time.time()) == 1
    assert set(names(stored)) == before
    assert removal.unfinished_before(stored, time.time()) == [going]


def test_removing_an_organisation_leaves_the_others(stored):
    stored.enter(ticket(stored, "other"), "h", b"request")
    before = set(names(stored))
    going = stored.enter(ticket(stored), "h", b"request")
    assert not any("acme" in name for name in names(stored))
    assert removal.remove_org(stored, "acme", dry_run=True) == removal.remove_org(stored, "acme") == 1
    assert stored.ticket(going.run_id) is stored.request(going) is None
    stored.write_end(End.of(going.record, CANCELLED))
    removal.remove_org(stored, "acme")
    assert set(names(stored)) == before


def test_what_a_paused_node_writes_after_its_run_was_removed_is_collected(stored):
    stored.enter(ticket(stored, "other"), "h", b"request")
    before = set(names(stored))
    removed = stored.enter(ticket(stored), "h")
    of_its_key = {name: stored.bucket.get(name) for name in set(names(stored)) - before if "/keys/" in name}
    stored.write_end(End.of(removed.record, INTERRUPTED))
    removal.prune(stored, time.time())
    for name, content in of_its_key.items():
        stored.bucket.put(name, content)
    stored.write_end(End.of(removed.record, OK))
    removal.collect_strays(stored)
    assert set(names(stored)) == before


def test_a_run_that_has_lost_its_place_in_the_index_keeps_its_key_and_can_be_removed(stored):
    one = stored.enter(ticket(stored), "h")
    stored.bucket.delete([marker.name for marker in stored.indexed("h")])
    stored.write_end(End.of(one.record, OK))
    removal.collect_strays(stored)
    assert stored.holder_of(one.key)[0] == one
    assert removal.remove_org(stored, "acme") == 1
    assert not names(stored)


def test_a_ticket_that_arrives_while_strays_are_collected_stays(stored, monkeypatch):
    one = stored.enter(ticket(stored), "h")
    stored.bucket.delete([marker.name for marker in stored.indexed("h")])
    with monkeypatch.context() as racing:
        racing.setattr(StoredRuns, "ticket", lambda *_: None)
        removal.collect_strays(stored)
    assert stored.ticket(one.run_id) == one


def test_a_damaged_object_keeps_only_its_own_run_from_being_pruned(stored, tmp_path):
    for part in ("ticket", "end", "unindexed ticket", "attempt", "stray"):
        damaged, whole = (stored.enter(ticket(stored, key=f"{part} {key}"), "h") for key in "ab")
        for one in (damaged, whole):
            stored.write_end(End.of(one.record, OK))
        if part == "unindexed ticket":
            stored.bucket.delete([marker.name for marker in stored.indexed("h") if marker.run_id == damaged.run_id])
        own = f"runs/ids/{damaged.run_id[:3]}/{damaged.run_id}.{part.split()[-1]}"
        path = tmp_path / {"attempt": f"runs/keys/{damaged.key}/0", "stray": "runs/keys/abcd/0.bak"}.get(part, own)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"")
        removal.collect_strays(stored)
        assert not removal.unfinished_before(stored, time.time())
        assert removal.prune(stored, time.time()) == (2 if part == "stray" else 1)
        assert path.exists() and not stored.parts(whole.run_id)


def test_an_unfinished_run_with_a_damaged_ticket_hides_no_other(stored, tmp_path):
    damaged, whole = (stored.enter(ticket(stored, key=key), "h") for key in "ab")
    (tmp_path / stored.parts(damaged.run_id)[0]).write_bytes(b"")
    assert removal.unfinished_before(stored, time.time()) == [whole]


def test_a_foreign_file_among_the_markers_is_ignored(stored, tmp_path):
    stored.enter(ticket(stored), "h", b"request")
    markers = stored.waiting(), stored.in_any_index()
    for (marker,) in markers:
        (tmp_path / f"{marker.name}.bak").touch()
    assert (stored.waiting(), stored.in_any_index()) == markers


def test_a_pruned_key_leaves_no_folder_in_a_shared_folder_and_can_be_used_again(stored, tmp_path):
    given_up(stored)
    removal.prune(stored, time.time())
    assert not list((tmp_path / "runs/keys").iterdir())
    again = stored.enter(ticket(stored), "h")
    assert stored.holder_of(again.key)[0] == again


def test_a_file_that_the_shared_folder_has_made_itself_is_no_run(stored, tmp_path):
    one = stored.enter(ticket(stored), "h", b"request")
    for folder in ("waiting", "index/h", f"keys/{one.key}"):
        (tmp_path / "runs" / folder / ".nfs000000000001").touch()
    assert [marker.run_id for marker in stored.waiting() + stored.indexed("h")] == [one.run_id] * 2
    assert stored.holder_of(one.key) == (one, 1)


@pytest.mark.parametrize("prefix", ["", "abc", "../../x", "ABCDEF", "é" * 24, "a" * 25, "abcdef\n"])
def test_text_that_is_no_id_finds_nothing(stored, prefix):
    assert stored.tickets(prefix) == []


def test_a_fingerprint_has_the_workspace_but_not_the_root_or_the_folding():
    def of(root, session="s", fold_it=False):
        given = {"many": list(range(20_000)), "more": {"b": 1, "a": 2}}
        context = {"workspace_dir": f"{root}/role/{session}"}
        return fingerprint(RunRequest("skill", fold(given, {}) if fold_it else given, context), (root,))

    assert of("/a") == of("/b") == of("/b", fold_it=True) != of("/a", "other")


@pytest.mark.parametrize("seed", range(20))
def test_pages_of_several_histories_have_each_run_once_and_in_order(seed):
    chance = random.Random(seed)
    records = [record(1.8e9 + chance.random()) for _ in range(chance.randrange(60))]
    records.sort(key=lambda one: -one.created_at)
    histories = [[], [], []]
    for one in records:
        for history in chance.sample(histories, chance.choice([1, 1, 2])):
            history.append(one)
    limit, until, listed = chance.randint(1, 9), float("inf"), []
    while until:
        older = [[one for one in history if one.created_at < until] for history in histories]
        parts = [Part("", some[:limit], some[limit - 1].created_at if len(some) > limit else 0) for some in older]
        page = merged(parts, limit)
        listed += page.runs
        until = int(page.next_cursor or 0) / TICKS
    assert listed == records
