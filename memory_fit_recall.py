"""The recall tool: a history's messages, by number and by their words."""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from memory_messages import Message, Part, arguments_parts, common_length
from memory_messages_groups import Group, Meter, Place
from memory_ranking import Hit, Index, Passage, Ranking, Speaker, matching_spans, passages
from memory_text import Span, clip

__all__: list[str] = []  # for the library's own use

RECALL_TOOL = "recall_history"
RECALLED = "[recalled"  # how each of its answers opens
RECALL_DESCRIPTION = (
    "Fetch earlier parts of this conversation that were omitted or shortened to save room. Notes "
    "such as [#12-30 omitted] stand for them, and #12 is a message's number. Use this when you "
    "need an earlier detail that you cannot see, before you guess, ask again or repeat a call. "
    "Give ref to read one message exactly, or query to search them all. It shows what was said "
    "at the time, which may since have changed."
)
RECALL_ARGUMENTS = {
    "query": {"type": "string", "description": "Words, names or ids that the text contains."},
    "ref": {"type": "integer", "description": "A message's number: 12 for #12."},
    "offset": {"type": "integer", "description": "With ref, the character to go on from."},
}
_SHORT_CHARS = 600  # a message of no more is given whole
_MOST_SENTENCES = 8  # of one message, in one answer
_GAP = re.compile(r"\[#(\d+)(?:-(\d+))?").match


_PAGE = re.compile(
    r"(\[recalled #(\d+) [^\n]*?(?:, from offset=(\d+))?\])\n(.*?)"
    r"(?:\n\[(\d+) more characters: [^\n]*\])?",
    re.DOTALL,
).fullmatch


