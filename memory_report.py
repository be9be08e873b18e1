"""Output for people: tables as text or HTML, charts as SVG, progress, and one-line errors."""

from __future__ import annotations

import argparse
import io
import logging
import math
import os
import re
import sys
import textwrap
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import NoReturn, TypeVar

__all__: list[str] = []  # for the library's own use

# ---- What a report is made of, and its tables as text -------------------------------------------

Cell = str | float | tuple[float, float] | None  # a pair is a mean and its interval's half-width
Point = tuple[float, float]


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    reference: bool = False  # a floor or a ceiling, drawn in grey
    dots: Sequence[Point] = ()
    crosses: Sequence[Point] = ()


@dataclass(frozen=True)
class Chart:
    """Lines whose y runs from 0 to 1."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    note: str = ""


@dataclass(frozen=True)
class Timeline:
    """A row for each thing, shaded by its strength, from 0 to 1, at each whole x."""

    title: str
    x_label: str
    rows: Sequence[tuple[str, dict[int, float]]] = field(default_factory=list)
    note: str = ""


@dataclass(frozen=True)
class MessageView:
    """A message, under a heading. The spans of `marked` are highlighted."""

    heading: str
    text: str
    marked: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class SideBySide:
    """A history beside its prompt. A row is (messages omitted before, original, as sent)."""

    title: str
    rows: Sequence[tuple[Sequence[MessageView], MessageView | None, MessageView]]
    note: str = ""


Block = Table | Chart | Timeline | SideBySide


def one_line(text: str, width: int) -> str:
    """One printable line of at most `width` characters, so a log cannot drive the terminal."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 20 * width]).split())
    return line if len(line) <= width else line[: width - 3] + "..."


_CONTROL = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"  # the last two reorder text


def printable(text: str) -> str:
    """A text with its lines and tabs, and with any other control character spelled out."""
    return re.sub(_CONTROL, lambda c: ascii(c[0])[1:-1], text)


def cell_text(value: Cell) -> str:
    if isinstance(value, tuple):
        return f"{value[0]:.2f}+-{value[1]:.2f}".replace("+-0.", "+-.")
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 100 else f"{value:,.0f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else value


def is_text_column(table: Table, column: int) -> bool:
    return all(isinstance(row[column], str) for row in table.rows)


def as_text(blocks: Iterable[Block]) -> str:
    """The tables, aligned. Pictures are left to the HTML page."""
    pages = []
    for table in (block for block in blocks if isinstance(block, Table)):
        grid = [list(table.columns), *([*map(cell_text, row)] for row in table.rows)]
        columns = []
        for i, cells in enumerate(zip(*grid)):
            align = str.ljust if is_text_column(table, i) else str.rjust
            width = max(map(len, cells))
            columns.append([align(cell, width) for cell in cells])
        lines = ["  ".join(row).rstrip() for row in zip(*columns)]
        note = [line for part in table.note.splitlines() for line in textwrap.wrap(part, 100)]
        pages.append("\n".join([f"== {table.title}", *lines, *note]))
    return "\n\n".join(pages)


# ---- As one HTML page, with its pictures in SVG -------------------------------------------------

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
        self.left = left
        self.right = _WIDTH - right
        self.top = 40
        self.bottom = bottom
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
        dash = _DASHES[i % len(_DASHES)]
        width = 3.2 if i == 0 else 2
        line = " ".join(f"{frame.x(a):.1f},{y(b):.1f}" for a, b in series.points)
        key = frame.top + 8 + 22 * i
        marks += [
            f'<g stroke="{colour}" stroke-width="{width}" stroke-linejoin="round" fill="none">',
            f'<polyline stroke-dasharray="{dash}" points="{line}"/>',
            f'<path stroke-dasharray="{dash}" d="M{frame.right + 20} {key}h34"/>',
        ]
        for a, b in series.dots:
            marks.append(f'<circle cx="{frame.x(a):.1f}" cy="{y(b):.1f}" r="3" fill="{colour}"/>')
        for a, b in series.crosses:
            marks.append(f'<path d="M{frame.x(a) - 5:.1f} {y(b) - 5:.1f}l10 10m0-10l-10 10"/>')
        marks += ["</g>", _label(frame.right + 60, key + 4, series.name)]
    return frame.svg(chart.title, chart.x_label, marks)


