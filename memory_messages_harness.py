"""Text that has the user's role, and that no person wrote. This is the one place that knows it.

It is of two kinds. Output, which `judged` finds, is a tool's, and fades as a result does. Context
is what a harness sets beside a request: a command's expansion, instructions, an editor's state.
`fit` keeps that with the request, and `own_words` leaves it out for whoever must know who spoke.
"""

from __future__ import annotations

import re
from dataclasses import replace

from memory_messages import Message, Part

__all__: list[str] = []  # for the library's own use

_HARNESS_TAG = re.compile(
    r"\s*<((?:[a-z]+[_-])*(?:reminder|caveat|notice|notification|warning|error|environment|system|tool"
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

is_local_command = re.compile(r"\s*<(?:command-name>|local-command-)").match  # it calls no model
is_command = re.compile(  # what Claude Code sends in place of a message
    r"\s*(?:<command-(?:name|message)>|\[Request interrupted by user|Base directory for this skill:"
    r"|This session is being continued from a previous conversation)"
).match
_TAG = r"[a-z]+(?:[_-][a-z]+){1,4}|skill|INSTRUCTIONS"  # a person's own tags are mostly one word
_OPENING_TAG = re.compile(
    rf"\s*(?:# \w+\.md instructions.*\s*)?<({_TAG})(?: [^<>]{{0,200}})?>"
).match
_CLOSING_TAG = re.compile(rf"</({_TAG})>\s*\Z").search
_HOLDS_REQUEST = re.compile(r"user[_-](?:query|message|request|input|prompt)").fullmatch
_ENVELOPE = re.compile(  # a chat gateway's fields, or all that an editor puts before the request
    r"\s*[^\n]{0,80}(?:metadata|context)\)?:\n```json\n.*?\n```|\s*# .*?\n## My request for \w+:",
    re.DOTALL,
).match


def own_words(text: str) -> str:
    """What a person wrote of a text in the user's role. In doubt, it is not theirs."""
    if _is_output(text) or is_command(text):
        return ""
    start, end = 0, len(text)
    while found := _ENVELOPE(text, start) or _OPENING_TAG(text, start):
        start = found.end()
        if found.lastindex and (closing := text.find(f"</{found[1]}>", start)) < 0:
            return text[found.start() :].strip()
        if found.lastindex and _HOLDS_REQUEST(found[1]):
            return text[start:closing].strip()
        start = closing + len(found[1]) + 3 if found.lastindex else start
    while found := _CLOSING_TAG(text, max(start, end - 100), end):
        if (opening := text.rfind(f"\n<{found[1]}>", start, end)) < 0:
            break
        end = opening
    return text[start:end].strip()


def _is_output(text: str) -> bool:
    """Whether it opens as tool output does, or is nothing but a harness's tagged blocks."""
    if _OUTPUT_OPENING(text) or _SHELL_PROMPT(text[-60:]):
        return True
    at, is_notification = 0, False
    while tag := _HARNESS_TAG(text, at):
        closing = f"</{tag[1]}>"
        if (end := text.find(closing, tag.end())) < 0:
            return False
        at, is_notification = end + len(closing), "notification" in tag[1]
    rest = text[at:].strip()
    if is_notification:  # it comes unasked, so a line after it is the harness's advice
        return "\n" not in rest
    return at > 0 and not rest


def judged(message: Message, amid_output: bool) -> Message:
    """A user-role message, with any text that no person wrote marked as a result."""

    def is_observed(part: Part) -> bool:
        if part.kind != "said" or message.observed is not None:
            return part.kind == "said" and bool(message.observed)
        complains = amid_output and _FORMAT_COMPLAINT(part.text[:200])
        return bool(complains) or _is_output(part.text)

    if not any(map(is_observed, message.parts)):
        return message
    parts = [part._replace(kind="result") if is_observed(part) else part for part in message.parts]
    return replace(message, parts=parts, observed=all(part.kind != "said" for part in parts))
