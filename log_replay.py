"""Replay agent logs through a trimmer, and measure what each model call would have been shown.

Only calls whose history exceeds the budget count.

said     the user's newest messages, as many as fit in 15% of the room, shown word for word
acted    the newest 30 changes (tool and target, as `fit` tells them), shown with their outcome
quoted   text that the next edit replaces, shown word for word, if it stood earlier
kept     arguments of the next call that stood earlier, and not in the system prompt, and are shown
intact   the same, but only in an unaltered message
bill     input cost against sending everything, if a cached token costs 0.1 and any other 1.25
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
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any

from memory_context import MemoryContext
from memory_engine import estimate_tokens
from memory_excerpts import Digest, Ghost, Settings, parsed
from memory_formats import Group, Message, Meter, edited, read, regroup

__all__ = ["TRIMMERS", "Call", "measure", "model_calls", "size", "system_size", "text_of"]

History = list[dict[str, Any]]
Fit = Callable[[History], History]
Trimmer = Callable[[int], Fit]  # from max_tokens to a function that trims

_METER = Meter(estimate_tokens, 1000)
_PROSE = 8  # an argument of more words than this, on one line, is the model's own prose
_CACHED_PRICE, _FRESH_PRICE = 0.1, 1.25


class _Reader:
    """Reads each message object once. It holds on to the objects, so their ids stay unique."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Message]] = {}
        self._texts: dict[int, str] = {}

    def __call__(self, raw: dict[str, Any]) -> Message:
        if id(raw) not in self._seen:
            message = read(raw)
            message.tokens = _METER.weigh(message)
            self._seen[id(raw)] = (raw, message)
        return self._seen[id(raw)][1]

    def text(self, raw: dict[str, Any]) -> str:
        if id(raw) not in self._texts:
            self._texts[id(raw)] = _text(self(raw))
        return self._texts[id(raw)]

    def size(self, history: Iterable[dict[str, Any]]) -> int:
        return sum(self(raw).tokens for raw in history)

    def groups(self, history: History) -> list[Group]:
        groups: list[Group] = []
        regroup(groups, [self(raw) for raw in history], 0, _METER)
        return [group for group in groups if group.given]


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


def _arguments(message: Message) -> Iterator[str]:
    for part in message.parts:
        if part.kind == "arguments":
            data = parsed(part.text)
            yield from _leaves(part.text if data is None else data)


def _text(message: Message) -> str:
    return "\n".join(filter(None, [message.text("said", "result"), *_arguments(message)]))


def text_of(raw: dict[str, Any], tool_names: bool = False) -> str:
    message = read(raw)
    return "".join(f"{call.name}: " for call in message.calls if tool_names) + _text(message)


def _used(calls: Iterable[Ghost]) -> Iterator[str]:
    """Short arguments whole; from commands and code, the identifiers."""
    for argument in _leaves([call.arguments for call in calls]):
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


def _newest(groups: list[Group], room: float) -> int:
    """Where the newest whole exchanges that fit in `room` start."""
    start = groups[-1].stop if groups else 0
    for group in reversed(groups):
        room -= 0 if group.role == "system" else sum(entry.tokens for entry in group.given)
        if room < 0:
            break
        start = group.start
    return start


def _window(max_tokens: int, reader: _Reader | None = None) -> Fit:
    """The system messages, then as many of the newest whole exchanges as fit."""
    seen = reader or _Reader()

    def fit(history: History) -> History:
        system = [raw for raw in history if seen(raw).role == "system"]
        start = _newest(seen.groups(history), max_tokens - seen.size(system))
        return [raw for i, raw in enumerate(history) if i >= start or seen(raw).role == "system"]

    return fit


