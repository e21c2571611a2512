"""The container's seccomp profile, loaded without an engine. `make test-container` tries it with real ones."""

import json
import subprocess
import sys

import pytest

from runnerd.sandbox import seccomp
from tests.lab import ROOT, data, open_lab

FILE = ROOT / "container/seccomp.json"
RULES = json.loads(FILE.read_text())["syscalls"]
ALLOWED = {name for rule in RULES if rule["action"] == "SCMP_ACT_ALLOW" for name in rule["names"]}
UNDER_PROFILE = [sys.executable, str(ROOT / "tests/under_profile.py"), str(FILE)]


@pytest.fixture(scope="module")
def lab():
    with open_lab(prefix=UNDER_PROFILE) as opened:
        yield opened


def test_it_allows_all_that_a_skill_or_a_template_may_call():
    groups = seccomp.ALLOWED | seccomp.ALLOWED_IN_A_CGROUP | seccomp.FOR_TEMPLATES
    assert {name for names in groups.values() for name in names.split()} <= ALLOWED


def test_it_leaves_out_what_no_sandbox_needs_and_gives_a_reason_for_the_rest():
    assert not ALLOWED & {"bpf", "chroot", "io_uring_setup", "keyctl", "perf_event_open", "ptrace", "userfaultfd"}
    assert all(rule["comment"] for rule in RULES)


def test_it_refuses_other_kinds_of_socket():
    device_events = 15  # a kind of netlink socket that needs no privilege
    source = f"import socket; socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, {device_events})"
    done = subprocess.run([*UNDER_PROFILE, sys.executable, "-c", source], capture_output=True, text=True)
    assert "Function not implemented" in done.stderr


def test_a_skill_with_threads_processes_and_sockets_runs_under_it(jail):
    body = """
        server = socket.create_server(("127.0.0.1", 0))
        await asyncio.to_thread(socket.create_connection, server.getsockname())
        shutil.copy2("/usr/bin/true", "/tmp/copy")
        return subprocess.run("/tmp/copy && echo ran | gzip | zcat", shell=True, capture_output=True, text=True).stdout
    """
    assert data(jail.python(body, top="import asyncio, shutil, socket, subprocess")) == "ran\n"


def test_a_kept_sandbox_works_under_it(lab):
    with lab.client.sandbox(context=lab.workspace()[0]) as box:
        assert box.exec("echo kept > note").status == "ok"
        assert box.read("/workspace/note") == b"kept\n"
