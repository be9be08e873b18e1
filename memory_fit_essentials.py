"""What has to stay in any compaction, and how large the newest message may be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import memory_fit_tuning as tuning
from memory_fit_asked import Asked
from memory_fit_digest import Digest
from memory_fit_draft import COMPANION, Draft
from memory_fit_history import History
from memory_messages import Entry, size

__all__: list[str] = []  # for the library's own use


class NoRoom(ValueError):
    """What has to stay does not fit."""


def arrival_tokens(digest: Digest, room: int) -> int:
    """The most that a group may take when it is the newest. Only a tool's step is capped."""
    group = digest.group
    if digest.tokens <= tuning.WHOLE.of(room):
        return digest.tokens
    if group.role == "user" or group.is_fixed or group.is_reply:
        return digest.tokens
    amount = tuning.OUTPUT
    if digest.holds_file:
        amount = tuning.WHOLE if digest.tokens <= room else tuning.FILE
    short_parts = digest.capped_tokens(min(tuning.SHORT_RESULT, room // 10))
    return min(digest.tokens, max(int(amount.of(room)) + digest.capped_tokens(0), short_parts))


def essentials(history: History, max_tokens: int, asked: Asked) -> Draft:
    """A draft with the system and pinned messages, the newest request and the newest message."""
    fixed = _fixed(history, max_tokens)
    required = {k: why for k, why in _required(history).items() if k not in fixed}
    taken = sum(size(history.digests[k].whole) for k in fixed)
    room = max(1, max_tokens - taken - sum(history.digests[k].fixed_tokens for k in required))
    parts = (p for k in required for entry in history.digests[k].whole for p in entry.parts)
    encrypted = sum(p.hidden_tokens for p in parts if p.kind not in ("media", "lasting"))
    # What is encrypted cannot be cut, and a guess at its size is no ground to refuse.
    allowed = max_tokens + (encrypted if encrypted > room / 2 else 0)
    for marks_gaps in (True, False):
        sizes, step = {k: _first_offer(history, k, room) for k in required}, 1
        while True:
            draft = Draft(history, room, asked)
            draft.marks_gaps, draft.reason = marks_gaps, COMPANION
            draft.add(_at_sizes(history, fixed, sizes))
            draft.reasons |= fixed | required
            if (excess := draft.measure() - allowed) <= 0:
                return draft
            if not any(sizes.values()):
                break
            largest = max(sizes, key=sizes.__getitem__)
            if step == 1 and len(required) < history.last and sizes[largest] - excess > room / 2:
                excess += int(tuning.BESIDE_CUT.of(room))  # it is cut anyway
            sizes[largest] -= min(sizes[largest], max(min(excess, sizes[largest] * 3 // 4), step))
            step *= 2
    raise NoRoom(
        f"the messages that must stay need {int(draft.used)} tokens even when shortened, and "
        f"max_tokens is {allowed}"
    )


def _at_sizes(
    history: History, fixed: Iterable[int], sizes: Mapping[int, int]
) -> dict[int, list[Entry]]:
    shown = {k: history.digests[k].whole for k in fixed}
    for k, tokens in sizes.items():
        shown[k] = history.digests[k].within(tokens + history.digests[k].fixed_tokens)
    return shown


def _fixed(history: History, max_tokens: int) -> dict[int, str]:
    """The groups that are never cut, each with the reason."""
    fixed = [k for k, group in enumerate(history.groups) if group.is_fixed]
    system = [k for k in fixed if history.groups[k].role == "system"]
    for what, chosen in (("system messages", system), ("system and pinned messages", fixed)):
        if (need := sum(size(history.digests[k].whole) for k in chosen)) > max_tokens:
            raise NoRoom(f"the {what} need {need} tokens, and max_tokens is {max_tokens}")
    return dict.fromkeys(fixed, "pinned") | dict.fromkeys(system, "system message")


def _required(history: History) -> dict[int, str]:
    """The groups that stay, though they may be cut."""
    groups, opener = history.groups, history.openers[history.last]
    required = {k: "the provider needs it back" for k, group in enumerate(groups) if group.stays}
    required[history.last] = "newest message"
    required |= dict.fromkeys([opener, *history.requests[-1:]], "newest request")
    if history.digests[history.last].settings.keeps_thinking:
        turn = (k for k in range(opener + 1, history.last) if groups[k].has_reasoning)
        required.setdefault(next(turn, -1), "opens the tool turn with its thinking")
    required.pop(-1, None)
    return required


def _first_offer(history: History, k: int, room: int) -> int:
    digest = history.digests[k]
    if k == history.last:
        return arrival_tokens(digest, room)
    if k == history.openers[history.last]:
        beside = room - arrival_tokens(history.digests[history.last], room)
        return int(min(digest.tokens, max(tuning.REQUEST.of(room), beside / 2)))
    return int(min(digest.tokens, digest.capped_tokens(0) + tuning.FADED.of(room)))