def _stepped(max_tokens: int) -> Fit:
    """Keep the first request, and when the budget is full, cut the rest to 60% of its room."""
    seen, start = _Reader(), 0

    def fit(history: History) -> History:
        nonlocal start
        first = next((i for i, raw in enumerate(history) if seen(raw).role == "user"), -1)
        fixed = {i for i, raw in enumerate(history) if i <= first or seen(raw).role == "system"}
        room = max_tokens - seen.size(history[i] for i in fixed)
        if seen.size(raw for i, raw in enumerate(history) if i >= start and i not in fixed) > room:
            groups = seen.groups(history)
            start = min(_newest(groups, 0.6 * room), max(groups[-1].start, _newest(groups, room)))
        return [raw for i, raw in enumerate(history) if i >= start or i in fixed]

    return fit


def _masking(max_tokens: int) -> Fit:
    """Blank out tool results, oldest first and never the newest, then apply the window."""
    seen = _Reader()
    window, masked = _window(max_tokens, seen), dict[int, dict[str, Any]]()

    def fit(history: History) -> History:
        view, excess = list(history), seen.size(history) - max_tokens
        for i, raw in enumerate(history[: seen.groups(history)[-1].start]):
            if excess > 0 and seen(raw).results:
                if id(raw) not in masked:
                    results = (part.path for part in seen(raw).parts if part.kind == "result")
                    masked[id(raw)] = edited(raw, dict.fromkeys(results, "[output omitted]"))
                if (saving := seen(raw).tokens - seen(masked[id(raw)]).tokens) > 0:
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
    "stepped": _stepped,
    "masking": _masking,
}


# ---- Measuring ---------------------------------------------------------------------------------


@dataclass(frozen=True)
class Call:
    """A model call, and what it would want to be shown."""

    at: int  # the model is shown the messages before this index
    tokens: int  # in that whole history
    needed: list[str] = field(default_factory=list)
    quoted: list[str] = field(default_factory=list)  # without layout
    requests: list[str] = field(default_factory=list)  # newest first
    changes: list[Ghost] = field(default_factory=list)


def _without_layout(text: str) -> str:
    """A file's text without white space, or the line numbers that a viewer adds."""
    return "".join(re.sub(r"(?m)^ *\d+[\t→]", "", text).split())


def model_calls(log: History) -> list[Call]:
    """Every point at which the model was called, and the end if it would be called there."""
    seen, calls, tokens = _Reader(), [], 0
    past = dense_past = prompt = ""
    requests: dict[str, None] = {}
    changes: dict[str, Ghost] = {}
    groups = seen.groups(log)
    for before, group in zip([None, *groups], [*groups, None]):
        made = [g for g in Digest(group, Settings(_METER)).ghosts if g.is_call] if group else []
        if before and not before.is_reply and (group is None or group.role == "model"):
            used = sorted({value for value in _used(made) if len(value) > 2})
            old = (str(v) for call in made for k, v in call.arguments.items() if k[:3] == "old")
            call = Call(
                before.stop,
                tokens,
                [
                    value
                    for value in used
                    if _contains(past, value) and not _contains(prompt, value)
                ],
                [text for text in map(_without_layout, old) if text and text in dense_past],
                list(islice(reversed(requests), 1000)),
                list(islice(reversed(changes.values()), 30)),
            )
            calls.append(call)
        if group is None:
            break
        text = "\n".join(map(seen.text, log[group.start : group.stop]))
        tokens += seen.size(log[group.start : group.stop])
        past, dense_past = f"{past}\n{text}", dense_past + _without_layout(text)
        prompt += group.text("said", role="system")
        if len(words := group.words.strip()) >= 20:
            requests.pop(words, None)
            requests[words] = None
        for ghost in (ghost for ghost in made if ghost.kind == "change" and not ghost.is_shell):
            changes.pop(ghost.head, None)
            changes[ghost.head] = ghost
    return calls


def _faulty(seen: _Reader, history: History, view: History, max_tokens: int) -> bool:
    try:
        groups = seen.groups(view)
    except ValueError:
        return True
    has_user = any(seen(raw).role == "user" and seen(raw).text("said") for raw in view)
    lost = any(seen(raw).role == "system" and raw not in view for raw in history)
    dangles = any(group.interrupted for group in groups)
    return lost or dangles or not has_user or seen.size(view) > max_tokens


