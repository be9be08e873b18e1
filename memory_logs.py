"""Read a log from disk, in whichever layout it has."""

from __future__ import annotations

import json
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from memory_logs_files import (
    Chat,
    CutOff,
    Dated,
    FilePath,
    History,
    NotRecords,
    Records,
    dated,
    history_of,
    is_message,
    is_request,
    lines_from,
    lower_keys,
    message_of,
    name_of,
    optional,
    read_records,
    request_in,
    required,
    system_of,
    tool_call,
)
from memory_messages import MessageError, dump
from memory_messages_formats import read
from memory_text import is_local_command, own_words

__all__: list[str] = []  # for the library's own use

# ---- Which layout it is -------------------------------------------------------------------------

LOCOMO, OWN_EXPORT = "LoCoMo", "a user's export"
_KNOWN_LAYOUTS = (
    "The known ones are Claude Code, Codex, Gemini CLI, a ChatGPT or Claude.ai export, ShareGPT, "
    "LangChain's dumps, and a provider's messages or requests"
)
_SAMPLE = 20  # records that decide the layout

_LOG = logging.getLogger(__name__)

T = TypeVar("T")
Watch = Callable[[Records], Iterable[tuple[str, Any]]]  # passes them on, and may show progress


class Log(NamedTuple):
    layout: str
    chats: list[Chat]
    samples: Records  # LoCoMo's, which also hold its questions, or those of a user's export

    def histories(self) -> list[History]:
        return [history_of(chat) for chat in self.chats]


def read_log(path: FilePath, watch: Watch = iter, keeps_exports: bool = False) -> Log:
    """Conversations with no message are left out."""
    try:
        records = _whole_records(path)
        if keeps_exports and _has(records[:1], "format", "memories"):
            return Log(OWN_EXPORT, [], records)
        layout, chats = _chats(name_of(path), records, watch)
    except NotRecords as error:
        raise ValueError(f"{error}, so it is in no known layout. {_KNOWN_LAYOUTS}") from None
    if not any(chats):
        raise ValueError(f"{name_of(path)}: has the layout of {layout}, but holds no messages")
    return Log(layout, [chat for chat in chats if chat], records if layout == LOCOMO else [])


def read_sessions(path: FilePath, offset: int) -> tuple[list[Chat], int]:
    """A coding agent's transcript from a byte on, as its hook needs it, and where it ends for now.

    Gemini CLI's is read whole each time, since a later line may change an earlier one.
    """
    records, end = lines_from(path, offset)
    if not (layout := _session_layout(records)):
        return [], offset
    chats = list(filter(None, _sessions(layout, name_of(path), records)))
    return chats, 0 if layout == "Gemini CLI" else end


def _sessions(layout: str, name: str, records: Records) -> list[Chat]:
    if layout == "Gemini CLI":
        return [gemini_session(name, records)]
    return codex_sessions(records) if layout == "Codex" else claude_code_sessions(records)


def latest(logs: list[list[T]]) -> list[list[T]]:
    """Without the histories that a later one continues, as in a log of each request."""

    def is_continued(k: int) -> bool:
        later = (log for log in logs[k + 1 : k + 20] if len(log) > len(logs[k]))
        return any(log[: len(logs[k])] == logs[k] for log in later)

    return [log for k, log in enumerate(logs) if not is_continued(k)]


def _whole_records(path: FilePath) -> Records:
    """A session that is still running, or was killed, may end in the middle of a line."""
    try:
        return read_records(path)
    except CutOff as error:
        if not _session_layout(error.records):
            raise
        _LOG.warning("warning: %s; that last line is left out", error)
        return error.records


def _chats(name: str, records: Records, watch: Watch) -> tuple[str, list[Chat]]:
    if is_locomo(lower_keys(records[0][1])):
        return LOCOMO, [locomo_chat(*record) for record in records]
    if layout := _session_layout(records):
        return layout, [_checked(name, chat) for chat in _sessions(layout, name, records)]
    if _has(records, "mapping"):
        return "ChatGPT export", _export(watch(records), chatgpt_chat)
    if _has(records, "chat_messages"):
        return "Claude.ai export", _export(watch(records), claude_ai_chat)
    if _has(records, "conversations") and not _has(records, "messages"):
        return "ShareGPT", _export(watch(records), sharegpt_chat)
    if is_request(records[0][1]):
        return "lists of messages", [_checked(at, request_in(at, r)) for at, r in watch(records)]
    if 2 * sum(is_message(record) for _, record in records[:_SAMPLE]) < len(records[:_SAMPLE]):
        raise NotRecords(f"{name}: holds no list of messages")
    chat = [dated(message_of(*record)) for record in records]
    return "messages", [_checked(name, chat, [place for place, _ in records])]


