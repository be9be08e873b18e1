"""Show what `fit` would cost, lose and send on a log: `fading-memory replay`."""

from __future__ import annotations

import gc
import json
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from memory_context import MemoryContext
from memory_logs import Log, latest, read_log
from memory_logs_files import History
from memory_messages import traits_for
from memory_messages_formats import read
from memory_messages_groups import LABEL, NOTE
from memory_replay import (
    CACHED_PRICE,
    FRESH_PRICE,
    TRIMMERS,
    Reader,
    Replay,
    bill,
    count_once,
    prompt_text,
    sample,
    text_of,
)
from memory_report import (
    Block,
    Cell,
    MessageView,
    SideBySide,
    Table,
    Timeline,
    as_html,
    as_text,
    check_writable,
    one_line,
    printable,
    progress,
    write,
)

__all__: list[str] = []  # for the library's own use

# ---- One call's prompt, and what happened to each message ---------------------------------------

_MAX_ROWS = 40  # of one log's messages, unless --all is given
_MAX_PAGE_CHARS = 4_000_000  # of the messages that were not sent
_TIMELINE_CALLS = 20
_GENERATED_TEXT = re.compile(
    rf"{NOTE}|{LABEL}"
    r"|\[… [^\n]*? …\]|\[#\d+, from earlier[^\n]*\]|\[end of what is repeated[^\n]*\]"
)


