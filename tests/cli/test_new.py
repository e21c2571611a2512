import subprocess
import sys

import pytest

from tests.lab import PATIENCE, cli


def test_a_new_skill_passes_check_and_its_own_tests(tmp_path):
    assert cli("new", "my-skill", "--dir", tmp_path / "skills", umask=0o077).returncode == 0
    checked = cli("check", tmp_path / "skills")
    assert (checked.returncode, checked.stdout) == (0, b"")
    argv = [sys.executable, "-m", "pytest", "skills/my-skill"]
    tested = subprocess.run(argv, cwd=tmp_path, capture_output=True, timeout=PATIENCE)
    assert b"2 passed" in tested.stdout, tested.stdout


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/handler.py").write_text("mine")
    assert cli("new", "mine", cwd=tmp_path).returncode == 2
    assert (tmp_path / "mine/handler.py").read_text() == "mine"


@pytest.mark.parametrize("name", ["../out", "Capital", "a" * 65])
def test_a_bad_name_makes_nothing(tmp_path, name):
    assert cli("new", name, "--dir", tmp_path / "in").returncode == 2
    assert not list(tmp_path.iterdir())
