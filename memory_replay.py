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
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, islice, takewhile
from typing import Any, NamedTuple

from memory_context import MemoryContext
from memory_engine import estimate_tokens
from memory_fit_calls import ToolCall, tool_calls_in
from memory_logs_files import History, tool_call
from memory_messages import MESSAGE_TOKENS, Message, children_of, common_length, edited, parse_json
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
    """Parses and groups raw messages, with a cache by `id`. It holds each, so ids stay unique."""

    def __init__(self, count: Count = count_once) -> None:
        self.meter = Meter(count, _MEDIA_TOKENS)
        self._parsed: dict[int, tuple[Any, Message]] = {}
        self._texts: dict[int, str] = {}
        self._history: History = []
        self._messages: list[Message] = []
        self._groups: list[Group] = []

    def __call__(self, raw: dict[str, Any]) -> Message:
        if id(raw) not in self._parsed:
            message = read(raw)
            message.tokens = self.meter.weigh(message)
            self._parsed[id(raw)] = (raw, message)
        return self._parsed[id(raw)][1]

    def text(self, raw: dict[str, Any]) -> str:
        if id(raw) not in self._texts:
            self._texts[id(raw)] = _text(self(raw))
        return self._texts[id(raw)]

    def size(self, history: Iterable[dict[str, Any]]) -> int:
        return sum(self(raw).tokens for raw in history)

    def system_size(self, history: History) -> int:
        """The tokens in system messages and lasting parts, which can never be trimmed."""
        messages = [self(raw) for raw in history]
        system = sum(message.tokens for message in messages if message.role == "system")
        lasting = (m.lasting for m in messages if m.lasting and m.role != "system")
        return system + sum(map(self.meter.price, lasting))

    def groups(self, history: History) -> list[Group]:
        """The history's groups. Only what changed since the last call is grouped again."""
        same = common_length(self._history, history)
        self._history = []  # if grouping raises, the next call starts afresh
        self._messages[same:] = map(self, history[same:])
        regroup(self._groups, self._messages, same, self.meter)
        self._history = list(history)
        return [group for group in self._groups if group.given]


def is_call_point(group: Group, following: Group | None) -> bool:
    """Whether the model is called after this group."""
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
        for inner in children_of(value):
            yield from leaves(inner)
    elif value is not None and not isinstance(value, bool):
        yield str(value).strip()


def _arguments(message: Message) -> Iterator[str]:
    for part in message.parts:
        if part.kind == "arguments":
            data = parse_json(part.text)
            yield from leaves(part.text if data is None else data)


def _text(message: Message) -> str:
    return "\n".join(filter(None, [message.text("said", "result"), *_arguments(message)]))


def text_of(raw: dict[str, Any], tool_names: bool = False) -> str:
    message = read(raw)
    names = "".join(f"{call.name}: " for call in message.calls) if tool_names else ""
    return names + _text(message)


def prompt_text(raw: dict[str, Any]) -> tuple[str, str]:
    """A message's sender, and all of its text that a model reads."""
    message = read(raw)
    lines = []
    names = {call.name for call in message.calls}
    for part in message.parts:
        if part.kind == "media":
            lines.append("(media)")
        elif part.hidden_tokens and not part.text:
            lines.append("(encrypted)")
        elif part.kind in ("reasoning", "sealed", "thinking"):
            lines.append(f"(reasoning) {part.text}")
        elif part.kind == "result" and len(message.results) > 1 and part.link >= 0:
            lines.append(f"(result {part.link + 1}) {part.text}")
        elif part.kind == "arguments" and lines:
            lines[-1] += f" {part.text}"
        elif part.kind == "fixed" and part.text in names:
            lines.append(f"(call) {part.text}")
        else:
            lines.append(part.text)
    return message.who, "\n".join(filter(None, [*lines, message.transient_text]))


# ---- The measures -------------------------------------------------------------------------------

