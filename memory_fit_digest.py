"""All that is known of one group. It depends on that group alone, so it is cached."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple

from memory_fit_calls import FENCE, IS_SHELL_FENCE, is_old_text
from memory_fit_excerpts import Excerpts, Focus, longest_arguments, water_level, without_arguments
from memory_fit_ghosts import RECALL_TOOL, Ghost, answered, arguments_of, call_ghost, shell_ghost
from memory_fit_json import PARSE_LIMIT, parsed
from memory_fit_notes import stored_ghosts
from memory_fit_outcomes import REFUSED, TROUBLE, failures
from memory_messages import MESSAGE_TOKENS, Entry, Part, Path, arguments_parts, size
from memory_messages_groups import Group, Place
from memory_messages_meter import Meter
from memory_messages_order import repaired
from memory_secrets import one_line
from memory_text import SCAN_LIMIT, Span

__all__: list[str] = []  # for the library's own use

_CUTTABLE = ("said", "result", "arguments", "reasoning", "sealed")
_LEAST_TOKENS = 20  # of a part, before media and the user's words give way
_Cuts = dict[int, dict[Path, tuple[str, Any]]]  # by an entry's place in its group


class Settings(NamedTuple):
    meter: Meter
    tool_kinds: Mapping[str, str] = MappingProxyType({})
    keeps_thinking: bool = False
    can_recall: bool = False  # whether the model has the recall tool


class Digest:
    """A group whole, as an excerpt, and as ghosts. Each is worked out when it is first wanted."""

    def __init__(self, group: Group, settings: Settings) -> None:
        self.group, self.settings, self._meter = group, settings, settings.meter
        self.fresh = repaired(group, group.given, self._meter)  # as it was first sent
        self.tokens = size(self.fresh)
        self.fixed_tokens = self._fixed_tokens()  # what it takes from the room for good
        self._excerpts: dict[tuple[int, bool], list[Entry]] = {}
        self._sources: dict[tuple[int, Path], Excerpts] = {}

    def _fixed_tokens(self) -> int:
        if self.group.is_fixed:
            return self.tokens
        return self._meter.price(self.group.standing) if self.group.stays else 0

    @cached_property
    def has_thinking(self) -> bool:
        """Whether it has thinking that a change before it would make invalid."""
        parts = (part for entry in self.group.entries for part in entry.parts)
        return not self.settings.keeps_thinking and any(part.kind == "thinking" for part in parts)

    @cached_property
    def whole(self) -> list[Entry]:
        """As it is shown once something before it has changed."""
        return self._finished(self.group.entries, fresh=False)

    @cached_property
    def uncut_tokens(self) -> int:
        """What its media and its thinking take, which an excerpt does not shorten."""
        parts = [part for entry in self.group.entries for part in entry.parts]
        uncut = [p for p in parts if p.kind in ("media", "thinking", "standing") or p.hidden_tokens]
        return self._meter.price(uncut)

    @cached_property
    def holds_file(self) -> bool:
        return any(ghost.files and not ghost.failed for ghost in self.ghosts)

    @cached_property
    def values(self) -> set[str]:
        return {fact.value for ghost in self.ghosts for fact in (*ghost.given, *ghost.found)}

    @cached_property
    def text(self) -> str:
        """What a search should find it by."""
        if self.group.role == "system" or (self.group.answers and self._is_recall()):
            return ""
        parts = (part for entry in self.group.entries for part in entry.parts)
        texts = [p.text[:SCAN_LIMIT] for p in parts if p.kind in ("said", "arguments", "result")]
        return "\n".join(texts)

    def _is_recall(self) -> bool:
        return all(ghost.is_recall for ghost in self.ghosts if ghost.is_call)

    def _finished(self, entries: list[Entry], fresh: bool) -> list[Entry]:
        if self.has_thinking and not fresh:
            entries = [bare for bare in map(self._without_thinking, entries) if bare]
        return repaired(self.group, entries, self._meter)

    def _without_thinking(self, entry: Entry) -> Entry | None:
        thoughts = {part.path: ("", None) for part in entry.parts if part.kind == "thinking"}
        if not thoughts:
            return entry
        bare = self._meter.changed(entry, thoughts)
        if bare.parts:
            return bare
        if sum(other.message.role == "model" for other in self.group.entries) > 1:
            return None
        # With no mark, two of the user's turns would meet.
        return self._meter.with_text(bare, f"[… reasoning of #{entry.source} omitted …]", True)

    # Ghosts.

    @cached_property
    def ghosts(self) -> list[Ghost]:
        if self.group.stored:
            return list(stored_ghosts(self.group.start, self.group.stored))
        if self.group.role == "system":
            return []
        return list(chain.from_iterable(map(self._ghosts_of, range(len(self.group.entries)))))

    def _ghosts_of(self, place: int) -> Iterator[Ghost]:
        entry, index = self.group.entries[place], self.group.start + place
        said = self._said(place)
        if entry.message.role == "model":
            calls = [
                self._ghost_of_call(entry, (index, k)) for k in range(len(entry.message.calls))
            ]
            hosted = [ghost for ghost, call in zip(calls, entry.message.calls) if call.is_hosted]
            yield from hosted  # they ran before it spoke
            action = self._action(place, said)
            if said := (FENCE.sub("", said).strip() if action else said):
                yield Ghost(index, "quote", "I said", said)
                yield Ghost(index, "mention", "I mentioned", said)
            if action:
                yield action
            is_request = entry.message.label == "mcp_approval_request"  # the call has its own line
            yield from (g for g in calls if g not in hosted and (g.failed or not is_request))
        elif said:
            yield Ghost(index, "mention", "the user mentioned", said)
        loose = [
            p.text for p in entry.parts if p.kind == "result" and not self._is_claimed(place, p)
        ]
        if loose:
            yield Ghost(index, "mention", "the output mentioned", "\n".join(loose))

    def _said(self, place: int) -> str:
        """A message's words. Those of a reply that came in chunks stand with the last."""
        if self._continues(place + 1):
            return ""
        first = place
        while self._continues(first):
            first -= 1
        entries = self.group.entries[first : place + 1]
        parts = [part for entry in entries for part in entry.parts if part.kind == "said"]
        message = entries[0].message
        is_split = message.format.has_chunks or any(part.is_signed for part in parts)
        return (
            ("" if is_split and message.role == "model" else "\n")
            .join([p.text for p in parts])
            .strip()
        )

    def _continues(self, place: int) -> bool:
        if not 0 < place < len(self.group.entries):
            return False
        before, message = (entry.message for entry in self.group.entries[place - 1 : place + 1])
        is_spoken = before.role == message.role == "model" and not before.calls
        return is_spoken and message.format.has_chunks

    def _is_claimed(self, place: int, part: Part) -> bool:
        """Whether a result belongs to the ghost of a call."""
        if (self.group.start + place, part.link) in self.group.answers.values():
            return True
        return bool(place and self._command_in(place - 1))

    def _command_in(self, place: int) -> str:
        """The command in a message's text, if the next message is its output."""
        entries = self.group.entries[place : place + 2]
        if len(entries) < 2 or not entries[1].message.observed or entries[0].message.calls:
            return ""
        fenced = FENCE.findall("\n".join(p.text for p in entries[0].parts if p.kind == "said"))
        commands = [code for language, code in fenced if IS_SHELL_FENCE(language)]
        commands = commands or [code for language, code in fenced if not language]
        return commands[0] if len(commands) == 1 else ""

    def _action(self, place: int, said: str) -> Ghost | None:
        if "```" not in said or not (command := self._command_in(place)):
            return None
        ghost = shell_ghost(self.group.start + place + 1, "shell", command, None)
        return answered(ghost, self.group.entries[place + 1].message.text("result"), None)

    def _ghost_of_call(self, entry: Entry, place: Place) -> Ghost:
        name = entry.message.calls[place[1]].name
        arguments = arguments_of(arguments_parts(entry, place[1]))
        index, link = self.group.answers.get(place, place)
        ghost = call_ghost(index, name, arguments, self.settings.tool_kinds.get(name))
        if place not in self.group.answers:
            ghost.outcome = "interrupted, no result" if self.group.interrupted else "started"
            return ghost
        answer = self.group.entries[index - self.group.start].message
        texts = [part.text for part in answer.parts if part.link == link and part.kind == "result"]
        answered(ghost, "\n".join(texts), answer.results[link].failed)
        if answer.results[link].running:
            ghost.outcome = "started"
        elif answer.results[link].is_refusal:
            ghost.kind, ghost.outcome = "keep", REFUSED
        return ghost

    # Excerpts.

    def focus(self, text: str) -> Sequence[Span]:
        """What an excerpt keeps first."""
        is_code = self.holds_file or self.group.is_reply or len(text) > 20 * PARSE_LIMIT
        return list(dict.fromkeys(failures(text) + ([] if is_code else failures(text, TROUBLE))))

    def within(
        self, allowed: float, focus: Focus | None = None, fresh: bool = False
    ) -> list[Entry]:
        """The group in at most so many tokens, or cut as far as it can be."""
        tokens = int(allowed)
        if size(whole := self.fresh if fresh else self.whole) <= tokens:
            return whole
        if focus is not None:
            return self._shortened(tokens, focus, fresh)
        if (tokens, fresh) not in self._excerpts:
            if len(self._excerpts) > 8:
                self._excerpts.clear()
            self._excerpts[tokens, fresh] = self._shortened(tokens, self.focus, fresh)
        return self._excerpts[tokens, fresh]

    @cached_property
    def current(self) -> list[Entry]:
        """Whole, but for any long text that an edit replaced: it is no longer in the file."""
        cuts: _Cuts = {}
        remarks = []
        for place, part, _ in self._sized_parts:
            if part.kind == "arguments" and isinstance(data := parsed(part.text), dict):
                old = [k for k, v in data.items() if is_old_text(k) and len(str(v)) > 200]
                if old:
                    cuts.setdefault(place, {})[part.path] = without_arguments(part, old)
                    remarks += [
                        f"the {name} argument of #{self.group.start + place}" for name in old
                    ]
        return self._finished(self._edited(cuts, remarks), fresh=False)

    @cached_property
    def _sized_parts(self) -> list[tuple[int, Part, int]]:
        return [
            (place, part, self._tokens_of(part, entry))
            for place, entry in enumerate(self.group.entries)
            for part in entry.parts
            if part.path and part.kind in _CUTTABLE
        ]

    def _tokens_of(self, part: Part, entry: Entry) -> int:
        if len(entry.parts) == 1:
            return entry.tokens - MESSAGE_TOKENS
        return self._meter.count(part.text) + part.hidden_tokens

    def _shortened(self, tokens: int, focus: Focus, fresh: bool) -> list[Entry]:
        """Cut the longest parts first. Media and a person's words give way only when they must."""
        parts, focus = self._sized_parts, cache(focus)
        allowance = (
            tokens - size(self._finished(self.group.entries, fresh)) + sum(p[2] for p in parts)
        )
        least = sum(min(count, _LEAST_TOKENS) for *_, count in parts)
        media, allowance = self._drop_media(allowance, least)
        words = [p for p in parts if p[1].kind == "said" and self._role(p[0]) == "user"]
        if allowance - (spoken := sum(count for *_, count in words)) >= least:
            parts, allowance = [p for p in parts if p not in words], allowance - spoken
        step = 1
        while True:
            cap = water_level([count for *_, count in parts], allowance)
            entries = self._finished(self._cut(parts, cap, focus, media), fresh)
            if (excess := size(entries) - tokens) <= 0 or cap == 0:
                return entries
            allowance -= max(min(excess, allowance // 2), step)
            step *= 2

    def _role(self, place: int) -> str:
        return self.group.entries[place].message.role

    def _drop_media(self, allowance: int, least: int) -> tuple[_Cuts, int]:
        cuts: _Cuts = {}
        for place, entry in enumerate(self.group.entries):
            for part in entry.parts:
                if part.kind == "media" and part.path and allowance < least:
                    mark = f"[… media of #{entry.source} omitted …]"
                    change = ("", None) if part.stand_in is None else (mark, mark)
                    cuts.setdefault(place, {})[part.path] = change
                    freed = self._meter.price([part]) - self._meter.price([])
                    allowance += freed - self._meter.count(mark)
        return cuts, allowance

    def _cut(
        self,
        parts: Sequence[tuple[int, Part, int]],
        cap: int,
        focus: Focus,
        media: _Cuts,
    ) -> list[Entry]:
        cuts = {place: dict(changes) for place, changes in media.items()}
        remarks, values = [], ""
        for place, part, count in parts:
            if count <= cap:
                continue
            ref, chars = self.group.start + place, len(part.text) * cap // count
            if part.kind == "arguments":
                names = longest_arguments(part, chars)
                text, value = without_arguments(part, names)
                remarks += [f"the {one_line(name)[:40]} argument of #{ref}" for name in names]
                values += self._source(place, part).values(text, chars // 3)
            elif part.kind == "sealed":
                text, value = "", None
            else:
                hint = f"\n[{RECALL_TOOL} gives all of #{ref}]"
                if not self.settings.can_recall or chars <= 3 * len(hint):
                    hint = ""
                text = value = self._source(place, part).within(chars - len(hint), focus) + hint
            if text != part.text or value is None:
                cuts.setdefault(place, {})[part.path] = (text, value)
        removed = (k for k, changes in media.items() if ("", None) in changes.values())
        unmarked = [f"media of #{self.group.start + k}" for k in removed]
        return self._edited(cuts, unmarked + remarks if cap else unmarked, values)

    def _edited(self, cuts: _Cuts, remarks: list[str], values: str = "") -> list[Entry]:
        entries = list(self.group.entries)
        for place, changes in cuts.items():
            entries[place] = self._meter.changed(entries[place], changes)._replace(cut=True)
        remark = f"[… {' and '.join(remarks)} omitted …]{values}"
        return self._remarked(entries, remark) if remarks else entries

    def _source(self, place: int, part: Part) -> Excerpts:
        if (place, part.path) not in self._sources:
            is_command = part.kind == "said" and bool(self._command_in(place))
            kind = "command" if is_command else "file" if self.holds_file else ""
            self._sources[place, part.path] = Excerpts(part.text, self.group.start + place, kind)
        return self._sources[place, part.path]

    def _remarked(self, entries: list[Entry], remark: str) -> list[Entry]:
        """Say what was left out, in the result or the user's words: a call would get copied."""
        for kind, roles in (("result", ("user", "tool", "model")), ("said", ("user",))):
            for place in reversed(range(len(entries))):
                entry = entries[place]
                parts = [part for part in entry.parts if part.kind == kind]
                if parts and entry.message.role in roles:
                    text = f"{parts[-1].text}\n{remark}".strip()
                    entries[place] = self._meter.changed(entry, {parts[-1].path: (text, text)})
                    return entries
        return entries
