import hashlib

import pytest

from tests.lab import data


def test_word_count(lab):
    found = data(lab.run("word_count", input={"text": "It's a cat.\nA 猫咪", "top": 1}))
    assert found == {"words": 6, "lines": 2, "characters": 16, "commonest": {"a": 2}}


@pytest.mark.parametrize(
    "content", [b"item,cost\nink,0.1\npen,0.2\n", b"\xef\xbb\xbfitem,cost\r\nink,0.1\r\n\r\npen,0.2"]
)
def test_csv_report_reads_an_attachment_and_writes_a_file(lab, content):
    context, workspace = lab.workspace()
    (path := lab.attachments / f"{workspace.name}.csv").write_bytes(content)
    result = lab.run("csv_report", context=context | {"attachments": [{"local_path": path}]})
    assert data(result)["columns"] == [
        {"name": "item", "filled": 2, "distinct": 2},
        {"name": "cost", "filled": 2, "min": "0.1", "max": "0.2", "sum": "0.3"},
    ]
    assert data(result)["report"] == str(workspace / result.artifacts[0].path)
    assert "| cost | 2 |  | 0.1 | 0.2 | 0.3 |" in (workspace / "report.md").read_text()


def test_approval_follows_the_context_and_not_the_input(lab):
    def approve(title, **input):
        return lab.run("approve_expense", input=input, context={"actor_title": title}).envelope

    assert approve("Director", amount=5000)["data"]["approved"] == 5000
    assert approve("Manager", amount=5000, actor_title="CFO")["non_retriable"]
    assert approve("Director")["need_param"] == "amount"


def test_checksums_is_a_shell_program(lab):
    context, workspace = lab.workspace()
    (workspace / "a b").write_bytes(b"x")
    assert data(lab.run("checksums", context=context))["files"] == 1
    assert (workspace / "SHA256SUMS").read_text() == f"{hashlib.sha256(b'x').hexdigest()}  ./a b\n"
