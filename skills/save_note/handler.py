"""Keeps something for later runs: the workspace lasts as long as the session."""

from pathlib import Path


async def execute(input_data, runtime_context):
    line = " ".join(input_data["text"].splitlines())
    with open("notes.txt", "a", encoding="utf-8") as notes:
        print(line, file=notes)
    return {"saved": line, "file": Path("notes.txt").resolve()}
