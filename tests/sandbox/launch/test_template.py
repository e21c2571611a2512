"""What a template does once, so that its sandboxes don't have to."""

import psutil

from tests.lab import data, eventually, open_lab

OWN_BYTES = """
    lines = open("/proc/self/smaps_rollup").read().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Private_Dirty:"))
"""


def waiting_workers(lab):
    """Each is pid 2 of a namespace inside the template's."""
    found = []
    for process in psutil.Process(lab.daemon.process.pid).children(recursive=True):
        try:
            with open(f"/proc/{process.pid}/status") as status:
                pids = next(line for line in status if line.startswith("NSpid:")).split()
        except (FileNotFoundError, ProcessLookupError):
            continue
        if pids[-1] == "2" and process.status() == psutil.STATUS_SLEEPING:
            found.append(process)
    return found


def test_a_waiting_worker_has_copied_nearly_all_that_a_small_handler_writes_to():
    with open_lab() as lab:
        in_a_run = min(data(lab.using("warm").python(OWN_BYTES)) for _ in range(3))
        workers = eventually(lambda: len(found := waiting_workers(lab)) == 3 and found)
        assert max(worker.memory_full_info().uss for worker in workers) > 0.75 * in_a_run


def test_a_forked_init_has_a_seccomp_filter_too(lab):
    body = "return dict(line.split(':\\t') for line in open('/proc/1/status').read().splitlines())['Seccomp']"
    assert data(lab.using("warm").python(body)) == "2"