def _has(records: Records, *keys: str) -> bool:
    return any(isinstance(record, dict) and record.keys() >= {*keys} for _, record in records)


def _session_layout(records: Records) -> str:
    """The name of the coding agent that wrote these, or nothing."""
    if _has(records, "uuid", "parentUuid") or _has(records, "uuid", "session_id", "message"):
        return "Claude Code"
    if _has(records[:1], "sessionId", "projectHash"):
        return "Gemini CLI"
    is_early = _has(records, "record_type") or _has(records[:1], "id", "timestamp", "instructions")
    has_items = _has(records, "payload", "type") or is_early
    return "Codex" if has_items and not _has(records[:1], "role") else ""


def _export(records: Iterable[tuple[str, Any]], convert: Callable[[str, Any], Chat]) -> list[Chat]:
    """An export's conversations. One that is damaged does not keep the others from being read."""
    chats, errors = [], []
    for place, record in records:
        try:
            chats.append(_checked(place, convert(place, record)))
        except ValueError as error:
            errors.append(error)
    if errors and not any(chats):
        raise errors[0]
    if errors:
        _LOG.warning("warning: left out %d conversation(s); the first: %s", len(errors), errors[0])
    return chats


def _checked(place: str, chat: Chat, places: Sequence[str] = ()) -> Chat:
    """Have `fit` read the chat, and say where in the file any message that it refuses stands."""
    from memory_context import MemoryContext  # which a hook does not wait for

    try:
        if chat:
            MemoryContext(sys.maxsize, count_tokens=len).fit(history_of(chat))
    except MessageError as error:
        where = places[error.index] if places else f"{place}, message {error.index}"
        raise ValueError(f"{where}: {error.cause}") from None
    return chat


# ---- Claude Code: lines that name their parents, of which one chain is live ---------------------


class _Line(NamedTuple):
    """A line of a session, with its message's content as blocks."""

    record: dict[str, Any]
    session: str
    step: str  # the id that all lines of one response share
    blocks: list[dict[str, Any]]

    @property
    def is_spoken(self) -> bool:
        """A command such as /clear or /exit is to the terminal, and starts no model call."""
        if not self.blocks or self.record.get("isMeta") or self.record.get("isApiErrorMessage"):
            return False
        return not is_local_command(str(self.blocks[0].get("text")))


def _session_line(place: str, record: dict[str, Any], session: str) -> _Line:
    message: dict[str, Any] = {"content": []}
    attached = optional(place, record, "attachment", dict)
    record = record | {"type": str(record.get("type")).lower()}
    if record["type"] in ("user", "assistant"):
        message = required(place, record, "message", dict)
        if "parts" in message:
            raise NotRecords(
                f"{place}: has Gemini's parts in a chain of lines, as Qwen Code writes"
            )
    elif attached.get("type") == "queued_command":  # typed while the model was at work
        message = {"content": attached.get("prompt") or []}
    is_text = isinstance(text := message.get("content"), str)
    blocks = (
        [{"type": "text", "text": text}] if is_text else required(place, message, "content", list)
    )
    for block in blocks:
        required(place, block, "type", str)
    return _Line(record, session, optional(place, message, "id", str) or record["uuid"], blocks)


def _live_chain(lines: dict[str, _Line]) -> list[_Line]:
    """From the first line to the last that was spoken, past every compaction."""
    before = dict(zip(list(lines)[1:], lines))  # in the file, for a link that leads nowhere
    chain: dict[str, _Line] = {}
    uuid = next((key for key in reversed(lines) if lines[key].is_spoken), None)
    while uuid is not None and uuid not in chain:
        record = (line := lines[uuid]).record
        chain[uuid] = line
        parent = str(record.get("parentUuid") or record.get("logicalParentUuid"))
        is_root = record.get("parentUuid", "") is None and parent not in lines
        if is_root and record.get("subtype") != "compact_boundary":
            break
        # The line for a retried error is written late, and its parent skips the steps since.
        is_linked = parent in lines and parent not in chain and record.get("subtype") != "api_error"
        uuid = parent if is_linked else before.get(uuid)
    spoken = [line for line in reversed(chain.values()) if line.is_spoken]
    return spoken[:1] + [line for line in spoken[1:] if not line.record.get("isCompactSummary")]


