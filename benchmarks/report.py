"""Writes measured figures into docs/performance.md."""

import os
import platform
import re
import time
from pathlib import Path

# Every benchmark imports this, and its figures are a CPU's: `device="auto"` must find no GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"16-bit": "#3b6fb6", "int8": "#d98a1f", "int4": "#3d9970"}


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


def judged(ratio, target):
    return f"{ratio:.2f} (target {target}{'' if ratio >= target else ', **missed**'})"


def table(rows):
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(section, text, write):
    """Prints the text, and if asked puts it between the section's marks."""
    print(f"\n{text}")
    if write:
        page = DOCS / "performance.md"
        begin, end = f"<!-- {section} -->", f"<!-- end of {section} -->"
        before, rest = page.read_text().split(begin)
        page.write_text(f"{before}{begin}\n{text}\n{end}{rest.split(end)[1]}")


def write_chart(ratios):
    """`ratios[model][cell][precision]` is echoic's speed over the faster peer's."""
    most = max(r for model in ratios.values() for cell in model.values() for r in cell.values())
    left, panel, bar, top = 160, 330, 13, 56
    scale, parts = (panel - 60) / max(most, 1), []

    def text(x, y, words, style=""):
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>')

    text(10, 20, "Speed as a multiple of the faster peer's", 'font-weight="bold"')
    for number, (precision, colour) in enumerate(COLOURS.items()):
        text(320 + 60 * number, 20, f"■ {precision}", f'fill="{colour}"')
    for column, (model, cells) in enumerate(ratios.items()):
        x, y = left + column * panel, top
        text(x, top - 10, Path(model).name, 'font-weight="bold"')
        for cell, by_precision in cells.items():
            if column == 0:
                text(left - 8, y + bar * len(by_precision) / 2 + 4, cell, 'text-anchor="end"')
            for precision, ratio in by_precision.items():
                size = f'width="{ratio * scale:.0f}" height="{bar - 2}"'
                parts.append(f'<rect x="{x}" y="{y}" {size} fill="{COLOURS[precision]}"/>')
                text(x + ratio * scale + 4, y + bar - 3, f"{ratio:.2f}")
                y += bar
            y += bar
        parts.append(
            f'<path d="M{x + scale:.0f} {top - 4}V{y - 8}" stroke="#222" stroke-dasharray="3"/>'
        )
    size = f'width="{left + panel * len(ratios)}" height="{y}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    lines = [head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"]
    (DOCS / "performance.svg").write_text("\n".join(lines))
