"""The tiers that keep what was said and done. Each adds to a draft until it meets the ceiling."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import chain, islice, takewhile

import memory_fit_tuning as tuning
from memory_fit_asked import Match, quotes_for
from memory_fit_draft import Draft
from memory_fit_excerpts import Focus
from memory_fit_ghosts import Quote
from memory_fit_history import History, Line
from memory_fit_prose import has_list, runs_of
from memory_fit_words import shape_of
from memory_messages import MESSAGE_TOKENS, Entry, size
from memory_ranking import matching_spans

__all__: list[str] = []  # for the library's own use


def add_each(additions: Iterable[bool]) -> None:
    """Go through a tier's attempts, and give up once many have not fitted."""
    misses = (added for added in additions if not added)
    next(islice(misses, tuning.PATIENCE, None), None)


def add_until_full(additions: Iterable[bool]) -> None:
    """Stop at the first attempt that does not fit, so that nothing outlives something newer."""
    all(additions)


def add_lines(draft: Draft, lines: Iterable[Line]) -> None:
    add_until_full(draft.add_line(k, ghost) for k, ghost in lines)


# ---- The user's words --------------------------------------------------------------------------


def _words(draft: Draft, k: int, tokens: float, focus: Focus | None = None) -> list[Entry]:
    """A user's message in about `tokens`, or their words with the results beside them cut."""
    digest = draft.history.digests[k]
    if digest.group.role != "user":
        tokens = min(tokens, draft.meter.count(digest.group.words)) + digest.capped_tokens(0)
        tokens += tuning.LINE_TOKENS
    return digest.within(tokens, focus)


def _show_words(draft: Draft, k: int, tokens: float) -> bool:
    return draft.show(k, _words(draft, k, tokens))


def _show_statement(draft: Draft, k: int, tokens: float, focus: Focus | None = None) -> bool:
    """Show an old message of the user's, with the later ones that may revise it."""
    history, shown = draft.history, {k: _words(draft, k, tokens, focus)}
    waiting = [k] if k not in draft.shown and history.words(k).states else []
    for earlier in islice(waiting, tuning.MOST_FOLLOWED):  # a reviser may have its own
        for later in history.revisers(earlier):
            if later not in draft.shown and later not in shown:
                shown[later] = _words(draft, later, draft.tokens(tuning.STATEMENT))
                waiting.append(later)
    return draft.add(shown)


def keep_tasks(draft: Draft) -> None:
    """The first request, past any greeting, and the newest that is more than a "go on"."""
    history = draft.history
    requests = [k for k in history.requests if history.groups[k].role == "user"]

    def is_task(k: int) -> bool:
        return len(history.words(k).terms) > tuning.BARE_TERMS

    first = list(islice(filter(is_task, requests[:3]), 1)) or requests[:1]
    for k in (*islice(filter(is_task, reversed(requests)), 1), *first):
        if not draft.show(k, history.digests[k].within(draft.tokens(tuning.TASK))):
            draft.show(k, history.digests[k].within(draft.tokens(tuning.STATEMENT) / 2))
    for k in filter(draft.shown.__contains__, first):
        draft.reasons[k] = "original task"
        for later in history.revisers(k)[:1]:
            _show_words(draft, later, draft.tokens(tuning.STATEMENT))


def keep_newest_words(draft: Draft) -> None:
    """The user's messages, newest first, while their own tokens fit in their share."""
    history, left, is_unbroken = draft.history, draft.tokens(tuning.NEWEST_WORDS), True
    for k in history.distinct_requests:
        words = history.words(k)
        if len(words.text) < tuning.BARE_CHARS and not is_unbroken:
            continue  # "ok" says nothing alone
        tokens = len(words.text) // tuning.CHARS_PER_TOKEN
        show = _show_words if is_unbroken else _show_statement
        if tokens <= left and show(draft, k, math.inf):
            left -= tokens + MESSAGE_TOKENS * (len(words.text) >= tuning.BARE_CHARS)
        elif is_unbroken and words.states:
            is_long = tokens > left > draft.tokens(tuning.STATEMENT)
            is_unbroken = is_long and _show_words(draft, k, draft.tokens(tuning.STATEMENT))


