"""Replay a log through `fit` and its rivals, and measure what each prompt shows and costs.

Only calls whose history exceeds the budget count.

said     the user's newest messages, as many as fit in 15% of the room, shown word for word
told     the model's paragraphs of over 100 characters, from all the history, shown word for word
acted    the newest 30 changes (tool and target), shown with their outcome. Any call that names a
         file or an id counts, unless it is named as a read: `fit` has no say in that
quoted   text that the next edit replaces, shown word for word, if it stood earlier
kept     arguments of the next call that stood earlier, and not in the system prompt, and are shown
intact   the same, but only in an unaltered message
bill     input cost against sending everything, at `CACHED_PRICE` and `FRESH_PRICE`
prefix   history tokens that repeat the previous call's opening, which a provider can cache
saved    tokens not sent, as a share of the whole history
faults   calls that are over budget, break a call from its result, or lack a user or system message

These measure what is in the prompt, not whether the agent then succeeds.
"""

from __future__ import annotations

import random
import re
import time
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, islice, takewhile
from typing import Any, NamedTuple

from memory_context import MemoryContext
from memory_engine import estimate_tokens
from memory_fit_calls import Action, actions_in
from memory_logs_files import History, tool_call
from memory_messages import Message, common_length, edited, parsed
from memory_messages import size as tokens_in
from memory_messages_formats import read
from memory_messages_groups import Group, Meter, regroup

__all__: list[str] = []  # for the library's own use


# ---- The sizes and texts of a log's messages ----------------------------------------------------

Fit = Callable[[History], History]
Count = Callable[[str], int]

count_once = lru_cache(1 << 14)(estimate_tokens)  # a replay meets the same texts at every call
_MEDIA_TOKENS = 1000


class Reader:
    """Reads each message object once. It holds on to the objects, so their ids stay unique."""

    def __init__(self, count: Count = count_once) -> None:
        self.meter = Meter(count, _MEDIA_TOKENS)
        self._seen: dict[int, tuple[Any, Message]] = {}
        self._texts: dict[int, str] = {}
        self._history, self._messages, self._groups = History(), list[Message](), list[Group]()

    def __call__(self, raw: dict[str, Any]) -> Message:
        if id(raw) not in self._seen:
            message = read(raw)
            message.tokens = self.meter.weigh(message)
            self._seen[id(raw)] = (raw, message)
        return self._seen[id(raw)][1]

    def text(self, raw: dict[str, Any]) -> str:
        if id(raw) not in self._texts:
            self._texts[id(raw)] = _text(self(raw))
        return self._texts[id(raw)]

    def size(self, history: Iterable[dict[str, Any]]) -> int:
        return sum(self(raw).tokens for raw in history)

    def system_size(self, history: History) -> int:
        """What the messages and the parts that can never be trimmed take."""
        messages = [self(raw) for raw in history]
        system = sum(message.tokens for message in messages if message.role == "system")
        lasting = (m.lasting for m in messages if m.lasting and m.role != "system")
        return system + sum(map(self.meter.price, lasting))

    def groups(self, history: History) -> list[Group]:
        """Only what differs from the last history given is grouped again."""
        same, self._history = common_length(self._history, history), []
        self._messages[same:] = map(self, history[same:])
        regroup(self._groups, self._messages, same, self.meter)
        self._history = list(history)
        return [group for group in self._groups if group.given]


def is_call_point(group: Group, following: Group | None) -> bool:
    is_unanswered = group.is_reply or (group.waiting and group.last.role == "model")
    return not is_unanswered and (following is None or following.role == "model")


def system_before(groups: list[Group], stop: int) -> list[Group]:
    return [group for group in groups if group.role == "system" and group.start < stop]


def size(history: History) -> int:
    return Reader().size(history)


def system_size(history: History) -> int:
    return Reader().system_size(history)


