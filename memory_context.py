"""Fit a chat history into a token budget. Copy it with the other `memory_*.py` files.

    >>> context = MemoryContext(max_tokens=120)
    >>> history = [{"role": "user", "content": "Plan my trip. Never book a night flight."}]
    >>> for day in range(1, 30):
    ...     history.append({"role": "assistant", "content": f"Day {day} is planned."})
    ...     history.append({"role": "user", "content": "Go on."})
    >>> sent = context.fit(history)
    >>> sent[0] == history[0] and sent[-1] == history[-1] and len(sent) < 15
    True

`fit` has four stages: `memory_messages` reads the messages, `memory_excerpts` finds shorter ways to
say each, `memory_planner` chooses among those, and `memory_messages` writes the plan back. This
file holds the public class, and what it remembers from one call to the next.
"""

from __future__ import annotations

import hashlib
import logging
import re
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, compress, count, takewhile
from operator import attrgetter, ne
from typing import Any, NamedTuple

from memory_engine import check_function, check_integer, estimate_tokens
from memory_excerpts import (
    RECALL_TOOL,
    RECALLED,
    SUMMARY,
    TOOL_KINDS,
    Digest,
    Settings,
    Span,
    clip,
    end_before,
    masked,
    water_level,
)
from memory_messages import (
    MESSAGE_TOKENS,
    Entry,
    Message,
    MessageError,
    Part,
    arguments_parts,
    size,
)
from memory_messages_copies import dump, plain
from memory_messages_formats import read, snapshot, write
from memory_messages_groups import Group, Place, regroup
from memory_messages_meter import Meter
from memory_messages_tools import declared, system_text, tools_text
from memory_planner import NoRoom, Plan, Planner, common_length, matching_spans
from memory_search import SearchIndex

__all__ = ["MemoryContext"]

_LOG = logging.getLogger(__name__)


def _checked_count(count_tokens: Callable[[str], int], text: str) -> int:
    tokens = count_tokens(text)
    if type(tokens) is int and tokens >= 0:
        return tokens
    return check_integer("count_tokens' result", tokens, 0)


def _checked_kinds(tool_kinds: Mapping[str, str] | None) -> dict[str, str]:
    if tool_kinds is not None and not isinstance(tool_kinds, Mapping):
        raise TypeError(f"tool_kinds must be a dict, not {type(tool_kinds).__name__}")
    for name, kind in (tool_kinds or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"tool_kinds must have tool names as its keys, not {name!r}")
        if kind not in TOOL_KINDS:
            raise ValueError(f"tool_kinds[{name!r}] must be one of {TOOL_KINDS}, not {kind!r}")
    return dict(tool_kinds or {})


def _check_history(messages: Sequence[Any]) -> None:
    if isinstance(messages, (str, bytes)) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list, not {type(messages).__name__}")
    if not messages:
        raise ValueError("messages is empty")


class _Fit(NamedTuple):
    """The last call of `fit`."""

    plan: Plan
    messages: list[Message]
    apart: tuple[str, str]  # the tools and the system prompt
    stats: dict[str, Any]
    system: Sequence[Any] = ()  # its opening system messages
    room: int = 0  # what those, the tools and the system prompt left


