"""The one line that may stand for a message, or for a call with its result."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from memory_fit_calls import (
    FILE_KEY,
    FILE_NAME,
    PATCHED_FILE,
    QUOTED,
    command_kind,
    command_of,
    is_old_text,
    is_target,
    kind_of,
    targets_of,
)
from memory_fit_json import Number, parsed
from memory_fit_outcomes import (
    REFUSAL,
    REFUSED,
    command_outcome,
    echoes,
    is_one_value,
    tool_outcome,
)
from memory_fit_values import Fact, Walk, facts_in, fields_text, scan, values_text
from memory_messages import Part
from memory_secrets import SECRET_SHAPE, is_secret_name, masked, one_line
from memory_text import SCAN_LIMIT, clip

__all__: list[str] = []  # for the library's own use

RECALL_TOOL = "recall_history"
RECALLED = "[recalled"  # how each of its answers opens
SUMMARY = "summary of earlier messages:"
CHANGED_SINCE = " (may have changed since)"

_LINE_CHARS = 280  # a change's line stays short; values that would lengthen it go below it


@dataclass(eq=False)
class Ghost:
    """One line that may stand for a message, or for a call with its result."""

    ref: int
    kind: str  # one of TOOL_KINDS, or "command", "quote" (of the model) or "mention" (of values)
    head: str
    source: str = ""  # the text that it quotes, or takes its values from
    outcome: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    subjects: Sequence[str] = ()  # the values that name what the call is about
    named: Sequence[str] = ()  # all the arguments that `head` shows
    files: Sequence[str] = ()
    is_shell: bool = False
    is_stored: bool = False  # it comes from a stored note; a quote's `head` is then its whole line
    was_changed: bool = False  # that note said that what it read may have changed
    _quotes: dict[int, str] = field(default_factory=dict)  # a cache
    _showable: dict[Fact, bool] = field(default_factory=dict)  # another

    @property
    def failed(self) -> bool:
        return self.outcome.startswith(("error", "refused", "interrupted", "no change"))

    @property
    def is_call(self) -> bool:
        return self.kind not in ("quote", "mention")

    @property
    def is_recall(self) -> bool:
        """Whether it fetched earlier messages, under whatever name the tool was declared."""
        return self.head.startswith(f"{RECALL_TOOL}(") or self.source.startswith(RECALLED)

    def fetched(self) -> list[int]:
        """The messages that a recall brought back, best first."""
        found = re.findall(r"^\[(?:recalled )?#(\d+) ", self.source, re.M) if self.is_recall else []
        return [int(ref) for ref in found]

    @property
    def one_file(self) -> str:
        """The file that it reads or edits, if there is plainly one."""
        is_plain = len(self.files) == 1 and not (self.is_shell and self.kind == "change")
        return self.files[0] if is_plain and not self.failed else ""

    @property
    def tool(self) -> str:
        return self.head.partition("(")[0]

    @property
    def topic(self) -> str:
        """A later call with the same topic takes its place."""
        return self.tool if self.kind == "latest" else self.head

    @property
    def shows_trouble(self) -> bool:
        return self.outcome.startswith("error") or ", printed" in self.outcome

    @property
    def has_changed(self) -> bool:
        return self.kind == "change" and not self.failed

    @property
    def replaces_file(self) -> bool:
        """Whether it gives a file's whole new text."""
        if self.is_shell:
            return self.kind == "change" and bool(
                re.search(r"\bcat\b[^|;&]*(?<!>)>(?!>)", self.head)
            )
        edits = any(key.startswith(("old", "insert")) for key in self.arguments)
        return not edits and not {"content", "contents", "file_text"}.isdisjoint(self.arguments)

    def alters(self, text: str) -> bool:
        """Whether this change to a file may have touched a text from that file."""
        return not self._old_lines or any(line in text for line in self._old_lines)

    @property
    def old_texts(self) -> list[str]:
        """What an edit replaces."""
        return [str(given) for key, given in self.arguments.items() if is_old_text(key)]

    @cached_property
    def _old_lines(self) -> list[str]:
        lines = [line.strip() for line in "\n".join(self.old_texts).splitlines() if line.strip()]
        return [line for line in lines if len(line) > 15] or lines

    @cached_property
    def file_text(self) -> str:
        """What it shows of a file as the file then stood."""
        new = (str(given) for key, given in self.arguments.items() if not is_old_text(key))
        return "\n".join([*new, self.source])

    @cached_property
    def in_head(self) -> frozenset[str]:
        if not self.is_call:
            return frozenset()
        return frozenset([*self.named, *(fact.value for fact in scan(self.head, labels=False))])

    @cached_property
    def given(self) -> list[Fact]:
        """The values in its arguments. Those in long text are mentions: it may be old code."""
        named = [Fact(value) for value in sorted(self.in_head)]
        if self.is_shell:
            found = scan(self.arguments.get("command", ""), labels=False)
        else:
            found = Walk(self.arguments, labels=False).facts
        return named + [fact for fact in found if fact.value not in self.in_head]

    @cached_property
    def found(self) -> list[Fact]:
        """The values in its result, or in its words."""
        if self.is_call and is_secret_name(self.tool):  # such as get_secret
            return []
        if self.kind == "read" and is_one_value(self.source) and not self.failed:
            value = self.source.strip()
            return [] if is_secret_name(self.head) else [Fact(value, "result", value)]
        facts = [] if self.kind == "quote" else facts_in(self.source)
        said = {*self.named, *self.outcome.split()}
        return [f for f in facts if f.text not in said and f.key not in ("exit_code", "returncode")]

    @cached_property
    def fields(self) -> dict[str, set[str]]:
        """What it found each field to be, or set it to."""
        pairs = [(fact.key, fact.text) for fact in self.found if fact.key]
        if self.has_changed:
            pairs += [(key, text) for key, text in self.arguments.items() if isinstance(text, str)]
        fields: dict[str, set[str]] = {}
        for key, text in pairs:
            fields.setdefault(key, set()).add(text)
            fields.setdefault(key.removeprefix("new_"), set()).add(text)
        return fields

    def may_show(self, fact: Fact) -> bool:
        """Whether a value is no secret, by its shape or by the words before it."""
        if fact not in self._showable:
            self._showable[fact] = self._is_public(fact)
        return self._showable[fact]

    def _is_public(self, fact: Fact) -> bool:
        shown = fact.text + fact.record
        if SECRET_SHAPE.search(shown) and "***" in masked(shown):
            return False
        for text in (self.source, *(v for v in self.arguments.values() if isinstance(v, str))):
            if fact.text and (at := text.find(fact.value, 0, SCAN_LIMIT)) >= 0:
                start, key = max(0, at - 80), text.rfind("PRIVATE KEY", max(0, at - 4000), at)
                if key >= 0 and "BEGIN" in text[max(0, key - 20) : key]:
                    return False
                return fact.value in masked(text[start : at + len(fact.value) + 40])
        return True

    def line(self, facts: Sequence[Fact] = (), quote_chars: int = 0) -> str:
        """Its text, with these of its values."""
        if self.kind == "quote" and not self.is_stored:
            if quote_chars not in self._quotes:
                self._quotes[quote_chars] = f'{self.head} "{quote(self.source, quote_chars)}"'
            return self._quotes[quote_chars]
        ending = f" -> {self.outcome}" if self.outcome else ""
        if not (chosen := set(facts)):
            return self.head + ending
        given = [fact for fact in self.given if fact in chosen]
        found = [fact for fact in self.found if fact in chosen]
        if self.kind == "mention":
            return f"{self.head} {values_text(found)}"
        line = self._call_line(given, found, ending)
        if bare := [fact.text for fact in facts if fact.is_bare and fact.text]:
            lead = "\n " if self.outcome else ";"
            verb = "seen in this file:" if self.one_file else "mentions"
            line += f"{lead} {verb} {', '.join(bare)}"
        return line

    def _call_line(self, given: list[Fact], found: list[Fact], ending: str) -> str:
        arguments, result = (
            fields_text(f for f in side if not f.is_bare) for side in (given, found)
        )
        head = self.head
        if arguments:
            head = f"{head[:-1]}{'' if head.endswith('()') else ', '}{arguments})"
        line = head + ending + (f"{'; ' if ':' in ending else ': '}{result}" if result else "")
        if self.kind == "change" and len(line) > _LINE_CHARS:
            below = (("arguments", arguments), ("result", result))
            line = (
                self.head + ending + "".join(f"\n  {name}: {text}" for name, text in below if text)
            )
        return line


