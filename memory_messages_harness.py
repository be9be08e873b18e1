"""Text that has the user's role, and that no person wrote."""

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


def _is_harness_text(text: str) -> bool:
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
        return bool(complains) or _is_harness_text(part.text)

    if not any(map(is_observed, message.parts)):
        return message
    parts = [part._replace(kind="result") if is_observed(part) else part for part in message.parts]
    return replace(message, parts=parts, observed=all(part.kind != "said" for part in parts))
