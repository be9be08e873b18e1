"""Choose the pieces that a compaction shows.

Every piece gets a score, age * sqrt(tokens) / stability, and lower is better. Each of three
policies contributes an input:

    admission     stability: how long this kind of piece lasts, from the table below
    Ebbinghaus    age: the number of steps since it was said or last used
    palimpsest    layers: the number of later pieces that supersede ("cover") it

The required messages are placed first. The rest of the budget is filled greedily, least faded
first, and each piece is taken together with its dependencies. docs/results.md measures each policy,
and `tools/tune_fit.py` tries other constants.
"""

from __future__ import annotations

import math
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from memory_engine import has_question, is_correction, is_question
from memory_fit_notes import Form, render_history, render_repeats
from memory_fit_pieces import CHANGES, RUN_CHARS, Piece, Step
from memory_messages import MESSAGE_TOKENS, Entry, common_length, size
from memory_ranking import Index, Ranking
from memory_search import rarity

__all__: list[str] = []  # for the library's own use


class Stability(NamedTuple):
    stability: float
    reason: str  # what `explain` reports for a message that is shown for such a piece


STABILITY = {  # docs/fit.md says what each kind is
    "rule": Stability(10_000_000, "a standing rule"),
    "asked": Stability(500_000, "asked about"),
    "user": Stability(64_000, "the user's words"),
    "change": Stability(16_000, "a change"),
    "reply": Stability(3000, "the model's words"),
    "record": Stability(2000, "a record"),
    "remark": Stability(2000, "the model's words"),
    "task": Stability(2000, "original task"),
    "refusal": Stability(2000, "the user's words"),
    "edit": Stability(1500, "a change"),
    "repeat": Stability(1500, "the user's words"),
    "material": Stability(400, "part of a long message"),
    "instructions": Stability(400, "instructions"),
    "report": Stability(400, "cannot be fetched again"),
    "list": Stability(400, "the latest list"),
    "aside": Stability(150, "the model's words"),
    "command": Stability(150, "a command"),
    "read": Stability(14, "a read"),
    "step": Stability(14, "recent"),
    "paste": Stability(14, "part of a long message"),
}
MAX_OUTPUT_SCORE = 14.0  # a result or a paste with a higher score is omitted, even if there is room
RECENT_STEPS = 5  # unless it is in one of this many newest steps
POSITION_PENALTY = 0.25  # added to a piece's rate of fading for each earlier piece of the same text
SUPERSEDED_PENALTY = 20.0  # added to its rate for each later piece that supersedes it
MENTION_BOOST = 4.0  # multiplies the stability of a record that has been used


def fading(kind: str, age: float, tokens: float, place: int = 0, layers: int = 0) -> float:
    """A piece's score, by which the lowest are shown. `place` is its ordinal within its text."""
    stability = (
        STABILITY[kind].stability
        / (1 + POSITION_PENALTY * place)
        / (1 + SUPERSEDED_PENALTY * layers)
    )
    return age * math.sqrt(tokens) / stability


CUT_ABOVE_SHARE = 0.7  # a new tool result that takes more than this share of the room
CUT_TO_SHARE = 0.35  # is cut to this share
ANSWER_CHARS = 160  # a longer user message can be read without the question before it
LIKENESS = 0.3  # the IDF-weighted share of a statement's terms that a revision of it must have
COVERAGE = 0.2  # the IDF-weighted share of a question's terms that some passage must match
MATCHES = 40  # the most search hits that count as asked about

_MIN_RECORD_TOKENS = 16_000  # extracted even for a small budget, as an old record may be in use
_MAX_MISSES = 50  # pieces that do not fit, before the budget counts as full
_COMMON_TERM_MESSAGES = 25  # a term in more later messages is no evidence of a revision
_CORRECTION_CHARS = 2000  # how much of a message is checked for a correction's wording
_CHARS_PER_TOKEN = 4  # a rough rate, where the token counter would be too slow
_DEPENDENCY_REASON = "goes with a message that stays"


class NoRoom(ValueError):
    """The messages that must stay do not fit in the budget."""


# ---- Scores and dependencies -------------------------------------------------------------------


