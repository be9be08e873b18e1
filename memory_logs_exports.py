"""Exports of chats, whose calls have no ids: ChatGPT's, and ShareGPT."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from itertools import count
from typing import Any

from memory_logs_files import (
    Chat,
    Dated,
    optional,
    required,
)
from memory_logs_requests import system_of, tool_call
from memory_messages_copies import dump

__all__: list[str] = []  # for the library's own use

_SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")

# What ChatGPT's page draws: a name that it links, and citations, pictures and the like.
_ENTITY = re.compile(r'\ue200entity\ue202\["\w*", ?"([^"\ue200]*)"[^\ue200\ue201]*\ue201')
_WIDGET = re.compile(r"\ue200[^\ue200\ue201]*\ue201|[\ue203-\ue206]|【[\d:]+†[^【】]*】")


class _Transcript:
    """Builds OpenAI Chat messages from a layout whose calls have no ids."""

    def __init__(self, system: Any = None) -> None:
        self.chat, self.waiting, self._ids = system_of(system), list[str](), count()
        self.time: Any = None  # of what is said next

    def call(self, calls: Sequence[tuple[str, Any]]) -> None:
        made = [tool_call(f"call_{next(self._ids)}", *call) for call in calls]
        if self.waiting and self.chat[-1].message["role"] == "assistant":  # they are made together
            self.chat[-1].message["tool_calls"] += made
        else:
            self.chat.append(Dated({"role": "assistant", "content": None, "tool_calls": made}))
            self.waiting = []
        self.waiting += [call["id"] for call in made]

    def say(self, role: str, content: Any) -> None:
        message = {"role": role, "content": content}
        if role != "tool":
            self.waiting = []
        elif self.waiting:
            message["tool_call_id"] = self.waiting.pop(0)
        self.chat.append(Dated(message, self.time))


def _json_in(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _chatgpt_branch(place: str, talk: Any) -> list[dict[str, Any]]:
    """The messages that lead to the one on the screen. Other branches were edited or redone."""
    nodes = required(place, talk, "mapping", dict)
    key, branch = optional(place, talk, "current_node", str) or next(reversed(nodes), ""), {}
    while key and key not in branch:
        node = required(place, nodes, key, dict)
        branch[key] = optional(place, node, "message", dict)
        key = optional(place, node, "parent", str)
    return [message for message in reversed(branch.values()) if message]


def _chatgpt_content(place: str, content: dict[str, Any]) -> str | list[dict[str, Any]]:
    """A message's text, with its images if it has any. Reasoning has none of these fields."""
    parts = optional(place, content, "parts", list) or [
        content.get("text") or content.get("result")
    ]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    text = "\n".join(text for text in texts if text and isinstance(text, str))
    text = _WIDGET.sub("", _ENTITY.sub(r"\1", text))
    urls = (part.get("asset_pointer") for part in parts if isinstance(part, dict))
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls if url]
    if not images:
        return text
    return [{"type": "text", "text": text}, *images] if text else images


def chatgpt_chat(place: str, talk: Any) -> Chat:
    log = _Transcript()
    for message in _chatgpt_branch(place, talk):
        role = (
            required(place, required(place, message, "author", dict), "role", str).strip().lower()
        )
        content = _chatgpt_content(place, optional(place, message, "content", dict))
        tool = optional(place, message, "recipient", str) or "all"
        marks = optional(place, message, "metadata", dict)
        log.time = message.get("create_time") or log.time or talk.get("create_time")
        if role == "tool" and log.waiting:
            log.say(role, content)
        elif marks.get("is_visually_hidden_from_conversation") or not content:
            continue
        elif role == "assistant" and tool != "all":
            is_object = isinstance(content, str) and isinstance(_json_in(content), dict)
            log.call([(tool, content if is_object else {"input": content})])
        else:
            log.say(role, content)
    return log.chat


def sharegpt_chat(place: str, talk: Any) -> Chat:
    log = _Transcript(optional(place, talk, "system", str))
    for i, turn in enumerate(required(place, talk, "conversations", list)):
        where = f"{place}, turn {i}"
        keys = ("role", "content") if optional(where, turn, "role", str) else ("from", "value")
        role, text = (required(where, turn, key, str) for key in keys)
        role = _SHAREGPT_ROLES.get(role.strip().lower(), role.strip().lower())
        if role == "function_call":
            calls = given if isinstance(given := _json_in(text) or text, list) else [given]
            log.call([(required(where, c, "name", str), c.get("arguments", {})) for c in calls])
        elif role == "tool" and len(log.waiting) > 1:  # one observation answers them all
            each = _json_in(text)
            if not (isinstance(each, list) and len(each) == len(log.waiting)):
                each = [text] + [""] * (len(log.waiting) - 1)
            for result in each:
                log.say(role, result if isinstance(result, str) else dump(result))
        else:
            log.say(role, text)
    return log.chat
