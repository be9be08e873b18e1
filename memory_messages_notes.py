"""Put a note of ours into a message, and take it out of one that a caller has stored."""

from __future__ import annotations

import re
import zlib
from typing import NamedTuple

from memory_messages import Entry, Message, Part, Path
from memory_messages_meter import Meter

__all__: list[str] = []  # for the library's own use

NOTE = r'\[#\d+(?:-\d+)? omitted[\w ,]*(?:; I said "[^\n]*"|:(?:\n[# ][^\n]*)+\n)?\]'
LABEL = r"\[note (\w{6}): (?:before this call|after this result)\]"
_THINKING_END = "</think>"

_FIRST_RELEASE_NOTE = r"\[reply omitted\]|\[ghost: values from omitted messages, unordered\n.*\n\]"
_NOTES = rf"{NOTE}(?:\n\n{NOTE})*"
_OPENING = re.compile(rf"({_NOTES}|(?s:{_FIRST_RELEASE_NOTE}))(?:\n\n|\Z)").match
_CLOSING = re.compile(rf"\n\n({NOTE})\Z").search
_IN_RESULT = re.compile(rf"(?:\A|\n\n){LABEL}\n({_NOTES})(?:\n\n|\Z)").finditer


class Stored(NamedTuple):
    """The notes in a message."""

    before: str  # on what came before its group
    after: str
    rest: dict[Path, str]  # the parts that held them, without them


def _check_digits(message: Message, note: str) -> str:
    """They bind a note to a call's id. A page that imitates a note must not become our words."""
    text = f"{message.results[0].id} {note}"
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"[:6]


def _results(entry: Entry) -> list[Part]:
    return [part for part in entry.parts if part.kind == "result" and part.path]


def can_carry(entry: Entry) -> bool:
    """Whether it is a tool's result that a note can be added to."""
    is_editable = entry.source is not None and not entry.message.pinned
    return is_editable and entry.message.role == "tool" and bool(_results(entry))


def in_result(entry: Entry, note: str, is_before: bool, meter: Meter) -> Entry:
    """A tool's result, with a note before or after its text."""
    part = _results(entry)[0 if is_before else -1]
    when = "before this call" if is_before else "after this result"
    note = f"[note {_check_digits(entry.message, note)}: {when}]\n{note}"
    text = f"{note}\n\n{part.text}" if is_before else f"{part.text}\n\n{note}"
    return meter.changed(entry, {part.path: (text, text)})


def before_words(entry: Entry, note: str, meter: Meter) -> Entry:
    """A message of the model's that opens with a note. Templates drop what precedes `</think>`."""
    for part in reversed(entry.parts):
        if part.kind == "said" and _THINKING_END in part.text:
            thinking, words = split_thinking(part.text)
            text = f"{thinking}{note}\n\n{words}".rstrip()
            return meter.changed(entry, {part.path: (text, text)})
    return meter.with_text(entry, note, first=True)


def split_thinking(text: str) -> tuple[str, str]:
    """The reasoning that a model wrote into its text, and the words after it."""
    if _THINKING_END not in text:
        return "", text
    words = text.rpartition(_THINKING_END)[2].lstrip()
    return text[: len(text) - len(words)], words


def stored_in(message: Message) -> Stored:
    before, after, rest = "", "", {}
    for part in message.parts:
        if part.kind == "said" and message.role == "model" and "omitted" in part.text:
            opening, closing, text = _in_words(message, part.text)
        elif part.kind == "result" and message.role == "tool" and "[note " in part.text:
            opening, closing, text = _in_output(message, part.text)
        else:
            continue
        if text != part.text:
            before, after, rest[part.path] = opening or before, closing or after, text
    return Stored(before, after, rest)


def _in_words(message: Message, text: str) -> tuple[str, str, str]:
    before = after = ""
    thinking, words = ("", text) if _OPENING(text) else split_thinking(text)
    if opening := _OPENING(words):
        before, words = opening[1], words[opening.end() :]
    if all(call.is_hosted for call in message.calls) and (closing := _CLOSING(words)):
        after, words = closing[1], words[: closing.start()]
    return before, after, thinking + words


def _in_output(message: Message, text: str) -> tuple[str, str, str]:
    before = after = ""
    start, end = 0, len(text)
    for found in _IN_RESULT(text):
        if found[1] != _check_digits(message, found[2]):
            continue
        if "before this call" in found[0].lstrip().partition("\n")[0]:
            before, start = found[2], found.end()
        else:
            after, end = found[2], found.start()
    return before, after, text[start:end]
