"""Read the sessions of Claude Code, Codex and Gemini CLI, and say who spoke in them.

Each agent writes much under the user's role that no person typed, and some of what a person typed
elsewhere. Its own markers tell them apart, and this is the one place that reads them.
"""

from __future__ import annotations

import json
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from memory_logs_files import (
    Chat,
    ChatBuilder,
    Dated,
    FilePath,
    Lines,
    NotRecords,
    Records,
    Words,
    has_keys,
    lines_from,
    message_of,
    name_of,
    optional,
    required,
    system_of,
)
from memory_messages import dump
from memory_messages_formats import read
from memory_text import is_local_command, own_words

__all__: list[str] = []  # for the library's own use

_CLAUDE, _CODEX, _GEMINI = "Claude Code", "Codex", "Gemini CLI"


def session_layout(records: Records) -> str:
    """The name of the coding agent that wrote these, or nothing."""
    is_stream = has_keys(records, "uuid", "session_id", "message")
    if is_stream or has_keys(records, "uuid", "parentUuid"):
        return _CLAUDE
    if has_keys(records[:1], "sessionId", "projectHash"):
        return _GEMINI
    has_early_header = has_keys(records[:1], "id", "timestamp", "instructions")
    is_early = has_early_header or has_keys(records, "record_type")
    has_items = has_keys(records, "payload", "type") or is_early
    return _CODEX if has_items and not has_keys(records[:1], "role") else ""


def sessions_of(layout: str, name: str, records: Records) -> list[Chat]:
    if layout == _GEMINI:
        return [_gemini_session(name, records)]
    return _codex_sessions(records) if layout == _CODEX else _claude_sessions(records)


def _typed(text: str) -> list[Words]:
    own = own_words(text)
    return [Words("person", own)] if own else []


def _dialog(question: Any, *answers: Any) -> list[Words]:
    texts = dict.fromkeys(each.strip() for each in answers if isinstance(each, str))
    answer = "\n".join(filter(None, texts))
    if not (answer and isinstance(question, str)):
        return []
    return [Words("model", question), Words("person", answer, is_answer=True)]


# ---- A transcript that is still growing ---------------------------------------------------------


class Stretch(NamedTuple):
    lines: Lines
    chats: list[Chat]
    rewound: set[str]  # the ids of messages that were taken back, here or shortly before
    last_id: str  # of its lines


def read_stretch(path: FilePath, start: int, most_bytes: int, last_id: str = "") -> Stretch:
    """From a byte on. `last_id` is that of the stretch before. An odd line is left out."""
    lines = lines_from(path, start, most_bytes)
    header = lines_from(path, 0, 1).records if start else []
    layout = session_layout(header + lines.records)
    if not layout:
        return Stretch(lines, [], set(), last_id)
    records = _readable_records(layout, lines.records)
    rewound = set[str]()
    if layout == _CLAUDE:
        header = []
    if _has_rewind(layout, records, last_id):
        reach = min(start, most_bytes)
        before = lines_from(path, start - reach, reach).records if reach else []
        rewound = _REWOUND[layout](header + _readable_records(layout, before) + records)
    chats = sessions_of(layout, name_of(path), header + records)
    chats = [[said for said in chat if said.id not in rewound] for chat in chats]
    ids = [record["uuid"] for _, record in _linked(records)]
    return Stretch(lines, list(filter(None, chats)), rewound, ids[-1] if ids else last_id)


def _readable_records(layout: str, records: Records) -> Records:
    readable = Records()
    for place, record in records:
        with suppress(ValueError):
            if layout == _CLAUDE and "uuid" in record:
                line = _claude_line(place, record, "")
                read({"role": line.role, "content": line.blocks})
            elif layout == _CODEX:
                _rollout([(place, record)], "")
            elif layout == _GEMINI:
                _gemini_chat(place, _gemini_messages([(place, record)])[0])
            if isinstance(record, dict):
                readable.append((place, record))
    return readable


