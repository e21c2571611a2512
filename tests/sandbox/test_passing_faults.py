"""A fault that passes costs at most the run that met it, which may be tried again."""

import resource
import shutil
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest
import trio

from runnerd import DaemonUnavailable, RpcError, beneath
from runnerd.guest import kernel
from runnerd.sandbox.confinement import Confinement
from runnerd.sandbox.sandbox import Sandbox
from tests.gated import Gate, logged
from tests.lab import data, ending, eventually, finished, open_lab, write
from tests.processes import children_of
from tests.sandbox.patched_guest import profile_with_patch
from tests.sandbox.test_nothing_left import old_bwrap, settled


def template_of(lab):
    """The template is the parent of every other process that has its command line."""

    def is_template(process):
        return process.name() != "bwrap" and "privileged.template" in " ".join(process.cmdline())

    return children_of(lab.daemon.process.pid, is_template, recursive=True)[0]


@contextmanager
def few_descriptors(pid, most):
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def test_a_template_outlives_a_sandbox_that_it_could_not_make():
    with open_lab(max_concurrent=8) as lab:
        gate = Gate(lab)
        with gate.running() as stream:
            template = template_of(lab)
            with few_descriptors(template.pid, 3):
                assert [data(lab.python("return 1")) for _ in range(3)] == [1] * 3
                eventually(lambda: logged(lab, "spare_failed"))
            gate.open()
            assert data(finished(stream)) == "through"
        assert not logged(lab, "template_died")


def test_a_refused_pid_namespace_ends_no_run(tmp_path):
    """The template's Python is one whose fifth pid namespace is refused."""
    patch = """
import itertools
from _runnerd import kernel
unshare, count = kernel.unshare, itertools.count(1)
def refusing(flags):
    if flags == kernel.CLONE_NEWPID and next(count) == 5:
        raise OSError(28, "unshare: No space left on device")
    unshare(flags)
kernel.unshare = refusing
"""
    with open_lab({"odd": profile_with_patch(tmp_path, patch)}, max_concurrent=8) as lab:
        gate = Gate(lab)
        with gate.running(profile="odd") as stream:
            results = [lab.python("return 1", profile="odd") for _ in range(6)]
            assert [(data(result), result.launcher) for result in results] == [(1, "warm")] * 6
            gate.open()
            assert data(finished(stream)) == "through"
        assert "No space left" in eventually(lambda: logged(lab, "spare_failed"))[0]["error"]


def test_the_death_of_a_template_is_logged_with_its_cause():
    with open_lab() as lab:
        template_of(lab).kill()
        assert eventually(lambda: logged(lab, "template_died"))[0]["signal"] == 9
        assert data(lab.python("return 1")) == 1


def test_a_sandbox_that_is_killed_while_it_starts_may_be_tried_again(tmp_path):
    with open_lab(environ=old_bwrap(tmp_path / "bin", f"! rm {tmp_path}/doomed 2>/dev/null || kill -9 $$")) as lab:
        (tmp_path / "doomed").touch()
        result = lab.using("fresh").python("return 1")
        assert ending(result) == ("rejected", "sandbox_unavailable")
        assert result.envelope["non_retriable"] is False
        assert data(lab.using("fresh").python("return 1")) == 1


async def test_a_start_is_given_up_when_bwrap_exits_though_its_child_holds_the_socket(mock_clock):
    mock_clock.autojump_threshold = 1
    with subprocess.Popen(["true"]) as bwrap, beneath.held(kernel.pidfd_open(bwrap.pid)) as pidfd:
        async with Sandbox(Confinement(None, None, None, "", 1)) as sandbox:  # It still has the guest's ends.
            with pytest.raises(EOFError):
                await sandbox.await_ready(pidfd)
    assert trio.current_time() == 0


@pytest.mark.parametrize("mount", ["current", "current/inner"])
def test_a_mount_follows_its_link(tmp_path, launcher, mount):
    write(tmp_path, {f"{version}/inner/version": version for version in "123"})
    link = tmp_path / "current"
    link.symlink_to("1")
    with open_lab({"tools": {"extends": "default", "mounts": [str(tmp_path / mount)]}}) as lab:
        name = lab.using(launcher).program(f"cat {link}/inner/version")
        for version in "123":
            link.unlink()
            link.symlink_to(version)
            if version == "3":
                shutil.rmtree(tmp_path / "2")
            result = lab.using(launcher).run(name, profile="tools")
            assert (data(result), result.launcher) == (int(version), launcher)


def test_running_out_of_descriptors_at_any_point_leaks_none(launcher):
    with open_lab() as opened:
        lab, daemon = opened.using(launcher), psutil.Process(opened.daemon.process.pid)
        name, (context, workspace) = lab.handler("return 1"), lab.workspace()
        write(workspace, {"a/b": ""})
        data(lab.run(name, context=context))
        before = settled(daemon.num_fds)
        statuses = set()
        for room in range(-12, 80):  # a run frees some, as it takes a spare
            with few_descriptors(daemon.pid, before + room), suppress(RpcError, DaemonUnavailable):
                statuses.add(lab.client.run(name, context=context, launcher=launcher).status)
        assert "ok" in statuses and len(statuses) > 1
        data(lab.run(name, context=context))
        eventually(lambda: daemon.num_fds() <= before)


def test_a_result_keeps_its_output_when_the_last_snapshot_fails():
    with open_lab() as lab:
        context, workspace = lab.workspace()
        source = "echo up; echo careful >&2; until [ -e go ]; do sleep 0.02; done"
        with lab.running(lab.program(source), context=context) as stream, few_descriptors(lab.daemon.process.pid, 3):
            (workspace / "go").touch()
            result = finished(stream)
    assert (result.stdout, result.stderr, result.exit_code) == ("up\n", "careful\n", 0)
    assert ending(result) == ("killed", "interrupted")
    assert "could not be examined" in result.envelope["error"]