CACHED_PRICE = 0.05  # as on Claude Opus and Sonnet 5.5, where a plain input token costs 1
FRESH_PRICE = 1.25  # of a token that is written to the cache
SAYS_FAILED = re.compile(r"error|fail|could not|not found|refused", re.IGNORECASE).search
_VERDICT_CHARS = 25  # how much of a result's start is searched for a failure
_IS_WORD = re.compile(r"\w").search


class Change(NamedTuple):
    tool: str
    target: tuple[str, ...]  # its ids, or its file without the directory
    failed: bool
    ref: int  # the index of its result


@dataclass(frozen=True)
class ModelCall:
    """A model call, with the earlier content that its prompt should still contain."""

    at: int  # the model is shown the messages before this index
    tokens: int  # in that history, untrimmed
    needed: list[str]  # earlier values that its tool calls use
    quoted: list[str]  # earlier text that its edits replace, without layout
    requests: list[str]  # the user's messages, newest first
    changes: list[Change]
    paragraphs: list[str]  # the model's, without layout


def without_layout(text: str) -> str:
    """A file's text without white space, or the line numbers that a viewer adds."""
    return "".join(re.sub(r"(?m)^ *\d+[\t→]", "", text).split())


def contains(text: str, value: str, end: int | None = None) -> bool:
    """Whether `text[:end]` contains the value as a whole word."""
    at = text.find(value, 0, end)
    while at >= 0:
        neighbours = text[max(0, at - 1) : at] + text[at + len(value) : at + len(value) + 1]
        if not _IS_WORD(neighbours):
            return True
        at = text.find(value, at + 1, end)
    return False


def _requests_shown(call: ModelCall, shown: str, room: float, count: Count) -> Iterator[bool]:
    """For each of the newest requests that fit in `room`, whether it is shown."""
    for request in call.requests:
        if len(request) >= 20 * room:  # too long to be worth counting
            continue
        tokens = MESSAGE_TOKENS + count(request)
        if tokens <= room:
            room -= tokens
            yield request in shown


def _is_change_shown(change: Change, lines: Sequence[str], results: Container[object]) -> bool:
    """Whether its result is sent, whole or shortened, or a note's line has the right outcome."""
    if change.ref in results:
        return True
    for line in lines:
        if f"{change.tool}(" in line and all(name in line for name in change.target):
            outcome = line.partition(") -> ")[2]
            opening = outcome[:10] + outcome.partition('"')[2][:_VERDICT_CHARS]
            if bool(SAYS_FAILED(opening)) == change.failed:
                return True
    return False


def _sent_indexes(reader: Reader, history: History, prompt: History) -> set[int]:
    """The history indexes of the messages that are sent. An edited result is matched by its ids."""
    indexes = {id(raw): index for index, raw in enumerate(history)}
    found = set()
    at = len(history)
    for raw in reversed(prompt):
        ids = [result.id for result in reader(raw).results]
        if id(raw) in indexes:
            at = indexes[id(raw)]
        elif ids:
            earlier = reversed(range(at))
            at = next((k for k in earlier if [r.id for r in reader(history[k]).results] == ids), at)
        found.add(at)
    return found


def count_shown(
    reader: Reader, call: ModelCall, history: History, prompt: History, max_tokens: int
) -> Counter[str]:
    """For each measure, how many items are shown (under its name), of how many ("all <name>")."""
    sent = [raw for raw in prompt if reader(raw).role != "system"]
    room = max_tokens - reader.size(prompt) + reader.size(sent)
    shown = "\n".join(map(reader.text, sent))
    originals = set(map(id, history))
    intact = "\n".join(reader.text(raw) for raw in sent if id(raw) in originals)
    dense = without_layout(shown)
    results = _sent_indexes(reader, history, sent)
    lines = [line for line in shown.splitlines() if ") -> " in line]
    found = {
        "said": list(_requests_shown(call, shown, 0.15 * room, reader.meter.count)),
        "acted": [_is_change_shown(change, lines, results) for change in call.changes],
        "told": [text in dense for text in call.paragraphs],
        "quoted": [text in dense for text in call.quoted],
        "kept": [contains(shown, value) for value in call.needed],
        "intact": [contains(intact, value) for value in call.needed],
    }
    counts = Counter({name: sum(results) for name, results in found.items()})
    counts.update({f"all {name}": len(results) for name, results in found.items()})
    return counts


