"""How a call ended, by its flag, its structure or its words."""

from __future__ import annotations

import re
from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from memory_fit_json import parsed
from memory_fit_values import is_short
from memory_secrets import masked, one_line
from memory_text import SCAN_LIMIT, Span, clip, line_at

__all__: list[str] = []  # for the library's own use

_EXIT_CODE = re.compile(
    r"(?:<returncode>|^\W{0,3}(?:\w+ ){0,4}exit(?:ed with)?[ _]?(?:code|status):? ?)(-?\d+)",
    re.IGNORECASE | re.MULTILINE,
).search
_OPENS_WITH_ERROR = re.compile(
    r"\W{0,3}(?:(?:\w+ )?(?:tool_use_error|error|exception|fatal|failed|failure|fehler|erreur"
    r"|errore|erro|ошибка)(?:\s?[:!>\]]| while| executing| calling| to\b|$)"
    r"|(?-i:[\w.]+(?:Error|Exception)\b|E[A-Z]{4,}:|(?:HTTP )?[45]\d\d [A-Z][a-z])"
    r"|traceback \(|an error\b|could ?n[o']t|can[no']+t|unable to|no such file|permission denied"
    r"|(?:\w+ ){0,2}(?:not found|does not exist)|错误|エラー)",
    re.IGNORECASE,
).match
_SPEAKS_OF_FAILURE = re.compile(
    r"\b(?:(?<!no )(?<!0 )(?<!without )(?:errors?|fail(?:ed|ure))(?![:=] ?0)"
    r"|denied|declined|rejected|refused"
    r"|invalid|insufficient|unauthori[sz]ed|forbidden|timed out|unavailable|cannot|unable|could not"
    r"|not (?:found|allowed|enough|available|permitted|possible|authenticated)"
    r"|does not exist"
    r"|(?:was|were|has|have)(?: not|n't)|fehlgeschlagen|abgelehnt|échec|échoué|fall[óa]|fallid[oa]"
    r"|falhou|не удалось)\b(?![./_-]\w)|失败|失敗",
    re.IGNORECASE,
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
REFUSAL = re.compile(
    r"\b(?:user|human|operator)\b[^.\n]{0,20}\b(?:rejected|refused|denied|declined|doesn't want"
    r"|did not (?:approve|allow)|said no)|(?:rejected|refused|denied|declined) by (?:the )?(?:user"
    r"|human|operator)|^tool (?:call|execution) was not approved",
    re.IGNORECASE,
).search
_FAILURE = re.compile(  # in a line of a log
    r"FAIL|ERROR|FATAL|CRITICAL|Traceback \(|Error: |Exception: |error(?::| TS|\[| [A-Z]+\d)"
    r"|fatal: |panic(?::|ked)|not ok |[Tt]imed out|[1-9] failed|failed[:\n]|✗|✕"
)
TROUBLE = re.compile(  # a weaker sign, which only chooses lines for an excerpt
    r"(?<!\b0 )\b(?:error|fail(?:ed|ure)|fatal|crash\w*|(?:oom)?killed|denied|refused|unhealthy)\b"
    r"(?![\"']?[:=] ?(?:null|none|false|0|\"\"|\[\]))",
    re.IGNORECASE,
)
_FAILED_STATUS = ("error", "failed", "failure", "denied", "rejected", "declined", "timeout")
_ERROR_CHARS = 100
REFUSED = "refused by the user"


def _quotable(text: str) -> str:
    """One short line of a tool's. It has no brackets, so it cannot close our note."""
    line = one_line(re.sub(r"</?(?:\w*error|output|stderr|returncode)>", " ", text[:1000]))
    return clip(line.translate(str.maketrans("[]", "()")), _ERROR_CHARS)


def _error(text: str, word: str = "error") -> str:
    line = re.sub(r"^\W*error\b[\s:!-]*", "", _quotable(text), flags=re.IGNORECASE)
    return f"{word}: {line}" if line else word


def _telling_line(text: str) -> str:
    """The line of a failed call's output that best says why."""
    lines = [line for line in text[:2000].splitlines() if len(line.strip(" :")) > 5]
    if "Traceback (" in text[-SCAN_LIMIT:]:
        raised = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", text[-SCAN_LIMIT:], re.MULTILINE)
        return raised[-1] if raised else ""
    if lines and _OPENS_WITH_ERROR(text):
        return lines[0]
    if spans := failures(text):
        return text[slice(*spans[0])]
    plain = [line for line in lines if not (_EXIT_CODE(line) or re.fullmatch(r"\s*<.*>\s*", line))]
    return next(filter(_SPEAKS_OF_FAILURE, plain), plain[-1] if len(plain) in (1, 2) else "")


def json_error(data: Any, is_read: bool) -> str | None:
    """The error that an answer reports. A record that was read may have a status of its own."""
    if not isinstance(data, dict) or (is_read and len(data) > 4):
        return None
    fields = {str(key).lower().replace("_", ""): value for key, value in data.items()}
    error = fields.get("error") or fields.get("errors")
    error = None if str(error).lower() in ("none", "null", "0", "false") else error
    if not (error or _has_failed_status(fields, is_read)):
        return None
    error = error[0] if isinstance(error, list) else error
    holder = (
        {str(key).lower(): value for key, value in error.items()}
        if isinstance(error, dict)
        else fields
    )
    reasons = (
        error,
        *map(holder.get, ("message", "reason", "detail", "body", "stderr", "code", "status")),
    )
    return next((reason for reason in reasons if isinstance(reason, str) and reason), "")


def _has_failed_status(fields: Mapping[str, Any], is_read: bool) -> bool:
    if any(fields.get(key) is False for key in ("success", "ok")) or fields.get("iserror") is True:
        return True
    if str(fields.get("exitcode", fields.get("returncode")) or 0) != "0":
        return True
    for key in ("status", "statuscode", "result", "code"):
        status = str(fields.get(key))[:20].lower()
        is_http = re.fullmatch(r"[45]\d\d", status) and key.startswith("status")
        if is_http or status in (("error",) if is_read else _FAILED_STATUS):
            return True
    return False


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


def command_outcome(text: str, flag: bool | None, kind: str) -> str:
    exited = _EXIT_CODE(text[:200]) or _EXIT_CODE(text[-200:])
    if exited and exited[1] != "0":
        if (line := _telling_line(text)) or kind != "read":
            return _error(line, f"error, exit {exited[1]}")
        return f"exit {exited[1]}"  # as a search does that finds nothing
    if flag:
        return _error(_telling_line(text))
    if kind == "read":
        return ""
    ended = "ok" if exited or flag is False else "ran"
    if _FAILURE.search(text) and (line := _telling_line(text)):
        return _printed(ended, line)
    return ended


def tool_outcome(result: str, flag: bool | None, kind: str) -> str:
    """A read that worked has no outcome to state. A change is "ok" only on some evidence."""
    (text, data), is_read = _unwrapped(result), kind == "read"
    reported, opening = json_error(data, is_read), text[:200].strip().partition("\n")[0]
    if flag or (flag is None and reported is not None):
        return _error(reported or _telling_line(text))
    opens_with_error = data is None and _OPENS_WITH_ERROR(opening)
    if is_read:
        is_content = flag is False or text.count("\n", 0, 600) > 2 or len(text) > 600
        return _error(_telling_line(text) or opening) if opens_with_error and not is_content else ""
    if opens_with_error:
        line = _telling_line(text) or opening
        return _error(line) if flag is None else _printed("ok", line)
    if _NO_CHANGE(opening):
        return "no change"
    if flag is False:
        return "ok"
    if data is None:
        return _worded_outcome(opening, text)
    fields = data if isinstance(data, dict) else {}
    words = str(fields.get("message") or fields.get("detail") or "")[:200]
    return _error(words) if _worded_outcome(words, words).startswith("error") else "ok"


def _worded_outcome(opening: str, text: str) -> str:
    """What a line of prose says of a change. If it says both or neither, we say neither."""
    own = re.sub(r"(?<!\w)([\"'`]).*?\1(?!\w)", "", opening)  # what it quotes is not its verdict
    worked, failed = _SPEAKS_OF_SUCCESS(own) and not _UNDOES(own), _SPEAKS_OF_FAILURE(own)
    if bool(worked) != bool(failed):
        return "ok" if worked else _error(_telling_line(text) or opening)
    return f'returned "{masked(opening)}"' if is_one_value(text) else "returned"


def _printed(ended: str, line: str) -> str:
    return f'{ended}, printed "{_quotable(line)}"'


def is_one_value(text: str) -> bool:
    return len(text) < 100 and is_short(text.strip()) and '"' not in text


def failures(text: str, sign: re.Pattern[str] = _FAILURE) -> list[Span]:
    """The lines that report a failure. Repeats come last, so that noise cannot hide a lone one."""
    shapes: dict[str, list[Span]] = {}
    end = -1
    for match in islice(sign.finditer(text), 100_000):
        if match.start() > end and len(shapes) < 2000:
            start, end = line_at(text, *match.span())
            alike = shapes.setdefault(re.sub(r"\d+", "", text[start:end]), [])
            if len(alike) < 20:
                alike.append((start, end))
    rarest = sorted(shapes.values(), key=len)
    return [spans[0] for spans in rarest] + [span for spans in rarest for span in spans[1:]]


def echoes(tool: str, text: str) -> bool:
    """Whether a result's bad word is the tool's own, as when decline_invite says "declined"."""
    words = _SPEAKS_OF_FAILURE(text) if len(text) < 100 and not _OPENS_WITH_ERROR(text) else None
    return words is not None and words[0].lower()[:5] in tool and parsed(text) is None
