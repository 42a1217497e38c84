"""Turns the recorded figures into the tables of docs/results.md."""

import json
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from evidence_tables import Table

from arm_plugin.files import write_whole

RESULTS = Path(__file__).resolve().parents[1] / "docs/results"
Entries = dict[str, list[dict[str, Any]]]  # by title, one for each seed

_SHIFTS = {"Circular": "circular", "Crop": "crop", "Sub-pixel": "subpixel"}
_USUAL = {"Accuracy": "accuracy", **_SHIFTS}
_REAL = {
    f"{title}{suffix}": f"{prefix}{key}"
    for prefix, suffix in (("", ""), ("locked.", ", locked"))
    for title, key in _USUAL.items()
    if key != "circular"
}
_VIEWS = {
    "aps": {
        "aps": _USUAL,
        "aps altered": {
            f"{name.title()}: {what}": f"{name}/{what}"
            for name in ("flipped", "erased")
            for what in ("accuracy", "circular", "crop")
        },
        "aps locked": {title: f"locked.{key}" for title, key in _USUAL.items()},
    },
    "swin": {"swin": _USUAL | {"Corruption error": "corruption_error"}},
    "trials": {"trials": _REAL},
    "shifts": {"shifts": _REAL},
}


def read_table(table: Table, folder: Path) -> dict[str, Any]:
    file = folder / f"{table.name}.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def by_title(table: Table, folder: Path) -> Entries:
    recorded, entries = read_table(table, folder), defaultdict(list)
    for run in table.runs:
        if recorded.get(run.key, {}).get("recipe") == run.recipe():
            entries[run.title].append(recorded[run.key])
    return entries


def _cell(entries: list[Any], path: str) -> str:
    """The mean over the seeds, and their standard deviation."""
    for key in path.split("."):
        entries = [entry[key] for entry in entries]
    mean = f"{statistics.mean(entries):.1f}"
    if mean == "100.0":
        mean = "100" if min(entries) == 100 else f"{statistics.mean(entries):.2f}"
    spread = len(entries) > 1 and max(entries) > min(entries)
    return f"{mean} ± {statistics.stdev(entries):.1f}" if spread else mean


def render(table: Table, folder: Path) -> dict[str, str]:
    """Markdown, by the name of its place in the page."""
    entries, found = by_title(table, folder), {}
    for place, columns in _VIEWS.get(table.name, {table.name: _USUAL}).items():
        rows = [["Model", *columns], ["---"] * (len(columns) + 1)]
        for title, own in entries.items():
            wanted = sum(run.title == title for run in table.runs)
            title += f" ({len(own)} of {wanted} seeds)" * (len(own) < wanted)
            rows.append([title, *(_cell(own, path) for path in columns.values())])
        found[place] = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return found


def update_page(table: Table, folder: Path) -> str:
    """Rewrite the table below each `<!-- place -->` in the page beside `folder`, if any."""
    tables, page = render(table, folder), folder.with_suffix(".md")
    if page.exists():
        text = page.read_text("utf-8")
        for place, rows in tables.items():
            text = re.sub(rf"(<!-- {place} -->\n)(\|.*\n)*", rf"\g<1>{rows}", text)
        write_whole(page, text.encode())
    return "\n".join(tables.values())
