"""Text that its sender did not write: a harness's in the user's role, or a note of ours."""

from __future__ import annotations

import re
from dataclasses import replace

from memory_messages import Message, Part, Path

__all__: list[str] = []  # for the library's own use

_HARNESS_TAG = re.compile(
    r"\s*<((?:[a-z]+[_-])*(?:reminder|notice|notification|warning|error|environment|system|tool"
    r"|observation|output|result|response|returncode|stdout|stderr)s?"
    r"(?:[_-](?:details|context|message|info|instructions?))?|exit_?code)[\s>]"
).match
_OUTPUT_OPENING = re.compile(
    r"\s*(?:observation\b[ \d]*:|execution result\b|exit ?code: ?-?\d|<returncode>|code output:"
    r"|(?:tool|function)(?: \S+)? (?:output|result|response|returned)s?:"
    r"|\[[^\]\n]{1,200}\] result:"
    r"|\[(?:system|reminder|tool)(?: (?:message|note|notice|reminder|output|result))?[\]:])",
    re.IGNORECASE,
).match
_SHELL_PROMPT = re.compile(r"\n(?:bash-\$|\[Command finished with exit code -?\d+\])\s*$").search
_FORMAT_COMPLAINT = re.compile(
    r"exactly one (?:action|command|tool|code|bash)|did not (?:use|call) a tool"
    r"|(?:output|response) was not (?:formatted|in the)|invalid format",
    re.IGNORECASE,
).search


def _is_harness_text(text: str) -> bool:
    """Whether it opens as tool output does, or is nothing but a harness's tagged blocks."""
    if _OUTPUT_OPENING(text) or _SHELL_PROMPT(text[-60:]):
        return True
    at = 0
    while tag := _HARNESS_TAG(text, at):
        closing = f"</{tag[1]}>"
        if (end := text.find(closing, tag.end())) < 0:
            return False
        at = end + len(closing)
    return at > 0 and not text[at:].strip()


def judged(message: Message, amid_output: bool) -> Message:
    """A user-role message, with any text that no person wrote marked as a result."""

    def is_observed(part: Part) -> bool:
        if part.kind != "said" or message.observed is not None:
            return part.kind == "said" and bool(message.observed)
        complains = amid_output and _FORMAT_COMPLAINT(part.text[:200])
        return bool(complains) or _is_harness_text(part.text)

    if not any(map(is_observed, message.parts)):
        return message
    parts = [part._replace(kind="result") if is_observed(part) else part for part in message.parts]
    return replace(message, parts=parts, observed=all(part.kind != "said" for part in parts))


NOTE = r'\[#\d+(?:-\d+)? omitted[\w ,]*(?:; I said "[^\n]*"|:(?:\n[# ][^\n]*)+\n)?\]'
_FIRST_RELEASE_NOTE = r"\[reply omitted\]|\[ghost: values from omitted messages, unordered\n.*\n\]"
_OPENING_NOTE = re.compile(rf"(?:{NOTE}|(?s:{_FIRST_RELEASE_NOTE}))(?:\n\n|\Z)").match
_CLOSING_NOTE = re.compile(rf"\n\n{NOTE}\Z").search


def split_notes(message: Message) -> tuple[str, dict[Path, str], str]:
    """The note that opens a model's message, its parts without notes, and the closing note."""
    before, rest, after = "", {}, ""
    for part in message.parts:
        if part.kind == "said" and "omitted" in (text := part.text):
            if opening := _OPENING_NOTE(text):
                before, text = opening[0].strip(), text[opening.end() :]
            if all(c.is_hosted for c in message.calls) and (closing := _CLOSING_NOTE(text)):
                after, text = closing[0].strip(), text[: closing.start()]
            if text != part.text:
                rest[part.path] = text
    return before, rest, after
