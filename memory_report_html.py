"""A report as one HTML page, with its pictures in SVG."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from memory_report import (
    Beside,
    Block,
    Chart,
    Passage,
    Table,
    Timeline,
    cell_text,
    clip,
    is_text,
    printable,
)

__all__: list[str] = []  # for the library's own use

# The Okabe-Ito palette. Lines differ by dash as well, so colour is never the only cue.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ("none", "8 3", "3 3", "10 3 2 3", "14 3")
_THEME = """:root{color-scheme:light dark;--ink:#1c2024;--soft:#5b6570;--rule:#d9dee3;--paper:#fff}
@media(prefers-color-scheme:dark){:root{--ink:#e8ebee;--soft:#a3adb8;--rule:#39414a;--paper:#14181c}}
svg{background:var(--paper)}svg text{font:13px system-ui,sans-serif;fill:var(--ink)}
svg .rule{stroke:var(--rule)}svg .title{font-weight:600;font-size:15px}"""
_PAGE = """body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);background:var(--paper);
max-width:82rem;margin:2rem auto;padding:0 1rem}h2{font-size:1.05rem;margin:2.2rem 0 .5rem}
p{color:var(--soft);margin:.4rem 0;max-width:55rem}div{overflow-x:auto}
svg{display:block;margin-top:2.2rem}
table{border-collapse:collapse;font-size:13px;font-variant-numeric:tabular-nums}
th,td{padding:.25rem .5rem;border-bottom:1px solid var(--rule);text-align:right;white-space:nowrap}
.text{text-align:left}.beside{width:100%;table-layout:fixed}
.beside td,.beside th{text-align:left;vertical-align:top;white-space:normal;padding:.5rem}
b,summary{font-size:12px;color:var(--soft)}summary{cursor:pointer}
pre{font:12.5px/1.45 ui-monospace,monospace;margin:.2rem 0 .4rem;white-space:pre-wrap;
overflow-wrap:anywhere;max-height:22rem;overflow-y:auto}mark{background:#e69f0040;color:inherit}"""
_WIDTH = 860


def _ticks(low: float, high: float) -> list[float]:
    rough = (high - low) / 8
    power = 10 ** max(0, math.floor(math.log10(rough)))
    step = next(m * power for m in (1, 2, 5, 10) if m * power >= rough)
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(x: float, y: float, text: str, anchor: str = "start", extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{extra}>{escape(text)}</text>'


class _Frame:
    """An x axis between two margins, and the SVG around it."""

    def __init__(self, xs: Sequence[float], left: int, right: int, bottom: int) -> None:
        self.left, self.right, self.top, self.bottom = left, _WIDTH - right, 40, bottom
        self._low = min(xs, default=0)
        self._high = max(max(xs, default=0), self._low + 1)

    def x(self, value: float) -> float:
        return self.left + (value - self._low) / (self._high - self._low) * (self.right - self.left)

    def svg(self, title: str, x_label: str, marks: list[str]) -> str:
        axis = [_label(8, 20, title, extra=' class="title"')]
        for tick in _ticks(self._low, self._high):
            axis.append(
                f'<path class="rule" d="M{self.x(tick):.1f} {self.top}V{self.bottom + 4}"/>'
            )
            axis.append(_label(self.x(tick), self.bottom + 20, f"{tick:,.0f}", "middle"))
        axis.append(_label((self.left + self.right) / 2, self.bottom + 42, x_label, "middle"))
        size = f'width="{_WIDTH}" viewBox="0 0 {_WIDTH} {self.bottom + 52}"'
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">'
        return "\n".join([head, f"<title>{escape(title)}</title>", *axis, *marks, "</svg>"])


def _chart(chart: Chart) -> str:
    frame = _Frame([x for series in chart.series for x, _ in series.points], 64, 190, 320)

    def y(value: float) -> float:
        return frame.bottom - value * (frame.bottom - frame.top)

    marks = [_label(-y(0.5), 18, chart.y_label, "middle", ' transform="rotate(-90)"')]
    for tick in (0, 0.25, 0.5, 0.75, 1):
        marks.append(f'<path class="rule" d="M{frame.left} {y(tick)}H{frame.right}"/>')
        marks.append(_label(frame.left - 8, y(tick) + 4, f"{tick:g}", "end"))
    for i, series in reversed([*enumerate(chart.series)]):  # the first ends up on top
        colour = "var(--soft)" if series.reference else _COLOURS[i % len(_COLOURS)]
        dash, width = _DASHES[i % len(_DASHES)], 3.2 if i == 0 else 2
        line = " ".join(f"{frame.x(a):.1f},{y(b):.1f}" for a, b in series.points)
        key = frame.top + 8 + 22 * i
        marks += [
            f'<g stroke="{colour}" stroke-width="{width}" stroke-linejoin="round" fill="none">',
            f'<polyline stroke-dasharray="{dash}" points="{line}"/>',
            f'<path stroke-dasharray="{dash}" d="M{frame.right + 20} {key}h34"/>',
            *(
                f'<circle cx="{frame.x(a):.1f}" cy="{y(b):.1f}" r="3" fill="{colour}"/>'
                for a, b in series.dots
            ),
            *(
                f'<path d="M{frame.x(a) - 5:.1f} {y(b) - 5:.1f}l10 10m0-10l-10 10"/>'
                for a, b in series.crosses
            ),
            "</g>",
            _label(frame.right + 60, key + 4, series.name),
        ]
    return frame.svg(chart.title, chart.x_label, marks)


def _runs(strengths: dict[int, float]) -> list[list[float]]:
    """[start, stop, shade] for each stretch of one shade, which keeps the page small."""
    runs: list[list[float]] = []
    for x, strength in sorted(strengths.items()):
        shade = round(0.15 + 0.85 * strength, 1)
        if runs and runs[-1][1:] == [x, shade]:
            runs[-1][1] = x + 1
        else:
            runs.append([x, x + 1, shade])
    return runs


def _timeline(timeline: Timeline) -> str:
    xs = [x + end for _, strengths in timeline.rows for x in strengths for end in (0, 1)]
    frame = _Frame(xs, 370, 20, 44 + 18 * len(timeline.rows))
    marks = []
    for i, (label, strengths) in enumerate(timeline.rows):
        top = frame.top + 3 + 18 * i
        wide = sum(c >= "\u2e80" for c in label[:46])  # CJK takes twice the room
        marks.append(_label(8, top + 11, clip(label, 46 - wide // 2)))
        marks += [
            f'<rect x="{frame.x(a):.1f}" y="{top}" width="{frame.x(b) - frame.x(a):.1f}" '
            f'height="13" fill="#2b8cd1" opacity="{shade}" shape-rendering="crispEdges"/>'
            for a, b, shade in _runs(strengths)
        ]
    return frame.svg(timeline.title, timeline.x_label, marks)


def _table(table: Table) -> str:
    kinds = [' class="text"' * is_text(table, i) for i in range(len(table.columns))]
    rows = [[f"<th{kind}>{escape(name)}</th>" for kind, name in zip(kinds, table.columns)]]
    for row in table.rows:
        cells = (
            cell_text(v).replace("+-", " ±") if isinstance(v, tuple) else cell_text(v) for v in row
        )
        rows.append([f"<td{kind}>{escape(cell)}</td>" for kind, cell in zip(kinds, cells)])
    return "<table>" + "\n".join(f"<tr>{''.join(row)}</tr>" for row in rows) + "</table>"


def _passage(passage: Passage) -> str:
    pieces, at = [], 0
    for start, end in passage.marked:
        pieces += [
            escape(passage.text[at:start]),
            f"<mark>{escape(passage.text[start:end])}</mark>",
        ]
        at = end
    text = printable("".join(pieces) + escape(passage.text[at:]))
    return f"<b>{printable(escape(passage.heading))}</b><pre>{text}</pre>"


def _beside(block: Beside) -> str:
    rows = ["<th>The history</th><th>What the model is sent</th>"]
    for folded, original, sent in block.rows:
        left = _passage(original) if original else ""
        if folded:
            summary = f"<summary>{len(folded):,} not sent</summary>"
            left = f"<details>{summary}{''.join(map(_passage, folded))}</details>{left}"
        rows.append(f"<td>{left}</td><td>{_passage(sent)}</td>")
    return '<table class="beside">' + "\n".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def as_svg(chart: Chart) -> str:
    """A chart as a file of its own."""
    return _chart(chart).replace("</title>", f"</title><style>{_THEME}</style>", 1) + "\n"


def as_html(title: str, blocks: Iterable[Block]) -> str:
    """One page that needs no script, font or network."""
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width,initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_THEME}\n{_PAGE}</style><h1>{escape(title)}</h1>",
    ]
    for block in blocks:
        note = "".join(f"<p>{escape(line)}</p>" for line in block.note.splitlines())
        if isinstance(block, Table):
            parts.append(f"<h2>{escape(block.title)}</h2><div>{_table(block)}</div>{note}")
        elif isinstance(block, Beside):
            parts.append(f"<h2>{escape(block.title)}</h2>{note}{_beside(block)}")
        else:
            picture = _chart(block) if isinstance(block, Chart) else _timeline(block)
            parts.append(f"<div>{picture}</div>{note}")
    return "\n".join([*parts, "</html>\n"])


def write(path: str, text: str) -> None:
    Path(path).write_text(re.sub("[\ud800-\udfff]", "\ufffd", text), encoding="utf-8")
