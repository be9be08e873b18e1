"""Fit a chat history into a token budget.

    >>> context = MemoryContext(max_tokens=120)
    >>> history = [{"role": "user", "content": "Plan my trip. Never book a night flight."}]
    >>> for day in range(1, 30):
    ...     history.append({"role": "assistant", "content": f"Day {day} is planned."})
    ...     history.append({"role": "user", "content": "Go on."})
    >>> sent = context.fit(history)
    >>> sent[0] == history[0] and sent[-1] == history[-1] and len(sent) < 15
    True

`fit` parses the messages into a neutral form (`memory_messages*`), plans what to show of each
(`memory_fit_*`), and writes the plan back in the caller's format. This file holds the public class,
its cache of parsed messages, and its report on the last call.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import compress, count, takewhile
from operator import attrgetter, ne
from typing import Any, cast

from memory_engine import check_function, check_integer, check_text, checked_count, estimate_tokens
from memory_fit_calls import TOOL_KINDS, Kind
from memory_fit_choice import NoRoom
from memory_fit_notes import Settings
from memory_fit_planner import FIT_LOG, Plan, Planner, Summarizer
from memory_fit_recall import RECALL_ARGUMENTS, RECALL_DESCRIPTION, RECALL_TOOL, Archive
from memory_messages import (
    MESSAGE_TOKENS,
    Entry,
    Message,
    MessageError,
    ModelTraits,
    common_length,
    plain,
    size,
    system_text,
    tool_declaration,
    tools_text,
    traits_for,
)
from memory_messages_formats import read, snapshot, without_thinking, write
from memory_messages_groups import Group, Meter, regroup

__all__ = ["MemoryContext"]


def _checked_kinds(tool_kinds: Mapping[str, str] | None) -> dict[str, Kind]:
    if tool_kinds is None:
        return {}
    if not isinstance(tool_kinds, Mapping):
        raise TypeError(f"tool_kinds must be a dict, not {type(tool_kinds).__name__}")
    for name, kind in tool_kinds.items():
        if not isinstance(name, str):
            raise TypeError(f"tool_kinds must have tool names as its keys, not {name!r}")
        if kind not in TOOL_KINDS:
            raise ValueError(f"tool_kinds[{name!r}] must be one of {TOOL_KINDS}, not {kind!r}")
    return cast("dict[str, Kind]", dict(tool_kinds))


def _check_history(messages: Sequence[Any]) -> None:
    if isinstance(messages, (str, bytes)) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list, not {type(messages).__name__}")
    if not messages:
        raise ValueError("messages is empty")


def _scaled_estimate(traits: ModelTraits, text: str) -> int:
    return traits.scaled(estimate_tokens(text))


class MemoryContext:
    """Fits chat histories into `max_tokens`, system messages included.

    A message costs 4 tokens, plus `count_tokens` of its text, reasoning, tool names and arguments,
    plus `media_tokens` for each image, sound or file. Messages for which `pin` returns true stay
    whole.

    `model` is the name of the model that gets the prompt. For Claude, the default `count_tokens` is
    scaled to its tokenizer. With no name, the model is inferred from the history where possible.

    `tool_kinds` maps a tool's name to "read", "change", "latest" or "keep", where its name would
    mislead. `is_observation` says whether a user-role message is tool output or a harness's
    reminder, or returns None to leave that to the defaults.

    `summarize(text, previous)` adds a running summary of the omitted messages, and `summaries` is a
    mapping through which workers share those summaries.

    From 5.1 on, Claude rejects a thinking block once anything before it has changed, so a
    compaction removes the blocks before it. For an earlier Claude they stay with their messages.
    `thinking="strip"` or `"keep"` overrides that.
    """

    def __init__(
        self,
        max_tokens: int,
        model: str | None = None,
        *,
        count_tokens: Callable[[str], int] = estimate_tokens,
        media_tokens: int = 1000,
        pin: Callable[[Any], object] | None = None,
        thinking: str | None = None,
        tool_kinds: Mapping[str, str] | None = None,
        is_observation: Callable[[Any], object] | None = None,
        summarize: Callable[[str, str], str] | None = None,
        summaries: MutableMapping[str, str] | None = None,
    ) -> None:
        if model is not None:
            check_text("model", model)
        if thinking not in ("strip", "keep", None):
            raise ValueError(f"thinking must be 'strip' or 'keep', not {thinking!r}")
        is_mapping = hasattr(summaries, "__setitem__") and hasattr(summaries, "get")
        if summaries is not None and not is_mapping:
            raise TypeError(f"summaries must be a mutable mapping, not {type(summaries).__name__}")
        self.max_tokens = max_tokens
        self._model = model
        self._count_tokens = check_function("count_tokens", count_tokens) or estimate_tokens
        self._media_tokens = check_integer("media_tokens", media_tokens, 0)
        self._pin = check_function("pin", pin)
        self._thinking = thinking
        self._tool_kinds = _checked_kinds(tool_kinds)
        self._is_observation = check_function("is_observation", is_observation)
        self._summarize = check_function("summarize", summarize)
        self._summaries = summaries
        self._summarizer = Summarizer(summarize, summaries) if summarize else None
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        self._snapshots: list[Any] = []  # copies of the caller's messages, to detect changes
        self._reset_counts(ModelTraits(), 0)

    def _reset_counts(self, traits: ModelTraits, superseded: int) -> None:
        """Drop every cache that depends on how tokens are counted."""
        self._traits = traits
        self._keeps_thinking = traits.keeps_thinking_with(self._thinking)
        self._superseded = superseded  # the number of messages before Claude's compaction block
        counter: Callable[[str], int] = partial(checked_count, self._count_tokens)
        if self._count_tokens is estimate_tokens:
            counter = partial(_scaled_estimate, traits)
        self._meter = Meter(counter, self._media_tokens)
        self._count_preamble = lru_cache(2)(counter)  # the tools and the system prompt
        self._messages: list[Message] = []
        self._sizes: list[int] = []
        self._groups: list[Group] = []
        self._planner = Planner(self._settings(can_recall=False), self._summarizer)
        self._archive = Archive(self._meter)
        self._last: _FitReport | None = None

    def _settings(self, can_recall: bool) -> Settings:
        has_reasoning_content = any(map(attrgetter("has_reasoning_content"), self._messages))
        meter = replace(self._meter, adds_reasoning_content=has_reasoning_content)
        return Settings(meter, self._tool_kinds, self._keeps_thinking, can_recall)

    @property
    def model(self) -> str | None:
        return self._model

    @property
    def max_tokens(self) -> int:
        return self._max_tokens

    @max_tokens.setter
    def max_tokens(self, tokens: int) -> None:
        self._max_tokens = check_integer("max_tokens", tokens, 1)

    @property
    def stats(self) -> dict[str, Any]:
        """What the last `fit` took in and sent, and whether it compacted. Empty before one."""
        with self._lock:
            return dict(self._last.stats) if self._last else {}

    def __getstate__(self) -> dict[str, Any]:
        """Only the settings are pickled, since everything else is a cache."""
        names = """max_tokens model count_tokens media_tokens pin thinking tool_kinds is_observation
            summarize summaries""".split()
        return {name: getattr(self, f"_{name}") for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        meter = state.get("_meter")
        if meter:  # as release 0.1 pickled it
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
        messages that stay as they were are the same objects. If what must stay cannot fit, it
        raises `ValueError`.
        """
        _check_history(messages)
        if max_tokens is None:
            max_tokens = self._max_tokens
        budget = check_integer("max_tokens", max_tokens, 1)
        prompt = "" if system is None else system_text(system)
        with self._lock:
            self._sync(messages, "" if tools is None else tools_text(tools, ()))
            declarations = "" if tools is None else tools_text(tools, self._messages)
            preamble = (declarations, prompt or self._messages[-1].instructions or "")
            overhead = sum(MESSAGE_TOKENS + self._count_preamble(text) for text in preamble if text)
            plan = self._plan(budget, overhead, can_recall=f'"{RECALL_TOOL}"' in declarations)
            self._report(plan, preamble, overhead, budget - overhead)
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

        A model writes the arguments, so a bad one gets an explanation and raises no exception.
        """
        _check_history(messages)
        with self._lock:
            self._sync(messages)
            self._archive.update(self._groups)
            room = self._max_tokens - size(m for m in self._messages if m.role == "system")
            tokens = max(1, min(self._max_tokens // 5, room // 2))
            if unknown and not query and ref is None:
                return self._archive.error("The arguments are query, ref and offset.", tokens)
            return self._archive.answer(query, ref, offset, tokens)

    def strip_thinking(self, messages: Sequence[Any]) -> list[Any]:
        """Return the history without Claude's thinking, which a change of budget makes invalid."""
        _check_history(messages)
        with self._lock:
            self._sync(messages)  # also raises the error for an unreadable message
            if self._keeps_thinking:
                return list(messages)
        return [raw for raw in map(without_thinking, messages) if raw is not None]

    def recall_tool(self, format: str, *, strict: bool = False) -> dict[str, Any]:
        """Return the recall tool's declaration, for a provider's list of tools."""
        schema = {"type": "object", "properties": plain(RECALL_ARGUMENTS), "required": []}
        return tool_declaration(format, RECALL_TOOL, RECALL_DESCRIPTION, schema, strict)

    def explain(self) -> list[dict[str, Any]]:
        """Say of each message in the last `fit` whether it was kept, shortened, ghosted or dropped.

        Each entry has `index`, `role`, `action`, `reason`, `tokens`, `tokens_sent`, and its
        `position` in what `fit` returned, or None.
        """
        with self._lock:
            return self._last.explain() if self._last else []

    def _plan(self, budget: int, overhead: int, can_recall: bool) -> Plan:
        """`overhead` is the tokens of what is sent apart from the messages."""
        settings = self._settings(can_recall)
        if settings != self._planner.settings:
            self._planner = Planner(settings, self._summarizer)
        cause = f"system and tools take {overhead} of the {budget} tokens of max_tokens"
        if overhead >= budget:
            raise NoRoom(cause)
        try:
            self._planner.update(self._groups)
            return self._planner.plan(budget - overhead)
        except BaseException as error:
            self._reset()  # the cache may be half updated
            if isinstance(error, NoRoom) and overhead:
                raise NoRoom(f"{error}, since {cause}") from None
            raise

    def _report(self, plan: Plan, preamble: tuple[str, str], overhead: int, room: int) -> None:
        """Record this call, compared with the previous one, which another worker may have made."""
        first = len(list(takewhile(lambda message: message.role == "system", self._messages)))
        opening = (preamble, self._snapshots[:first])
        previous_length = self._planner.previous_call()
        last = self._last
        # The plans that extend one compaction share its `reasons`.
        is_new_compaction = plan.compacted_at > 0 and not (
            last and plan.reasons is last.plan.reasons
        )
        if last and last.messages[first : first + 1] != self._messages[first : first + 1]:
            last = None  # it was for another conversation
        sent_before: Callable[[], Sequence[Entry]]
        if last and len(last.messages) >= previous_length:  # this object made the previous call
            compacted = is_new_compaction
            sent_before = last.plan.entries.copy
        else:
            compacted = plan.compacted_at > previous_length
            sent_before = partial(self._planner.sent_at, previous_length, room)
        if last and last.opening != opening:
            sent_before = list  # the prompts differ from the start, so nothing is cached
        overhead += self._groups[-1].reminder_tokens
        tokens_in = overhead + sum(self._sizes)
        self._last = _FitReport(
            plan, list(self._messages), opening, overhead, tokens_in, compacted, sent_before
        )
        if is_new_compaction:
            self._last.log_compaction()

    def _sync(self, messages: Sequence[Any], tools: str = "") -> None:
        """Parse the new and changed messages, and regroup from the first change that matters."""
        try:
            history, changed = self._parse_changes(messages)
            traits = traits_for(self._model, history, tools)
            superseded = _superseded_count(history)
            if traits != self._traits or superseded != self._superseded:
                self._reset_counts(traits, superseded)
                changed = range(len(history))
            if self._pin or self._is_observation:  # their answers may differ from call to call
                changed = range(len(history))
            same = self._cache_messages(history, changed, messages)
            regroup(self._groups, self._messages, same, self._meter)
        except BaseException:
            self._reset()  # the cache may be half updated
            raise

    def _parse_changes(self, messages: Sequence[Any]) -> tuple[list[Message], Sequence[int]]:
        """The history in the neutral form, and the indexes of the messages that were parsed."""
        history = self._messages[: len(messages)]
        differing = compress(count(), map(ne, messages, self._snapshots))
        changed = []
        for index in [*differing, *range(len(history), len(messages))]:
            try:
                copy = snapshot(messages[index])
                if index < len(history) and copy == self._snapshots[index]:
                    continue  # an unchanged SDK object, which never equals its snapshot
                history[index : index + 1] = [read(copy)]  # this replaces or appends
            except ValueError as error:
                raise MessageError(index, str(error)) from None
            self._snapshots[index : index + 1] = [copy]
            changed.append(index)
        return history, changed

    def _cache_messages(
        self, history: list[Message], changed: Sequence[int], originals: Sequence[Any]
    ) -> int:
        """Count and flag the changed messages. Return the length of the unchanged prefix."""
        same = min(len(history), len(self._messages))
        for index in changed:
            old = self._messages[index] if index < len(self._messages) else None
            message = history[index]
            if message is old:  # work on a copy, to compare with it below
                message = replace(message)
            message.is_superseded = index < self._superseded and message.role != "system"
            if old and old.parts and old.parts == message.parts:
                message.tokens = old.tokens
            else:
                message.tokens = self._meter.weigh(message)
            self._set_flags(message, originals[index])
            if old and _plans_alike(message, old):  # update in place, so that cached plans stay
                old.parts[:] = message.parts
                old.instructions = message.instructions
            else:
                same = min(same, index)
                self._messages[index : index + 1] = [message]
                self._sizes[index : index + 1] = [message.tokens]
        for cache in (self._snapshots, self._messages, self._sizes):
            del cache[len(history) :]
        return same

    def _set_flags(self, message: Message, original: Any) -> None:
        """Set `pinned` and `observed`, with the caller's `pin` and `is_observation`."""
        is_lasting = message.parts and all(part.kind == "lasting" for part in message.parts)
        message.pinned = bool(
            is_lasting or message.is_superseded or (self._pin and self._pin(original))
        )
        if self._is_observation and message.role == "user" and not message.results:
            if message.observed and all(part.kind != "said" for part in message.parts):
                return  # its format already marks it as tool output
            verdict = self._is_observation(original)
            message.observed = None if verdict is None else bool(verdict)


