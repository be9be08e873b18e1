"""Cut one group into pieces: the least that makes sense alone.

It depends on that group alone, so it is cached, and each part is worked out when first wanted.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, islice
from typing import Any, Literal

from memory_engine import has_question, is_rule, sentences
from memory_fit_calls import FENCE, Action, actions_in, command_in, failures
from memory_fit_recall import RECALL_TOOL
from memory_fit_writing import (
    LEFT_OUT,
    MARK_CHARS,
    Cutter,
    Form,
    Row,
    Settings,
    Spot,
    stored_count,
    stored_lines,
)
from memory_messages import Entry, Number, Part, size
from memory_messages_groups import Group, repaired, split_thinking
from memory_ranking import Passage, passages
from memory_search import terms_of
from memory_text import (
    SCAN_LIMIT,
    Span,
    clip,
    is_code,
    is_secret_field,
    is_secret_name,
    masked,
    one_line,
    paragraphs,
)

__all__: list[str] = []  # for the library's own use

RUN_CHARS = 500  # paragraphs within so many stay or go together
RECORD_CHARS = 350  # a longer one is split into the records within it
ASIDE_CHARS = 90  # a shorter remark beside a call mostly announces it

_MOST_EXCERPTS = 8  # that are kept of one group
_MOST_RECORDS = 100  # of one result

# What picks one thing out: a word with a digit in it, a file's name, or a code in capitals.
_NAMES = re.compile(
    r"(?<![\w.-])(?:(?=[\w-]{0,40}?(?:\d|\.[a-z]))[\w-][\w.-]{2,60}\w|[A-Z]{5,8}\b)"
).findall


@dataclass(eq=False)
class Piece:
    """Something of a step's that can be shown.

    line      in a note: a run of the model's paragraphs, a call with its outcome, or a record
    frame     the step's messages, with results and a person's words left out
    passage   some of those, put back into the frame
    whole     the step as it was
    """

    step: Step
    kind: str  # a row of `STABILITY`
    shape: Literal["line", "frame", "passage", "whole"]
    text: str = ""
    place: int = 0  # how many pieces of its text come before it
    needs: Sequence[Piece] = ()  # of the same step
    names: Collection[str] = ()  # it is used when one of these is
    slots: Sequence[Hashable] = ()  # a later piece that writes to one of these covers it
    writes: Sequence[Hashable] = ()
    spot: Spot = (0, ())
    span: Span = (0, 0)

    @cached_property
    def tokens(self) -> int:
        """About what it adds to a prompt."""
        if self.shape in ("whole", "frame"):
            return size(self.step.form({self}).entries)
        return self.step.settings.meter.count(f"#100 {self.text}\n")


@dataclass
class Quote:
    """Something that the model said, in runs of paragraphs."""

    ref: int
    speaker: str
    runs: list[Piece]

    @cached_property
    def opening(self) -> Piece:
        """Its first sentence, which is enough to show that a request was answered."""
        run = self.runs[0]
        ends = [end for _, end in sentences(run.text) if end >= MARK_CHARS // 2]
        is_long = ends and len(run.text) - ends[0] > RUN_CHARS // 3
        return Piece(run.step, run.kind, "line", run.text[: ends[0]]) if is_long else run

    def row(self, chosen: Container[Piece]) -> Row:
        is_begun = self.runs[0] not in chosen and self.opening in chosen
        texts = [masked(self.opening.text)] if is_begun else []
        for is_chosen, runs in groupby(self.runs, chosen.__contains__):
            texts += [masked(run.text) for run in runs] if is_chosen else [LEFT_OUT]
        return Row(self.ref, f"{self.speaker} said: " + "\n".join(texts))


@dataclass
class Listing:
    """A call's line, and the records of its result."""

    ref: int
    line: Piece
    records: list[Piece]
    action: Action | None = None  # None if it stood in a stored note

    def row(self, chosen: Container[Piece]) -> Row:
        records = [record.text for record in self.records if record in chosen]
        if 0 < len(records) < len(self.records):
            records[-1] += f" {LEFT_OUT}"
        is_read = self.action and not self.action.outcome.status
        opening = f"{self.line.text}{': ' if is_read else chr(10)}" if records else self.line.text
        return Row(self.ref, opening + "\n".join(records), self.action and self.action.arguments)


