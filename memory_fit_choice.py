"""Choose what a compaction shows, on one forgetting curve.

Each of three policies answers one question about a piece:

    admission     What kind of thing is it?             its stability, from the table below
    Ebbinghaus    How long since it was said or used?   its age, in steps
    palimpsest    What has been written over it?        the later pieces that cover it

After the few things that must be there, one sort by `fading` fills the room. A piece comes only
with those that it needs, and a faded result does not come at all. docs/results.md says what each
policy is worth, and `tools/tune_fit.py` tries other numbers.
"""

from __future__ import annotations

import math
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from memory_engine import has_question, is_correction, is_question
from memory_fit_notes import Form, in_place, repeated
from memory_fit_pieces import CHANGES, RUN_CHARS, Piece, Step
from memory_messages import MESSAGE_TOKENS, Entry, common_length, size
from memory_ranking import Index, Ranking
from memory_search import rarity

__all__: list[str] = []  # for the library's own use


class Stability(NamedTuple):
    stability: float
    reason: str  # what `explain` says of a message that is shown for it


STABILITY = {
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
FADED = 14.0  # a result or a paste that has faded further is left out, even if there is room
NEWEST = 5  # but for those of so many of the newest steps
LATER = 0.25  # each further piece of one text fades so much faster
COVERED = 20.0  # and each piece that covers it
USED = 4.0  # a record that has been used is so many times as stable


def fading(kind: str, age: float, tokens: float, place: int = 0, layers: int = 0) -> float:
    """How far a piece has faded, for the room that it takes. The least faded are shown."""
    stability = STABILITY[kind].stability / (1 + LATER * place) / (1 + COVERED * layers)
    return age * math.sqrt(tokens) / stability


WHOLE, CUT = 0.7, 0.35  # of the room: a message that is larger than the first is cut to the second
ANSWER_CHARS = 160  # a longer message can be read without the question before it
LIKENESS = 0.3  # the share of its rare words that a later statement has, if it may revise it
COVERAGE = 0.2  # of a question's words, that something earlier must match
MATCHES = 40  # that count as asked about. The second is twice as old as the best, and so on

_LEAST_RECORD_TOKENS = 16_000  # that are always cut, since an old record may be in use
_PATIENCE = 50  # pieces that do not fit, before the room counts as full
_COMMON_WORD = 25  # a word that more of the later messages have points to no revision
_QUERY_CHARS = 2000
_CHARS_PER_TOKEN = 4  # for sorting only


class NoRoom(ValueError):
    """What has to stay does not fit."""


# ---- Age and cover -----------------------------------------------------------------------------


class History:
    """The steps before one point, and how they hang together. A step's number is `k`."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        self.numbers = {step: k for k, step in enumerate(steps)}
        self.requests = [k for k, step in enumerate(steps) if step.group.words]
        self.openers: list[int] = []  # for each step, the user's message that opened its turn
        opener = -1
        for k, step in enumerate(steps):
            if step.group.role == "user" or (opener < 0 and step.group.role == "tool"):
                opener = k
            self.openers.append(opener)
        self.last = self.spoken_before(len(steps))
        self.covers: dict[Piece, Piece] = {}  # the last piece that was written over each

    def spoken_before(self, k: int) -> int:
        """The last step before `k` that is not a system message, or -1."""
        return next((j for j in range(k - 1, -1, -1) if self.steps[j].group.role != "system"), -1)

    def faded(self, room: int) -> dict[Piece, float]:
        """How far each piece has faded. Newest first, so that only later uses and covers count."""
        faded: dict[Piece, float] = {}
        used: dict[str, int] = {}
        written: defaultdict[Hashable, list[Piece]] = defaultdict(list)
        for k, pieces in self._pieces(room):
            age = self.last - k + 1
            for piece in pieces:
                layers = max((written.get(slot, ()) for slot in piece.slots), key=len, default=())
                if layers:
                    self.covers[piece] = layers[0]
                since = _since(piece, age, [used[name] for name in piece.names if name in used])
                kind = _covered_kind(piece, layers[0]) if layers else piece.kind
                if kind == "material" and k in self.requests[:1]:
                    kind = "task"
                faded[piece] = fading(kind, since, _weight(piece), piece.place, len(layers))
            for piece in pieces:
                for slot in piece.writes:
                    written[slot].append(piece)
            for name in self.steps[k].uses:
                used.setdefault(name, age)
        return faded

    def _pieces(self, room: float) -> Iterator[tuple[int, list[Piece]]]:
        """Each step's, newest first. No older record is cut once newer ones would fill the room."""
        room = max(room, _LEAST_RECORD_TOKENS)
        for k in range(self.last, -1, -1):
            if self.openers[k] < 0:
                return
            step = self.steps[k]
            records = [piece for each in step.listings if room > 0 for piece in each.records]
            room -= sum(map(_weight, records))
            yield k, step.pieces + records

    # What a piece needs.

    def needs(self, piece: Piece) -> Iterator[Piece]:
        """What a reader must see too, so as not to misread it."""
        k = self.numbers[piece.step]
        yield from piece.needs
        if piece in self.covers:
            yield self.covers[piece]
        if piece.kind == "record":
            yield from self._later_lines(k)
        if piece.shape in ("frame", "whole"):
            yield from self._for_messages(k)
        if piece.shape == "whole" or (piece.shape, piece.kind) == ("passage", "step"):
            yield from (self.steps[j].whole for j in self.later_changes(k))
            yield from piece.step.words[:1]

    def _for_messages(self, k: int) -> Iterator[Piece]:
        step, opener = self.steps[k], self.openers[k]
        if 0 <= opener < k:
            yield self.opening(opener)
            yield from self._carrier(opener, k)
        if step.group.needs is not None:
            yield self.steps[step.group.needs].whole
        if step.group.role == "user":
            yield from self._question(k)
            yield from self._ending(k)
        if step.group.words:
            yield from map(self.opening, self._revisers(k))

    def opening(self, k: int) -> Piece:
        step = self.steps[k]
        return step.words[0] if step.words else step.frame

    def _carrier(self, opener: int, k: int) -> Iterator[Piece]:
        """Where a note can stand only in a result: the turn's first call, for it to follow."""
        first, entries = self.steps[opener + 1], self.steps[k].group.entries
        if k == opener + 1 or not (entries and entries[0].message.calls and first.group.answers):
            return
        is_short = first.frame.tokens * _CHARS_PER_TOKEN <= 2 * RUN_CHARS
        is_undone = any(a.has_changed for a in first.actions) and any(
            self.later_changes(opener + 1)
        )
        if is_short and not is_undone and entries[0].message.format.notes_go_in_results:
            yield first.frame
            yield from (listing.line for listing in first.listings)

    def _question(self, k: int) -> list[Piece]:
        """For a "yes" or a "2": what it answers, with any list that was offered."""
        words, before = self.steps[k].group.words, self.spoken_before(k)
        runs = self.steps[before].runs if before >= 0 and len(words) < ANSWER_CHARS else []
        questions = [run for run in runs[-2:] if has_question(run.text)]
        if _ANSWERS(words):
            lists = [run for run in runs if run.kind != "aside" and _HAS_LIST(run.text)]
            return lists + (questions or runs)[-1:]
        return questions[-1:] if len(self.steps[k].terms) <= 2 else []

    def _ending(self, k: int) -> list[Piece]:
        """For an old request: its last change, or how the reply opens that closed it."""
        turn = self.steps[k + 1 : bisect(self.openers, k)]
        if bisect(self.openers, k) == len(self.steps) or not turn:
            return []
        lines = [each.line for step in turn for each in step.listings if each.line.kind in CHANGES]
        reply = turn[-1].runs if turn[-1].group.is_reply or turn[-1].group.stored else []
        only_asks = has_question(self.steps[k].group.words) and not lines
        is_open = only_asks or not reply or has_question(reply[-1].text)
        endings = lines[-1:] + ([] if is_open else [turn[-1].quotes[0].opening])
        return sorted(endings, key=_weight)[:1]

    def _revisers(self, k: int) -> list[int]:
        """For a statement: a correction just after it, and the later one that is most like it."""
        place, terms = bisect(self.requests, k), self.steps[k].terms
        following = self.requests[place : place + 2]
        found = [j for j in following if is_correction(self.steps[j].group.words[:_QUERY_CHARS])]
        shared: defaultdict[int, float] = defaultdict(float)
        for term in terms:
            holders = self._holders[term]
            if len(later := holders[bisect(holders, k) :]) <= _COMMON_WORD:
                for j in later:
                    shared[j] += self._rarity[term]
        states = (j for j in shared if not is_question(self.steps[j].group.words))
        best = max(states, key=lambda j: (round(shared[j], 6), j), default=None)
        if best is not None and shared[best] >= LIKENESS * sum(
            self._rarity[term] for term in terms
        ):
            found.append(best)
        return found

    @cached_property
    def _holders(self) -> dict[str, list[int]]:
        holders = defaultdict(list)
        for k in self.requests:
            for term in self.steps[k].terms:
                holders[term].append(k)
        return holders

    @cached_property
    def _rarity(self) -> dict[str, float]:
        return {term: rarity(len(held), len(self.requests)) for term, held in self._holders.items()}

    @cached_property
    def _changes(self) -> dict[str, list[tuple[int, str]]]:
        """The steps that changed each file or record, under the last part of its path."""
        changes = defaultdict(list)
        for k, step in enumerate(self.steps):
            for name in (name for a in step.actions if a.has_changed for name in a.subjects):
                changes[name.rpartition("/")[2]].append((k, name))
        return changes

    def later_changes(self, k: int) -> Iterator[int]:
        """The next step that changed each thing that this one read or wrote."""
        for name in (name for action in self.steps[k].actions for name in action.subjects):
            changes = self._changes.get(name.rpartition("/")[2], [])
            later = changes[bisect(changes, k, key=lambda change: change[0]) :]
            yield from [j for j, other in later if _is_same_path(name, other)][:1]

    def _later_lines(self, k: int) -> Iterator[Piece]:
        return (each.line for j in self.later_changes(k) for each in self.steps[j].listings)


_ANSWERS = re.compile(
    r"^\W*(?:yes|yeah|yep|ok|okay|sure|no|nope|do it|(?:looks|sounds) good|ja|nein|oui|non|s[ií]"
    r"|sim|да|нет|\d|[a-d](?=\W*$))\b|\b(?:go ahead|proceed|approved|(?:option|approach) \w"
    r"|the (?:first|second|third|last|former|latter))\b",
    re.IGNORECASE,
).search
_HAS_LIST = re.compile(r"^\s{0,8}(?:[-*•]|\W{0,4}(?:[Oo]ption )?\w[.):]) ", re.MULTILINE).search


def _covered_kind(piece: Piece, cover: Piece) -> str:
    """Of a rule only the latest stands, and a "go on" that is said again has nothing of its own."""
    is_repeat = piece.kind == "user" and piece.text == cover.text
    return "repeat" if is_repeat or piece.kind == "rule" else piece.kind


def _since(piece: Piece, age: int, uses: list[int]) -> float:
    """Its age from its last use. To name a file uses only some of a step, so that is half reset."""
    if not uses:
        return age
    return math.sqrt(age * min(uses)) if piece.shape == "whole" else min(uses) / USED


def _is_same_path(one: str, other: str) -> bool:
    """One may be relative, and the other absolute."""
    return f"/{one}".endswith(f"/{other}") or f"/{other}".endswith(f"/{one}")


def _weight(piece: Piece) -> float:
    """Its tokens, without asking the counter."""
    if piece.shape == "whole":
        return piece.step.tokens
    chars = len(piece.text)
    if piece.shape == "passage":  # it is shown with its call
        chars += piece.step.argument_chars
    return MESSAGE_TOKENS + chars / _CHARS_PER_TOKEN


# ---- What a request asks about -----------------------------------------------------------------

_SEEKS = re.compile(
    r"(?:^|[.!] )\W*(?:what|why|when|where|which|who|how)\b|\b(?:remind|tell) me\b"
    r"|什么|哪|吗|多少|告诉我",
    re.IGNORECASE,
).search


class Finder:
    """Searches a history, with an index that follows it from one call to the next."""

    def __init__(self) -> None:
        self._index = Index()
        self._steps: list[Step] = []
        self._pieces: list[Piece] = []  # one for each passage of the index

    def _follow(self, steps: list[Step]) -> None:
        same = common_length(self._steps, steps)
        stale = sum(len(step.searched) for step in self._steps[same:])
        del self._pieces[len(self._pieces) - stale :]
        self._index.truncate(len(self._pieces))
        self._steps = steps
        for passage, piece in (found for step in steps[same:] for found in step.searched):
            self._index.append(passage)
            self._pieces.append(piece)

    def asked_by(self, request: Step, earlier: list[Step]) -> list[Piece]:
        """The best first. Nothing for a follow-up or a weak match: a false alarm costs tokens."""
        said = request.words[-1].text if request.words else ""  # after anything that is pasted
        if not (has_question(said) or _SEEKS(said)):
            return []
        self._follow(earlier)
        ranking = Ranking(said, self._index)
        best = ranking.candidates[:MATCHES]
        is_follow_up = any(self._pieces[match.place].step in earlier[-2:] for match in best[:3])
        if is_follow_up or not any(ranking.coverage(match.passage) >= COVERAGE for match in best):
            return []
        asked: dict[Piece, Piece] = {}
        for hit in ranking.hits():
            if (piece := self._pieces[hit.place]) not in asked:
                line = hit.passage.text[slice(*hit.span)]  # all that is shown of a tool's output
                asked[piece] = piece if piece.text else replace(piece, text=line, span=hit.span)
        return list(asked.values())[:MATCHES]


# ---- Filling the room --------------------------------------------------------------------------


class Draft:
    """The pieces that have been chosen so far, and what they cost."""

    def __init__(self, history: History) -> None:
        self.history, self.settings = history, history.steps[0].settings
        self.required: dict[int, list[Entry]] = {}  # the steps that must stay, as they are shown
        self.chosen: defaultdict[int, dict[Piece, None]] = defaultdict(dict)  # by step
        self.reasons: dict[int, str] = {}
        self.marks_gaps, self.summary = True, ""
        self.forms: list[Form] = []  # these two are as last measured
        self.entries: list[Entry] = []
        self._used = 0  # an estimate, between measurements
        self._taken: list[tuple[list[Piece], int]] = []  # in order, with their tokens
        self._gap_tokens = self.settings.meter.count("[#100-200 omitted:\n]")

    def _is_shown(self, k: int) -> bool:
        return k in self.required or any(piece.shape != "line" for piece in self.chosen.get(k, ()))

    def _has(self, piece: Piece) -> bool:
        k = self.history.numbers[piece.step]
        if k in self.required and piece.shape != "whole":
            return True
        chosen = self.chosen.get(k)
        return bool(chosen) and (piece in self.chosen[k] or piece.step.whole in self.chosen[k])

    def lacks(self, piece: Piece) -> bool:
        """Whether a piece is of this history, and out of sight."""
        k = self.history.numbers.get(piece.step)
        return not (k is None or self._has(piece) or self.forms[k].entries == piece.step.entries)

    def _form(self, k: int) -> Form:
        step, chosen = self.history.steps[k], self.chosen.get(k)
        if k in self.required and not chosen:
            return Form(step.group, self.required[k])
        return step.form(chosen, self._is_shown(self.history.openers[k])) if chosen else step.absent

    def _written(self) -> list[Entry]:
        self.forms = [self._form(k) for k in range(len(self.history.steps))]
        forms = self.forms if self.marks_gaps else [form for form in self.forms if form.entries]
        return in_place(forms, self.settings, self.summary)

    def measure(self) -> int:
        self.entries = self._written()
        self._used = size(self.entries)
        return self._used

    def _needs(self, piece: Piece) -> Iterable[Piece]:
        return self.history.needs(piece)

    def _cost(self, piece: Piece) -> float:
        """A whole step replaces its other pieces. A message may open a gap, or close one."""
        k = self.history.numbers[piece.step]
        tokens = piece.tokens
        if piece.shape == "whole":
            tokens -= size(self.required.get(k, ())) + sum(p.tokens for p in self.chosen.get(k, ()))
        if piece.shape in ("whole", "frame") and not self._is_shown(k):
            beside = (j for j in (k - 1, k + 1) if 0 <= j <= self.history.last)
            tokens += self._gap_tokens * (1 - sum(map(self._is_shown, beside)))
        return tokens

    def take(self, first: Piece, limit: float, reason: str) -> bool:
        """Add a piece with all that it needs, or nothing."""
        pieces, tokens, waiting = list[Piece](), 0.0, [first]
        while waiting and self._used + tokens <= limit:
            if not self._has(piece := waiting.pop()):
                tokens += self._cost(piece)
                pieces.append(piece)
                self.chosen[self.history.numbers[piece.step]][piece] = None
                waiting += self._needs(piece)
        if pieces and self._used + tokens > limit:
            self._remove(pieces)
            return False
        for piece in pieces:
            why = reason if piece.step is first.step else "goes with a message that stays"
            k = self.history.numbers[piece.step]
            replaces_line = piece.shape == "whole" and piece.step.actions and k not in self.required
            if replaces_line or k not in self.reasons:
                self.reasons[k] = why
        if pieces:
            self._used += int(tokens)
            self._taken.append((pieces, int(tokens)))
        return True

    def _remove(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            del self.chosen[self.history.numbers[piece.step]][piece]

    def fill(self, ranked: Sequence[tuple[Piece, str]], limit: float) -> None:
        """Take what fits, in order. Estimates err, so it measures, and then goes on or back."""
        for _ in range(2):
            misses = 0
            for piece, reason in ranked:
                is_large = piece.shape == "whole" and piece.step.tokens > limit
                misses += not (is_large or self.take(piece, limit, reason))
                if misses > _PATIENCE:
                    break
            while self.measure() > limit and self._taken:
                while self._used > limit and self._taken:
                    pieces, tokens = self._taken.pop()
                    self._remove(pieces)
                    self._used -= tokens


def compact(history: History, max_tokens: int, limit: int, asked: list[Piece]) -> Draft:
    """Choose what to show in `limit` tokens. Only what has to stay may take up to `max_tokens`."""
    draft = _essentials(history, max_tokens)
    if not draft.marks_gaps:  # with no room for a note, anything more could be misread
        return draft
    ranks = {p: (faded, STABILITY[p.kind].reason) for p, faded in history.faded(limit).items()}
    for place, piece in enumerate(asked, 1):
        age = place * (history.last - history.openers[history.last] + 1)
        kind = "report" if piece.kind in ("step", "read", "record", "aside") else "asked"
        rank = (fading(kind, age, _weight(piece)), STABILITY["asked"].reason)
        ranks[piece] = min(rank, ranks.get(piece, rank))
    for k in history.requests[:1]:  # every later step is about it, and a note must follow something
        ranks[history.opening(k)] = (0.0, "original task")
    for k in (k for k in draft.required if history.steps[k].group.role != "system"):
        for piece in history.needs(history.steps[k].frame):
            ranks[piece] = (0.0, "goes with a message that stays")
    lasting = (piece for piece in ranks if not _has_faded(history, piece, ranks[piece][0]))
    draft.fill(
        [(piece, ranks[piece][1]) for piece in sorted(lasting, key=ranks.__getitem__)], limit
    )
    return draft


def _has_faded(history: History, piece: Piece, faded: float) -> bool:
    """An old result would cost on every call, and hardly be used."""
    is_output = piece.kind in ("step", "paste")
    return is_output and faded > FADED and history.last - history.numbers[piece.step] >= NEWEST


class Repetition(Draft):
    """Earlier turns that a request asks about, to stand out of their place."""

    def _needs(self, piece: Piece) -> Iterable[Piece]:
        opener = self.history.openers[self.history.numbers[piece.step]]
        return [*self.history.needs(piece), self.history.opening(opener)]

    def _cost(self, piece: Piece) -> float:
        """A change would seem to be made twice, and an old read to be the latest."""
        k, step = self.history.numbers[piece.step], piece.step
        is_bound = step.group.running or step.group.needs is not None
        is_stale = any(a.has_changed for a in step.actions) or any(self.history.later_changes(k))
        if self.history.openers[k] < 0 or (piece.shape != "line" and (is_bound or is_stale)):
            return math.inf
        return super()._cost(piece)

    def _written(self) -> list[Entry]:
        history, turns = self.history, []
        changed = (k for k, step in enumerate(history.steps) for a in step.actions if a.has_changed)
        last_change = max(changed, default=-1)
        numbers = sorted(k for k, pieces in self.chosen.items() if pieces)
        self.forms = [self._form(k) for k in numbers]
        for opener, turn in groupby(zip(numbers, self.forms), lambda kf: history.openers[kf[0]]):
            turns.append(([form for _, form in turn], last_change > opener))
        return repeated(turns, self.settings.meter)


# ---- What has to stay --------------------------------------------------------------------------


def arrival_tokens(step: Step, room: int) -> int:
    """The most that a step may take when it is the newest. Only a tool's is capped."""
    group = step.group
    if step.tokens <= WHOLE * room or group.role == "user" or group.is_fixed or group.is_reply:
        return step.tokens
    short_parts = step.cutter.capped(min(2 * RUN_CHARS // _CHARS_PER_TOKEN, room // 10))
    return min(step.tokens, max(int(CUT * room) + step.cutter.capped(0), short_parts, 100))


def _essentials(history: History, max_tokens: int) -> Draft:
    """A draft with the system and pinned messages, the newest request and the newest message."""
    steps, fixed = history.steps, _fixed(history, max_tokens)
    required = {k: why for k, why in _required(history).items() if k not in fixed}
    taken = sum(size(steps[k].entries) for k in fixed)
    room = max(1, max_tokens - taken - sum(steps[k].fixed_tokens for k in required))
    draft = Draft(history)
    draft.reasons, draft.required = fixed | required, {k: steps[k].entries for k in fixed}
    for draft.marks_gaps in (True, False):
        sizes, least = {k: _first_offer(history, k, room) for k in required}, 1
        while True:
            for k, tokens in sizes.items():
                draft.required[k] = steps[k].within(tokens + steps[k].fixed_tokens)
            if (excess := draft.measure() - max_tokens) <= 0:
                return draft
            if not any(sizes.values()):
                break
            largest = max(sizes, key=sizes.__getitem__)
            if least == 1 and len(required) < history.last and sizes[largest] - excess > room / 2:
                excess = max(excess, sizes[largest] - int(WHOLE * room))  # it is cut anyway
            sizes[largest] -= min(sizes[largest], max(min(excess, sizes[largest] * 3 // 4), least))
            least *= 2
    parts = (part for entry in draft.entries for part in entry.parts if part.kind != "media")
    encrypted = sum(part.hidden_tokens for part in parts)
    cause = f" (about {encrypted} are encrypted, and cannot be cut)" if encrypted else ""
    raise NoRoom(
        f"the messages that must stay need {size(draft.entries)} tokens even when shortened"
        f"{cause}, and max_tokens is {max_tokens}"
    )


def _fixed(history: History, max_tokens: int) -> dict[int, str]:
    """The steps that are never cut, each with the reason."""
    fixed = [k for k, step in enumerate(history.steps) if step.group.is_fixed]
    system = [k for k in fixed if history.steps[k].group.role == "system"]
    for what, chosen in (("system messages", system), ("system and pinned messages", fixed)):
        if (need := sum(size(history.steps[k].entries) for k in chosen)) > max_tokens:
            raise NoRoom(f"the {what} need {need} tokens, and max_tokens is {max_tokens}")
    return dict.fromkeys(fixed, "pinned") | dict.fromkeys(system, "system message")


def _required(history: History) -> dict[int, str]:
    """The steps that stay, though they may be cut."""
    groups, opener = [step.group for step in history.steps], history.openers[history.last]
    required = {k: "the provider needs it back" for k, group in enumerate(groups) if group.stays}
    required[history.last] = "newest message"
    required |= dict.fromkeys([opener, *history.requests[-1:]], "newest request")
    if history.steps[0].settings.keeps_thinking:
        turn = (k for k in range(opener + 1, history.last) if groups[k].has_reasoning)
        required.setdefault(next(turn, -1), "opens the tool turn with its thinking")
    required.pop(-1, None)
    staying = [k for k, group in enumerate(groups) if k in required or group.is_fixed]
    for k in (k for k in staying if groups[k].role != "system"):
        for other in (history.openers[k], groups[k].needs):
            if other is not None and other >= 0:
                required.setdefault(other, "goes with a message that stays")
                staying += [other] * (other not in staying)
    return required


def _first_offer(history: History, k: int, room: int) -> int:
    step = history.steps[k]
    if k == history.last:
        return arrival_tokens(step, room)
    if k == history.openers[history.last]:
        return min(step.tokens, int(CUT * room))
    return min(step.tokens, step.cutter.capped(0) + RUN_CHARS // _CHARS_PER_TOKEN)
