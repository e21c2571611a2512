import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runnerd import RpcError
from runnerd.skills.folders import MAX_IN_A_SKILL
from runnerd.skills.tools import tool_name
from tests.lab import cli, data, ending, open_lab, write

IDS = {"org_id": "o", "pipeline_id": "p", "role": "r", "project_id": "j", "user_id": "u"}
FOLDERS = {
    "global": "global",
    "org": "orgs/o",
    "pipeline": "pipelines/p/common",
    "role": "pipelines/p/roles/r",
    "project": "projects/j",
    "user": "users/u",
}


@pytest.fixture(scope="module")
def opened():
    with open_lab() as lab:
        yield lab


@pytest.fixture
def own(opened, tmp_path):
    """A daemon whose second root is empty."""
    yield opened
    for path in opened.skills.iterdir():
        path.rename(tmp_path / path.name)


def names(lab, **options):
    return [skill.name for skill in lab.client.list_skills(**options).skills]


def test_each_scope_wins_over_those_before_it_from_the_next_run_on(own):
    for scope, folder in FOLDERS.items():
        own.handler(f"return '{scope}'", name="which", under=folder)
        assert data(own.run("which", context=IDS)) == scope
        assert [s.scope for s in own.client.list_skills(context=IDS).skills if s.name == "which"] == [scope]
    assert data(own.run("which")) == "global"
    assert data(own.run("which", context={"role": "r", "org_id": "o"})) == "org"


def test_a_caller_sees_nothing_of_anothers_skills(own):
    own.handler("pass", name="payroll_secret", under="users/a", front="aliases: [pay]")
    write(own.skills, {"users/a/payroll_broken/SKILL.md": b"\xff", "stray/payroll_stray/SKILL.md": ""})
    assert "payroll_secret" in names(own, context={"user_id": "a"})
    assert own.client.list_skills(context={"user_id": "a"}).problems
    for context in ({"user_id": "b"}, {}):
        assert "payroll" not in repr(own.client.list_skills(context=context, query="payroll", format="openai"))
        for name in ("payroll_secret", "payroll_secrets", "payroll_broken", "pay"):
            result = own.run(name, context=context)
            assert result.envelope["error"] == f"There is no skill named '{name}'."
        with pytest.raises(RpcError, match="no skill named"):
            own.client.load_skill("payroll_secret", context=context)
    assert ending(own.run("payroll_secret", context={"user_id": "../users/a"})) == ("rejected", "invalid_context")


def test_a_link_does_not_lead_to_anothers_skill_or_out_of_a_skill(own):
    own.handler("pass", name="theirs", under="users/a")
    own.handler("pass", name="mine", under="users/b")
    theirs, context = own.skills / "users/a/theirs", {"user_id": "b"}
    for link in ("users/b/linked", "users/b/mine/nested"):
        (own.skills / link).symlink_to(theirs)
    (own.skills / "users/b/copy").mkdir()
    (own.skills / "users/b/copy/SKILL.md").symlink_to(theirs / "SKILL.md")
    assert "theirs" not in names(own, context=context)
    assert "symlink" in own.run("linked", context=context).envelope["error"]
    for file in ("nested/SKILL.md", "../../a/theirs/SKILL.md", "/etc/passwd"):
        with pytest.raises(RpcError, match="leads out"):
            own.client.load_skill("mine", context=context, file=file)


def test_skills_are_found_in_every_shape_in_which_they_are_published(own):
    files = {
        "a/b/deep/SKILL.md": "---\nname: deep\nunknown: 1\nmetadata: text\n---\n",
        ".hidden/dotted/skill.md": "---\r\nname: dotted\r\nmetadata:\r\n---\r\n",
        "outer/SKILL.md": "No front matter.",
        "outer/skills/inner/SKILL.md": "---\ndescription: Use when: asked\n---\n",
        "folder/SKILL.md": "---\nname: PDF Tools/Fill\n---\n",
        "projects/SKILL.md": "---\n---\n",
        "outer/node_modules/x/SKILL.md": "",
    }
    write(own.skills, files)
    listing = own.client.list_skills()
    assert {s.name for s in listing.skills if s.kind == "instructions"} == {
        "deep",
        "dotted",
        "outer",
        "inner",
        "PDF Tools/Fill",
        "projects",
    }
    assert listing.problems == []
    assert "line by line" in own.client.load_skill("inner").warnings[0]