def count_tokens_sent(
    reader: Reader, prompt: History, previous: History, tokens: int, tokens_before: int
) -> dict[str, int]:
    """A call's token counts when trimmed, and ("all <name>") with all of its `tokens` sent."""
    sent = reader.size(prompt)
    system = reader.size(raw for raw in prompt if reader(raw).role == "system")
    same = takewhile(lambda pair: pair[0] == pair[1], zip(previous, prompt))
    cached = reader.size(raw for raw, _ in same)
    return {
        "cached": cached,
        "all cached": tokens_before,
        "prefix": max(0, cached - system),
        "all prefix": sent - system,
        "saved": tokens - sent,
        "all saved": tokens,
    }


def bill(tally: Counter[str], cached_price: float) -> float:
    """The cost of the counted calls, relative to sending everything."""

    def cost(tokens: int, cached: int) -> float:
        return cached_price * cached + FRESH_PRICE * (tokens - cached)

    return cost(tally["all saved"] - tally["saved"], tally["cached"]) / cost(
        tally["all saved"], tally["all cached"]
    )


# ---- A log's model calls, and what each one's prompt should contain -----------------------------

_IS_READ = re.compile(
    r"get|list|read|search|find|view|show|look|fetch|grep|glob|query|check|calculate|recall|todo"
    r"|task",
    re.IGNORECASE,
).match
_IS_TARGET = re.compile(r"(?:path|file|id)$", re.IGNORECASE).search
_PROSE_WORDS = 8  # an argument of more words than this, on one line, is the model's own prose
_MIN_PARAGRAPH_CHARS = 100  # characters


def _used_values(calls: Iterable[ToolCall]) -> Iterator[str]:
    """The values that calls use: short arguments whole, and identifiers in commands and code."""
    for argument in leaves([call.arguments for call in calls]):
        words = argument.split()
        if len(words) == 1 or (len(argument) <= 40 and re.fullmatch(r"[\w ',-]+", argument)):
            yield argument
        elif len(words) <= _PROSE_WORDS or re.search(r"[;{}|&=/]", argument):
            names = re.findall(r"[\w/][\w./@-]*\w", argument)
            yield from (name for name in names if re.search(r"[\d_/.]|[a-z][A-Z]", name))


def _changes(call: ToolCall, answer: Message) -> Iterator[Change]:
    """What a call changed. The rules are independent of `fit`'s, so that they can measure it."""
    arguments = call.arguments
    if _IS_READ(call.tool.rpartition("__")[2]) or _IS_READ(str(arguments.get("command"))):
        return
    patched = re.findall(r"\*\*\* \w+ File: ([^\s\\]+)", "\n".join(leaves(dict(arguments))))
    named = [v for key, v in arguments.items() if _IS_TARGET(key) and isinstance(v, str)]
    is_flagged = len(answer.results) == 1 and answer.results[0].failed
    failed = bool(is_flagged or SAYS_FAILED(call.output[:_VERDICT_CHARS]))
    targets = [[path] for path in patched] or [named]
    for names in filter(None, targets):
        yield Change(call.tool, tuple(name.rpartition("/")[2] for name in names), failed, call.ref)


def _replaced_texts(call: ToolCall) -> list[str]:
    """The texts that an edit replaces: its `old*` arguments, and each hunk of its patch."""
    edits = [call.arguments]
    for value in call.arguments.values():
        if isinstance(value, list):
            edits += [edit for edit in value if isinstance(edit, dict)]
    texts = []
    for edit in edits:
        texts += [v for key, v in edit.items() if key.startswith("old") and isinstance(v, str)]
    for patch in leaves(dict(call.arguments)):
        if "*** Update File:" in patch:
            for hunk in re.split(r"(?m)^(?:@@|\*\*\*).*", patch)[1:]:
                texts.append("\n".join(re.findall(r"(?m)^[- ](.*)", hunk)))
    return texts


