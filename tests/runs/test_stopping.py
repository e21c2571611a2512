import pytest

from runnerd import RpcError
from tests.lab import Wire, data, ending, eventually, finished, open_lab, sleeping, unique_sleep

WAITS = "print('up'); await ctx['abort_signal'].wait(); print('told')"


def test_a_cancelled_handler_is_told_first(jail):
    with jail.running(jail.handler(WAITS)) as stream:
        assert jail.client.cancel(stream.run_id[:6]) is True
        result = finished(stream)
    assert (*ending(result), result.stdout) == ("killed", "cancelled", "up\ntold\n")
    assert jail.client.cancel(result.run_id) is False


def test_a_cancelled_program_gets_sigterm_and_is_killed_if_it_stays(jail):
    seconds = unique_sleep()
    source = f"trap 'echo told' TERM; (trap '' TERM; echo up; setsid sleep {seconds}) & wait; wait"
    with jail.running(jail.program(source)) as stream:
        stream.cancel()
        result = finished(stream)
    assert (*ending(result), result.stdout) == ("killed", "cancelled", "up\ntold\n")
    assert not sleeping(seconds)


def test_cancel_sees_only_the_runs_of_the_given_context(lab):
    with lab.running(lab.handler(WAITS), context={"org_id": "a", "user_id": "u"}) as stream:
        for run_id, context in [
            (stream.run_id, {"org_id": "b", "user_id": "u"}),
            (stream.run_id[:5], None),
            ("z" * 8, None),
        ]:
            with pytest.raises(RpcError) as caught:
                lab.client.cancel(run_id, context=context)
            assert caught.value.code == -32001
        assert lab.client.cancel(stream.run_id, context={"org_id": "a", "user_id": "u"})


def test_a_client_that_vanishes_takes_its_runs_along(jail):
    seconds = unique_sleep()
    with jail.running(jail.program(f"echo up; sleep {seconds}")) as stream:
        eventually(lambda: sleeping(seconds))
    logged = eventually(lambda: [line for line in jail.daemon.log() if line.get("run_id") == stream.run_id])
    assert [line["reason"] for line in logged] == ["cancelled"]
    assert not sleeping(seconds)


def test_a_run_outlives_the_ten_seconds_after_which_idle_threads_exit(launcher):
    with open_lab() as idle:
        assert data(idle.using(launcher).python("time.sleep(12); return 'awake'")) == "awake"


def test_runs_past_the_cap_wait_their_turn_or_are_busy():
    with open_lab(max_concurrent=1, max_queued=2) as lab, Wire(lab) as wire:
        quick = lab.handler("return 1")
        with lab.running(lab.handler(WAITS)) as first:
            assert ending(lab.run(quick, limits={"queue_sec": 0.05})) == ("rejected", "busy")
            queued = []
            for number in (1, 2):
                wire.call("run", number, skill=quick)
                queued.append(wire.read()["params"])
            assert [event["type"] for event in queued] == ["queued", "queued"]
            assert (lab.client.status().running, lab.client.status().queued) == (1, 2)
            assert ending(lab.run(quick)) == ("rejected", "busy")
            lab.client.cancel(queued[0]["run_id"])
            assert wire.answer()["result"]["reason"] == "cancelled"
            first.cancel()
            result = wire.answer()["result"]
        assert result["status"] == "ok"
        assert result["usage"]["queued_ms"] > 0