def test_a_repository_that_is_a_skill_has_all_of_the_skills_below_it(own):
    files = {f"skills/s{n}/{file}": "" for n in range(373) for file in ("SKILL.md", "scripts/a.sh")}
    files |= {"SKILL.md": "", "venv/SKILL.md": "", "long/SKILL.md": f"---\nnotes: {'x' * 9000}\n---\n"}
    write(own.skills / "repository", files)
    listing = own.client.list_skills()
    assert {f"s{n}" for n in range(373)} | {"repository", "venv", "long"} <= {skill.name for skill in listing.skills}
    assert listing.problems == []


def test_a_search_that_stops_says_where_and_why(own):
    write(own.skills, {"big/SKILL.md": "", "d/" * 33 + "SKILL.md": "", "projects/SKILL.md": ""})
    for number in range(MAX_IN_A_SKILL + 1):
        (own.skills / f"big/data/{number}").mkdir(parents=True)
    causes = {os.path.relpath(one.path, own.skills): one.message for one in own.client.list_skills().problems}
    assert causes.keys() == {"big", "big/data", "/".join("d" * 32)}
    assert "10000 folders" in causes["big"] and "10000 entries" in causes["big/data"]
    assert "Not all was searched" in own.run("gone").envelope["error"]
    assert b"32 folders deep" in cli("check", own.skills / "big", own.skills).stdout


def test_a_scopes_folder_in_a_root_that_is_a_skill_is_reported(own):
    write(own.skills, {"SKILL.md": "", "projects/planner/SKILL.md": ""})
    assert [one.path for one in own.client.list_skills().problems] == [str(own.skills / "projects")]


def test_a_broken_or_hostile_skill_hides_no_other(own):
    own.handler("return 'real'", name="report")
    own.handler("return 'impostor'", name="a_first", front="name: report\naliases: [word_count]")
    write(
        own.skills,
        {
            "deep/SKILL.md": f"---\na: {'[' * 30_000}{']' * 30_000}\n---\n",
            "huge/SKILL.md": "x" * 2**21,
            "fifo/x": "",
            "number/SKILL.md": f"---\naliases: [0x{'f' * 5000}]\n---\n",
        },
    )
    os.mkfifo(own.skills / "fifo/SKILL.md")
    problems = {os.path.basename(problem.path) for problem in own.client.list_skills().problems}
    assert problems == {"a_first", "deep", "huge", "fifo", "number"}
    assert (data(own.run("report")), data(own.run("a_first"))) == ("real", "impostor")
    assert own.run("word_count", input={"text": ""}).skill == "word_count"
    assert ending(own.run("deep")) == ("rejected", "invalid_skill")


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("fill in a PDF form", "pdf"),
        ("Invoices", "billing"),
        ("帮我查询明天的天气", "weather"),
        ("雨", "weather"),
        ("notes", "notes"),
    ],
)
def test_a_query_puts_the_best_match_first(own, query, first):
    own.skill({}, "description: Fill in forms", name="pdf")
    own.skill({}, "description: Money\ntrigger_keywords: invoice, receipt", name="billing")
    own.skill({}, "description: 查询城市天气预报和降雨", name="weather")
    own.skill({}, "description: Notes about an invoice, and 查询", name="notes")
    assert names(own, query=query)[0] == first
    assert sorted(names(own, query=query)) == names(own)
    assert names(own, query=query, limit=1) == [first]


def test_the_words_of_a_hidden_skill_do_not_count_for_the_one_that_hides_it(own):
    own.skill({}, "trigger_keywords: invoice", name="billing", under="global")
    own.skill({}, "description: Money", name="billing", under="users/u")
    own.skill({}, "description: Notes about an invoice", name="notes", under="global")
    assert names(own, query="invoice")[0] == "billing"
    assert names(own, query="invoice", context=IDS)[0] == "notes"


