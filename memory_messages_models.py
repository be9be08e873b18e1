"""What the name of a model tells: how it counts tokens, and whether it wants its thinking back."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from memory_messages import Message

__all__: list[str] = []  # for the library's own use


class ModelTraits(NamedTuple):
    token_factor: float = 1.0  # its count, over `estimate_tokens`
    keeps_thinking: bool = False  # it needs the block that opens a tool turn, whatever came before

    def scaled(self, estimate: int) -> int:
        return math.ceil(self.token_factor * estimate)

    def keeps_thinking_with(self, option: str | None) -> bool:
        """The caller's `thinking` option overrides it."""
        return option == "keep" if option else self.keeps_thinking


# The factors cover what Claude reported for large results in published Claude Code sessions.
_NEWEST_CLAUDE = ModelTraits(1.6)
_EARLIER_CLAUDES = {  # each holds for the versions below its key
    (4, 7): ModelTraits(1.3, keeps_thinking=True),
    (5, 1): ModelTraits(1.6, keeps_thinking=True),
}

_IS_CLAUDE = re.compile(r"claude|anthropic|opus|sonnet|haiku|fable", re.IGNORECASE).search
_VERSION = re.compile(r"[-_ ](\d)(?:[-_.](\d{1,2}))?(?!\d)").search  # a date is no minor version


def traits_of(name: str) -> ModelTraits:
    """A name may have a provider's prefix and a date, as in `us.anthropic.claude-opus-4-6-v1`."""
    family = _IS_CLAUDE(name)
    if not family:
        return ModelTraits()
    version = _VERSION(name, family.end())
    if not version:
        return _NEWEST_CLAUDE
    number = (int(version[1]), int(version[2] or 0))
    earlier = (traits for below, traits in _EARLIER_CLAUDES.items() if number < below)
    return next(earlier, _NEWEST_CLAUDE)


def traits_for(name: str | None, history: Sequence[Message], tools: str = "") -> ModelTraits:
    """By the name given, or else the newest that the history gives, or else by its form."""
    name = name or next(filter(None, map(attrgetter("model"), reversed(history))), "")
    is_opaque = name.startswith("arn:") and not _IS_CLAUDE(name)  # a profile on Bedrock
    if name and not is_opaque:
        return traits_of(name)
    is_anthropic = '"input_schema"' in tools or any(map(attrgetter("is_anthropic"), history))
    return _NEWEST_CLAUDE if is_anthropic else ModelTraits()
