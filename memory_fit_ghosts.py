"""The lines that stand in a note for what has faded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from memory_fit_calls import Intent, Kind
from memory_fit_edits import Edit, is_old_text
from memory_fit_outcomes import Outcome, is_one_value
from memory_fit_recall import RECALL_TOOL, RECALLED
from memory_fit_values import Fact, Walk, facts_in, fields_text, names_in, scan, values_text
from memory_secrets import SECRET_SHAPE, is_secret_name, masked
from memory_text import SCAN_LIMIT, Span

__all__: list[str] = []  # for the library's own use

_LINE_CHARS = 280  # a change's line stays short; values that would lengthen it go below it
_KEY_CHARS = 4000  # how far a private key may run


@dataclass(eq=False)
class Ghost(ABC):
    ref: int  # the index of the message that it stands for

    @abstractmethod
    def line(self, facts: Sequence[Fact] = ()) -> str:
        """Its text, with these of its values."""


@dataclass(eq=False)
class Quote(Ghost):
    """A paragraph of the model's. Those of one message share a line."""

    source: str
    span: Span
    worth: float = 1.0
    speaker: str = "I"

    def line(self, facts: Sequence[Fact] = ()) -> str:
        return self.source[slice(*self.span)]

    @cached_property
    def without_secrets(self) -> str:
        return masked(self.line())


@dataclass(eq=False)
class Detail(Ghost):
    """What an edit changed. It stands below the edit's own line."""

    intent: Intent

    def line(self, facts: Sequence[Fact] = ()) -> str:
        return self.edit.summary

    @cached_property
    def edit(self) -> Edit:
        return Edit(self.intent)


@dataclass(eq=False)
class Mention(Ghost):
    """The values in a user's message, or in output that follows no call."""

    speaker: str
    source: str

    def line(self, facts: Sequence[Fact] = ()) -> str:
        return f"{self.speaker} mentioned {values_text([f for f in self.found if f in facts])}"

    @cached_property
    def found(self) -> list[Fact]:
        return facts_in(self.source)

    def may_show(self, fact: Fact) -> bool:
        return _is_public(fact, [self.source])


@dataclass(eq=False)
class Action(Ghost):
    """A call with its result."""

    intent: Intent
    outcome: Outcome
    source: str = ""  # the result
    stored: str = ""  # its whole line, if that is all that a stored note left of it

    @property
    def kind(self) -> Kind:
        """Of a refused call, what matters is the user's reason."""
        return "keep" if self.outcome.status == "refused by the user" else self.intent.kind

    @property
    def has_changed(self) -> bool:
        return self.intent.kind == "change" and not self.outcome.failed

    @property
    def is_code(self) -> bool:
        return bool(self.intent.files or self.intent.command)

    @property
    def is_recall(self) -> bool:
        """Whether it fetched earlier messages, under whatever name the tool was declared."""
        return self.intent.tool == RECALL_TOOL or self.source.startswith(RECALLED)

    @cached_property
    def detail(self) -> Detail:
        return Detail(self.ref, self.intent)

    @cached_property
    def file_text(self) -> str:
        """What it shows of a file as the file then stood."""
        new = (str(v) for key, v in self.intent.arguments.items() if not is_old_text(key))
        return "\n".join([*new, self.source])

    @cached_property
    def in_head(self) -> frozenset[str]:
        """The values that its line shows in any case."""
        scanned = scan(self.stored or self.intent.head, labels=False)
        return frozenset([*self.intent.named, *(fact.value for fact in scanned)])

    @cached_property
    def given(self) -> list[Fact]:
        """The values in its arguments."""
        named = [Fact(value) for value in sorted(self.in_head)]
        facts = Walk(self.intent.arguments, labels=False).facts
        if self.is_code:  # the rest is code, or a tool's switches
            facts = names_in(fact for fact in facts if fact.is_bare)
        return named + [fact for fact in facts if fact.value not in self.in_head]

    @cached_property
    def found(self) -> list[Fact]:
        """The values in its result."""
        if is_secret_name(self.intent.tool):  # such as get_secret
            return []
        if self.kind == "read" and is_one_value(self.source) and not self.outcome.failed:
            value = self.source.strip()
            return [] if is_secret_name(self.intent.head) else [Fact(value, "result", value)]
        said = {*self.intent.named, *self.outcome.detail.split()}
        facts = (fact for fact in facts_in(self.source) if fact.text not in said)
        found = [fact for fact in facts if fact.key not in ("exit_code", "returncode")]
        if self.is_code:
            found = [f for f in found if not f.is_bare] + names_in(f for f in found if f.is_bare)
        return [fact for fact in found if not (fact.is_bare and fact.value in self.intent.head)]

    @cached_property
    def fields(self) -> dict[str, set[str]]:
        """What it found each field to be, or set it to."""
        pairs = [(fact.key, fact.text) for fact in self.found if fact.key]
        if self.has_changed:
            pairs += [(key, v) for key, v in self.intent.arguments.items() if isinstance(v, str)]
        fields: dict[str, set[str]] = {}
        for key, text in pairs:
            fields.setdefault(key, set()).add(text)
            fields.setdefault(key.removeprefix("new_"), set()).add(text)
        return fields

    def may_show(self, fact: Fact) -> bool:
        texts = (given for given in self.intent.arguments.values() if isinstance(given, str))
        return _is_public(fact, [self.source, *texts])

    def line(self, facts: Sequence[Fact] = ()) -> str:
        if self.stored:
            return self.stored
        ending = f" -> {self.outcome}" if self.outcome.status else ""
        if not facts:
            return self.intent.head + ending
        line = self._with_fields({fact for fact in facts if not fact.is_bare}, ending)
        if names := [fact.text for fact in facts if fact.is_bare and fact.text]:
            lead = "\n " if ending else ";"
            line += f"{lead} mentions {', '.join(names)}"
        return line

    def _with_fields(self, chosen: set[Fact], ending: str) -> str:
        arguments = fields_text([fact for fact in self.given if fact in chosen])
        result = fields_text([fact for fact in self.found if fact in chosen])
        line = self.intent.head
        if arguments:
            line = line[:-1] + ("" if line.endswith("()") else ", ") + f"{arguments})"
        line += ending
        if result:
            line += ("; " if ":" in ending else ": ") + result
        if self.kind != "change" or len(line) <= _LINE_CHARS:
            return line
        below = {"arguments": arguments, "result": result}
        lines = (f"\n  {name}: {text}" for name, text in below.items() if text)
        return self.intent.head + ending + "".join(lines)


def _is_public(fact: Fact, sources: Iterable[str]) -> bool:
    """Whether a value is no secret, by its shape or by the words before it."""
    shown = fact.text + fact.record
    if SECRET_SHAPE.search(shown) and "***" in masked(shown):
        return False
    for text in sources if fact.text else ():
        if (at := text.find(fact.value, 0, SCAN_LIMIT)) >= 0:
            key = text.rfind("PRIVATE KEY", max(0, at - _KEY_CHARS), at)
            if key >= 0 and "BEGIN" in text[max(0, key - 20) : key]:
                return False
            return fact.value in masked(text[max(0, at - 80) : at + len(fact.value) + 40])
    return True
