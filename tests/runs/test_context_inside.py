import os

import pytest

from tests.lab import data, ending

CONNECTION = {"base_url": "http://llm.invalid/v1", "api_key": "sk-real-key", "model": "m", "provider": "openai"}
THREE_WAYS = """
    handed = {key: value for key, value in ctx.items() if key not in ("progress", "abort_signal", "call_skill")}
    return handed, json.loads(os.environ["SKILL_CONTEXT"]), json.load(open(os.environ["SKILL_CONTEXT_FILE"]))
"""


def test_the_argument_the_variable_and_the_file_agree(jail):
    context, workspace = jail.workspace()
    handed, variable, file = data(jail.python(THREE_WAYS, context=context | {"_llm_conn": CONNECTION}))
    assert handed == variable == file
    assert handed["workspace_dir"] == str(workspace)
    assert "_llm_conn" not in handed


def test_a_context_past_the_variables_cap_is_whole_elsewhere(jail):
    result = jail.python("subprocess.run('true', check=True)\n" + THREE_WAYS.replace("\n    ", "\n"), context=BIG)
    handed, variable, file = data(result)
    assert handed == file == variable | BIG
    assert variable["raw_input"] == ""
    assert "raw_input" in result.warnings[0]


BIG = {"raw_input": "x" * 200_000}


@pytest.mark.parametrize(("front", "count"), [("", 4), ("llm: false", 0)])
def test_the_connection_becomes_variables_unless_the_skill_declines(jail, front, count):
    name = jail.handler("return {k: v for k, v in os.environ.items() if k.startswith('MYINC_LLM_')}", front=front)
    found = data(jail.run(name, context={"_llm_conn": CONNECTION}))
    assert len(found) == count
    assert found.get("MYINC_LLM_MODEL", "m") == "m"


def test_identity_in_the_input_is_dropped_with_a_warning(lab):
    result = lab.python("return input", input={"a": 1, "is_admin": True})
    assert data(result) == {"a": 1}
    assert "is_admin" in result.warnings[0]


WHERE = "open('made', 'w'); return [os.getcwd(), os.environ.get('SKILL_WORKSPACE'), ctx.get('workspace_dir')]"


def test_the_workspace_has_one_path_inside_and_outside(jail):
    root = jail.daemon.workspaces
    for context, path in [
        ({"role_id": "r"}, root / "r" / "shared"),
        ({"role_id": 7, "session_id": "会话 1"}, root / "7" / "会话 1"),
        ({"role_id": "r", "workspace_dir": f"{root}/a/b/c/"}, root / "a/b/c"),
    ]:
        assert data(jail.python(WHERE, context=context)) == [str(path)] * 3
        assert (path / "made").exists()


def test_without_a_workspace_a_run_has_scratch_space_and_no_artifacts(jail):
    result = jail.python("assert not os.listdir(); " + WHERE)
    assert data(result) == ["/scratch", None, None]
    assert (result.artifacts, result.workspace_dir) == ([], None)


@pytest.mark.parametrize(
    "path", ["/etc/x/y", "a/b", "{root}", "{root}/a", "{root}/a/../b", "{root}2/a/b", "{root}/.homes/a", "{link}/a", 5]
)
def test_any_other_workspace_dir_is_refused(lab, path):
    _, workspace = lab.workspace()
    (workspace / "link").symlink_to(workspace.parent)
    given = path if path == 5 else path.format(root=lab.daemon.workspaces, link=workspace / "link")
    assert ending(lab.python("pass", context={"workspace_dir": given})) == ("rejected", "invalid_context")


def test_an_attachment_opens_at_its_path_alone_and_read_only(jail):
    context, workspace = jail.workspace()
    (folder := jail.attachments / workspace.name).mkdir()
    paths = [folder / "open", folder / "private", workspace / "own"]
    for path in (*paths, folder / "beside"):
        path.write_text(path.name)
    for path in paths[1:]:
        path.chmod(0o600)
    body = """
        paths = [item["local_path"] for item in ctx["attachments"]]
        return [(open(p).read(), os.access(p, os.W_OK)) for p in paths], sorted(os.listdir(os.path.dirname(paths[0])))
    """
    found = data(jail.python(body, context=context | {"attachments": [{"local_path": path} for path in paths]}))
    assert found == [[["open", False], ["private", False], ["own", True]], ["open", "private"]]


def test_any_other_attachment_loses_its_path(lab):
    context, workspace = lab.workspace()
    (link := lab.attachments / f"{workspace.name}-link").symlink_to("/etc/passwd")
    (workspace / "link").symlink_to("/etc/passwd")
    os.mkfifo(fifo := lab.attachments / f"{workspace.name}-fifo")
    paths = ["/etc/passwd", f"{lab.attachments}/../../../etc/passwd", link, workspace / "link", fifo, lab.attachments]
    context["attachments"] = [{"local_path": path} for path in paths]
    result = lab.python("return [item['local_path'] for item in ctx['attachments']]", context=context)
    assert data(result) == [""] * len(paths)
    assert len(result.warnings) == len(paths)
    assert "--attachments" in result.warnings[0]


def test_home_is_kept_for_one_skill_in_one_workspace(jail):
    body = "home = os.environ['HOME']; seen = os.listdir(home); open(home + '/note', 'w'); return seen, os.listdir()"
    one, other = jail.handler(body), jail.handler(body)
    here, there = jail.workspace()[0], jail.workspace()[0]
    runs = [(one, here), (one, here), (other, here), (one, there), (one, {}), (one, {})]
    found = [data(jail.run(name, context=context)) for name, context in runs]
    assert found == [[[], []], [["note"], []], *[[[], []]] * 4]


def test_the_workspace_is_on_no_import_path(jail):
    context, workspace = jail.workspace()
    (workspace / "planted.py").write_text("")
    assert "No module named 'planted'" in jail.python("import planted", context=context).envelope["error"]
    assert "No module named 'planted'" in jail.run(jail.program("import planted", "a.py"), context=context).stderr


def test_artifacts_are_the_files_made_or_changed(jail):
    context, workspace = jail.workspace()
    for name in ("same", "changed", "disguised"):
        (workspace / name).write_text("a")
    body = """
        os.mkdir("out"); open("out/new", "w"); open("changed", "a").write("b"); os.symlink("same", "link")
        before = os.stat("disguised"); time.sleep(0.02); open("disguised", "w").write("b")
        os.utime("disguised", ns=(before.st_atime_ns, before.st_mtime_ns))
    """
    assert [a.path for a in jail.python(body, context=context).artifacts] == ["changed", "disguised", "out/new"]
