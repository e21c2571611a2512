"""Takes runs out of the store: old ones, a tenant's, and strays. All functions block, and raise StoreUnavailable.

A prune passes over a run whose ticket, attempt or end is damaged, so that it holds up no other.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from runnerd.cluster.bucket import Unreadable
from runnerd.cluster.runs.stored import CLAIM, RUN_ID_LENGTH, Marker, StoredRuns, Ticket
from runnerd.config.settings import DAY

_ENTERING_SEC = DAY  # Until then, a run that is in the index and has no ticket may be about to get one.
_NO_HISTORY = "none"  # No node has this name for its history, so no listing reads this part of the index.


def prune(stored: StoredRuns, finished_before: float, dry_run: bool = False) -> int:
    """Remove the runs that ended before then, with their keys. Return how many."""

    def is_old(marker: Marker) -> bool:
        if marker.moment >= finished_before:
            return False
        try:
            end = stored.end(marker.run_id)
        except Unreadable:
            return False
        if end:
            return (end.record.finished_at or 0) < finished_before
        return marker.moment < time.time() - _ENTERING_SEC and not stored.has_ticket(marker.run_id)

    due = _names_in_index(stored, is_old)
    if dry_run:
        return len(due)
    removed = 0
    for run_id, in_index in due.items():
        with suppress(Unreadable):
            _remove_run(stored, run_id, in_index, also_unfinished=False)
            removed += 1
    return removed


def unfinished_before(stored: StoredRuns, moment: float) -> list[Ticket]:
    ids = {marker.run_id for marker in stored.in_any_index() if marker.moment < moment}
    tickets = []
    for run_id in ids:
        with suppress(Unreadable):
            if not stored.has_end(run_id) and (ticket := stored.ticket(run_id)):
                tickets.append(ticket)
    return tickets


def remove_org(stored: StoredRuns, org_id: str, dry_run: bool = False) -> int:
    """Remove all of a tenant's runs, keys and waiting requests. Return how many runs.

    A run that is going may still write its end. So call this, stop the tenant's runs, and call it again.
    """
    tenant = stored.tenant(org_id)
    if not dry_run and (waiting := [marker.name for marker in stored.waiting() if marker.tenant == tenant]):
        stored.bucket.delete(waiting)
    due = _names_in_index(stored, lambda marker: marker.tenant == tenant)
    if not dry_run:
        for run_id, in_index in due.items():
            _remove_run(stored, run_id, in_index, also_unfinished=True)
    return len(due)


def _names_in_index(stored: StoredRuns, is_due: Callable[[Marker], bool]) -> dict[str, list[str]]:
    """Return the names that the index has for each run that is due, by the run's id."""
    due: dict[str, list[str]] = {}
    for marker in filter(is_due, stored.in_any_index()):
        due.setdefault(marker.run_id, []).append(marker.name)
    return due


def _remove_run(stored: StoredRuns, run_id: str, in_index: list[str], *, also_unfinished: bool) -> None:
    """The ticket goes before the other parts. The index goes last, so a second try finds the rest.

    Only the parts that are listed here are deleted, so a run that is entered meanwhile loses just its place in the
    index, which `collect_strays` gives back.
    """
    parts = stored.parts(run_id)
    ticket = stored.ticket(run_id)
    may_write_more = ticket is not None and not any(name.endswith(".end") for name in parts)
    if may_write_more and not also_unfinished:
        return
    if ticket:
        stored.drop_ticket(ticket)
    if rest := parts if may_write_more else parts + in_index:
        stored.bucket.delete(rest)


def collect_strays(stored: StoredRuns) -> None:
    """Find the runs that are not in the index. Index each that has a ticket, and delete what is left of the others.

    A node that was paused can write a result or a key's objects after their run has been removed. A removal can also
    come between a new run's entry in the index and its ticket.
    """
    parts_of_runs = defaultdict(list)
    for found in stored.bucket.list("runs/ids"):
        parts_of_runs[found.name.rpartition("/")[2][:RUN_ID_LENGTH]].append(found.name)
    indexed = {marker.run_id for marker in stored.in_any_index()}
    for run_id in parts_of_runs.keys() - indexed:
        with suppress(Unreadable):
            if ticket := stored.ticket(run_id):
                stored.index(ticket, _NO_HISTORY)
            else:  # The ticket is written before the other parts, so it has been removed.
                stored.bucket.delete([name for name in parts_of_runs[run_id] if not name.endswith(".ticket")])
    _remove_unused_keys(stored, indexed)


def _remove_unused_keys(stored: StoredRuns, indexed: set[str]) -> None:
    objects_of_keys = defaultdict(list)
    for found in stored.bucket.list("runs/keys"):
        objects_of_keys[found.name.split("/")[-2]].append(found.name)
    for key, names in objects_of_keys.items():
        if any(name.rpartition(f"/{CLAIM}")[2] in indexed for name in names):  # as for most keys
            continue
        with suppress(Unreadable):
            if stored.holder_of(key)[0] is None:
                stored.bucket.delete(names)
                stored.bucket.remove_if_empty(f"runs/keys/{key}")
