"""The sizes and texts of a log's messages, for its replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from memory_engine import estimate_tokens
from memory_logs_files import History
from memory_messages import Message, common_length
from memory_messages_copies import parsed
from memory_messages_formats import read
from memory_messages_groups import Group, regroup
from memory_messages_meter import Meter

__all__: list[str] = []  # for the library's own use

Fit = Callable[[History], History]

count_once = lru_cache(1 << 14)(estimate_tokens)  # a replay meets the same texts at every call
METER = Meter(count_once, 1000)


class Reader:
    """Reads each message object once. It holds on to the objects, so their ids stay unique."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Message]] = {}
        self._texts: dict[int, str] = {}
        self._history, self._messages, self._groups = History(), list[Message](), list[Group]()

    def __call__(self, raw: dict[str, Any]) -> Message:
        if id(raw) not in self._seen:
            message = read(raw)
            message.tokens = METER.weigh(message)
            self._seen[id(raw)] = (raw, message)
        return self._seen[id(raw)][1]

    def text(self, raw: dict[str, Any]) -> str:
        if id(raw) not in self._texts:
            self._texts[id(raw)] = _text(self(raw))
        return self._texts[id(raw)]

    def size(self, history: Iterable[dict[str, Any]]) -> int:
        return sum(self(raw).tokens for raw in history)

    def groups(self, history: History) -> list[Group]:
        """Only what differs from the last history given is grouped again."""
        same, self._history = common_length(self._history, history), []
        self._messages[same:] = map(self, history[same:])
        regroup(self._groups, self._messages, same, METER)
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
    """What the messages and the parts that can never be trimmed take."""
    messages = (read(raw) for raw in history if raw.get("role") not in ("assistant", "tool"))
    return sum(map(system_tokens_in, messages))


def system_tokens_in(message: Message) -> int:
    if message.role == "system":
        return METER.weigh(message)
    return METER.price(message.lasting) if message.lasting else 0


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
    return message.who, "\n".join(filter(None, [*lines, message.passing]))
