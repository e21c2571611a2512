"""The object store. Every object is encrypted, and bound to its name.

All methods block, so they belong on a thread or in a worker process. Names are not encrypted: whatever a tenant chose
goes into one through `ClusterKey.name`.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import NamedTuple

from obstore import exceptions
from obstore.store import LocalStore, ObjectStore, from_url

from runnerd.cluster.keys import ClusterKey, NotAuthentic

_REQUEST_SEC = 20
_RETRY_SEC = 2  # A caller that can wait longer tries again itself.
_MAX_CAUSE = 400

_calls: Counter[str] = Counter()
_counting = threading.Lock()


class StoreUnavailable(Exception):
    """The store didn't answer, refused, or gave damaged data. A write that ends so may still have taken place."""


class Unreadable(StoreUnavailable):
    """An object is damaged, or was written with another key."""


class Listed(NamedTuple):
    name: str
    size: int
    written_at: float  # by the store's clock


@dataclass(frozen=True)
class Bucket:
    """It can be pickled. Each process opens connections of its own, with the credentials in its environment."""

    url: str
    key: ClusterKey

    def get(self, name: str) -> bytes | None:
        sealed = self._get_sealed(name)
        return None if sealed is None else self._unseal(sealed, name)

    def has(self, name: str) -> bool:
        with self._store("head") as store, suppress(FileNotFoundError):
            store.head(name)
            return True
        return False

    def put(self, name: str, data: bytes) -> None:
        with self._store("put") as store:
            store.put(name, self.key.seal(data, name), use_multipart=False)

    def create(self, name: str, data: bytes) -> bytes | None:
        """Write an object only if there is none. Return None if this call wrote it, or else what is there."""
        sealed = self.key.seal(data, name)
        with self._store("create") as store, suppress(exceptions.AlreadyExistsError):
            store.put(name, sealed, mode="create", use_multipart=False)
            return None
        found = self._get_sealed(name)
        if found is None:
            raise StoreUnavailable(f"{name} was being written or removed by another node")
        # A request whose answer was lost is sent again, and then meets its own object.
        return None if found == sealed else self._unseal(found, name)

    def delete(self, names: Sequence[str]) -> None:
        with self._store("delete") as store:
            if not isinstance(store, LocalStore):
                store.delete(names)
                return
            for name in names:  # A folder reports a missing object, and would then leave the rest.
                with suppress(FileNotFoundError):
                    store.delete(name)

    def remove_if_empty(self, folder: str) -> None:
        """A store that is a shared folder keeps a folder whose objects are gone. No other kind of store has folders."""
        store = _opened(self.url)
        if isinstance(store, LocalStore) and store.prefix:
            with suppress(OSError):
                (store.prefix / folder).rmdir()

    def list(self, folder: str, after: str | None = None) -> Iterator[Listed]:
        """Yield all objects beneath a folder whose names sort after `after`. Not every store gives them in order."""
        with self._store("list") as store:
            for batch in store.list(folder, offset=after, chunk_size=1000):
                for found in batch:
                    # A shared folder can have files of its own, such as the `.nfs…` of one that was deleted while open.
                    if not os.path.basename(found["path"]).startswith("."):
                        yield Listed(found["path"], found["size"], found["last_modified"].timestamp())

    def _get_sealed(self, name: str) -> bytes | None:
        with self._store("get") as store, suppress(FileNotFoundError):
            return store.get(name).bytes().to_bytes()
        return None

    def _unseal(self, sealed: bytes, name: str) -> bytes:
        try:
            return self.key.unseal(sealed, name)
        except NotAuthentic as error:
            raise Unreadable(str(error)) from None

    @contextmanager
    def _store(self, kind: str) -> Iterator[ObjectStore]:
        with _counting:
            _calls[kind] += 1
        try:
            yield _opened(self.url)
        except (exceptions.BaseError, OSError) as error:
            raise StoreUnavailable(str(error).partition("\n")[0][:_MAX_CAUSE]) from None


def store_calls() -> dict[str, int]:
    """How many calls this process has made, by kind."""
    with _counting:
        return dict(_calls)


@cache
def _opened(url: str) -> ObjectStore:
    if url.startswith("file:"):
        return LocalStore.from_url(url, automatic_cleanup=False, mkdir=True)
    allow_http = os.environ.get("AWS_ALLOW_HTTP", "").lower() == "true"  # Giving any option hides this variable.
    return from_url(
        url,
        client_options={"timeout": timedelta(seconds=_REQUEST_SEC), "allow_http": allow_http},
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=_RETRY_SEC)},
    )
