"""The manual's examples run, and what it points to exists."""

import re
import subprocess
import sys

import pytest

from tests.lab import ROOT, data

PAGES = {str(path.relative_to(ROOT)): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    f"{page}-{number}": source
    for page, path in PAGES.items()
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_python_examples_run(lab, tmp_path, name):
    source = EXAMPLES[name].replace("/tmp/runnerd.sock", str(lab.daemon.socket))
    if "async def execute" in source:
        assert data(lab.run(lab.skill({"handler.py": source}), input={"name": "you"}))
    else:
        (file := tmp_path / "test_example.py").write_text(source)
        runner = ["-m", "pytest", "-p", "no:cacheprovider"] if "def test_" in source else []
        assert subprocess.run([sys.executable, *runner, file], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("page", PAGES)
def test_links_and_named_tests_exist(page):
    text = re.sub("```.*?```", "", PAGES[page].read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert not [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests]