def _has_rewind(layout: str, records: Records, last_id: str) -> bool:
    """Whether it may have one."""
    if layout == _GEMINI:
        return has_keys(records, "$rewindTo")
    if layout == _CODEX:
        payloads = (optional(place, record, "payload", dict) for place, record in records)
        return any(payload.get("type") == "thread_rolled_back" for payload in payloads)
    for place, record in _linked(records):
        follows = (record.get("parentUuid") or "") == last_id
        if not follows and _claude_line(place, record, "").is_prompt:
            return True
        last_id = record["uuid"]
    return False


# ---- Claude Code: lines that name their parents, of which one chain is live ---------------------


class _Line(NamedTuple):
    """A line of a session, with its message's content as blocks."""

    record: dict[str, Any]
    session: str
    step: str  # the id that all lines of one response share
    blocks: list[dict[str, Any]]

    @property
    def role(self) -> str:
        return "assistant" if self.record["type"] == "assistant" else "user"

    @property
    def is_spoken(self) -> bool:
        """A command such as /clear or /exit is to the terminal, and starts no model call."""
        if not self.blocks or self.record.get("isMeta") or self.record.get("isApiErrorMessage"):
            return False
        return not is_local_command(str(self.blocks[0].get("text")))

    @property
    def is_prompt(self) -> bool:
        has_result = any(block["type"] == "tool_result" for block in self.blocks)
        is_users = self.record["type"] == "user" and self.is_spoken and not has_result
        return is_users and bool(_claude_words(self))

    def dated(self, role: str, content: Any, words: list[Words] | None = None) -> Dated:
        branch = self.record.get("gitBranch")
        return Dated(
            {"role": role, "content": content},
            self.record.get("timestamp"),
            folder=str(self.record.get("cwd") or ""),
            branch=branch if isinstance(branch, str) and branch != "HEAD" else "",
            id=self.record["uuid"],
            words=words,
            is_scripted=str(self.record.get("entrypoint")).startswith("sdk"),
        )


def _linked(records: Records) -> Records:
    return [(at, r) for at, r in records if isinstance(r, dict) and isinstance(r.get("uuid"), str)]


def _claude_line(place: str, record: dict[str, Any], session: str) -> _Line:
    message: dict[str, Any] = {"content": []}
    attached = optional(place, record, "attachment", dict)
    record = record | {"type": str(record.get("type")).lower()}
    if record["type"] in ("user", "assistant"):
        message = required(place, record, "message", dict)
        if "parts" in message:
            raise NotRecords(
                f"{place}: has Gemini's parts in a chain of lines, as Qwen Code writes"
            )
    elif attached.get("type") == "queued_command":  # sent while the model was at work
        message = {"content": attached.get("prompt") or []}
    if isinstance(message.get("content"), str):
        blocks = [{"type": "text", "text": message["content"]}]
    else:
        blocks = required(place, message, "content", list)
    for block in blocks:
        required(place, block, "type", str)
    return _Line(record, session, optional(place, message, "id", str) or record["uuid"], blocks)


def _claude_lines(records: Records) -> tuple[dict[str, _Line], bool]:
    """Those of the main agent, or else of the subagent whose file it is, and whether they are."""
    main, aside = dict[str, _Line](), dict[str, _Line]()
    session = ""
    for place, record in _linked(records):
        session = str(record.get("sessionId") or session)
        is_aside = record.get("isSidechain") or record.get("parent_tool_use_id")
        (aside if is_aside else main)[record["uuid"]] = _claude_line(place, record, session)
    if any(line.is_spoken for line in main.values()):
        return main, False
    return aside, True


