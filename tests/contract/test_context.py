import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runnerd.contract import context as contexts
from runnerd.contract.context import skill_context, skill_input
from runnerd.contract.outcome import Rejected
from tests import strategies

TEXTS = """raw_input channel triggered_at_str actor_id actor_key actor_name actor_emp_no actor_department
    actor_department_id actor_department_path actor_position actor_title actor_phone actor_email""".split()  # noqa: SIM905
EMPTY = dict.fromkeys(TEXTS, "") | {"attachments": [], "actor_tags": [], "triggered_at": 0.0, "actor_is_admin": False}


@pytest.mark.parametrize("context", [{}, dict.fromkeys(EMPTY)])
def test_eighteen_keys_are_always_there(context):
    found = skill_context(context)
    assert len(EMPTY) == 18
    assert found == EMPTY | {"team_role": "member"}
    assert [type(found[key]) for key in EMPTY] == [type(value) for value in EMPTY.values()]


def test_internal_keys_go_at_every_depth_and_live_objects_at_the_top():
    live = ["external_id", "db", "db_factory", "abort_signal", "channel_registry", "request", "call_skill", "provider"]
    found = skill_context(dict.fromkeys(live, 1) | {"_key": 1, "a": [{"_b": 1, "db": {"_c": 1, "d": 2}}]})
    assert found == EMPTY | {"team_role": "member", "a": [{"db": {"d": 2}}]}


def test_platform_keys_pass_as_given():
    platform = {"org_id": "", "user_id": 7, "team_id": None, "is_admin": True, "team_role": "owner", "other": [1]}
    assert skill_context(platform) == EMPTY | platform


@pytest.mark.parametrize(
    ("context", "key", "expected"),
    [
        ({"triggered_at": 1700000000}, "triggered_at_str", "2023-11-14 22:13"),
        ({"triggered_at": 1700000000, "triggered_at_str": "noon"}, "triggered_at_str", "noon"),
        ({"team_role": ""}, "team_role", "member"),
        ({"actor_department_path": "a/b"}, "actor_department_path", "/a/b/"),
        ({"actor_department_path": "//a//b/"}, "actor_department_path", "/a/b/"),
        ({"actor_department_path": "/"}, "actor_department_path", ""),
        ({"actor_department_path": "top/" + "x/" * 20}, "actor_department_path", "/" + "x/" * 20),
        ({"skill_configs": {"k": 1}, "skill_args": {"k": 2}}, "k", 2),
        ({"skill_configs": {"k": 1}, "k": None}, "k", None),
        ({"skill_configs": {"url": "u"}}, "url", "u"),
        (
            {"attachments": [{"att_type": "image", "filename": "a.png", "token": "t"}]},
            "attachments",
            [{"type": "image", "att_type": "image", "filename": "a.png", "local_path": "", "url": ""}],
        ),
    ],
)
def test_derived_values(context, key, expected):
    assert skill_context(context)[key] == expected


@pytest.mark.parametrize("source", ["skill_configs", "skill_args"])
@pytest.mark.parametrize("key", ["org_id", "is_admin", "allow_sql", "workspace_dir", "db", "emp_no", "role", "_x"])
def test_a_config_entry_cannot_pose_as_a_named_key(source, key):
    assert key not in skill_context({source: {key: "forged"}})


def test_an_admin_who_acts_for_someone_keeps_only_the_audit_trail():
    person = {key: "x" for key in TEXTS if key.startswith("actor_")} | {"actor_tags": ["x"], "actor_is_admin": True}
    found = skill_context(person | {"skill_args": {"actor_title": "cfo"}})
    kept = {key for key in person if found[key]}
    assert kept == {"actor_name", "actor_phone", "actor_email", "actor_is_admin"}


@pytest.mark.parametrize(
    "context",
    [
        *({key: "a/b"} for key in ("role_id", "session_id", "org_id", "user_id", "pipeline_id", "role", "project_id")),
        *({"role_id": bad} for bad in ("..", ".", "a\0", "é" * 128, ["a"], True)),
        {"team_role": "root"},
        {"actor_is_admin": "false"},
        {"triggered_at": 1700000000000},
        {"attachments": ["a.csv"]},
        {"skill_configs": "text"},
    ],
)
def test_a_wrong_value_is_refused_by_name(context):
    with pytest.raises(Rejected, match=next(iter(context))) as caught:
        skill_context(context)
    assert caught.value.outcome.reason == "invalid_context"


def test_identity_is_dropped_from_the_top_of_the_input():
    names = """emp_no actor_emp_no actor_id is_admin actor_is_admin team_role actor_title actor_department
        actor_department_path org_id""".split()  # noqa: SIM905
    kept, (warning,) = skill_input(dict.fromkeys(names, "x") | {"person": {"emp_no": 1}})
    assert kept == {"person": {"emp_no": 1}}
    assert warning.endswith(", ".join(names) + ".")


def every_key(value):
    if isinstance(value, dict):
        yield from value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from every_key(inner)


@given(st.dictionaries(st.sampled_from(sorted(contexts.RESERVED)) | strategies.keys, strategies.values, max_size=3))
def test_any_context_is_refused_or_comes_out_clean_and_stable(context):
    untouched = copy.deepcopy(context)
    try:
        found = skill_context(context)
    except Rejected:
        return
    assert context == untouched
    assert set(EMPTY) <= set(found)
    assert not [key for key in every_key(found) if key.startswith("_")]
    assert skill_context(found) == found