class Step:
    """One group: a message of the user's, a reply, or calls with their results."""

    def __init__(self, group: Group, settings: Settings) -> None:
        self.group, self.settings = group, settings
        self.fresh = repaired(group, group.given, settings.meter)  # as it was first sent
        self.tokens = size(self.fresh)
        self.fixed_tokens = 0  # what it takes from the room for good
        if group.is_fixed or group.stays:
            lasting = settings.meter.price(group.lasting)
            self.fixed_tokens = self.tokens if group.is_fixed else lasting
        self._excerpts: dict[tuple[int, bool], list[Entry]] = {}

    def _parts(self) -> Iterator[tuple[int, Part]]:
        return ((k, part) for k, entry in enumerate(self.group.entries) for part in entry.parts)

    @cached_property
    def actions(self) -> list[Action]:
        may_call = self.group.role == "model" and (self.group.answers or not self.group.is_reply)
        return list(actions_in(self.group, self.settings.tool_kinds)) if may_call else []

    @cached_property
    def has_thinking(self) -> bool:
        """Whether it has thinking that a change before it would make invalid."""
        kinds = (part.kind for _, part in self._parts())
        return not self.settings.keeps_thinking and "thinking" in kinds

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is one text, which takes no more room as a message than in pieces."""
        parts = [part for _, part in self._parts() if part.kind != "thinking"]
        is_said = len(parts) == 1 and parts[0].kind == "said" and len(parts[0].text) < SCAN_LIMIT
        return is_said and not self.actions and not split_thinking(parts[0].text)[0]

    @cached_property
    def terms(self) -> Collection[str]:
        """Of what a person says in it."""
        return terms_of(self.group.words[:SCAN_LIMIT])

    @cached_property
    def uses(self) -> list[str]:
        """The names in its calls and its words."""
        texts = [self.group.text("said")[:SCAN_LIMIT], *(action.head for action in self.actions)]
        return _NAMES("\n".join(texts))

    # ---- As messages ---------------------------------------------------------------------------

    @cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.group, self.settings)

    @cached_property
    def entries(self) -> list[Entry]:
        """Whole, as it is shown once something before it has changed."""
        return self.cutter.finished(self.group.entries)

    def within(self, tokens: float, fresh: bool = False) -> list[Entry]:
        """In at most so many tokens, or cut as far as it can be."""
        if size(entries := self.fresh if fresh else self.entries) <= tokens:
            return entries
        key = (int(tokens), fresh)
        if key not in self._excerpts:
            if len(self._excerpts) > _MOST_EXCERPTS:
                self._excerpts.clear()
            self._excerpts[key] = self.cutter.within(int(tokens), self._focus, fresh)
        return self._excerpts[key]

    def _focus(self, text: str) -> Sequence[Span]:
        """What an excerpt keeps first: a person's rules, or else failures."""
        if text in self.group.words:
            return _rule_spans(text)
        is_source = self.group.is_reply or any(action.files for action in self.actions)
        doubtful = [] if is_source else failures(text, in_doubt=True)
        return list(dict.fromkeys(failures(text) + doubtful))

    def form(self, chosen: Collection[Piece], may_stand: bool = False) -> Form:
        """How it appears with these of its pieces. `may_stand` if its request is shown."""
        shapes = {piece.shape for piece in chosen}
        is_complete = self.is_plain and all(run in chosen for run in self.runs)
        if "whole" in shapes or (chosen and is_complete and (may_stand or "frame" in shapes)):
            return Form(self.group, self.entries)
        if "frame" in shapes:
            return Form(self.group, self._framed(chosen))
        quoted = (
            q for q in self.quotes if chosen and any(p in chosen for p in (*q.runs, q.opening))
        )
        rows = [quote.row(chosen) for quote in quoted]
        rows += [listing.row(chosen) for listing in self.listings if listing.line in chosen]
        changes = sum(each.line not in chosen for each in self.listings if _is_change(each))
        requests = int(bool(self.group.words))
        if stored := self.group.stored:
            requests = stored_count(stored, "user message")
            changes += stored_count(stored, "unlisted change")
        return Form(self.group, [], sorted(rows, key=lambda row: row.ref), requests, changes)

    @cached_property
    def absent(self) -> Form:
        return self.form(())

    def _framed(self, chosen: Collection[Piece]) -> list[Entry]:
        spans: dict[Spot, list[Span]] = {}
        for piece in (piece for piece in chosen if piece.shape == "passage"):
            spans.setdefault(piece.spot, []).append(piece.span)
        rows = (each.row(chosen) for each in self.listings if each.line in chosen)
        heads = [action.head for action in self.actions]  # the calls themselves show as much
        return self.cutter.only(spans, [(r.ref, r.text) for r in rows if r.text not in heads])

    # ---- As pieces -----------------------------------------------------------------------------

    @cached_property
    def pieces(self) -> list[Piece]:
        if self.group.role == "system":
            return []
        found = [*self.runs, *self._rules, *self._reports]
        for listing in self.listings:
            found += [listing.line, *listing.records]
        return found if self.is_plain or self.group.stored else [*found, self.whole]

    @cached_property
    def runs(self) -> list[Piece]:
        """What the user and the model say in it."""
        return [*self.words, *(run for quote in self.quotes for run in quote.runs)]

    @cached_property
    def frame(self) -> Piece:
        return Piece(self, "step", "frame")

    @cached_property
    def whole(self) -> Piece:
        actions = [action for action in self.actions if not action.outcome.failed]
        kind = "list" if any(action.kind == "latest" for action in actions) else "step"
        slots: list[Hashable] = [("step", a.topic) for a in actions if a.kind != "change"]
        writes = [*slots, *(("text", a.files[0]) for a in actions if a.gives_whole_file)]
        if len(self.actions) == 1:
            slots += [("text", path) for action in actions for path in action.files[:1]]
        else:
            slots = []  # one call's result may be stale, and the others' not
        names = _NAMES(" ".join(name for action in actions for name in action.subjects))
        kind = "request" if self.group.role == "user" else kind
        return Piece(self, kind, "whole", names=names, slots=slots, writes=writes)

    def passage(self, kind: str, spot: Spot, text: str, span: Span, place: int = 0) -> Piece:
        said = text[slice(*span)]
        return Piece(self, kind, "passage", said, place, [self.frame], spot=spot, span=span)

    def _spoken(self) -> Iterator[tuple[Spot, str]]:
        """What a person says in it."""
        for place, part in self._parts() if self.group.words else ():
            if part.kind == "said" and self.group.entries[place].message.role == "user":
                yield (place, part.path), part.text

    @cached_property
    def words(self) -> list[Piece]:
        """The user's. One with the same rules that differs only in its numbers covers it."""
        found: list[Piece] = []
        for spot, text in self._spoken():
            for span in _runs(text, 2 * RUN_CHARS):
                said = text[slice(*span)]
                rules = [] if found else [said[slice(*rule)] for rule in _rule_spans(said)]
                kind = "request" if found else "rule" if rules else "user"
                run = self.passage(kind, spot, text, span, max(0, len(found) - 1))
                run.slots = run.writes = [(re.sub(r"\d+", "", run.text), *rules)]
                found.append(run)
        return found

    @cached_property
    def _rules(self) -> list[Piece]:
        """Those within a message that is too long to be one piece."""
        if len(self.words) < 2:
            return []
        spans = ((spot, text, span) for spot, text in self._spoken() for span in _rule_spans(text))
        return [self.passage("user", *where, place) for place, where in enumerate(spans)]

    def _results(self, action: Action) -> Iterator[tuple[Spot, str]]:
        place = action.ref - self.group.start
        for part in self.group.entries[place].parts:
            if part.kind == "result" and part.path and part.text and part.text in action.output:
                yield (place, part.path), part.text

    @cached_property
    def _reports(self) -> list[Piece]:
        """Results that cannot be fetched again. They stay in the tool's own message."""
        found = []
        for action in self.actions:
            is_refused = action.outcome.status == "refused by the user"
            is_lasting = action.kind in ("keep", "instructions") and not action.outcome.failed
            if is_refused or is_lasting:
                kind = "report" if action.kind == "keep" else "instructions"
                for spot, text in self._results(action):
                    for place, span in enumerate(_runs(text, 2 * RUN_CHARS)):
                        run = self.passage(kind, spot, text, span, place)
                        run.slots = run.writes = [run.text]
                        found.append(run)
        return found

    @cached_property
    def quotes(self) -> list[Quote]:
        if self.group.stored:
            lines = ((place, _QUOTE(line)) for place, line in self._stored_lines)
            return [self._quote(self.group.start, q[2], q[1], place) for place, q in lines if q]
        found = []
        for place, text in _said_by_model(self.group):
            message, text = self.group.entries[place].message, split_thinking(text)[1]
            if "```" in text and (command := command_in(self.group, place)):
                text = FENCE.sub(lambda fenced: "" if fenced[2] == command else fenced[0], text)
            speaker = f"I ({one_line(message.speaker)})" if message.speaker else "I"
            found.append(self._quote(self.group.start + place, text, speaker))
        for action in self.actions:
            if action.kind == "speech":
                text = max(action.texts.values(), key=len, default="")
                found.append(self._quote(action.ref, text, "I"))
        return [quote for quote in found if quote.runs]

    def _quote(self, ref: int, text: str, speaker: str, first: int = 0) -> Quote:
        runs, is_aside = [], bool(self.actions) and len(text) < ASIDE_CHARS
        for place, span in enumerate(_runs(text, RUN_CHARS), first):
            said = text[slice(*span)]
            kind = "aside" if is_aside or is_code(text, span) else "reply"
            slots = [re.sub(r"\d+", "", said)]
            runs.append(Piece(self, kind, "line", said, place, slots=slots, writes=slots))
        return Quote(ref, speaker, runs)

    @cached_property
    def listings(self) -> list[Listing]:
        if self.group.stored:
            lines = (self._stored_line(*line) for line in self._stored_lines if not _QUOTE(line[1]))
            return [Listing(self.group.start, line, []) for line in lines]
        actions = (a for a in self.actions if a.kind != "speech" and a.tool != RECALL_TOOL)
        return [self._listing(action) for action in actions]

    @cached_property
    def _stored_lines(self) -> list[tuple[int, str]]:
        """They are all of one age, so each has its place from the end: the earlier fade first."""
        lines = list(stored_lines(self.group.stored))
        return [(len(lines) - 1 - k, line) for k, line in enumerate(lines)]

    def _stored_line(self, place: int, text: str) -> Piece:
        head, arrow, _ = text.partition("\n")[0].partition(") -> ")
        kind = "change" if arrow else "record" if "=" in text else "read"
        slots = [head.partition("): ")[0] + ")"]
        return Piece(self, kind, "line", text, place, (), _NAMES(text), slots, slots)

    def _listing(self, action: Action) -> Listing:
        """A call that failed covers only other failures."""
        failure = ("failed", action.topic)
        slot = failure if action.outcome.failed else action.topic
        line = Piece(self, _kind_of_line(action), "line", action.line)
        line.slots, line.writes = [slot], list({slot, failure})
        owner = action.subjects[0] if action.subjects else action.head
        records, owned = [], _NAMES(owner) if action.subjects else []
        for path, text in islice(_records_of(action), _MOST_RECORDS):
            slots, names = [(owner, path or text.partition("=")[0])], owned + _NAMES(text)
            text = masked(f"{path}: {text}" if path else text)
            records.append(Piece(self, "record", "line", text, 0, [line], names, slots, slots))
        return Listing(action.ref, line, records, action)

    @cached_property
    def searched(self) -> list[tuple[Passage, Piece]]:
        """What a request may ask about. An answer of the recall tool is only a copy."""
        speaker = self.group.entries[0].message.speaker if self.group.entries else None
        found = []
        for run in self.runs:
            voice: Any = "person" if run.shape == "passage" else "reply"
            found.append((Passage(run.text, (0, len(run.text)), voice, speaker), run))
        for listing in self.listings:
            for piece in (listing.line, *listing.records):
                found.append((Passage(piece.text, (0, len(piece.text)), "output"), piece))
            if listing.action and not listing.records:
                for spot, text in self._results(listing.action):
                    output = self.passage("step", spot, text, (0, 0))  # a match gives it its span
                    found += [(passage, output) for passage in passages(text, "output")]
        return found