def _live_chain(lines: dict[str, _Line]) -> list[_Line]:
    """From the first line to the last that was spoken, past every compaction."""
    before = dict(zip(list(lines)[1:], lines))  # in the file, for a link that leads nowhere
    chain: dict[str, _Line] = {}
    uuid = next((key for key in reversed(lines) if lines[key].is_spoken), None)
    while uuid is not None and uuid not in chain:
        chain[uuid] = lines[uuid]
        record = lines[uuid].record
        parent = str(record.get("parentUuid") or record.get("logicalParentUuid"))
        is_root = record.get("parentUuid", "") is None and parent not in lines
        if is_root and record.get("subtype") != "compact_boundary":
            break
        # The line for a retried error is written late, and its parent skips the steps since.
        is_linked = parent in lines and parent not in chain and record.get("subtype") != "api_error"
        uuid = parent if is_linked else before.get(uuid)
    return list(reversed(chain.values()))


def _claude_rewound(records: Records) -> set[str]:
    """A rewind leaves a prompt off the live chain, with all that followed from it."""
    lines, _ = _claude_lines(records)
    chain = _live_chain(lines)
    live, rewound = {line.record["uuid"] for line in chain}, set[str]()
    for uuid, line in lines.items():
        is_left = uuid not in live and bool(chain) and line.session == chain[-1].session
        if is_left and (line.is_prompt or str(line.record.get("parentUuid")) in rewound):
            rewound.add(uuid)
    return rewound


def _claude_sessions(records: Records) -> list[Chat]:
    lines, is_subagents = _claude_lines(records)
    queued, chats = _queued(records), []
    while chain := _live_chain(lines):
        chat = _claude_chat(lines, chain, queued)
        chats.append([d._replace(is_private=is_subagents, session=chain[-1].session) for d in chat])
        done = {line.session for line in chain}
        lines = {uuid: line for uuid, line in lines.items() if line.session not in done}
    return list(reversed(chats))


def _claude_chat(lines: dict[str, _Line], chain: list[_Line], queued: dict[str, Chat]) -> Chat:
    """Parallel calls fork the chain, so a response and its results are gathered by their ids."""
    steps, results = defaultdict[str, list[Any]](list), dict[str, tuple[Any, _Line]]()
    for line in lines.values():
        steps[line.step] += line.blocks
    for line in (*lines.values(), *chain):  # the chain's own come last, and win
        for block in line.blocks:
            if block["type"] == "tool_result":
                results[str(block.get("tool_use_id"))] = block, line
    chat: Chat = []
    for line in chain:
        is_spoken = line.is_spoken and not (chat and line.record.get("isCompactSummary"))
        said = [block for block in line.blocks if block["type"] != "tool_result"]
        if is_spoken and line.role == "user" and said:
            is_text = len(said) == 1 and said[0]["type"] == "text"
            content = said[0].get("text") if is_text else said
            chat.append(line.dated("user", content, _claude_words(line)))
        elif is_spoken and line.role == "assistant" and line.step in steps:
            chat += _claude_step(line, steps.pop(line.step), results)
        for typed in queued.get(line.record["uuid"], ()):
            where = line.dated("user", typed.message["content"], list(typed.words or ()))
            chat.append(where._replace(time=typed.time, is_added=True))
    return chat


def _claude_step(line: _Line, blocks: list[Any], results: dict[str, tuple[Any, _Line]]) -> Chat:
    calls = [b for b in blocks if b["type"] == "tool_use" and str(b.get("id")) in results]
    answers, words = [], list[Words]()
    for call in calls:
        result, result_line = results[str(call.get("id"))]
        answers.append(result)
        words += _words_in_result(call, result, result_line.record.get("toolUseResult"))
    step = [line.dated("assistant", blocks)]
    return [*step, line.dated("user", answers, words)] if answers else step


def _queued(records: Records) -> dict[str, Chat]:
    """What was typed while the model worked, by the line after which the model got it.

    Older versions record only that it was put in the queue, and then removed from it.
    """
    found, waiting, last = defaultdict[str, Chat](list), deque[dict[str, Any]](), ""
    attached = [record.get("attachment") for _, record in _linked(records)]
    prompts = [each.get("prompt") for each in attached if isinstance(each, dict)]
    for _, record in records:
        if not isinstance(record, dict) or record.get("isSidechain"):
            continue
        last = str(record.get("uuid") or last)
        operation = record.get("operation") if record.get("type") == "queue-operation" else None
        if operation == "enqueue":
            waiting.append(record)
        elif operation == "popAll":  # taken back into the editor
            waiting.clear()
        elif operation and waiting:
            same = (each for each in waiting if each.get("content") == record.get("content"))
            entry = next(same, waiting[0])
            waiting.remove(entry)
            text = entry.get("content")
            is_given = operation == "remove" and isinstance(text, str) and text not in prompts
            if is_given and not str(text).startswith(("/", "<")):
                message = {"role": "user", "content": text}
                found[last].append(Dated(message, entry.get("timestamp"), words=_typed(str(text))))
    return found


