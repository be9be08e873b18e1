"""Cut one group into pieces: the least that makes sense alone.

It depends on that group alone, so it is cached, and each part is worked out when first wanted.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, groupby
from typing import Any, Literal

from memory_engine import has_question, is_rule, sentences
from memory_fit_calls import FENCE, Action, actions_in, command_in, failures, names_in, records_in
from memory_fit_notes import (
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
from memory_fit_recall import RECALL_TOOL
from memory_messages import Entry, Part, size
from memory_messages_groups import Group, repaired, split_thinking
from memory_ranking import Passage, passages
from memory_search import terms_of
from memory_secrets import masked, one_line
from memory_text import LONG_LINE, SCAN_LIMIT, Span, are_prose, is_code, leads_in, paragraphs

__all__: list[str] = []  # for the library's own use

RUN_CHARS = 500  # paragraphs within so many stay or go together
ASIDE_CHARS = 90  # a shorter remark beside a call mostly announces it
TYPED_CHARS = 2000  # a message with more prose than this was not all typed for the occasion

CHANGES = ("change", "edit")
_MOST_BURIED_RULES = 3
_MOST_EXCERPTS = 8  # that are kept of one group


@dataclass(eq=False, slots=True)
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
    _tokens: int | None = field(default=None, init=False)

    @property
    def tokens(self) -> int:
        """About what it adds to a prompt."""
        if self._tokens is None and self.shape in ("whole", "frame"):
            self._tokens = size(self.step.form({self}).entries)
        elif self._tokens is None:
            self._tokens = self.step.settings.meter.count(f"#100 {self.text}\n")
        return self._tokens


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
        openings = (run.text[:end] for _, end in sentences(run.text) if end >= MARK_CHARS // 2)
        text = next((text for text in openings if not leads_in(text)), run.text)
        is_short = len(run.text) - len(text) <= RUN_CHARS // 3
        return run if is_short else Piece(run.step, run.kind, "line", text)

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
    action: Action | None = None  # None if it stood in a stored note

    @cached_property
    def records(self) -> list[Piece]:
        if not self.action:
            return []
        owner = self.action.subjects[0] if self.action.subjects else self.action.head
        owned = names_in(owner) if self.action.subjects else []
        records = []
        for path, text in records_in(self.action):
            record = Piece(self.line.step, "record", "line", needs=[self.line])
            record.text = masked(f"{path}: {text}" if path else text)
            record.names = owned + names_in(text)
            record.slots = record.writes = [(owner, path or text.partition("=")[0])]
            records.append(record)
        return records

    def row(self, chosen: Collection[Piece]) -> Row:
        has_records = any(self.line in piece.needs for piece in chosen)
        if not (self.action and has_records):
            return Row(self.ref, self.line.text, self.action and self.action.arguments)
        records = [record.text for record in self.records if record in chosen]
        if len(records) < len(self.records):
            records[-1] += f" {LEFT_OUT}"
        opening = f"{self.line.text}\n" if self.action.outcome.status else f"{self.line.text}: "
        return Row(self.ref, opening + "\n".join(records), self.action.arguments)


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
    def argument_chars(self) -> int:
        return sum(len(part.text) for _, part in self._parts() if part.kind == "arguments")

    @cached_property
    def uses(self) -> list[str]:
        """The names in its calls and its words."""
        texts = [self.group.text("said")[:SCAN_LIMIT], *(action.head for action in self.actions)]
        return names_in("\n".join(texts))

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
        quoted = (q for q in self.quotes if any(p in chosen for p in (*q.runs, q.opening)))
        rows = [quote.row(chosen) for quote in quoted]
        rows += [listing.row(chosen) for listing in self.listings if listing.line in chosen]
        return self._in_note(sorted(rows, key=lambda row: row.ref), chosen)

    def _in_note(self, rows: list[Row], chosen: Collection[Piece]) -> Form:
        changes = sum(each.line not in chosen for each in self.listings if _is_change(each))
        requests = int(bool(self.group.words))
        if stored := self.group.stored:
            requests = stored_count(stored, "user message")
            changes += stored_count(stored, "unlisted change")
        return Form(self.group, [], rows, requests, changes)

    @cached_property
    def absent(self) -> Form:
        return self._in_note([], ())

    def _framed(self, chosen: Collection[Piece]) -> list[Entry]:
        spans: dict[Spot, list[Span]] = {}
        for piece in (piece for piece in chosen if piece.shape == "passage"):
            spans.setdefault(piece.spot, []).append(piece.span)
        rows = (each.row(chosen) for each in self.listings if each.line in chosen)
        heads = [action.head for action in self.actions]  # the calls themselves show as much
        return self.cutter.only(spans, [(r.ref, r.text) for r in rows if r.text not in heads])

    # ---- As pieces -----------------------------------------------------------------------------

    @property
    def pieces(self) -> list[Piece]:
        """All but the records, which are costly to cut."""
        if self.group.role == "system":
            return []
        found = [
            *self.runs,
            *self._buried_rules,
            *self._reports,
            *(listing.line for listing in self.listings),
        ]
        return found if self.is_plain or self.group.stored else [*found, self.whole]

    @property
    def runs(self) -> list[Piece]:
        """What the user and the model say in it."""
        return [*self.words, *(run for quote in self.quotes for run in quote.runs)]

    @cached_property
    def frame(self) -> Piece:
        return Piece(self, "step", "frame")

    @cached_property
    def whole(self) -> Piece:
        actions = [action for action in self.actions if not action.seems_failed]
        kind = "list" if any(action.kind == "latest" for action in actions) else "step"
        slots: list[Hashable] = [("step", a.topic) for a in actions if a.kind != "change"]
        writes = [*slots, *(("text", a.files[0]) for a in actions if a.gives_whole_file)]
        if len(self.actions) == 1:
            slots += [("text", path) for action in actions for path in action.files[:1]]
        else:
            slots = []  # one call's result may be stale, and the others' not
        names = names_in(" ".join(name for action in actions for name in action.subjects))
        kind = "material" if self.group.role == "user" else kind
        return Piece(self, kind, "whole", names=names, slots=slots, writes=writes)

    def passage(self, kind: str, spot: Spot, text: str, span: Span, place: int = 0) -> Piece:
        said = text[slice(*span)]
        return Piece(self, kind, "passage", said, place, (self.frame,), spot=spot, span=span)

    def _spoken(self) -> Iterator[tuple[Spot, str]]:
        """What a person says in it."""
        for place, part in self._parts() if self.group.words else ():
            if part.kind == "said" and self.group.entries[place].message.role == "user":
                yield (place, part.path), part.text

    @cached_property
    def words(self) -> list[Piece]:
        """What stands in the user's role."""
        return [piece for spot, text in self._spoken() for piece in self._words_in(spot, text)]

    def _words_in(self, spot: Spot, text: str) -> Iterator[Piece]:
        places: dict[str, int] = {}
        for span, kind in _divided(text):
            said = text[slice(*span)]
            rules = [said[slice(*rule)] for rule in _rule_spans(said)] if kind == "user" else []
            piece = self.passage("rule" if rules else kind, spot, text, span, places.get(kind, 0))
            # A text that differs only in its numbers covers it, unless those are in a rule.
            piece.slots = piece.writes = ((_DIGITS.sub("", said), *rules),)
            places[kind] = piece.place + 1
            yield piece

    @cached_property
    def _buried_rules(self) -> Sequence[Piece]:
        """What the user wrote amid a paste. Many rules are a template's, and then none counts."""
        pastes = [piece for piece in self.words if piece.kind == "paste"]
        if not pastes:
            return ()
        texts = dict(self._spoken())
        found = ((p.spot, span) for p in pastes for span in _rule_spans(texts[p.spot], p.span))
        rules = [self.passage("user", spot, texts[spot], span) for spot, span in found]
        if len(rules) > _MOST_BURIED_RULES:
            return ()
        return [rule for rule in rules if not leads_in(rule.text)]

    def _results(self, action: Action) -> Iterator[tuple[Spot, str]]:
        place = action.ref - self.group.start
        for part in self.group.entries[place].parts:
            if part.kind == "result" and part.path and part.text and part.text in action.output:
                yield (place, part.path), part.text

    @cached_property
    def _reports(self) -> list[Piece]:
        """Results that cannot be fetched again. They stay in the tool's own message."""
        found = []
        for kind, spot, text in self._lasting_results():
            for place, span in enumerate(_runs(text, 2 * RUN_CHARS)):
                run = self.passage(kind, spot, text, span, place)
                run.slots = run.writes = [run.text]
                found.append(run)
        return found

    def _lasting_results(self) -> Iterator[tuple[str, Spot, str]]:
        for action in self.actions:
            is_lasting = action.kind in ("keep", "instructions") and not action.seems_failed
            if action.seems_refused or is_lasting:
                kind = "report" if action.kind == "keep" else "instructions"
                kind = "refusal" if action.seems_refused else kind
                yield from ((kind, spot, text) for spot, text in self._results(action))
        for place, part in self._parts():
            is_notice = part.kind == "result" and "notification>" in part.text[:40]
            if is_notice and part.path:  # a job that ran in the background has ended
                yield "report", (place, part.path), part.text

    @cached_property
    def quotes(self) -> list[Quote]:
        if self.group.stored:
            lines = ((place, _QUOTE(line)) for place, line in self._stored_lines)
            return [self._quote(self.group.start, q[2], q[1], place) for place, q in lines if q]
        if self.group.role != "model":
            return []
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

    def _kind_of_words(self, text: str) -> str:
        """Beside a call, a short remark or one sentence with a colon only announces it."""
        if not self.actions:
            return "reply"
        announces = leads_in(text.rstrip()) and len(sentences(text)) == 1
        return "aside" if announces or len(text) < ASIDE_CHARS else "remark"

    def _quote(self, ref: int, text: str, speaker: str, first: int = 0) -> Quote:
        runs: list[Piece] = []
        for place, span in enumerate(_runs(text, RUN_CHARS), first):
            said = text[slice(*span)]
            kind = "aside" if _is_mostly_code(said) else self._kind_of_words(text)
            runs.append(Piece(self, kind, "line", said, place, slots=(said,), writes=(said,)))
        return Quote(ref, speaker, runs)

    @cached_property
    def listings(self) -> list[Listing]:
        if self.group.stored:
            lines = (self._stored_line(*line) for line in self._stored_lines if not _QUOTE(line[1]))
            return [Listing(self.group.start, line) for line in lines]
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
        kind = "edit" if arrow and "/" in head else kind
        slots = [head.partition("): ")[0] + ")"]
        names = names_in(text) if kind == "record" else ()
        return Piece(self, kind, "line", text, place, (), names, slots, slots)

    def _listing(self, action: Action) -> Listing:
        """A call that failed covers only other failures."""
        failure = ("failed", action.topic)
        slot = failure if action.seems_failed else action.topic
        line = Piece(self, _kind_of_line(action), "line", action.line)
        line.slots, line.writes = [slot], list({slot, failure})
        return Listing(action.ref, line, action)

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
    return listing.line.kind in CHANGES and not re.search(r"\) -> error", listing.line.text)


