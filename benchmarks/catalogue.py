"""Runs and listings with 10,000 skills, against 10."""

import shutil
import time
from pathlib import Path
from statistics import median

from benchmarks import measures
from benchmarks.contenders import ECHO, run
from runnerd import testing


def _root(folder: Path, count: int) -> Path:
    shutil.copytree(ECHO, folder / "echo")
    for number in range(count - 1):
        (folder / f"skill-{number}").mkdir()
        text = f"---\nname: skill-{number}\ndescription: Converts files of kind {number % 97} into reports.\n---\n"
        (folder / f"skill-{number}" / "SKILL.md").write_text(text)
    time.sleep(0.1)  # until their stamps can be trusted
    return folder


def medians(scratch: Path) -> dict[str, float]:
    with testing.daemon(_root(scratch / "few", 10)) as few, testing.daemon(_root(scratch / "many", 10_000)) as many:
        contenders: dict[str, measures.Contender] = {
            "few": lambda: run(few.client),
            "many": lambda: run(many.client),
            "listing": many.client.list_skills,
            "search": lambda: many.client.list_skills(query="reports of kind 7"),
        }
        return {name: median(times) for name, times in measures.latencies(contenders, rounds=6).items()}