_PLAN_FEEDBACK = "User feedback on this plan:"
_FROM_AN_AGENT = re.compile(r"(?:[^\n<]{0,80}:\n)?<(?:teammate|cross-session)-message\b").match
_COMMAND = re.compile(r"<command-(?:name|args)>(.*?)</command-", re.DOTALL).findall
_REFUSAL = re.compile(
    r"(?:The user doesn't want to proceed|Permission for this tool use was denied)[^\n]*?"
    r"[Tt]he user said:\s*(?!\s|The user wants to clarify)(.*?)(?:\n\nNote: The user's next .*)?$",
    re.DOTALL,
).match
_ANSWERS = re.compile(r'"(.+?)"="(.*?)"(?=, "|\.(?: |$)| user notes|$)', re.DOTALL).findall


def _claude_words(line: _Line) -> list[Words]:
    record = line.record
    marks = record["attachment"] if record["type"] == "attachment" else record
    texts = [str(block.get("text")) for block in line.blocks if block["type"] == "text"]
    plan = record.get("planContent")
    if isinstance(plan, str):
        after_plan = "\n".join(texts).replace(plan, "")
        return [Words("model", plan), *_typed(after_plan.partition(_PLAN_FEEDBACK)[2])]
    origin = marks.get("origin")
    is_sent = isinstance(origin, dict) and origin.get("kind") != "human"
    if is_sent or marks.get("isMeta") or record.get("isCompactSummary"):
        return []
    typed = []
    for text in texts:
        if text.lstrip().startswith("<command-"):
            typed.append(" ".join(_COMMAND(text)).strip())
        elif not _FROM_AN_AGENT(text):
            typed.append(own_words(text))
    joined = "\n".join(filter(None, typed))
    return [Words("person", joined)] if joined else []


def _words_in_result(call: dict[str, Any], result: dict[str, Any], details: Any) -> list[Words]:
    """What a person typed when they refused a call, or answered its questions."""
    if not result.get("is_error") and call.get("name") != "AskUserQuestion":
        return []
    text = _text_of(result.get("content"))
    if result.get("is_error"):
        refusal = _REFUSAL(text)
        return _typed(refusal[1]) if refusal else []
    details = details if isinstance(details, dict) else {}
    answers = details["answers"] if isinstance(details.get("answers"), dict) else None
    notes = details["annotations"] if isinstance(details.get("annotations"), dict) else {}
    words = []
    for question, answer in (answers or dict(_ANSWERS(text))).items():
        note = notes[question].get("notes") if isinstance(notes.get(question), dict) else None
        words += _dialog(question, answer, note)
    return words


def _texts_of(content: Any) -> list[str]:
    parts = content if isinstance(content, list) else [content]
    said = (p.get("text") if isinstance(p, dict) and not p.get("thought") else p for p in parts)
    return [text for text in said if isinstance(text, str)]


def _text_of(content: Any) -> str:
    return "\n".join(_texts_of(content))


# ---- Codex: Responses items among events, with rollbacks and compactions ------------------------

_IS_USERS_KIND = re.compile(r"unknown|user\.(?!heartbeat|session_startup)").match
_IS_IMAGE_LABEL = re.compile(r"<image\b[^<>]*>|</image>").fullmatch
_QUESTION_REPLY = re.compile(r"\s*<(send_user_message_question_reply)>(.*)</\1>", re.DOTALL).match