def _is_change(listing: Listing) -> bool:
    if listing.action:
        return listing.action.has_changed
    return listing.line.kind == "change" and not re.search(r"\) -> error", listing.line.text)


def _kind_of_line(action: Action) -> str:
    if action.kind == "check" or action.outcome.status == "started":
        return "command"
    if action.kind == "change":
        return "command" if action.command else "change"
    return "read"


# ---- Words -------------------------------------------------------------------------------------

_QUOTE = re.compile(r"(I(?: \(.*?\))?) said: (.*)", re.DOTALL).fullmatch


def _runs(text: str, chars: int) -> list[Span]:
    """Paragraphs, joined up to so many characters. Code and a closing question stand apart."""
    if len(text) <= MARK_CHARS:
        return [(0, len(text))] if text.strip() else []
    runs: list[Span] = []
    spans = paragraphs(text)
    for span in spans:
        is_apart = is_code(text, span) or (span is spans[-1] and has_question(text[slice(*span)]))
        if runs and span[1] - runs[-1][0] <= chars and not (is_apart or is_code(text, runs[-1])):
            span = (runs.pop()[0], span[1])
        runs.append(span)
    return runs


def _rule_spans(text: str) -> list[Span]:
    said = ((span, text[slice(*span)]) for span in sentences(text))
    return [span for span, sentence in said if is_rule(sentence)]


