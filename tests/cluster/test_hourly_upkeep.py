"""What nodes do by themselves about once an hour, here every few seconds."""

import pytest

from runnerd.config.settings import DAY
from tests.cluster.test_shared import count_words, is_honoured, runs_of, version_on
from tests.lab import eventually, write
from tests.service.test_publishing import put

pytestmark = pytest.mark.slow

# Python imports this as it starts.
SITE = """
import sys
if "serve" in sys.orig_argv:
    from runnerd.cluster.runs import upkeep
    from runnerd.cluster.shared import log
    upkeep._PRUNE_SEC = 2
    log.GRACE_SEC = 6
    log._LATELY_SEC = 1
"""


@pytest.fixture(scope="module")
def cluster_options(tmp_path_factory):
    site = write(tmp_path_factory.mktemp("site"), {"sitecustomize.py": SITE})
    return {"count": 2, "keep_runs_days": 5 / DAY, "environ": {"PYTHONPATH": str(site)}}


def test_an_old_run_leaves_the_store_with_its_key(cluster, bucket):
    def run():
        return cluster["a"].client.run("word_count", input={"text": "a"}, idempotency_key="key")

    first = run()
    bucket.put(f"runs/ids/abc/{'abc' * 8}.end", b"what a paused node wrote after its run had been removed")
    eventually(lambda: not [one for folder in ("ids", "keys", "index") for one in bucket.list(f"runs/{folder}")])
    second = run()
    assert (second.status, second.run_id != first.run_id) == ("ok", True)


def test_the_logs_are_compacted_and_a_new_node_learns_all_from_their_checkpoints(cluster, bucket):
    a, b = cluster
    context = {"org_id": "acme"}
    kept, revoked = (a.client.create_token(name, org_id="acme").secret for name in ("kept", "revoked"))
    b.client.revoke_token("revoked")
    put(b.client, "counter", 1, context=context)
    for node in cluster:
        count_words(node, **context)
    assert runs_of(a, "acme") == runs_of(b, "acme") == 2
    eventually(lambda: not [one for one in bucket.list("") if "/entries/" in one.name])
    assert len({one.name.split("/")[0] for one in bucket.list("") if "/checkpoints/" in one.name}) == 3

    new = cluster.add()
    new.start()
    assert runs_of(new, "acme") == 2
    assert (is_honoured(new, kept), is_honoured(new, revoked)) == (True, False)
    assert version_on(new, "counter", context) == 1