def _said(call: Call, shown: str, room: float) -> Iterator[bool]:
    for words in call.requests:
        if len(words) < 20 * room and (tokens := 4 + estimate_tokens(words)) <= room:
            room -= tokens
            yield words in shown


def _acted(change: Ghost, shown: str, history: History, sent: set[int]) -> bool:
    """Whether its result is there, whole or as an excerpt, or a line gives its outcome."""
    if id(history[change.ref]) in sent or f"#{change.ref} omitted …]" in shown:
        return True
    line = f"{re.escape(change.head[:-1])}.*\\) -> {re.escape(change.outcome[:12])}"
    return bool(re.search(line, shown) or re.search(rf"argument of #{change.ref - 1}\b", shown))


def _judge(seen: _Reader, call: Call, history: History, sent: History, room: int) -> Counter[str]:
    """For each measure, how many things the call wanted, and how many of them it was shown."""
    shown, given = "\n".join(map(seen.text, sent)), set(map(id, history))
    intact = "\n".join(seen.text(raw) for raw in sent if id(raw) in given)
    dense, whole = _without_layout(shown) if call.quoted else "", set(map(id, sent))
    found = {
        "said": list(_said(call, shown, 0.15 * room)),
        "acted": [_acted(change, shown, history, whole) for change in call.changes],
        "quoted": [text in dense for text in call.quoted],
        "kept": [_contains(shown, value) for value in call.needed],
        "intact": [_contains(intact, value) for value in call.needed],
    }
    counts = Counter({name: sum(results) for name, results in found.items()})
    counts.update({f"all {name}": len(results) for name, results in found.items()})
    return counts


def _replay(log: History, max_tokens: int, fit: Fit) -> Counter[str]:
    n: Counter[str] = Counter()
    seen, previous, tokens_before = _Reader(), History(), 0
    for call in model_calls(log):
        history = log[: call.at]
        started = time.process_time_ns()
        view = fit(history)
        spent = time.process_time_ns() - started
        if call.tokens > max_tokens:
            sent = [raw for raw in view if seen(raw).role != "system"]
            system = seen.size(view) - seen.size(sent)
            same = takewhile(lambda pair: pair[0] == pair[1], zip(previous, view))
            cached = seen.size(raw for raw, _ in same)
            n += _judge(seen, call, history, sent, max_tokens - system)
            n.update(calls=1, ns=spent, faults=int(_faulty(seen, history, view, max_tokens)))
            n.update({"prefix": max(0, cached - system), "all prefix": seen.size(sent)})
            n.update({"saved": call.tokens - seen.size(view), "all saved": call.tokens})
            n.update(
                {
                    "bill": _bill(seen.size(view), cached),
                    "all bill": _bill(call.tokens, tokens_before),
                }
            )
        previous, tokens_before = view, call.tokens
    return n


def _bill(tokens: int, cached: int) -> int:
    return round(100 * (_CACHED_PRICE * cached + _FRESH_PRICE * (tokens - cached)))


def measure(runs: Iterable[tuple[History, int]], trimmer: Trimmer) -> dict[str, float | None]:
    """Replay each (log, max_tokens). A share is None where there was nothing to take it of."""
    n: Counter[str] = Counter()
    for log, max_tokens in runs:
        n.update(_replay(log, max_tokens, trimmer(max_tokens)))
    names = ("said", "acted", "quoted", "kept", "intact", "bill", "prefix", "saved")
    shares = {name: n[name] / n[f"all {name}"] if n[f"all {name}"] else None for name in names}
    counts = {"needed": n["all kept"], "faults": n["faults"], "calls": n["calls"]}
    return {**shares, **counts, "ms": n["ns"] / n["calls"] / 1e6 if n["calls"] else None}
