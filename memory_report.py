"""What a report is made of, and its tables as text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

__all__: list[str] = []  # for the library's own use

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
class Passage:
    """A message, under a heading. The spans of `marked` are highlighted."""

    heading: str
    text: str
    marked: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class Beside:
    """Each row has passages that were not sent, an original, and what was sent for them."""

    title: str
    rows: Sequence[tuple[Sequence[Passage], Passage | None, Passage]]
    note: str = ""


Block = Table | Chart | Timeline | Beside


def clip(text: str, width: int) -> str:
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
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else value


def is_text(table: Table, column: int) -> bool:
    return all(isinstance(row[column], str) for row in table.rows)


def as_text(blocks: Iterable[Block]) -> str:
    """The tables, aligned. Pictures are left to the HTML page."""
    pages = []
    for table in (block for block in blocks if isinstance(block, Table)):
        grid = [list(table.columns), *([*map(cell_text, row)] for row in table.rows)]
        columns = []
        for i, cells in enumerate(zip(*grid)):
            align, width = str.ljust if is_text(table, i) else str.rjust, max(map(len, cells))
            columns.append([align(cell, width) for cell in cells])
        lines = ["  ".join(row).rstrip() for row in zip(*columns)]
        note = [line for part in table.note.splitlines() for line in textwrap.wrap(part, 100)]
        pages.append("\n".join([f"== {table.title}", *lines, *note]))
    return "\n\n".join(pages)