def _superseded_count(history: Sequence[Message]) -> int:
    """The number of messages before the last of Claude's compaction blocks."""
    return max(compress(count(), map(attrgetter("supersedes"), history)), default=0)


def _plans_alike(new: Message, old: Message) -> bool:
    """Whether both give the same plan. For a system message, only its size and label matter."""
    if new.role == old.role == "system" and not (new.is_aside or old.is_aside):
        return new.tokens == old.tokens and new.label == old.label
    return new == old


@dataclass
class _FitReport:
    """The record of one call of `fit`, for `stats`, `explain` and the log."""

    plan: Plan
    messages: Sequence[Message]
    opening: object  # the tools, the system prompt and the leading system messages
    overhead: int  # the tokens that are sent apart from the plan's entries
    tokens_in: int
    compacted: bool
    sent_before: Callable[[], Sequence[Entry]]  # the previous prompt. Lazy, as it may need a plan

    @property
    def tokens_sent(self) -> int:
        return self.overhead + size(self.plan.entries)

    @cached_property
    def stats(self) -> dict[str, Any]:
        before = self.sent_before()
        entries = self.plan.entries
        same = common_length(before, entries)  # by identity, which is fast
        while same < min(len(before), len(entries)) and before[same] == entries[same]:
            same += 1
        return {
            "tokens_in": self.tokens_in,
            "tokens_sent": self.tokens_sent,
            "tokens_cached": self.overhead + size(entries[:same]) if before else 0,
            "compacted": self.compacted,
            "summary": self.plan.summary,
        }

    def log_compaction(self) -> None:
        """Log a compaction that is new to this object. Another worker may have sent it already."""
        FIT_LOG.log(
            logging.INFO if self.compacted else logging.DEBUG,
            "%s %d messages of %d tokens to %d of %d",
            "compacted" if self.compacted else "went on from an earlier compaction:",
            len(self.messages),
            self.tokens_in,
            len(self.plan.entries),
            self.tokens_sent,
        )
        if self.plan.summary == "cut":
            FIT_LOG.warning("the summary was too long for its room, and was cut")

    def explain(self) -> list[dict[str, Any]]:
        plan = self.plan
        positions = {entry.source: position for position, entry in enumerate(plan.entries)}
        report = []
        for index, message in enumerate(self.messages):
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


def _fate(index: int, entry: Entry | None, plan: Plan) -> tuple[str, str]:
    """The action and the reason that `explain` gives for a message."""
    if entry is None:
        if index in plan.repeated:
            return "kept", "asked about, and repeated before the request"
        if index in plan.ghosted:
            return "ghosted", "faded; a line in a note stands for it"
        return "dropped", "faded"
    if entry.message.is_superseded:
        return "kept", "before a compaction block, so the provider drops it"
    reason = plan.reasons.get(index, "recent" if plan.compacted_at else "fits")
    if entry.cut:
        return "shortened", f"{reason}, cut to fit"
    thinking_sent = sum(part.kind == "thinking" for part in entry.parts)
    if thinking_sent < sum(part.kind == "thinking" for part in entry.message.parts):
        return "shortened", f"{reason}, without its thinking"
    return "kept", reason


class _Meter:
    """Only so that a context pickled by release 0.1 can be loaded."""
