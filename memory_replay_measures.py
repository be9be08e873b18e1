"""How much of what a model call wanted is in its prompt, and what the prompt costs.

Only calls whose history exceeds the budget count.

said     the user's newest messages, as many as fit in 15% of the room, shown word for word
told     the model's paragraphs of over 100 characters, from all the history, shown word for word
acted    the newest 30 changes (tool and target), shown with their outcome. Any call that names a
         file or an id counts, unless it is named as a read: `fit` has no say in that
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
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from memory_logs_files import History
from memory_replay_reading import (
    Reader,
    count_once,
)

__all__: list[str] = []  # for the library's own use

CACHED_PRICE, FRESH_PRICE = 0.1, 1.25
SAYS_FAILED = re.compile(r"error|fail|could not|not found|refused", re.IGNORECASE).search
_IS_WORD = re.compile(r"\w").search


class Change(NamedTuple):
    tool: str
    target: tuple[str, ...]  # its ids, or its file without the directory
    failed: bool
    ref: int  # the index of its result


@dataclass(frozen=True)
class Call:
    """A model call, and what it would want to be shown."""

    at: int  # the model is shown the messages before this index
    tokens: int  # in that whole history
    needed: list[str] = field(default_factory=list)
    quoted: list[str] = field(default_factory=list)  # without layout
    requests: list[str] = field(default_factory=list)  # newest first
    changes: list[Change] = field(default_factory=list)
    paragraphs: list[str] = field(default_factory=list)  # the model's, without layout


def without_layout(text: str) -> str:
    """A file's text without white space, or the line numbers that a viewer adds."""
    return "".join(re.sub(r"(?m)^ *\d+[\t→]", "", text).split())


def contains(text: str, value: str, end: int | None = None) -> bool:
    """Whether the value stands there as a whole word."""
    at = text.find(value, 0, end)
    while at >= 0:
        if not _IS_WORD(text[max(0, at - 1) : at] + text[at + len(value) : at + len(value) + 1]):
            return True
        at = text.find(value, at + 1, end)
    return False


def _said(call: Call, shown: str, room: float) -> Iterator[bool]:
    for words in call.requests:
        if len(words) < 20 * room and (tokens := 4 + count_once(words)) <= room:
            room -= tokens
            yield words in shown


def _acted(change: Change, lines: Sequence[str], results: Container[object]) -> bool:
    """Whether its result is there, whole or not, or a line gives its outcome."""
    about = (
        x for x in lines if f"{change.tool}(" in x and all(name in x for name in change.target)
    )
    outcomes = (line.rpartition(") -> ")[2] for line in about)
    return change.ref in results or any(
        bool(SAYS_FAILED(outcome[:10])) == change.failed for outcome in outcomes
    )


def _results_in(seen: Reader, history: History, view: History) -> set[int]:
    """The indexes of the results that are sent. An edited one is known by its ids."""
    places = {id(raw): index for index, raw in enumerate(history)}
    found, at = set[int](), len(history)
    for raw in reversed(view):
        ids = [result.id for result in seen(raw).results]
        same = (k for k in range(at - 1, -1, -1) if [r.id for r in seen(history[k]).results] == ids)
        at = places.get(id(raw), next(same, at) if ids else at)
        found.add(at)
    return found


def judge(
    seen: Reader, call: Call, history: History, view: History, max_tokens: int
) -> Counter[str]:
    """For each measure, how many things the call wanted, and how many of them it was shown."""
    sent = [raw for raw in view if seen(raw).role != "system"]
    room = max_tokens - seen.size(view) + seen.size(sent)
    shown, given = "\n".join(map(seen.text, sent)), set(map(id, history))
    intact = "\n".join(seen.text(raw) for raw in sent if id(raw) in given)
    dense, results = without_layout(shown), _results_in(seen, history, sent)
    lines = [line for line in shown.splitlines() if ") -> " in line]
    found = {
        "said": list(_said(call, shown, 0.15 * room)),
        "acted": [_acted(change, lines, results) for change in call.changes],
        "told": [text in dense for text in call.paragraphs],
        "quoted": [text in dense for text in call.quoted],
        "kept": [contains(shown, value) for value in call.needed],
        "intact": [contains(intact, value) for value in call.needed],
    }
    counts = Counter({name: sum(results) for name, results in found.items()})
    counts.update({f"all {name}": len(results) for name, results in found.items()})
    return counts


def spent(
    seen: Reader, view: History, previous: History, tokens: int, tokens_before: int
) -> dict[str, int]:
    """What a call costs, and would cost with all of its `tokens` sent."""
    sent, system = seen.size(view), seen.size(raw for raw in view if seen(raw).role == "system")
    same = takewhile(lambda pair: pair[0] == pair[1], zip(previous, view))
    cached = seen.size(raw for raw, _ in same)
    return {
        "cached": cached,
        "all cached": tokens_before,
        "prefix": max(0, cached - system),
        "all prefix": sent - system,
        "saved": tokens - sent,
        "all saved": tokens,
        "bill": _bill(sent, cached),
        "all bill": _bill(tokens, tokens_before),
    }


def _bill(tokens: int, cached: int) -> int:
    return round(100 * (CACHED_PRICE * cached + FRESH_PRICE * (tokens - cached)))
