"""What a failure looks like, in a line or in a record. All of `fit` asks here."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from memory_text import Span, line_at

__all__: list[str] = []  # for the library's own use

_REPORT = re.compile(  # a line that reports one: by how it opens, or by a log's marker
    r"^\W{0,3}(?i:(?:\w+ )?(?:tool_use_error|error|exception|fatal|failed|failure|fehler|erreur"
    r"|errore|erro|ошибка)(?:\s?[:!>\]]| while| executing| calling| to\b|$)"
    r"|traceback \(|an error\b|could ?n[o']t|can[no']+t|unable to|no such file|permission denied"
    r"|(?:\w+ ){0,2}(?:not found|does not exist)|错误|エラー)"
    r"|^\W{0,3}(?:[\w.]+(?:Error|Exception)\b|E[A-Z]{4,}:|(?:HTTP )?[45]\d\d [A-Z][a-z])"
    r"|FAIL|ERROR|FATAL|CRITICAL|Error: |Exception: |error(?::| TS|\[| [A-Z]+\d)"
    r"|fatal: |panic(?::|ked)|not ok |[Tt]imed out|[1-9]0* failed|failed[:\n]|✗|✕",
    re.MULTILINE,
)
_WORD = re.compile(  # a word for one, which a line may also use of something else
    r"\b(?:(?<!no )(?<!\b0 )(?<!without )(?:errors?|fail(?:ed|ure))"
    r"|fatal|crash\w*|(?:oom)?killed|unhealthy|denied|declined|rejected|refused|invalid"
    r"|insufficient|unauthori[sz]ed|forbidden|timed out|unavailable|cannot|unable|could not"
    r"|not (?:found|allowed|enough|available|permitted|possible|authenticated)|does not exist"
    r"|(?:was|were|has|have)(?: not|n't)|fehlgeschlagen|abgelehnt|échec|échoué|fall[óa]|fallid[oa]"
    r"|falhou|не удалось)\b(?![./_-]\w|[\"']?[:=] ?(?:null|none|false|0|\"\"|\[\]))|失败|失敗",
    re.IGNORECASE,
)
_IS_SOURCE = re.compile(  # a line of a diff, a comment or a listing shows code, and no event
    r"[-+](?![-+])|\s*(?://|/\*|\* |# |\d+(?:→|\t))|[\w./-]+:\d+:\s*(?://|#|\t)"
).match
_FAILED_STATUS = ("error", "failed", "failure", "denied", "rejected", "declined", "timeout")
_MOST_MATCHES, _MOST_SHAPES, _MOST_ALIKE = 100_000, 2000, 20


def opens_with_failure(text: str) -> bool:
    return bool(_REPORT.match(text[:200].strip()))


def failure_word(text: str) -> str:
    """The first word in a line that may speak of a failure, or nothing."""
    found = _WORD.search(text)
    return found[0] if found else ""


def failures(text: str, in_doubt: bool = False) -> list[Span]:
    """The lines that report a failure, or `in_doubt` those that have a word for one.

    Repeats come last, so that noise cannot hide a lone one.
    """
    shapes: dict[str, list[Span]] = {}
    end = -1
    for match in islice((_WORD if in_doubt else _REPORT).finditer(text), _MOST_MATCHES):
        if match.start() <= end or len(shapes) >= _MOST_SHAPES:
            continue
        start, end = line_at(text, match.end() - 1, match.end())
        if not _IS_SOURCE(text, start):
            alike = shapes.setdefault(re.sub(r"\d+", "", text[start:end]), [])
            if len(alike) < _MOST_ALIKE:
                alike.append((start, end))
    rarest = sorted(shapes.values(), key=len)
    return [spans[0] for spans in rarest] + [span for spans in rarest for span in spans[1:]]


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
