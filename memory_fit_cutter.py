"""Cut one group to a size: share the room among its parts, and say what was left out."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from memory_fit_calls import Kind
from memory_fit_excerpts import MARK_CHARS, Excerpts, Focus
from memory_fit_json import parsed, written
from memory_fit_recall import RECALL_TOOL, shorter_page
from memory_fit_shell import command_in
from memory_messages import MESSAGE_TOKENS, Entry, Part, Path, size
from memory_messages_groups import Group
from memory_messages_meter import Meter
from memory_messages_order import repaired
from memory_secrets import one_line
from memory_text import clip

__all__: list[str] = []  # for the library's own use

_CUTTABLE = ("said", "result", "arguments", "reasoning", "sealed")
_LEAST_TOKENS = 20  # of a part, before media and the user's words give way
_SHORT_ARGUMENT = 200  # characters; leaving out less saves nothing

_Cuts = dict[int, dict[Path, tuple[str, Any]]]  # by an entry's place in its group


class Settings(NamedTuple):
    """What the caller chose, as far as it bears on one group."""

    meter: Meter
    tool_kinds: Mapping[str, Kind] = MappingProxyType({})
    keeps_thinking: bool = False
    can_recall: bool = False  # whether the model has the recall tool


class _Sized(NamedTuple):
    place: int  # of its entry in the group
    part: Part
    tokens: int


def water_level(sizes: Sequence[int], total: int) -> int:
    """The highest cap under which the sizes sum to at most `total`."""
    for i, tokens in enumerate(sorted(sizes)):
        if tokens * (len(sizes) - i) > total:
            return max(0, total // (len(sizes) - i))
        total -= tokens
    return max(sizes, default=0)


def _longest_arguments(part: Part, chars: int) -> list[str]:
    """The arguments to leave out of a call, so that it has about this length."""
    if not isinstance(data := parsed(part.text, math.inf), dict):
        return ["input"]
    lengths = {key: len(written({key: value})) for key, value in data.items()}
    dropped, total = [], sum(lengths.values())
    for key in sorted(lengths, key=lengths.__getitem__, reverse=True):
        if total > chars and (lengths[key] > 2 * MARK_CHARS or not chars):
            dropped.append(key)
        total -= lengths[key]
    return dropped


def _without_arguments(part: Part, names: Sequence[str]) -> tuple[str, Any]:
    """A call's text and raw value, with the other arguments exactly as they were."""
    if not isinstance(data := parsed(part.text, math.inf), dict):
        return part.stand_in, part.stand_in
    if not names:
        return part.text, part.text
    dropped = set(names)
    text = written({key: value for key, value in data.items() if key not in dropped})
    return text, json.loads(text) if isinstance(part.stand_in, dict) else text


