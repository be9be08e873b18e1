"""Claude Code's sessions: lines that name their parents, of which one chain is live."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from memory_logs_files import (
    Chat,
    Dated,
    NotRecords,
    Records,
    optional,
    required,
)

__all__: list[str] = []  # for the library's own use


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
        return not str(self.blocks[0].get("text")).startswith(("<command-name>", "<local-command-"))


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
    chats = []
    while chain := _live_chain(lines):
        chats.append(_session(lines, chain))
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