def _shade_runs(strengths: dict[int, float]) -> list[list[float]]:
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
        marks.append(_label(8, top + 11, one_line(label, 46 - wide // 2)))
        marks += [
            f'<rect x="{frame.x(a):.1f}" y="{top}" width="{frame.x(b) - frame.x(a):.1f}" '
            f'height="13" fill="#2b8cd1" opacity="{shade}" shape-rendering="crispEdges"/>'
            for a, b, shade in _shade_runs(strengths)
        ]
    return frame.svg(timeline.title, timeline.x_label, marks)


def _table(table: Table) -> str:
    kinds = [' class="text"' if is_text_column(table, i) else "" for i in range(len(table.columns))]
    rows = [[f"<th{kind}>{escape(name)}</th>" for kind, name in zip(kinds, table.columns)]]
    for row in table.rows:
        cells = (
            cell_text(v).replace("+-", " ±") if isinstance(v, tuple) else cell_text(v) for v in row
        )
        rows.append([f"<td{kind}>{escape(cell)}</td>" for kind, cell in zip(kinds, cells)])
    return "<table>" + "\n".join(f"<tr>{''.join(row)}</tr>" for row in rows) + "</table>"


def _passage(passage: MessageView) -> str:
    pieces = []
    at = 0
    for start, end in passage.marked:
        pieces += [
            escape(passage.text[at:start]),
            f"<mark>{escape(passage.text[start:end])}</mark>",
        ]
        at = end
    text = printable("".join(pieces) + escape(passage.text[at:]))
    return f"<b>{printable(escape(passage.heading))}</b><pre>{text}</pre>"


def _beside(block: SideBySide) -> str:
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
        elif isinstance(block, SideBySide):
            parts.append(f"<h2>{escape(block.title)}</h2>{note}{_beside(block)}")
        else:
            picture = _chart(block) if isinstance(block, Chart) else _timeline(block)
            parts.append(f"<div>{picture}</div>{note}")
    return "\n".join([*parts, "</html>\n"])


def write(path: str, text: str) -> None:
    Path(path).write_text(re.sub("[\ud800-\udfff]", "\ufffd", text), encoding="utf-8")


# ---- At the terminal ----------------------------------------------------------------------------

_LOG = logging.getLogger(__name__)
_QUIET_SECONDS = 5

T = TypeVar("T")


def make_parser(doc: str | None) -> argparse.ArgumentParser:
    """An argument parser whose help is the script's docstring, laid out as written."""
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def fraction(text: str) -> float:
    if not (re.fullmatch(r"\d*\.?\d+", text) and float(text) <= 1):
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, not {text!r}")
    return float(text)


def why_no_file(path: Path) -> str:
    """Why no file can be written at this path, or an empty string."""
    if path.is_dir():
        return "it is a folder"
    return "" if path.parent.is_dir() else "its folder does not exist"


def check_writable(*paths: str | None, inputs: Sequence[str | None] = ()) -> None:
    """Reject an unusable output path before a long run starts."""
    for path in map(Path, filter(None, paths)):
        cause = why_no_file(path)
        if cause:
            raise ValueError(f"cannot write {path}: {cause}")
        if path.resolve() in (Path(name).resolve() for name in inputs if name):
            raise ValueError(f"cannot write {path}: it is the input")


def progress(items: Sequence[T], label: str) -> Generator[T, None, None]:
    """Yield the items, counting them off on standard error if that is a terminal."""
    from multiprocessing import parent_process  # too slow for the hook's start

    if not sys.stderr.isatty() or parent_process():
        yield from _log_progress(items, label)
        return
    try:
        for done, item in enumerate(items):
            print(f"\r{label}: {done}/{len(items)}\x1b[K", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _log_progress(items: Sequence[T], label: str) -> Generator[T, None, None]:
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last >= _QUIET_SECONDS:
            _LOG.info("%s: %d/%d", label, done, len(items))
            last = time.monotonic()
        yield item


def print_error(cause: str) -> None:
    print(f"error: {printable(' '.join(cause.splitlines()))}", file=sys.stderr)


def run(main: Callable[[], int | None], on_error: int = 1) -> NoReturn:
    """Run a script's `main` and exit with its status. A user's error prints no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = main()
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # the reader closed the pipe, so the exit must not flush to it
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        status = on_error
    except ValueError as error:
        print_error(str(error))
        status = on_error
    sys.exit(status)