class Cutter:
    """Gives a group's entries, valid for the provider, at any size."""

    def __init__(self, group: Group, settings: Settings) -> None:
        self._group, self._settings, self._meter = group, settings, settings.meter
        self._excerpts: dict[tuple[int, Path], Excerpts] = {}

    def finished(self, entries: list[Entry], fresh: bool = False) -> list[Entry]:
        """Unless `fresh`, without thinking: a change before it has made that invalid."""
        if not (fresh or self._settings.keeps_thinking):
            entries = [bare for bare in map(self._without_thinking, entries) if bare]
        return repaired(self._group, entries, self._meter)

    def _without_thinking(self, entry: Entry) -> Entry | None:
        thoughts = {part.path: ("", None) for part in entry.parts if part.kind == "thinking"}
        if not thoughts:
            return entry
        bare = self._meter.changed(entry, thoughts)
        if bare.parts:
            return bare
        others = sum(other.message.role == "model" for other in self._group.entries) > 1
        if others or not entry.message.format.holds_notes:
            return None
        # With no mark, two of the user's turns would meet.
        return self._meter.with_text(bare, f"[… reasoning of #{entry.source} omitted …]", True)

    @cached_property
    def parts(self) -> list[_Sized]:
        """Those that can be cut."""
        return [
            _Sized(place, part, self._tokens_of(part, entry))
            for place, entry in enumerate(self._group.entries)
            for part in entry.parts
            if part.path and part.kind in _CUTTABLE
        ]

    def _tokens_of(self, part: Part, entry: Entry) -> int:
        if len(entry.parts) == 1:
            return entry.tokens - MESSAGE_TOKENS
        return self._meter.count(part.text) + part.hidden_tokens

    def without_long(self, is_spare: Callable[[str], bool]) -> list[Entry]:
        """Whole, but for the long arguments whose names say that they can be spared."""
        cuts: _Cuts = {}
        omitted = []
        for place, part, _ in self.parts:
            data = parsed(part.text) if part.kind == "arguments" else None
            texts = data.items() if isinstance(data, dict) else ()
            if names := [k for k, v in texts if is_spare(k) and len(str(v)) > _SHORT_ARGUMENT]:
                cuts.setdefault(place, {})[part.path] = _without_arguments(part, names)
                omitted.append(self._arguments_phrase(names, place))
        return self.finished(self._edited(cuts, omitted))

    def within(self, tokens: int, focus: Focus, fresh: bool) -> list[Entry]:
        """Cut the longest parts first. Media and a person's words give way only when they must."""
        parts, focus = self.parts, cache(focus)
        uncuttable = size(self.finished(self._group.entries, fresh)) - sum(p.tokens for p in parts)
        least = sum(min(part.tokens, _LEAST_TOKENS) for part in parts)
        media, allowance = self._drop_media(tokens - uncuttable, least)
        spoken = sum(part.tokens for part in parts if self._is_persons(part))
        if allowance - spoken >= least:
            parts = [part for part in parts if not self._is_persons(part)]
            allowance -= spoken
        step = 1
        while True:
            cap = water_level([part.tokens for part in parts], allowance)
            entries = self.finished(self._cut(parts, cap, focus, media), fresh)
            if (excess := size(entries) - tokens) <= 0 or cap == 0:
                return entries
            allowance -= max(min(excess, allowance // 2), step)
            step *= 2

    def _is_persons(self, sized: _Sized) -> bool:
        role = self._group.entries[sized.place].message.role
        return sized.part.kind == "said" and role == "user"

    def _drop_media(self, allowance: int, least: int) -> tuple[_Cuts, int]:
        cuts: _Cuts = {}
        for place, entry in enumerate(self._group.entries):
            for part in entry.parts:
                if part.kind == "media" and part.path and allowance < least:
                    mark = f"[… media of #{entry.source} omitted …]"
                    change = ("", None) if part.stand_in is None else (mark, mark)
                    cuts.setdefault(place, {})[part.path] = change
                    freed = self._meter.price([part]) - self._meter.price([])
                    allowance += freed - self._meter.count(mark)
        return cuts, allowance

    def _cut(self, parts: Sequence[_Sized], cap: int, focus: Focus, media: _Cuts) -> list[Entry]:
        cuts = {place: dict(changes) for place, changes in media.items()}
        removed = (place for place, changes in media.items() if ("", None) in changes.values())
        omitted = [f"media of #{self._group.start + place}" for place in removed]
        for place, part, tokens in (part for part in parts if part.tokens > cap):
            chars = len(part.text) * cap // tokens
            if part.kind == "arguments":
                names = _longest_arguments(part, chars)
                text, value = _without_arguments(part, names)
                omitted += [self._arguments_phrase(names, place)] if names and cap else []
            elif part.kind == "sealed":
                text, value = "", None
            else:
                text = value = self._excerpt(place, part, chars, focus)
            if text != part.text or value is None:
                cuts.setdefault(place, {})[part.path] = (text, value)
        return self._edited(cuts, omitted)

    def _arguments_phrase(self, names: Sequence[str], place: int) -> str:
        return (
            f"the {clip(one_line(', '.join(names)), 60)} argument of #{self._group.start + place}"
        )

    def _excerpt(self, place: int, part: Part, chars: int, focus: Focus) -> str:
        ref = self._group.start + place
        if part.kind == "result" and (page := shorter_page(part.text, chars)):
            return page
        if (place, part.path) not in self._excerpts:
            holds_command = part.kind == "said" and bool(command_in(self._group, place))
            self._excerpts[place, part.path] = Excerpts(part.text, ref, holds_command)
        hint = f"\n[{RECALL_TOOL} gives all of #{ref}]"
        if not self._settings.can_recall or chars <= 3 * len(hint):
            hint = ""
        return self._excerpts[place, part.path].within(chars - len(hint), focus) + hint

    def _edited(self, cuts: _Cuts, omitted: list[str]) -> list[Entry]:
        entries = list(self._group.entries)
        for place, changes in cuts.items():
            entries[place] = self._meter.changed(entries[place], changes)._replace(cut=True)
        if not omitted:
            return entries
        return self._marked(entries, f"[… {' and '.join(omitted)} omitted …]")

    def _marked(self, entries: list[Entry], mark: str) -> list[Entry]:
        """Say what was left out, in the result or the user's words: a call would get copied."""
        for kind, roles in (("result", ("user", "tool", "model")), ("said", ("user",))):
            for place in reversed(range(len(entries))):
                entry = entries[place]
                parts = [part for part in entry.parts if part.kind == kind]
                if parts and entry.message.role in roles:
                    text = f"{parts[-1].text}\n{mark}".strip()
                    entries[place] = self._meter.changed(entry, {parts[-1].path: (text, text)})
                    return entries
        return entries
