"""What the object store has of detached and keyed runs. All methods block, and raise StoreUnavailable.

    runs/ids/<abc>/<run id>.ticket       whose run it is
                           .start        create-only: the node that has begun it, or that none ever will
                           .events-<n>   written before the end, by the node that has begun it
                           .end          create-only: the final record and the result
    runs/keys/<key>/<attempt>            create-only: picks one of several runs that ask for the key at the same time
                   /run-<run id>         the run's claim to the key
    runs/waiting/<marker>                the request of a detached run, until its start
    runs/unqueued/<run id>               a waiting run that Temporal may not know of
    runs/index/<history>/<marker>        the runs that one node's own history has, for listing and pruning

Whoever creates `start` alone may run it, so nothing runs twice. Whoever creates `end` has said what the result is.

A run has a key once a node has written its claim, and has then found no other run that still has or wants the key. That
may be the node that entered the run, or one that got a retry. A claim stays until its run has given the key up or has
been removed. So of two runs, the one that is checked later meets the other's claim, and they can't both have the key.
The attempt only keeps runs that come at once from all giving way. It can't keep a second run out, because its number is
used again after a prune: a node that was paused may create or delete it long after it has come to mean another run.
"""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct, msgpack, structs

from runnerd.cluster.bucket import Bucket, StoreUnavailable
from runnerd.cluster.members import Member
from runnerd.contract.caller import Owner
from runnerd.contract.messages import Json, RunRecord, RunResult
from runnerd.contract.outcome import Outcome
from runnerd.history.store import bare_result, decode_result

_T = TypeVar("_T")

RUN_ID_LENGTH = 24
CLAIM = "run-"  # how the name of a claim begins
TICKS = 2**22  # in a second. A time since 2004 is a whole number of these, so nothing is lost in a name or a cursor
_PREFIX = re.compile(r"[0-9a-f]{6,24}")
_MARKER = re.compile(r"(\w+)\.(\d+)\.(\d+)\.([0-9a-f]{24})")
_WAITING = "runs/waiting"
_UNQUEUED = "runs/unqueued"
_INDEX = "runs/index"
_HISTORIES = "runs/histories"


class KeyContested(StoreUnavailable):
    """Another run has claimed the same key, so this node must not let this one begin."""


class Ticket(Struct, frozen=True, kw_only=True):
    record: RunRecord  # as it was at submission
    owner: Owner
    key: str | None = None  # hidden, and with its owner in it
    attempt: int = 0  # one more than the highest that the key had when this run looked
    fingerprint: str | None = None
    node: Member | None = None  # the only one that may begin it. Without one, it waits in Temporal
    unit: tuple[str, ...] | None = None
    deadline: float = 0  # of its wait in Temporal

    @property
    def run_id(self) -> str:
        return self.record.run_id

    def is_overdue(self, by_sec: float = 0) -> bool:
        return time.time() > self.deadline + by_sec


class Start(Struct, frozen=True):
    node: Member | None  # None if the run was ended before it began
    record: RunRecord
    result: bytes = b""  # of such a run, so that anyone can write its end


class End(Struct, frozen=True):
    record: RunRecord
    result: bytes  # as JSON
    last_seqs: tuple[int, ...] = ()  # of each part of the events
    frees_key: bool = False

    @classmethod
    def of(cls, record: RunRecord, outcome: Outcome, node: Member | None = None) -> "End":
        """The end of a run that no engine has ended."""
        record = structs.replace(record, status=outcome.status, reason=outcome.reason, finished_at=time.time())
        result = bare_result(record, outcome.envelope)
        result.node = node.name if node else None
        return cls(record, msgspec.json.encode(result))

    def decoded(self) -> RunResult:
        return decode_result(self.result)


class Marker(NamedTuple):
    """What an object's name says of a run."""

    name: str
    size: int
    tenant: str  # hidden
    moment: float  # of its creation
    deadline: int
    run_id: str