def _codex_words(message: dict[str, Any]) -> list[Words]:
    marks = message.get("internal_chat_message_metadata_passthrough")
    kinds = marks.get("content_item_kinds") if isinstance(marks, dict) else None
    content = message.get("content")
    if isinstance(kinds, list) and isinstance(content, list) and len(kinds) == len(content):
        content = [part for part, kind in zip(content, kinds) if _IS_USERS_KIND(str(kind))]
    answers, typed = list[Words](), []
    for text in _texts_of(content):
        reply = _QUESTION_REPLY(text)
        if reply:
            with suppress(ValueError, TypeError, AttributeError, RecursionError):
                for item in json.loads(reply[2]):
                    answers += _dialog(item.get("question"), item.get("answer"))
        elif not _IS_IMAGE_LABEL(text.strip()):
            typed.append(own_words(text))
    joined = "\n".join(filter(None, typed))
    return [*answers, Words("person", joined)] if joined else answers


def _is_turn(item: Dated) -> bool:
    if item.message.get("role") != "user":
        return False
    return bool(item.words) or not _text_of(item.message.get("content"))


def _as_context(item: Dated) -> Dated:
    is_users = item.message.get("role") == "user"
    return Dated(item.message | {"role": "developer"}) if is_users else item


def _rollouts(records: Records) -> Iterator[tuple[dict[str, Any], Records]]:
    """Each session in the file, after its header's fields."""
    sessions: list[Records] = [[]]
    for place, record in records:
        if optional(place, record, "type", str).lower() == "session_meta":
            sessions.append([])
        sessions[-1].append((place, record))
    for session in filter(None, sessions):
        yield optional(*session[0], "payload", dict), session


def _codex_sessions(records: Records) -> list[Chat]:
    """A session's opening context stands, as its instructions do."""
    chats = []
    for meta, session in _rollouts(records):
        name, source, git = str(meta.get("id") or ""), meta.get("source"), meta.get("git")
        system, items, _ = _rollout(session, name)
        first = next((k for k, item in enumerate(items) if _is_turn(item)), 0)
        context = [_as_context(item) for item in items[:first]]
        shared: dict[str, Any] = {
            "is_private": isinstance(source, dict) and bool({"subagent", "internal"} & {*source}),
            "is_scripted": source == "exec",
            "folder": str(meta.get("cwd") or ""),
            "branch": str(git.get("branch") or "") if isinstance(git, dict) else "",
            "session": name,
        }
        chat = system + context + items[first:] if items else []
        chats.append([said._replace(**shared) for said in chat])
    return chats


def _codex_rewound(records: Records) -> set[str]:
    sessions = (
        _rollout(session, str(meta.get("id") or "")) for meta, session in _rollouts(records)
    )
    return {gone for _, chat, undone in sessions for gone in undone - {item.id for item in chat}}


def _rollout(records: Records, session: str) -> tuple[Chat, Chat, set[str]]:
    """The instructions, the items, and the ids of those that were rolled back.

    Its events repeat the items. A compaction counts only if what it replaced is missing.
    """
    system, chat, undone = Chat(), Chat(), set[str]()
    for place, record in records:
        kind: str | None = optional(place, record, "type", str).lower()
        payload = optional(place, record, "payload", dict)
        time = record.get("timestamp")
        if "payload" not in record:  # an early file: a header, then bare items
            kind = "response_item" if kind else None
            payload = record
        if kind == "session_meta":
            system = system_of(payload.get("base_instructions"))
        elif kind == "response_item" and payload.get("type") != "ghost_snapshot":
            chat.append(_codex_item(place, payload, time, session))
        elif kind == "compacted" and not chat:
            summary = [{"role": "user", "content": optional(place, payload, "message", str)}]
            items = optional(place, payload, "replacement_history", list) or summary
            chat = [_codex_item(place, item, time, session)._replace(words=[]) for item in items]
        elif payload.get("type") == "thread_rolled_back":
            turns = [k for k, item in enumerate(chat) if _is_turn(item)]
            many = optional(place, payload, "num_turns", int)
            if turns and many > 0:
                start = turns[-many:][0]
                undone.update(item.id for item in chat[start:])
                del chat[start:]
    return system, chat, undone


