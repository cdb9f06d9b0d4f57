#!/usr/bin/env python3
"""Draws the guarantee matrix. Usage: lever matrix --format json | scripts/matrix-svg.py > matrix.svg"""

import json
import sys
from dataclasses import dataclass
from html import escape
from typing import Any

Json = dict[str, Any]

MARGIN = 20
HEADER_HEIGHT = 62
ROW_HEIGHT = 44
BADGE_HEIGHT = 22
BADGE_STEP = BADGE_HEIGHT + 4
ATTACKER_HEIGHT = 14
COLUMNS_X = 400
COLUMN_GAP = 18
# SVG cannot size a box to its text, so widths assume a generous average character.
CHARACTER_WIDTH = 7.4

# The word and CSS class of each verdict in the matrix's JSON.
VERDICTS = {
    "pass": ("pass", "good"),
    "limit": ("limit", "caution"),
    "inconclusive": ("inconclusive", "caution"),
    "fail": ("FAIL", "bad"),
    "not-measured": ("not measured", "quiet"),
}

# The picture paints its own background, so it stays readable when the page's theme is not the system's.
STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1c2128 }
.name { font-size: 14px; font-weight: 600 }
.soft { font-size: 12px; fill: #58616d }
.card { fill: #fff; stroke: #d8dce2 }
line { stroke: #d8dce2 }
.badge text { font-weight: 600; text-anchor: middle }
.good rect { fill: #dcf5e2 } .good text { fill: #14622e }
.caution rect { fill: #fdefc3 } .caution text { fill: #714b00 }
.bad rect { fill: #fde1e1 } .bad text { fill: #a3131f }
.quiet rect { fill: none; stroke: #aab2bd; stroke-dasharray: 3 3 } .quiet text { fill: #58616d; font-weight: 400 }
@media (prefers-color-scheme: dark) {
  text { fill: #e4e8ee } .soft { fill: #9ca6b3 }
  .card { fill: #12151a; stroke: #343b45 } line { stroke: #343b45 }
  .good rect { fill: #15321f } .good text { fill: #7fdc98 }
  .caution rect { fill: #382d0f } .caution text { fill: #f0c75e }
  .bad rect { fill: #481a1c } .bad text { fill: #ffa19c }
  .quiet rect { stroke: #58616d } .quiet text { fill: #9ca6b3 }
}
"""


@dataclass(frozen=True)
class Badge:
    label: str
    css_class: str

    @property
    def width(self) -> int:
        return text_width(self.label) + 20


@dataclass(frozen=True)
class Column:
    name: str
    detail: str
    cells: dict[str, list[Badge]]
    # The line under each cell's badges. It may be empty.
    attackers: dict[str, str]

    @property
    def width(self) -> int:
        badges = (badge.width for cell in self.cells.values() for badge in cell)
        lines = (text_width(line) for line in [self.detail, *self.attackers.values()])
        return max(text_width(self.name) + 10, *lines, *badges) + COLUMN_GAP

    def height(self, guarantee: str) -> int:
        return len(self.cells[guarantee]) * BADGE_STEP + (ATTACKER_HEIGHT if self.attackers.get(guarantee) else 0)


def text_width(text: str) -> int:
    return round(len(text) * CHARACTER_WIDTH)


def cell_badges(column: Json, guarantee: str) -> list[Badge]:
    """Returns one badge, or one for each posture where the postures differ."""
    by_posture = {}
    for cell in column["cells"]:
        if cell["guarantee"] == guarantee:
            word, css_class = VERDICTS[cell["verdict"]]
            by_posture[cell["posture"]] = Badge(word + (" (partly run)" if cell["partly_run"] else ""), css_class)
    distinct = set(by_posture.values())
    if len(distinct) == 1:
        return list(distinct)
    return [Badge(f"{posture}: {badge.label}", badge.css_class) for posture, badge in by_posture.items()]


def attacker_line(column: Json, guarantee: str) -> str:
    """Returns the same line as the Markdown matrix has under the verdict."""
    holding = column["holds_against"].get(guarantee)
    if holding is None:
        return ""
    if holding["attacker"]:
        return f"holds against {holding['attacker']}"
    passed = any(cell["guarantee"] == guarantee and cell["verdict"] == "pass" for cell in column["cells"])
    return "attacker not measured" if passed and not holding["measured"] else ""


def read_columns(matrix: Json) -> list[Column]:
    guarantees = [guarantee["id"] for guarantee in matrix["guarantees"]]
    columns = []
    for column in matrix["columns"]:
        subject = column["subject"]
        name = f"{subject['backend']} {subject['backend_version']}"
        detail = f"{subject['accel']}, {subject['host_os']} {subject['arch']}"
        cells = {row: cell_badges(column, row) for row in guarantees}
        columns.append(Column(name, detail, cells, {row: attacker_line(column, row) for row in guarantees}))
    for backend in matrix["not_measured"]:
        columns.append(Column(backend, "", {row: [Badge(*VERDICTS["not-measured"])] for row in guarantees}, {}))
    return columns


def draw_text(x: int, y: int, css_class: str, text: str) -> str:
    return f'<text x="{x}" y="{y}" class="{css_class}">{escape(text)}</text>'


def draw_badge(x: int, y: int, badge: Badge) -> str:
    box = f'<rect x="{x}" y="{y}" width="{badge.width}" height="{BADGE_HEIGHT}" rx="6"/>'
    label = f'<text x="{x + badge.width // 2}" y="{y + 15}">{escape(badge.label)}</text>'
    return f'<g class="badge {badge.css_class}">{box}{label}</g>'


def draw(matrix: Json) -> str:
    """Returns the SVG. conformance/report/shipped.rs reads the lines that have a `data-` attribute."""
    placed = []
    x = COLUMNS_X
    for column in read_columns(matrix):
        placed.append((x, column))
        x += column.width
    width = x - COLUMN_GAP + MARGIN

    parts = [draw_text(MARGIN, 30, "name", "guarantee")]
    for x, column in placed:
        heading = draw_text(x, 30, "name", column.name) + draw_text(x, 48, "soft", column.detail)
        parts.append(f'<g data-column="{escape(column.name)}">{heading}</g>')
    y = HEADER_HEIGHT
    for guarantee in matrix["guarantees"]:
        row = guarantee["id"]
        stacks = [column.height(row) for _, column in placed]
        parts.append(f'<line x1="{MARGIN}" y1="{y}" x2="{width - MARGIN}" y2="{y}"/>')
        content = [
            draw_text(MARGIN, y + 19, "name", row),
            draw_text(MARGIN, y + 35, "soft", guarantee["promise"]),
        ]
        for x, column in placed:
            for position, badge in enumerate(column.cells[row]):
                content.append(draw_badge(x, y + 11 + position * BADGE_STEP, badge))
            if line := column.attackers.get(row):
                content.append(draw_text(x, y + 9 + column.height(row), "soft", line))
        parts.append(f'<g data-row="{escape(row)}">{"".join(content)}</g>')
        y += max(ROW_HEIGHT, max(stacks) + 18)
    height = y + 8

    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img">',
            "<title>The verdict on each of Lever's guarantees, for each backend</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="10"/>',
            *parts,
            "</svg>",
        ]
    )


if __name__ == "__main__":
    print(draw(json.load(sys.stdin)))