def _page(title: str, number: int, start: int, text: str, chars: int, later: int = 0) -> str:
    """The opening of a text, and where to go on from. `later` more characters follow that text."""
    stop = min(chars, len(text))
    if stop < len(text):
        stop = text.rfind("\n", chars // 2, stop) + 1 or stop
    more = len(text) - stop + later
    footer = f"\n[{more} more characters: ref={number}, offset={start + stop}]" if more else ""
    return f"{title}\n{text[:stop]}{footer}"


def shorter_page(answer: str, chars: int) -> str:
    """A page of the recall tool's in about so many characters, or nothing if it is none.

    An excerpt would have a gap, which the offset to go on from would skip.
    """
    if not (page := _PAGE(answer)):
        return ""
    title, number, start, text, later = page.groups("0")
    chars -= len(title) + len("\n[10000 more characters: ref=100, offset=10000]")
    return _page(title, int(number), int(start), text, chars, int(later)) if chars > 0 else ""


class _Record(NamedTuple):
    """A message, as recall gives it."""

    message: Message
    title: str
    text: str  # its own, then that of its calls
    searched: list[Span]  # the parts of it that a query may match

    def passages(self) -> list[Passage]:
        voice: Speaker = "person"  # the model has said what it wants, so no voice is preferred
        spans, speaker = self.searched, self.message.speaker
        return [found for span in spans for found in passages(self.text, voice, speaker, span)]


def _number(value: Any) -> int | None:
    """Read 12, 12.0, "12", "#12" or "#12-30" as 12."""
    found = re.fullmatch(r"\s*#?(\d{1,12})(?:\.0|-#?\d+)?\s*", str(value))
    return int(found[1]) if found else None


def _piece(message: Message, part: Part) -> str:
    is_beside_results = part.kind == "said" and message.is_output
    return f"[user] {part.text}" if is_beside_results else part.text or "[media]"


def _records(group: Group) -> Iterator[_Record]:
    calls: dict[Place, str] = {}
    for index, entry in enumerate(group.given, group.start):
        for link, call in enumerate(entry.message.calls):
            given = "".join(part.text for part in arguments_parts(entry, link))
            calls[index, link] = f"{call.name} {given}"
    answered = {
        result: calls[call] for call, result in group.answers.items() if call[0] < result[0]
    }
    for index, entry in enumerate(group.given, group.start):
        made = [call for (at, _), call in calls.items() if at == index]
        answers = [call for (at, _), call in answered.items() if at == index]
        yield _record(index, entry.message, made, answers)


def _record(index: int, message: Message, made: list[str], answers: list[str]) -> _Record:
    """A message's text, then the calls that it makes, then those that it answers."""
    tools = dict.fromkeys(call.partition(" ")[0] for call in answers)
    title = " ".join(filter(None, [f"#{index}", message.who, message.speaker, *tools]))
    pieces = [
        (_piece(message, part), message.role != "system" and not part.text.startswith(RECALLED))
        for part in message.parts
        if part.kind == "media" or (part.text and part.kind in ("said", "result", "lasting"))
    ]
    pieces += [(f"[call] {call}", not call.startswith(RECALL_TOOL)) for call in made]
    pieces += [(f"[call] {call}", False) for call in answers]
    starts = accumulate((len(text) + 1 for text, _ in pieces), initial=0)
    searched = [(at, at + len(text)) for at, (text, found) in zip(starts, pieces) if found]
    return _Record(message, title, "\n".join(text for text, _ in pieces), searched)


def _is_stored_by_caller(group: Group) -> bool:
    """Whether it is a note of ours, and not a model's copy of one about earlier messages."""
    gap = _GAP(group.stored)
    return int(gap[2] or gap[1]) >= group.start if gap else bool(group.stored)


class Archive:
    """The messages of one history, by number and by their words."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._groups: list[Group] = []
        self._records: list[_Record] = []
        self._index, self._starts = Index(), [0]  # for each record, its first passage's place

    def update(self, groups: list[Group]) -> None:
        """Hold exactly this history: nothing of another may stay."""
        same = common_length(self._groups, groups)
        del self._records[sum([len(group.given) for group in groups[:same]]) :]
        del self._starts[len(self._records) + 1 :]
        self._index.truncate(self._starts[-1])
        self._groups = list(groups)
        for k, group in enumerate(groups):
            if k >= same:
                self._records += _records(group)
            elif group.role == "system":  # it may have been changed in place
                self._records[group.start] = next(_records(group))

    def answer(self, query: Any, ref: Any, offset: Any, tokens: int) -> str:
        query = " ".join(map(str, query)) if isinstance(query, list) else str(query or "").strip()
        if ref is None or ref == "" or (query and not _number(ref)):  # a model may fill in a 0
            ref = query if re.fullmatch(r"#\d+", query) else None
        if ref is not None:
            return self._fetch(ref, offset, tokens)
        if not query:
            return self.refusal("Give a query, or a ref such as 12 for #12.", tokens)
        return self._search(query[:2000], tokens)

    def refusal(self, text: str, tokens: int) -> str:
        return self._fitted(
            lambda chars: f"{RECALLED} nothing] {clip(text, chars)}", len(text), tokens
        )

    def _fitted(self, answer: Callable[[int], str], chars: int, tokens: int) -> str:
        """The longest answer that fits, of those with up to `chars` characters of content."""
        chars = min(chars, 12 * tokens)
        while (used := self._meter.count(text := answer(chars))) > tokens and chars > 1:
            chars = max(1, min(chars - 1, chars * tokens // used))
        return text

    def _fetch(self, ref: Any, offset: Any, tokens: int) -> str:
        number, start, last = _number(ref), _number(offset or 0), len(self._records) - 1
        if number is not None and self._may_have_moved(number):
            return self.refusal(
                f"#{number} is gone: this history was stored trimmed. Try a query.", tokens
            )
        if number is None or number > last:
            return self.refusal(f"ref is a number from 0 to {last}, not {ref!r:.30}.", tokens)
        record = self._records[number]
        if start is None or start > len(record.text):
            return self.refusal(
                f"offset is from 0 to {len(record.text)}, not {offset!r:.30}.", tokens
            )
        title = f"{RECALLED} {record.title}{f', from offset={start}' if start else ''}]"
        page = partial(_page, title, number, start, record.text[start:])
        return self._fitted(page, len(record.text) - start, tokens)

    def _may_have_moved(self, number: int) -> bool:
        """Whether the caller stored what `fit` returned, and this number may be an old one."""
        if first := next((group for group in self._groups if _is_stored_by_caller(group)), None):
            gap = _GAP(first.stored)
            is_first_gap = gap and 0 <= int(gap[1]) - first.start <= 1
            return number >= first.start or not is_first_gap
        mark = f" #{number} omitted …]"  # in an earlier message, it shows that one has moved up
        return any(mark in record.text for record in self._records[:number] if record.searched)

    def _search(self, query: str, tokens: int) -> str:
        for record in self._records[len(self._starts) - 1 :]:
            for passage in record.passages():
                self._index.append(passage)
            self._starts.append(len(self._index.passages))
        footer = "[Best first. Give ref to read one whole, or other words for more.]"
        left = tokens - self._meter.count(f"{RECALLED} matches]\n{footer}\n")
        chosen: dict[int, list[Span]] = {}
        for hit in Ranking(query, self._index).hits():
            number, passage = bisect(self._starts, hit.place) - 1, hit.passage
            record, spans = self._records[number], chosen.get(number, [])
            if len(spans) >= _MOST_SENTENCES or passage.span in spans:
                continue
            before = self._meter.count(_found(record, spans)) if spans else 0
            for span in _ways_to_show(query, record, hit):
                if (cost := self._meter.count(_found(record, [*spans, span])) - before) <= left:
                    chosen[number], left = [*spans, span], left - cost
                    break
            if not chosen:  # the best match must not give way to lesser ones
                offset = hit.span[0]
                return self.refusal(f"Too long to show. Try ref={number}, offset={offset}.", tokens)
        if not chosen:
            return self.refusal("No earlier message matches. Try other words, or a ref.", tokens)
        found = "".join(_found(self._records[number], spans) for number, spans in chosen.items())
        return f"{RECALLED} matches]\n{found}{footer}"


def _ways_to_show(query: str, record: _Record, hit: Hit) -> Iterator[Span]:
    """Longest first: a short message whole, the sentence, or the matching part of a long one."""
    start, end = whole = hit.passage.span
    if whole in record.searched and end - start <= _SHORT_CHARS:
        yield whole
    start, end = hit.span
    if end - start <= _SHORT_CHARS:
        yield hit.span
    for low, high in matching_spans(query, record.text[start:end])[:1]:
        yield start + low, start + high


def _found(record: _Record, spans: list[Span]) -> str:
    """The entry for one message, in the answer to a query."""
    is_whole = all(span in record.searched for span in spans)
    where = "" if is_whole else f", lines from offset={min(spans)[0]}"
    lines = "\n".join(record.text[slice(*span)] for span in sorted(spans))
    return f"[{record.title}{where}] {lines}\n"