class StepGraph:
    """A list of steps, with the scores of their pieces and the dependencies between them.

    `k` and `j` are indexes into `steps`. A turn is a user message and the steps up to the next one.
    """

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        self.index_of = {step: k for k, step in enumerate(steps)}
        self.requests = [k for k, step in enumerate(steps) if step.group.words]
        self.turn_starts: list[int] = []  # for each step. It is -1 before the first turn
        start = -1
        for k, step in enumerate(steps):
            if step.group.role == "user" or (start < 0 and step.group.role == "tool"):
                start = k
            self.turn_starts.append(start)
        self.last = self._previous(len(steps))
        self._latest_version: dict[Piece, Piece] = {}  # of each superseded piece. `faded` fills it

    def _previous(self, k: int) -> int:
        """The last step before `k` that is not a system message, or -1."""
        return next((j for j in reversed(range(k)) if self.steps[j].group.role != "system"), -1)

    def faded(self, room: int) -> dict[Piece, float]:
        """Score every piece, and record the latest versions that `needs` then reads.

        It goes newest first, so that only later uses and versions count.
        """
        scores: dict[Piece, float] = {}
        mention_ages: dict[str, int] = {}  # identifier -> the age of its latest mention
        writers: defaultdict[Hashable, list[Piece]] = defaultdict(list)  # by slot, newest first
        for k, pieces in self._pieces(room):
            step_age = self.last - k + 1
            for piece in pieces:
                kind = piece.kind
                layers = max((writers.get(slot, ()) for slot in piece.slots), key=len, default=())
                if layers:
                    self._latest_version[piece] = layers[0]
                    # Only the latest copy of a rule, or of a "go on", keeps its stability.
                    if kind == "rule" or (kind == "user" and piece.text == layers[0].text):
                        kind = "repeat"
                if kind == "material" and k in self.requests[:1]:
                    kind = "task"
                age = _effective_age(piece, step_age, mention_ages)
                scores[piece] = fading(kind, age, _rough_tokens(piece), piece.ordinal, len(layers))
            for piece in pieces:
                for slot in piece.writes:
                    writers[slot].append(piece)
            for name in self.steps[k].mentions:
                mention_ages.setdefault(name, step_age)
        return scores

    def _pieces(self, room: float) -> Iterator[tuple[int, list[Piece]]]:
        """Each step's pieces, newest first. Records stop at `room`, or at a minimum if more."""
        room = max(room, _MIN_RECORD_TOKENS)
        for k in range(self.last, -1, -1):
            if self.turn_starts[k] < 0:
                return
            step = self.steps[k]
            records = [piece for call in step.calls for piece in call.records] if room > 0 else []
            room -= sum(map(_rough_tokens, records))
            yield k, step.pieces + records

    def needs(self, piece: Piece) -> Iterator[Piece]:
        """A piece's dependencies: what must be shown too, so that it is not misread."""
        k = self.index_of[piece.step]
        yield from piece.needs
        if piece in self._latest_version:
            yield self._latest_version[piece]
        if piece.kind == "record":
            yield from (call.line for j in self.later_changes(k) for call in self.steps[j].calls)
        if piece.shape in ("frame", "whole"):
            yield from self._message_needs(k)
        is_output_passage = piece.shape == "passage" and piece.kind == "step"
        if piece.shape == "whole" or is_output_passage:
            yield from (self.steps[j].whole for j in self.later_changes(k))
            yield from piece.step.user_pieces[:1]

    def _message_needs(self, k: int) -> Iterator[Piece]:
        """The dependencies of a step that is shown as messages, and not in a note."""
        group = self.steps[k].group
        start = self.turn_starts[k]
        if 0 <= start < k:
            yield self.opening(start)
            yield from self._note_carrier(start + 1, k)
        if group.needs is not None:
            yield self.steps[group.needs].whole
        if group.role == "user":
            yield from self._answered_question(k)
            yield from self._turn_ending(k)
        if group.words:
            yield from map(self.opening, self._revisions(k))

    def opening(self, k: int) -> Piece:
        """The least that shows a user message."""
        step = self.steps[k]
        return step.user_pieces[0] if step.user_pieces else step.frame

    def _note_carrier(self, first: int, k: int) -> Iterator[Piece]:
        """Some formats allow a note only in a tool result, so the turn's first call must stay."""
        carrier = self.steps[first]
        entries = self.steps[k].group.entries
        if k == first or not (entries and entries[0].message.calls and carrier.group.answers):
            return
        is_short = carrier.frame.tokens * _CHARS_PER_TOKEN <= 2 * RUN_CHARS
        is_outdated = carrier.made_change and any(self.later_changes(first))
        if is_short and not is_outdated and entries[0].message.format.notes_go_in_results:
            yield carrier.frame
            yield from (call.line for call in carrier.calls)

    def _answered_question(self, k: int) -> list[Piece]:
        """For a short answer such as "yes" or "2": the question, and any list of options."""
        words = self.steps[k].group.words
        previous = self._previous(k)
        if previous < 0 or len(words) >= ANSWER_CHARS:
            return []
        runs = self.steps[previous].runs
        questions = [run for run in runs[-2:] if has_question(run.text)]
        if _CONFIRMS_OR_CHOOSES(words):
            lists = [run for run in runs if run.kind != "aside" and _HAS_LIST(run.text)]
            return lists + (questions or runs)[-1:]
        return questions[-1:] if len(self.steps[k].terms) <= 2 else []

    def _turn_ending(self, k: int) -> list[Piece]:
        """How a past request ended: its last change or its reply's opening, whichever is less."""
        stop = bisect(self.turn_starts, k)
        turn = self.steps[k + 1 : stop]
        if stop == len(self.steps) or not turn:
            return []
        changes = [call.line for step in turn for call in step.calls if call.line.kind in CHANGES]
        endings = changes[-1:]
        last = turn[-1]
        reply = last.runs if last.group.is_reply or last.group.stored else []
        is_only_question = not changes and has_question(self.steps[k].group.words)
        if reply and not is_only_question and not has_question(reply[-1].text):
            endings.append(last.quotes[0].opening)
        return sorted(endings, key=_rough_tokens)[:1]

    def _revisions(self, k: int) -> list[int]:
        """User messages that may revise `k`: a correction soon after, and the most similar one."""
        after = bisect(self.requests, k)
        revisions = [
            j
            for j in self.requests[after : after + 2]
            if is_correction(self.steps[j].group.words[:_CORRECTION_CHARS])
        ]
        idf = {t: rarity(len(self._postings[t]), len(self.requests)) for t in self.steps[k].terms}
        overlap: defaultdict[int, float] = defaultdict(float)
        for term, weight in idf.items():
            postings = self._postings[term]
            later = postings[bisect(postings, k) :]
            if len(later) <= _COMMON_TERM_MESSAGES:
                for j in later:
                    overlap[j] += weight
        statements = (j for j in overlap if not is_question(self.steps[j].group.words))
        best = max(statements, key=lambda j: (round(overlap[j], 6), j), default=None)
        if best is not None and overlap[best] >= LIKENESS * sum(idf.values()):
            revisions.append(best)
        return revisions

    @cached_property
    def _postings(self) -> dict[str, list[int]]:
        """An inverted index of the user's messages."""
        postings = defaultdict(list)
        for k in self.requests:
            for term in self.steps[k].terms:
                postings[term].append(k)
        return postings

    @cached_property
    def _changes(self) -> dict[str, list[tuple[int, str]]]:
        """(step, target) for each change to a file or a record, by the target's base name."""
        changes = defaultdict(list)
        for k, step in enumerate(self.steps):
            for target in (name for a in step.actions if a.made_change for name in a.targets):
                changes[target.rpartition("/")[2]].append((k, target))
        return changes

    def later_changes(self, k: int) -> Iterator[int]:
        """For each target that step `k` read or wrote, the next step that changed it."""
        for target in (name for action in self.steps[k].actions for name in action.targets):
            changes = self._changes.get(target.rpartition("/")[2], [])
            for j, other in changes[bisect(changes, k, key=lambda change: change[0]) :]:
                if _is_same_path(target, other):
                    yield j
                    break


