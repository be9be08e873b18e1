"""Fit a chat history into a token budget. Copy it with the other `memory_*.py` files.

    >>> context = MemoryContext(max_tokens=120)
    >>> history = [{"role": "user", "content": "Plan my trip. Never book a night flight."}]
    >>> for day in range(1, 30):
    ...     history.append({"role": "assistant", "content": f"Day {day} is planned."})
    ...     history.append({"role": "user", "content": "Go on."})
    >>> sent = context.fit(history)
    >>> sent[0] == history[0] and sent[-1] == history[-1] and len(sent) < 15
    True

`fit` has four stages: `memory_formats` reads the messages, `memory_excerpts` finds shorter ways to
say each, `memory_planner` chooses among those, and `memory_formats` writes the plan back. This
file holds the public class, and what it remembers from one call to the next.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from memory_engine import check_function, check_integer, estimate_tokens
from memory_excerpts import TOOL_KINDS
from memory_formats import (
    Entry,
    Group,
    Message,
    MessageError,
    Meter,
    dump,
    plain,
    read,
    regroup,
    write,
)
from memory_planner import Plan, Planner

__all__ = ["MemoryContext"]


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


class MemoryContext:
    """Fits chat histories into `max_tokens`, system messages included.

    A message costs 4 tokens, plus `count_tokens` of its text, reasoning, tool names and arguments,
    plus `media_tokens` for each image, sound or file. Messages for which `pin` returns true stay
    whole.

    `tool_kinds` maps a tool's name to "read", "change", "latest" or "keep", where its name would
    mislead. `is_observation` says whether a user-role message is tool output or a harness's
    reminder, or returns None to leave that to the defaults.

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
    ) -> None:
        if thinking not in ("strip", "keep"):
            raise ValueError(f"thinking must be 'strip' or 'keep', not {thinking!r}")
        self._max_tokens = check_integer("max_tokens", max_tokens, 1)
        self._count_tokens = check_function("count_tokens", count_tokens) or estimate_tokens
        self._media_tokens = check_integer("media_tokens", media_tokens, 0)
        self._pin = check_function("pin", pin)
        self._thinking = thinking
        self._tool_kinds = _checked_kinds(tool_kinds)
        self._is_observation = check_function("is_observation", is_observation)
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        self._meter = Meter(partial(_checked_count, self._count_tokens), self._media_tokens)
        self._copies: list[Any] = []
        self._messages: list[Message] = []
        self._groups: list[Group] = []
        self._planner = Planner(self._meter, self._tool_kinds, self._thinking == "keep")
        self._plan = Plan([], {})

    def __getstate__(self) -> dict[str, Any]:
        """The settings alone: all else is a cache."""
        names = ("max_tokens", "count_tokens", "media_tokens", "pin", "thinking", "tool_kinds")
        return {name: getattr(self, f"_{name}") for name in (*names, "is_observation")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if meter := state.get("_meter"):  # as release 0.1 pickled it
            state = {"max_tokens": state["_max_tokens"], "pin": state["_pin"], **vars(meter)}
            state["thinking"] = "strip" if state.pop("strip_thinking") else "keep"
        MemoryContext.__init__(self, **state)

    def fit(self, messages: Sequence[Any]) -> list[Any]:
        """Return the history to send: valid, within the budget, and in the format given.

        The input is never changed. Messages that stay as they were are the same objects.
        """
        return [write(entry, messages) for entry in self._planned(messages, messages)]

    def explain(self) -> list[dict[str, Any]]:
        """Say of each message in the last `fit` whether it was kept, shortened, ghosted or dropped.

        Each entry has `index`, `role`, `action`, `reason`, `tokens` and `tokens_sent`.
        """
        with self._lock:
            plan, report = self._plan, []
            shown = {entry.source: entry for entry in plan.entries}
            for index, message in enumerate(self._messages if plan.entries else ()):
                entry = shown.get(index)
                action, reason = _fate(index, entry, plan)
                report.append(
                    {
                        "index": index,
                        "role": message.label,
                        "action": action,
                        "reason": reason,
                        "tokens": message.tokens,
                        "tokens_sent": entry.tokens if entry else 0,
                    }
                )
            return report

    def apply(self, messages: list[Any], *, count_tokens: object = None) -> None:
        """Fit LangChain messages in place: `ContextEditingMiddleware(edits=[context])`.

        LangChain's counter takes whole messages, so this context's own is used instead.
        """
        raws = [_from_langchain(message) for message in messages]
        result = []
        for entry in self._planned(raws, messages):
            if entry.source is None:
                result += sys.modules["langchain_core.messages"].convert_to_messages([entry.raw])
            elif entry.edits:
                result.append(_to_langchain(messages[entry.source], write(entry, raws)))
            else:
                result.append(messages[entry.source])
        messages[:] = result

    def input_filter(self, data: Any) -> Any:
        """Fit an OpenAI Agents call: `RunConfig(call_model_input_filter=context.input_filter)`."""
        instructions = data.model_data.instructions
        system = [{"role": "system", "content": instructions}] if instructions else []
        fitted = self.fit([*system, *data.model_data.input])
        return replace(data.model_data, input=fitted[len(system) :])

    def _planned(self, messages: Sequence[Any], originals: Sequence[Any]) -> list[Entry]:
        if isinstance(messages, (str, bytes)) or not isinstance(messages, Sequence):
            raise TypeError(f"messages must be a list, not {type(messages).__name__}")
        if not messages:
            raise ValueError("messages is empty")
        with self._lock:
            try:
                self._catch_up(messages, originals)
                self._plan = self._planner.plan(self._max_tokens)
            except BaseException:
                self._reset()  # the cache may be half updated
                raise
            return self._plan.entries

    def _catch_up(self, messages: Sequence[Any], originals: Sequence[Any]) -> None:
        """Read what is new or changed, and regroup from the first change that matters."""
        known = same = min(len(messages), len(self._messages))
        has_hooks = self._pin or self._is_observation
        for index, raw in enumerate(messages):
            if index < known and raw == self._copies[index]:
                if not has_hooks:
                    continue
                message = replace(self._messages[index])
            else:
                message = self._read(index, raw)
            if has_hooks:
                self._judge(message, originals[index])
            if index >= known or not _is_alike(message, self._messages[index]):
                same = min(same, index)
                self._messages[index : index + 1] = [message]
        del self._copies[len(messages) :], self._messages[len(messages) :]
        regroup(self._groups, self._messages, same, self._meter)
        self._planner.update(self._groups)

    def _read(self, index: int, raw: Any) -> Message:
        try:
            copy = plain(raw)
            message = read(copy)
        except ValueError as error:
            raise MessageError(index, str(error)) from None
        self._copies[index : index + 1] = [copy]
        old = self._messages[index] if index < len(self._messages) else None
        is_counted = old is not None and old.parts == message.parts
        message.tokens = old.tokens if old and is_counted else self._meter.price(message.parts)
        return message

    def _judge(self, message: Message, original: Any) -> None:
        message.pinned = bool(self._pin and self._pin(original))
        if self._is_observation and message.role == "user" and not message.results:
            verdict = self._is_observation(original)
            message.observed = None if verdict is None else bool(verdict)


def _is_alike(new: Message, old: Message) -> bool:
    """Whether a plan would be the same. Of a system message only the size matters."""
    if new.role == old.role == "system":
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


def _from_langchain(message: Any) -> dict[str, Any]:
    kind = message.type.removesuffix("MessageChunk").lower()
    role = {"human": "user", "ai": "assistant"}.get(kind) or getattr(message, "role", kind)
    calls = [
        {"id": call.get("id"), "function": {"name": call["name"] or "", "arguments": call["args"]}}
        for call in (
            *getattr(message, "tool_calls", ()),
            *getattr(message, "invalid_tool_calls", ()),
        )
    ]
    raw = {"role": role, "content": message.content, "name": message.name, "tool_calls": calls}
    raw["reasoning_content"] = message.additional_kwargs.get("reasoning_content")
    return raw | {key: getattr(message, key, None) for key in ("tool_call_id", "status")}


def _to_langchain(original: Any, raw: dict[str, Any]) -> Any:
    """Write the edits back, to every place where LangChain keeps a call's arguments."""
    update, calls = {"content": raw["content"]}, iter(raw["tool_calls"])
    for name in ("tool_calls", "invalid_tool_calls"):
        if listed := getattr(original, name, None):
            update[name] = [old | {"args": next(calls)["function"]["arguments"]} for old in listed]
    if reasoning := raw.get("reasoning_content"):
        update["additional_kwargs"] = original.additional_kwargs | {"reasoning_content": reasoning}
    arguments = {call["id"]: call["function"]["arguments"] for call in raw["tool_calls"]}
    for block in (b for b in raw["content"] if isinstance(b, dict)):
        if (given := arguments.get(block.get("call_id") or block.get("id"))) is not None:
            for key in block.keys() & {"input", "args", "arguments"}:
                block[key] = (
                    dump(given) if key == "arguments" and isinstance(given, dict) else given
                )
    return original.model_copy(update=update)