class MemoryContext:
    """Fits chat histories into `max_tokens`, system messages included.

    A message costs 4 tokens, plus `count_tokens` of its text, reasoning, tool names and arguments,
    plus `media_tokens` for each image, sound or file. Messages for which `pin` returns true stay
    whole.

    `tool_kinds` maps a tool's name to "read", "change", "latest" or "keep", where its name would
    mislead. `is_observation` says whether a user-role message is tool output or a harness's
    reminder, or returns None to leave that to the defaults.

    `summarize(text, previous)` may add a summary of what has left, and `summaries` is a mapping in
    which workers share those.

    Newer Anthropic models reject a thinking block once anything before it has changed, so a
    compaction removes the blocks before it. With `thinking="keep"` they stay with their messages.
    """

    def __init__(
        self,
        max_tokens: int,
        *,
        count_tokens: Callable[[str], int] = estimate_tokens,
        media_tokens: int = 1000,
        pin: Callable[[Any], object] | None = None,
        thinking: str = "strip",
        tool_kinds: Mapping[str, str] | None = None,
        is_observation: Callable[[Any], object] | None = None,
        summarize: Callable[[str, str], str] | None = None,
        summaries: MutableMapping[str, str] | None = None,
    ) -> None:
        if thinking not in ("strip", "keep"):
            raise ValueError(f"thinking must be 'strip' or 'keep', not {thinking!r}")
        if summaries is not None and not (
            hasattr(summaries, "__setitem__") and hasattr(summaries, "get")
        ):
            raise TypeError(f"summaries must be a mutable mapping, not {type(summaries).__name__}")
        self.max_tokens = max_tokens
        self._count_tokens = check_function("count_tokens", count_tokens) or estimate_tokens
        self._media_tokens = check_integer("media_tokens", media_tokens, 0)
        self._pin = check_function("pin", pin)
        self._thinking = thinking
        self._tool_kinds = _checked_kinds(tool_kinds)
        self._is_observation = check_function("is_observation", is_observation)
        self._summarize = check_function("summarize", summarize)
        self._summaries = summaries
        self._meter = Meter(partial(_checked_count, self._count_tokens), self._media_tokens)
        self._count_apart = lru_cache(2)(self._meter.count)  # the system prompt and the tools
        self._summarizer = _Summarizer(summarize, summaries) if summarize else None
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        self._copies: list[Any] = []
        self._messages: list[Message] = []
        self._sizes: list[int] = []
        self._groups: list[Group] = []
        self._planner = Planner(self._settings(can_recall=False), self._summarizer)
        self._archive = _Archive(self._meter)
        self._last = _Fit(Plan([], {}), [], ("", ""), {})

    def _settings(self, can_recall: bool) -> Settings:
        is_wanted = any(map(attrgetter("has_reasoning_content"), self._messages))
        meter = replace(self._meter, adds_reasoning_content=is_wanted)
        return Settings(meter, self._tool_kinds, self._thinking == "keep", can_recall)

    @property
    def max_tokens(self) -> int:
        return self._max_tokens

    @max_tokens.setter
    def max_tokens(self, tokens: int) -> None:
        self._max_tokens = check_integer("max_tokens", tokens, 1)

    @property
    def stats(self) -> dict[str, Any]:
        """What the last `fit` took in and sent, and whether it compacted. Empty before one."""
        return dict(self._last.stats)

    def __getstate__(self) -> dict[str, Any]:
        """The settings alone: all else is a cache."""
        names = "max_tokens count_tokens media_tokens pin thinking tool_kinds is_observation"
        return {name: vars(self)[f"_{name}"] for name in (*names.split(), "summarize", "summaries")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if meter := state.get("_meter"):  # as release 0.1 pickled it
            state = {"max_tokens": state["_max_tokens"], "pin": state["_pin"], **vars(meter)}
            state["thinking"] = "strip" if state.pop("strip_thinking") else "keep"
        MemoryContext.__init__(self, **state)

    def fit(
        self,
        messages: Sequence[Any],
        *,
        system: Any = None,
        tools: Any = None,
        max_tokens: int | None = None,
    ) -> list[Any]:
        """Return the history to send: valid, within the budget, and in the format given.

        `system` and `tools` are what you send apart from the messages: they are counted, and not
        returned. `max_tokens` replaces the budget for this call. The input is never changed, and
        messages that stay as they were are the same objects.
        """
        _check_history(messages)
        budget = check_integer(
            "max_tokens", self._max_tokens if max_tokens is None else max_tokens, 1
        )
        prompt = "" if system is None else system_text(system)
        declarations = "" if tools is None else tools_text(tools)
        with self._lock:
            self._catch_up(messages)
            apart = (declarations, prompt or self._messages[-1].instructions or "")
            apart_tokens = sum(MESSAGE_TOKENS + self._count_apart(text) for text in apart if text)
            plan = self._plan(budget, apart_tokens, f'"{RECALL_TOOL}"' in declarations)
            self._record(plan, apart, apart_tokens + self._groups[-1].passing_tokens, budget)
        return [write(entry, messages) for entry in plan.entries]

    def recall(
        self,
        messages: Sequence[Any],
        query: Any = "",
        *,
        ref: Any = None,
        offset: Any = 0,
        **unknown: Any,
    ) -> str:
        """Answer the recall tool from this history: message `ref`, or the best matches of `query`.

        The arguments are a model's, so a bad one gets an answer that explains it.
        """
        _check_history(messages)
        with self._lock:
            self._catch_up(messages)
            self._archive.update(self._groups)
            room = self._last.room or self._max_tokens  # an answer that `fit` cut would skip text
            tokens = min(self._max_tokens // 5, room // 2, _MOST_RECALL_TOKENS)
            if unknown and not query and ref is None:
                return self._archive.refusal("The arguments are query, ref and offset.", tokens)
            return self._archive.answer(query, ref, offset, tokens)

    def recall_tool(self, format: str) -> dict[str, Any]:
        """Return the recall tool's declaration, for a provider's list of tools."""
        schema = {"type": "object", "properties": plain(_RECALL_ARGUMENTS), "required": []}
        return declared(format, RECALL_TOOL, _RECALL_DESCRIPTION, schema)

    def explain(self) -> list[dict[str, Any]]:
        """Say of each message in the last `fit` whether it was kept, shortened, ghosted or dropped.

        Each entry has `index`, `role`, `action`, `reason`, `tokens`, `tokens_sent`, and its
        `position` in what `fit` returned, or None.
        """
        with self._lock:
            plan, report = self._last.plan, []
            positions = {entry.source: k for k, entry in enumerate(plan.entries)}
            for index, message in enumerate(self._last.messages):
                position = positions.get(index)
                entry = None if position is None else plan.entries[position]
                action, reason = _fate(index, entry, plan)
                report.append(
                    {
                        "index": index,
                        "role": message.label,
                        "action": action,
                        "reason": reason,
                        "tokens": message.tokens,
                        "tokens_sent": entry.tokens if entry else 0,
                        "position": position,
                    }
                )
            return report

    def apply(self, messages: list[Any], *, count_tokens: object = None) -> None:
        """Fit LangChain messages in place: `ContextEditingMiddleware(edits=[context])`.

        LangChain's counter takes whole messages, so this context's own is used instead.
        """
        messages[:] = self.fit(messages)

    def input_filter(self, data: Any) -> Any:
        """Fit an OpenAI Agents call: `RunConfig(call_model_input_filter=context.input_filter)`."""
        given = data.model_data
        if not given.input:  # the server holds it all
            return given
        return replace(given, input=self.fit(given.input, system=given.instructions))

    def _plan(self, budget: int, apart_tokens: int, can_recall: bool) -> Plan:
        if (settings := self._settings(can_recall)) != self._planner.settings:
            self._planner = Planner(settings, self._summarizer)
        beside = f"system and tools take {apart_tokens} of the {budget} tokens of max_tokens"
        if apart_tokens >= budget:
            raise ValueError(beside)
        try:
            self._planner.update(self._groups)
            return self._planner.plan(budget - apart_tokens)
        except BaseException as error:
            self._reset()  # the cache may be half updated
            if isinstance(error, NoRoom) and apart_tokens:
                raise ValueError(f"{error}, since {beside}") from None
            raise

    def _record(self, plan: Plan, apart: tuple[str, str], apart_tokens: int, budget: int) -> None:
        """Compare a plan with the last one, for `stats` and the log."""
        opening = list(takewhile(lambda message: message.role == "system", self._messages))
        last, texts = self._last, self._copies[: len(opening)]
        room = budget - apart_tokens - size(opening)
        same = common_length(last.plan.entries, plan.entries)
        pairs = zip(last.plan.entries[same:], plan.entries[same:])
        same += sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        sent = apart_tokens + size(plan.entries)
        cached = sent - size(plan.entries[same:])
        is_same_opening = bool(last.stats) and (last.apart, last.system) == (apart, texts)
        stats = {
            "tokens_in": apart_tokens + sum(self._sizes),
            "tokens_sent": sent,
            "tokens_cached": cached if is_same_opening else 0,
            "compacted": bool(plan.compacted_at) and plan.reasons is not last.plan.reasons,
            "summary": plan.summary,
        }
        self._last = _Fit(plan, list(self._messages), apart, stats, texts, room)
        if stats["compacted"]:
            sizes = (
                len(self._messages),
                stats["tokens_in"],
                len(plan.entries),
                stats["tokens_sent"],
            )
            _LOG.info("compacted %d messages of %d tokens to %d of %d", *sizes)
            if plan.summary == "cut":
                _LOG.warning("the summary was too long for its room, and was cut")

    def _catch_up(self, messages: Sequence[Any]) -> None:
        """Read what is new or changed, and regroup from the first change that matters."""
        try:
            same = self._read_changes(messages)
            regroup(self._groups, self._messages, same, self._meter)
        except BaseException:
            self._reset()  # the cache may be half updated
            raise

    def _read_changes(self, messages: Sequence[Any]) -> int:
        known = same = min(len(messages), len(self._messages))
        changed = {
            *compress(count(), map(ne, messages, self._copies)),
            *range(known, len(messages)),
        }
        has_hooks = self._pin or self._is_observation
        for index in range(len(messages)) if has_hooks else sorted(changed):
            if index in changed:
                message = self._read(index, messages[index])
            else:
                message = replace(self._messages[index])
            self._judge(message, messages[index])
            if index >= known or not _is_alike(message, self._messages[index]):
                same = min(same, index)
                self._messages[index : index + 1] = [message]
                self._sizes[index : index + 1] = [message.tokens]
            else:  # in place, so that the plans that hold it stay
                self._messages[index].parts[:] = message.parts
                self._messages[index].instructions = message.instructions
        for cache in (self._copies, self._messages, self._sizes):
            del cache[len(messages) :]
        return same

    def _read(self, index: int, raw: Any) -> Message:
        try:
            copy = snapshot(raw)
            if index < len(self._messages) and copy == self._copies[index]:  # an SDK's object
                return replace(self._messages[index])
            message = read(copy)
        except ValueError as error:
            raise MessageError(index, str(error)) from None
        self._copies[index : index + 1] = [copy]
        old = self._messages[index] if index < len(self._messages) else None
        is_counted = old is not None and bool(old.parts) and old.parts == message.parts
        message.tokens = old.tokens if old and is_counted else self._meter.weigh(message)
        return message

    def _judge(self, message: Message, original: Any) -> None:
        stands = bool(message.parts) and all(part.kind == "standing" for part in message.parts)
        message.pinned = stands or bool(self._pin and self._pin(original))
        if self._is_observation and message.role == "user" and not message.results:
            if message.observed and all(part.kind != "said" for part in message.parts):
                return  # its format says so
            verdict = self._is_observation(original)
            message.observed = None if verdict is None else bool(verdict)


def _is_alike(new: Message, old: Message) -> bool:
    """Whether a plan would be the same. Of a system message only the size matters."""
    if new.role == old.role == "system" and not (new.is_aside or old.is_aside):
        return (new.tokens, new.label) == (old.tokens, old.label)
    return new == old


def _fate(index: int, entry: Entry | None, plan: Plan) -> tuple[str, str]:
    if entry is None:
        if index in plan.ghosted:
            return "ghosted", "faded; a line in a note stands for it"
        return "dropped", "faded"
    reason = plan.reasons.get(index, "recent" if plan.compacted_at else "fits")
    if entry.cut:
        return "shortened", f"{reason}, cut to fit"
    thoughts = [
        [p.kind for p in parts].count("thinking") for parts in (entry.parts, entry.message.parts)
    ]
    if thoughts[0] < thoughts[1]:
        return "shortened", f"{reason}, without its thinking"
    return "kept", reason


class _Meter:
    """Only so that a context pickled by release 0.1 can be loaded."""


# ---- Recall ------------------------------------------------------------------------------------

_RECALL_DESCRIPTION = (
    "Fetch earlier parts of this conversation that were omitted or shortened to save room. Notes "
    "such as [#12-30 omitted] stand for them, and #12 is a message's number. Use this when you "
    "need an earlier detail that you cannot see, before you guess, ask again or repeat a call. "
    "Give ref to read one message exactly, or query to search them all. It shows what was said "
    "at the time, which may since have changed."
)
_RECALL_ARGUMENTS = {
    "query": {"type": "string", "description": "Words, names or ids that the text contains."},
    "ref": {"type": "integer", "description": "A message's number: 12 for #12."},
    "offset": {"type": "integer", "description": "With ref, the character to go on from."},
}
_MOST_RECALL_TOKENS = 4000
_PASSAGE_CHARS = 1500  # a longer message is searched in passages
_GAP = re.compile(r"\[#(\d+)(?:-(\d+))?").match


class _Record(NamedTuple):
    """A message, as recall gives it."""

    message: Message
    title: str
    text: str  # its own, then that of its calls
    searched: list[Span]  # the parts of it that a query may match


def _number(value: Any) -> int | None:
    """Read 12, 12.0, "12", "#12" or "#12-30" as 12."""
    found = re.fullmatch(r"\s*#?(\d{1,12})(?:\.0|-#?\d+)?\s*", str(value))
    return int(found[1]) if found else None


def _piece(message: Message, part: Part) -> str:
    is_beside_results = part.kind == "said" and message.is_output
    return f"[user] {part.text}" if is_beside_results else part.text or "[media]"


def _records(group: Group) -> Iterator[_Record]:
    calls: dict[Place, str] = {}
    for index, entry in enumerate(group.given, group.start):
        for link, call in enumerate(entry.message.calls):
            given = "".join(part.text for part in arguments_parts(entry, link))
            calls[index, link] = f"{call.name} {given}"
    answered = {
        result: calls[call] for call, result in group.answers.items() if call[0] < result[0]
    }
    for index, entry in enumerate(group.given, group.start):
        made = [call for (at, _), call in calls.items() if at == index]
        answers = [call for (at, _), call in answered.items() if at == index]
        yield _record(index, entry.message, made, answers)


def _record(index: int, message: Message, made: list[str], answers: list[str]) -> _Record:
    """A message's text, then the calls that it makes, then those that it answers."""
    tools = dict.fromkeys(call.partition(" ")[0] for call in answers)
    title = " ".join(filter(None, [f"#{index}", message.who, message.speaker, *tools]))
    pieces = [
        (_piece(message, part), message.role != "system" and not part.text.startswith(RECALLED))
        for part in message.parts
        if part.kind == "media" or (part.text and part.kind in ("said", "result", "standing"))
    ]
    pieces += [(f"[call] {call}", not call.startswith(RECALL_TOOL)) for call in made]
    pieces += [(f"[call] {call}", False) for call in answers]
    starts = accumulate((len(text) + 1 for text, _ in pieces), initial=0)
    searched = [(at, at + len(text)) for at, (text, found) in zip(starts, pieces) if found]
    return _Record(message, title, "\n".join(text for text, _ in pieces), searched)


def _is_stored_by_caller(group: Group) -> bool:
    """Whether it is a note of ours, and not a model's copy of one about earlier messages."""
    gap = _GAP(group.stored)
    return int(gap[2] or gap[1]) >= group.start if gap else bool(group.stored)


class _Archive:
    """The messages of one history, by number and by their words."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._groups: list[Group] = []
        self._records: list[_Record] = []
        self._index, self._passages = SearchIndex(), list[list[str]]()  # ids, for each message

    def update(self, groups: list[Group]) -> None:
        """Hold exactly this history: nothing of another may stay, in the index or out of it."""
        same = common_length(self._groups, groups)
        del self._records[sum([len(group.given) for group in groups[:same]]) :]
        while len(self._passages) > len(self._records):
            for key in self._passages.pop():
                self._index.remove(key)
        self._groups = list(groups)
        for k, group in enumerate(groups):
            if k >= same:
                self._records += _records(group)
            elif group.role == "system":  # it may have been changed in place
                self._records[group.start] = next(_records(group))

    def answer(self, query: Any, ref: Any, offset: Any, tokens: int) -> str:
        query = " ".join(map(str, query)) if isinstance(query, list) else str(query or "").strip()
        if ref is None or ref == "":
            ref = query if re.fullmatch(r"#\d+", query) else None
        if ref is not None:
            return self._fetch(ref, offset, tokens)
        if not query:
            return self.refusal("Give a query, or a ref such as 12 for #12.", tokens)
        return self._search(query[:2000], tokens)

    def refusal(self, text: str, tokens: int) -> str:
        return self._fitted(
            lambda chars: f"{RECALLED} nothing] {clip(text, chars)}", len(text), tokens
        )

    def _fitted(self, answer: Callable[[int], str], chars: int, tokens: int) -> str:
        """The longest answer that fits, of those with up to `chars` characters of content."""
        chars = min(chars, 12 * tokens)
        while (used := self._meter.count(text := answer(chars))) > tokens and chars > 1:
            chars = max(1, min(chars - 1, chars * tokens // used))
        return text

    def _fetch(self, ref: Any, offset: Any, tokens: int) -> str:
        number, start, last = _number(ref), _number(offset or 0), len(self._records) - 1
        if number is not None and self._may_have_moved(number):
            return self.refusal(
                f"#{number} is gone: this history was stored trimmed. Try a query.", tokens
            )
        if number is None or number > last:
            return self.refusal(f"ref is a number from 0 to {last}, not {ref!r:.30}.", tokens)
        record = self._records[number]
        if start is None or start > len(record.text):
            return self.refusal(
                f"offset is from 0 to {len(record.text)}, not {offset!r:.30}.", tokens
            )

        def page(chars: int) -> str:
            stop = start + chars
            if stop >= len(record.text):
                return f"{RECALLED} {record.title}]\n{record.text[start:]}"
            stop = record.text.rfind("\n", start + chars // 2, stop) + 1 or stop
            more = f"[{len(record.text) - stop} more characters: ref={number}, offset={stop}]"
            return f"{RECALLED} {record.title}]\n{record.text[start:stop]}\n{more}"

        return self._fitted(page, len(record.text) - start, tokens)

    def _may_have_moved(self, number: int) -> bool:
        """Whether the caller stored what `fit` returned, and this number may be an old one."""
        if first := next((group for group in self._groups if _is_stored_by_caller(group)), None):
            gap = _GAP(first.stored)
            is_first_gap = gap and 0 <= int(gap[1]) - first.start <= 1
            return number >= first.start or not is_first_gap
        mark = f" #{number} omitted …]"  # in an earlier message, it shows that one has moved up
        return any(mark in record.text for record in self._records[:number] if record.searched)

    def _search(self, query: str, tokens: int) -> str:
        for index in range(len(self._passages), len(self._records)):
            self._passages.append(list(self._add(index)))
        footer = "[Best first. Give ref to read one whole, or other words for more.]"
        found, left = list[str](), tokens - self._meter.count(f"{RECALLED} matches]\n{footer}\n")
        hits = [tuple(map(int, key.split())) for key, _ in self._index.search(query, 150)]
        for index, start, stop in hits:
            for passage in self._passages_of(self._records[index], start, stop, query, not found):
                if (cost := self._meter.count(f"{passage}\n")) <= left:
                    found.append(passage)
                    left -= cost
                    break
            if not found:  # the best match must not give way to lesser ones
                return self.refusal(f"Too long to show. Try ref={index}, offset={start}.", tokens)
        if not found:
            return self.refusal("No earlier message matches. Try other words, or a ref.", tokens)
        return "\n".join([f"{RECALLED} matches]", *found, footer])

    def _add(self, index: int) -> Iterator[str]:
        record = self._records[index]
        for start, end in record.searched:
            while start < end:
                stop = min(end, start + _PASSAGE_CHARS)
                stop = stop if stop == end else max(start + 1, end_before(record.text, start, stop))
                key = f"{index} {start} {stop}"
                self._index.add(key, record.text[start:stop], record.message.speaker)
                yield key
                start = stop

    def _passages_of(
        self, record: _Record, start: int, stop: int, query: str, is_best: bool
    ) -> Iterator[str]:
        """Ways to show a hit, longest first: a short message whole, or its matching lines."""
        text = record.text[start:stop]
        if len(text) <= 600 and (start, stop) in record.searched:
            yield f"[{record.title}] {text}"
            if not is_best:
                return
        spans: list[Span] = []
        opening = [(0, min(200, len(text)))] if is_best else []
        for low, high in matching_spans(query, text) or opening:
            if len(spans) < (8 if is_best else 3) and all(b <= low or high <= a for a, b in spans):
                spans.append((low, high))
        while spans:
            lines = "\n".join(text[slice(*span)] for span in sorted(spans))
            yield f"[{record.title}, lines from offset={start + min(spans)[0]}] {lines}"
            del spans[len(spans) // 2 :]


# ---- Summaries ---------------------------------------------------------------------------------

_MOST_LOOKUPS = 2000  # for an earlier summary
_LEAST_SUMMARIZED_TOKENS = 4000


class _Summarizer:
    """Keeps a running summary of what has left, under a hash of the messages that it covers."""

    def __init__(
        self, summarize: Callable[[str, str], str], shared: MutableMapping[str, str] | None
    ) -> None:
        self._summarize, self._is_shared = summarize, shared is not None
        self._summaries = {} if shared is None else shared

    def __call__(self, digests: Sequence[Digest], left: int, tokens: int) -> tuple[str, str]:
        keys, summary = [*accumulate(digests, _chained, initial="")], ""
        try:
            covered, summary = self._newest(keys, left, digests)
            if covered >= left:
                return _tidy(summary), "reused"
            text = _transcript(digests[covered:left], max(_LEAST_SUMMARIZED_TOKENS, 8 * tokens))
            answer = self._summarize(text, summary)
            if not isinstance(answer, str) or not answer.strip():
                raise ValueError(f"summarize returned {answer!r:.40}, not a summary")
            summary = answer
            if not self._is_shared and len(self._summaries) > 8:
                del self._summaries[next(iter(self._summaries))]
            self._summaries[keys[left]] = summary
        except Exception:
            _LOG.warning("a summary could not be made or stored", exc_info=True)
            return _tidy(summary), "failed"
        return _tidy(summary), "new"

    def _newest(self, keys: list[str], left: int, digests: Sequence[Digest]) -> tuple[int, str]:
        """The summary of just what has left, or else the latest, and how many groups it covers."""
        for covered in (left, *range(len(keys) - 1, max(0, len(keys) - _MOST_LOOKUPS), -1)):
            if (summary := self._summaries.get(keys[covered])) is not None:
                return covered, summary
        stored = (re.search(rf"{SUMMARY}((?:\n .*)+)", d.group.stored) for d in reversed(digests))
        return 0, next((_tidy(found[1]) for found in stored if found), "")


def _chained(key: str, digest: Digest) -> str:
    """A system prompt is left out, since it may hold the time."""
    entries = digest.group.given if digest.group.role != "system" else []
    content = dump([[e.message.label, *(part.text for part in e.parts)] for e in entries])
    return hashlib.sha256(f"{key}{content}".encode("utf-8", "surrogatepass")).hexdigest()


def _tidy(summary: str) -> str:
    return "\n".join(line.strip() for line in masked(summary).splitlines() if line.strip())


def _transcript(digests: Sequence[Digest], tokens: int) -> str:
    """Messages as text for a model, the longest of them cut so that they take about `tokens`."""
    spoken = [digest for digest in digests if digest.group.role != "system"]
    most = max(100, water_level([digest.tokens for digest in spoken], tokens))
    spent = accumulate(min(most, digest.tokens) for digest in reversed(spoken[1:]))
    newest = spoken[len(spoken) - sum(total <= tokens for total in spent) :]
    skipped = len(spoken) - len(newest) - 1  # after the first, which is usually the task
    lines = [_as_text(digest, most) for digest in spoken[:1] + newest]
    if skipped > 0:
        lines.insert(1, f"[{skipped} steps omitted]")
    return "\n".join(lines)


def _as_text(digest: Digest, tokens: int) -> str:
    lines = [digest.group.stored.partition(SUMMARY)[0]] if digest.group.stored else []
    for entry in digest.within(tokens):
        parts = (p for p in entry.parts if p.kind in ("said", "result", "fixed", "arguments"))
        lines.append(f"{entry.message.who}: {' '.join(part.text for part in parts)}")
    return "\n".join(lines)
