"""Fill a draft in the order of what matters most."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

from memory_fit_excerpts import Focus
from memory_fit_ghosts import Ghost
from memory_fit_history import Home, Line, Story, Turn, matching_spans
from memory_fit_layout import Draft, NoRoom
from memory_fit_ranking import IS_SLIGHT, ValueRanking
from memory_fit_tuning import (
    CHANGES_SHARE,
    EXCHANGE_SHARE,
    EXTRA_SHARE,
    FADED_SHARE,
    FILE_SHARE,
    HAND_GROUPS,
    HOT_GROUPS,
    HOT_TEXT_GROUPS,
    KEEP_SHARE,
    LEAST_VALUES_TOKENS,
    LESSER_SHARE,
    MOST_RANKED,
    MOST_REVISERS,
    NEVER_OVERSIZED_TOKENS,
    OUTPUT_SHARE,
    OVERSIZED_SHARE,
    PATIENCE,
    READ_GROUPS,
    REPEATS_SHARE,
    REQUEST_SHARE,
    RESERVE_SHARE,
    REUSE_GROUPS,
    RULES_SHARE,
    SHELL_CHANGES_SHARE,
    STATEMENTS_SHARE,
    TAIL_SHARE,
    TASK_SHARE,
    VALUES_BEFORE_TAIL,
    WHOLE_SHARE,
    WORDS_SHARE,
    WRITTEN,
    asked_tokens,
    by_scale,
    values_tokens,
)
from memory_fit_values import Fact
from memory_messages import MESSAGE_TOKENS, Entry, size
from memory_messages_meter import Meter

_all__: list[str] = []  # for the library's own use


class _FileText(NamedTuple):
    group: int
    changes: list[int]  # the later groups that altered it
    is_hot: bool  # whether the model is at work on it now


class Ask(NamedTuple):
    """What the newest request asks about."""

    query: str = ""
    hits: Sequence[int] = ()  # groups, best first
    urgent: int = 0  # so many of the best must be in view


def arrival_tokens(turn: Turn, room: int) -> int:
    """The most that a group may take when it is the newest. Only a tool's step is capped."""
    if turn.tokens <= WHOLE_SHARE * room:
        return turn.tokens
    if turn.group.role == "user" or turn.group.is_fixed or turn.group.is_reply:
        return turn.tokens
    share = FILE_SHARE if turn.holds_file else OUTPUT_SHARE
    tokens = max(share * room, min(OVERSIZED_SHARE * room, NEVER_OVERSIZED_TOKENS))
    if turn.tokens <= room and turn.holds_file:
        tokens = WHOLE_SHARE * room
    return min(turn.tokens, max(100, int(tokens)) + turn.uncut_tokens)


def _written_lifetime(turn: Turn) -> float:
    """The model quotes its own edits more often than what it read, and a short one costs little."""
    return WRITTEN * math.sqrt(200 / (turn.tokens + 50))


def show_asked(draft: Draft, ask: Ask, room: int, ceiling: float) -> None:
    story, wanted = draft.story, asked_tokens(room)
    ceiling = min(ceiling, draft.used + wanted)
    focus: Focus = partial(matching_spans, ask.query)
    for rank, k in enumerate(ask.hits):
        if draft.show(k, story.turns[k].whole, "asked about", ceiling):
            continue
        if rank < ask.urgent and story.turns[k].tokens > wanted / 3:
            draft.show(k, story.turns[k].within(int(wanted / 3), focus), "asked about", ceiling)