_CONFIRMS_OR_CHOOSES = re.compile(
    r"^\W*(?:yes|yeah|yep|ok|okay|sure|no|nope|do it|(?:looks|sounds) good|ja|nein|oui|non|s[ií]"
    r"|sim|да|нет|\d|[a-d](?=\W*$))\b|\b(?:go ahead|proceed|approved|(?:option|approach) \w"
    r"|the (?:first|second|third|last|former|latter))\b",
    re.IGNORECASE,
).search
_HAS_LIST = re.compile(r"^\s{0,8}(?:[-*•]|\W{0,4}(?:[Oo]ption )?\w[.):]) ", re.MULTILINE).search


def _effective_age(piece: Piece, age: int, mention_ages: dict[str, int]) -> float:
    """A piece's age, which a later mention of one of its identifiers resets."""
    uses = [mention_ages[name] for name in piece.names if name in mention_ages]
    if not uses:
        return age
    if piece.shape == "whole":  # naming a file uses only part of a step, so the reset is partial
        return math.sqrt(age * min(uses))
    return min(uses) / MENTION_BOOST


def _is_same_path(one: str, other: str) -> bool:
    """One may be relative, and the other absolute."""
    return f"/{one}".endswith(f"/{other}") or f"/{other}".endswith(f"/{one}")


