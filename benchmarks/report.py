"""Writes figures into docs/performance.md, and their targets into benchmarks/README.md."""

import os
import platform
import re
import time
from pathlib import Path

# Every benchmark imports this, and its figures are a CPU's: `device="auto"` must find no GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

DOCS, TARGETS_PAGE = Path(__file__).parents[1] / "docs", Path(__file__).with_name("README.md")
# A verdict rides in its figure's text, with its row and column, until `publish` parts them.
VERDICT = re.compile("⟦(.*?)¦(.*?)¦(.*?)⟧")


def cpu_name():
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)", info.read_text(), re.M)) if info.exists() else {}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')})"


def timed(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def judged(value, target, *, most=False, unit=".2f", at_limit=False, row="", column=""):
    """The figure with its verdict. In a table, the row and the column are those of its cell."""
    met = value <= target if most else value >= target
    verdict = "met" if met else "at the machine's limit" if at_limit else "**missed**"
    goal = f"{target * 100:g}%" if unit.endswith("%") else f"{target:.4g}"
    return f"{value:{unit}}⟦{row}¦{column}¦{'≤' if most else '≥'} {goal}, {verdict}⟧"


def table(rows, labels=1):
    """The first `labels` cells name a row, and an empty one stands for the one above."""
    head, *body = ([str(cell) for cell in row] for row in rows)
    lines, names = [head, ["---"] * len(head)], [""] * labels
    for row in body:
        names = [own or above for own, above in zip(row, names, strict=False)]
        places = (f"⟦{', '.join(names)}¦{column}¦" for column in head)
        lines.append([cell.replace("⟦¦¦", own) for cell, own in zip(row, places, strict=True)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def publish(section, text, write):
    """Prints the figures and the verdicts, and if asked puts each between its page's marks."""
    pages, verdicts = {DOCS / "performance.md": VERDICT.sub("", text)}, {}
    for row, column, verdict in VERDICT.findall(text):
        verdicts.setdefault(row, {})[column] = verdict
    if verdicts:
        columns = list(dict.fromkeys(column for own in verdicts.values() for column in own))
        rows = [(row, *(own.get(c, "") for c in columns)) for row, own in verdicts.items()]
        pages[TARGETS_PAGE] = table([("", *columns), *rows])
    print("", *pages.values(), sep="\n\n")
    begin, end = f"<!-- {section} -->", f"<!-- end of {section} -->"
    for page, own in pages.items() if write else ():
        before, rest = page.read_text().split(begin)
        page.write_text(f"{before}{begin}\n{own}\n{end}{rest.split(end)[1]}")