def _codex_item(place: str, item: Any, time: Any, session: str) -> Dated:
    """An item has no id of its own."""
    message = message_of(place, item)
    if isinstance(message.get("type"), str):
        message["type"] = message["type"].strip().lower()
    try:
        text = read(message).text("said")
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    words = _codex_words(message) if message.get("role") == "user" else None
    checksum = zlib.crc32(text.encode(errors="replace"))
    return Dated(message, time, id=f"{session} {time} {checksum}", words=words)


# ---- Gemini CLI: messages by id, among lines that change them ----------------------------------

_IS_GEMINIS_OWN = re.compile(
    r"I ran the following shell command:\n```"
    r"|Here is (?:the user's editor|a summary of changes in the user's editor) context"
).match


def _gemini_messages(records: Records) -> tuple[list[dict[str, Any]], set[str]]:
    """Those that stand, and the ids of those that were rewound.

    A compression writes a summary and copies of the newest messages, and then removes all before
    them. Those were said all the same, so they stay, and the copies go.
    """
    messages, rewound = dict[str, dict[str, Any]](), set[str]()
    summary = None  # the id of one whose compression is under way
    for place, record in records:
        given = optional(place, optional(place, record, "$set", dict) or record, "messages", list)
        for message in (*given, *([record] if "id" in record else [])):
            messages.setdefault(required(place, message, "id", str), {}).update(message)
        if record.get("type") == "user" and "<state_snapshot>" in _text_of(record.get("content")):
            summary = record.get("id")
        if optional(place, record, "$patch", dict).get("removeIds"):
            _cut_from(messages, summary)
        rewound.update(_cut_from(messages, optional(place, record, "$rewindTo", str)))
    return list(messages.values()), rewound


def _cut_from(messages: dict[str, Any], first: str | None) -> list[str]:
    gone = []
    while first in messages:
        gone.append(messages.popitem()[0])
    return gone


def _gemini_chat(name: str, messages: list[dict[str, Any]]) -> Chat:
    log = ChatBuilder()
    for message in messages:
        start = len(log.chat)
        text = _text_of(message.get("content"))
        words = None
        if message.get("type") == "user" and own_words(text):
            log.say("user", own_words(text))
            typed = _text_of(message.get("displayContent")) or text
            words = [] if _IS_GEMINIS_OWN(text) else _typed(typed)
        elif message.get("type") == "gemini":
            _gemini_step(name, log, text, optional(name, message, "toolCalls", list))
        known = {"time": message.get("timestamp"), "id": message["id"], "words": words}
        log.chat[start:] = [said._replace(**known) for said in log.chat[start:]]
    return log.chat


def _gemini_step(name: str, log: ChatBuilder, text: str, calls: list[Any]) -> None:
    if calls:
        log.call([(required(name, call, "name", str), call.get("args", {})) for call in calls])
        log.chat[-1].message["content"] = text or None
    elif text:
        log.say("assistant", text)
    for call in calls:
        log.say("tool", dump(call.get("result") or call.get("status") or ""))


def _gemini_session(name: str, records: Records) -> Chat:
    """It keeps what a hook added within the user's message. Its folder is named beside its logs."""
    header = records[0][1]
    root = Path(name).absolute().parent.parent / ".project_root"
    shared: dict[str, Any] = {
        "is_private": header.get("kind") == "subagent",
        "folder": root.read_text(encoding="utf-8").strip() if root.is_file() else "",
        "session": str(header.get("sessionId") or ""),
    }
    return [said._replace(**shared) for said in _gemini_chat(name, _gemini_messages(records)[0])]


_REWOUND: dict[str, Callable[[Records], set[str]]] = {
    _CLAUDE: _claude_rewound,
    _CODEX: _codex_rewound,
    _GEMINI: lambda records: _gemini_messages(records)[1],
}