class Compaction:
    """Fills a draft in the order of what matters most. Each tier is one method."""

    def __init__(self, story: Story, meter: Meter, max_tokens: int, limit: int) -> None:
        self._story, self._turns, self._meter = story, story.turns, meter
        self._max_tokens, self._limit = max_tokens, limit
        self._fixed = [k for k, group in enumerate(story.groups) if group.is_fixed]
        self._staying = [k for k, g in enumerate(story.groups) if g.stays and not g.is_fixed]
        taken = sum(size(self._turns[k].whole) for k in self._fixed)
        taken += sum(self._turns[k].fixed_tokens for k in self._staying)
        self._room = max(1, max_tokens - taken)
        self._draft = Draft(story, meter, self._room)
        self._tail = story.last  # where the unbroken tail starts

    def choose(self, ask: Ask, reused: Sequence[int]) -> Draft:
        self._keep_essentials()
        draft, limit = self._draft, self._limit
        if not draft.marks_gaps:  # with no room for a note, anything more could be misread
            return draft
        essential_steps = len(draft.steps)
        self._keep_task()
        self._keep_standing_results()
        self._keep_rules()
        older = self._keep_newest_words()

        values = ValueRanking(self._story, self._room).ranked()
        for_values = min(values_tokens(self._room), _rough_tokens(values))
        with self._leaving(min(for_values, LEAST_VALUES_TOKENS)):
            more_changes = self._list_changes()
        files = self._file_texts()
        with self._leaving(by_scale(self._room, VALUES_BEFORE_TAIL) * for_values):
            if self._story.groups[self._story.last].role == "user":
                show_asked(draft, ask, self._room, self._limit)
            self._keep_statements(older)
            self._keep_exchange()
            self._extend_tail(self._ceiling(TAIL_SHARE))
            self._keep_files([text for text in files if text.is_hot])
        with self._leaving(for_values + by_scale(self._room, LESSER_SHARE) * self._room):
            show_asked(draft, ask._replace(hits=ask.hits[: ask.urgent]), self._room, self._extra())
            self._excerpt_file(self._keep_files(files))
        self._list_values(values, min(limit, draft.measure() + for_values))

        self._list(more_changes, self._ceiling(CHANGES_SHARE))
        self._lengthen_quotes(self._extra())
        self._list(self._reads(), self._extra())
        self._list(self._remarks(), self._extra())
        self._keep_reused(reused)
        self._keep_older_words(older, self._ceiling(WORDS_SHARE))
        self._extend_tail(limit)
        draft.measure()
        self._list_values(values, limit)
        self._list(self._reads(), limit)
        self._trim(essential_steps)
        return draft

    @contextmanager
    def _leaving(self, tokens: float) -> Iterator[None]:
        """Hold some room back for a later tier."""
        self._limit -= int(tokens)
        yield
        self._limit += int(tokens)

    def _extra(self) -> float:
        return self._ceiling(EXTRA_SHARE, 60)

    def _ceiling(self, share: float, least: int = 0) -> float:
        return min(self._limit, self._draft.used + max(least, share * self._room))

    def _trim(self, essential_steps: int) -> None:
        """Take back the last additions, if the estimates were low."""
        draft = self._draft
        while draft.measure() > self._limit and len(draft.steps) > essential_steps:
            while draft.used > self._limit and len(draft.steps) > essential_steps:
                draft.undo()
        if draft.used > self._limit:
            draft.long_quotes.clear()
            draft.measure()

    # What has to stay.

    def _keep_essentials(self) -> None:
        """System and pinned messages, the newest request and the newest message."""
        self._check_fixed()
        required = self._required()
        parts = (p for k in required for entry in self._turns[k].whole for p in entry.parts)
        encrypted = sum(p.hidden_tokens for p in parts if p.kind not in ("media", "standing"))
        if encrypted > self._room / 2:
            self._max_tokens += encrypted  # it cannot be cut, and a guess is no ground to refuse
            self._limit += encrypted
        sizes = {k: self._first_offer(k) for k in required}
        for marks_gaps in (True, False):
            has_past = marks_gaps and len(required) < self._story.last
            spare = RESERVE_SHARE * self._room if has_past else 0
            if self._try_essentials(required, dict(sizes), marks_gaps, spare):
                self._limit = max(self._limit, int(self._draft.used))
                return
        raise NoRoom(
            f"the messages that must stay need {int(self._draft.used)} tokens even when "
            f"shortened, and max_tokens is {self._max_tokens}"
        )

    def _check_fixed(self) -> None:
        system = [k for k in self._fixed if self._story.groups[k].role == "system"]
        for what, chosen in (
            ("system messages", system),
            ("system and pinned messages", self._fixed),
        ):
            if (need := sum(size(self._turns[k].whole) for k in chosen)) > self._max_tokens:
                raise NoRoom(f"the {what} need {need} tokens, and max_tokens is {self._max_tokens}")

    def _required(self) -> dict[int, str]:
        story = self._story
        opener = story.openers[story.last]
        required = dict.fromkeys(self._staying, "the provider needs it back")
        required[story.last] = "newest message"
        required |= dict.fromkeys([opener, *story.requests[-1:]], "newest request")
        if story.turns[story.last].settings.keeps_thinking:
            turn = (k for k in range(opener + 1, story.last) if story.groups[k].reasons)
            required.setdefault(next(turn, -1), "opens the tool turn with its thinking")
        return {k: why for k, why in required.items() if k >= 0 and k not in self._fixed}

    def _first_offer(self, k: int) -> int:
        turn = self._turns[k]
        if k == self._story.last:
            return arrival_tokens(turn, self._room)
        if turn.group.stays and k != self._story.openers[self._story.last]:
            share = FADED_SHARE if turn.group.answers else TASK_SHARE / len(self._staying)
            return int(min(turn.tokens, max(share * self._room, 60)))
        if turn.group.role == "user":
            beside = self._room - arrival_tokens(self._turns[self._story.last], self._room)
            return int(min(turn.tokens, max(REQUEST_SHARE * self._room, beside / 2, 40)))
        return int(min(turn.tokens, max(FADED_SHARE * self._room, turn.uncut_tokens + 100)))

    def _try_essentials(
        self, required: dict[int, str], sizes: dict[int, int], marks_gaps: bool, spare: float
    ) -> bool:
        """Shorten the largest of them until they fit. Say whether they do."""
        step = 1
        while True:
            draft = self._draft = Draft(self._story, self._meter, self._room)
            draft.marks_gaps = marks_gaps
            shown = {k: self._turns[k].whole for k in self._fixed}
            for k, tokens in sizes.items():
                shown[k] = self._turns[k].within(tokens + self._turns[k].fixed_tokens)
            draft.add(draft.bundle(shown), "goes with a message that stays", math.inf)
            for k in self._fixed:
                draft.reasons[k] = (
                    "system message" if draft.story.groups[k].role == "system" else "pinned"
                )
            draft.reasons |= required
            excess = draft.measure() - self._max_tokens
            if excess <= 0 or not any(sizes.values()):
                return excess <= 0
            largest = max(sizes, key=sizes.__getitem__)
            if step == 1 and sizes[largest] - excess > 2 * spare:
                excess += int(spare / 2)  # it is cut anyway, so it may as well leave some room
            sizes[largest] -= min(sizes[largest], max(min(excess, sizes[largest] * 3 // 4), step))
            step *= 2

    # What was asked.

    def _keep_task(self) -> None:
        """The first request, past any greeting, and the newest that is more than a "go on"."""
        story, draft = self._story, self._draft
        requests = [k for k in story.requests if story.groups[k].role == "user"]
        if not requests:
            return
        first = next((k for k in requests[:3] if len(self._turns[k].terms) > 3), requests[0])
        latest = next((k for k in reversed(requests) if len(self._turns[k].terms) > 3), first)
        for k, reason in ((latest, "latest task"), (first, "original task")):
            draft.long_quotes.update(ghost for _, ghost in story.ending(k))
            for tokens in (TASK_SHARE * self._room, FADED_SHARE * self._room):
                draft.show(k, self._turns[k].within(max(40, tokens)), reason, self._limit)
            if k in draft.shown:
                done = [
                    (j, g) for j, g in story.calls if story.openers[j] == k and g.kind == "change"
                ]
                self._list(done[-3:], self._extra())
        if first in draft.shown:
            draft.reasons[first] = "original task"

    def _keep_standing_results(self) -> None:
        """Skills, the user's answers and refusals, and each tool's newest plan."""
        ceiling, seen = self._ceiling(KEEP_SHARE, 150), set()
        for k, ghost in self._story.calls:
            key = (ghost.topic, ghost.source if ghost.kind == "keep" else "")
            if ghost.kind not in ("keep", "latest") or key in seen:
                continue
            if ghost.kind == "keep" or not ghost.failed:
                seen.add(key)
                reason = "latest plan" if ghost.kind == "latest" else "cannot be fetched again"
                tokens = max(60, int(ceiling - self._draft.used) - 40)
                if ghost.failed:  # of a refused call, what matters is the reason
                    tokens = min(tokens, 200)
                if not self._draft.show(k, self._turns[k].within(tokens), reason, ceiling):
                    self._draft.add_line((k, ghost), self._limit)

    def _words(self, k: int, tokens: float) -> list[Entry]:
        """A user's message in about `tokens`, or their words with the results beside them cut."""
        turn = self._turns[k]
        if turn.group.role != "user":
            tokens = min(tokens, self._meter.count(turn.group.words)) + 80
        return turn.within(max(40, tokens))

    def _keep_newest_words(self) -> list[int]:
        """The user's messages, newest first and each wording once. Return those not shown whole."""
        left, seen, older = max(60, WORDS_SHARE * self._room), set(), []
        ceiling, is_unbroken = self._ceiling(3.5 * WORDS_SHARE, 200), True
        for k in reversed(self._story.requests):
            turn, words = self._turns[k], self._story.groups[k].words
            tokens = turn.tokens if turn.group.role == "user" else self._meter.count(words)
            if words in seen or (not is_unbroken and len(words) < 20):  # "ok" says nothing alone
                older.append(k)
            elif tokens <= left and self._keep_words(k, left, ceiling, is_unbroken):
                left -= tokens
            else:
                older.append(k)
                if is_unbroken and left > FADED_SHARE * self._room:
                    self._keep_words(k, left / 3, ceiling, is_unbroken)
                is_unbroken = is_unbroken and (k in self._draft.shown or not turn.states)
            seen.add(words)
        return older

    def _keep_words(self, k: int, tokens: float, ceiling: float, is_unbroken: bool) -> bool:
        """Show a user's message. If later ones are missing, bring those that may revise it."""
        draft, shown = self._draft, {k: self._words(k, tokens)}
        if draft.shows(k, shown[k]):
            return True
        if not is_unbroken and k not in draft.shown and self._turns[k].states:
            later = [j for j in self._story.revisers(k) if j not in draft.shown]
            if len(later) > MOST_REVISERS:
                return False
            shown |= {j: self._words(j, self._statement_tokens()) for j in later}
        return draft.add(draft.bundle(shown), "the user's words", ceiling)

    def _statement_tokens(self) -> float:
        return max(100, FADED_SHARE * self._room / 2)

    def _statements(self, older: list[int]) -> list[int]:
        """Of these, the messages that state something, and that were not said again later."""
        newest = {self._story.groups[k].words: k for k in self._story.requests}
        return [
            k for k in older if newest[self._story.groups[k].words] == k and self._turns[k].states
        ]

    def _keep_rules(self) -> None:
        """The user's next statement after the task, and rules older than their newest words."""
        story, turns = self._story, self._turns
        spoken = accumulate(turns[k].tokens for k in reversed(story.requests))
        newest = sum(tokens <= WORDS_SHARE * self._room for tokens in spoken)
        stated = self._statements(list(reversed(story.requests))[newest:])
        ceiling = self._ceiling(RULES_SHARE, min(200, self._room // 6))
        tasks = [k for k, reason in self._draft.reasons.items() if reason == "original task"]
        for k in (j for task in tasks for j in story.next_requests(task, 1) if j in stated):
            self._keep_words(k, 60, ceiling, is_unbroken=False)
        self._keep_by_worth([k for k in stated if turns[k].rules], ceiling)

    def _keep_statements(self, older: list[int]) -> None:
        """Preferences and facts about the user, then their newest other statements."""
        ceiling, stated = self._ceiling(STATEMENTS_SHARE, 200), self._statements(older)
        self._keep_by_worth([k for k in stated[:MOST_RANKED] if self._turns[k].stands], ceiling)
        self._keep_unbroken(stated, self._statement_tokens(), ceiling)

    def _keep_by_worth(self, requests: list[int], ceiling: float) -> None:
        """Show the messages that admission ranks highest. A long one is cut down to its rules."""
        misses = 0
        for k in sorted(requests, key=lambda k: -self._turns[k].worth):
            tokens = min(self._statement_tokens(), 3 * self._meter.count(self._turns[k].rules) + 60)
            if not self._keep_words(k, tokens, ceiling, is_unbroken=False):
                misses += 1
            if misses > PATIENCE:
                return

    def _keep_unbroken(self, requests: list[int], tokens: float, ceiling: float) -> bool:
        """Show these messages in turn, until one does not fit. Say whether all did."""
        fits = (
            self._keep_words(k, tokens, ceiling, True) or k in self._draft.shown for k in requests
        )
        return all(fits)

    def _keep_older_words(self, older: list[int], ceiling: float) -> None:
        """The user's other statements, then their questions and repeats."""
        if self._keep_unbroken(self._statements(older), self._statement_tokens(), ceiling):
            self._keep_unbroken(older, TASK_SHARE * self._room, ceiling)

    # What was done.

    def _list_changes(self) -> list[Line]:
        """Each tool's last change to each thing, and the newest failures. Return the rest."""
        seen, last, earlier = set(), list[Line](), list[Line]()
        for k, ghost in self._story.calls:
            if ghost.kind == "change":
                (earlier if ghost.head in seen else last).append((k, ghost))
                seen.add(ghost.head)
        by_shell = [line for line in last if line[1].is_shell]  # less sure to have changed anything
        self._list((line for line in last if not line[1].is_shell), self._ceiling(CHANGES_SHARE))
        self._list(by_shell, self._ceiling(SHELL_CHANGES_SHARE, 100))
        recent = takewhile(lambda line: line[0] > self._story.last - REUSE_GROUPS, self._reads())
        self._list(islice((line for line in recent if line[1].shows_trouble), 2), self._extra())
        rest = sorted(earlier + by_shell, key=lambda line: -line[0])
        self._list(rest, self._ceiling(by_scale(self._room, REPEATS_SHARE)))
        return rest

    def _list(self, lines: Iterable[Line], ceiling: float) -> None:
        for line in lines:
            if not self._draft.add_line(line, ceiling):
                return

    def _reads(self) -> Iterator[Line]:
        """The calls that changed nothing, newest first and each once."""
        seen = set()
        for k, ghost in self._story.calls:
            if ghost.kind != "change" and ghost.topic not in seen:
                seen.add(ghost.topic)
                yield k, ghost

    def _lengthen_quotes(self, ceiling: float) -> None:
        draft = self._draft
        for k in sorted(draft.lines.keys() - draft.shown.keys(), reverse=True):
            for ghost in draft.lines[k]:
                if ghost.kind == "quote" and not draft.lengthen(ghost, ceiling):
                    return

    def _remarks(self) -> Iterator[Line]:
        """What the model said as it worked, newest first: it is where it says what it found."""
        for k in range(self._tail - 1, -1, -1):
            if self._story.groups[k].role == "model" and not self._story.groups[k].is_reply:
                ghosts = self._turns[k].ghosts
                yield from ((k, g) for g in ghosts if g.kind == "quote" and len(g.source) > 120)

    # The work in hand.

    def _keep_exchange(self) -> None:
        """What the user's newest message answers."""
        k = self._story.spoken_before(self._story.last)
        if k >= 0 and self._story.groups[self._story.last].role == "user":
            tokens = min(EXCHANGE_SHARE * self._room, self._limit - self._draft.used - 20)
            if tokens > 40:
                self._draft.show(k, self._turns[k].within(int(tokens)), "recent", self._limit)

    def _extend_tail(self, ceiling: float) -> None:
        """The newest messages, with none left out. An oversized result fades before the rest."""
        draft, faded = self._draft, int(max(150, FADED_SHARE * self._room))
        for k in range(self._tail - 1, -1, -1):
            turn = self._turns[k]
            is_output = not (turn.group.is_reply or turn.group.role == "user" or turn.holds_file)
            most = self._room * (OUTPUT_SHARE if is_output else OVERSIZED_SHARE)
            is_oversized = turn.tokens > max(most, NEVER_OVERSIZED_TOKENS)
            if turn.group.stored:
                return
            if not draft.show(
                k, turn.within(faded) if is_oversized else turn.whole, "recent", ceiling
            ):
                left = int(ceiling - draft.used) - MESSAGE_TOKENS
                if ceiling == self._limit and left > max(150, faded / 2):
                    draft.show(k, turn.within(left), "recent", ceiling)
                return
            self._tail = k

    def _keep_files(self, texts: list[_FileText]) -> list[int]:
        """Show each text with the changes made to it. Return those too long even alone."""
        draft, too_long = self._draft, []
        for k, changes, _ in texts:
            shown = {j: self._turns[j].current for j in changes if j not in draft.shown}
            if not draft.shows(k, self._turns[k].current):
                shown[k] = self._turns[k].current
            is_shown = not shown or draft.add(draft.bundle(shown), "file in hand", self._limit)
            if not is_shown and shown.keys() == {k}:
                too_long.append(k)
        return too_long

    def _excerpt_file(self, too_long: list[int]) -> None:
        if too_long and (left := self._limit - self._draft.used - 30) > 300:
            k = too_long[0]
            self._draft.show(k, self._turns[k].within(left), "file in hand", self._limit)

    def _file_texts(self) -> list[_FileText]:
        """The groups that hold a file's text, by deadline, each with the changes made to it."""
        changes: dict[str, list[Line]] = {}
        found, reads, oldest = [], set(), self._story.last - HAND_GROUPS
        for k, ghost in takewhile(lambda line: line[0] > oldest, self._story.calls):
            if ghost.failed or not ghost.files:
                continue
            later = [
                line
                for name in sorted(self._story.aliases(ghost))
                for line in changes.get(name, ())
            ]
            if ghost.head not in reads and not any(change.replaces_file for _, change in later):
                needed = [j for j, change in later if change.alters(ghost.file_text)]
                seen = self._story.last_seen(k, ghost)
                if later or ghost.has_changed or seen > self._story.last - READ_GROUPS:
                    seen += _written_lifetime(self._turns[k]) if ghost.has_changed else 0
                    found.append((seen, _FileText(k, needed, self._is_hot(k, ghost))))
            if ghost.has_changed:
                for name in ghost.files:
                    changes.setdefault(name, []).append((k, ghost))
            else:
                reads.add(ghost.head)
        return [text for _, text in sorted(found, reverse=True)]

    def _is_hot(self, k: int, ghost: Ghost) -> bool:
        last = self._story.last
        return last - self._story.touched(ghost) < HOT_GROUPS and last - k < HOT_TEXT_GROUPS

    def _keep_reused(self, reused: Sequence[int]) -> None:
        ceiling = self._extra()
        for k in reused:
            if not (self._story.outdates(self._turns[k]) or self._story.groups[k].words):
                self._draft.show(k, self._turns[k].whole, "reused lately", ceiling)

    # What was found.

    def _list_values(self, values: Sequence[list[Home]], ceiling: float) -> None:
        draft, visible, misses = self._draft, self._visible_values(), 0
        listed = (line for line in reversed(self._story.calls) if draft.is_listed(line))
        by_file = {ghost.one_file: (k, ghost) for k, ghost in listed}
        for homes in values:
            value = homes[0].fact.value
            if value in visible and not IS_SLIGHT(value):
                continue
            home = self._cheapest(homes, by_file)
            if home is None:
                continue
            k, ghost, fact = home
            if draft.add_fact(k, ghost, fact, ceiling):
                visible.update(ghost.in_head, _values_shown_with(fact))
                by_file.setdefault(ghost.one_file, (k, ghost))
            elif (misses := misses + 1) > PATIENCE:
                return

    def _cheapest(self, homes: list[Home], by_file: Mapping[str, Line]) -> Home | None:
        """A place for a value, on a line that is there already if it can be.

        The names seen in one file share one line, whichever call showed them.
        """
        draft = self._draft
        if not homes[0].ghost.may_show(homes[0].fact):
            return None
        for k, ghost, fact in homes:
            if draft.is_listed((k, ghost)):
                return None if fact in draft.lines[k][ghost] else Home(k, ghost, fact)
            is_in_file = fact.text and not (ghost.is_shell and fact not in ghost.found)
            if fact.is_bare and is_in_file and ghost.one_file and ghost.one_file in by_file:
                return Home(*by_file[ghost.one_file], Fact(fact.value, "", fact.value))
        return next((home for home in homes if home.group not in draft.shown), None)

    def _visible_values(self) -> set[str]:
        visible: set[str] = set()
        for k, entries in self._draft.shown.items():
            values = self._turns[k].values
            if any(entry.cut for entry in entries):
                text = "\n".join(part.text for entry in entries for part in entry.parts)
                values = {value for value in values if value in text}
            visible |= values
        for k, ghosts in self._draft.lines.items():
            for ghost, facts in ghosts.items() if k not in self._draft.shown else ():
                visible.update(ghost.in_head, *map(_values_shown_with, facts))
        return visible


def _rough_tokens(values: Sequence[list[Home]]) -> int:
    """About what listing these would take. Values that were merely mentioned claim little."""
    tokens = sum(2 if homes[0].ghost.kind == "mention" else 10 for homes in values)
    return tokens + 30 if tokens else 0


def _values_shown_with(fact: Fact) -> list[str]:
    return [fact.value, *re.split(r", |[\[\]]", f"{fact.text}, {fact.record}")]
