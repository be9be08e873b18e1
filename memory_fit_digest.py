"""All that is known of one group. It depends on that group alone, so it is cached."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any

import memory_fit_tuning as tuning
from memory_fit_calls import Intent, intent_of
from memory_fit_cutter import Cutter, Settings
from memory_fit_edits import is_old_text
from memory_fit_excerpts import Focus
from memory_fit_failures import failures
from memory_fit_ghosts import Action, Ghost, Mention, Quote
from memory_fit_json import parsed
from memory_fit_notes import stored_ghosts
from memory_fit_outcomes import Outcome, outcome_of
from memory_fit_prose import quotes_of
from memory_fit_shell import command_in, without_command
from memory_fit_words import Words, rule_spans
from memory_messages import Entry, Part, PartKind, arguments_parts, size
from memory_messages_groups import Group, Place
from memory_messages_notes import split_thinking
from memory_messages_order import repaired
from memory_ranking import Passage, passages
from memory_secrets import one_line
from memory_text import Span

__all__: list[str] = []  # for the library's own use

_MOST_EXCERPTS = 8  # that are kept of one group
_MOST_DOUBTED_CHARS = 6_000_000  # a longer text is searched for sure failures only


class Digest:
    """A group whole, as an excerpt, and as ghosts. Each is worked out when it is first wanted."""

    def __init__(self, group: Group, settings: Settings) -> None:
        self.group, self.settings = group, settings
        self.fresh = repaired(group, group.given, settings.meter)  # as it was first sent
        self.tokens = size(self.fresh)
        self.fixed_tokens = 0  # what it takes from the room for good
        if group.is_fixed or group.stays:
            lasting = settings.meter.price(group.lasting)
            self.fixed_tokens = self.tokens if group.is_fixed else lasting
        self._excerpts: dict[tuple[int, bool], list[Entry]] = {}

    def _parts(self, *kinds: PartKind) -> list[Part]:
        return [part for entry in self.group.entries for part in entry.parts if part.kind in kinds]

    @property
    def _speaker(self) -> str | None:
        return self.group.entries[0].message.speaker if self.group.entries else None

    @property
    def spine_tokens(self) -> int:
        """About what its words and its calls' lines would take in a note."""
        if not self.group.answers and len(self.group.entries) < 2:
            return self.tokens - self.fixed_tokens
        said = sum(len(part.text.partition("```")[0]) for part in self._parts("said"))
        return said // tuning.CHARS_PER_TOKEN + tuning.LINE_TOKENS * len(self.group.answers)

    @cached_property
    def words(self) -> Words:
        return Words(self.group.words, self._speaker)

    @cached_property
    def has_thinking(self) -> bool:
        """Whether it has thinking that a change before it would make invalid."""
        return not self.settings.keeps_thinking and bool(self._parts("thinking"))

    @cached_property
    def is_plain_reply(self) -> bool:
        """Whether it is a reply that takes hardly more room than quoting it would."""
        others = self._parts("reasoning", "sealed", "media", "result", "fixed")
        is_light = sum(len(p.text) + p.hidden_tokens + p.pages for p in others) == 0
        return self.group.is_reply and is_light and not self.group.stored

    @cached_property
    def holds_file(self) -> bool:
        return any(action.intent.files and not action.outcome.failed for action in self.actions)

    @cached_property
    def values(self) -> set[str]:
        given = (fact for action in self.actions for fact in action.given)
        found = (fact for action in self.actions for fact in action.found)
        mentioned = (fact for mention in self.mentions for fact in mention.found)
        return {fact.value for fact in chain(given, found, mentioned)}

    @cached_property
    def passages(self) -> list[Passage]:
        """What a request may ask about. An answer of the recall tool is only a copy."""
        if self.group.role == "system":
            return []
        found = list(self.words.passages) if self.group.words else []
        for text in dict.fromkeys(text for _, text, _ in self._prose):
            found += passages(text, "reply", self._speaker)
        if not any(action.is_recall for action in self.actions):
            for part in self._parts("arguments", "result"):
                found += passages(part.text, "output")
        return found

    # Whole, and as an excerpt.

    @cached_property
    def _cutter(self) -> Cutter:
        return Cutter(self.group, self.settings)

    @cached_property
    def whole(self) -> list[Entry]:
        """As it is shown once something before it has changed."""
        return self._cutter.finished(self.group.entries)

    @cached_property
    def current(self) -> list[Entry]:
        """Without the text that an edit replaced, or the brief that a report answers."""
        is_report = all(action.kind == "keep" for action in self.actions)
        return self._cutter.without_long(lambda key: is_report or is_old_text(key))

    def capped_tokens(self, cap: int) -> int:
        """Its size, if no part of it takes more than this."""
        return self.tokens - sum(max(0, part.tokens - cap) for part in self._cutter.parts)

    def within(self, tokens: float, focus: Focus | None = None, fresh: bool = False) -> list[Entry]:
        """The group in at most so many tokens, or cut as far as it can be."""
        if size(whole := self.fresh if fresh else self.whole) <= tokens:
            return whole
        if focus is not None:
            return self._cutter.within(int(tokens), focus, fresh)
        key = (int(tokens), fresh)
        if key not in self._excerpts:
            if len(self._excerpts) > _MOST_EXCERPTS:
                self._excerpts.clear()
            self._excerpts[key] = self._cutter.within(int(tokens), self._focus, fresh)
        return self._excerpts[key]

    def _focus(self, text: str) -> Sequence[Span]:
        """What an excerpt keeps first: a person's rules, or else failures."""
        if text in self.group.words:
            return rule_spans(text)
        if self.holds_file or self.group.is_reply or len(text) > _MOST_DOUBTED_CHARS:
            return failures(text)
        return list(dict.fromkeys(failures(text) + failures(text, in_doubt=True)))

    # As ghosts.

    @cached_property
    def ghosts(self) -> list[Ghost]:
        """In the order in which a note gives them."""
        if self.group.stored:
            return list(stored_ghosts(self.group.start, self.group.stored))
        ghosts: list[Ghost] = list(self.quotes)
        for action in self.actions:
            ghosts += [action, action.detail]
        return sorted([*ghosts, *self.mentions], key=attrgetter("ref"))

    @cached_property
    def quotes(self) -> list[Quote]:
        if self.group.stored:
            return [ghost for ghost in self.ghosts if isinstance(ghost, Quote)]
        return [quote for said in self._prose for quote in quotes_of(*said, self._speaker)]

    @cached_property
    def actions(self) -> list[Action]:
        if self.group.stored:
            return [ghost for ghost in self.ghosts if isinstance(ghost, Action)]
        if self.group.role != "model":
            return []
        return [action for place in range(len(self.group.entries)) for action in self._made(place)]

    @cached_property
    def mentions(self) -> list[Mention]:
        claimed = set(self.group.answers.values())
        found = []
        for place, entry in enumerate(self.group.entries):
            index, message = self.group.start + place, entry.message
            if message.role == "user" and (said := message.text("said")):
                found.append(Mention(index, one_line(message.speaker or "the user"), said))
            results = (part for part in entry.parts if part.kind == "result")
            loose = [part.text for part in results if (index, part.link) not in claimed]
            if loose and not (place and command_in(self.group, place - 1)):
                found.append(Mention(index, "the output", "\n".join(loose)))
        return found

    @cached_property
    def _prose(self) -> list[tuple[int, str, bool]]:
        """Each thing that the model says in it: its index, its text, and whether it is a reply."""
        if self.group.stored:
            return [(quote.ref, quote.source, True) for quote in self.quotes]
        if self.group.role != "model":
            return []
        found = []
        for place, text in _spoken(self.group):
            if "```" in text and (command := command_in(self.group, place)):
                text = without_command(text, command)
            found.append((self.group.start + place, split_thinking(text)[1], self.group.is_reply))
        for action in (action for action in self.actions if action.kind == "speech"):
            texts = [v for v in action.intent.arguments.values() if isinstance(v, str)]
            found.append((action.ref, max(texts, key=len, default=""), False))
        return found

    def _made(self, place: int) -> Iterator[Action]:
        """The calls in one message."""
        entry, index = self.group.entries[place], self.group.start + place
        if not entry.message.calls and (command := command_in(self.group, place)):
            intent = intent_of("shell", {"command": command})
            output = self.group.entries[place + 1].message.text("result")
            yield Action(index + 1, intent, outcome_of(intent, output, None), output)
        for link, call in enumerate(entry.message.calls):
            arguments = _arguments_of(arguments_parts(entry, link))
            intent = intent_of(call.name, arguments, self.settings.tool_kinds.get(call.name))
            action = self._answered(intent, (index, link))
            if action.outcome.failed or entry.message.label != "mcp_approval_request":
                yield action  # a call that was approved follows, with a line of its own

    def _answered(self, intent: Intent, call: Place) -> Action:
        if call not in self.group.answers:
            is_lost = self.group.interrupted
            outcome = Outcome("interrupted", ", no result") if is_lost else Outcome("started")
            return Action(call[0], intent, outcome)
        index, link = self.group.answers[call]
        answer = self.group.entries[index - self.group.start]
        result = answer.message.results[link]
        text = "\n".join([p.text for p in answer.parts if p.link == link and p.kind == "result"])
        if result.running or result.is_refusal:
            outcome = Outcome("started" if result.running else "refused by the user")
            return Action(index, intent, outcome, text)
        return Action(index, intent, outcome_of(intent, text, result.failed), text)


def _spoken(group: Group) -> Iterator[tuple[int, str]]:
    """The words of each of the model's messages. A reply in chunks stands with the last."""
    chunks = ""
    for place, entry in enumerate(group.entries):
        message, following = entry.message, group.entries[place + 1 : place + 2]
        if message.role != "model":
            continue
        parts = [part for part in entry.parts if part.kind == "said"]
        is_split = message.format.has_chunks or any(part.is_signed for part in parts)
        chunks += ("" if is_split else "\n\n").join([part.text for part in parts])
        goes_on = following and following[0].message.role == "model" and not message.calls
        if not (goes_on and message.format.has_chunks):
            yield place, chunks
            chunks = ""


def _arguments_of(parts: Sequence[Part]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for part in parts:
        if isinstance(data := parsed(part.text, math.inf), dict):  # its length is in its texts
            arguments |= data
        elif part.text:
            key = next((key for key in reversed(part.path) if isinstance(key, str)), "input")
            arguments.setdefault("command" if key == "commands" else key, part.text)
    return arguments
