"""Draws docs/speed.svg from the tables of docs/performance.md. Usage: python -m tools.tables.speed_picture"""

import math
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
SECTIONS = ("Decoding", "Models", "Ops")
WIDTH, ROW_HEIGHT, TOP = 760, 19, 78
AT_ONE, PER_DOUBLING = 410, 42  # where a ratio of 1 lies, and the pixels for each factor of 2
LABELS_END = 335

# The picture brings its own background, so it is legible on a page of any colour.
STYLE = """<style>
text { font: 12px sans-serif; fill: #1f2328 } .title { font-weight: bold } .end { text-anchor: end }
.card { fill: #fff; stroke: #d0d7de } .mark { stroke: #1f2328; fill: none }
.faster { fill: #4b9fea } .slower { fill: #e8883a } .range { opacity: 0.45 } .target { stroke-width: 3 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .card { fill: #0d1117; stroke: #3d444d } .mark { stroke: #e6edf3 }
}
</style>"""


def rows_of(section: str) -> list[dict[str, str]]:
    """The first table under that heading. A row that names no work continues the one above."""
    text = (DOCS / "performance.md").read_text().split(f"\n## {section}\n")[1]
    table = next(block for block in text.split("\n\n") if block.strip().startswith("|"))
    header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines())
    rows: list[dict[str, str]] = []
    for cells in lines:
        row = dict(zip(header, cells, strict=True))
        rows.append(row | {"Work": row["Work"] or rows[-1]["Work"]})
    return rows


def place(ratio: float) -> int:
    return round(AT_ONE + PER_DOUBLING * math.log2(ratio))


def places(cell: str) -> list[int]:
    return [place(float(number)) for number in re.findall(r"[\d.]+", cell)]


def text(x: int, y: int, words: str, kind: str = "") -> str:
    return f'<text x="{x}" y="{y + 4}" class="{kind}">{words.replace("`", "")}</text>'


def bar(start: int, stop: int, y: int, kind: str) -> str:
    return f'<rect x="{min(start, stop)}" y="{y - 6}" width="{abs(stop - start)}" height="12" class="{kind}"/>'


def target(x: int, y: int) -> str:
    return f'<path d="M{x} {y - 8}v16" class="mark target"/>'


def ring(x: int, y: int) -> str:
    return f'<circle cx="{x}" cy="{y}" r="3.5" class="mark"/>'


def draw_row(row: dict[str, str], y: int) -> list[str]:
    ends = places(row["Ratio"])
    colour = "faster" if min(ends) >= AT_ONE else "slower"
    nearest = min(ends, key=lambda x: abs(x - AT_ONE))
    targets, over_gloo = places(row.get("Target", "")), places(row.get("Over Gloo", ""))[:1]
    missed = ", target missed" if targets and min(ends) < targets[0] else ""
    return [
        text(LABELS_END, y, f"{row['Work']} / {row['Peer']}", "end"),
        bar(AT_ONE, nearest, y, colour),
        bar(ends[0], ends[-1], y, f"{colour} range"),
        *(target(x, y) for x in targets),
        *(ring(x, y) for x in over_gloo),
        text(max(AT_ONE, *ends, *targets, *over_gloo) + 8, y, row["Ratio"] + missed),
    ]


def render() -> str:
    shapes, y = [], TOP
    for section in SECTIONS:
        shapes.append(text(16, y, section, "title"))
        for row in rows_of(section):
            y += ROW_HEIGHT
            shapes += draw_row(row, y)
        y += ROW_HEIGHT
    heading = [
        text(16, 20, "Our speed as a multiple of the peer's, on 2 CPU ranks (work / peer, log scale)", "title"),
        bar(16, 34, 44, "faster"),
        text(40, 44, "shared memory"),
        bar(156, 174, 44, "faster range"),
        text(180, 44, "range of runs"),
        ring(290, 44),
        text(300, 44, "over Gloo"),
        target(384, 44),
        text(394, 44, "target"),
        f'<path d="M{AT_ONE} {TOP + 8}V{y - 8}" class="mark"/>',
        *(text(place(ratio) - 8, TOP - 4, f"{ratio}&#215;") for ratio in (0.5, 1, 2, 4, 16, 64)),
    ]
    card = f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{y - 1}" rx="6" class="card"/>'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}">'
    return "\n".join([start, STYLE, card, *shapes, *heading, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(render())
