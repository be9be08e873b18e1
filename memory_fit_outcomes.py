"""How a call ended: by its flag or status where there is one, or else by its words."""

from __future__ import annotations

import re
from ast import literal_eval
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from memory_fit_calls import Intent, Kind
from memory_fit_failures import failure_word, failures, json_error, opens_with_failure
from memory_fit_json import parsed
from memory_fit_values import is_short
from memory_secrets import masked, one_line
from memory_text import SCAN_LIMIT, clip

__all__: list[str] = []  # for the library's own use

Status = Literal[
    "",  # a read that worked
    "ok",
    "error",
    "no change",
    "refused by the user",
    "interrupted",
    "started",  # and may still run
    "returned",  # a tool answered, and nothing says whether it worked
    "ran",  # the same, of a command
]
_UNDONE: tuple[Status, ...] = ("error", "no change", "refused by the user", "interrupted")


class Outcome(NamedTuple):
    status: Status
    detail: str = ""  # what follows the status on its line

    def __str__(self) -> str:
        return self.status + self.detail

    @property
    def failed(self) -> bool:
        return self.status in _UNDONE


_EXIT_CODE = re.compile(
    r"(?:<returncode>|^\W{0,3}(?:\w+ ){0,4}exit(?:ed with)?[ _]?(?:code|status):? ?)(-?\d+)",
    re.IGNORECASE | re.MULTILINE,
).search
_SPEAKS_OF_SUCCESS = re.compile(
    r"\b(?:success\w*|ok|done|wrote|written|sent|saved|created|updated|edited|added|deleted|removed"
    r"|applied|completed|cancell?ed|booked|confirmed|imported)\b",
    re.IGNORECASE,
).search
_UNDOES = re.compile(
    r"\b(?:not|never|no|nothing|already|only|be|been unable|cannot|unable|if)\b|n't\b",
    re.IGNORECASE,
).search
_NO_CHANGE = re.compile(
    r"no (?:changes?|replacements?)\b|nothing (?:to|was)\b", re.IGNORECASE
).match
_REFUSAL = re.compile(
    r"\b(?:user|human|operator)\b[^.\n]{0,20}\b(?:rejected|refused|denied|declined|doesn't want"
    r"|did not (?:approve|allow)|said no)|(?:rejected|refused|denied|declined) by (?:the )?(?:user"
    r"|human|operator)|^tool (?:call|execution) was not approved",
    re.IGNORECASE,
).search
_WAS_STOPPED = re.compile(
    r"^\W{0,3}(?:(?:the )?(?:command|process|request|run|execution|operation) (?:was )?)?"
    r"(?:aborted|interrupted|killed|terminated|timed out)\b[^\n]{0,60}\s*\Z",
    re.IGNORECASE | re.MULTILINE,
).search
_HANDLE = re.compile(
    r"\b(?:running|started|launched|queued)\b[^\n]{0,60}?(?:\b|_)(?:id|pid|job|session)\W{1,3}"
    r"([\w-]{0,40}\d[\w-]{0,40})",
    re.IGNORECASE,
).search
_TALLY = re.compile(r"\b\d+ (?:(?:tests?|examples?) )?(?:(?:pass|fail)(?:ed|ing)|failures?)\b")
_PASSES = re.compile(
    r"^\W{0,3}(ok|pass(?:ed)?|build succe\w+|all \w+ passed|(?:0|no) (?:issues|errors))\b",
    re.IGNORECASE | re.MULTILINE,
).findall
_EDGE_CHARS = 300  # a result's verdict stands at its start or its end
_ERROR_CHARS = 140
_BRACKETS = str.maketrans("[]", "()")


def outcome_of(intent: Intent, text: str, flag: bool | None) -> Outcome:
    """`flag` is the result's own word on whether it failed."""
    if flag is not False and len(text) < 2000 and _REFUSAL(text[:120]):
        return Outcome("refused by the user")
    if not flag and intent.kind != "read" and (handle := _HANDLE(text[:_EDGE_CHARS])):
        return Outcome("started", f", id {handle[1]}")
    if intent.command:
        return _of_command(intent.kind, text, flag)
    text, data = _unwrapped(text)
    reported = json_error(data, intent.kind == "read")
    if flag or (flag is None and reported is not None):
        return _error(reported or _telling_line(text))
    if intent.kind in ("read", "keep"):
        is_content = flag is False or data is not None or len(text) > 600 or text.count("\n") > 2
        has_failed = not is_content and opens_with_failure(text)
        return _error(_telling_line(text)) if has_failed else Outcome("")
    return _of_change(intent.tool, text, data, flag)


