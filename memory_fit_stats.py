"""What one call of `fit` did: its `stats`, its `explain` and its line in the log."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from memory_fit_planner import Plan
from memory_messages import Entry, Message, common_length, size

__all__: list[str] = []  # for the library's own use

_LOG = logging.getLogger("memory_context")


@dataclass
class Fitted:
    plan: Plan
    messages: Sequence[Message]
    opening: object  # the tools, the system prompt and the first system messages
    apart_tokens: int
    tokens_in: int
    compacted: bool
    sent_before: Callable[[], Sequence[Entry]]  # it may have to be planned, so only when asked for

    @property
    def tokens_sent(self) -> int:
        return self.apart_tokens + size(self.plan.entries)

    @cached_property
    def stats(self) -> dict[str, Any]:
        before, entries = self.sent_before(), self.plan.entries
        same = common_length(before, entries)
        pairs = zip(before[same:], entries[same:])
        same += sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return {
            "tokens_in": self.tokens_in,
            "tokens_sent": self.tokens_sent,
            "tokens_cached": self.apart_tokens + size(entries[:same]) if before else 0,
            "compacted": self.compacted,
            "summary": self.plan.summary,
        }

    def log(self) -> None:
        """For a compaction that is new to this context. It may have been sent by another."""
        _LOG.log(
            logging.INFO if self.compacted else logging.DEBUG,
            "%s %d messages of %d tokens to %d of %d",
            "compacted" if self.compacted else "went on from an earlier compaction:",
            len(self.messages),
            self.tokens_in,
            len(self.plan.entries),
            self.tokens_sent,
        )
        if self.plan.summary == "cut":
            _LOG.warning("the summary was too long for its room, and was cut")

    def explain(self) -> list[dict[str, Any]]:
        plan, report = self.plan, []
        positions = {entry.source: k for k, entry in enumerate(plan.entries)}
        for index, message in enumerate(self.messages):
            position = positions.get(index)
            entry = None if position is None else plan.entries[position]
            action, reason = _fate(index, entry, plan)
            report.append(
                {
                    "index": index,
                    "role": message.label,
                    "action": action,
                    "reason": reason,
                    "tokens": message.tokens,
                    "tokens_sent": entry.tokens if entry else 0,
                    "position": position,
                }
            )
        return report


def _fate(index: int, entry: Entry | None, plan: Plan) -> tuple[str, str]:
    if entry is None:
        if index in plan.repeated:
            return "kept", "asked about, and repeated before the request"
        if index in plan.ghosted:
            return "ghosted", "faded; a line in a note stands for it"
        return "dropped", "faded"
    reason = plan.reasons.get(index, "recent" if plan.compacted_at else "fits")
    if entry.cut:
        return "shortened", f"{reason}, cut to fit"
    thoughts = [
        [p.kind for p in parts].count("thinking") for parts in (entry.parts, entry.message.parts)
    ]
    if thoughts[0] < thoughts[1]:
        return "shortened", f"{reason}, without its thinking"
    return "kept", reason