@dataclass(frozen=True)
class StoredRuns:
    bucket: Bucket

    def tenant(self, org_id: str) -> str:
        return self.bucket.key.name("tenant", org_id)

    def key_name(self, owner: Owner, key: str) -> str:
        return self.bucket.key.name("key", owner.org_id, owner.user_id, str(int(owner.party)), key)

    # Tickets and keys

    def ticket(self, run_id: str) -> Ticket | None:
        return self._read(_name(run_id, "ticket"), Ticket)

    def has_ticket(self, run_id: str) -> bool:
        return self.bucket.has(_name(run_id, "ticket"))

    def tickets(self, prefix: str) -> list[Ticket]:
        """The runs whose ids begin so. The prefix is any text that a caller has sent."""
        if not _PREFIX.fullmatch(prefix):
            return []
        ids = [prefix]
        if len(prefix) < RUN_ID_LENGTH:
            names = (_last_part(found.name) for found in self.bucket.list(f"runs/ids/{prefix[:3]}"))
            ids = [name[:RUN_ID_LENGTH] for name in names if name.startswith(prefix) and name.endswith(".ticket")]
        return [ticket for ticket in map(self.ticket, ids) if ticket]

    def holder_of(self, key: str) -> tuple[Ticket | None, int]:
        """Return the run that has a key, if one has, and the number of the next attempt."""
        names = self._objects_of_key(key)
        attempts = [int(part) for part in map(_last_part, names) if part.isdigit()]
        return self._first_holder(names), max(attempts, default=-1) + 1

    def _objects_of_key(self, key: str) -> list[str]:
        """Claims come before attempts, and the oldest first, since a run with a later claim has to give way."""
        found = list(self.bucket.list(f"runs/keys/{key}"))
        found.sort(key=lambda one: (not _last_part(one.name).startswith(CLAIM), one.written_at))
        return [one.name for one in found]

    def _first_holder(self, names: list[str]) -> Ticket | None:
        """Of the runs that have written these objects of a key, return the first that has not given it up."""
        for name in names:
            if _last_part(name).startswith(CLAIM):
                holder = self._unless_freed(_last_part(name).removeprefix(CLAIM))
            else:
                attempt = self._read(name, Ticket)
                holder = self._unless_freed(attempt.run_id) if attempt else None
            if holder:
                return holder
        return None

    def _unless_freed(self, run_id: str) -> Ticket | None:
        """Return a run's ticket, unless the run has given its key up or has been removed."""
        end = self.end(run_id)
        return None if end and end.frees_key else self.ticket(run_id)

    def enter(self, ticket: Ticket, history: str, request: bytes | None = None) -> Ticket:
        """Store a new run, and return its ticket; or that of another run, which has just taken the key.

        The key comes last, so whoever finds it finds the rest. Raises KeyContested if the run has to give way after
        others may have found it. The caller must then end it.
        """
        self.index(ticket, history)
        self.bucket.put(_name(ticket.run_id, "ticket"), msgpack.encode(ticket))
        if request is not None:
            self.bucket.put(self._request_name(ticket), request)
        if not ticket.key:
            return ticket
        other = self.bucket.create(_attempt_name(ticket), msgpack.encode(ticket))
        if other and (holder := self._unless_freed(msgpack.decode(other, type=Ticket).run_id)):
            self.bucket.delete(
                [self._request_name(ticket), _name(ticket.run_id, "ticket"), self._index_name(ticket, history)]
            )
            return holder
        self.bucket.put(_claim_name(ticket), b"")
        self._check_claim(ticket)
        return ticket

    def claim(self, ticket: Ticket) -> None:
        """Make sure that a run which another node has entered has its key, or raise KeyContested."""
        if not self.bucket.has(_claim_name(ticket)):  # Writing it again would make it seem younger than a rival's.
            self.bucket.put(_claim_name(ticket), b"")
        self._check_claim(ticket)

    def _check_claim(self, ticket: Ticket) -> None:
        assert ticket.key
        own = [_claim_name(ticket), _attempt_name(ticket)]
        others = [name for name in self._objects_of_key(ticket.key) if name not in own]
        if self._first_holder(others):
            raise KeyContested
        if others:  # Otherwise a key that is given up again and again would take ever longer to look up.
            self.bucket.delete(others)

    # The start and the end

    def start(self, run_id: str) -> Start | None:
        return self._read(_name(run_id, "start"), Start)

    def end(self, run_id: str) -> End | None:
        return self._read(_name(run_id, "end"), End)

    def write_start(self, ticket: Ticket, start: Start) -> Start:
        """Return the start that holds, which is the first. The request is no longer needed then."""
        first = self._create(_name(ticket.run_id, "start"), start)
        if not ticket.node:
            self.drop_request(ticket)
        return first

    def write_start_unless_removed(self, ticket: Ticket, start: Start) -> Start | None:
        """For a node where the run has waited. Meanwhile it may have run elsewhere, and been removed with its start.

        The ticket is removed before the start. So if the ticket is still there afterwards, no earlier start has gone.
        """
        first = self.write_start(ticket, start)
        if self.has_ticket(ticket.run_id):
            return first
        self.bucket.delete([_name(ticket.run_id, "start")])
        return None

    def write_end(self, end: End) -> End:
        """Return the end that holds, which is the first."""
        return self._create(_name(end.record.run_id, "end"), end)

    def end_unbegun(self, ticket: Ticket, end: End) -> End | None:
        """End a run so that it never begins. Return the end that holds, or None if the run has begun."""
        start = self.write_start(ticket, Start(None, end.record, end.result))
        return None if start.node else self.finish_unbegun(start)

    def finish_unbegun(self, start: Start) -> End:
        return self.write_end(End(start.record, start.result, frees_key=start.record.reason != "cancelled"))

    def write_events(self, run_id: str, part: int, events: list[Json]) -> None:
        self.bucket.put(_name(run_id, f"events-{part}"), msgspec.json.encode(events))

    def events(self, run_id: str, part: int) -> list[Json] | None:
        data = self.bucket.get(_name(run_id, f"events-{part}"))
        return None if data is None else msgspec.json.decode(data, type=list[Json])

    # Runs that wait

    def waiting(self) -> list[Marker]:
        return list(self._markers(_WAITING))

    def request(self, ticket: Ticket) -> bytes | None:
        return self.bucket.get(self._request_name(ticket))

    def drop_request(self, ticket: Ticket) -> None:
        self.bucket.delete([self._request_name(ticket)])

    def mark_unqueued(self, run_id: str) -> None:
        self.bucket.put(f"{_UNQUEUED}/{run_id}", b"")

    def mark_queued(self, run_id: str) -> None:
        self.bucket.delete([f"{_UNQUEUED}/{run_id}"])

    def unqueued(self) -> list[str]:
        return [_last_part(found.name) for found in self.bucket.list(_UNQUEUED)]

    # The index, and the steps of a removal

    def add_history(self, history: str) -> None:
        self.bucket.put(f"{_HISTORIES}/{history}", b"")

    def histories(self) -> set[str]:
        return {_last_part(found.name) for found in self.bucket.list(_HISTORIES)}

    def index(self, ticket: Ticket, history: str) -> None:
        self.bucket.put(self._index_name(ticket, history), b"")

    def indexed(self, history: str) -> list[Marker]:
        return list(self._markers(f"{_INDEX}/{history}"))

    def in_any_index(self) -> list[Marker]:
        return list(self._markers(_INDEX))

    def has_end(self, run_id: str) -> bool:
        return self.bucket.has(_name(run_id, "end"))

    def parts(self, run_id: str) -> list[str]:
        """The names of a run's ticket, start, events and end, as far as they exist."""
        return [found.name for found in self.bucket.list(f"runs/ids/{run_id[:3]}") if run_id in found.name]

    def drop_ticket(self, ticket: Ticket) -> None:
        """Make a run unknown. Its key goes too, since only the ticket leads to that."""
        self.bucket.delete([*self._own_objects_of_key(ticket), _name(ticket.run_id, "ticket")])
        if ticket.key:
            self.bucket.remove_if_empty(f"runs/keys/{ticket.key}")

    def _own_objects_of_key(self, ticket: Ticket) -> list[str]:
        if not ticket.key:
            return []
        has_attempt = self._read(_attempt_name(ticket), Ticket) == ticket
        return [_claim_name(ticket), _attempt_name(ticket)] if has_attempt else [_claim_name(ticket)]

    def _markers(self, folder: str) -> Iterator[Marker]:
        for found in self.bucket.list(folder):
            if parts := _MARKER.fullmatch(_last_part(found.name)):  # A shared folder can have files that aren't ours.
                tenant, ticks, deadline, run_id = parts.groups()
                yield Marker(found.name, found.size, tenant, int(ticks) / TICKS, int(deadline), run_id)

    def _marker(self, ticket: Ticket) -> str:
        ticks, deadline = int(ticket.record.created_at * TICKS), math.ceil(ticket.deadline)
        return f"{self.tenant(ticket.owner.org_id)}.{ticks}.{deadline}.{ticket.run_id}"

    def _request_name(self, ticket: Ticket) -> str:
        return f"{_WAITING}/{self._marker(ticket)}"

    def _index_name(self, ticket: Ticket, history: str) -> str:
        return f"{_INDEX}/{history}/{self._marker(ticket)}"

    def _read(self, name: str, kind: type[_T]) -> _T | None:
        data = self.bucket.get(name)
        return None if data is None else msgpack.decode(data, type=kind)

    def _create(self, name: str, value: _T) -> _T:
        other = self.bucket.create(name, msgpack.encode(value))
        return value if other is None else msgpack.decode(other, type=type(value))


def _name(run_id: str, part: str) -> str:
    return f"runs/ids/{run_id[:3]}/{run_id}.{part}"


def _attempt_name(ticket: Ticket) -> str:
    return f"runs/keys/{ticket.key}/{ticket.attempt}"


def _claim_name(ticket: Ticket) -> str:
    return f"runs/keys/{ticket.key}/{CLAIM}{ticket.run_id}"


def _last_part(name: str) -> str:
    return name.rpartition("/")[2]
