"""What a replay trims with: `fit`, and the windows that it is compared with."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Iterable

from memory_context import MemoryContext
from memory_logs_files import History
from memory_messages import size as tokens_in
from memory_messages_groups import Group
from memory_replay_reading import (
    Fit,
    Reader,
    is_call_point,
    system_before,
)

__all__: list[str] = []  # for the library's own use

Trimmer = Callable[[int], Fit]  # from max_tokens to a function that trims


def _newest(groups: list[Group], room: float) -> int:
    """Where the newest whole exchanges that fit in `room` start."""
    start = groups[-1].stop if groups else 0
    for group in reversed(groups):
        room -= 0 if group.role == "system" else tokens_in(group.given)
        if room < 0:
            break
        start = group.start
    return start


def _messages_of(groups: Iterable[Group], history: History) -> History:
    return [raw for group in groups for raw in history[group.start : group.stop]]


def window(max_tokens: int, reader: Reader | None = None) -> Fit:
    """The system messages, then as many of the newest whole exchanges as fit."""
    seen = reader or Reader()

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
                self._cut()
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

    def _cut(self) -> None:
        if rest := self._rest:
            start = min(
                _newest(rest, 0.6 * self._room), max(rest[-1].start, _newest(rest, self._room))
            )
            self._rest = [group for group in rest if group.start >= start]
            self._used = sum(tokens_in(group.given) for group in self._rest)


TRIMMERS: dict[str, Trimmer] = {
    "fit": lambda max_tokens: MemoryContext(max_tokens).fit,
    "stepped": Stepped,
    "window": window,
}