class Prompt:
    """The prompt that `fit` builds for model call `number`, counted from 1. None is the last."""

    def __init__(self, replay: Replay, number: int | None, context: MemoryContext) -> None:
        self.replay = replay
        self.context = context
        self._points = [*replay.points] or [len(replay.log)]
        calls = len(self._points)
        number = number or calls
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
        sent = Reader(self.replay.count).size(self.sent)
        if actions.keys() == {"kept"}:
            return f"All {tokens:,} tokens are sent."
        return (
            f"{tokens:,} tokens became {sent:,}: {fates}. A ghosted message has a line "
            "in a note. Reasons are as of the last compaction."
        )

    def _passage(self, position: int) -> MessageView:
        raw = self.sent[position]
        entry = self._sources.get(position)
        role, text = prompt_text(raw)
        if entry and raw is self._history[entry["index"]]:
            return MessageView(f"#{entry['index']} {role}", text)
        heading = f"{role}, written by fit"
        if entry:
            change = "shortened" if entry["action"] == "shortened" else "with a note"
            heading = f"#{entry['index']} {role}, {change}"
        return MessageView(heading, text, [mark.span() for mark in _GENERATED_TEXT.finditer(text)])

    def as_text(self) -> str:
        passages = map(self._passage, range(len(self.sent)))
        messages = (f"--- {passage.heading}\n{passage.text}" for passage in passages)
        return printable("\n\n".join([f"== {self.title}\n{self._note()}", *messages]))

    def beside(self) -> SideBySide:
        note = f"{self._note()} The words that fit wrote are highlighted."
        return SideBySide(self.title, list(self._rows()), note)

    def _rows(self) -> Iterator[tuple[list[MessageView], MessageView | None, MessageView]]:
        left_out = [entry["index"] for entry in self._report if entry["position"] is None]
        chars = _MAX_PAGE_CHARS // max(1, len(left_out))
        for position in range(len(self.sent)):
            later = (self._sources.get(k) for k in range(position, len(self.sent)))
            index = next((entry["index"] for entry in later if entry), len(self._history))
            gap = [self._original(i, chars) for i in left_out if i < index]
            del left_out[: len(gap)]
            is_generated = position not in self._sources
            original = None if is_generated else self._original(index, _MAX_PAGE_CHARS)
            yield gap, original, self._passage(position)

    def _original(self, index: int, chars: int) -> MessageView:
        role, text = prompt_text(self._history[index])
        entry = self._report[index]
        heading = (
            f"#{index} {role}, {entry['tokens']:,} tokens: {entry['action']} ({entry['reason']})"
        )
        if len(text) > chars:
            text = f"{text[:chars]}\n(and {len(text) - chars:,} more characters)"
        return MessageView(heading, text)

    def _fate(self, entry: dict[str, Any]) -> list[Cell]:
        raw = self._history[entry["index"]]
        text = one_line(text_of(raw, tool_names=True), 44)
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
        if len(rows) > _MAX_ROWS and not is_whole:
            rows = [*rows[: _MAX_ROWS // 4], ["..."] * 5, *rows[-_MAX_ROWS * 3 // 4 :]]
            note += " Add --all to list every message."
        return Table(self.title, ["#", "role", "fate", "why", "text"], rows, note)

    def timeline(self) -> Timeline:
        """A sample of messages at a sample of calls. A call's shade extends to the next one."""
        shades = {"kept": 1.0, "shortened": 0.6, "ghosted": 0.2}
        log = self.replay.log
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


# ---- The cost and the losses --------------------------------------------------------------------

_LABELS = {
    "fit": "fit",
    "masking": "masking",
    "stepped": "stepped window",
    "window": "plain window",
}
_LOSSES = {
    "said": "Said: the user's newest messages, word for word",
    "told": "Told: the model's paragraphs, from the whole log",
    "acted": "Acted: the newest changes, with their outcome",
    "quoted": "Quoted: the text that the next edit replaces",
    "kept": "Kept: earlier values that the next call uses",
}
Counts = dict[str, Counter[str]]  # by trimmer


def _replay_all(replays: list[Replay], chosen: list[set[int]], shown: Prompt) -> Counts:
    counts: Counts = {name: Counter() for name in _LABELS}
    max_tokens = shown.context.max_tokens
    for name, total in counts.items():
        with closing(progress(range(sum(map(len, chosen))), f"{_LABELS[name]}, calls")) as ticks:
            for replay, points in filter(itemgetter(1), zip(replays, chosen)):
                is_shown = name == "fit" and replay is shown.replay  # so that it is read only once
                fit = shown.context.fit if is_shown else TRIMMERS[name](max_tokens, replay.count)
                total.update(replay.counts(max_tokens, fit, points, partial(next, ticks)))
    return counts


_NEGLIGIBLE = 0.02  # a smaller difference in a share or a bill is not worth a verdict


def _shares(tally: Counter[str]) -> dict[str, float]:
    return {key: tally[key] / tally[f"all {key}"] for key in _LOSSES if tally[f"all {key}"]}


def _relative_cost(ours: float, other: float) -> str:
    change = ours / other - 1
    if abs(change) < _NEGLIGIBLE:
        return "about the same"
    return f"{abs(change):.0%} {'more' if change > 0 else 'less'}"


def _verdict(counts: Counts, price: float, is_sample: bool) -> Table:
    """Compare `fit` with masking on the bill, and on the mean share in the table of losses."""
    ours, masking = (bill(counts[name], price) for name in ("fit", "masking"))
    kept, rival = (fmean(_shares(counts[name]).values() or [1]) for name in ("fit", "masking"))
    if abs(kept - rival) < _NEGLIGIBLE:
        keeps = "about as much as"
    else:
        keeps = "more than" if kept > rival else "less than"
    title = f"fit keeps {keeps} masking, and costs {_relative_cost(ours, masking)}"
    lines = [
        f"On average it shows {kept:.0%} of what the table of losses counts. Masking, which blanks "
        f"old tool results, shows {rival:.0%}.",
        f"Against sending everything, fit costs {_relative_cost(ours, 1)}, with a cached token at "
        f"{price:g} of the input price. Give your model's with --cached-price.",
    ]
    if ours > 1:
        lines.append("Each cut loses the cache. If the model has the room, do not trim.")
    return Table(
        f"Verdict{', from a sample' if is_sample else ''}: {title}", [], [], "\n".join(lines)
    )


def _cost_table(counts: Counts, price: float) -> Table:
    whole = counts["fit"]
    totals = {"send everything": (whole["all saved"], whole["all cached"], 1.0)}
    for name, tally in counts.items():
        totals[_LABELS[name]] = (
            tally["all saved"] - tally["saved"],
            tally["cached"],
            bill(tally, price),
        )
    rows: list[list[Cell]] = [
        [name, round(sent / whole["calls"]), f"{cached / max(1, sent):.0%}", f"{cost:.2f}"]
        for name, (sent, cached, cost) in totals.items()
    ]
    note = (
        f"The bill is for input, with a cached token at {price:g} and any other at {FRESH_PRICE}, "
        "and a cache that never expires. When the budget is full, masking blanks the oldest tool "
        "results, and the stepped window drops the oldest messages but the first request. Both go "
        "down to 60%."
    )
    return Table("What would it cost?", ["", "tokens a call", "cached", "bill"], rows, note)


def _loss_table(counts: Counts) -> Table:
    def share(tally: Counter[str], key: str) -> str:
        shown = tally[key]
        wanted = tally[f"all {key}"]
        percent = 100 if shown == wanted else min(99, round(100 * shown / wanted))
        return f"{shown:,} of {wanted:,} ({percent}%)"

    measured = _shares(counts["fit"])
    rows: list[list[Cell]] = [
        [_LOSSES[key], *(share(tally, key) for tally in counts.values())] for key in measured
    ]
    rows.append(
        [
            "Calls that are invalid, or have no request",
            *(str(tally["faults"]) for tally in counts.values()),
        ]
    )
    note = "Each is counted at every call. This is what the prompt holds, not how the agent fares."
    absent = [key for key in _LOSSES if key not in measured]
    if absent:
        note += f" These calls have nothing to measure for: {', '.join(absent)}."
    return Table("What would be lost?", ["Still shown", *_LABELS.values()], rows, note)


def summary(
    layout: str, replays: list[Replay], shown: Prompt, factor: float, args: Namespace
) -> list[Block]:
    max_tokens = shown.context.max_tokens
    sizes = [tokens for replay in replays for tokens in replay.points.values()]
    chosen = sample(replays, max_tokens, args.exact)
    over = sum(tokens > max_tokens for tokens in sizes)
    taken = sum(map(len, chosen))
    notes = []
    if taken < over:
        notes.append(
            f"The figures are estimates, from {taken:,} of the calls over the budget, in stretches "
            "spread over the log. Add --exact to replay them all."
        )
    elif over:
        notes.append("The figures are for the calls over the budget. The others are sent whole.")
    if factor != 1:
        notes.append(f"Tokens are counted for Claude, at {factor} times the estimate. See --model.")
    columns = ["conversations", "messages", "model calls", "largest prompt", "calls over budget"]
    messages = sum(len(replay.log) for replay in replays)
    row = [len(replays), messages, len(sizes), max(sizes, default=0), over]
    title = f"Read as {layout}, with a budget of {max_tokens:,} tokens"
    about = Table(title, columns, [row], "\n".join(notes))
    if not over:
        why = f"No model call's history exceeds {max_tokens:,} tokens. Try a smaller --max-tokens."
        return [Table("Verdict: there is nothing to trim", [], [], why), about]
    counts = _replay_all(replays, chosen, shown)
    price = CACHED_PRICE if args.cached_price is None else args.cached_price
    verdict = _verdict(counts, price, taken < over)
    return [verdict, about, _cost_table(counts, price), _loss_table(counts)]


# ---- The whole report ---------------------------------------------------------------------------

_MAX_LOG_TOKENS = 5_000_000  # of one conversation
_USUAL_ROOM = 2000  # beyond the system prompt


def check_html_path(args: Namespace) -> None:
    """Refuse to overwrite a file that is not HTML, as when `--html` is mistaken for a flag."""
    check_writable(args.html, inputs=[args.log])
    if args.html and Path(args.html).is_file():
        with open(args.html, "rb") as file:
            if file.read(1) not in (b"", b"<"):
                raise ValueError(f"--html would write over {args.html}, which is not a page")


def open_log(path: str) -> Log:
    gc.set_threshold(100_000)  # a log is many objects and little garbage
    return read_log(path, partial(progress, label="checking"))


def fixed_budget(largest: int) -> int:
    return _USUAL_ROOM


def default_budget(largest: int) -> int:
    """A round quarter of the largest prompt, so that there is something to trim in any log."""
    return min(100_000, max(300, int(float(f"{largest / 4:.1g}"))))


def show(layout: str, logs: list[History], args: Namespace, room: Callable[[int], int]) -> None:
    """Print the report. `room` maps the largest prompt's tokens to the default budget.

    Both of those figures exclude the system prompt.
    """
    if (args.conversation or 1) > len(logs):
        raise ValueError(f"--conversation is {args.conversation}, and the file has {len(logs)}")
    chosen = logs[args.conversation - 1] if args.conversation else max(logs, key=len)
    traits = traits_for(args.model, [read(raw) for raw in chosen])

    def count(text: str) -> int:
        return traits.scaled(count_once(text))

    replays = [Replay(log, count) for log in progress(latest(logs), "reading")]
    max_tokens = _budget(replays, args.max_tokens, room)
    replay = next((each for each in replays if each.log is chosen), None) or Replay(chosen, count)
    prompt = Prompt(replay, args.call, MemoryContext(max_tokens, args.model, count_tokens=count))
    is_prompt_only = (args.call or args.json) and not args.html
    tables = [] if is_prompt_only else summary(layout, replays, prompt, traits.token_factor, args)
    if len(logs) > 1:
        request = next((text for who, text in map(prompt_text, replay.log) if who == "user"), "")
        prompt.title += f' In conversation {logs.index(chosen) + 1}: "{one_line(request, 40)}"'
    if args.html:
        blocks = [*tables, prompt.beside(), prompt.timeline()]
        write(args.html, as_html("fading-memory replay", blocks))
    if args.json:
        print(json.dumps(prompt.sent, indent=1))
    else:
        print(prompt.as_text() if args.call else as_text([*tables, prompt.fates(args.all)]))


def _budget(replays: list[Replay], given: int | None, room: Callable[[int], int]) -> int:
    largest = max(max(replay.points.values(), default=0) for replay in replays)
    if largest > _MAX_LOG_TOKENS:
        raise ValueError(
            f"a conversation has {largest:,} tokens, and the limit is {_MAX_LOG_TOKENS:,}"
        )
    system = max(replay.system_tokens for replay in replays)
    max_tokens = given or system + room(largest - system)
    if max_tokens <= system:
        beyond = max(max_tokens, _USUAL_ROOM)
        raise ValueError(
            f"the system prompt alone has {system:,} tokens, and --max-tokens includes it; "
            f"for {beyond:,} beyond it, give --max-tokens {system + beyond}"
        )
    return max_tokens
