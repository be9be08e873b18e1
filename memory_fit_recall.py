"""The recall tool: a history's messages, by number and by their words."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from memory_fit_ghosts import RECALL_TOOL, RECALLED
from memory_fit_history import matching_spans
from memory_messages import Message, Part, arguments_parts, common_length
from memory_messages_groups import Group, Place
from memory_messages_meter import Meter
from memory_search import SearchIndex
from memory_text import Span, clip, end_before

__all__: list[str] = []  # for the library's own use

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
MOST_RECALL_TOKENS = 4000
_PASSAGE_CHARS = 1500  # a longer message is searched in passages
_GAP = re.compile(r"\[#(\d+)(?:-(\d+))?").match


class _Record(NamedTuple):
    """A message, as recall gives it."""

    message: Message
    title: str
    text: str  # its own, then that of its calls
    searched: list[Span]  # the parts of it that a query may match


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
        if part.kind == "media" or (part.text and part.kind in ("said", "result", "standing"))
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
        self._index, self._passages = SearchIndex(), list[list[str]]()  # ids, for each message

    def update(self, groups: list[Group]) -> None:
        """Hold exactly this history: nothing of another may stay, in the index or out of it."""
        same = common_length(self._groups, groups)
        del self._records[sum([len(group.given) for group in groups[:same]]) :]
        while len(self._passages) > len(self._records):
            for key in self._passages.pop():
                self._index.remove(key)
        self._groups = list(groups)
        for k, group in enumerate(groups):
            if k >= same:
                self._records += _records(group)
            elif group.role == "system":  # it may have been changed in place
                self._records[group.start] = next(_records(group))

    def answer(self, query: Any, ref: Any, offset: Any, tokens: int) -> str:
        query = " ".join(map(str, query)) if isinstance(query, list) else str(query or "").strip()
        if ref is None or ref == "":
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

        def page(chars: int) -> str:
            stop = start + chars
            if stop >= len(record.text):
                return f"{RECALLED} {record.title}]\n{record.text[start:]}"
            stop = record.text.rfind("\n", start + chars // 2, stop) + 1 or stop
            more = f"[{len(record.text) - stop} more characters: ref={number}, offset={stop}]"
            return f"{RECALLED} {record.title}]\n{record.text[start:stop]}\n{more}"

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
        for index in range(len(self._passages), len(self._records)):
            self._passages.append(list(self._add(index)))
        footer = "[Best first. Give ref to read one whole, or other words for more.]"
        found, left = list[str](), tokens - self._meter.count(f"{RECALLED} matches]\n{footer}\n")
        hits = [tuple(map(int, key.split())) for key, _ in self._index.search(query, 150)]
        for index, start, stop in hits:
            for passage in self._passages_of(self._records[index], start, stop, query, not found):
                if (cost := self._meter.count(f"{passage}\n")) <= left:
                    found.append(passage)
                    left -= cost
                    break
            if not found:  # the best match must not give way to lesser ones
                return self.refusal(f"Too long to show. Try ref={index}, offset={start}.", tokens)
        if not found:
            return self.refusal("No earlier message matches. Try other words, or a ref.", tokens)
        return "\n".join([f"{RECALLED} matches]", *found, footer])

    def _add(self, index: int) -> Iterator[str]:
        record = self._records[index]
        for start, end in record.searched:
            while start < end:
                stop = min(end, start + _PASSAGE_CHARS)
                stop = stop if stop == end else max(start + 1, end_before(record.text, start, stop))
                key = f"{index} {start} {stop}"
                self._index.add(key, record.text[start:stop], record.message.speaker)
                yield key
                start = stop

    def _passages_of(
        self, record: _Record, start: int, stop: int, query: str, is_best: bool
    ) -> Iterator[str]:
        """Ways to show a hit, longest first: a short message whole, or its matching lines."""
        text = record.text[start:stop]
        if len(text) <= 600 and (start, stop) in record.searched:
            yield f"[{record.title}] {text}"
            if not is_best:
                return
        spans: list[Span] = []
        opening = [(0, min(200, len(text)))] if is_best else []
        for low, high in matching_spans(query, text) or opening:
            if len(spans) < (8 if is_best else 3) and all(b <= low or high <= a for a, b in spans):
                spans.append((low, high))
        while spans:
            lines = "\n".join(text[slice(*span)] for span in sorted(spans))
            yield f"[{record.title}, lines from offset={start + min(spans)[0]}] {lines}"
            del spans[len(spans) // 2 :]
