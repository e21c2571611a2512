import json
import os
import socket
import subprocess
import sys

import httpx
import pytest

from tests.lab import PATIENCE, ROOT, sleeping, unique_sleep


@pytest.fixture(scope="module")
def browser(lab):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        argv = [sys.executable, "-m", "uvicorn", "examples.fastapi_host:app", "--fd", str(listener.fileno())]
        environ = os.environ | {"RUNNERD_SOCKET": str(lab.daemon.socket)}
        url, headers = f"http://127.0.0.1:{listener.getsockname()[1]}", {"authorization": "Bearer demo"}
        with (
            subprocess.Popen(argv, cwd=ROOT, env=environ, pass_fds=[listener.fileno()]) as host,
            httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False) as client,
        ):
            try:
                yield client
            finally:
                host.kill()


def test_it_relays_events_and_serves_its_skill_to_the_one_who_is_signed_in(browser):
    response = browser.post("/skills/expense_notice", json={"amount": 20})
    events = [[line.partition(": ")[2] for line in block.split("\n")] for block in response.text.split("\n\n")[:-1]]
    assert response.headers["content-type"].startswith("text/event-stream")
    assert [kind for kind, _ in events] == ["started", "started", "progress", "result"]
    assert json.loads(events[-1][1])["data"] == {"approved": 20, "by": "Ada"}
    assert browser.get("/messages").json() == ["You approved 20."]
    assert browser.post("/skills/word_count", json={}, headers={"authorization": "other"}).status_code == 401


def test_a_browser_that_leaves_cancels_the_run(lab, browser):
    name = lab.program(f"echo up; sleep {(seconds := unique_sleep())}")
    with browser.stream("POST", f"/skills/{name}", json={}) as response:
        assert "event: stdout" in response.iter_lines()
    assert lab.client.get_run(lab.client.list_runs(skill=name).runs[0].run_id, wait=True).reason == "cancelled"
    assert not sleeping(seconds)
