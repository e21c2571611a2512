"""Searches all that Temporal and the store hold for anything that a tenant chose. Everything here blocks."""

import asyncio
import base64
from collections.abc import Iterable, Iterator

from temporalio.client import Client

from benchmarks.cluster.nodes import Cluster


def readable(cluster: Cluster, words: Iterable[str]) -> tuple[int, list[str]]:
    """Return how many places were searched, and each that has one of the words."""
    places = [*asyncio.run(_histories(cluster)), *_database(cluster), *_objects(cluster)]
    return len(places), _search(places, words)


def readable_in_request(cluster: Cluster, run_id: str, words: Iterable[str]) -> list[str] | None:
    """Search the request of a run that waits. Return None if it is gone, as it is once the run has begun."""
    places = [(place, data) for place, data in _objects(cluster, "runs/waiting") if run_id in place]
    return _search(places, words) if places else None


def _search(places: Iterable[tuple[str, bytes]], words: Iterable[str]) -> list[str]:
    spellings = {spelling: word for word in words for spelling in spellings_of(word)}
    return sorted(
        {f"{place} has {word}" for place, data in places for spelling, word in spellings.items() if spelling in data}
    )


def spellings_of(word: str) -> list[bytes]:
    """Return the word as it is, in hex, and in base64 at each of the three offsets at which it can stand."""
    plain = word.encode()
    whole_groups = [plain[skip:][: (len(plain) - skip) // 3 * 3] for skip in range(3)]
    return [plain, plain.hex().encode(), *map(base64.b64encode, whole_groups)]


async def _histories(cluster: Cluster) -> list[tuple[str, bytes]]:
    client = await Client.connect(cluster.temporal.address, namespace=cluster.namespace)
    found = []
    async for listed in client.list_workflows():
        history = await client.get_workflow_handle(listed.id, run_id=listed.run_id).fetch_history()
        messages = [listed.raw_info, *history.events]
        found.append((f"the history of {listed.id}", b"".join(message.SerializeToString() for message in messages)))
    return found


def _database(cluster: Cluster) -> Iterator[tuple[str, bytes]]:
    database = cluster.temporal.database
    for file in (*database.parent.glob(f"{database.name}*"), cluster.temporal.log):
        yield f"Temporal's {file.name}", file.read_bytes()


def _objects(cluster: Cluster, folder: str | None = None) -> Iterator[tuple[str, bytes]]:
    store = cluster.open_store()
    for listed in store.list(folder).collect():
        try:
            content = store.get(listed["path"]).bytes().to_bytes()
        except FileNotFoundError:  # It has been removed meanwhile.
            continue
        yield f"the object {listed['path']}", listed["path"].encode() + content
