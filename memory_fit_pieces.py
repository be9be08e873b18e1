"""Split a group of messages into pieces: the smallest units that `fit` can show or omit.

A `Step` depends only on its own group, so it is cached between calls. Its pieces are lazy.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, groupby
from typing import Literal

from memory_engine import has_question, is_rule, sentences
from memory_fit_calls import (
    FENCE,
    ToolCall,
    command_in,
    failure_lines,
    identifiers_in,
    records_in,
    tool_calls_in,
    without_digits,
)
from memory_fit_notes import (
    LEFT_OUT,
    MARK_CHARS,
    Cutter,
    Form,
    PartId,
    Row,
    Settings,
    stored_count,
    stored_lines,
)
from memory_fit_recall import RECALL_TOOL
from memory_messages import Entry, Part, size
from memory_messages_groups import Group, split_thinking, with_missing_results
from memory_ranking import Passage, Speaker, passages
from memory_search import terms_of
from memory_secrets import masked, one_line
from memory_text import LONG_LINE, SCAN_LIMIT, Span, are_prose, is_code, is_lead_in, paragraphs

__all__: list[str] = []  # for the library's own use

RUN_CHARS = 500  # adjacent paragraphs are joined into one piece, a "run", up to this length
ASIDE_CHARS = 90  # a shorter remark beside a call usually just announces it
TYPED_CHARS = 2000  # a user message with more prose than this is partly pasted or templated

CHANGES = ("change", "edit")
_MAX_RULES_IN_PASTE = 3
_MAX_CACHED_EXCERPTS = 8  # per step

_STORED_QUOTE = re.compile(r"(I(?: \(.*?\))?) said: (.*)", re.DOTALL).fullmatch
_NONBLANK_LINE = re.compile(r"\S.*")


@dataclass(eq=False, slots=True)
class Piece:
    """A part of a step that can be shown on its own. Its `shape` says how:

    line      in a note: a run of the model's paragraphs, a call with its outcome, or a record
    frame     as the step's messages, with the results and the user's words left out
    passage   as a span of a result or of the user's words, put back into the frame
    whole     as the step's messages, unchanged
    """

    step: Step
    kind: str  # a key of `STABILITY`
    shape: Literal["line", "frame", "passage", "whole"]
    text: str = ""
    ordinal: int = 0  # how many pieces of the same text come before it
    needs: Sequence[Piece] = ()  # pieces of the same step that must be shown with it
    names: Collection[str] = ()  # identifiers: a later mention of one counts as a use
    slots: Sequence[Hashable] = ()  # keys: a later piece that writes one supersedes this piece
    writes: Sequence[Hashable] = ()  # the keys under which it supersedes earlier pieces
    part_id: PartId = (0, ())  # for a passage, the part that holds it
    span: Span = (0, 0)  # and its span in that part's text
    _tokens: int | None = field(default=None, init=False)

    @property
    def tokens(self) -> int:
        """About how many tokens it adds to a prompt."""
        if self._tokens is None:
            if self.shape in ("whole", "frame"):
                self._tokens = size(self.step.form({self}).entries)
            else:
                self._tokens = self.step.settings.meter.count(f"#100 {self.text}\n")
        return self._tokens


@dataclass
class Quote:
    """The text of one of the model's messages, split into runs of paragraphs."""

    ref: int
    speaker: str
    runs: list[Piece]

    @cached_property
    def opening(self) -> Piece:
        """The first sentence, which is enough to show that a request was answered."""
        run = self.runs[0]
        prefixes = (run.text[:end] for _, end in sentences(run.text) if end >= MARK_CHARS // 2)
        text = next((prefix for prefix in prefixes if not is_lead_in(prefix)), run.text)
        saves_little = len(run.text) - len(text) <= RUN_CHARS // 3
        return run if saves_little else Piece(run.step, run.kind, "line", text)

    def row(self, chosen: Container[Piece]) -> Row:
        texts = []
        if self.opening in chosen and self.runs[0] not in chosen:
            texts.append(masked(self.opening.text))
        for is_chosen, runs in groupby(self.runs, chosen.__contains__):
            texts += [masked(run.text) for run in runs] if is_chosen else [LEFT_OUT]
        return Row(self.ref, f"{self.speaker} said: " + "\n".join(texts))


@dataclass
class ListedCall:
    """A call as a note lists it: its line, and the records of its result."""

    ref: int
    line: Piece
    action: ToolCall | None = None  # None if it comes from a stored note

    @cached_property
    def records(self) -> list[Piece]:
        if not self.action:
            return []
        targets = self.action.targets
        owner = targets[0] if targets else self.action.signature
        owner_names = identifiers_in(owner) if targets else []
        records = []
        for path, text in records_in(self.action):
            record = Piece(self.line.step, "record", "line", needs=[self.line])
            record.text = masked(f"{path}: {text}" if path else text)
            record.names = owner_names + identifiers_in(text)
            record.slots = record.writes = [(owner, path or text.partition("=")[0])]
            records.append(record)
        return records

    @property
    def is_change(self) -> bool:
        if self.action:
            return self.action.made_change
        return self.line.kind in CHANGES and ") -> error" not in self.line.text

    def row(self, chosen: Collection[Piece]) -> Row:
        text = self.line.text
        if not self.action:
            return Row(self.ref, text)
        if any(self.line in piece.needs for piece in chosen):  # some record is chosen
            records = [record.text for record in self.records if record in chosen]
            text += "\n" if self.action.outcome.status else ": "
            text += "\n".join(records)
            if len(records) < len(self.records):
                text += f" {LEFT_OUT}"
        return Row(self.ref, text, self.action.arguments)


class Step:
    """One group (a user message, a reply, or calls with their results) and the ways to show it."""

    def __init__(self, group: Group, settings: Settings) -> None:
        self.group = group
        self.settings = settings
        self.cutter = Cutter(group, settings)
        self.fresh = with_missing_results(
            group, group.given, settings.meter
        )  # its entries as first sent
        self.tokens = size(self.fresh)
        self.fixed_tokens = 0  # what no compaction can free
        if group.is_fixed:
            self.fixed_tokens = self.tokens
        elif group.stays:
            self.fixed_tokens = settings.meter.price(group.lasting)
        self._excerpts: dict[tuple[int, bool], list[Entry]] = {}

    def _parts(self) -> Iterator[tuple[int, Part]]:
        """Every part, with the position of its entry in the group."""
        return ((i, part) for i, entry in enumerate(self.group.entries) for part in entry.parts)

    @cached_property
    def actions(self) -> list[ToolCall]:
        may_call = self.group.role == "model" and (self.group.answers or not self.group.is_reply)
        return list(tool_calls_in(self.group, self.settings.tool_kinds)) if may_call else []

    @property
    def made_change(self) -> bool:
        return any(action.made_change for action in self.actions)

    @cached_property
    def has_thinking(self) -> bool:
        """Whether it has thinking that a change to an earlier message would invalidate."""
        kinds = (part.kind for _, part in self._parts())
        return not self.settings.keeps_thinking and "thinking" in kinds

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is a single text, which costs no more as a message than as all its pieces."""
        parts = [part for _, part in self._parts() if part.kind != "thinking"]
        is_text = len(parts) == 1 and parts[0].kind == "said" and len(parts[0].text) < SCAN_LIMIT
        return is_text and not self.actions and not split_thinking(parts[0].text)[0]

    @cached_property
    def terms(self) -> Collection[str]:
        """The search terms of the user's words."""
        return terms_of(self.group.words[:SCAN_LIMIT])

    @cached_property
    def argument_chars(self) -> int:
        return sum(len(part.text) for _, part in self._parts() if part.kind == "arguments")

    @cached_property
    def mentions(self) -> list[str]:
        """The identifiers in its text and its calls."""
        signatures = (action.signature for action in self.actions)
        return identifiers_in("\n".join([self.group.text("said")[:SCAN_LIMIT], *signatures]))

    # ---- Rendering -----------------------------------------------------------------------------

    @cached_property
    def entries(self) -> list[Entry]:
        """The whole step, as it is sent once an earlier message has changed."""
        return self.cutter.finalized(self.group.entries)

    def within(self, tokens: int, fresh: bool = False) -> list[Entry]:
        """The step in at most `tokens`, or else cut as far as it can be."""
        entries = self.fresh if fresh else self.entries
        if size(entries) <= tokens:
            return entries
        if (tokens, fresh) not in self._excerpts:
            if len(self._excerpts) > _MAX_CACHED_EXCERPTS:
                self._excerpts.clear()
            self._excerpts[tokens, fresh] = self.cutter.within(tokens, self._focus, fresh)
        return self._excerpts[tokens, fresh]

    def _focus(self, text: str) -> Sequence[Span]:
        """What an excerpt keeps first: rules in the user's words, and failures in other text."""
        if text in self.group.words:
            return _rule_spans(text)
        spans = failure_lines(text)
        # A reply or a file often mentions errors without reporting one.
        if not (self.group.is_reply or any(action.files for action in self.actions)):
            spans += failure_lines(text, loose=True)
        return list(dict.fromkeys(spans))

    def form(self, chosen: Collection[Piece], is_request_shown: bool = False) -> Form:
        """How the step appears if these of its pieces are chosen."""
        shapes = {piece.shape for piece in chosen}
        is_complete = self.is_plain and all(run in chosen for run in self.runs)
        can_be_message = is_request_shown or "frame" in shapes
        if "whole" in shapes or (is_complete and can_be_message):
            return Form(self.group, self.entries)
        if "frame" in shapes:
            return Form(self.group, self._framed(chosen))
        rows = [
            quote.row(chosen)
            for quote in self.quotes
            if any(piece in chosen for piece in (*quote.runs, quote.opening))
        ]
        rows += self._call_rows(chosen)
        return self._note_form(sorted(rows, key=lambda row: row.ref), chosen)

    @cached_property
    def omitted(self) -> Form:
        """How the step appears if none of its pieces is chosen."""
        return self._note_form([], ())

    def _call_rows(self, chosen: Collection[Piece]) -> list[Row]:
        return [call.row(chosen) for call in self.calls if call.line in chosen]

    def _note_form(self, rows: list[Row], chosen: Collection[Piece]) -> Form:
        changes = sum(call.line not in chosen for call in self.calls if call.is_change)
        requests = 1 if self.group.words else 0
        if self.group.stored:
            requests = stored_count(self.group.stored, "user message")
            changes += stored_count(self.group.stored, "unlisted change")
        return Form(self.group, [], rows, requests, changes)

    def _framed(self, chosen: Collection[Piece]) -> list[Entry]:
        spans: dict[PartId, list[Span]] = {}
        for piece in chosen:
            if piece.shape == "passage":
                spans.setdefault(piece.part_id, []).append(piece.span)
        # A row with no outcome and no records would only repeat the call, which is shown.
        signatures = [action.signature for action in self.actions]
        rows = [row for row in self._call_rows(chosen) if row.text not in signatures]
        return self.cutter.only(spans, rows)

    # ---- Splitting into pieces -----------------------------------------------------------------

    @property
    def pieces(self) -> list[Piece]:
        """All of its pieces except the records, which are costly to extract."""
        if self.group.role == "system":
            return []
        pieces = self.runs + self._rules_in_pastes + self._reports
        pieces += [call.line for call in self.calls]
        if not (self.is_plain or self.group.stored):
            pieces.append(self.whole)
        return pieces

    @property
    def runs(self) -> list[Piece]:
        """The pieces of what the user and the model say."""
        return self.user_pieces + [run for quote in self.quotes for run in quote.runs]

    @cached_property
    def frame(self) -> Piece:
        return Piece(self, "step", "frame")

    @cached_property
    def whole(self) -> Piece:
        actions = [action for action in self.actions if not action.seems_failed]
        kind = "step"
        if self.group.role == "user":
            kind = "material"
        elif any(action.kind == "latest" for action in actions):
            kind = "list"
        keys = [("step", action.key) for action in actions if action.kind != "change"]
        piece = Piece(self, kind, "whole")
        piece.names = identifiers_in(" ".join(name for a in actions for name in a.targets))
        piece.writes = keys + [("text", a.files[0]) for a in actions if a.has_whole_file]
        if len(self.actions) == 1:  # of several results, one may be stale and the others current
            piece.slots = keys + [("text", a.files[0]) for a in actions if a.files]
        return piece

    def _passage(
        self, kind: str, part_id: PartId, text: str, span: Span, ordinal: int = 0
    ) -> Piece:
        text = text[slice(*span)]
        return Piece(self, kind, "passage", text, ordinal, [self.frame], part_id=part_id, span=span)

    def _user_texts(self) -> Iterator[tuple[PartId, str]]:
        for position, part in self._parts():
            if part.kind == "said" and self.group.entries[position].message.role == "user":
                yield (position, part.path), part.text

    @cached_property
    def user_pieces(self) -> list[Piece]:
        """The passages of the text in the user's role, whether typed or pasted."""
        pieces = []
        for part_id, text in self._user_texts():
            counts = Counter[str]()
            for span, kind in _split_user_text(text):
                piece = self._passage(kind, part_id, text, span, counts[kind])
                counts[kind] += 1
                rule_spans = _rule_spans(piece.text) if kind == "user" else []
                rules = [piece.text[start:end] for start, end in rule_spans]
                if rules:
                    piece.kind = "rule"
                # A text that differs only in numbers supersedes it, unless they are in a rule.
                piece.slots = piece.writes = [(without_digits(piece.text), *rules)]
                pieces.append(piece)
        return pieces

    @cached_property
    def _rules_in_pastes(self) -> list[Piece]:
        """Rules that the user typed within a paste. If there are many, they are a template's."""
        texts = dict(self._user_texts())
        rules = []
        for paste in self.user_pieces:
            if paste.kind == "paste":
                text = texts[paste.part_id]
                for span in _rule_spans(text, paste.span):
                    rules.append(self._passage("user", paste.part_id, text, span))
        if len(rules) > _MAX_RULES_IN_PASTE:
            return []
        return [rule for rule in rules if not is_lead_in(rule.text)]

    def _result_texts(self, action: ToolCall) -> Iterator[tuple[PartId, str]]:
        position = action.ref - self.group.start
        for part in self.group.entries[position].parts:
            if part.kind == "result" and part.path and part.text and part.text in action.output:
                yield (position, part.path), part.text

    @cached_property
    def _reports(self) -> list[Piece]:
        """The passages of results that cannot be fetched again. They stay in the tool's message."""
        pieces = []
        for kind, part_id, text in self._lasting_results():
            for ordinal, span in enumerate(_paragraph_runs(text, 2 * RUN_CHARS)):
                piece = self._passage(kind, part_id, text, span, ordinal)
                piece.slots = piece.writes = [piece.text]
                pieces.append(piece)
        return pieces

    def _lasting_results(self) -> Iterator[tuple[str, PartId, str]]:
        for action in self.actions:
            if action.seems_refused:
                kind = "refusal"
            elif action.kind in ("keep", "instructions") and not action.seems_failed:
                kind = "report" if action.kind == "keep" else "instructions"
            else:
                continue
            for part_id, text in self._result_texts(action):
                yield kind, part_id, text
        for position, part in self._parts():
            if part.kind == "result" and part.path and "notification>" in part.text[:40]:
                yield "report", (position, part.path), part.text  # a background job has ended

    @cached_property
    def quotes(self) -> list[Quote]:
        """What the model says: in its messages, in calls such as `think`, or in a stored note."""
        quotes = []
        if self.group.stored:
            for ordinal, line in self._stored_lines:
                match = _STORED_QUOTE(line)
                if match:
                    quotes.append(self._quote(self.group.start, match[2], match[1], ordinal))
            return quotes
        if self.group.role != "model":
            return []
        for position, text in _model_texts(self.group):
            name = self.group.entries[position].message.speaker
            speaker = f"I ({one_line(name)})" if name else "I"
            quotes.append(self._quote(self.group.start + position, text, speaker))
        for action in self.actions:
            if action.kind == "speech":
                text = max(action.strings.values(), key=len, default="")
                quotes.append(self._quote(action.ref, text, "I"))
        return [quote for quote in quotes if quote.runs]

    def _quote(self, ref: int, text: str, speaker: str, first_ordinal: int = 0) -> Quote:
        prose_kind = "reply"
        if self.actions:  # a short remark, or one sentence with a colon, only announces the call
            only_announces = is_lead_in(text.rstrip()) and len(sentences(text)) == 1
            prose_kind = "aside" if only_announces or len(text) < ASIDE_CHARS else "remark"
        runs = []
        for ordinal, (start, end) in enumerate(_paragraph_runs(text, RUN_CHARS), first_ordinal):
            run = text[start:end]
            kind = "aside" if _is_mostly_code(run) else prose_kind
            runs.append(Piece(self, kind, "line", run, ordinal, slots=[run], writes=[run]))
        return Quote(ref, speaker, runs)

    @cached_property
    def calls(self) -> list[ListedCall]:
        """The calls that a note can list."""
        if self.group.stored:
            lines = self._stored_lines
            return [self._stored_call(n, line) for n, line in lines if not _STORED_QUOTE(line)]
        return [self._call(a) for a in self.actions if a.kind != "speech" and a.tool != RECALL_TOOL]

    def _call(self, action: ToolCall) -> ListedCall:
        line = Piece(self, _kind_of_line(action), "line", action.line)
        # A success supersedes earlier successes and failures, and a failure only failures.
        failure_key = ("failed", action.key)
        key = failure_key if action.seems_failed else action.key
        line.slots = [key]
        line.writes = list({key, failure_key})
        return ListedCall(action.ref, line, action)

    @cached_property
    def _stored_lines(self) -> list[tuple[int, str]]:
        """A stored note's lines share one age, so their ordinals count from the end."""
        lines = list(stored_lines(self.group.stored))
        return [(len(lines) - 1 - i, line) for i, line in enumerate(lines)]

    def _stored_call(self, ordinal: int, text: str) -> ListedCall:
        head, has_outcome, _ = text.partition("\n")[0].partition(") -> ")
        line = Piece(self, "read", "line", text, ordinal)
        if has_outcome:
            line.kind = "edit" if "/" in head else "change"
        elif "=" in text:
            line.kind = "record"
            line.names = identifiers_in(text)
        line.slots = line.writes = [head.partition("): ")[0] + ")"]  # the call's signature
        return ListedCall(self.group.start, line)

    @cached_property
    def searchable(self) -> list[tuple[Passage, Piece]]:
        """The passages to index for questions, each with the piece that shows it."""
        speaker = self.group.entries[0].message.speaker if self.group.entries else None
        found = []
        for run in self.runs:
            voice: Speaker = "person" if run.shape == "passage" else "reply"
            found.append((Passage(run.text, (0, len(run.text)), voice, speaker), run))
        for call in self.calls:
            for piece in (call.line, *call.records):
                found.append((Passage(piece.text, (0, len(piece.text)), "output"), piece))
            if call.action and not call.records:
                for part_id, text in self._result_texts(call.action):
                    piece = self._passage("step", part_id, text, (0, 0))  # a hit supplies the span
                    found += [(passage, piece) for passage in passages(text, "output")]
        return found


def _kind_of_line(action: ToolCall) -> str:
    """A failed read ranks as a command, since it records a dead end."""
    if action.outcome.status == "started":
        return "command"
    if action.kind == "change" and not action.command:
        return "edit" if action.files else "change"
    return "command" if action.kind in ("change", "check") or action.seems_failed else "read"


# ---- Splitting text ----------------------------------------------------------------------------


def _paragraph_runs(text: str, chars: int) -> list[Span]:
    """Join adjacent paragraphs up to `chars`. Code blocks and a closing question stay separate."""
    if len(text) <= MARK_CHARS:
        return [(0, len(text))] if text.strip() else []
    runs: list[Span] = []
    spans = paragraphs(text)
    follows_code = False
    for span in spans:
        start, end = span
        is_closing_question = span is spans[-1] and has_question(text[start:end])
        is_separate = is_code(text, span) or follows_code or is_closing_question
        if runs and end - runs[-1][0] <= chars and not is_separate:
            start = runs.pop()[0]
        elif runs and is_lead_in(text[slice(*runs[-1])]):
            start = _detach_lead_in(text, runs)
        runs.append((start, end))
        follows_code = is_code(text, span)
    return runs


def _detach_lead_in(text: str, runs: list[Span]) -> int:
    """Remove the lead-in that ends the last run, and return the offset at which it starts."""
    spans = sentences(text, *runs.pop())
    start = spans.pop()[0]
    while spans and is_lead_in(text[slice(*spans[-1])]):
        start = spans.pop()[0]
    if spans:
        runs.append((spans[0][0], spans[-1][1]))
    return start


def _is_mostly_code(text: str) -> bool:
    prose = text.partition("```")[0]
    return not prose or len(text) - len(prose) > LONG_LINE


def _split_user_text(text: str) -> list[tuple[Span, str]]:
    """Label passages as "user" (typed), "material" (other prose) or "paste" (logs, code, data)."""
    if not text.strip():
        return []
    if len(text) <= 2 * RUN_CHARS:
        return [((0, len(text)), "user")]
    spans = paragraphs(text, len(text))
    prose = list(compress(spans, are_prose(text, spans)))
    is_all_typed = sum(end - start for start, end in prose) <= TYPED_CHARS
    kinds = dict.fromkeys(spans, "paste")
    for span in prose:
        kinds[span] = "user" if is_all_typed or span in (spans[0], spans[-1]) else "material"
    _mark_edge_line(text, kinds, min(kinds), 0)
    _mark_edge_line(text, kinds, max(kinds), -1)
    merged: list[tuple[Span, str]] = []
    for (start, end), kind in sorted(kinds.items()):
        if merged:
            (previous_start, _), previous_kind = merged[-1]
            if kind == previous_kind and end - previous_start <= 2 * RUN_CHARS:
                start = previous_start
                merged.pop()
        merged.append(((start, end), kind))
    return merged


def _mark_edge_line(text: str, kinds: dict[Span, str], span: Span, edge: int) -> None:
    """Label a paste's first (0) or last (-1) line as typed: people type right next to a paste."""
    lines = [line.span() for line in _NONBLANK_LINE.finditer(text, *span)]
    start, end = lines.pop(edge)
    if kinds[span] == "paste" and end - start <= 2 * RUN_CHARS:
        del kinds[span]
        kinds[start, end] = "user"
        if lines:
            kinds[lines[0][0], lines[-1][1]] = "paste"


def _rule_spans(text: str, within: Span = (0, SCAN_LIMIT)) -> list[Span]:
    return [span for span in sentences(text, *within) if is_rule(text[slice(*span)])]


def _model_texts(group: Group) -> Iterator[tuple[int, str]]:
    """(position, text) for each of the model's messages, without thinking or a shell command.

    A reply that was streamed in chunks is joined, and has the position of its last chunk.
    """
    text = ""
    for position, entry in enumerate(group.entries):
        message = entry.message
        if message.role != "model":
            continue
        parts = [part for part in entry.parts if part.kind == "said"]
        is_chunked = message.format.has_chunks or any(part.is_signed for part in parts)
        separator = "" if is_chunked else "\n\n"
        text += separator.join([part.text for part in parts])
        following = group.entries[position + 1 : position + 2]
        continues = following and following[0].message.role == "model" and not message.calls
        if not (continues and message.format.has_chunks):
            yield position, _without_command(split_thinking(text)[1], command_in(group, position))
            text = ""


def _without_command(text: str, command: str) -> str:
    if not command:
        return text
    return FENCE.sub(lambda fenced: "" if fenced[2] == command else fenced[0], text)
