"""Read a conversation log from disk, and detect its layout."""

from __future__ import annotations

import json
import logging
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from memory_logs_agents import readable_session, rewound_in, session_layout, sessions_of
from memory_logs_files import (
    ChatBuilder,
    CutOff,
    FilePath,
    History,
    LoggedChat,
    LoggedMessage,
    NotRecords,
    Records,
    dated,
    has_keys,
    history_of,
    is_message,
    is_request,
    lower_keys,
    message_of,
    name_of,
    optional,
    read_records,
    request_in,
    required,
)
from memory_messages import MessageError, json_text

__all__: list[str] = []  # for the library's own use

# ---- Detecting the layout -----------------------------------------------------------------------

LOCOMO = "LoCoMo"
OWN_EXPORT = "a user's export"
_KNOWN_LAYOUTS = (
    "The known ones are Claude Code, Codex, Gemini CLI, a ChatGPT or Claude.ai export, ShareGPT, "
    "LangChain's dumps, and a provider's messages or requests"
)
_LAYOUT_SAMPLE = 20  # records that decide the layout

_LOG = logging.getLogger(__name__)

T = TypeVar("T")
Watch = Callable[[Records], Iterable[tuple[str, Any]]]  # yields the records, and may show progress


class Log(NamedTuple):
    layout: str
    chats: list[LoggedChat]
    samples: Records  # the raw records of LoCoMo, with its questions, or of a user's export
    rewound: Collection[str] = ()  # the ids of messages that a rewind undid

    def histories(self) -> list[History]:
        return [history_of(chat) for chat in self.chats]


def read_log(path: FilePath, watch: Watch = iter, keeps_exports: bool = False) -> Log:
    """Read a log's non-empty conversations. `keeps_exports` also accepts a user's export."""
    try:
        records = _whole_records(path)
        if keeps_exports and has_keys(records[:1], "format", "memories"):
            return Log(OWN_EXPORT, [], records)
        layout, chats = _chats(name_of(path), records, watch)
    except NotRecords as error:
        raise ValueError(f"{error}, so it is in no known layout. {_KNOWN_LAYOUTS}") from None
    if not any(chats):
        raise ValueError(f"{name_of(path)}: has the layout of {layout}, but holds no messages")
    rewound = rewound_in(layout, records) if layout == session_layout(records) else ()
    return Log(layout, list(filter(None, chats)), records if layout == LOCOMO else [], rewound)


def read_to_import(path: FilePath, watch: Watch = iter) -> Log:
    """Like `read_log`, but accept a user's export, and skip a session's damaged lines."""
    try:
        return read_log(path, watch, keeps_exports=True)
    except ValueError as error:
        layout, records = readable_session(path)
        chats = sessions_of(layout, name_of(path), records) if records else []
        if not any(chats):
            raise
        _LOG.warning("warning: %s; the lines that cannot be read are left out", error)
        return Log(layout, list(filter(None, chats)), [], rewound_in(layout, records))


def latest(logs: list[list[T]]) -> list[list[T]]:
    """Drop each history that is a prefix of a later one, as in a log of every request."""

    def is_continued(k: int) -> bool:
        later = (log for log in logs[k + 1 : k + 20] if len(log) > len(logs[k]))
        return any(log[: len(logs[k])] == logs[k] for log in later)

    return [log for k, log in enumerate(logs) if not is_continued(k)]


def _whole_records(path: FilePath) -> Records:
    """Read the records. Only a coding agent's session, which may be running, may end mid-line."""
    try:
        return read_records(path)
    except CutOff as error:
        if not session_layout(error.records):
            raise
        _LOG.warning("warning: %s; that last line is left out", error)
        return error.records


