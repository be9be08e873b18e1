"""The tools with which a model remembers, searches and forgets. None of them takes a user's id."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from memory_user_reading import FORGET_TOOL

__all__: list[str] = []  # for the library's own use

REMEMBER_TOOL, SEARCH_TOOL = "remember", "search_memory"


class Tool(NamedTuple):
    description: str
    arguments: dict[str, str]  # all are texts, and the first is required

    @property
    def schema(self) -> dict[str, Any]:
        fields = {
            name: {"type": "string", "description": about} for name, about in self.arguments.items()
        }
        return {"type": "object", "properties": fields, "required": list(fields)[:1]}


TOOLS = {
    REMEMBER_TOOL: Tool(
        "Keep a fact about the user for later conversations. Use it when they ask you to remember "
        "something, or when a fact of theirs changes. Never store a password or a key.",
        {
            "text": "The fact, as a sentence that is clear without this conversation.",
            "key": "A short name for what it is about, such as home_city. It replaces the last "
            "text with the same key.",
        },
    ),
    SEARCH_TOOL: Tool(
        "Search what the user and you said in earlier conversations. Use it when a request may "
        "depend on something that you were told before and cannot see. Each result has its id, "
        "date and speaker. Where two conflict, the later holds.",
        {"query": "A few words or names that the text is likely to contain."},
    ),
    FORGET_TOOL: Tool(
        f"Erase one memory for good. Use it only when the user asks you to forget something. Find "
        f"its id with {SEARCH_TOOL} first, and call this for each result that tells the same.",
        {"id": f"An id from {SEARCH_TOOL}."},
    ),
}


def arguments_of(name: str, given: Any) -> list[str]:
    """A model's arguments in the tool's order, from a dict or its JSON. One left out is empty."""
    if name not in TOOLS:
        raise ValueError(f"the tools are {', '.join(TOOLS)}, not {name!r:.40}")
    given = json.loads(given) if isinstance(given, str) else given
    names = list(TOOLS[name].arguments)
    values = [given.get(key) or "" for key in names] if hasattr(given, "get") else [""]
    if not all(isinstance(value, str) for value in values) or not values[0].strip():
        raise ValueError(f"{name} takes {' and optionally '.join(names)}, as text")
    return values
