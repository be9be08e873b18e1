"""A log's model calls, what each would want to be shown, and a sample of them."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, islice

from memory_fit_calls import Action, actions_in
from memory_logs_files import History
from memory_messages import Message
from memory_messages import size as tokens_in
from memory_replay_measures import SAYS_FAILED, Call, Change, contains, judge, spent, without_layout
from memory_replay_reading import (
    Fit,
    Reader,
    is_call_point,
    leaves,
    system_before,
    system_tokens_in,
)

__all__: list[str] = []  # for the library's own use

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
    failed = bool(is_flagged or SAYS_FAILED(call.output[:25]))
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

    def __init__(self, log: History) -> None:
        self.log, self._seen = log, Reader()
        self._wants: dict[int, tuple[list[str], list[str]]] = {}
        self._groups = groups = self._seen.groups(log)
        self.system_tokens = sum(system_tokens_in(self._seen(raw)) for raw in log)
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
        seen, previous, last = Reader(), History(), 0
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
_SAMPLE_WORK, _LEAST_CALLS = 3000, 24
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
    stretches = max(6, min(24, round(share * compactions / 5)))  # each opens with a compaction
    chosen: list[set[int]] = [set() for _ in replays]
    for i, (k, at) in enumerate(over):
        place = (i + 0.5) * stretches / len(over) % 1  # within its part of the log
        if abs(place - 0.5) <= share / 2:
            chosen[k].add(at)
    return chosen