def _said_by_model(group: Group) -> Iterator[tuple[int, str]]:
    """The words of each of the model's messages. A reply in chunks stands with the last."""
    chunks = ""
    for place, entry in enumerate(group.entries):
        message, following = entry.message, group.entries[place + 1 : place + 2]
        if message.role != "model":
            continue
        parts = [part for part in entry.parts if part.kind == "said"]
        is_split = message.format.has_chunks or any(part.is_signed for part in parts)
        chunks += ("" if is_split else "\n\n").join([part.text for part in parts])
        goes_on = following and following[0].message.role == "model" and not message.calls
        if not (goes_on and message.format.has_chunks):
            yield place, chunks
            chunks = ""


# ---- Records -----------------------------------------------------------------------------------

_IS_SHORT = re.compile(r"[^\s\[\]{}]{1,160}|(?=.{,40}$)[^\s,=]+(?: [^\s,=]+){1,3}").fullmatch
_IS_SENTENCE = re.compile(  # a sentence can be written without spaces, too
    r"[\u0e00-\u0e7f\u3040-\u9fff\uac00-\ud7af]{7}|[。，！？：\[\]{}\x00-\x1f\x7f-\x9f\u200b-\u200f]"
    r"|: |^[A-Za-z]+(?:[^A-Za-z\d/][A-Za-z]+){6}"
).search
_PAIR = re.compile(r"(?<!\S)(\w{1,30})=([^\s,;]{1,80}?)(?=[,;.] | +\w+=|[. \r]*$)", re.MULTILINE)
_FIELD = re.compile(r"^[ \t*•-]*(\w[\w ]{0,30})\**[:：]\** +(\S[^\n]{0,80}?)[ \r]*$", re.MULTILINE)