def _chats(name: str, records: Records, watch: Watch) -> tuple[str, list[LoggedChat]]:
    if is_locomo(lower_keys(records[0][1])):
        return LOCOMO, [locomo_chat(*record) for record in records]
    layout = session_layout(records)
    if layout:
        return layout, [_validated(name, chat) for chat in sessions_of(layout, name, records)]
    if has_keys(records, "mapping"):
        return "ChatGPT export", _export_chats(watch(records), chatgpt_chat)
    if has_keys(records, "chat_messages"):
        return "Claude.ai export", _export_chats(watch(records), claude_ai_chat)
    if has_keys(records, "conversations") and not has_keys(records, "messages"):
        return "ShareGPT", _export_chats(watch(records), sharegpt_chat)
    if is_request(records[0][1]):
        return "lists of messages", [_validated(at, request_in(at, r)) for at, r in watch(records)]
    sampled = [record for _, record in records[:_LAYOUT_SAMPLE]]
    if sum(map(is_message, sampled)) < len(sampled) / 2:
        raise NotRecords(f"{name}: holds no list of messages")
    chat = [dated(message_of(*record)) for record in records]
    return "messages", [_validated(name, chat, [place for place, _ in records])]


def _export_chats(
    records: Iterable[tuple[str, Any]], convert: Callable[[str, Any], LoggedChat]
) -> list[LoggedChat]:
    """An export's conversations. Damaged ones are skipped, unless no other is left."""
    chats = []
    errors = []
    for place, record in records:
        try:
            chats.append(_validated(place, convert(place, record)))
        except ValueError as error:
            errors.append(error)
    if errors and not any(chats):
        raise errors[0]
    if errors:
        _LOG.warning("warning: left out %d conversation(s); the first: %s", len(errors), errors[0])
    return chats


def _validated(place: str, chat: LoggedChat, places: Sequence[str] = ()) -> LoggedChat:
    """Validate a chat by running `fit` on it. An error gives the location in the file."""
    from memory_context import MemoryContext  # slow to import, and most commands do not need it

    try:
        if chat:
            MemoryContext(sys.maxsize, count_tokens=len).fit(history_of(chat))
    except MessageError as error:
        where = places[error.index] if places else f"{place}, message {error.index}"
        raise ValueError(f"{where}: {error.cause}") from None
    return chat


# ---- Exports of chats, whose calls have no ids --------------------------------------------------

_SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")

# Markup for ChatGPT's interface: a linked name, and widgets such as citations and pictures.
_ENTITY = re.compile(r'\ue200entity\ue202\["\w*", ?"([^"\ue200]*)"[^\ue200\ue201]*\ue201')
_WIDGET = re.compile(r"\ue200[^\ue200\ue201]*\ue201|[\ue203-\ue206]|【[\d:]+†[^【】]*】")


def _json_in(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _chatgpt_branch(place: str, conversation: Any) -> list[dict[str, Any]]:
    """The messages from the root to the current node. Other branches were edited away."""
    nodes = required(place, conversation, "mapping", dict)
    key = optional(place, conversation, "current_node", str) or next(reversed(nodes), "")
    branch = {}
    while key and key not in branch:
        node = required(place, nodes, key, dict)
        branch[key] = optional(place, node, "message", dict)
        key = optional(place, node, "parent", str)
    return [message for message in reversed(branch.values()) if message]


def _chatgpt_content(place: str, content: dict[str, Any]) -> str | list[dict[str, Any]]:
    """A message's text, with its images if it has any. Reasoning has none of these fields."""
    parts = optional(place, content, "parts", list)
    parts = parts or [content.get("text") or content.get("result")]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    text = "\n".join(text for text in texts if text and isinstance(text, str))
    text = _WIDGET.sub("", _ENTITY.sub(r"\1", text))
    urls = (part.get("asset_pointer") for part in parts if isinstance(part, dict))
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls if url]
    if not images:
        return text
    return [{"type": "text", "text": text}, *images] if text else images


def chatgpt_chat(place: str, conversation: Any) -> LoggedChat:
    log = ChatBuilder()
    for message in _chatgpt_branch(place, conversation):
        author = required(place, message, "author", dict)
        role = required(place, author, "role", str).strip().lower()
        content = _chatgpt_content(place, optional(place, message, "content", dict))
        tool = optional(place, message, "recipient", str) or "all"
        metadata = optional(place, message, "metadata", dict)
        log.time = message.get("create_time") or log.time or conversation.get("create_time")
        if role == "tool" and log.waiting:
            log.say(role, content)
        elif metadata.get("is_visually_hidden_from_conversation") or not content:
            continue
        elif role == "assistant" and tool != "all":
            is_object = isinstance(content, str) and isinstance(_json_in(content), dict)
            log.call([(tool, content if is_object else {"input": content})])
        else:
            log.say(role, content)
    return [
        said._replace(is_private=bool(conversation.get("is_do_not_remember"))) for said in log.chat
    ]