def claude_code_sessions(records: Records) -> list[Chat]:
    """Each session in the file, of the main agent or else of the subagent whose file it is."""
    main, aside = dict[str, _Line](), dict[str, _Line]()
    session = ""
    for place, record in records:
        if isinstance(record, dict) and isinstance(record.get("uuid"), str):
            session = str(record.get("sessionId") or session)
            is_aside = record.get("isSidechain") or record.get("parent_tool_use_id")
            (aside if is_aside else main)[record["uuid"]] = _session_line(place, record, session)
    lines = main if any(line.is_spoken for line in main.values()) else aside
    chats, is_subagents = [], lines is aside
    while chain := _live_chain(lines):
        chats.append(
            [
                said._replace(is_private=is_subagents, folder=str(chain[0].record.get("cwd") or ""))
                for said in _session(lines, chain)
            ]
        )
        done = {line.session for line in chain}
        lines = {uuid: line for uuid, line in lines.items() if line.session not in done}
    return list(reversed(chats))


def _session(lines: dict[str, _Line], chain: list[_Line]) -> Chat:
    """Parallel calls fork the chain, so a response and its results are gathered by their ids."""
    steps, results = defaultdict[str, list[Any]](list), dict[str, Any]()
    for line in lines.values():
        steps[line.step] += line.blocks
    for line in (*lines.values(), *chain):  # the chain's own come last, and win
        results |= {str(b.get("tool_use_id")): b for b in line.blocks if b["type"] == "tool_result"}
    chat: Chat = []
    for line in chain:
        time = line.record.get("timestamp")
        if line.record.get("type") != "assistant":
            if said := [block for block in line.blocks if block["type"] != "tool_result"]:
                is_text = len(said) == 1 and said[0]["type"] == "text"
                content = said[0].get("text") if is_text else said
                chat.append(Dated({"role": "user", "content": content}, time))
        elif blocks := steps.pop(line.step, None):
            chat.append(Dated({"role": "assistant", "content": blocks}, time))
            ids = (str(block.get("id")) for block in blocks if block["type"] == "tool_use")
            if answers := [results[call_id] for call_id in ids if call_id in results]:
                chat.append(Dated({"role": "user", "content": answers}, time))
    return chat


# ---- Codex: Responses items among events, with rollbacks and compactions ------------------------


def _is_turn(item: Dated) -> bool:
    message, text = item.message, read(item.message).text("said")
    return message.get("role") == "user" and bool(own_words(text) or not text)


def _as_context(item: Dated) -> Dated:
    is_users = item.message.get("role") == "user"
    return Dated(item.message | {"role": "developer"}) if is_users else item


def codex_sessions(records: Records) -> list[Chat]:
    """Each session in the file. Its opening context stands, as its instructions do."""
    sessions: list[Records] = [[]]
    for place, record in records:
        if optional(place, record, "type", str).lower() == "session_meta":
            sessions.append([])
        sessions[-1].append((place, record))
    chats = []
    for session in sessions:
        system, items = _rollout(session)
        first = next((k for k, item in enumerate(items) if _is_turn(item)), 0)
        context = [_as_context(item) for item in items[:first]]
        chat = system + context + items[first:] if items else []
        meta = optional(*session[0], "payload", dict) if chat else {}
        is_subagents = isinstance(meta.get("source"), dict) and "subagent" in meta["source"]
        folder = str(meta.get("cwd") or "")
        chats.append([said._replace(is_private=is_subagents, folder=folder) for said in chat])
    return chats


def _rollout(records: Records) -> tuple[Chat, Chat]:
    """Its events repeat the items. A compaction counts only if what it replaced is missing."""
    system, chat = Chat(), Chat()
    for place, record in records:
        kind: str | None = optional(place, record, "type", str).lower()
        payload = optional(place, record, "payload", dict)
        if "payload" not in record:  # an early file: a header, then bare items
            kind, payload = "response_item" if kind else None, record
        if kind == "session_meta":
            system = system_of(payload.get("base_instructions"))
        elif kind == "response_item" and payload.get("type") != "ghost_snapshot":
            chat.append(Dated(_readable(place, payload), record.get("timestamp")))
        elif kind == "compacted" and not chat:
            summary = [{"role": "user", "content": optional(place, payload, "message", str)}]
            items = optional(place, payload, "replacement_history", list) or summary
            chat = [Dated(_readable(place, item), record.get("timestamp")) for item in items]
        elif payload.get("type") == "thread_rolled_back":
            turns = [k for k, item in enumerate(chat) if _is_turn(item)]
            if turns and (undone := optional(place, payload, "num_turns", int)) > 0:
                del chat[turns[-undone:][0] :]
    return system, chat


def _readable(place: str, item: Any) -> dict[str, Any]:
    message = message_of(place, item)
    if isinstance(message.get("type"), str):
        message["type"] = message["type"].strip().lower()
    try:
        read(message)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    return message