def _rough_tokens(piece: Piece) -> float:
    """A piece's size for ranking, without a call to the token counter."""
    if piece.shape == "whole":
        return piece.step.tokens
    chars = len(piece.text)
    if piece.shape == "passage":  # it is shown with its call
        chars += piece.step.argument_chars
    return MESSAGE_TOKENS + chars / _CHARS_PER_TOKEN


# ---- Retrieval for the user's question ---------------------------------------------------------

_ASKS_FOR_FACT = re.compile(  # a question without a question mark
    r"(?:^|[.!] )\W*(?:what|why|when|where|which|who|how)\b|\b(?:remind|tell) me\b"
    r"|什么|哪|吗|多少|告诉我",
    re.IGNORECASE,
).search


class Retriever:
    """Finds the pieces that a question asks about. Its index is updated incrementally."""

    def __init__(self) -> None:
        self._index = Index()
        self._steps: list[Step] = []
        self._pieces: list[Piece] = []  # one for each passage of the index

    def _update_index(self, steps: list[Step]) -> None:
        same = common_length(self._steps, steps)
        stale = sum(len(step.searchable) for step in self._steps[same:])
        del self._pieces[len(self._pieces) - stale :]
        self._index.truncate(len(self._pieces))
        self._steps = steps
        for step in steps[same:]:
            for passage, piece in step.searchable:
                self._index.append(passage)
                self._pieces.append(piece)

    def search(self, request: Step, earlier: list[Step]) -> list[Piece]:
        """Best first. Empty for a follow-up or a weak match, since a false hit costs tokens."""
        query = request.user_pieces[-1].text if request.user_pieces else ""  # after any paste
        if not (has_question(query) or _ASKS_FOR_FACT(query)):
            return []
        self._update_index(earlier)
        ranking = Ranking(query, self._index)
        best = ranking.candidates[:MATCHES]
        is_follow_up = any(self._pieces[match.place].step in earlier[-2:] for match in best[:3])
        if is_follow_up or not any(ranking.coverage(match.passage) >= COVERAGE for match in best):
            return []
        found: dict[Piece, Piece] = {}
        for hit in ranking.hits():
            piece = self._pieces[hit.place]
            if piece not in found:
                # A piece of tool output has no text yet, and shows only the line that matched.
                line = hit.passage.text[slice(*hit.span)]
                found[piece] = piece if piece.text else replace(piece, text=line, span=hit.span)
        return list(found.values())[:MATCHES]


# ---- Filling the budget ------------------------------------------------------------------------


