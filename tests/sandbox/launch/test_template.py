"""What a template does once, so that its sandboxes don't have to."""

import subprocess
import sys

import psutil
import pytest

from tests.lab import PATIENCE, ROOT, data, eventually, open_lab
from tests.processes import children_of

OWN_BYTES = """
    lines = open("/proc/self/smaps_rollup").read().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Private_Dirty:"))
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
    rehearsal.copied_pages(fork_init)
except EOFError:
    os.write(1, b"the template learnt nothing\\n")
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
