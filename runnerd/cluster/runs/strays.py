"""Finds what the store has of runs that are not in its index, and that neither pruning nor `orgs.remove` would see.

A node that was paused can write a result or a key's objects after their run has been removed. A removal can also come
between a new run's entry in the index and its ticket.
"""

from collections import defaultdict

from runnerd.cluster.runs.stored import CLAIM, RUN_ID_LENGTH, StoredRuns

_NO_HISTORY = "none"  # No node has this name for its history, so no listing reads this part of the index.


def collect(stored: StoredRuns) -> None:
    """Index such a run if it has a ticket, and else delete what is left of it. It blocks."""
    parts_of_runs = defaultdict(list)
    for found in stored.bucket.list("runs/ids"):
        parts_of_runs[found.name.rpartition("/")[2][:RUN_ID_LENGTH]].append(found.name)
    indexed = {marker.run_id for marker in stored.in_any_index()}
    for run_id in parts_of_runs.keys() - indexed:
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
        if stored.holder_of(key)[0] is None:
            stored.bucket.delete(names)
            stored.bucket.remove_if_empty(f"runs/keys/{key}")