class Draft:
    """A selection of pieces in progress, and its size."""

    def __init__(self, history: StepGraph) -> None:
        self.history = history
        self.settings = history.steps[0].settings
        # These three are keyed by step index.
        self.required: dict[int, list[Entry]] = {}  # the steps that must stay, as they are shown
        self.chosen: defaultdict[int, dict[Piece, None]] = defaultdict(dict)  # ordered sets
        self.reasons: dict[int, str] = {}
        self.has_notes = True  # false if the budget has no room even for those
        self.summary = ""
        # `measure` sets these two.
        self.forms: list[Form] = []
        self.entries: list[Entry] = []
        self._used = 0  # tokens: exact after `measure`, and then a running estimate
        self._undo_log: list[tuple[list[Piece], int]] = []  # each `_take`'s pieces and tokens
        self._note_tokens = self.settings.meter.count("[#100-200 omitted:\n]")

    def _is_shown(self, k: int) -> bool:
        """Whether a step is shown as messages."""
        return k in self.required or any(piece.shape != "line" for piece in self.chosen.get(k, ()))

    def _has(self, piece: Piece) -> bool:
        k = self.history.index_of[piece.step]
        if k in self.required and piece.shape != "whole":
            return True
        chosen = self.chosen.get(k)
        return bool(chosen and (piece in chosen or piece.step.whole in chosen))

    def omits(self, piece: Piece) -> bool:
        """Whether a piece belongs to this draft's history and is not visible in it."""
        k = self.history.index_of.get(piece.step)
        return not (k is None or self._has(piece) or self.forms[k].entries == piece.step.entries)

    def _form(self, k: int) -> Form:
        step = self.history.steps[k]
        chosen = self.chosen.get(k)
        if chosen:
            return step.form(chosen, self._is_shown(self.history.turn_starts[k]))
        return Form(step.group, self.required[k]) if k in self.required else step.omitted

    def _render(self) -> list[Entry]:
        self.forms = [self._form(k) for k in range(len(self.history.steps))]
        forms = self.forms if self.has_notes else [form for form in self.forms if form.entries]
        return render_history(forms, self.settings, self.summary)

    def measure(self) -> int:
        """Render the draft, and return its exact size."""
        self.entries = self._render()
        self._used = size(self.entries)
        return self._used

    def _needs(self, piece: Piece) -> Iterable[Piece]:
        return self.history.needs(piece)

    def _cost(self, piece: Piece) -> float:
        """An estimate of the tokens that adding a piece would add."""
        k = self.history.index_of[piece.step]
        tokens = piece.tokens
        if piece.shape == "whole":  # it replaces whatever else is shown of its step
            tokens -= size(self.required.get(k, ())) + sum(p.tokens for p in self.chosen.get(k, ()))
        if piece.shape in ("whole", "frame") and not self._is_shown(k):
            # A message amid a gap splits its note in two, and one that fills a gap saves the note.
            shown_beside = sum(
                self._is_shown(j) for j in (k - 1, k + 1) if 0 <= j <= self.history.last
            )
            tokens += self._note_tokens * (1 - shown_beside)
        return tokens

    def _take(self, first: Piece, limit: float, reason: str) -> bool:
        """Add a piece with all of its dependencies. If they do not fit, add none."""
        pieces: list[Piece] = []
        tokens = 0.0
        pending = [first]
        while pending and self._used + tokens <= limit:
            piece = pending.pop()
            if not self._has(piece):
                tokens += self._cost(piece)
                pieces.append(piece)
                self.chosen[self.history.index_of[piece.step]][piece] = None
                pending += self._needs(piece)
        if not pieces:
            return True
        if self._used + tokens > limit:
            self._remove(pieces)
            return False
        for piece in pieces:
            k = self.history.index_of[piece.step]
            replaces_line = piece.shape == "whole" and piece.step.actions and k not in self.required
            if replaces_line or k not in self.reasons:
                self.reasons[k] = reason if piece.step is first.step else _DEPENDENCY_REASON
        self._used += int(tokens)
        self._undo_log.append((pieces, int(tokens)))
        return True

    def _remove(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            del self.chosen[self.history.index_of[piece.step]][piece]

    def fill(self, ranked: Sequence[tuple[Piece, str]], limit: float) -> None:
        """Greedily add each (piece, reason) that fits in `limit` tokens.

        Costs are estimates, so a pass ends by measuring and undoing any excess. A second pass uses
        the room that the first one left.
        """
        for _ in range(2):
            misses = 0
            for piece, reason in ranked:
                if piece.shape == "whole" and piece.step.tokens > limit:
                    continue
                if not self._take(piece, limit, reason):
                    misses += 1
                if misses > _MAX_MISSES:
                    break
            while self.measure() > limit and self._undo_log:
                while self._used > limit and self._undo_log:
                    pieces, tokens = self._undo_log.pop()
                    self._remove(pieces)
                    self._used -= tokens


def compact(history: StepGraph, max_tokens: int, limit: int, asked: list[Piece]) -> Draft:
    """Choose what to show in `limit` tokens. Only required steps may take up to `max_tokens`.

    `asked` is the pieces that the newest request asks about, best first.
    """
    draft = _required_draft(history, max_tokens)
    if not draft.has_notes:  # with the gaps unmarked, anything more could be misread
        return draft
    ranks = {p: (score, STABILITY[p.kind].reason) for p, score in history.faded(limit).items()}
    request_age = history.last - history.turn_starts[history.last] + 1
    for hit_number, piece in enumerate(asked, 1):
        # A hit in tool output or an aside lasts only as a report does.
        kind = "report" if piece.kind in ("step", "read", "record", "aside") else "asked"
        score = fading(kind, hit_number * request_age, _rough_tokens(piece))
        rank = (score, STABILITY["asked"].reason)
        ranks[piece] = min(rank, ranks.get(piece, rank))
    if history.requests:  # every later step is about the first, and a note must follow a message
        ranks[history.opening(history.requests[0])] = (0.0, STABILITY["task"].reason)
    for k in draft.required:
        if history.steps[k].group.role != "system":
            for piece in history.needs(history.steps[k].frame):
                ranks[piece] = (0.0, _DEPENDENCY_REASON)
    live = [piece for piece in ranks if not _has_expired(history, piece, ranks[piece][0])]
    live.sort(key=ranks.__getitem__)
    draft.fill([(piece, ranks[piece][1]) for piece in live], limit)
    return draft


def _has_expired(history: StepGraph, piece: Piece, score: float) -> bool:
    """An old result or paste would cost tokens on every call, and rarely be used."""
    is_output = piece.kind in ("step", "paste")
    return (
        is_output
        and score > MAX_OUTPUT_SCORE
        and history.last - history.index_of[piece.step] >= RECENT_STEPS
    )


class RepeatDraft(Draft):
    """A selection of earlier turns, to be repeated just before the question that asks for them."""

    def _needs(self, piece: Piece) -> Iterable[Piece]:
        start = self.history.turn_starts[self.history.index_of[piece.step]]
        return [*self.history.needs(piece), self.history.opening(start)]

    def _cost(self, piece: Piece) -> float:
        step = piece.step
        k = self.history.index_of[step]
        spans_other_steps = step.group.running or step.group.needs is not None
        # As messages, a change would seem to be made twice, and a stale read to be current.
        would_mislead = step.made_change or any(self.history.later_changes(k))
        if piece.shape != "line" and (spans_other_steps or would_mislead):
            return math.inf
        return super()._cost(piece) if self.history.turn_starts[k] >= 0 else math.inf

    def _render(self) -> list[Entry]:
        steps = self.history.steps
        last_change = max((k for k, step in enumerate(steps) if step.made_change), default=-1)
        indexes = sorted(k for k, pieces in self.chosen.items() if pieces)
        self.forms = []
        turns = []
        for start, turn in groupby(indexes, self.history.turn_starts.__getitem__):
            forms = [self._form(k) for k in turn]
            self.forms += forms
            turns.append((forms, last_change > start))
        return render_repeats(turns, self.settings.meter)


# ---- The steps that must stay ------------------------------------------------------------------


def arrival_tokens(step: Step, room: int) -> int:
    """The most tokens that a step may take while it is the newest. Only tool steps are capped."""
    group = step.group
    if (
        step.tokens <= CUT_ABOVE_SHARE * room
        or group.role == "user"
        or group.is_fixed
        or group.is_reply
    ):
        return step.tokens
    share = int(CUT_TO_SHARE * room) + step.cutter.capped_size(0)
    floor = step.cutter.capped_size(min(2 * RUN_CHARS // _CHARS_PER_TOKEN, room // 10))
    return min(step.tokens, max(share, floor, 100))


def _required_draft(history: StepGraph, max_tokens: int) -> Draft:
    """A draft of only the fixed and the required steps, with the latter cut until it fits."""
    steps = history.steps
    fixed = _fixed_steps(history, max_tokens)
    required = {k: reason for k, reason in _required_steps(history).items() if k not in fixed}
    fixed_tokens = sum(size(steps[k].entries) for k in fixed)
    fixed_tokens += sum(steps[k].fixed_tokens for k in required)
    room = max(1, max_tokens - fixed_tokens)
    draft = Draft(history)
    draft.reasons = fixed | required
    draft.required = {k: steps[k].entries for k in fixed}
    if _shrink_to_fit(draft, required, room, max_tokens):
        return draft
    draft.has_notes = False
    if _shrink_to_fit(draft, required, room, max_tokens):
        return draft
    parts = (part for entry in draft.entries for part in entry.parts if part.kind != "media")
    encrypted = sum(part.hidden_tokens for part in parts)
    cause = f" (about {encrypted} are encrypted, and cannot be cut)" if encrypted else ""
    raise NoRoom(
        f"the messages that must stay need {size(draft.entries)} tokens even when shortened"
        f"{cause}, and max_tokens is {max_tokens}"
    )


def _shrink_to_fit(draft: Draft, required: Collection[int], room: int, max_tokens: int) -> bool:
    """Put these steps in the draft, and cut the largest until it fits. False if it never does."""
    steps = draft.history.steps
    sizes = {k: _initial_size(draft.history, k, room) for k in required}
    backoff = 1
    while True:
        for k, tokens in sizes.items():
            draft.required[k] = steps[k].within(tokens + steps[k].fixed_tokens)
        excess = draft.measure() - max_tokens
        if excess <= 0:
            return True
        if not any(sizes.values()):
            return False
        largest = max(sizes, key=sizes.__getitem__)
        tokens = sizes[largest]
        has_other_steps = len(required) < draft.history.last
        if backoff == 1 and has_other_steps and tokens - excess > room / 2:
            # It must be cut anyway, so cut it enough to leave room for the other steps.
            excess = max(excess, tokens - int(CUT_ABOVE_SHARE * room))
        reduction = max(min(excess, tokens * 3 // 4), backoff)
        sizes[largest] = max(0, tokens - reduction)
        backoff *= 2


def _initial_size(history: StepGraph, k: int, room: int) -> int:
    """The tokens that a required step gets, unless the draft then does not fit."""
    step = history.steps[k]
    if k == history.last:
        return arrival_tokens(step, room)
    if k == history.turn_starts[history.last]:
        return min(step.tokens, int(CUT_TO_SHARE * room))
    return min(step.tokens, step.cutter.capped_size(0) + RUN_CHARS // _CHARS_PER_TOKEN)


def _fixed_steps(history: StepGraph, max_tokens: int) -> dict[int, str]:
    """The system and pinned steps, which are never cut, each with its reason."""
    fixed = [k for k, step in enumerate(history.steps) if step.group.is_fixed]
    system = [k for k in fixed if history.steps[k].group.role == "system"]
    for what, indexes in (("system messages", system), ("system and pinned messages", fixed)):
        tokens = sum(size(history.steps[k].entries) for k in indexes)
        if tokens > max_tokens:
            raise NoRoom(f"the {what} need {tokens} tokens, and max_tokens is {max_tokens}")
    return dict.fromkeys(fixed, "pinned") | dict.fromkeys(system, "system message")


def _required_steps(history: StepGraph) -> dict[int, str]:
    """The steps that must stay but may be cut, each with its reason."""
    groups = [step.group for step in history.steps]
    start = history.turn_starts[history.last]
    required = {k: "the provider needs it back" for k, group in enumerate(groups) if group.stays}
    required[history.last] = "newest message"
    required |= dict.fromkeys([start, *history.requests[-1:]], "newest request")
    if history.steps[0].settings.keeps_thinking:
        thinking = (k for k in range(start + 1, history.last) if groups[k].has_reasoning)
        required.setdefault(next(thinking, -1), "opens the tool turn with its thinking")
    required.pop(-1, None)  # which stands for "no such step" above
    queue = [k for k, group in enumerate(groups) if k in required or group.is_fixed]
    for k in queue:  # it grows, so that dependencies are followed transitively
        if groups[k].role == "system":
            continue
        for dependency in (history.turn_starts[k], groups[k].needs):
            if dependency is not None and dependency >= 0:
                required.setdefault(dependency, _DEPENDENCY_REASON)
                if dependency not in queue:
                    queue.append(dependency)
    return required