@lru_cache(4096)
def _is_value(text: str) -> bool:
    """Whether our lines may quote it: it is not somebody's words."""
    is_word = text.isalnum() and text.isascii() and len(text) < 80
    return is_word or (bool(_IS_SHORT(text)) and not _IS_SENTENCE(text))


def _records_of(action: Action) -> Iterator[tuple[str, str]]:
    """Of JSON, of "Plan: Basic" or "plan=basic", or of one value. Each comes with its path."""
    text = action.output.strip()
    is_source = action.command or action.files or action.kind not in ("read", "change")
    if is_source or len(text) > SCAN_LIMIT or action.outcome.failed or is_secret_name(action.head):
        return
    pairs = (pattern.findall(text) for pattern in (_FIELD, _PAIR))  # a label twice is two records
    if data := action.data or next((dict(p) for p in pairs if 0 < len(p) == len(dict(p))), None):
        yield from (found for found in _json_records(data) if found[1].strip("…"))
    elif text in ("[]", "{}") or (_NAMES(text) and _is_value(text)):
        yield "", text


def _rows(data: Any) -> list[Any]:
    """The records of a list, or of an object that holds each under one of its own values."""
    if isinstance(data, dict):
        is_keyed = all(isinstance(row, dict) and key in row.values() for key, row in data.items())
        return list(data.values()) if is_keyed else []
    return data if isinstance(data, list) and all(isinstance(r, (dict, list)) for r in data) else []