# ---- Gemini CLI: messages by id, among lines that change them ----------------------------------


def _gemini_messages(records: Records) -> list[dict[str, Any]]:
    messages: dict[str, dict[str, Any]] = {}
    for place, record in records:
        given = optional(place, optional(place, record, "$set", dict) or record, "messages", list)
        patch = optional(place, record, "$patch", dict)
        given += optional(place, patch, "updates", list) + [record] * ("id" in record)
        for message in given:
            messages.setdefault(required(place, message, "id", str), {}).update(message)
        ids, last = list(messages), record.get("$rewindTo")
        for gone in (
            *optional(place, patch, "removeIds", list),
            *(ids[ids.index(last) :] if last in ids else ()),
        ):
            messages.pop(str(gone), None)
    return list(messages.values())


def _gemini_text(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    said = (p.get("text") if isinstance(p, dict) and not p.get("thought") else p for p in parts)
    return "\n".join(text for text in said if isinstance(text, str))


def gemini_session(name: str, records: Records) -> Chat:
    """It keeps what a hook added within the user's message. Its folder is named beside its logs."""
    log = _Transcript()
    for message in _gemini_messages(records):
        log.time, text = message.get("timestamp"), _gemini_text(message.get("content"))
        if message.get("type") == "user" and (said := own_words(text)):
            log.say("user", said)
        elif message.get("type") == "gemini":
            if calls := optional(name, message, "toolCalls", list):
                log.call(
                    [(required(name, call, "name", str), call.get("args", {})) for call in calls]
                )
                log.chat[-1] = Dated(log.chat[-1].message | {"content": text or None}, log.time)
            elif text:
                log.say("assistant", text)
            for call in calls:
                log.say("tool", dump(call.get("result") or call.get("status") or ""))
    root = Path(name).absolute().parent.parent / ".project_root"
    folder = root.read_text(encoding="utf-8").strip() if root.is_file() else ""
    is_subagents = records[0][1].get("kind") == "subagent"
    return [said._replace(is_private=is_subagents, folder=folder) for said in log.chat]


# ---- Exports of chats, whose calls have no ids --------------------------------------------------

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
    return [said._replace(is_private=bool(talk.get("is_do_not_remember"))) for said in log.chat]


def claude_ai_chat(place: str, talk: Any) -> Chat:
    """Only what was said. A message's own `text` may hold its thinking too."""
    chat = Chat()
    for k, message in enumerate(required(place, talk, "chat_messages", list)):
        where = f"{place}, message {k}"
        sender = required(where, message, "sender", str).strip().lower()
        blocks = optional(where, message, "content", list)
        texts = (
            optional(where, b, "text", str)
            for b in blocks
            if optional(where, b, "type", str) == "text"
        )
        text = "\n\n".join(texts) if blocks else optional(where, message, "text", str)
        if text.strip():
            said = {"role": _SHAREGPT_ROLES.get(sender, sender), "content": text}
            chat.append(Dated(said, message.get("created_at") or talk.get("created_at")))
    return chat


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
    sittings = [key for key in parts if re.fullmatch(r"session_\d{1,9}", key)]
    for key in sorted(sittings, key=lambda key: int(key.partition("_")[2])):
        time = _time(f"{place}, {key}", parts.get(f"{key}_date_time"))
        for i, turn in enumerate(required(place, parts, key, list)):
            where = f"{place}, {key}, turn {i}"
            turn_id, speaker, text = (
                required(where, turn, k, str) for k in ("dia_id", "speaker", "text")
            )
            yield Utterance(turn_id, speaker, text, time)


def locomo_chat(place: str, sample: Any) -> Chat:
    """Whoever speaks first is the user, and the other the assistant."""
    said = list(utterances(place, lower_keys(sample)))
    roles = {first.speaker: "user" for first in said[:1]}
    return [
        Dated({"role": roles.get(name, "assistant"), "name": name, "content": text}, time)
        for _, name, text, time in said
    ]


def _time(place: str, text: Any) -> str | None:
    """Turn "1:56 pm on 8 May, 2023" into ISO 8601, whatever the locale."""
    if text is None:
        return None
    if match := _DATE.fullmatch(str(text).strip().lower()):
        hour, minute, half, day, month, year = match.groups()
        try:
            date = (int(year), _MONTHS.index(month) + 1, int(day))
            return datetime(
                *date, int(hour) % 12 + (12 if half == "p" else 0), int(minute)
            ).isoformat()
        except ValueError:
            pass
    raise ValueError(f"{place}: {text!r:.60} is not a date like '1:56 pm on 8 May, 2023'")
