import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab import cli, command, sleeping, unique_sleep


@pytest.fixture(params=["daemon", "own process"])
def where(request, lab):
    return ["--socket", lab.daemon.socket] if request.param == "daemon" else ["--skills", lab.skills]


def test_the_envelope_goes_to_stdout_and_all_else_to_stderr(lab, where):
    name = lab.handler("print('out'); time.sleep(0.1); ctx['progress']('half', 0.5); open('a.txt', 'w'); return input")
    done = cli("run", name, "n=1", *where, "s=007", "--input", "-", stdin=b'\xef\xbb\xbf{"n": 0, "m": 2}\r\n')
    assert (done.returncode, json.loads(done.stdout)) == (0, {"success": True, "data": {"n": 1, "m": 2, "s": "007"}})
    out, progress, artifact = done.stderr.decode().splitlines()
    assert (out, progress) == ("out", "progress: half (50%)")
    assert Path(artifact.removeprefix("artifact: ")).is_file()


def test_ctrl_c_cancels_the_run(lab, where):
    seconds = unique_sleep()
    argv = command("run", lab.program(f"echo up; sleep {seconds}"), "--json", *where)
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() == b"up\n"
        process.send_signal(signal.SIGINT)
        assert json.loads(process.stdout.read())["reason"] == "cancelled"
    assert process.returncode == 130
    assert not sleeping(seconds)


def test_exit_statuses(lab):
    def status(*words):
        return cli("run", *words, "--socket", lab.daemon.socket).returncode

    assert status(lab.handler("1 / 0")) == 1
    assert status("no_such_skill") == status("word_count", "stray") == status("word_count", "--input", "[]") == 2
    assert status(lab.handler("time.sleep(60)"), "--limit", "wall_sec=0.1") == 3
    assert cli("run", "word_count", "--socket", lab.folder / "none").returncode == 4


def test_without_bwrap_nothing_runs(lab, tmp_path):
    name = lab.handler("open('ran', 'w')")
    environ = os.environ | {"PATH": str(tmp_path), "XDG_DATA_HOME": str(tmp_path)}
    done = cli("run", lab.skills / name, "--workspace", tmp_path / "w", env=environ)
    assert done.returncode == 4
    assert "apt-get install bubblewrap" in json.loads(done.stdout)["error"]
    assert not list((tmp_path / "w").iterdir())


def test_a_path_runs_in_the_users_own_folder_which_stays_theirs(lab, tmp_path):
    (workspace := tmp_path / "w").mkdir()
    (workspace / "a").write_text("a")
    name = lab.handler("open('a', 'a').write(os.environ['TOKEN']); open('b', 'w')")
    done = cli(
        "run", f"./{name}/", "--workspace", workspace, "--env", "TOKEN", cwd=lab.skills, env=os.environ | {"TOKEN": "b"}
    )
    assert (done.returncode, (workspace / "a").read_text()) == (0, "ab")
    assert {path.stat().st_uid for path in (workspace, workspace / "a", workspace / "b")} == {os.getuid()}


def test_a_system_folder_is_no_workspace():
    done = cli("run", "word_count", "text=a", "--workspace", "/proc/sys")
    assert (done.returncode, b"can't be a workspace" in done.stdout) == (2, True)


def test_a_terminal_gets_live_progress_and_none_of_the_skills_escapes(lab):
    name = lab.handler("ctx['progress']('half\\x1b]0;a\\x07', 0.5); print('\\x1b[2J\\x9b'); return '\\x9b'")
    ours, theirs = pty.openpty()
    argv = command("run", name, "--socket", lab.daemon.socket)
    subprocess.run(argv, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    assert b"[##########          ]  50% half" in shown
    assert not [escape for escape in ("\x1b]", "\x1b[2J", "\x9b", "\x07") if escape.encode() in shown]


def test_a_run_through_a_daemon_loads_none_of_the_engines_libraries(lab):
    argv = [
        sys.executable,
        "-X",
        "importtime",
        *command("run", "word_count", "text=a", "--socket", lab.daemon.socket)[1:],
    ]
    imported = {line.split()[-1] for line in subprocess.run(argv, capture_output=True, text=True).stderr.splitlines()}
    assert "runnerd.client.blocking" in imported
    assert not imported & {"trio", "structlog", "anyio", "asyncio", "yaml"}


def test_under_root_a_skill_works_in_another_users_folder_and_it_stays_theirs(lab):
    (context, shared), (_, lent) = lab.workspace(), lab.workspace()
    owner = 64125 if os.getuid() == 0 else os.getuid()
    for folder in (shared, lent):
        (folder / "a").touch(0o600)
        for path in (folder, folder / "a"):
            os.chown(path, owner, -1)
    name = lab.handler("open('a', 'a').write('x'); open('b', 'w')")
    assert lab.run(name, context=context).status == "ok"
    assert cli("run", lab.skills / name, "--workspace", lent).returncode == 0
    assert {path.stat().st_uid for path in (shared, shared / "a", lent, lent / "a", lent / "b")} == {owner}
    assert (lent / "a").stat().st_mode & 0o777 == 0o600


def test_a_path_means_that_folder_whatever_the_skills_in_it_are_called(lab):
    outer = lab.handler("return 'outer'", name="outer_folder", front="name: other")
    lab.handler("return 'inner'", name="inner", under=outer, front=f"name: {outer}")
    assert json.loads(cli("run", lab.skills / outer).stdout)["data"] == "outer"