def claude_ai_chat(place: str, conversation: Any) -> LoggedChat:
    """Read only the text blocks, since a message's own `text` field may include thinking."""
    chat = LoggedChat()
    for k, message in enumerate(required(place, conversation, "chat_messages", list)):
        where = f"{place}, message {k}"
        sender = required(where, message, "sender", str).strip().lower()
        blocks = optional(where, message, "content", list)
        text_blocks = (block for block in blocks if optional(where, block, "type", str) == "text")
        texts = (optional(where, block, "text", str) for block in text_blocks)
        text = "\n\n".join(texts) if blocks else optional(where, message, "text", str)
        if text.strip():
            said = {"role": _SHAREGPT_ROLES.get(sender, sender), "content": text}
            chat.append(
                LoggedMessage(said, message.get("created_at") or conversation.get("created_at"))
            )
    return chat


def sharegpt_chat(place: str, conversation: Any) -> LoggedChat:
    log = ChatBuilder(optional(place, conversation, "system", str))
    for i, turn in enumerate(required(place, conversation, "conversations", list)):
        where = f"{place}, turn {i}"
        keys = ("role", "content") if optional(where, turn, "role", str) else ("from", "value")
        role, text = (required(where, turn, key, str) for key in keys)
        role = role.strip().lower()
        role = _SHAREGPT_ROLES.get(role, role)
        if role == "function_call":
            given = _json_in(text) or text
            calls = given if isinstance(given, list) else [given]
            log.call([(required(where, c, "name", str), c.get("arguments", {})) for c in calls])
        elif role == "tool" and len(log.waiting) > 1:  # one observation answers them all
            results = _json_in(text)
            if not (isinstance(results, list) and len(results) == len(log.waiting)):
                results = [text] + [""] * (len(log.waiting) - 1)
            for result in results:
                log.say(role, json_text(result))
        else:
            log.say(role, text)
    return log.chat


# ---- LoCoMo -------------------------------------------------------------------------------------

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DATE = re.compile(r"(\d{1,2}):(\d\d) ?([ap])m on (\d{1,2}) ([a-z]{3})[a-z]*,? (\d{4})")


class Utterance(NamedTuple):
    turn_id: str
    speaker: str
    text: str
    time: str | None


def is_locomo(record: Any) -> bool:
    return isinstance(record, dict) and "qa" in record


def utterances(place: str, sample: Any) -> Iterator[Utterance]:
    parts = required(place, sample, "conversation", dict)
    sessions = [key for key in parts if re.fullmatch(r"session_\d{1,9}", key)]
    for key in sorted(sessions, key=lambda key: int(key.partition("_")[2])):
        time = _locomo_time(f"{place}, {key}", parts.get(f"{key}_date_time"))
        for i, turn in enumerate(required(place, parts, key, list)):
            where = f"{place}, {key}, turn {i}"
            turn_id, speaker, text = (
                required(where, turn, k, str) for k in ("dia_id", "speaker", "text")
            )
            yield Utterance(turn_id, speaker, text, time)


def locomo_chat(place: str, sample: Any) -> LoggedChat:
    """Whoever speaks first is the user, and the other the assistant."""
    said = list(utterances(place, lower_keys(sample)))
    roles = {first.speaker: "user" for first in said[:1]}
    return [
        LoggedMessage({"role": roles.get(name, "assistant"), "name": name, "content": text}, time)
        for _, name, text, time in said
    ]


def _locomo_time(place: str, text: Any) -> str | None:
    """Turn "1:56 pm on 8 May, 2023" into ISO 8601, whatever the locale."""
    if text is None:
        return None
    match = _DATE.fullmatch(str(text).strip().lower())
    if match:
        hour, minute, half, day, month, year = match.groups()
        hours = int(hour) % 12 + (12 if half == "p" else 0)
        with suppress(ValueError):
            date = (int(year), _MONTHS.index(month) + 1, int(day))
            return datetime(*date, hours, int(minute)).isoformat()
    raise ValueError(f"{place}: {text!r:.60} is not a date like '1:56 pm on 8 May, 2023'")
