"""Draws the README's chart."""

from report import DOCS

SERIES = {"on the peers' own GGUF file": "#3b6fb6", "in echoic's int8 or int4": "#d98a1f"}
LEFT, PANEL, BAR, TOP = 250, 200, 13, 70


def write_chart(title, ratios):
    """`ratios[model][cell]` has a ratio for each series. Each cell gets a panel."""
    cells = list(dict.fromkeys(cell for own in ratios.values() for cell in own))
    most = max(max(pair) for own in ratios.values() for pair in own.values())
    scale, pitch, parts = (PANEL - 50) / max(most, 1), BAR * (len(SERIES) + 1), []
    height = TOP + pitch * len(ratios)

    def text(x, y, words, style=""):
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>')

    text(10, 20, title, 'font-weight="bold"')
    for number, (name, colour) in enumerate(SERIES.items()):
        text(10 + 220 * number, 38, f"■ {name}", f'fill="{colour}"')
    for column, cell in enumerate(cells):
        text(x := LEFT + column * PANEL, TOP - 8, cell, 'font-weight="bold"')
        for row, own in enumerate(ratios.values()):
            for number, (ratio, colour) in enumerate(
                zip(own.get(cell, ()), SERIES.values(), strict=False)
            ):
                y = TOP + row * pitch + number * BAR
                size = f'width="{ratio * scale:.0f}" height="{BAR - 2}"'
                parts.append(f'<rect x="{x}" y="{y}" {size} fill="{colour}"/>')
                text(x + max(ratio, 1) * scale + 4, y + BAR - 3, f"{ratio:.2f}")
        line = f"M{x + scale:.0f} {TOP - 4}V{height - 8}"
        parts.append(f'<path d="{line}" stroke="#222" stroke-dasharray="3"/>')
    for row, model in enumerate(ratios):
        text(LEFT - 8, TOP + row * pitch + BAR + 3, model, 'text-anchor="end"')
    size = f'width="{LEFT + PANEL * len(cells)}" height="{height}"'
    style = 'font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    lines = [head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"]
    (DOCS / "performance.svg").write_text("\n".join(lines))
