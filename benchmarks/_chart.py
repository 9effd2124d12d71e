"""`python -m benchmarks._chart` draws docs/check.svg from docs/benchmarks.md."""

import math
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
# The column of the table, its label and its colour.
BARS = [(2, "torch's checker", "#9aa0a6"), (1, "exportkit", "#3f51b5")]
MICROSECONDS = {"µs": 1, "ms": 1e3}
LEFT, DECADE, ROW = 110, 72, 52


def text(x, y, words):
    return f'<text x="{x:.0f}" y="{y}">{words}</text>'


def main():
    lines = re.search(r"(^\|.*\n)+", (DOCS / "benchmarks.md").read_text("utf-8"), re.M)[0]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines.splitlines()[2:]]
    parts = [text(12, 24, "Time to check one call (log scale, from 0.1 µs)")]
    for index, row in enumerate(rows):
        top = 40 + index * ROW
        parts.append(text(12, top + 24, f"{row[0]} tensor{'s' * (row[0] != '1')}"))
        for offset, (column, label, colour) in enumerate(BARS):
            number, unit = row[column].split()
            width = round(DECADE * math.log10(float(number) * MICROSECONDS[unit] * 10))
            y = top + 20 * offset
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="18" fill="{colour}"/>')
            parts.append(text(LEFT + width + 6, y + 14, f"{row[column]}, {label}"))
    size = f'width="720" height="{40 + len(rows) * ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 13px sans-serif">'
    page = [head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]
    (DOCS / "check.svg").write_text("\n".join(page), "utf-8")


if __name__ == "__main__":
    main()