def _kind_of_line(action: Action) -> str:
    """A read that failed is a dead end, which is worth as much as a test run."""
    if action.kind == "change" and not action.command and action.outcome.status != "started":
        return "edit" if action.files else "change"
    is_command = action.kind in ("change", "check") or action.outcome.status == "started"
    return "command" if is_command or action.seems_failed else "read"


# ---- Words -------------------------------------------------------------------------------------

_QUOTE = re.compile(r"(I(?: \(.*?\))?) said: (.*)", re.DOTALL).fullmatch


def _runs(text: str, chars: int) -> list[Span]:
    """Paragraphs, joined up to so many characters. Code and a closing question stand apart."""
    if len(text) <= MARK_CHARS:
        return [(0, len(text))] if text.strip() else []
    runs: list[Span] = []
    spans = paragraphs(text)
    follows_code = False
    for span in spans:
        start, end = span
        is_apart = is_code(text, span) or (span is spans[-1] and has_question(text[start:end]))
        if runs and end - runs[-1][0] <= chars and not (is_apart or follows_code):
            start = runs.pop()[0]
        elif runs and leads_in(text[slice(*runs[-1])]):
            start = _take_lead_in(text, runs)
        runs.append((start, end))
        follows_code = is_code(text, span)
    return runs


def _take_lead_in(text: str, runs: list[Span]) -> int:
    """Take the last run's closing lead-in off it, and give where that starts."""
    said = sentences(text, *runs.pop())
    start = said.pop()[0]
    while said and leads_in(text[slice(*said[-1])]):
        start = said.pop()[0]
    if said:
        runs.append((said[0][0], said[-1][1]))
    return start


