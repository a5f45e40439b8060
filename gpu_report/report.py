"""The report: one Markdown file and one JSON file, rewritten whenever a phase starts or ends."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Row = dict[str, Any]
Status = Literal["passed", "failed", "crashed", "timed out", "skipped", "not run", "unfinished"]


@dataclass
class Outcome:
    status: Status
    reason: str = ""
    seconds: float = 0.0
    rows: list[Row] = field(default_factory=list)
    """Each names its table."""
    log: str = ""
    """The end of the output, unless it passed."""

    @property
    def summary(self) -> str:
        return f"{self.status} after {self.seconds:.0f} s{self.reason and ': '}{self.reason}"


class Report:
    def __init__(self, path: Path, phases: list[str]) -> None:
        self.headline = "The report ended before it had looked for a GPU."
        self.phases = {name: Outcome("not run", "the report ended before it") for name in phases}
        self._path, self._machine = path, Outcome("not run")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def start(self, headline: str, machine: Outcome) -> None:
        self.headline, self._machine = headline, machine
        self._write()

    def set(self, phase: str, outcome: Outcome) -> None:
        self.phases[phase] = outcome
        self._write()

    def _write(self) -> None:
        data = {
            "headline": self.headline,
            "machine": asdict(self._machine),
            "phases": {name: asdict(outcome) for name, outcome in self.phases.items()},
        }
        _replace(self._path.with_suffix(".json"), json.dumps(data, indent=1))
        overview = [
            {"Phase": name, "Outcome": o.status, "Seconds": round(o.seconds), "Note": o.reason}
            for name, o in self.phases.items()
        ]
        parts = [self.headline, _table(overview)]
        for name, outcome in (self.phases | {"machine": self._machine}).items():
            if outcome.rows or outcome.log:
                parts += [f"## {name}", *_details(outcome)]
        _replace(self._path, "\n\n".join(parts))


def _details(outcome: Outcome) -> list[str]:
    tables: dict[str, list[Row]] = {}
    for row in outcome.rows:
        tables.setdefault(row["table"], []).append({k: v for k, v in row.items() if k != "table"})
    parts = [f"### {name}\n\n{_table(rows)}" for name, rows in tables.items()]
    if outcome.log:
        parts.append("\n".join(f"    {line}" for line in outcome.log.splitlines()))
    return parts


def _table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, ["---"] * len(columns), *([row.get(n) for n in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else re.sub(r"([\\|<`*])", r"\\\1", " ".join(str(value).split()))


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text(text + "\n", encoding="utf-8")
    draft.replace(path)