_ABBREVIATIONS = "".join(
    rf"(?<!\b{word}\.)" for word in r"\w [A-Z][a-z] Mrs Prof vs etc bzw ca approx incl".split()
)
_SENTENCES = re.compile(
    rf"(?<=[^\d\s][.!?]){_ABBREVIATIONS}[*\"')]*\s+(?![a-z])|(?<=\d[.!?]) (?=[A-Z])|(?<=[。！？])"
).split
_SENTENCE_CHARS = 110  # a longer one is cut, even in the shortest quote
_IS_LISTED = re.compile(r"\s*(?:[-*•|#✅]|\d+[.)] )").match
_IS_CHEER = re.compile(r"(?:perfect|great|excellent|good|sure|aha|ok(?:ay)?)\W*", re.I).fullmatch


def quote(text: str, chars: int) -> str:
    """A reply's closing sentence, after as many of its opening ones as fit.

    A reply opens with what was done, and may close on a question. Only a long sentence is cut,
    since a piece of one can say the opposite.
    """
    text = re.sub(r"(?s)\s*```.*?(?:```|\Z)", " …", text[:SCAN_LIMIT]).replace("**", "").strip()
    if len(text) <= chars or not text:
        return one_line(text)
    lines = [line for line in text.splitlines() if line.strip()]
    proposes = "?" in lines[-1]  # a list before a question is what the user will agree to
    prose = [line for line in lines if proposes or not _IS_LISTED(line) or "?" in line] or lines
    pieces = (piece.strip() for line in prose for piece in _SENTENCES(line))
    sentences = [piece for piece in pieces if piece and not _IS_CHEER(piece)] or [text]
    ends = range(max(0, len(sentences) - 3), len(sentences))
    asked = [k for k in ends if sentences[k].endswith(("?", "？"))]
    last = (asked or [k for k in ends if not sentences[k].endswith(":")] or ends)[-1]
    kept: list[str] = []
    left = max(12, chars - len(sentences[last]))
    for sentence in sentences[:last]:
        if len(sentence) > (left if kept or asked else max(left, chars * 3 // 4)):
            break
        kept.append(sentence)
        left -= len(sentence) + 1
    longest = max(chars, _SENTENCE_CHARS)
    return _quoted([*kept, sentences[last]], text, 2 * longest if asked else longest)


def _quoted(sentences: list[str], text: str, chars: int) -> str:
    """Sentences of a text, with a mark wherever something is left out."""
    pieces, at = [], 0
    for sentence in sentences:
        start = text.index(sentence, at)
        if (skipped := text[at:start].strip()) and not _IS_CHEER(skipped):
            pieces.append("…")
        if len(sentence) > chars:
            tail = re.sub(r"^[!-~]*\s+(?:\d\S*\s+)*|^[!-~]+", "", masked(sentence)[-chars // 2 :])
            pieces += [clip(one_line(sentence), chars // 2), one_line(tail)]
        else:
            pieces.append(one_line(sentence))
        at = start + len(sentence)
    return " ".join([*pieces, "…"] if text[at:].strip() else pieces)


def shell_ghost(ref: int, name: str, command: str, kind: str | None) -> Ghost:
    kind = kind or command_kind(command)
    shown = re.sub(r"^cd \S{20,} && ", "… ", command.strip())
    first, _, more = shown.partition("\n")
    head = clip(masked(first[:1000]) if first.isprintable() else one_line(first), 100)
    bare = QUOTED.sub("''", command[:4000])
    if more:
        head, bare = f"{head.removesuffix(' …')} …", f"{bare} {first}"
    files = FILE_NAME(bare) if kind != "command" else []
    ghost = Ghost(ref, kind, f"{name}({head})", arguments={"command": command}, is_shell=True)
    ghost.files = [name.removeprefix("./") for name in dict.fromkeys(files)]
    return ghost


def arguments_of(parts: Sequence[Part]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for part in parts:
        if isinstance(data := parsed(part.text, math.inf), dict):  # its length is in its texts
            arguments |= data
        elif part.text:
            key = next((key for key in reversed(part.path) if isinstance(key, str)), "input")
            arguments.setdefault("command" if key == "commands" else key, part.text)
    return arguments


def call_ghost(ref: int, name: str, arguments: dict[str, Any], kind: str | None) -> Ghost:
    name = re.sub(r"[^\w.:/-]", "_", name[:80])
    if (command := command_of(name, arguments)) is not None:
        return shell_ghost(ref, name, command, kind)
    kind = kind or kind_of(name, arguments)
    targets = targets_of(arguments, kind)
    texts = (given for given in arguments.values() if isinstance(given, str))
    patched = [] if any(map(FILE_KEY, targets)) else PATCHED_FILE("\n".join(texts))
    if patched and kind == "change":
        targets = {f"path{i + 1}": path for i, path in enumerate(patched[:4])}
    shown = [
        value
        if not i and not isinstance(value, Number) and not value.isdigit()
        else f"{key}={value}"
        for i, (key, value) in enumerate(targets.items())
    ]
    ghost = Ghost(ref, kind, f"{name}({masked(', '.join(shown))})", arguments=arguments)
    about = [key for key in targets if is_target(key) and kind != "read"] or list(targets)
    ghost.subjects = [targets[key] for key in about if targets[key] in ghost.head]
    ghost.named = [value for value in targets.values() if value in ghost.head]
    ghost.files = [v.removeprefix("./") for k, v in targets.items() if FILE_KEY(k) or v in patched]
    return ghost


def answered(ghost: Ghost, text: str, flag: bool | None) -> Ghost:
    ghost.source = text
    if flag is not False and len(text) < 2000 and REFUSAL(text[:120]):
        ghost.kind, ghost.outcome = "keep", REFUSED
    elif ghost.is_shell:
        ghost.outcome = command_outcome(text, flag, ghost.kind)
    elif flag is None and ghost.kind != "read" and echoes(ghost.tool, text):
        ghost.outcome = "returned"
    else:
        ghost.outcome = tool_outcome(text, flag, ghost.kind)
    return ghost
