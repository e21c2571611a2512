"""What a template does once, so that its sandboxes don't have to."""

import subprocess
import sys

import psutil
import pytest

from tests.gated import logged
from tests.lab import PATIENCE, ROOT, data, eventually, open_lab
from tests.processes import children_of
from tests.sandbox.patched_guest import profile_with_patch

OWN_BYTES = """
    lines = open("/proc/self/smaps_rollup").read().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Private_Dirty:"))
"""
SMALL_SCRIPT = """
import argparse, csv, json, pathlib
argparse.ArgumentParser().parse_args()
lines = pathlib.Path("/proc/self/smaps_rollup").read_text().splitlines()
print(json.dumps({"own": next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Private_Dirty:"))}))
"""
# The rehearsal's process ends as soon as it has forked. What stands for init waits as init does, for its order.
DIES_EARLY = """
import os, sys
from runnerd.guest.privileged import rehearsal

def fork_init(fds, to_close):
    if os.fork():
        os.kill(os.getpid(), 9)
    for fd in to_close:
        os.close(fd)
    os.write(1, b"init got %d bytes\\n" % len(os.read(fds[0], 1)))
    os._exit(0)

try:
    rehearsal.of_a_handler(fork_init)
except EOFError:
    os.write(1, b"the template learnt nothing\\n")
"""
NO_REHEARSAL = """
from _runnerd.privileged import rehearsal

def refuse(fork_init):
    raise OSError("no fork today")

rehearsal.of_a_handler = refuse
"""
# It prints the most memory that 1,000 new names take, for tables that were filled to different levels.
NEW_NAMES = """
import os, sys, tracemalloc
from runnerd.guest.privileged import pages

for level in range(0, 12_000, 1000):
    if os.fork() == 0:
        for number in range(level):
            sys.intern(f"old {number}")
        pages.make_room_for_names()
        tracemalloc.start()
        for number in range(1000):
            sys.intern(f"new {number}")
        print(tracemalloc.get_traced_memory()[1], flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.fixture
def warm(lab):
    return lab.using("warm")


def is_a_waiting_worker(process):
    try:
        with open(f"/proc/{process.pid}/status") as status:
            pids = next(line for line in status if line.startswith("NSpid:")).split()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return pids[-1] == "2" and process.status() == psutil.STATUS_SLEEPING


def test_a_waiting_worker_has_copied_nearly_all_that_a_small_handler_writes_to():
    with open_lab() as lab:
        in_a_run = min(data(lab.using("warm").python(OWN_BYTES)) for _ in range(3))

        def is_true_of_one():
            workers = children_of(lab.daemon.process.pid, is_a_waiting_worker, recursive=True)
            return len(workers) == 3 and [worker.memory_full_info().uss > 0.75 * in_a_run for worker in workers]

        assert any(eventually(is_true_of_one))


def test_a_package_templates_waiting_worker_has_copied_most_of_what_a_small_script_writes_to():
    with open_lab() as lab:
        name = lab.program(SMALL_SCRIPT, "main.py")
        lab.run(name)
        eventually(lambda: lab.client.status().templates)
        in_a_run = min(data(lab.run(name))["own"] for _ in range(3))

        def is_true_of_one():
            workers = children_of(lab.daemon.process.pid, is_a_waiting_worker, recursive=True)
            workers = [worker for worker in workers if "preloader" in " ".join(worker.cmdline())]
            return len(workers) == 3 and [worker.memory_full_info().uss > 0.8 * in_a_run for worker in workers]

        assert any(eventually(is_true_of_one))
        assert not logged(lab, "rehearsal_failed")


def test_a_failed_rehearsal_is_logged_and_costs_init_only_its_early_copies(tmp_path):
    odd = profile_with_patch(tmp_path, NO_REHEARSAL)
    with open_lab({"odd": odd}) as lab:
        result = lab.python("return 1", profile="odd")
        assert (data(result), result.launcher) == (1, "warm")
        assert [line["error"] for line in eventually(lambda: logged(lab, "rehearsal_failed"))] == ["no fork today"]

        def waiting_inits():
            workers = children_of(lab.daemon.process.pid, is_a_waiting_worker, recursive=True)
            return len(workers) == 6 and [worker.parent() for worker in workers]

        def own_bytes(*, is_odd):
            inits = [init for init in eventually(waiting_inits) if (odd["python"] in init.cmdline()) == is_odd]
            return max(init.memory_full_info().uss for init in inits)

        assert eventually(lambda: own_bytes(is_odd=False) > 1.15 * own_bytes(is_odd=True))


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="Python 3.12 never frees an interned name")
def test_a_childs_new_names_do_not_make_python_rebuild_its_table_of_them():
    done = subprocess.run([sys.executable, "-c", NEW_NAMES], cwd=ROOT, capture_output=True, timeout=PATIENCE)
    peaks = [int(word) for word in done.stdout.split()]
    assert len(peaks) == 12 and max(peaks) < 100_000  # A new table takes several times that.


def test_a_handlers_new_objects_of_one_size_lie_together(warm):
    sizes = list(range(16, 480, 16))
    body = "return len({id(one) // 4096 for one in [bytes(size) for size in input['sizes'] for _ in range(8)]})"
    assert data(warm.python(body, input={"sizes": sizes})) < 1.4 * len(sizes)  # With gaps, it is about twice as many.


def test_a_rehearsal_whose_process_is_killed_holds_up_neither_the_template_nor_init():
    done = subprocess.run([sys.executable, "-c", DIES_EARLY], cwd=ROOT, capture_output=True, timeout=PATIENCE)
    assert sorted(done.stdout.splitlines()) == [b"init got 0 bytes", b"the template learnt nothing"]


def test_a_forked_init_has_a_seccomp_filter_too(warm):
    body = "return dict(line.split(':\\t') for line in open('/proc/1/status').read().splitlines())['Seccomp']"
    assert data(warm.python(body)) == "2"