def test_load_gives_the_body_or_one_file(own):
    write(
        own.skills / "a",
        {"SKILL.md": "---\ninput_schema: {type: object}\n---\n\nDo it.\n", "ref/b.md": "B", "c.bin": b"\xff"},
    )
    loaded = own.client.load_skill("a")
    assert (loaded.body, loaded.files, loaded.input_schema) == ("Do it.\n", ["c.bin", "ref/b.md"], {"type": "object"})
    assert own.client.load_skill("a", file="ref/b.md").body == "B"
    with pytest.raises(RpcError, match="not UTF-8"):
        own.client.load_skill("a", file="c.bin")
    assert cli("show", own.skills / "a").stdout.startswith(b"Do it.\n\nInput:")
    assert cli("list", "--skills", own.skills).stdout.split() == [b"a", b"instructions", b"global"]


def test_a_tool_call_can_be_passed_to_run_as_it_comes(own):
    own.handler(
        "return input", name="天气 查询", front="input_schema: {properties: {a: {}}, anyOf: [{}]}\naliases: Rain"
    )
    own.skill({"a.sh": 'echo "$1"'}, name="PDF Tools")
    openai = {s.name: t["function"] for s, t in zip(*listed(own, "openai"), strict=True)}
    anthropic = {s.name: t for s, t in zip(*listed(own, "anthropic"), strict=True)}
    schema = {"type": "object", "properties": {"a": {}}}
    assert openai["天气 查询"]["parameters"] == anthropic["天气 查询"]["input_schema"] == schema
    assert (
        data(own.run(openai["天气 查询"]["name"], input={"a": 1})) == data(own.run("rain", input={"a": 1})) == {"a": 1}
    )
    assert data(own.run(anthropic["PDF Tools"]["name"], input={"script": "a.sh", "args": ["7"]})) == 7


def listed(lab, api):
    found = lab.client.list_skills(format=api)
    return found.skills, found.tools


@given(st.lists(st.text(min_size=1), unique=True, max_size=4))
def test_tool_names_are_accepted_and_distinct(given_names):
    tools = {tool_name(name) for name in given_names}
    assert len(tools) == len(given_names)
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for name in tools)


def test_in_a_large_folder_edits_additions_and_removals_still_take_effect(own):
    for number in range(200):
        own.handler(f"return {number}", name=f"s{number:03}", under="global")
    assert data(own.run("s199")) == 199
    own.skill({}, "team_roles: [owner]", name="s199", under="global")
    assert own.run("s199").reason == "forbidden"
    (own.skills / "global/s198/SKILL.md").unlink()
    assert own.run("s198").reason == "unknown_skill"
    own.handler("return 'new'", name="added", under="global/s197")
    assert data(own.run("added")) == "new"


@pytest.mark.parametrize("stray", ["skill.md", "users/SKILL.md"])
def test_a_stray_file_does_not_open_the_scopes_to_all(own, stray):
    own.handler("pass", name="private", under="users/a")
    write(own.skills, {stray: "notes"})
    assert "private" not in names(own, context={"user_id": "b"})


def test_folders_that_a_scope_hides_are_reported(own):
    write(own.skills, {"pdf/SKILL.md": "", "projects/planner/SKILL.md": ""})
    assert "Move them into global/" in own.client.list_skills().problems[0].message


def test_a_broken_override_does_not_give_way_to_the_skill_that_it_overrides(own):
    own.handler("pass", name="pay", under="global")
    own.handler("pass", name="pay-v2", under="orgs/o", front="name: pay\nteam_roles: [owners]")
    assert own.run("pay", context=IDS).reason == "invalid_skill"


def test_a_model_is_offered_only_tools_that_it_can_call(own):
    own.handler("pass", name="bad", front="input_schema: {properties: {a: {type: str}}}")
    own.handler("pass", name="owners", front="team_roles: [owner]")
    own.handler("pass", name="either", front="input_schema: {oneOf: [{properties: {a: {enum: [on, off]}}}]}")
    found = own.client.list_skills(format="anthropic")
    tools = {tool["name"]: tool["input_schema"] for tool in found.tools}
    assert tools["either"]["properties"] == {"a": {"enum": ["on", "off"]}}
    assert (tools.keys() & {"bad", "owners"}, found.problems[0].path) == (set(), str(own.skills / "bad"))
    assert "owners" in names(own, format="openai", context={"team_role": "owner"})
