"""A key gives one run, however the calls of several nodes and prunes to the store are interleaved."""

import random
import threading
import time
from contextlib import suppress

import pytest

from runnerd.cluster.bucket import Bucket, StoreUnavailable
from runnerd.cluster.keys import ClusterKey
from runnerd.cluster.runs import removal
from runnerd.cluster.runs.stored import End, Start, StoredRuns
from runnerd.contract.outcome import INTERRUPTED
from tests.cluster.test_stored_runs import OK, A, ticket

_PAUSING = 0.05  # the share of calls after which a long pause comes
_FAILING = 0.03  # the share of a node's calls that take place, but whose answer is lost


class Turns:
    """Runs functions on threads, but only one at a time. A seed decides which goes on after each call to the store."""

    def __init__(self, chance):
        self._chance = chance
        self._waiting = {}  # by thread, the semaphore that lets it go on
        self._stopped = threading.Semaphore(0)
        self._errors = []

    def pause(self):
        self._waiting[threading.current_thread().name] = turn = threading.Semaphore(0)
        self._stopped.release()
        turn.acquire()

    def run(self, functions):
        for number, function in enumerate(functions):
            threading.Thread(target=self._carry_out, args=[function], name=str(number), daemon=True).start()
            self._stopped.acquire()
        due = dict.fromkeys(self._waiting, 0.0)
        while self._waiting:
            name = min(self._waiting, key=due.get)
            due[name] += self._chance.random() * (100 if self._chance.random() < _PAUSING else 1)
            self._waiting.pop(name).release()
            self._stopped.acquire()
        if self._errors:
            raise self._errors[0]

    def _carry_out(self, function):
        try:
            self.pause()
            function()
        except Exception as error:
            self._errors.append(error)
        finally:
            self._stopped.release()


class PausingBucket:
    def __init__(self, bucket, turns, is_lost=lambda: False):
        self.key = bucket.key
        self._bucket = bucket
        self._turns = turns
        self._is_lost = is_lost

    def __getattr__(self, method):
        def call(*arguments):
            self._turns.pause()
            answer = getattr(self._bucket, method)(*arguments)
            if self._is_lost():
                raise StoreUnavailable("no answer")
            return list(answer) if method == "list" else answer

        return call


@pytest.mark.parametrize("seed", range(60))
def test_a_key_has_one_run_at_a_time_and_a_prune_takes_nothing_of_a_run_that_is_going(tmp_path, seed):
    chance, bucket = random.Random(seed), Bucket(tmp_path.as_uri(), ClusterKey(bytes(32)))
    turns, at_once = Turns(chance), StoredRuns(bucket)
    pausing = StoredRuns(PausingBucket(bucket, turns))
    failing = StoredRuns(PausingBucket(bucket, turns, lambda: chance.random() < _FAILING))
    key, accepted, abandoned = ticket(at_once).key, [], []

    def still_has_the_key(one):
        end = at_once.end(one.run_id)
        return at_once.ticket(one.run_id) and not (end and end.frees_key)

    def submit():
        holder, attempt = pausing.holder_of(key)
        if holder:
            with suppress(StoreUnavailable):  # As a retry does, since the holder's node may have died.
                failing.claim(holder)
                carry_out(holder)
            return
        one = ticket(at_once, attempt=attempt)
        try:
            if failing.enter(one, "h") != one:
                return
        except StoreUnavailable:
            abandoned.append(one)
            if pausing.ticket(one.run_id):
                pausing.end_unbegun(one, End.of(one.record, INTERRUPTED))
            return
        carry_out(one)

    def carry_out(one):
        if one in accepted or not still_has_the_key(one):
            return
        assert not any(map(still_has_the_key, accepted))
        accepted.append(one)
        if chance.random() < 0.5:
            pausing.end_unbegun(one, End.of(one.record, INTERRUPTED))
            return
        start = pausing.write_start_unless_removed(one, Start(A, one.record))
        if not (start and start.node):
            assert one in abandoned
            return
        for _ in range(20):
            turns.pause()
        assert at_once.ticket(one.run_id) and at_once.start(one.run_id) and at_once.holder_of(key)[0]
        pausing.write_end(End.of(one.record, OK))

    def node():
        for _ in range(12):
            submit()

    def pruner():
        for _ in range(16):
            removal.collect_strays(pausing)
            removal.prune(pausing, time.time())

    turns.run([node] * 4 + [pruner] * 2)
    assert accepted
    removal.prune(at_once, time.time())
    removal.collect_strays(at_once)
    assert not [*bucket.list("runs/ids"), *bucket.list("runs/keys")]
