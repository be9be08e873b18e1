"""The recall tool, with which a model fetches an omitted message by number or by search."""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from memory_messages import Message, arguments_parts, common_length
from memory_messages_groups import Group, Meter, Place
from memory_ranking import Hit, Index, Passage, Ranking, matching_spans, passages
from memory_text import Span, clip

__all__: list[str] = []  # for the library's own use

RECALL_TOOL = "recall_history"
RECALLED = "[recalled"  # the prefix of every answer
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
_SHORT_CHARS = 600  # a search shows a message of up to this length whole
_MAX_SENTENCES = 8  # per message, in one answer
_NOTE_RANGE = re.compile(r"\[#(\d+)(?:-(\d+))?").match
_PAGE = re.compile(
    r"(\[recalled #(\d+) [^\n]*?(?:, from offset=(\d+))?\])\n(.*?)"
    r"(?:\n\[(\d+) more characters: [^\n]*\])?",
    re.DOTALL,
).fullmatch


def _page(title: str, number: int, start: int, text: str, chars: int, later: int = 0) -> str:
    """The first `chars` of `text`, with the offset of the next page.

    `text` begins at offset `start` of message `number`, and `later` more characters follow it.
    """
    stop = min(chars, len(text))
    if stop < len(text):
        stop = text.rfind("\n", chars // 2, stop) + 1 or stop
    more = len(text) - stop + later
    footer = f"\n[{more} more characters: ref={number}, offset={start + stop}]" if more else ""
    return f"{title}\n{text[:stop]}{footer}"


def shorter_page(answer: str, chars: int) -> str:
    """Shorten a page of the recall tool to about `chars`. Empty if `answer` is not a page.

    An ordinary excerpt would leave a gap, which the offset of the next page would skip.
    """
    page = _PAGE(answer)
    if not page:
        return ""
    title, number, start, text, later = page.groups("0")
    chars -= len(title) + len("\n[10000 more characters: ref=100, offset=10000]")
    return _page(title, int(number), int(start), text, chars, int(later)) if chars > 0 else ""


class _Document(NamedTuple):
    """A message as the recall tool shows it."""

    message: Message
    title: str
    text: str
    searchable: list[Span]  # the parts of `text` that a query may match

    def passages(self) -> Iterator[Passage]:
        # All count as a person's, so that the ranking prefers no role.
        for span in self.searchable:
            yield from passages(self.text, "person", self.message.speaker, span)


def _parsed_number(value: Any) -> int | None:
    """Read 12, 12.0, "12", "#12" or "#12-30" as 12."""
    found = re.fullmatch(r"\s*#?(\d{1,12})(?:\.0|-#?\d+)?\s*", str(value))
    return int(found[1]) if found else None


def _documents(group: Group) -> Iterator[_Document]:
    calls: dict[Place, str] = {}
    for index, entry in enumerate(group.given, group.start):
        for link, call in enumerate(entry.message.calls):
            arguments = "".join(part.text for part in arguments_parts(entry, link))
            calls[index, link] = f"{call.name} {arguments}"
    by_result = {
        result: calls[call] for call, result in group.answers.items() if call[0] < result[0]
    }
    for index, entry in enumerate(group.given, group.start):
        made = [call for (at, _), call in calls.items() if at == index]
        answered = [call for (at, _), call in by_result.items() if at == index]
        yield _document(index, entry.message, made, answered)


def _document(index: int, message: Message, made: list[str], answered: list[str]) -> _Document:
    """A message's text, then the calls that it makes, then the calls that it answers."""
    sections = []  # (text, whether a query may match it)
    for part in message.parts:
        if part.kind == "media" or (part.text and part.kind in ("said", "result", "lasting")):
            text = part.text or "[media]"
            if part.kind == "said" and message.is_output:
                text = f"[user] {text}"
            sections.append((text, message.role != "system" and not part.text.startswith(RECALLED)))
    sections += [(f"[call] {call}", not call.startswith(RECALL_TOOL)) for call in made]
    sections += [(f"[call] {call}", False) for call in answered]
    searchable = []
    start = 0
    for text, is_searchable in sections:
        if is_searchable:
            searchable.append((start, start + len(text)))
        start += len(text) + 1
    tools = dict.fromkeys(call.partition(" ")[0] for call in answered)
    title = " ".join(filter(None, [f"#{index}", message.who, message.speaker, *tools]))
    return _Document(message, title, "\n".join(text for text, _ in sections), searchable)


def _is_stored_by_caller(group: Group) -> bool:
    """Whether it is a note that `fit` wrote. A model's imitation names only earlier messages."""
    numbers = _NOTE_RANGE(group.stored)
    if not numbers:
        return bool(group.stored)
    return int(numbers[2] or numbers[1]) >= group.start


class Archive:
    """Answers the recall tool from one history. The search index is built at the first query."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._groups: list[Group] = []
        self._documents: list[_Document] = []
        self._index = Index()
        self._starts = [0]  # where each indexed document's passages start, and the last one's end

    def update(self, groups: list[Group]) -> None:
        """Replace the history, and keep the documents of the prefix that has not changed."""
        same = common_length(self._groups, groups)
        del self._documents[sum([len(group.given) for group in groups[:same]]) :]
        del self._starts[len(self._documents) + 1 :]
        self._index.truncate(self._starts[-1])
        self._groups = list(groups)
        for i, group in enumerate(groups):
            if i >= same:
                self._documents += _documents(group)
            elif group.role == "system":  # it may have been changed in place
                self._documents[group.start] = next(_documents(group))

    def answer(self, query: Any, ref: Any, offset: Any, tokens: int) -> str:
        query = " ".join(map(str, query)) if isinstance(query, list) else str(query or "").strip()
        # A model may fill in an unused `ref` with "" or 0, or give the number as the query.
        if ref in (None, "") or (query and not _parsed_number(ref)):
            ref = query if re.fullmatch(r"#\d+", query) else None
        if ref is not None:
            return self._fetch(ref, offset, tokens)
        if not query:
            return self.error("Give a query, or a ref such as 12 for #12.", tokens)
        return self._search(query[:2000], tokens)

    def error(self, text: str, tokens: int) -> str:
        """An answer that tells the model why nothing was recalled."""
        return self._fit(
            lambda chars: f"{RECALLED} nothing] {clip(text, chars)}", len(text), tokens
        )

    def _fit(self, render: Callable[[int], str], chars: int, tokens: int) -> str:
        """Return `render(chars)`, with `chars` reduced until the answer fits in `tokens`."""
        chars = min(chars, 12 * tokens)
        while True:
            text = render(chars)
            used = self._meter.count(text)
            if used <= tokens or chars <= 1:
                return text
            chars = max(1, min(chars - 1, chars * tokens // used))

    def _fetch(self, ref: Any, offset: Any, tokens: int) -> str:
        number = _parsed_number(ref)
        last = len(self._documents) - 1
        if number is not None and self._may_be_renumbered(number):
            problem = f"#{number} is gone: this history was stored trimmed. Try a query."
            return self.error(problem, tokens)
        if number is None or number > last:
            return self.error(f"ref is a number from 0 to {last}, not {ref!r:.30}.", tokens)
        _, title, text, _ = self._documents[number]
        start = _parsed_number(offset or 0)
        if start is None or start > len(text):
            return self.error(f"offset is from 0 to {len(text)}, not {offset!r:.30}.", tokens)
        if start:
            title += f", from offset={start}"
        page = partial(_page, f"{RECALLED} {title}]", number, start, text[start:])
        return self._fit(page, len(text) - start, tokens)

    def _may_be_renumbered(self, number: int) -> bool:
        """Whether the caller stored `fit`'s output, so that a number may mean another message."""
        note = next(filter(_is_stored_by_caller, self._groups), None)
        if note:
            numbers = _NOTE_RANGE(note.stored)
            is_first_gap = numbers and 0 <= int(numbers[1]) - note.start <= 1
            return number >= note.start or not is_first_gap
        mark = f" #{number} omitted …]"  # found before that index, it shows that messages moved up
        return any(mark in doc.text for doc in self._documents[:number] if doc.searchable)

    def _search(self, query: str, tokens: int) -> str:
        for document in self._documents[len(self._starts) - 1 :]:
            for passage in document.passages():
                self._index.append(passage)
            self._starts.append(len(self._index.passages))
        footer = "[Best first. Give ref to read one whole, or other words for more.]"
        remaining = tokens - self._meter.count(f"{RECALLED} matches]\n{footer}\n")
        chosen: dict[int, list[Span]] = {}  # by message number
        for hit in Ranking(query, self._index).hits():
            number = bisect(self._starts, hit.place) - 1
            document = self._documents[number]
            spans = chosen.get(number, [])
            if len(spans) >= _MAX_SENTENCES or hit.passage.span in spans:
                continue
            before = self._meter.count(_search_result(document, spans)) if spans else 0
            for span in _snippets(query, document, hit):
                cost = self._meter.count(_search_result(document, [*spans, span])) - before
                if cost <= remaining:
                    chosen[number] = [*spans, span]
                    remaining -= cost
                    break
            if not chosen:  # the best match must not give way to lesser ones
                problem = f"Too long to show. Try ref={number}, offset={hit.span[0]}."
                return self.error(problem, tokens)
        if not chosen:
            return self.error("No earlier message matches. Try other words, or a ref.", tokens)
        results = "".join(_search_result(self._documents[n], spans) for n, spans in chosen.items())
        return f"{RECALLED} matches]\n{results}{footer}"


def _snippets(query: str, document: _Document, hit: Hit) -> Iterator[Span]:
    """Ways to show a hit, longest first: a short message, the sentence, or its matching part."""
    start, end = hit.passage.span
    if (start, end) in document.searchable and end - start <= _SHORT_CHARS:
        yield start, end
    start, end = hit.span
    if end - start <= _SHORT_CHARS:
        yield start, end
    for low, high in matching_spans(query, document.text[start:end])[:1]:
        yield start + low, start + high


def _search_result(document: _Document, spans: list[Span]) -> str:
    is_whole = all(span in document.searchable for span in spans)
    where = "" if is_whole else f", lines from offset={min(spans)[0]}"
    lines = "\n".join(document.text[start:end] for start, end in sorted(spans))
    return f"[{document.title}{where}] {lines}\n"