def _json_records(data: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """One record if it is short. Or else each row, or its own fields and then those with rows."""
    rows, text = _rows(data), _flat(data)
    if len(text) <= RECORD_CHARS or not (rows or isinstance(data, dict)):
        yield path, clip(text, RUN_CHARS)
    elif rows:
        for number, row in enumerate(rows, 1):
            yield from _json_records(row, f"{path or 'item'}[{number} of {len(rows)}]")
    else:
        inner = {key: v for key, v in data.items() if _is_value(key) and _holds_rows(v)}
        yield path, clip(_flat({k: v for k, v in data.items() if k not in inner}), RUN_CHARS)
        for key, value in inner.items():
            yield from _json_records(value, f"{path}.{key}" if path else key)


def _holds_rows(data: Any) -> bool:
    return bool(_rows(data)) or (isinstance(data, dict) and any(map(_holds_rows, data.values())))


def _flat(data: Any) -> str:
    """On one line, without prose or secrets. Rows that have the same keys give them once."""
    rows = _rows(data)
    if len(rows) > 1 and all(isinstance(r, dict) and list(r) == list(rows[0]) for r in rows):
        keys = list(filter(_is_value, rows[0]))
        cells = (", ".join(_field(key, row) for key in keys) for row in rows)
        return f"({', '.join(keys)}): {'; '.join(cells)}"
    if isinstance(data, dict) and not rows:
        texts = {key: _field(key, data) if _is_value(key) else "…" for key in data}
        fields = [f"{key}={text}" for key, text in texts.items() if text not in ("…", "null")]
        return ", ".join(fields + ["…"] * ("…" in texts.values()))
    return ", ".join(_field("", {"": value}) for value in rows or data)


def _field(key: str, record: Mapping[str, Any]) -> str:
    value = record[key]
    if is_secret_field(key, record):
        return "***"
    if isinstance(value, str):
        return value if isinstance(value, Number) or _is_value(value) else "…"
    if isinstance(value, (dict, list)):
        is_object = isinstance(value, Mapping) and not _rows(value)
        return f"{{{_flat(value)}}}" if is_object else f"[{_flat(value)}]"
    return "null" if value is None else str(value).lower()
