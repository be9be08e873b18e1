"""Read the sessions of Claude Code, Codex and Gemini CLI, and attribute their text to its authors.

Each agent logs much under the user's role that no person typed, and logs some typed text elsewhere.
The agent's own markers tell them apart, and only this module reads them.
"""

from __future__ import annotations

import json
import os
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from memory_logs_files import (
    MAX_BYTES,
    ChatBuilder,
    FilePath,
    Lines,
    LoggedChat,
    LoggedMessage,
    NotRecords,
    Records,
    Words,
    bytes_at,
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

_CLAUDE = "Claude Code"
_CODEX = "Codex"
_GEMINI = "Gemini CLI"


def session_layout(records: Records) -> str:
    """The name of the coding agent that wrote these records, or an empty string."""
    is_stream = has_keys(records, "uuid", "session_id", "message")
    if is_stream or has_keys(records, "uuid", "parentUuid"):
        return _CLAUDE
    if has_keys(records[:1], "sessionId", "projectHash"):
        return _GEMINI
    has_early_header = has_keys(records[:1], "id", "timestamp", "instructions")
    is_early = has_early_header or has_keys(records, "record_type")
    has_items = has_keys(records, "payload", "type") or is_early
    return _CODEX if has_items and not has_keys(records[:1], "role") else ""


def sessions_of(layout: str, name: str, records: Records) -> list[LoggedChat]:
    if layout == _GEMINI:
        return [_gemini_session(name, records)]
    return _codex_sessions(records) if layout == _CODEX else _claude_sessions(records)


def rewound_in(layout: str, records: Records) -> set[str]:
    """The ids of the messages that a rewind undid."""
    if layout == _GEMINI:
        return _gemini_messages(records)[1]
    return _codex_rewound(records) if layout == _CODEX else _claude_rewound(records)


def _typed_words(text: str) -> list[Words]:
    own = own_words(text)
    return [Words("person", own)] if own else []


def _folder(given: Any) -> str:
    return given if isinstance(given, str) and "\0" not in given else ""


def _dialog(question: Any, *answers: Any) -> list[Words]:
    """The model's question and the person's answer, or nothing if either is missing."""
    texts = dict.fromkeys(each.strip() for each in answers if isinstance(each, str))
    answer = "\n".join(filter(None, texts))
    if not (answer and isinstance(question, str)):
        return []
    return [Words("model", question), Words("person", answer, is_answer=True)]


def _answers_in(output: Any) -> dict[str, Any]:
    """The answers in a dialog tool's JSON output, keyed by question."""
    with suppress(ValueError, RecursionError):
        return dict(required("", json.loads(_text_of(output)), "answers", dict))
    return {}


def _questions_in(arguments: Any) -> list[dict[str, Any]]:
    with suppress(ValueError, RecursionError):
        given = json.loads(arguments) if isinstance(arguments, str) else arguments
        return [each for each in required("", given, "questions", list) if isinstance(each, dict)]
    return []


# ---- A transcript that is still growing ---------------------------------------------------------


# How far before a stretch to read, for context.
_NEAR_BYTES = 2**16  # always
_FAR_BYTES = 4 * 2**20  # if it completes something that began earlier, such as a call
_REWIND_BYTES = 32 * 2**20  # at most, if it has a rewind


class Stretch(NamedTuple):
    """A range of a transcript's lines, parsed."""

    lines: Lines
    chats: list[LoggedChat]  # the messages that its lines add or change
    rewound: set[str]  # the ids of undone messages, in this range or before it
    last_id: str  # the uuid of its last line
    previous: LoggedChat  # the message before it, if there is one


def read_stretch(path: FilePath, start: int, most_bytes: int, last_id: str = "") -> Stretch:
    """Read from the offset `start`, skipping bad lines. `last_id` is the previous stretch's.

    Earlier lines are read too, since a line may depend on one, as a dialog's answer on its call.
    """
    lines = lines_from(path, start, most_bytes)
    header = lines_from(path, 0, 1).records if start else []
    layout = session_layout(header + lines.records)
    before = _records_before(path, start, _NEAR_BYTES)
    layout = layout or session_layout(before)
    if not layout:
        return Stretch(lines, [], set(), last_id, [])
    header = [] if layout == _CLAUDE else _readable_records(layout, header)
    records = _readable_records(layout, lines.records)

    def with_header(earlier: Records) -> Records:
        return header + _readable_records(layout, [r for r in earlier if r not in header])

    before = with_header(before)
    if _needs_earlier_lines(layout, before, records):
        before = with_header(_records_before(path, start, _FAR_BYTES))
    rewound = set[str]()
    reach = _rewind_distance(path, start, layout, records, last_id)
    if reach is not None:
        rewound = rewound_in(layout, with_header(_records_before(path, start, reach)) + records)
    earlier = _messages_in(layout, path, before)
    known = defaultdict[str, LoggedChat](list)
    for said in earlier:
        known[said.id].append(said)
    chats = []
    for chat in sessions_of(layout, name_of(path), before + records):
        new = [said for said in chat if said.id not in rewound and said not in known[said.id]]
        if new:
            chats.append(new)
    ids = [last_id, *(record["uuid"] for _, record in _records_with_uuid(records))]
    return Stretch(lines, chats, rewound, ids[-1], earlier[-1:])


def _records_before(path: FilePath, end: int, most_bytes: int) -> Records:
    reach = min(end, most_bytes)
    return lines_from(path, end - reach, reach).records if reach else []


def _messages_in(layout: str, path: FilePath, records: Records) -> LoggedChat:
    chats = sessions_of(layout, name_of(path), records) if records else []
    return [said for chat in chats for said in chat]


def readable_session(path: FilePath) -> tuple[str, Records]:
    """A transcript's layout and its readable records. Both are empty for any other file."""
    if not os.path.isfile(path) or os.path.getsize(path) > MAX_BYTES:
        return "", []
    records = lines_from(path, 0, MAX_BYTES).records
    layout = session_layout(records)
    return layout, _readable_records(layout, records) if layout else []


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


def _needs_earlier_lines(layout: str, before: Records, records: Records) -> bool:
    """Whether `records` may end a call, a queued prompt or a compression older than `before`."""
    if layout == _GEMINI:
        return has_keys(records, "$patch")
    if any(record.get("operation") == "remove" for _, record in records):
        return True
    earlier, _ = _calls_and_results(layout, before)
    calls, results = _calls_and_results(layout, records)
    return bool(results - calls - earlier)


def _calls_and_results(layout: str, records: Records) -> tuple[set[str], set[str]]:
    """The ids of the calls that are made, and of those that are answered."""
    if layout == _CLAUDE:
        items = [
            b
            for at, record in _records_with_uuid(records)
            for b in _claude_line(at, record, "").blocks
        ]
    else:
        items = [optional(at, record, "payload", dict) for at, record in records]
    calls: set[str] = set()
    results: set[str] = set()
    for item in items:
        if item.get("type") in ("tool_use", "function_call"):
            calls.add(str(item.get("call_id") or item.get("id")))
        elif item.get("type") in ("tool_result", "function_call_output"):
            results.add(str(item.get("call_id") or item.get("tool_use_id")))
    return calls, results


def _rewind_distance(
    path: FilePath, start: int, layout: str, records: Records, last_id: str
) -> int | None:
    """How many bytes before `start` a rewind in the records may reach. None if there is none."""
    most = min(start, _REWIND_BYTES)
    if layout == _GEMINI:
        return most if has_keys(records, "$rewindTo") else None
    if layout == _CODEX:
        payloads = (optional(place, record, "payload", dict) for place, record in records)
        return most if any(each.get("type") == "thread_rolled_back" for each in payloads) else None
    parents: set[str] = set()  # of the prompts that do not follow the line before them
    ids: set[str] = set()
    for place, record in _records_with_uuid(records):
        parent = str(record.get("parentUuid") or "")
        is_subagent = record.get("isSidechain")
        if parent != last_id and not is_subagent and _claude_line(place, record, "").is_prompt:
            parents.add(parent)
        last_id = record["uuid"]
        ids.add(last_id)
    if not parents:
        return None
    if "" in parents:  # the session was rewound to its first prompt
        return most
    data = bytes_at(path, start - most, most) if parents - ids else b""
    offsets = [data.find(json.dumps(parent).encode()) for parent in parents - ids]
    line_starts = [data.rfind(b"\n", 0, offset) + 1 for offset in offsets if offset >= 0]
    return len(data) - min(line_starts, default=len(data))


# ---- Claude Code: a tree of lines linked by parent id, of which one chain is live ----------------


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
        """Whether it is a message to or from the model, unlike a command such as /clear."""
        if not self.blocks or self.record.get("isMeta") or self.record.get("isApiErrorMessage"):
            return False
        return not is_local_command(str(self.blocks[0].get("text")))

    @property
    def has_arguments(self) -> bool:
        """Whether it is a slash command with arguments."""
        if self.role != "user" or not self.blocks:
            return False
        text = str(self.blocks[0].get("text"))
        return bool(is_local_command(text) and _HAS_ARGUMENTS(text))

    @property
    def is_prompt(self) -> bool:
        has_result = any(block["type"] == "tool_result" for block in self.blocks)
        is_typed = self.is_spoken or self.has_arguments
        is_users = self.record["type"] == "user" and is_typed and not has_result
        return is_users and bool(_claude_words(self))

    def dated(self, role: str, content: Any, words: list[Words] | None = None) -> LoggedMessage:
        branch = self.record.get("gitBranch")
        return LoggedMessage(
            {"role": role, "content": content},
            self.record.get("timestamp"),
            folder=_folder(self.record.get("cwd")),
            branch=branch if isinstance(branch, str) and branch != "HEAD" else "",
            id=self.record["uuid"],
            words=words,
            is_scripted=str(self.record.get("entrypoint")).startswith("sdk"),
        )


def _records_with_uuid(records: Records) -> Records:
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
    """The main agent's lines by uuid, or a subagent's if it is that one's file, with True then."""
    main: dict[str, _Line] = {}
    subagent: dict[str, _Line] = {}
    session = ""
    for place, record in _records_with_uuid(records):
        session = str(record.get("sessionId") or session)
        is_subagent = record.get("isSidechain") or record.get("parent_tool_use_id")
        lines = subagent if is_subagent else main
        lines[record["uuid"]] = _claude_line(place, record, session)
    if any(line.is_spoken for line in main.values()):
        return main, False
    return subagent, True


def _live_chain(lines: dict[str, _Line]) -> list[_Line]:
    """The lines from the root to the last message, following parent links across compactions."""
    before = dict(zip(list(lines)[1:], lines))  # file order, the fallback for a broken link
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
    """The prompts that a rewind left off the live chain, and their descendants."""
    lines, _ = _claude_lines(records)
    chain = _live_chain(lines)
    live = {line.record["uuid"] for line in chain}
    rewound: set[str] = set()
    for uuid, line in lines.items():
        is_left = uuid not in live and bool(chain) and line.session == chain[-1].session
        if is_left and (line.is_prompt or str(line.record.get("parentUuid")) in rewound):
            rewound.add(uuid)
    return rewound


def _claude_sessions(records: Records) -> list[LoggedChat]:
    lines, is_subagent = _claude_lines(records)
    queued = _queued_prompts(records)
    chats = []
    while chain := _live_chain(lines):
        chat = _claude_chat(lines, chain, queued)
        chats.append([d._replace(is_private=is_subagent, session=chain[-1].session) for d in chat])
        done = {line.session for line in chain}
        lines = {uuid: line for uuid, line in lines.items() if line.session not in done}
    return list(reversed(chats))


def _claude_chat(
    lines: dict[str, _Line], chain: list[_Line], queued: dict[str, LoggedChat]
) -> LoggedChat:
    """Parallel calls fork the chain, so a response and its results are gathered by their ids."""
    steps: defaultdict[str, list[Any]] = defaultdict(list)
    results: dict[str, tuple[Any, _Line]] = {}
    for line in lines.values():
        steps[line.step] += line.blocks
    for line in (*lines.values(), *chain):  # a result on the live chain overrides any other
        for block in line.blocks:
            if block["type"] == "tool_result":
                results[str(block.get("tool_use_id"))] = block, line
    chat: LoggedChat = []
    commands = _answered_commands(chain)
    for line in chain:
        if line.record["uuid"] in commands:
            request = line.dated("user", line.blocks[0]["text"], _claude_words(line))
            chat.append(request._replace(is_added=True))
        is_spoken = line.is_spoken and not (chat and line.record.get("isCompactSummary"))
        said = [block for block in line.blocks if block["type"] != "tool_result"]
        if is_spoken and line.role == "user" and said:
            is_text = len(said) == 1 and said[0]["type"] == "text"
            content = said[0].get("text") if is_text else said
            chat.append(line.dated("user", content, _claude_words(line)))
        elif is_spoken and line.role == "assistant" and line.step in steps:
            chat += _claude_step(line, steps.pop(line.step), results)
        for typed in queued.get(line.record["uuid"], ()):
            prompt = line.dated("user", typed.message["content"], list(typed.words or ()))
            chat.append(prompt._replace(time=typed.time, is_added=True))
    return chat


def _answered_commands(chain: list[_Line]) -> set[str]:
    """The uuids of the slash commands that the model answered, which makes them requests."""
    lines = (line for line in chain if line.is_spoken or line.has_arguments)
    return {
        line.record["uuid"]
        for line, following in pairwise(lines)
        if line.has_arguments
        and following.role == "assistant"
        and following.record["message"].get("model") != _SYNTHETIC_MODEL
    }


def _claude_step(
    line: _Line, blocks: list[Any], results: dict[str, tuple[Any, _Line]]
) -> LoggedChat:
    calls = [b for b in blocks if b["type"] == "tool_use" and str(b.get("id")) in results]
    answers = []
    words: list[Words] = []
    for call in calls:
        result, result_line = results[str(call.get("id"))]
        answers.append(result)
        words += _words_in_result(call, result, result_line.record.get("toolUseResult"))
    step = [line.dated("assistant", blocks)]
    return [*step, line.dated("user", answers, words)] if answers else step


def _queued_prompts(records: Records) -> dict[str, LoggedChat]:
    """Prompts typed while the model worked, keyed by the line after which it received them.

    Older versions of Claude Code record only that a prompt was queued, and then removed.
    """
    found: defaultdict[str, LoggedChat] = defaultdict(list)
    waiting: deque[dict[str, Any]] = deque()
    last = ""
    attached = [record.get("attachment") for _, record in _records_with_uuid(records)]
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
            if operation != "remove" or not isinstance(text, str) or text in prompts:
                continue
            if not (_IS_NOT_A_PROMPT(text) or _FROM_AN_AGENT(text)):
                message = {"role": "user", "content": text}
                found[last].append(
                    LoggedMessage(message, entry.get("timestamp"), words=_typed_words(text))
                )
    return found


_SYNTHETIC_MODEL = "<synthetic>"  # the model's name on a reply that Claude Code wrote itself
_HAS_ARGUMENTS = re.compile(r"<command-args>\s*(?!</command-args>)\S").search
# A queue entry has no `origin`, so match its form: a bare command, or a tagged block.
_IS_NOT_A_PROMPT = re.compile(r"/[\w:-]+\s*\Z|<([\w-]+)[\s>].*</\1>", re.DOTALL).match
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
    metadata = record["attachment"] if record["type"] == "attachment" else record
    texts = [str(block.get("text")) for block in line.blocks if block["type"] == "text"]
    plan = record.get("planContent")
    if isinstance(plan, str):
        after_plan = "\n".join(texts).replace(plan, "")
        return [Words("model", plan), *_typed_words(after_plan.partition(_PLAN_FEEDBACK)[2])]
    origin = metadata.get("origin")
    is_automated = isinstance(origin, dict) and origin.get("kind") != "human"
    if is_automated or metadata.get("isMeta") or record.get("isCompactSummary"):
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
        return _typed_words(refusal[1]) if refusal else []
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
    metadata = message.get("internal_chat_message_metadata_passthrough")
    kinds = metadata.get("content_item_kinds") if isinstance(metadata, dict) else None
    content = message.get("content")
    if isinstance(kinds, list) and isinstance(content, list) and len(kinds) == len(content):
        content = [part for part, kind in zip(content, kinds) if _IS_USERS_KIND(str(kind))]
    answers: list[Words] = []
    typed = []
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


def _codex_answers(arguments: Any, output: Any) -> list[Words]:
    """The answers to `request_user_input`. Each lists the chosen options, and perhaps a note."""
    answers = _answers_in(output)
    words: list[Words] = []
    for question in _questions_in(arguments):
        answer = answers.get(str(question.get("id")))
        texts = _texts_of(answer.get("answers")) if isinstance(answer, dict) else []
        words += _dialog(question.get("question"), *(t.removeprefix("user_note: ") for t in texts))
    return words


def _starts_turn(item: LoggedMessage) -> bool:
    if item.message.get("role") != "user":
        return False
    return bool(item.words) or not _text_of(item.message.get("content"))


def _as_developer_message(item: LoggedMessage) -> LoggedMessage:
    is_users = item.message.get("role") == "user"
    return LoggedMessage(item.message | {"role": "developer"}) if is_users else item


def _rollouts(records: Records) -> Iterator[tuple[dict[str, Any], Records]]:
    """Each session in the file, as its header's fields and its records."""
    sessions: list[Records] = [[]]
    for place, record in records:
        if optional(place, record, "type", str).lower() == "session_meta":
            sessions.append([])
        sessions[-1].append((place, record))
    for session in filter(None, sessions):
        yield optional(*session[0], "payload", dict), session


def _codex_sessions(records: Records) -> list[LoggedChat]:
    """User-role context before a session's first prompt becomes developer messages, so it stays."""
    chats = []
    for meta, session in _rollouts(records):
        name = str(meta.get("id") or "")
        source = meta.get("source")
        git = meta.get("git")
        system, items, _ = _rollout(session, name)
        first = next((k for k, item in enumerate(items) if _starts_turn(item)), 0)
        context = [_as_developer_message(item) for item in items[:first]]
        shared: dict[str, Any] = {
            "is_private": isinstance(source, dict) and bool({"subagent", "internal"} & {*source}),
            "is_scripted": source == "exec",
            "folder": _folder(meta.get("cwd")),
            "branch": str(git.get("branch") or "") if isinstance(git, dict) else "",
            "session": name,
            "is_first_branch": True,
        }
        chat = system + context + items[first:] if items else []
        chats.append([said._replace(**shared) for said in chat])
    return chats


def _codex_rewound(records: Records) -> set[str]:
    rewound: set[str] = set()
    for meta, session in _rollouts(records):
        _, chat, undone = _rollout(session, str(meta.get("id") or ""))
        rewound |= undone - {item.id for item in chat}
    return rewound


def _rollout(records: Records, session: str) -> tuple[LoggedChat, LoggedChat, set[str]]:
    """The instructions, the items, and the ids of those that were rolled back.

    Events only repeat the items. A compaction is read only if the items it replaced are missing.
    """
    system: LoggedChat = []
    chat: LoggedChat = []
    undone: set[str] = set()
    dialogs: dict[str, Any] = {}  # the arguments of each `request_user_input`, by call id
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
            item = _codex_item(place, payload, time, session)
            call = str(payload.get("call_id"))
            if payload.get("name") == "request_user_input" and "arguments" in payload:
                dialogs[call] = payload["arguments"]
            elif call in dialogs:
                item = item._replace(words=_codex_answers(dialogs[call], payload.get("output")))
            chat.append(item)
        elif kind == "compacted" and not chat:
            summary = [{"role": "user", "content": optional(place, payload, "message", str)}]
            items = optional(place, payload, "replacement_history", list) or summary
            chat = [_codex_item(place, item, time, session)._replace(words=[]) for item in items]
        elif payload.get("type") == "thread_rolled_back":
            turns = [k for k, item in enumerate(chat) if _starts_turn(item)]
            count = optional(place, payload, "num_turns", int)
            if turns and count > 0:
                start = turns[-count:][0]
                undone.update(item.id for item in chat[start:])
                del chat[start:]
    return system, chat, undone


def _codex_item(place: str, item: Any, time: Any, session: str) -> LoggedMessage:
    """An item has no id in the log, so it gets one from its session, time and text."""
    message = message_of(place, item)
    if isinstance(message.get("type"), str):
        message["type"] = message["type"].strip().lower()
    try:
        text = read(message).text("said")
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    words = _codex_words(message) if message.get("role") == "user" else None
    checksum = zlib.crc32(text.encode(errors="replace"))
    return LoggedMessage(message, time, id=f"{session} {time} {checksum}", words=words)


# ---- Gemini CLI: messages by id, and records that patch or rewind them --------------------------

_IS_CLI_GENERATED = re.compile(
    r"I ran the following shell command:\n```"
    r"|Here is (?:the user's editor|a summary of changes in the user's editor) context"
    r"|Background execution update:\n<background_output>"
).match
_STEERING = re.compile(  # what was typed while the model worked
    r"User (?:steering update|hints):\n<user_input>(.*)</user_input>", re.DOTALL
).match
_PLAN_REFUSAL = re.compile(
    r"Plan rejected\. User feedback: (.*)\n\nThe plan is stored at: ", re.DOTALL
).match


def _gemini_messages(records: Records) -> tuple[list[dict[str, Any]], set[str]]:
    """The live messages, and the ids of those that were rewound.

    A compression writes a summary and copies of the newest messages, and then removes all before
    them. We keep the originals, and drop the summary and the copies.
    """
    messages: dict[str, dict[str, Any]] = {}
    rewound: set[str] = set()
    summary = None  # the id of the newest compression's summary
    for place, record in records:
        update = optional(place, record, "$set", dict) or record
        changed = list(optional(place, update, "messages", list))
        if "id" in record:
            changed.append(record)
        for message in changed:
            messages.setdefault(required(place, message, "id", str), {}).update(message)
        if record.get("type") == "user" and "<state_snapshot>" in _text_of(record.get("content")):
            summary = record.get("id")
        if optional(place, record, "$patch", dict).get("removeIds"):
            _pop_from(messages, summary)
        rewound.update(_pop_from(messages, optional(place, record, "$rewindTo", str)))
    return list(messages.values()), rewound


def _pop_from(messages: dict[str, Any], first: str | None) -> list[str]:
    gone = []
    while first in messages:
        gone.append(messages.popitem()[0])
    return gone


def _gemini_chat(name: str, messages: list[dict[str, Any]]) -> LoggedChat:
    log = ChatBuilder()
    for message in messages:
        start = len(log.chat)
        text = _text_of(message.get("content"))
        words = None
        if message.get("type") == "user" and own_words(text):
            log.say("user", own_words(text))
            words = _gemini_words(text, _text_of(message.get("displayContent")))
        elif message.get("type") == "gemini":
            calls = optional(name, message, "toolCalls", list)
            _gemini_step(name, log, text, calls)
            words = [each for call in calls for each in _gemini_answers(call)] or None
        known = {"time": message.get("timestamp"), "id": message["id"]}
        log.chat[start:] = [said._replace(**known) for said in log.chat[start:]]
        if words is not None:
            log.chat[-1] = log.chat[-1]._replace(words=words)
    return log.chat


def _gemini_words(sent: str, displayed: str) -> list[Words]:
    own = own_words(sent)
    if _IS_CLI_GENERATED(own):
        return []
    steering = _STEERING(own)
    return _typed_words(steering[1] if steering else displayed or sent)


def _gemini_answers(call: dict[str, Any]) -> list[Words]:
    """What a person typed into a call's dialog, or when they refused a plan."""
    try:
        part = required("", call, "result", list)[0]
        response = required("", required("", part, "functionResponse", dict), "response", dict)
        output = required("", response, "output", str)
    except (ValueError, IndexError):
        return []
    if call["name"] == "exit_plan_mode":
        refusal = _PLAN_REFUSAL(output)
        return _typed_words(refusal[1]) if refusal else []
    if call["name"] != "ask_user":
        return []
    answers = _answers_in(output)
    words: list[Words] = []
    for number, question in enumerate(_questions_in(call.get("args"))):
        words += _dialog(question.get("question"), answers.get(str(number)))
    return words


def _gemini_step(name: str, log: ChatBuilder, text: str, calls: list[Any]) -> None:
    if calls:
        log.call([(required(name, call, "name", str), call.get("args", {})) for call in calls])
        log.chat[-1].message["content"] = text or None
    elif text:
        log.say("assistant", text)
    for call in calls:
        log.say("tool", dump(call.get("result") or call.get("status") or ""))


def _gemini_session(name: str, records: Records) -> LoggedChat:
    """Gemini CLI names the project's folder in a file beside the folder of logs."""
    header = records[0][1] if records else {}
    root = Path(name).absolute().parent.parent / ".project_root"
    shared: dict[str, Any] = {
        "is_private": header.get("kind") == "subagent",
        "folder": root.read_text(encoding="utf-8").strip() if root.is_file() else "",
        "session": str(header.get("sessionId") or ""),
    }
    return [said._replace(**shared) for said in _gemini_chat(name, _gemini_messages(records)[0])]