class Replay:
    """One conversation, and every point at which the model was called or would be next."""

    def __init__(self, log: History, count: Count = count_once) -> None:
        self.log = log
        self.count = count
        self._reader = Reader(count)
        self._needs_cache: dict[int, tuple[list[str], list[str]]] = {}
        self._groups = self._reader.groups(log)
        self.system_tokens = self._reader.system_size(log)
        self.points: dict[int, int] = {}  # the history's length at each call -> its tokens
        tokens = 0
        for group, following in zip(self._groups, [*self._groups[1:], None]):
            tokens += _tokens_of(group)
            if is_call_point(group, following):
                self.points[group.stop] = tokens

    def calls(self, only: Container[int]) -> Iterator[ModelCall]:
        """The model calls at the points in `only`."""
        requests: dict[str, None] = {}  # an ordered set, newest last
        changes: dict[tuple[str, tuple[str, ...]], Change] = {}  # by tool and target, newest last
        paragraphs: list[str] = []
        for k, group in enumerate(self._groups):
            request = group.words.strip()
            if len(request) >= 20:
                requests.pop(request, None)
                requests[request] = None
            for action in self._actions[k]:
                for change in _changes(action, self._reader(self.log[action.ref])):
                    changes.pop(change[:2], None)
                    changes[change[:2]] = change
            said = group.text("said", role="model").split("\n\n")
            paragraphs += [
                without_layout(text) for text in said if len(text) > _MIN_PARAGRAPH_CHARS
            ]
            at = group.stop
            if at in self.points and at in only:
                newest = list(islice(reversed(requests), 1000))
                changed = list(islice(reversed(changes.values()), 30))
                if k not in self._needs_cache:
                    self._needs_cache[k] = self._needs_at(k + 1)
                yield ModelCall(
                    at, self.points[at], *self._needs_cache[k], newest, changed, list(paragraphs)
                )

    @cached_property
    def _actions(self) -> list[list[ToolCall]]:
        return [list(tool_calls_in(group, {})) for group in self._groups]

    @cached_property
    def _texts(self) -> list[tuple[str, list[int]]]:
        """The log's text as it is and without layout, each with the offsets of its groups."""
        texts = [
            "\n".join([*map(self._reader.text, self.log[g.start : g.stop]), ""])
            for g in self._groups
        ]
        versions = (texts, [without_layout(text) for text in texts])
        return [("".join(parts), [0, *accumulate(map(len, parts))]) for parts in versions]

    @cached_property
    def _system_text(self) -> str:
        return "\n".join(group.text("said", role="system") for group in self._groups)

    def _needs_at(self, k: int) -> tuple[list[str], list[str]]:
        """The earlier values that the response at group `k` uses, and the text that it replaces."""
        actions: list[ToolCall] = []
        for j in range(k, len(self._groups)):  # its text and its calls may be separate messages
            if self._groups[j].role != "model":
                break
            actions += self._actions[j]
            if not self._groups[j].is_reply:
                break
        (past, starts), (dense, dense_starts) = self._texts
        used = sorted({value for value in _used_values(actions) if len(value) > 2})
        needed = [
            v for v in used if contains(past, v, starts[k]) and not contains(self._system_text, v)
        ]
        old = (without_layout(text) for call in actions for text in _replaced_texts(call))
        return needed, [text for text in old if text and dense.find(text, 0, dense_starts[k]) >= 0]

    def counts(
        self, max_tokens: int, fit: Fit, only: Container[int], tick: Callable[[], object] = int
    ) -> Counter[str]:
        """Trim the calls at these points, if they exceed the budget, and count what each shows."""
        tally: Counter[str] = Counter()
        before = dict(zip(list(self.points)[1:], self.points))
        reader = Reader(self.count)
        previous: History = []
        last = 0
        for call in self.calls(only):
            at = before.get(call.at, 0)
            if at != last:  # the previous call was not sampled, but its prompt is in the cache
                previous = fit(self.log[:at])
            history = self.log[: call.at]
            started = time.process_time_ns()
            prompt = fit(history)
            if call.tokens > max_tokens:
                tally.update(calls=1, ns=time.process_time_ns() - started)
                tally["faults"] += self._is_faulty(reader, call.at, prompt, max_tokens)
                tally.update(count_shown(reader, call, history, prompt, max_tokens))
                tally.update(
                    count_tokens_sent(reader, prompt, previous, call.tokens, self.points.get(at, 0))
                )
                tick()
            previous = prompt
            last = call.at
        return tally

    def _is_faulty(self, reader: Reader, stop: int, prompt: History, max_tokens: int) -> bool:
        try:
            groups = reader.groups(prompt)
        except ValueError:
            return True
        system = (g for g in system_before(self._groups, stop) if not g.last.is_aside)
        lost = any(self.log[group.start] not in prompt for group in system)
        dangles = any(g.interrupted and id(prompt[g.start]) not in self._unanswered for g in groups)
        has_user = any(reader(raw).role == "user" and reader(raw).text("said") for raw in prompt)
        return lost or dangles or not has_user or reader.size(prompt) > max_tokens

    @cached_property
    def _unanswered(self) -> set[int]:
        """The ids of messages whose calls have no result in the log itself."""
        return {id(self.log[group.start]) for group in self._groups if group.interrupted}


