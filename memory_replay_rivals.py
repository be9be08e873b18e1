"""What a replay trims with: `fit`, and the simple trimmers that it is compared with."""

from __future__ import annotations

from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from memory_context import MemoryContext
from memory_logs_files import History
from memory_messages import size as tokens_in
from memory_messages_copies import edited
from memory_messages_groups import Group
from memory_replay_reading import (
    Fit,
    Reader,
    is_call_point,
    system_before,
)

__all__: list[str] = []  # for the library's own use

Trimmer = Callable[[int], Fit]  # from max_tokens to a function that trims
_KEPT_SHARE = 0.6


def _tokens_of(group: Group) -> int:
    return tokens_in(group.given)


def _newest(groups: list[Group], room: float, tokens: Callable[[Group], int] = _tokens_of) -> int:
    """Where the newest whole exchanges that fit in `room` start."""
    start = groups[-1].stop if groups else 0
    for group in reversed(groups):
        room -= 0 if group.role == "system" else tokens(group)
        if room < 0:
            break
        start = group.start
    return start


def _messages_of(groups: Iterable[Group], history: History) -> History:
    return [raw for group in groups for raw in history[group.start : group.stop]]


def window(max_tokens: int) -> Fit:
    """The system messages, then as many of the newest whole exchanges as fit."""
    seen = Reader()

    def fit(history: History) -> History:
        groups = seen.groups(history)
        system = _messages_of(system_before(groups, len(history)), history)
        start = _newest(groups, max_tokens - seen.size(system))
        return _messages_of(system_before(groups, start), history) + history[start:]

    return fit


class Stepped:
    """Keeps the first request, and when the budget is full, cuts the rest to 60% of its room.

    It goes through every call of a growing history, also those for which it was not asked.
    """

    def __init__(self, max_tokens: int) -> None:
        self._seen, self._room = Reader(), max_tokens
        self._fixed, self._rest, self._used, self._done = list[Group](), list[Group](), 0, 0
        self._has_request = False

    def __call__(self, history: History) -> History:
        groups = self._seen.groups(history)
        new = groups[bisect(groups, self._done - 1, key=lambda group: group.start) :]
        for group, following in zip(new, [*new[1:], None]):
            self._add(group)
            if self._used > self._room and is_call_point(group, following):
                self._cut(history)
        self._done = len(history)
        start = self._rest[0].start if self._rest else len(history)
        return _messages_of((g for g in self._fixed if g.start < start), history) + history[start:]

    def _add(self, group: Group) -> None:
        if group.role == "system" or not self._has_request:
            self._fixed.append(group)
            self._room -= tokens_in(group.given)
        else:
            self._rest.append(group)
            self._used += tokens_in(group.given)
        self._has_request |= group.role == "user"

    def _tokens(self, group: Group) -> int:
        return _tokens_of(group)

    def _cut(self, history: History) -> None:
        self._step(self._room)

    def _step(self, room: float) -> None:
        if rest := self._rest:
            newest = max(rest[-1].start, _newest(rest, room, self._tokens))
            start = min(_newest(rest, _KEPT_SHARE * room, self._tokens), newest)
            self._rest = [group for group in rest if group.start >= start]
            self._used = sum(map(self._tokens, self._rest))


class Masking(Stepped):
    """When the budget is full, blanks the oldest tool results until 60% of it is used.

    They stay blank, so the cache holds until it is full again. If blanking leaves over 80%, it also
    cuts as the stepped window does.
    """

    def __init__(self, max_tokens: int) -> None:
        super().__init__(max_tokens)
        self._max_tokens = max_tokens
        self._blanked: dict[int, dict[str, Any]] = {}  # by index
        self._saved: Counter[int] = Counter()  # tokens, by the group's start

    def __call__(self, history: History) -> History:
        view = super().__call__(history)
        start = self._rest[0].start if self._rest else len(history)
        rest = [self._blanked.get(i, history[i]) for i in range(start, len(history))]
        return view[: len(view) - len(rest)] + rest

    def _tokens(self, group: Group) -> int:
        return _tokens_of(group) - self._saved[group.start]

    def _cut(self, history: History) -> None:
        for group in self._rest[:-1]:
            if self._room - self._used >= (1 - _KEPT_SHARE) * self._max_tokens:
                break
            for index in range(group.start, group.stop):
                self._blank(group, index, history[index])
        is_small = self._rest and 2 * self._tokens(self._rest[-1]) < 0.8 * self._max_tokens
        room = self._room - (0.2 * self._max_tokens if is_small else 0)
        if self._used > room:
            self._step(room)

    def _blank(self, group: Group, index: int, raw: dict[str, Any]) -> None:
        paths = [part.path for part in self._seen(raw).parts if part.kind == "result" and part.path]
        if paths and index not in self._blanked:
            blank = edited(raw, dict.fromkeys(paths, "[output omitted]"))
            saving = max(0, self._seen(raw).tokens - self._seen(blank).tokens)
            self._blanked[index] = blank if saving else raw
            self._saved[group.start] += saving
            self._used -= saving


TRIMMERS: dict[str, Trimmer] = {
    "fit": lambda max_tokens: MemoryContext(max_tokens).fit,
    "masking": Masking,
    "stepped": Stepped,
    "window": window,
}