def leaves(value: Any) -> Iterator[str]:
    if isinstance(value, (dict, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from leaves(inner)
    elif value is not None and not isinstance(value, bool):
        yield str(value).strip()


def _arguments(message: Message) -> Iterator[str]:
    for part in message.parts:
        if part.kind == "arguments":
            data = parsed(part.text)
            yield from leaves(part.text if data is None else data)


def _text(message: Message) -> str:
    return "\n".join(filter(None, [message.text("said", "result"), *_arguments(message)]))


def text_of(raw: dict[str, Any], tool_names: bool = False) -> str:
    message = read(raw)
    return "".join(f"{call.name}: " for call in message.calls if tool_names) + _text(message)


def prompt_text(raw: dict[str, Any]) -> tuple[str, str]:
    """Who a message is from, and all of it that a model reads."""
    message, lines = read(raw), []
    names = {call.name for call in message.calls}
    for part in message.parts:
        if part.kind == "media" or (part.hidden_tokens and not part.text):
            lines.append("(media)" if part.kind == "media" else "(encrypted)")
        elif part.kind in ("reasoning", "sealed", "thinking"):
            lines.append(f"(reasoning) {part.text}")
        elif part.kind == "result" and len(message.results) > 1:
            lines.append(f"(result {part.link + 1}) {part.text}" if part.link >= 0 else part.text)
        elif part.kind == "arguments" and lines:
            lines[-1] += f" {part.text}"
        else:
            lines.append(
                f"(call) {part.text}" if part.kind == "fixed" and part.text in names else part.text
            )
    return message.who, "\n".join(filter(None, [*lines, message.transient_text]))


# ---- The measures -------------------------------------------------------------------------------

CACHED_PRICE = 0.05  # as on Claude Opus and Sonnet 5.5, where a plain input token costs 1
FRESH_PRICE = 1.25  # of one that is written to the cache
SAYS_FAILED = re.compile(r"error|fail|could not|not found|refused", re.IGNORECASE).search
_VERDICT_CHARS = 25  # of a result, in which it says so
_IS_WORD = re.compile(r"\w").search


class Change(NamedTuple):
    tool: str
    target: tuple[str, ...]  # its ids, or its file without the directory
    failed: bool
    ref: int  # the index of its result


@dataclass(frozen=True)
class Call:
    """A model call, and what it would want to be shown."""

    at: int  # the model is shown the messages before this index
    tokens: int  # in that whole history
    needed: list[str] = field(default_factory=list)
    quoted: list[str] = field(default_factory=list)  # without layout
    requests: list[str] = field(default_factory=list)  # newest first
    changes: list[Change] = field(default_factory=list)
    paragraphs: list[str] = field(default_factory=list)  # the model's, without layout


def without_layout(text: str) -> str:
    """A file's text without white space, or the line numbers that a viewer adds."""
    return "".join(re.sub(r"(?m)^ *\d+[\t→]", "", text).split())


def contains(text: str, value: str, end: int | None = None) -> bool:
    """Whether the value stands there as a whole word."""
    at = text.find(value, 0, end)
    while at >= 0:
        if not _IS_WORD(text[max(0, at - 1) : at] + text[at + len(value) : at + len(value) + 1]):
            return True
        at = text.find(value, at + 1, end)
    return False


def _said(call: Call, shown: str, room: float, count: Count) -> Iterator[bool]:
    for words in call.requests:
        if len(words) < 20 * room and (tokens := 4 + count(words)) <= room:
            room -= tokens
            yield words in shown


def _acted(change: Change, lines: Sequence[str], results: Container[object]) -> bool:
    """Whether its result is there, whole or not, or a line gives its outcome."""
    about = (
        x for x in lines if f"{change.tool}(" in x and all(name in x for name in change.target)
    )
    outcomes = (line.partition(") -> ")[2] for line in about)
    openings = (outcome[:10] + outcome.partition('"')[2][:_VERDICT_CHARS] for outcome in outcomes)
    return change.ref in results or any(bool(SAYS_FAILED(x)) == change.failed for x in openings)


def _results_in(seen: Reader, history: History, view: History) -> set[int]:
    """The indexes of the results that are sent. An edited one is known by its ids."""
    places = {id(raw): index for index, raw in enumerate(history)}
    found, at = set[int](), len(history)
    for raw in reversed(view):
        ids = [result.id for result in seen(raw).results]
        same = (k for k in range(at - 1, -1, -1) if [r.id for r in seen(history[k]).results] == ids)
        at = places.get(id(raw), next(same, at) if ids else at)
        found.add(at)
    return found


def judge(
    seen: Reader, call: Call, history: History, view: History, max_tokens: int
) -> Counter[str]:
    """For each measure, how many things the call wanted, and how many of them it was shown."""
    sent = [raw for raw in view if seen(raw).role != "system"]
    room = max_tokens - seen.size(view) + seen.size(sent)
    shown, given = "\n".join(map(seen.text, sent)), set(map(id, history))
    intact = "\n".join(seen.text(raw) for raw in sent if id(raw) in given)
    dense, results = without_layout(shown), _results_in(seen, history, sent)
    lines = [line for line in shown.splitlines() if ") -> " in line]
    found = {
        "said": list(_said(call, shown, 0.15 * room, seen.meter.count)),
        "acted": [_acted(change, lines, results) for change in call.changes],
        "told": [text in dense for text in call.paragraphs],
        "quoted": [text in dense for text in call.quoted],
        "kept": [contains(shown, value) for value in call.needed],
        "intact": [contains(intact, value) for value in call.needed],
    }
    counts = Counter({name: sum(results) for name, results in found.items()})
    counts.update({f"all {name}": len(results) for name, results in found.items()})
    return counts


def spent(
    seen: Reader, view: History, previous: History, tokens: int, tokens_before: int
) -> dict[str, int]:
    """What a call costs, and would cost with all of its `tokens` sent."""
    sent, system = seen.size(view), seen.size(raw for raw in view if seen(raw).role == "system")
    same = takewhile(lambda pair: pair[0] == pair[1], zip(previous, view))
    cached = seen.size(raw for raw, _ in same)
    return {
        "cached": cached,
        "all cached": tokens_before,
        "prefix": max(0, cached - system),
        "all prefix": sent - system,
        "saved": tokens - sent,
        "all saved": tokens,
    }


def bill(n: Counter[str], cached_price: float) -> float:
    """What the counted calls cost, against sending everything."""

    def cost(tokens: int, cached: int) -> float:
        return cached_price * cached + FRESH_PRICE * (tokens - cached)

    return cost(n["all saved"] - n["saved"], n["cached"]) / cost(n["all saved"], n["all cached"])


# ---- A log's model calls, and what each would want to be shown ----------------------------------

_IS_READ = re.compile(
    r"get|list|read|search|find|view|show|look|fetch|grep|glob|query|check|calculate|recall|todo"
    r"|task",
    re.IGNORECASE,
).match
_IS_TARGET = re.compile(r"(?:path|file|id)$", re.IGNORECASE).search
_PROSE = 8  # an argument of more words than this, on one line, is the model's own prose
_LEAST_PARAGRAPH = 100  # characters


def _used(calls: Iterable[Action]) -> Iterator[str]:
    """Short arguments whole; from commands and code, the identifiers."""
    for argument in leaves([call.arguments for call in calls]):
        words = argument.split()
        if len(words) == 1 or (len(argument) <= 40 and re.fullmatch(r"[\w ',-]+", argument)):
            yield argument
        elif len(words) <= _PROSE or re.search(r"[;{}|&=/]", argument):
            names = re.findall(r"[\w/][\w./@-]*\w", argument)
            yield from (name for name in names if re.search(r"[\d_/.]|[a-z][A-Z]", name))


def _changes(call: Action, answer: Message) -> Iterator[Change]:
    """What a call changed, by rules that share nothing with those of `fit`."""
    tool, given = call.tool, call.arguments
    if _IS_READ(tool.rpartition("__")[2]) or _IS_READ(str(given.get("command"))):
        return
    patched = re.findall(r"\*\*\* \w+ File: ([^\s\\]+)", "\n".join(leaves(dict(given))))
    named = [value for key, value in given.items() if _IS_TARGET(key) and isinstance(value, str)]
    is_flagged = len(answer.results) == 1 and answer.results[0].failed
    failed = bool(is_flagged or SAYS_FAILED(call.output[:_VERDICT_CHARS]))
    for names in filter(None, [[path] for path in patched] or [named]):
        yield Change(tool, tuple(name.rpartition("/")[2] for name in names), failed, call.ref)


def _replaced(call: Action) -> list[str]:
    """The texts that an edit must quote: its arguments for those, or each hunk of its patch."""
    patches = (text for text in leaves(dict(call.arguments)) if "*** Update File:" in text)
    hunks = (hunk for patch in patches for hunk in re.split(r"(?m)^(?:@@|\*\*\*).*", patch)[1:])
    lists = (given for given in call.arguments.values() if isinstance(given, list))
    edits = [call.arguments, *(edit for given in lists for edit in given if isinstance(edit, dict))]
    old = [
        v for edit in edits for k, v in edit.items() if k.startswith("old") and isinstance(v, str)
    ]
    return old + ["\n".join(re.findall(r"(?m)^[- ](.*)", hunk)) for hunk in hunks]


class Replay:
    """One conversation, and every point at which the model was called or would be next."""

    def __init__(self, log: History, count: Count = count_once) -> None:
        self.log, self.count, self._seen = log, count, Reader(count)
        self._wants: dict[int, tuple[list[str], list[str]]] = {}
        self._groups = groups = self._seen.groups(log)
        self.system_tokens = self._seen.system_size(log)
        totals = accumulate(tokens_in(group.given) for group in groups)
        pairs = zip(groups, [*groups[1:], None], totals)
        self.points = {g.stop: total for g, after, total in pairs if is_call_point(g, after)}

    def calls(self, only: Container[int]) -> Iterator[Call]:
        """The calls at these points, with what each would want to be shown."""
        requests: dict[str, None] = {}
        changes: dict[tuple[str, tuple[str, ...]], Change] = {}
        told: list[str] = []
        for k, group in enumerate([*self._groups, None]):
            made = self._made[k] if group else []
            if k and (at := self._groups[k - 1].stop) in self.points and at in only:
                newest = list(islice(reversed(requests), 1000))
                changed = list(islice(reversed(changes.values()), 30))
                if k not in self._wants:
                    self._wants[k] = self._wanted(k)
                yield Call(at, self.points[at], *self._wants[k], newest, changed, list(told))
            if group and len(words := group.words.strip()) >= 20:
                requests.pop(words, None)
                requests[words] = None
            for change in (c for call in made for c in _changes(call, self._result(call))):
                changes.pop(change[:2], None)
                changes[change[:2]] = change
            said = group.text("said", role="model").split("\n\n") if group else []
            told += [without_layout(text) for text in said if len(text) > _LEAST_PARAGRAPH]

    def _result(self, call: Action) -> Message:
        return self._seen(self.log[call.ref])

    @cached_property
    def _made(self) -> list[list[Action]]:
        return [list(actions_in(group, {})) for group in self._groups]

    @cached_property
    def _texts(self) -> list[tuple[str, list[int]]]:
        """The whole log as it is and without layout, each with where its groups start."""
        texts = [
            "\n".join([*map(self._seen.text, self.log[g.start : g.stop]), ""]) for g in self._groups
        ]
        versions = (texts, [without_layout(text) for text in texts])
        return [("".join(parts), [0, *accumulate(map(len, parts))]) for parts in versions]

    @cached_property
    def _prompt(self) -> str:
        return "\n".join(group.text("said", role="system") for group in self._groups)

    def _wanted(self, k: int) -> tuple[list[str], list[str]]:
        """Of what the response at group `k` uses and replaces, all that stood before it."""
        made: list[Action] = []
        for j in range(k, len(self._groups)):  # its words and its calls may be separate messages
            if self._groups[j].role != "model":
                break
            made += self._made[j]
            if not self._groups[j].is_reply:
                break
        (past, starts), (dense, dense_starts) = self._texts
        used = sorted({value for value in _used(made) if len(value) > 2})
        needed = [v for v in used if contains(past, v, starts[k]) and not contains(self._prompt, v)]
        old = (without_layout(text) for call in made for text in _replaced(call))
        return needed, [text for text in old if text and dense.find(text, 0, dense_starts[k]) >= 0]

    def counts(
        self, max_tokens: int, fit: Fit, only: Container[int], tick: Callable[[], object] = int
    ) -> Counter[str]:
        """Trim the calls at these points, if they exceed the budget, and count what each shows."""
        n: Counter[str] = Counter()
        before = dict(zip(list(self.points)[1:], self.points))
        seen, previous, last = Reader(self.count), History(), 0
        for call in self.calls(only):
            if (at := before.get(call.at, 0)) != last:  # a cache holds the call before it
                previous = fit(self.log[:at])
            history, started = self.log[: call.at], time.process_time_ns()
            view = fit(history)
            if call.tokens > max_tokens:
                n.update(calls=1, ns=time.process_time_ns() - started)
                n["faults"] += self._is_faulty(seen, call.at, view, max_tokens)
                n.update(judge(seen, call, history, view, max_tokens))
                n.update(spent(seen, view, previous, call.tokens, self.points.get(at, 0)))
                tick()
            previous, last = view, call.at
        return n

    def _is_faulty(self, seen: Reader, stop: int, view: History, max_tokens: int) -> bool:
        try:
            groups = seen.groups(view)
        except ValueError:
            return True
        system = (g for g in system_before(self._groups, stop) if not g.last.is_aside)
        lost = any(self.log[group.start] not in view for group in system)
        dangles = any(g.interrupted and id(view[g.start]) not in self._unanswered for g in groups)
        has_user = any(seen(raw).role == "user" and seen(raw).text("said") for raw in view)
        return lost or dangles or not has_user or seen.size(view) > max_tokens

    @cached_property
    def _unanswered(self) -> set[int]:
        """The ids of messages whose calls have no result in the log itself."""
        return {id(self.log[group.start]) for group in self._groups if group.interrupted}


# A sample holds as many calls as a fixed amount of work allows. Nearly all of it is compactions.
# These are about milliseconds, as measured on the coding logs of docs/results.md.
_SAMPLE_WORK = 40_000
_LEAST_CALLS = 240
_FREED_SHARE = 0.25  # about what a compaction frees, of the room


def _work(chance_of_compaction: float, messages: int, max_tokens: int) -> float:
    return chance_of_compaction * (40 + messages / 20 + max_tokens / 200) + 2 + max_tokens / 3000


def sample(replays: Sequence[Replay], max_tokens: int, is_whole: bool) -> list[set[int]]:
    """For each replay, the points of its calls over the budget: all, or evenly spread stretches."""
    over, compactions, work = [], 0.0, 0.0
    for k, replay in enumerate(replays):
        freed = _FREED_SHARE * max(1, max_tokens - replay.system_tokens)
        for (at, tokens), earlier in zip(replay.points.items(), [0, *replay.points.values()]):
            if tokens > max_tokens:
                over.append((k, at))
                chance = min(1.0, (tokens - earlier) / freed) if earlier > max_tokens else 1.0
                compactions += chance
                work += _work(chance, at, max_tokens)
    share = 1.0
    if work > 1.5 * _SAMPLE_WORK and not is_whole:
        share = max(_SAMPLE_WORK / work, _LEAST_CALLS / len(over))
    stretches = max(6, min(100, round(share * compactions / 5)))  # each opens with a compaction
    chosen: list[set[int]] = [set() for _ in replays]
    for i, (k, at) in enumerate(over):
        place = (i + 0.5) * stretches / len(over) % 1  # within its part of the log
        if abs(place - 0.5) <= share / 2:
            chosen[k].add(at)
    return chosen


# ---- The simple trimmers that `fit` is compared with --------------------------------------------

Trimmer = Callable[[int], Fit]  # from max_tokens to a function that trims
_KEPT_SHARE = 0.6


def _tokens_of(group: Group) -> int:
    return tokens_in(group.given)


def _newest(groups: list[Group], room: float, tokens: Callable[[Group], int] = _tokens_of) -> int:
    """Where the newest whole exchanges that fit in `room` start."""
    start = groups[-1].stop if groups else 0
    for group in reversed(groups):
        room -= 0 if group.role == "system" else tokens(group)
        if room < 0:
            break
        start = group.start
    return start


def _messages_of(groups: Iterable[Group], history: History) -> History:
    return [raw for group in groups for raw in history[group.start : group.stop]]


def window(max_tokens: int, count: Count = count_once) -> Fit:
    """The system messages, then as many of the newest whole exchanges as fit."""
    seen = Reader(count)

    def fit(history: History) -> History:
        groups = seen.groups(history)
        system = _messages_of(system_before(groups, len(history)), history)
        start = _newest(groups, max_tokens - seen.size(system))
        return _messages_of(system_before(groups, start), history) + history[start:]

    return fit


class Stepped:
    """Keeps the first request, and when the budget is full, cuts the rest to 60% of its room.

    It goes through every call of a growing history, also those for which it was not asked.
    """

    def __init__(self, max_tokens: int, count: Count = count_once) -> None:
        self._seen, self._room = Reader(count), max_tokens
        self._fixed, self._rest, self._used, self._done = list[Group](), list[Group](), 0, 0
        self._has_request = False

    def __call__(self, history: History) -> History:
        groups = self._seen.groups(history)
        new = groups[bisect(groups, self._done - 1, key=lambda group: group.start) :]
        for group, following in zip(new, [*new[1:], None]):
            self._add(group)
            if self._used > self._room and is_call_point(group, following):
                self._cut(history)
        self._done = len(history)
        start = self._rest[0].start if self._rest else len(history)
        return _messages_of((g for g in self._fixed if g.start < start), history) + history[start:]

    def _add(self, group: Group) -> None:
        if group.role == "system" or not self._has_request:
            self._fixed.append(group)
            self._room -= tokens_in(group.given)
        else:
            self._rest.append(group)
            self._used += tokens_in(group.given)
        self._has_request |= group.role == "user"

    def _tokens(self, group: Group) -> int:
        return _tokens_of(group)

    def _cut(self, history: History) -> None:
        self._step(self._room)

    def _step(self, room: float) -> None:
        if rest := self._rest:
            newest = max(rest[-1].start, _newest(rest, room, self._tokens))
            start = min(_newest(rest, _KEPT_SHARE * room, self._tokens), newest)
            self._rest = [group for group in rest if group.start >= start]
            self._used = sum(map(self._tokens, self._rest))


class Masking(Stepped):
    """When the budget is full, blanks the oldest tool results until 60% of it is used.

    They stay blank, so the cache holds until it is full again. If blanking leaves over 80%, it also
    cuts as the stepped window does.
    """

    def __init__(self, max_tokens: int, count: Count = count_once) -> None:
        super().__init__(max_tokens, count)
        self._max_tokens = max_tokens
        self._blanked: dict[int, dict[str, Any]] = {}  # by index
        self._saved: Counter[int] = Counter()  # tokens, by the group's start

    def __call__(self, history: History) -> History:
        view = super().__call__(history)
        start = self._rest[0].start if self._rest else len(history)
        rest = [self._blanked.get(i, history[i]) for i in range(start, len(history))]
        return view[: len(view) - len(rest)] + rest

    def _tokens(self, group: Group) -> int:
        return _tokens_of(group) - self._saved[group.start]

    def _cut(self, history: History) -> None:
        for group in self._rest[:-1]:
            if self._room - self._used >= (1 - _KEPT_SHARE) * self._max_tokens:
                break
            for index in range(group.start, group.stop):
                self._blank(group, index, history[index])
        is_small = self._rest and 2 * self._tokens(self._rest[-1]) < 0.8 * self._max_tokens
        room = self._room - (0.2 * self._max_tokens if is_small else 0)
        if self._used > room:
            self._step(room)

    def _blank(self, group: Group, index: int, raw: dict[str, Any]) -> None:
        paths = [part.path for part in self._seen(raw).parts if part.kind == "result" and part.path]
        if paths and index not in self._blanked:
            blank = edited(raw, dict.fromkeys(paths, "[output omitted]"))
            saving = max(0, self._seen(raw).tokens - self._seen(blank).tokens)
            self._blanked[index] = blank if saving else raw
            self._saved[group.start] += saving
            self._used -= saving


def _fitting(max_tokens: int, count: Count = count_once) -> Fit:
    return MemoryContext(max_tokens, count_tokens=count).fit


def _fed_back(max_tokens: int, count: Count = count_once) -> Fit:
    """`messages = context.fit(messages)`: only the last result is carried forward."""
    trim, view, seen = _fitting(max_tokens, count), History(), 0

    def fit(history: History) -> History:
        nonlocal view, seen
        view, seen = trim(view + history[seen:]), len(history)
        return view

    return fit


TRIMMERS: dict[str, Callable[..., Fit]] = {  # `Trimmer`s that also take a `Count`
    "fit": _fitting,
    "fit, fed back": _fed_back,
    "window": window,
    "stepped": Stepped,
    "masking": Masking,
}


def measure(
    runs: Iterable[tuple[History, int]], trimmer: Trimmer, cached_price: float = CACHED_PRICE
) -> dict[str, float | None]:
    """Replay every call of each (log, max_tokens). A share with nothing to count is None."""
    n: Counter[str] = Counter()
    for log, max_tokens in runs:
        replay = Replay(log)
        n.update(replay.counts(max_tokens, trimmer(max_tokens), replay.points))
    names = ("said", "told", "acted", "quoted", "kept", "intact", "prefix", "saved")
    found = {name: n[name] / n[f"all {name}"] if n[f"all {name}"] else None for name in names}
    found["bill"] = bill(n, cached_price) if n["calls"] else None
    counts = {"needed": n["all kept"], "faults": n["faults"], "calls": n["calls"]}
    return {**found, **counts, "ms": n["ns"] / n["calls"] / 1e6 if n["calls"] else None}


# ---- The built-in example -----------------------------------------------------------------------
#
# It has the proportions of real ones: results of very uneven size take most of the tokens, the
# model's calls take most of the rest, and the user pastes a trace.

_ROOT = "/home/dev/work/billing-service"
_FIELDS = "net gross tax discount shipping deposit fee credit balance tip duty surcharge".split()
_OTHERS = "quotes orders carts receipts vouchers payouts reminders ledgers reports audits".split()
_VARIANTS = ("", "_due", "_paid", "_per_line", "_refunded", "_to_date", "_booked", "_in_euros")
_FUNCTION = '''def {module}_{field}(order, rates):
    """The {field} amount of an order, for {module}."""
    lines = [line for line in order.lines if line.kind == "{field}"]
    total = sum(line.quantity * line.unit_price for line in lines)
    return round(total * rates.{module}[order.region], 2)
'''
_TEST = """def test_{module}_{field}_rounds_half_up(rates):
    order = make_order(kind="{field}", quantity=1, unit_price="2.675", region="DE")
    assert {module}_{field}(order, rates) == Decimal("2.68")
"""
_FRAME = '  File "/srv/billing/lib/{0}.py", line {1}, in {0}_total\n    return sum(parts)'
_LOOKED_AT = {
    "invoices": "Invoices round each kind of amount separately, as floats, and then add them up. "
    "That could lose a cent, but only when an order has several kinds.",
    "currency": "Currency conversion is ruled out: the failing orders are all in euros, so their "
    "rate is exactly 1 and nothing in currency.py changes an amount.",
    "taxes": "Found the cause. taxes_tax calls round() on a float, so 2.675 becomes 2.67, while "
    "the payment provider rounds half up and charges 2.68.",
}
_FOLLOW_UPS = [
    (
        "Good. Refunds have the same symptom, so fix them next.",
        "refunds",
        "credit",
        "Refunds had the same float rounding in refunds_credit, and now use to_cents too. Refunds "
        "that were issued before today are still a cent short; I have not touched them.",
    ),
    (
        "Leave the old refunds alone, finance will correct them by hand. Now the statements.",
        "statements",
        "balance",
        "Statements now round the balance with to_cents. Their totals are cached for a day, so "
        "the old figures will show until tomorrow unless the cache is cleared.",
    ),
    (
        "Do the same for the exports, but keep the column order: the bank's importer needs it.",
        "exports",
        "gross",
        "Exports now round the gross amount with to_cents. The columns and their order are as "
        "they were, and only the last digit of some amounts differs.",
    ),
]


class _Session:
    def __init__(self) -> None:
        self.messages: History = []
        self._random = random.Random(0)

    def say(self, role: str, text: str) -> None:
        self.messages.append({"role": role, "content": text})

    def use(self, tool: str, result: str, remark: str | None = None, **arguments: Any) -> None:
        call = tool_call(f"call_{len(self.messages)}", tool, arguments)
        self.messages.append({"role": "assistant", "content": remark, "tool_calls": [call]})
        self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    def search(self, module: str) -> None:
        users = self._random.sample(_OTHERS, self._random.randint(1, len(_OTHERS)))
        lines = (f"billing/{name}.py:3:from billing import {module}" for name in users)
        self.use("grep", "\n".join(lines), pattern=f"import {module}")

    def read(self, module: str, remark: str | None = None) -> None:
        variants = _VARIANTS[: self._random.choice([1, 2, 4, len(_VARIANTS)])]
        fields = (field + variant for variant in variants for field in _FIELDS)
        functions = (_FUNCTION.format(module=module, field=field) for field in fields)
        source = "\n\n".join(["from billing.money import to_cents\n", *functions])
        self.use("read_file", source, remark, path=f"{_ROOT}/billing/{module}.py")

    def test(self, module: str, failing: str = "") -> None:
        lines = [
            f"tests/test_{module}.py::test_{field}[{region}] "
            + ("FAILED" if (field, region) == (failing, "DE") else "PASSED")
            for field in _FIELDS
            for region in ("DE", "FR", "NL")
        ]
        ending = ["E   AssertionError: assert 2.67 == 2.68", "1 failed, 35 passed in 0.84s"]
        lines += ending if failing else ["36 passed in 0.79s"]
        self.use("shell", "\n".join(lines), command=f"pytest -v tests/test_{module}.py")

    def fix(self, module: str, field: str, remark: str | None = None) -> None:
        """Edit the module, add tests, run them and commit."""
        old = _FUNCTION.format(module=module, field=field).split('"""\n')[1]
        new = old.replace("round(", "to_cents(").replace(", 2)", ")")
        path = f"{_ROOT}/billing/{module}.py"
        self.use("edit_file", "Edited.", remark, path=path, old=old, new=new)
        tests = "\n\n".join(_TEST.format(module=module, field=each) for each in _FIELDS)
        self.use("write_file", "Written.", path=f"{_ROOT}/tests/cents/{module}.py", content=tests)
        self.test(module)
        subject = f"Round the {field} of {module} half up"
        printed = f"[cents {self._random.getrandbits(28):07x}] {subject}\n 2 files changed"
        self.use("shell", printed, command=f"git add -A && git commit -m '{subject}'")

    def find_the_cause(self) -> None:
        self.say(
            "user",
            "Some invoices are a cent below what the payment provider charges, such as INV-20417. "
            "Find out why and fix it. Never change the database schema.",
        )
        self.test("taxes", failing="tax")
        remark = None
        for module, finding in _LOOKED_AT.items():
            self.read(module, remark)
            remark = finding
        self.fix("taxes", "tax", remark)
        self.say(
            "assistant",
            "Tax is now rounded half up with to_cents, as the provider does it, so INV-20417 "
            "matches its charge. All 36 tax tests pass, and the schema is unchanged.",
        )

    def follow_up(self, request: str, module: str, field: str, report: str) -> None:
        self.say("user", request)
        self.test(module, failing=field)
        self.search(module)
        self.read(module)
        self.fix(module, field)
        self.say("assistant", report)

    def sweep(self) -> None:
        frames = "\n".join(_FRAME.format(_OTHERS[n % 3], 40 + n) for n in range(60))
        error = "TypeError: unsupported operand type(s) for +: 'decimal.Decimal' and 'float'"
        trace = f"Traceback (most recent call last):\n{frames}\n{error}"
        self.say("user", f"Staging fails now:\n\n{trace}\n\nFix every module that does this.")
        remark = (
            "to_cents returns a Decimal, and the modules that still call round() return floats, so "
            "a total over both kinds fails. They all have to change in the same release."
        )
        for module in _OTHERS:
            self.search(module)
            self.read(module, remark if module == _OTHERS[0] else None)
            self.fix(module, "tax", f"Now {module}:")
        self.say("assistant", f"I fixed the tax in {', '.join(_OTHERS)}. Their tests all pass.")


def example() -> History:
    session = _Session()
    session.say("system", "You are a coding agent in a billing service's repository.")
    session.find_the_cause()
    for follow_up in _FOLLOW_UPS:
        session.follow_up(*follow_up)
    session.sweep()
    session.say("user", "Write the pull request: the cause, what you changed, and what is left.")
    return session.messages