# A sample holds as many calls as a fixed amount of work allows. Nearly all of it is compactions.
# Work is roughly in milliseconds, as measured on the coding logs of docs/results.md.
_SAMPLE_WORK = 40_000
_MIN_CALLS = 240
_FREED_SHARE = 0.25  # of the room: about what a compaction frees


def _work(chance_of_compaction: float, messages: int, max_tokens: int) -> float:
    return chance_of_compaction * (40 + messages / 20 + max_tokens / 200) + 2 + max_tokens / 3000


def sample(replays: Sequence[Replay], max_tokens: int, is_whole: bool) -> list[set[int]]:
    """For each replay, its calls over the budget: all of them, or evenly spaced runs of them."""
    over = []
    compactions = work = 0.0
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
        share = max(_SAMPLE_WORK / work, _MIN_CALLS / len(over))
    stretches = max(6, min(100, round(share * compactions / 5)))  # each opens with a compaction
    chosen: list[set[int]] = [set() for _ in replays]
    for i, (k, at) in enumerate(over):
        position = (i + 0.5) * stretches / len(over) % 1  # from 0 to 1, within its stretch
        if abs(position - 0.5) <= share / 2:
            chosen[k].add(at)
    return chosen


# ---- The baselines that `fit` is compared with --------------------------------------------------

Trimmer = Callable[[int], Fit]  # from max_tokens to a function that trims
_KEPT_SHARE = 0.6


def _tokens_of(group: Group) -> int:
    return tokens_in(group.given)


def _start_of_newest(
    groups: list[Group], room: float, tokens: Callable[[Group], int] = _tokens_of
) -> int:
    """The index of the first message of the newest groups that fit in `room`."""
    start = groups[-1].stop if groups else 0
    for group in reversed(groups):
        if group.role != "system":
            room -= tokens(group)
        if room < 0:
            break
        start = group.start
    return start


def _messages_of(groups: Iterable[Group], history: History) -> History:
    return [raw for group in groups for raw in history[group.start : group.stop]]


def window(max_tokens: int, count: Count = count_once) -> Fit:
    """The system messages, then as many of the newest whole exchanges as fit."""
    reader = Reader(count)

    def fit(history: History) -> History:
        groups = reader.groups(history)
        system = _messages_of(system_before(groups, len(history)), history)
        start = _start_of_newest(groups, max_tokens - reader.size(system))
        return _messages_of(system_before(groups, start), history) + history[start:]

    return fit


