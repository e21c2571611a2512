"""Reads an attachment, reports progress, and leaves a file in the workspace as an artifact."""

import csv
import re
from decimal import Decimal
from pathlib import Path

NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


async def execute(input_data, runtime_context):
    paths = [item["local_path"] for item in runtime_context["attachments"] if item["local_path"]]
    if not paths:
        return refuse("No file is attached. Attach a CSV file.")
    delimiter = input_data.get("delimiter", ",")
    try:
        with open(paths[0], encoding="utf-8-sig", newline="") as file:
            table = [row for row in csv.reader(file, delimiter=delimiter) if any(map(str.strip, row))]
    except (UnicodeDecodeError, csv.Error) as error:
        return refuse(f"The file is not UTF-8 CSV: {error}.")
    if not table:
        return refuse("The file is empty.")

    header, *rows = table
    if len(header) == 1 and (other := re.search("[,;\t|]", header[0])):
        return refuse(f"The columns seem to be separated by {other[0]!r}.", need_param="delimiter")
    for number, row in enumerate(rows, 2):
        if len(row) != len(header):
            return refuse(f"Row {number} has {len(row)} columns, and the first row has {len(header)}.")

    columns = []
    for position, name in enumerate(header):
        runtime_context["progress"](f"column {name}", position / len(header))
        columns.append({"name": name.strip(), **summarise([row[position].strip() for row in rows])})
    Path("report.md").write_text(markdown(columns), "utf-8")  # the working folder is the workspace
    return {"rows": len(rows), "columns": columns, "report": Path("report.md").resolve()}


def summarise(cells):
    values = [cell for cell in cells if cell]
    if values and all(map(NUMBER.fullmatch, values)):
        numbers = [Decimal(value) for value in values]
        return {"filled": len(values), "min": min(numbers), "max": max(numbers), "sum": sum(numbers)}
    return {"filled": len(values), "distinct": len(set(values))}


def markdown(columns):
    keys = ["name", "filled", "distinct", "min", "max", "sum"]
    cells = [[" ".join(str(column.get(key, "")).split()).replace("|", r"\|") for key in keys] for column in columns]
    return "".join(f"| {' | '.join(row)} |\n" for row in [keys, ["---"] * len(keys), *cells])


def refuse(message, **more):
    return {"success": False, "error": message, "error_type": "recoverable", **more}
