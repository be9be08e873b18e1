"""The model's tools to remember, search and forget. None of them takes a user's id."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from memory_text import clip
from memory_user_account import Account
from memory_user_ingest import FORGET_TOOL, as_one
from memory_user_prompt import joined, label_with_state, text_around, with_frame
from memory_user_records import check_name, check_size, flat, read_time
from memory_user_search import CachedIndex

__all__: list[str] = []  # for the library's own use

STATEMENT_CHARS = 1000  # of a text that a model has remembered, or is given as a result
_AROUND_TOKENS, _MOST_FOUND, _MOST_LISTED = 1000, 10, 100
REMEMBER_TOOL, SEARCH_TOOL = "remember", "search_memory"


class Tool(NamedTuple):
    run: Callable[..., str]
    description: str
    arguments: dict[str, str]  # all are texts
    required: int = 1  # how many of the first

    @property
    def schema(self) -> dict[str, Any]:
        fields = {
            name: {"type": "string", "description": about} for name, about in self.arguments.items()
        }
        return {"type": "object", "properties": fields, "required": list(fields)[: self.required]}

    def answer(self, name: str, account: Account, arguments: Any) -> str:
        try:
            return self.run(account, *self._read(name, arguments))
        except ValueError as error:
            return f"Error: {error}"

    def _read(self, name: str, given: Any) -> list[str]:
        """A model's arguments in our order, from a dict or its JSON. One left out is empty."""
        try:
            given = json.loads(given) if isinstance(given, str) else given
        except RecursionError:
            given = None
        values = [given.get(key) or "" if hasattr(given, "get") else "" for key in self.arguments]
        is_text = all(isinstance(value, str) for value in values)
        if not (is_text and all(value.strip() for value in values[: self.required])):
            raise ValueError(f"{name} takes {' and optionally '.join(self.arguments)}, as text")
        return values


def _remember(account: Account, text: str, key: str) -> str:
    check_size("text", text, STATEMENT_CHARS)
    if key:
        check_name("key", key)
    record = as_one(text, "note", read_time("time", None).isoformat(), account.secrets(None))
    account.label(record, key or None)
    return f"Remembered as {account.store_one(record).mem_id}: {flat(record.text)}"


def _search(account: Account, query: str, scope: str) -> str:
    now = read_time("time", None)
    with account.reading() as tables:
        if text := text_around(tables, query.strip(), _AROUND_TOKENS, account.count, now):
            return text
    is_whole = scope.strip().lower() == "all"
    found = account.chosen(about=query) if is_whole else account.matches(query, _MOST_FOUND, now)
    lines = []
    with account.reading() as tables:
        reader = CachedIndex(tables)
        for record in found[:_MOST_LISTED]:
            frame = [] if is_whole else with_frame(reader, record)
            before = [r for r in frame if r.address < record.address and r.holds(now)]
            text = clip(joined([*before, record]), STATEMENT_CHARS)
            lines.append(f"{record.mem_id} {record.day} {label_with_state(record, now)}: {text}")
    if len(found) > _MOST_LISTED:
        lines.append(f"… and {len(found) - _MOST_LISTED} more")
    return "\n".join(lines) or "Nothing matches. Try other words."


def _forget(account: Account, given: str) -> str:
    ids = re.findall(r"[^\s,]+", given)
    gone = account.forget(ids)
    if not gone:
        raise ValueError("no memory has that id.")
    unknown = [mem_id for mem_id in ids if mem_id not in gone]
    return f"Forgotten, but no memory has the id {unknown[0]!r:.40}." if unknown else "Forgotten."


TOOLS = {
    REMEMBER_TOOL: Tool(
        _remember,
        "Keep a fact about the user for later conversations. Use it when they ask you to remember "
        "something, or when a fact of theirs changes. Never store a password or a key.",
        {
            "text": "The fact, as a sentence that is clear without this conversation.",
            "key": "A short name for what it is about, such as home_city. It replaces the last "
            "text with the same key.",
        },
    ),
    SEARCH_TOOL: Tool(
        _search,
        "Search what the user and you said in earlier conversations. Use it when a request may "
        "depend on something that you were told before and cannot see. Each result has its id, "
        "date and speaker. Where two conflict, the later holds.",
        {
            "query": "A few words or names that the text is likely to contain. Or a result's id, "
            "to read what was said around it.",
            "scope": '"all" lists the whole of every exchange that has these words.',
        },
    ),
    FORGET_TOOL: Tool(
        _forget,
        "Erase memories for good. Use it only when the user asks you to forget something. First "
        f'find all that tells of it, replies too, with {SEARCH_TOOL} and the scope "all".',
        {"id": f"An id from {SEARCH_TOOL}, or several with spaces between them."},
    ),
}