def keep_rules(draft: Draft) -> None:
    """Standing rules, as admission ranks them. A long message is cut down to its rules."""
    _by_worth(draft, [k for k in _missing(draft) if draft.history.words(k).rules])


def _missing(draft: Draft) -> list[int]:
    return [k for k in draft.history.distinct_requests if k not in draft.shown]


def _by_worth(draft: Draft, requests: list[int]) -> None:
    requests.sort(key=lambda k: -draft.history.words(k).worth)
    add_each(_show_statement(draft, k, draft.tokens(tuning.STATEMENT)) for k in requests)


def keep_older_words(draft: Draft) -> None:
    """Preferences and facts about the user, then their other statements, then their questions."""
    history, tokens = draft.history, draft.tokens(tuning.STATEMENT)
    missing = _missing(draft)
    _by_worth(draft, [k for k in missing[: tuning.MOST_RANKED] if history.words(k).is_personal])
    stated = (k for k in missing if history.words(k).states)
    add_until_full(_show_words(draft, k, tokens) for k in chain(stated, missing))


def keep_words_whole(draft: Draft) -> None:
    """All that the user said, uncut."""
    keep_older_words(draft)
    shown = [k for k in draft.history.distinct_requests if k in draft.shown]
    add_each(_show_words(draft, k, math.inf) for k in shown)


def keep_repeats(draft: Draft) -> None:
    """Messages that were taken for scheduled ones. Their numbers may matter after all."""
    history = draft.history
    newest = {history.words(k).text: k for k in history.requests}
    add_until_full(_show_words(draft, k, math.inf) for k in sorted(newest.values(), reverse=True))


# ---- What the newest request asks about --------------------------------------------------------


def keep_asked(draft: Draft) -> None:
    """All the matches for a request that is yet to be answered, or else the best."""
    history, asked = draft.history, draft.asked
    is_under_way = history.groups[history.last].role != "user"
    matches = asked.urgent if is_under_way else asked.matches
    add_each(_show_match(draft, match, rank) for rank, match in enumerate(matches))


def repeat_matches(draft: Draft, matches: Sequence[Match]) -> None:
    """Fill an empty draft with the matches that can be repeated, each under its request."""
    add_each(_repeat(draft, match, rank) for rank, match in enumerate(matches))


def _repeat(draft: Draft, match: Match, rank: int) -> bool:
    opener = draft.history.openers[match.group]
    is_quote = match.passage.voice == "reply" and opener >= 0
    if not (is_quote or draft.history.can_repeat(match.group)):
        return True
    if opener != match.group and not _show_statement(draft, opener, draft.tokens(tuning.STATEMENT)):
        return False
    return _show_match(draft, match, rank)


def _show_match(draft: Draft, match: Match, rank: int) -> bool:
    k, digest = match.group, draft.history.digests[match.group]
    focus, tokens = partial(matching_spans, draft.asked.query), draft.tokens(tuning.MATCH)
    if match.passage.voice == "person":
        return _show_statement(draft, k, tokens, focus)
    if match.passage.voice == "reply":
        if digest.is_plain_reply and digest.tokens <= tokens:
            return draft.show(k, digest.whole)
        return draft.add({}, quotes_for(match, digest))
    if rank >= draft.asked.urgency or draft.history.is_outdated(k):
        return True  # it can be fetched again
    return draft.show(k, digest.within(draft.tokens(tuning.MATCHED_OUTPUT), focus))


# ---- What the model concluded ------------------------------------------------------------------


def keep_plans_and_reports(draft: Draft) -> None:
    """Each tool's newest plan, and results that cannot be fetched again."""
    history, seen = draft.history, set()
    for k, action in history.actions:
        key = (action.intent.topic, action.source if action.kind == "keep" else "")
        is_plan = action.kind == "latest" and not action.outcome.failed
        if (is_plan or action.kind == "keep") and key not in seen:
            seen.add(key)
            if not _show_result(draft, k):
                draft.add_line(k, action)