class Stepped:
    """Keeps the first request, and when the budget is full, cuts the rest to 60% of its room.

    It replays every call of a growing history, including those that a sample skips.
    """

    def __init__(self, max_tokens: int, count: Count = count_once) -> None:
        self._reader = Reader(count)
        self._room = max_tokens  # less the fixed groups
        self._fixed: list[Group] = []  # system messages and the first request
        self._rest: list[Group] = []
        self._used = 0  # tokens in `_rest`
        self._done = 0  # messages read so far
        self._has_request = False

    def __call__(self, history: History) -> History:
        groups = self._reader.groups(history)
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
        groups = self._rest
        if groups:
            newest = max(groups[-1].start, _start_of_newest(groups, room, self._tokens))
            start = min(_start_of_newest(groups, _KEPT_SHARE * room, self._tokens), newest)
            self._rest = [group for group in groups if group.start >= start]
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
        prompt = super().__call__(history)
        start = self._rest[0].start if self._rest else len(history)
        rest = [self._blanked.get(i, history[i]) for i in range(start, len(history))]
        return prompt[: len(prompt) - len(rest)] + rest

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
        paths = [
            part.path for part in self._reader(raw).parts if part.kind == "result" and part.path
        ]
        if paths and index not in self._blanked:
            blank = edited(raw, dict.fromkeys(paths, "[output omitted]"))
            saving = max(0, self._reader(raw).tokens - self._reader(blank).tokens)
            self._blanked[index] = blank if saving else raw
            self._saved[group.start] += saving
            self._used -= saving


def _plain_fit(max_tokens: int, count: Count = count_once) -> Fit:
    return MemoryContext(max_tokens, count_tokens=count).fit


def _fed_back(max_tokens: int, count: Count = count_once) -> Fit:
    """`messages = context.fit(messages)`: only the last result is carried forward."""
    trim = _plain_fit(max_tokens, count)
    prompt: History = []
    done = 0

    def fit(history: History) -> History:
        nonlocal prompt, done
        prompt = trim(prompt + history[done:])
        done = len(history)
        return prompt

    return fit


TRIMMERS: dict[str, Callable[..., Fit]] = {  # `Trimmer`s that also take a `Count`
    "fit": _plain_fit,
    "fit, fed back": _fed_back,
    "window": window,
    "stepped": Stepped,
    "masking": Masking,
}


def measure(
    runs: Iterable[tuple[History, int]], trimmer: Trimmer, cached_price: float = CACHED_PRICE
) -> dict[str, float | None]:
    """Replay every call of each (log, max_tokens). A share with nothing to count is None."""
    tally: Counter[str] = Counter()
    for log, max_tokens in runs:
        replay = Replay(log)
        tally.update(replay.counts(max_tokens, trimmer(max_tokens), replay.points))
    names = ("said", "told", "acted", "quoted", "kept", "intact", "prefix", "saved")
    found = {
        name: tally[name] / tally[f"all {name}"] if tally[f"all {name}"] else None for name in names
    }
    found["bill"] = bill(tally, cached_price) if tally["calls"] else None
    counts = {"needed": tally["all kept"], "faults": tally["faults"], "calls": tally["calls"]}
    return {**found, **counts, "ms": tally["ns"] / tally["calls"] / 1e6 if tally["calls"] else None}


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
_FINDINGS = {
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


class _ExampleSession:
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
        for module, finding in _FINDINGS.items():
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
        frames = "\n".join(_FRAME.format(_OTHERS[i % 3], 40 + i) for i in range(60))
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
    session = _ExampleSession()
    session.say("system", "You are a coding agent in a billing service's repository.")
    session.find_the_cause()
    for follow_up in _FOLLOW_UPS:
        session.follow_up(*follow_up)
    session.sweep()
    session.say("user", "Write the pull request: the cause, what you changed, and what is left.")
    return session.messages
