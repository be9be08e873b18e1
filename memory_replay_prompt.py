"""One call's prompt, and the fate of each message, for a reader."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from memory_context import MemoryContext
from memory_logs_files import History
from memory_messages_notes import LABEL, NOTE
from memory_replay_calls import Replay
from memory_replay_reading import prompt_text, size, text_of
from memory_report import Beside, Cell, Passage, Table, Timeline, clip, printable
from memory_terminal import progress

__all__: list[str] = []  # for the library's own use

_MOST_ROWS = 40  # of one log's messages, unless --all is given
_MOST_PAGE_CHARS = 4_000_000  # of the messages that were not sent
_TIMELINE_CALLS = 20
_OUR_WORDS = re.compile(
    rf"{NOTE}|{LABEL}"
    r"|\[… [^\n]*? …\]|\[#\d+, from earlier[^\n]*\]|\[end of what is repeated[^\n]*\]"
)


class Prompt:
    """What `fit` makes of the history at one model call, counted from 1, or at the last."""

    def __init__(self, replay: Replay, number: int | None, max_tokens: int) -> None:
        self.replay, self.context = replay, MemoryContext(max_tokens)
        self._points = [*replay.points] or [len(replay.log)]
        number, calls = number or len(self._points), len(self._points)
        if number > calls:
            raise ValueError(f"--call is {number}, and the conversation has {calls} model calls")
        self._history = replay.log[: self._points[number - 1]]
        self.title = f"What does the model see at call {number} of {calls}?"

    @cached_property
    def sent(self) -> History:
        return self.context.fit(self._history)

    @cached_property
    def _report(self) -> list[dict[str, Any]]:
        self.context.fit(self._history)
        return self.context.explain()

    @cached_property
    def _sources(self) -> dict[int, dict[str, Any]]:
        return {entry["position"]: entry for entry in self._report}

    def _note(self) -> str:
        actions = Counter(entry["action"] for entry in self._report)
        fates = ", ".join(f"{count:,} {action}" for action, count in actions.items())
        tokens = sum(entry["tokens"] for entry in self._report)
        if actions.keys() == {"kept"}:
            return f"All {tokens:,} tokens are sent."
        return (
            f"{tokens:,} tokens became {size(self.sent):,}: {fates}. A ghosted message has a line "
            "in a note. Reasons are as of the last compaction."
        )

    def _passage(self, position: int) -> Passage:
        raw, entry = self.sent[position], self._sources.get(position)
        role, text = prompt_text(raw)
        if entry and raw is self._history[entry["index"]]:
            return Passage(f"#{entry['index']} {role}", text)
        heading = f"{role}, written by fit"
        if entry:
            change = "shortened" if entry["action"] == "shortened" else "with a note"
            heading = f"#{entry['index']} {role}, {change}"
        return Passage(heading, text, [mark.span() for mark in _OUR_WORDS.finditer(text)])

    def as_text(self) -> str:
        passages = map(self._passage, range(len(self.sent)))
        messages = (f"--- {passage.heading}\n{passage.text}" for passage in passages)
        return printable("\n\n".join([f"== {self.title}\n{self._note()}", *messages]))

    def beside(self) -> Beside:
        note = f"{self._note()} The words that fit wrote are highlighted."
        return Beside(self.title, list(self._rows()), note)

    def _rows(self) -> Iterator[tuple[list[Passage], Passage | None, Passage]]:
        left_out = [entry["index"] for entry in self._report if entry["position"] is None]
        chars = _MOST_PAGE_CHARS // max(1, len(left_out))
        for position in range(len(self.sent)):
            later = (self._sources.get(k) for k in range(position, len(self.sent)))
            index = next((entry["index"] for entry in later if entry), len(self._history))
            gap = [self._original(i, chars) for i in left_out if i < index]
            del left_out[: len(gap)]
            is_ours = position not in self._sources
            yield (
                gap,
                None if is_ours else self._original(index, _MOST_PAGE_CHARS),
                self._passage(position),
            )

    def _original(self, index: int, chars: int) -> Passage:
        (role, text), entry = prompt_text(self._history[index]), self._report[index]
        heading = (
            f"#{index} {role}, {entry['tokens']:,} tokens: {entry['action']} ({entry['reason']})"
        )
        if len(text) > chars:
            text = f"{text[:chars]}\n(and {len(text) - chars:,} more characters)"
        return Passage(heading, text)

    def _fate(self, entry: dict[str, Any]) -> list[Cell]:
        raw = self._history[entry["index"]]
        text = clip(text_of(raw, tool_names=True), 44)
        return [str(entry["index"]), prompt_text(raw)[0], entry["action"], entry["reason"], text]

    def fates(self, is_whole: bool) -> Table:
        """The messages that are sent, with a row for each run of those that are not."""
        rows: list[list[Cell]] = []
        for is_gap, run_of in groupby(self._report, lambda entry: entry["position"] is None):
            entries = list(run_of)
            if is_gap and len(entries) > 1 and not is_whole:
                ghosts = sum(entry["action"] == "ghosted" for entry in entries)
                span = f"{entries[0]['index']}-{entries[-1]['index']}"
                rows.append([span, "", "left out", f"a note has lines for {ghosts}", ""])
            else:
                rows += map(self._fate, entries)
        note = f"{self._note()} Add --call K to print the prompt of call K, in full."
        if len(rows) > _MOST_ROWS and not is_whole:
            rows = [*rows[: _MOST_ROWS // 4], ["..."] * 5, *rows[-_MOST_ROWS * 3 // 4 :]]
            note += " Add --all to list every message."
        return Table(self.title, ["#", "role", "fate", "why", "text"], rows, note)

    def timeline(self) -> Timeline:
        """Some messages at some calls. Each of those stands for the calls up to the next."""
        shades, log = {"kept": 1.0, "shortened": 0.6, "ghosted": 0.2}, self.replay.log
        rows = {i: dict[int, float]() for i in range(0, len(log), len(log) // 60 + 1)}
        calls = len(self._points)
        step = calls // (_TIMELINE_CALLS if len(log) < 1000 else _TIMELINE_CALLS // 2) + 1
        for k in progress(range(0, calls, step), "timeline"):
            with suppress(ValueError):  # reported by the tables, if it matters
                self.context.fit(log[: self._points[k]])
            for entry in self.context.explain():
                if entry["index"] in rows and entry["action"] in shades:
                    numbers = range(k + 1, min(calls, k + step) + 1)
                    rows[entry["index"]] |= dict.fromkeys(numbers, shades[entry["action"]])
        labels = {i: f"{i} {prompt_text(log[i])[0]}: {text_of(log[i], True)}" for i in rows}
        note = "Solid: kept whole. Medium: shortened. Pale: a line in a note. Blank: dropped."
        if step > 1:
            note += f" One call in {step} was looked at."
        return Timeline(
            "Each message as it fades", "model call", [(labels[i], rows[i]) for i in rows], note
        )
