"""What a skill is told when it expects something that its sandbox doesn't have."""

import pytest

from tests.lab import DELEGATE, data, ending, open_lab, write

MOVE = "import os; open('/tmp/a', 'w').close(); os.replace('/tmp/a', 'a')"
JAVA = """class A { public static void main(String[] a) throws Exception {
    java.nio.file.Files.readString(java.nio.file.Path.of("assets/x"));
} }"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    tools = write(tmp_path_factory.mktemp("tools"), {"bin/rare-tool": "#!/bin/sh\necho 1"})
    (tools / "bin/rare-tool").chmod(0o755)
    with open_lab({"tools": {"extends": "default", "mounts": [str(tools)]}}) as lab:
        yield lab


def errors(lab, source, files=None):
    """The errors of this shell text as a skill's program, and as a command."""
    name = lab.skill({"main.sh": source, **(files or {})}, "entry: main.sh")
    return [result.envelope["error"] for result in (lab.run(name), lab.client.exec(source, skills=[name]))]


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        (f'python3 -c "{MOVE}"', "separate file systems"),
        ("touch /tmp/a; ln /tmp/a a 2>&1", "separate file systems"),
        pytest.param(
            "touch /tmp/a; node -e \"fs.renameSync('/tmp/a', 'a')\"", "separate file systems", marks=pytest.mark.slow
        ),
        ("cat /etc/app/app.conf", "a profile's `mounts`"),
        ("python3 -c 'import ctypes, os; c = ctypes.CDLL(None); c.ptrace(0); c.perror(None); exit(1)'", "system calls"),
        ("rare-tool", "The profile `tools` has it. The host can choose"),
    ],
)
def test_a_run_and_a_command_get_the_same_hint(lab, source, hint):
    assert all(hint in error for error in errors(lab, source))


def test_a_handler_is_told_of_separate_file_systems(lab):
    assert "separate file systems" in lab.python(MOVE).envelope["error"]


@pytest.mark.parametrize(
    "source", ["ipcmk -M 64", "ipcmk -S 1", "echo 'import os; os.memfd_create(\"a\")' >a.py; python3 a.py"]
)
def test_memory_that_sampling_misses_works_in_a_cgroup_and_is_explained_elsewhere(lab, source):
    result = lab.shell(source)
    assert result.status == "ok" if DELEGATE else "has a cgroup" in result.envelope["error"]


@pytest.mark.parametrize(
    "source",
    [
        "cat assets/x",
        "python3 -c \"open('./assets/x')\"",
        'perl -e \'open(F, "assets/x") or die "cannot read assets/x: $!"\'',
        "echo 'Could not find assets/x.' >&2; exit 1",
        pytest.param(f"echo '{JAVA}' >/tmp/A.java; java /tmp/A.java", marks=pytest.mark.slow),
        pytest.param("node -e \"fs.readFileSync('assets/x')\"", marks=pytest.mark.slow),
    ],
)
def test_a_relative_path_that_the_skill_has_is_pointed_to(lab, source):
    assert all("assets/x is at /skill/skill_" in error for error in errors(lab, source, {"assets/x": ""}))
    assert not any("is at" in error for error in errors(lab, source))


def test_a_handler_is_told_where_its_file_is(lab):
    name = lab.skill({"handler.py": "def execute(input, ctx): open('assets/x')", "assets/x": ""})
    result = lab.run(name)
    assert ending(result) == ("failed", "exception")
    assert f"$SKILL_DIR: assets/x is at /skill/{name}/assets/x" in result.envelope["error"]


def test_a_program_that_is_needed_to_start_is_sought_in_other_profiles(lab):
    for name in (
        lab.program("#!/usr/bin/env rare-tool", "main"),
        lab.program("", front="prerequisites: {commands: [rare-tool]}"),
    ):
        result = lab.run(name)
        assert ending(result) == ("rejected", "missing_dependency")
        assert "The profile `tools` has it" in result.envelope["error"]
    assert "has it" not in lab.shell("no-such-tool").envelope["error"]


def test_a_run_that_is_short_of_memory_or_threads_is_told_of_the_next_profile(lab):
    result = lab.python("return len(bytes(2**40))")
    assert (result.reason, result.envelope["limit"]) == ("memory", {"memory_mb": 512})
    assert "`heavy` gives memory_mb 2048" in result.envelope["error"]
    hangs = "echo 'pthread_create: Resource temporarily unavailable' >&2; sleep 100"
    assert "`heavy` gives pids 512" in lab.shell(hangs, limits={"wall_sec": 2}).envelope["error"]


def test_a_run_with_a_lowered_limit_is_told_of_its_own_profile_and_no_other(lab):
    error = lab.python("return len(bytes(2**40))", limits={"memory_mb": 64}).envelope["error"]
    assert error.endswith("Its profile `default` gives memory_mb 512, but a lower limit was set.")


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        ("echo a >/tmp/report.pdf", "/tmp/report.pdf"),
        ("echo a >/tmp/out.dat", "/tmp/out.dat"),
        ("mkdir /var/tmp/out; echo a >/var/tmp/out/rows.csv", "/tmp/out/rows.csv"),
        ("echo a >/tmp/model.bin; echo a >log.txt; echo Saved /tmp/model.bin", "/tmp/model.bin"),
        ("echo a >/tmp/step.csv; cp /tmp/step.csv out.csv", None),
        ("echo a >$(mktemp --suffix .json); echo a >/tmp/a.lock; echo a >/tmp/$'\\xff.pdf'", None),
        ("echo a >/tmp/a.pdf; rm /tmp/a.pdf; echo /tmp/a.pdf", None),
    ],
)
def test_a_result_that_is_left_in_tmp_is_warned_of(lab, launcher, source, lost):
    name = lab.program(source)
    for start in (lambda **more: lab.run(name, **more), lambda **more: lab.client.exec(source, **more)):
        result = start(context=lab.workspace()[0], launcher=launcher)
        assert result.status == "ok"
        assert [warning.split()[3] for warning in result.warnings] == ([lost] if lost else [])


def test_the_warning_reads_a_handlers_result_and_tells_no_secret(lab):
    body = "path = '/tmp/' + os.environ['KEY']; open(path, 'w').write('a'); return {'file': path}"
    result = lab.python(body, env={"KEY": "sk-0123456789abcdef"})
    assert data(result) == {"file": "/tmp/***"}
    assert any("left /tmp/*** in /tmp" in warning for warning in result.warnings)


def test_a_kept_sandbox_keeps_its_tmp_and_gives_the_same_hints(lab):
    with lab.client.sandbox() as box:
        assert box.exec("echo a >/tmp/report.pdf; echo /tmp/report.pdf").warnings == []
        assert "separate file systems" in box.exec("ln /tmp/report.pdf .").envelope["error"]