def _show_result(draft: Draft, k: int) -> bool:
    digest = draft.history.digests[k]
    tokens = min(draft.free - tuning.LINE_TOKENS, draft.tokens(tuning.RESULT))
    if size(digest.current) <= tokens:
        return draft.show(k, digest.current)
    return tokens >= tuning.LEAST_RESULT and draft.show(k, digest.within(tokens))


def keep_approved_plan(draft: Draft) -> None:
    """The last list of the model's that the user said yes to."""
    history = draft.history
    for request in reversed(history.requests):
        k = history.spoken_before(request)
        is_answered = k >= 0 and history.words(request).agrees
        if is_answered and (plan := list(filter(has_list, history.digests[k].quotes))):
            draft.add({}, [(k, quote) for quote in plan])
            return


def keep_conclusions(draft: Draft) -> None:
    """The model's paragraphs. They fade by Ebbinghaus's curve, each from its own worth."""
    half_life = draft.tokens(tuning.HALF_LIFE) * tuning.CHARS_PER_TOKEN
    add_each(draft.add({}, lines) for lines in _by_strength(draft.history, half_life))


def _by_strength(history: History, half_life: float) -> Iterator[list[Line]]:
    """Strongest first. It reads back only as far as it must, since the older are the weaker."""
    waiting: list[tuple[float, int, list[Line]]] = []  # a heap
    age, most = 0, tuning.REPLY_WORTH * tuning.CONCLUSION_WORTH
    for k, run in _distinct_runs(history):
        retention, digest = 0.5 ** (age / half_life), history.digests[k]
        while waiting and -waiting[0][0] >= retention * most:
            yield heappop(waiting)[-1]
        opening = digest.quotes[:1] if digest.group.is_reply else []  # it names the subject
        lines: list[Line] = [(k, quote) for quote in (*opening, *run)]
        heappush(waiting, (-retention * max(quote.worth for quote in run), age, lines))
        age += sum(len(quote.line()) for quote in run)
    yield from (lines for *_, lines in sorted(waiting))


def _distinct_runs(history: History) -> Iterator[tuple[int, list[Quote]]]:
    """The model's paragraphs, newest first, without what it said again later."""
    seen, shapes = set(), Counter[str]()
    for k in takewhile(lambda k: history.openers[k] >= 0, range(history.last, -1, -1)):
        for run in reversed(runs_of(history.digests[k].quotes)):
            text = "".join(quote.line() for quote in run)
            shapes[shape := shape_of(text)] += 1
            if text not in seen and shapes[shape] <= tuning.MOST_ALIKE:
                seen.add(text)
                yield k, run


# ---- What was done -----------------------------------------------------------------------------


def list_changes(draft: Draft) -> None:
    """Each tool's last change to each thing."""
    changes = draft.history.newest("change")
    add_lines(draft, ((k, action) for k, action in changes if not action.intent.command))


def list_commands(draft: Draft) -> None:
    """Jobs that may still run, the last runs of the checks, and commands that changed things."""
    history = draft.history
    started = ((k, action) for k, action in history.actions if action.outcome.status == "started")
    add_lines(draft, islice(started, tuning.MOST_RUNS))
    add_lines(draft, islice(history.newest("check"), tuning.MOST_RUNS))
    add_lines(draft, history.newest("change"))


def list_details(draft: Draft) -> None:
    """What each listed edit changed, newest first."""
    listed = ((k, action) for k, action in draft.history.actions if draft.has(k, action))
    edits = ((k, action.detail) for k, action in listed if action.has_changed)
    add_lines(draft, ((k, detail) for k, detail in edits if detail.line()))


def list_earlier_changes(draft: Draft) -> None:
    """Every other change, newest first, and what it changed."""
    list_details(draft)
    add_lines(draft, (line for line in draft.history.actions if line[1].kind == "change"))
    list_details(draft)


def list_reads(draft: Draft) -> None:
    """What was looked at, and then the bookkeeping."""
    reads = (line for line in draft.history.newest("read", "check") if not line[1].is_recall)
    add_lines(draft, chain(reads, draft.history.newest("chore")))
