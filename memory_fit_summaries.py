"""A model's running summary of what has left, if the caller wants one."""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Callable, MutableMapping, Sequence
from itertools import accumulate
from typing import Literal

from memory_fit_cutter import water_level
from memory_fit_digest import Digest
from memory_fit_notes import SUMMARY
from memory_messages_copies import dump
from memory_secrets import masked

__all__: list[str] = []  # for the library's own use

_LOG = logging.getLogger("memory_context")

SummaryStatus = Literal["none", "new", "reused", "cut", "failed"]

_MOST_LOOKUPS = 2000  # for an earlier summary
_LEAST_SUMMARIZED_TOKENS = 4000


class Summarizer:
    """Keeps a running summary of what has left, under a hash of the messages that it covers."""

    def __init__(
        self, summarize: Callable[[str, str], str], shared: MutableMapping[str, str] | None
    ) -> None:
        self._summarize, self._is_shared = summarize, shared is not None
        self._summaries = {} if shared is None else shared

    def __call__(
        self, digests: Sequence[Digest], left: int, tokens: int
    ) -> tuple[str, SummaryStatus]:
        keys, summary = [*accumulate(digests, _chained, initial="")], ""
        try:
            covered, summary = self._newest(keys, left, digests)
            if covered >= left:
                return _tidy(summary), "reused"
            text = _transcript(digests[covered:left], max(_LEAST_SUMMARIZED_TOKENS, 8 * tokens))
            answer = self._summarize(text, summary)
            if not isinstance(answer, str) or not answer.strip():
                raise ValueError(f"summarize returned {answer!r:.40}, not a summary")
            summary = answer
            if not self._is_shared and len(self._summaries) > 8:
                del self._summaries[next(iter(self._summaries))]
            self._summaries[keys[left]] = summary
        except Exception:
            _LOG.warning("a summary could not be made or stored", exc_info=True)
            return _tidy(summary), "failed"
        return _tidy(summary), "new"

    def _newest(self, keys: list[str], left: int, digests: Sequence[Digest]) -> tuple[int, str]:
        """The summary of just what has left, or else the latest, and how many groups it covers."""
        for covered in (left, *range(len(keys) - 1, max(0, len(keys) - _MOST_LOOKUPS), -1)):
            if (summary := self._summaries.get(keys[covered])) is not None:
                return covered, summary
        stored = (re.search(rf"{SUMMARY}((?:\n .*)+)", d.group.stored) for d in reversed(digests))
        return 0, next((_tidy(found[1]) for found in stored if found), "")


def _chained(key: str, digest: Digest) -> str:
    """A system prompt is left out, since it may hold the time."""
    entries = digest.group.given if digest.group.role != "system" else []
    content = dump([[e.message.label, *(part.text for part in e.parts)] for e in entries])
    return hashlib.sha256(f"{key}{content}".encode("utf-8", "surrogatepass")).hexdigest()


def _tidy(summary: str) -> str:
    return "\n".join(line.strip() for line in masked(summary).splitlines() if line.strip())


def _transcript(digests: Sequence[Digest], tokens: int) -> str:
    """Messages as text for a model, the longest of them cut so that they take about `tokens`."""
    spoken = [digest for digest in digests if digest.group.role != "system"]
    most = max(100, water_level([digest.tokens for digest in spoken], tokens))
    spent = accumulate(min(most, digest.tokens) for digest in reversed(spoken[1:]))
    newest = spoken[len(spoken) - sum(total <= tokens for total in spent) :]
    skipped = len(spoken) - len(newest) - 1  # after the first, which is usually the task
    lines = [_as_text(digest, most) for digest in spoken[:1] + newest]
    if skipped > 0:
        lines.insert(1, f"[{skipped} steps omitted]")
    return "\n".join(lines)


def _as_text(digest: Digest, tokens: int) -> str:
    lines = [digest.group.stored.partition(SUMMARY)[0]] if digest.group.stored else []
    for entry in digest.within(tokens):
        parts = (p for p in entry.parts if p.kind in ("said", "result", "fixed", "arguments"))
        lines.append(f"{entry.message.who}: {' '.join(part.text for part in parts)}")
    return "\n".join(lines)