def _of_command(kind: Kind, text: str, flag: bool | None) -> Outcome:
    exited = _EXIT_CODE(text[:_EDGE_CHARS]) or _EXIT_CODE(text[-_EDGE_CHARS:])
    tally = _tally(text) if kind == "check" else ""
    if exited and exited[1] != "0":
        line = _telling_line(text)
        if kind == "read" and not line:  # as a search ends that finds nothing
            return Outcome("ran", f", exit {exited[1]}")
        return _error(line, f", exit {exited[1]}{tally}")
    if stopped := not exited and _WAS_STOPPED(text[-_EDGE_CHARS:]):
        return Outcome("interrupted", f": {_quotable(stopped[0])}")
    if flag:
        return _error(_telling_line(text), tally)
    if kind == "read":
        return Outcome("")
    printed = ""
    if failures(text[-SCAN_LIMIT:]):
        printed = _printed(_telling_line(text))
    elif kind == "check" and not tally and (passes := _PASSES(text[-_EDGE_CHARS:])):
        printed = _printed(passes[-1])
    return Outcome("ok" if exited or flag is False else "ran", tally + printed)


def _tally(text: str) -> str:
    """How many tests passed and failed, by the last line that counts them."""
    counts = (_TALLY.findall(line) for line in reversed(text[-1000:].splitlines()))
    return "".join(f", {count}" for count in next(filter(None, counts), ())[:4])


def _of_change(tool: str, text: str, data: Any, flag: bool | None) -> Outcome:
    """A change is "ok" only on some evidence."""
    opening = text[:200].strip().partition("\n")[0]
    if data is None and opens_with_failure(opening):
        line = _telling_line(text)
        return _error(line) if flag is None else Outcome("ok", _printed(line))
    if _NO_CHANGE(opening):
        return Outcome("no change")
    if flag is False:
        return Outcome("ok")
    if data is None:
        return _worded(tool, opening, text)
    fields = data if isinstance(data, dict) else {}
    words = str(fields.get("message") or fields.get("detail") or "")[:200]
    return _error(words) if _worded(tool, words, words).failed else Outcome("ok")


def _worded(tool: str, opening: str, text: str) -> Outcome:
    """What a line of prose says of a change. If it says both or neither, we say neither."""
    own = re.sub(r"(?<!\w)([\"'`]).*?\1(?!\w)", "", opening)  # what it quotes is not its verdict
    worked = bool(_SPEAKS_OF_SUCCESS(own)) and not _UNDOES(own)
    word = failure_word(own).lower()
    failed = bool(word) and word[:5] not in tool  # decline_invite may well say "declined"
    if worked != failed:
        return Outcome("ok") if worked else _error(_telling_line(text) or opening)
    return Outcome("returned", f' "{masked(opening)}"' if is_one_value(text) else "")


def is_one_value(text: str) -> bool:
    return len(text) < 100 and is_short(text.strip()) and '"' not in text


def _unwrapped(text: str) -> tuple[str, Any]:
    """A result's words and its data, also where it is a Python dict or a list of text blocks."""
    data = parsed(text)
    if data is None and text.startswith("{'") and len(text) < 5000:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            data = literal_eval(text)
    blocks = data.get("content") if isinstance(data, dict) and not data.get("isError") else data
    first = blocks[0] if isinstance(blocks, list) and blocks else None
    if (
        isinstance(first, dict)
        and first.get("type") == "text"
        and isinstance(first.get("text"), str)
    ):
        return first["text"], parsed(first["text"])
    return text, data


def _telling_line(text: str) -> str:
    """The line of a failed call's output that best says why."""
    ending = text[-SCAN_LIMIT:]
    if "Traceback (" in ending:
        raised = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", ending, re.MULTILINE)
        return raised[-1] if raised else ""
    lines = [line for line in text[:2000].splitlines() if len(line.strip(" :")) > 5]
    if lines and opens_with_failure(text):
        return lines[0]
    if spans := failures(ending):
        return ending[slice(*spans[0])]
    plain = [line for line in lines if not (_EXIT_CODE(line) or re.fullmatch(r"\s*<.*>\s*", line))]
    return next(filter(failure_word, plain), plain[-1] if len(plain) in (1, 2) else "")


def _quotable(text: str) -> str:
    """One short line of a tool's. It has no brackets, so it cannot close our note."""
    line = one_line(re.sub(r"</?(?:\w*error|output|stderr|returncode)>", " ", text[:1000]))
    return clip(line.translate(_BRACKETS), _ERROR_CHARS)


def _error(text: str, detail: str = "") -> Outcome:
    line = re.sub(r"^\W*error\b[\s:!-]*", "", _quotable(text), flags=re.IGNORECASE)
    return Outcome("error", f"{detail}: {line}" if line else detail)


def _printed(line: str) -> str:
    return f', printed "{_quotable(line)}"' if line else ""