def _is_mostly_code(text: str) -> bool:
    words = text.partition("```")[0]
    return not words or len(text) - len(words) > LONG_LINE


def _divided(text: str) -> list[tuple[Span, str]]:
    """A text in the user's role, in passages of the kinds "user", "material" and "paste"."""
    if not text.strip():
        return []
    if len(text) <= 2 * RUN_CHARS:
        return [((0, len(text)), "user")]
    spans = paragraphs(text, len(text))
    prose = set(compress(spans, are_prose(text, spans)))
    is_typed = sum(end - start for start, end in prose) <= TYPED_CHARS
    typed = prose if is_typed else prose & {spans[0], spans[-1]}
    kinds = {s: "user" if s in typed else "material" if s in prose else "paste" for s in spans}
    _mark_outer_line(text, kinds, min(kinds), 0)
    _mark_outer_line(text, kinds, max(kinds), -1)
    divided: list[tuple[Span, str]] = []
    for (start, end), kind in sorted(kinds.items()):
        if divided and divided[-1][1] == kind and end - divided[-1][0][0] <= 2 * RUN_CHARS:
            (start, _), _ = divided.pop()
        divided.append(((start, end), kind))
    return divided


def _mark_outer_line(text: str, kinds: dict[Span, str], span: Span, outer: int) -> None:
    """People type straight before and after a paste, so its outer line counts as the user's."""
    lines = [line.span() for line in _FILLED_LINE.finditer(text, *span)]
    start, end = lines.pop(outer)
    if kinds[span] == "paste" and end - start <= 2 * RUN_CHARS:
        del kinds[span]
        kinds[start, end] = "user"
        if lines:
            kinds[lines[0][0], lines[-1][1]] = "paste"


_FILLED_LINE = re.compile(r"\S.*")
_DIGITS = re.compile(r"\d+")


def _rule_spans(text: str, within: Span = (0, SCAN_LIMIT)) -> list[Span]:
    return [span for span in sentences(text, *within) if is_rule(text[slice(*span)])]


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
