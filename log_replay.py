"""Replay agent logs through a trimmer, and measure what each model call would have been shown.

Only calls whose history exceeds the budget count. A needed value is an argument of the next tool
call that stood earlier in the history, and not in the system prompt.

kept     needed values that are present in what is sent
intact   needed values that are present in an unaltered message
prefix   history tokens that repeat the previous call's opening, which a provider can cache
saved    tokens not sent, as a share of the whole history
faults   calls that are over budget, break a call from its result, or lack a user or system message

These measure what is in the prompt, not whether the agent then succeeds.
"""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from memory_context import MemoryContext, _edited, _group, _Message, _Meter, _parsed, _read, _Unit
from memory_engine import estimate_tokens

__all__ = ["TRIMMERS", "Call", "measure", "model_calls", "size", "system_size", "text_of"]

History = list[dict[str, Any]]
Fit = Callable[[History], History]
Trimmer = Callable[[int], Fit]  # from max_tokens to a function that trims

_METER = _Meter(estimate_tokens, 1000, strip_thinking=False)
_PROSE = 8  # an argument of more words than this, on one line, is the model's own prose


class _Reader:
    """Reads each message object once. It holds on to the objects, so their ids stay unique."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, _Message]] = {}

    def __call__(self, raw: dict[str, Any]) -> _Message:
        if id(raw) not in self._seen:
            message = _read(raw)
            message.tokens = _METER.price(message.parts)
            self._seen[id(raw)] = (raw, message)
        return self._seen[id(raw)][1]

    def size(self, history: Iterable[dict[str, Any]]) -> int:
        return sum(self(raw).tokens for raw in history)

    def units(self, history: History) -> list[_Unit]:
        units: list[_Unit] = []
        _group([self(raw) for raw in history], units)
        return units


def size(history: History) -> int:
    return _Reader().size(history)


def system_size(history: History) -> int:
    return size([raw for raw in history if raw.get("role") in ("system", "developer")])


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, (dict, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    elif value is not None and not isinstance(value, bool):
        yield str(value).strip()


def _arguments(message: _Message) -> Iterator[str]:
    for part in message.parts:
        if part.kind in ("arguments", "input"):
            data = _parsed(part.text)
            yield from _leaves(part.text if data is None else data)


def _text(message: _Message) -> str:
    return "\n".join(filter(None, [message.text("said", "result"), *_arguments(message)]))


def text_of(raw: dict[str, Any], tool_names: bool = False) -> str:
    message = _read(raw)
    return "".join(f"{name}: " for _, name in message.calls if tool_names) + _text(message)


def _used(message: _Message) -> Iterator[str]:
    """Short arguments whole; from commands and code, the identifiers."""
    for argument in _arguments(message):
        words = argument.split()
        if len(words) == 1 or (len(argument) <= 40 and re.fullmatch(r"[\w ',-]+", argument)):
            yield argument
        elif len(words) <= _PROSE or re.search(r"[;{}|&=/]", argument):
            names = re.findall(r"[\w/][\w./@-]*\w", argument)
            yield from (name for name in names if re.search(r"[\d_/.]|[a-z][A-Z]", name))


def _contains(text: str, value: str) -> bool:
    escaped = re.escape(value)
    return value in text and bool(re.search(rf"{escaped}(?<!\w{escaped})(?!\w)", text))


# ---- The rivals --------------------------------------------------------------------------------


def _window(max_tokens: int, read: _Reader | None = None) -> Fit:
    """The system messages, then as many of the newest whole exchanges as fit."""
    reader = read or _Reader()

    def fit(history: History) -> History:
        units = reader.units(history)
        kept = {unit.start for unit in units if unit.role == "system"}
        room = max_tokens - reader.size(history[i] for i in kept)
        for unit in reversed(units):
            room -= 0 if unit.role == "system" else sum(m.tokens for m in unit.messages)
            if room < 0:
                break
            kept.update(range(unit.start, unit.stop))
        return [history[i] for i in sorted(kept)]

    return fit


def _masking(max_tokens: int) -> Fit:
    """Blank out tool results, oldest first and never the newest, then apply the window."""
    read = _Reader()
    window, masked = _window(max_tokens, read), dict[int, dict[str, Any]]()

    def fit(history: History) -> History:
        view, excess = list(history), read.size(history) - max_tokens
        for i, raw in enumerate(history[: read.units(history)[-1].start]):
            if excess > 0 and read(raw).results:
                if id(raw) not in masked:
                    results = (part.path for part in read(raw).parts if part.kind == "result")
                    masked[id(raw)] = _edited(raw, dict.fromkeys(results, "[output omitted]"))
                if (saving := read(raw).tokens - read(masked[id(raw)]).tokens) > 0:
                    view[i], excess = masked[id(raw)], excess - saving
        return window(view)

    return fit


def _fed_back(max_tokens: int) -> Fit:
    """`messages = context.fit(messages)`: only the last result is carried forward."""
    context, view, seen = MemoryContext(max_tokens), History(), 0

    def fit(history: History) -> History:
        nonlocal view, seen
        view, seen = context.fit(view + history[seen:]), len(history)
        return view

    return fit


TRIMMERS: dict[str, Trimmer] = {
    "fit": lambda max_tokens: MemoryContext(max_tokens).fit,
    "fit, fed back": _fed_back,
    "window": _window,
    "masking": _masking,
}


# ---- Measuring ---------------------------------------------------------------------------------


@dataclass(frozen=True)
class Call:
    at: int  # the model is shown the messages before this index
    tokens: int  # in that whole history
    needed: list[str]


def model_calls(log: History) -> list[Call]:
    """Every point at which the model was called, and the end if it would be called there."""
    read, calls, tokens, past, prompt = _Reader(), [], 0, "", ""
    units = read.units(log)
    for before, unit in zip([None, *units], units):
        if before and before.prompts and unit.role == "model":
            used = {
                value for message in unit.messages for value in _used(message) if len(value) > 2
            }
            needed = [v for v in sorted(used) if _contains(past, v) and not _contains(prompt, v)]
            calls.append(Call(unit.start, tokens, needed))
        tokens += sum(message.tokens for message in unit.messages)
        past += "\n".join(["", *map(_text, unit.messages)])
        prompt += unit.text("said", role="system") + "\n"
    return [*calls, Call(len(log), tokens, [])] if units[-1].prompts else calls


def _faulty(read: _Reader, history: History, view: History, max_tokens: int) -> bool:
    try:
        asked = any(unit.is_request for unit in read.units(view))
    except ValueError:
        return True
    lost = any(read(raw).role == "system" and raw not in view for raw in history)
    return lost or not asked or read.size(view) > max_tokens


def measure(runs: Iterable[tuple[History, int]], trimmer: Trimmer) -> dict[str, float | None]:
    """Replay each (log, max_tokens). A share is None where there was nothing to take it of."""
    n: Counter[str] = Counter()
    for log, max_tokens in runs:
        fit, read, previous = trimmer(max_tokens), _Reader(), History()
        for call in model_calls(log):
            history = log[: call.at]
            started = time.process_time_ns()
            view = fit(history)
            spent = time.process_time_ns() - started
            sent = [raw for raw in view if read(raw).role != "system"]
            if call.tokens > max_tokens:
                texts = [(_text(read(raw)), raw in history) for raw in sent] if call.needed else []
                found = [
                    [whole for text, whole in texts if _contains(text, v)] for v in call.needed
                ]
                same = takewhile(lambda pair: pair[0] == pair[1], zip(previous, sent))
                n.update(calls=1, ns=spent, faults=int(_faulty(read, history, view, max_tokens)))
                n.update(needed=len(found), kept=sum(map(bool, found)), intact=sum(map(any, found)))
                n.update(sent=read.size(sent), cached=read.size(raw for raw, _ in same))
                n.update(whole=call.tokens, saved=call.tokens - read.size(view))
            previous = sent
    shares = {
        "kept": "needed",
        "intact": "needed",
        "cached": "sent",
        "saved": "whole",
        "ns": "calls",
    }
    kept, intact, prefix, saved, ns = (n[a] / n[b] if n[b] else None for a, b in shares.items())
    figures = {"kept": kept, "intact": intact, "prefix": prefix, "saved": saved}
    return (
        figures | {key: n[key] for key in ("needed", "faults", "calls")} | {"ms": ns and ns / 1e6}
    )
