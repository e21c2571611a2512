"""The trial's audit must pass a sound cluster, and catch each fault that is planted in it afterwards."""

import base64
import copy
import subprocess

import msgspec
import pytest
import trio

from benchmarks.cluster.trial import secrecy
from benchmarks.cluster.trial.audit import Audit
from benchmarks.cluster.trial.phases import CONFIG, Plan, Trial
from benchmarks.cluster.trial.rules import Rule
from tests.lab import eventually


@pytest.mark.parametrize("before", [b"", b"x", b"xy"])
def test_a_word_is_found_in_base64_at_any_offset(before):
    encoded = base64.b64encode(before + b"private0123456789ab" + b"tail")
    assert any(spelling in encoded for spelling in secrecy.spellings_of("private0123456789ab"))


@pytest.fixture(scope="module")
def cluster_options():
    return {**CONFIG, "count": 2, "lease_sec": 15}


@pytest.fixture(scope="module")
def loaded(shared_cluster):
    """A trial whose load, one order of each kind, has passed the audit."""
    shared_cluster.wait_until_joined()
    trial = Trial(Plan(runs=0, clients=0, faults=()), shared_cluster, None)
    trio.run(trial.load)
    trio.run(trial.check)
    trial.conclude()
    assert not trial.ledger.findings.broken
    yield trial
    trio.run(trial.balancer.aclose)


class Scene:
    """A copy of the ledger, with an audit that doesn't wait for nodes to catch up."""

    def __init__(self, trial):
        self.cluster = trial.cluster
        self.client = trial.cluster["a"].client
        self.ledger = copy.deepcopy(trial.ledger)
        self.audit = Audit(trial.balancer, self.ledger, catch_up_sec=0)

    def order(self, kind):
        return next(order for order in self.ledger.orders if order.kind == kind)

    def broken(self, check=None):
        if check:
            trio.run(check)
        return set(self.ledger.findings.broken)


@pytest.fixture
def scene(loaded):
    return Scene(loaded)


@pytest.mark.slow
class TestPlanted:
    def test_a_lost_result(self, scene):
        scene.order("detached").run_id = "0" * 24
        assert scene.broken(scene.audit.results) == {Rule.RESULTS}

    def test_a_changed_result(self, scene):
        order = scene.order("detached")
        order.result = msgspec.structs.replace(order.result, exit_code=7)
        assert scene.broken(scene.audit.results) == {Rule.RESULTS}

    @pytest.mark.parametrize(("stdout", "rule"), [("", Rule.RESULTS), ("homeless {token}", Rule.FILES)])
    def test_lost_output_or_a_lost_home(self, scene, stdout, rule):
        order = scene.order("plain")
        result, order.result = order.result, None
        scene.ledger.witness(order, msgspec.structs.replace(result, stdout=stdout.format(token=order.token)))
        assert scene.broken() == {rule}

    def test_a_detached_run_that_a_failure_cancelled(self, scene):
        order = scene.order("detached")
        order.amid_faults = True
        order.result = msgspec.structs.replace(order.result, status="killed", reason="cancelled")
        scene.audit.executions_and_endings()
        assert scene.broken() == {Rule.ENDING}

    def test_another_callers_result(self, scene):
        scene.ledger.witness(scene.order("plain"), scene.order("keyed").result)
        assert Rule.CALLER in scene.broken()

    def test_a_revoked_token_that_is_accepted(self, scene):
        scene.ledger.tokens[scene.client.create_token("planted", host=True).secret] = False
        assert scene.broken(scene.audit.shared) == {Rule.SHARED}

    def test_a_lost_skill(self, scene):
        context, _ = next(iter(scene.ledger.published.values()))
        assert scene.client.remove_skill(f"skill_{scene.ledger.marker}", "user", context=context)
        assert scene.broken(scene.audit.shared) == {Rule.SHARED}

    def test_a_run_that_usage_lacks(self, scene):
        scene.ledger.orders.append(scene.order("plain"))
        assert scene.broken(scene.audit.usage) == {Rule.USAGE}

    def test_a_process_left_over(self, scene):
        with subprocess.Popen([scene.ledger.marker, "60"], executable="sleep") as process:
            broken = scene.broken(scene.audit.rest)
            process.kill()
        assert broken == {Rule.LEFTOVERS}

    def test_an_older_file_in_place_of_a_newer(self, scene):
        workspace = scene.order("plain").workspace
        workspace.files["contested"] = b"newer"
        scene.client.write_file(workspace.context, "contested", b"older")
        assert scene.broken(scene.audit.files) == {Rule.FENCE}

    def test_a_run_that_began_twice_though_nobody_saw_it(self, scene):
        scene.client.run("trial_act", **scene.ledger.options(scene.order("plain")))
        trio.run(scene.audit.files)
        scene.audit.executions_and_endings()
        assert scene.broken() == {Rule.ONCE}

    def test_a_key_with_two_runs(self, scene):
        order = scene.order("keyed")
        options = scene.ledger.options(order) | {"idempotency_key": "as if it had been forgotten"}
        scene.ledger.witness(order, scene.client.run("trial_act", **options))
        assert Rule.KEYS in scene.broken()

    def test_a_lost_file(self, scene):
        assert scene.client.remove_file(scene.order("plain").context, "journal")
        assert scene.broken(scene.audit.files) == {Rule.FILES}

    def test_a_secret_in_the_store_and_in_temporal(self, scene):
        cluster, marker = scene.cluster, scene.ledger.marker
        cluster.open_store().put("planted", marker.encode())
        workflow = ["--type=planted", "--workflow-id=planted", "--task-queue=planted", f'--input="{marker}"']
        cluster.temporal.command("workflow", "start", f"--namespace={cluster.namespace}", *workflow)
        places = eventually(lambda: "history" in (found := str(secrecy.readable(cluster, [marker]))) and found)
        assert "the history of planted" in places and "the object planted" in places and "temporal.db" in places

    def test_a_secret_in_the_request_of_a_run_that_waits(self, scene):
        cluster, marker, name = scene.cluster, scene.ledger.marker, "runs/waiting/tenant.0.9999999999.planted"
        assert secrecy.readable_in_request(cluster, "planted", [marker]) is None
        cluster.open_store().put(name, marker.encode())
        assert secrecy.readable_in_request(cluster, "planted", [marker]) == [f"the object {name} has {marker}"]
        cluster.open_store().delete(name)
