"""Real servers and nodes on loopback. A test that uses one of these fixtures is marked `slow`."""

import pytest

from benchmarks.cluster.nodes import open_cluster
from benchmarks.cluster.servers import S3, Temporal
from runnerd.cluster.bucket import Bucket
from runnerd.cluster.keys import ClusterKey
from tests.lab import ROOT

# Short, so that a node's death is soon noticed, but long enough for a busy machine.
LEASE_SEC = 5


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    """Each cluster gets a namespace of its own in it. A test that stops it starts it again."""
    with Temporal(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def cluster_options():
    """The keywords of `open_cluster`. A file that wants others has its own fixture of this name."""
    return {}


@pytest.fixture(scope="module")
def shared_cluster(temporal, cluster_options):
    defaults = {"count": 3, "lease_sec": LEASE_SEC, "skills": [ROOT / "skills"], "drain_sec": 0}
    with open_cluster(temporal, **defaults | cluster_options) as opened:
        yield opened
        errors = [error for node in opened for error in node.errors()]
        assert not errors, "\n".join(errors)


@pytest.fixture
def cluster(shared_cluster):
    """One cluster for the file, with a folder as its store. Nodes that an earlier test killed or paused are back."""
    for node in shared_cluster:
        node.resume()
    shared_cluster.start()
    return shared_cluster


@pytest.fixture
def bucket(cluster):
    return Bucket(cluster.store, ClusterKey.from_file(cluster.key_file))
