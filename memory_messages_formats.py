"""Map each provider's messages to the neutral form, and write them back in the caller's own."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

from memory_messages import (
    FREE_TEXT,
    NO_RESULT,
    Call,
    Edits,
    Entry,
    Format,
    Message,
    Part,
    PartKind,
    Path,
    Result,
    Role,
    add_call,
    add_lasting,
    add_result,
    add_thinking,
    data_part,
    dump,
    edited,
    failure_flag,
    is_gemini_object,
    is_record,
    media_part,
    need,
    opaque_parts,
    plain,
    signature_parts,
    unknown_format,
    whole_part,
)

__all__: list[str] = []  # for the library's own use

# ---- A role and its content: OpenAI Chat, Ollama, Anthropic, Bedrock and Responses --------------

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "model",
}
_MEDIA = ("image", "audio", "file", "document", "video", "screenshot")
_THINKING = ("thinking", "redacted_thinking")
_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")
_REASONING_LISTS = ("thinking_blocks", "reasoning_details")
_OLLAMA_FIELDS = {
    "role",
    "content",
    "thinking",
    "images",
    "tool_calls",
    "tool_name",
    "tool_call_id",
}


def _read_content(
    message: Message, holder: dict[str, Any], path: Path, kind: PartKind, link: int = -1
) -> None:
    content = need(holder, path[-1], (str, list))
    if isinstance(content, str):
        message.parts.append(Part(kind, content, path, link))
        return
    for i, block in enumerate(content):
        if isinstance(block, str):
            message.parts.append(Part(kind, block, (*path, i), link))
        elif isinstance(block, dict) and block and "type" not in block:
            BEDROCK.read_block(message, block, (*path, i), kind, link)
        elif (name := need(block, "type", str)) in ("text", "input_text", "output_text"):
            text, cites = need(block, "text", str), bool(block.get("citations"))
            message.parts.append(Part(kind, text, (*path, i, "text"), link, is_signed=cites))
            if name != "text":
                message.format = RESPONSES
        elif not (name in ("tool_use", "tool_call", "function_call") and holder.get("tool_calls")):
            ANTHROPIC.read_block(message, block, (*path, i), link)  # LangChain lists calls twice


def _is_claudes(details: list[Any]) -> bool:
    """OpenRouter tags reasoning with its maker's format."""
    formats = (detail.get("format") for detail in details if isinstance(detail, dict))
    return any(str(name).startswith("anthropic") for name in formats)


def _named_model(raw: dict[str, Any]) -> str:
    """The model that wrote a message, as an SDK or a framework recorded it."""
    data = raw.get("provider_data")
    name = (
        data.get("model") if isinstance(data, dict) else raw.get("model") or raw.get("model_name")
    )
    return name if isinstance(name, str) else ""


def _made_by(item: Any) -> str:
    """The model behind an item that OpenAI Agents made of a Chat Completions response."""
    data = item.get("provider_data") if isinstance(item, dict) else None
    if not isinstance(data, dict):
        return ""
    return "claude" if data.get("thinking_blocks") else str(data.get("model")).lower()


def with_own_reasoning(sent: Sequence[Any], history: Sequence[Any]) -> list[Any]:
    """For OpenAI Agents: DeepSeek wants reasoning on every message of the model's, ours too.

    The SDK takes it from a reasoning item, and only for a message in the form of an output.
    """
    sample = next((item for item in reversed(history) if _made_by(item)), None)
    if sample is None or "deepseek" not in _made_by(sample):
        return list(sent)
    origin, items = {"id": sample.get("id"), "provider_data": {"model": _made_by(sample)}}, []
    for item in sent:
        if (
            item.keys() == {"role", "content"}
            and item["role"] == "assistant"
            and isinstance(item["content"], str)
        ):
            text = {"type": "output_text", "text": item["content"], "annotations": []}
            items.append(
                {"type": "reasoning", **origin, "summary": [{"type": "summary_text", "text": " "}]}
            )
            items.append(
                {
                    "type": "message",
                    **origin,
                    "role": "assistant",
                    "status": "completed",
                    "content": [text],
                }
            )
        else:
            items.append(item)
    return items


class Chat(Format):
    """OpenAI Chat and Ollama. The other formats say where they differ."""

    notes_go_in_results = True

    def read(self, raw: dict[str, Any]) -> Message:
        label = need(raw, "role", str)
        message = Message(self, label, has_blocks=isinstance(raw.get("content"), list))
        if label in ("tool", "function"):
            name = need(raw, "tool_name", str, "") or None
            message.results.append(Result(raw.get("tool_call_id"), failure_flag(raw), name=name))
        elif label in _ROLES:
            message.role, message.speaker = _ROLES[label], need(raw, "name", str, "") or None
        else:
            raise unknown_format(f"it has the unknown role {label!r:.40}")
        if raw.get("content") is not None:
            kind: PartKind = "result" if message.results else "said"
            _read_content(message, raw, ("content",), kind, len(message.results) - 1)
        elif not self._may_be_empty(raw):
            raise unknown_format("'content' is missing")
        if len(raw) > 2 or "content" not in raw:
            message.model = _named_model(raw)
            self._read_fields(message, raw)
            self._read_calls(message, raw)
        return message

    def _may_be_empty(self, raw: dict[str, Any]) -> bool:
        if raw["role"] == "function" or raw.get("output_config"):
            return True
        if raw["role"] == "assistant":
            return "content" in raw or not any(
                isinstance(raw.get(k), str) for k in ("text", "message")
            )
        return raw.keys() <= _OLLAMA_FIELDS and raw.keys() != {"role", "content"}

    def _read_fields(self, message: Message, raw: dict[str, Any]) -> None:
        if text := need(raw, "refusal", str, ""):
            message.parts.append(Part("said", text, ("refusal",)))
        message.has_reasoning_content = isinstance(raw.get("reasoning_content"), str)
        for key in filter(raw.get, _REASONING_FIELDS):
            kind: PartKind = "reasoning" if isinstance(raw[key], str) else "sealed"
            message.parts.append(whole_part(kind, raw[key], (key,)))
        for key in filter(raw.get, _REASONING_LISTS):
            blocks = [whole_part("sealed", block, (key,)) for block in need(raw, key, list)]
            text, hidden = "".join(b.text for b in blocks), sum(b.hidden_tokens for b in blocks)
            kind = "thinking" if key == "thinking_blocks" or _is_claudes(raw[key]) else "sealed"
            message.parts.append(Part(kind, text, (key,), hidden_tokens=hidden))
        for i, _ in enumerate(need(raw, "images", list, [])):
            message.parts.append(media_part(None, ("images", i)))
        if raw.get("audio"):
            message.parts.append(media_part(None))
        is_all_text = all(part.kind == "said" for part in message.parts)
        if raw.get("clear_at") == "next_user_message" and message.role == "system" and is_all_text:
            message.passing, message.parts, message.is_aside = message.text("said"), [], True

    def _read_calls(self, message: Message, raw: dict[str, Any]) -> None:
        for i, entry in enumerate(need(raw, "tool_calls", list, [])):
            key = "custom" if need(entry, "type", str, "") == "custom" else "function"
            call = Call(entry.get("id"), need(need(entry, key, dict), "name", str))
            self._read_call(message, call, entry[key], ("tool_calls", i, key))
        if legacy := raw.get("function_call"):
            call = Call(None, need(legacy, "name", str), "function")
            self._read_call(message, call, legacy, ("function_call",))

    def _read_call(self, message: Message, call: Call, holder: Any, path: Path) -> None:
        key, empty = ("input", "") if "input" in holder else ("arguments", "{}")
        add_call(message, call, need(holder, key, (str, dict), ""), (*path, key), empty)

    def may_lack_call(self, result: Result) -> bool:
        return result.id is None

    # Writing.

    def edited(self, raw: Any, edits: Edits) -> Any:
        return edited(plain(raw), edits)

    def text_block(self, text: str) -> Any:
        return {"type": "text", "text": text}

    def say(self, role: str, text: str, speaker: str | None = None) -> Any:
        raw = {"role": "user" if role == "user" else "assistant", "content": text}
        return raw | {"name": speaker} if speaker else raw

    def no_results(self, calls: list[Call]) -> list[Any]:
        return [result for result in map(self._no_result, calls) if result]

    def _no_result(self, call: Call) -> Any:
        if call.type == "function":
            return {"role": "function", "name": call.name, "content": NO_RESULT}
        pairing = {"tool_name": call.name} if call.id is None else {"tool_call_id": call.id}
        return {"role": "tool", **pairing, "content": NO_RESULT}


class BlockFormat(Chat):
    """Calls and results are blocks, and the results open the user's turn."""

    has_result_blocks = True
    notes_go_in_results = False

    def may_lack_call(self, result: Result) -> bool:
        return False

    def say(self, role: str, text: str, speaker: str | None = None) -> Any:
        return self._turn(role, [self.text_block(text)])

    def _turn(self, role: str, blocks: list[Any]) -> Any:
        return {"role": "user" if role == "user" else "assistant", "content": blocks}

    def no_results(self, calls: list[Call]) -> list[Any]:
        return [self._turn("user", [self._no_result(call) for call in calls])]


class Anthropic(BlockFormat):
    """Blocks tagged by `type`. Chat, Responses and LangChain have their media in such blocks."""

    def read_block(self, message: Message, block: dict[str, Any], path: Path, link: int) -> None:
        name = block["type"]
        if self._is_thinking(block):
            add_thinking(message, block, path)
        elif name == "reasoning" and isinstance(block.get(name), str) and not block.get("id"):
            message.parts.append(Part("reasoning", block[name], (*path, name)))
        elif name in ("tool_use", "server_tool_use", "mcp_tool_use", "server_tool_call"):
            self._read_use(message, block, path)
        elif name.endswith("tool_result"):
            self._read_result(message, block, path)
        elif name == "compaction":  # it stands for all that the server took out
            add_lasting(message, block, path)
            message.supersedes = bool(block.get("content"))  # one that failed has none
        elif name == "document" and need(block, "source", dict, {}).get("type") in FREE_TEXT:
            key = "data" if "data" in block["source"] else "content"
            _read_content(message, block["source"], (*path, "source", key), "result", link)
            message.parts += opaque_parts([block.get("title"), block.get("context")], path)
        elif any(word in name for word in _MEDIA):
            is_responses = message.format is RESPONSES or name in ("input_image", "input_file")
            stand_in = {"type": "input_text" if is_responses else "text", "text": ""}
            message.parts.append(media_part(block, path, stand_in))
        else:
            message.parts += opaque_parts(block, path, link)

    def _is_thinking(self, block: dict[str, Any]) -> bool:
        """Whether it is Claude's, as it came or as LangChain wraps it."""
        inner = block.get("value") or block.get("reasoning_content") or block.get("extras")
        inner = inner if isinstance(inner, dict) else {}
        if block["type"] in ("reasoning", "reasoning_content"):
            return bool(inner.get("signature"))
        return (inner if block["type"] == "non_standard" else block).get("type") in _THINKING

    def _read_use(self, message: Message, block: dict[str, Any], path: Path) -> None:
        is_hosted = block["type"] != "tool_use"
        call = Call(need(block, "id", str), need(block, "name", str), is_hosted=is_hosted)
        key = "args" if "args" in block else "input"
        add_call(message, call, block.get(key), (*path, key), "")
        message.is_anthropic |= key == "input"  # LangChain's own block has "args"
        if not is_hosted:
            message.format = self

    def _read_result(self, message: Message, block: dict[str, Any], path: Path) -> None:
        if block["type"] == "tool_result":
            if message.role == "model":
                raise ValueError(f"holds a tool result, but its role is {message.label!r}")
            running = block.get("status") == "running"
            result = Result(need(block, "tool_use_id", str), failure_flag(block), running)
            link = add_result(message, result)
            if block.get("content") is not None:
                _read_content(message, block, (*path, "content"), "result", link)
            return
        outcome = block["content"] if isinstance(block.get("content"), dict) else {}
        has_failed = str(outcome.get("type")).endswith("_error") or outcome.get("return_code")
        call_id = block.get("tool_use_id") or block.get("tool_call_id")
        result = Result(call_id, True if has_failed else failure_flag(block), is_hosted=True)
        message.parts += opaque_parts(block, path, add_result(message, result))

    def _no_result(self, call: Call) -> Any:
        block = {"type": "tool_result", "tool_use_id": call.id, "content": NO_RESULT}
        return block | {"is_error": True}


class Bedrock(BlockFormat):
    """Bedrock Converse and Strands: a block has no type, and its one key says what it is."""

    def read_block(
        self, message: Message, block: dict[str, Any], path: Path, kind: PartKind, link: int
    ) -> None:
        name = "text" if "text" in block else next(iter(block))
        inner, at = block[name], (*path, name)
        if name == "text":
            message.parts.append(Part(kind, need(block, name, str), at, link))
        elif name == "json":
            message.parts.append(data_part(inner, path, link, {"text": ""}))
        elif name in ("toolUse", "toolResult", "reasoningContent"):
            self._read_step(message, name, need(block, name, dict), at)
        elif name in ("guardContent", "citationsContent"):  # somebody's words, with a wrapper
            quoted = {key: v for key, v in need(block, name, dict).items() if key != "citations"}
            for part in opaque_parts(quoted, at):
                is_words = part.kind == "result"
                message.parts.append(part._replace(kind=kind, is_signed=True) if is_words else part)
        elif name in ("summary", "toolAddition", "toolRemoval"):
            add_lasting(message, inner, path)
        elif name in _MEDIA and not self._is_text(inner):
            message.parts.append(media_part(inner, path, {"text": ""}))
        elif name != "cachePoint":
            message.parts += opaque_parts(inner, at, link)

    def _is_text(self, document: Any) -> bool:
        return not need(document, "source", dict, {}).keys().isdisjoint(FREE_TEXT)

    def _read_step(self, message: Message, name: str, inner: dict[str, Any], path: Path) -> None:
        if name == "toolUse":
            is_hosted = inner.get("type") == "server_tool_use"
            call_id, tool = need(inner, "toolUseId", str), need(inner, "name", str)
            call = Call(call_id, tool, is_hosted=is_hosted)
            add_call(message, call, inner.get("input"), (*path, "input"))
            message.parts += signature_parts(inner.get("reasoningSignature"))
        elif name == "toolResult":
            link = add_result(message, Result(need(inner, "toolUseId", str), failure_flag(inner)))
            _read_content(message, inner, (*path, "content"), "result", link)
        elif inner.keys() == {"reasoningText"} and not need(
            inner["reasoningText"], "signature", str, ""
        ):
            text = need(inner["reasoningText"], "text", str, "")
            message.parts.append(Part("reasoning", text, (*path, "reasoningText", "text")))
        else:
            add_thinking(message, inner, path[:-1])

    def text_block(self, text: str) -> Any:
        return {"text": text}

    def _no_result(self, call: Call) -> Any:
        result = {"toolUseId": call.id, "content": [{"text": NO_RESULT}], "status": "error"}
        return {"toolResult": result}


LASTING_ITEMS = ("configuration_update", "additional_tools")
_REMINDER_ITEMS = ("current_time_reminder", "reasoning_deadline")
_MODEL_ITEMS = ("reasoning", "item_reference", "mcp_list_tools")


class Responses(Chat):
    """A flat list of items, which the server may know by their ids."""

    is_flat = True
    notes_go_in_results = False
    holds_notes = False

    def read(self, raw: dict[str, Any]) -> Message:
        name = need(raw, "type", str, "item_reference")
        if name == "message":
            return super().read(raw)
        message = Message(self, name, "model", model=_named_model(raw))
        is_hosted = raw.get("execution") == "server"  # its result is part of the model's step
        if name in LASTING_ITEMS or "compaction" in name:
            message.role = "system"
            add_lasting(message, raw, ())
        elif name.endswith("_output") or name == "mcp_approval_response":
            message.role = "model" if is_hosted else "tool"
            self._read_output(message, raw)
        elif name in ("function_call", "custom_tool_call"):
            call_id, tool = need(raw, "call_id", str), need(raw, "name", str)
            self._read_call(message, Call(call_id, tool, name, not raw.get("async")), raw, ())
        elif name.endswith("_call") or raw.get("call_id") or name == "mcp_approval_request":
            self._read_other_call(message, raw, is_hosted)
        elif name == "reasoning":
            message.has_reasoning = True
            message.parts.append(
                whole_part("thinking" if "claude" in _made_by(raw) else "fixed", raw, ())
            )
        else:
            message.is_aside = name in _REMINDER_ITEMS
            message.is_unknown = not message.is_aside and name not in _MODEL_ITEMS
            message.parts += opaque_parts(raw, ())
        return message

    def _read_other_call(self, message: Message, item: dict[str, Any], is_hosted: bool) -> None:
        name = item["type"]
        is_whole = not (is_hosted or item.get("call_id") or name == "mcp_approval_request")
        tool = need(item, "name", str, name.removesuffix("_call"))
        call_id = item.get("call_id") or (None if is_hosted else item.get("id"))
        message.calls.append(Call(call_id, tool, name, is_hosted=is_hosted or is_whole))
        given = {key: value for key, value in item.items() if key not in ("name", "server_label")}
        if is_whole:  # a search, say, which holds its own result
            failed = True if item.get("error") else failure_flag(item)
            link = add_result(message, Result(call_id, failed))
            for key in [k for k in given if k.startswith(("output", "result", "error"))]:
                found = given.pop(key)
                is_image = name == "image_generation_call" and key == "result"
                message.parts += (
                    [media_part(None)] if is_image else opaque_parts(found, (key,), link)
                )
        message.parts += [
            Part("fixed", need(item, "name", str, "")),
            *opaque_parts(given, (), call=0),
        ]

    def _read_output(self, message: Message, item: dict[str, Any]) -> None:
        output, is_refusal = item.get("output"), item.get("approve") is False
        failed = is_refusal or failure_flag(item)
        for run in output if isinstance(output, list) else ():
            if isinstance(run, dict) and isinstance(outcome := run.get("outcome"), dict):
                failed = failed or outcome.get("exit_code") != 0
        call_id = item.get("call_id") or item.get("approval_request_id")
        link = add_result(message, Result(call_id, failed, is_refusal=is_refusal))
        if isinstance(output, list) and item["type"].startswith(("function", "custom")):
            _read_content(message, item, ("output",), "result", link)
        elif isinstance(item.get("reason"), str):
            message.parts.append(Part("result", item["reason"], ("reason",), link))
        else:
            message.parts += opaque_parts({k: v for k, v in item.items() if k != "name"}, (), link)

    def _no_result(self, call: Call) -> Any:
        item = {"type": f"{call.type}_output", "call_id": call.id}
        run = {"stdout": "", "stderr": NO_RESULT, "outcome": {"type": "timeout"}}
        refusal = {"approval_request_id": call.id, "approve": False}
        return {  # any other, such as a computer's screenshot, is more than we can make up
            "function_call": item | {"output": NO_RESULT},
            "custom_tool_call": item | {"output": NO_RESULT},
            "local_shell_call": item | {"id": call.id, "output": NO_RESULT},
            "apply_patch_call": item | {"output": NO_RESULT, "status": "failed"},
            "shell_call": item | {"output": [run]},
            "tool_search_call": item | {"type": "tool_search_output", "tools": []},
            "mcp_approval_request": {"type": "mcp_approval_response", **refusal},
        }.get(call.type)


CHAT, ANTHROPIC, BEDROCK, RESPONSES = Chat(), Anthropic(), Bedrock(), Responses()


# ---- Gemini's contents, as dicts or as the SDK's objects ----------------------------------------

_GEMINI_ROLES: dict[str, Role] = {
    "user": "user",
    "function": "user",
    "tool": "user",
    "model": "model",
}
_GEMINI_KEYS = {  # in either spelling
    spelling: name
    for name in """text function_call function_response inline_data file_data file_uri uri
    executable_code code_execution_result tool_call tool_response""".split()
    for spelling in (name, re.sub("_(.)", lambda match: match[1].upper(), name))
}
_RESPONSE_KEYS = ("output", "error", "result", "content")


class Gemini(BlockFormat):
    """A turn has parts, whose key says what each is. A part may also stand for a turn."""

    key = "parts"
    has_chunks = True

    def is_bare(self, raw: Any) -> bool:
        """Whether it is a text, a part, a file, an image or a list of those."""
        if isinstance(raw, dict):
            return raw.keys().isdisjoint(("role", "type", "parts")) and not raw.keys().isdisjoint(
                _GEMINI_KEYS
            )
        if isinstance(raw, list):
            return bool(raw) and all(not isinstance(x, list) and self.is_bare(x) for x in raw)
        return isinstance(raw, str) or type(raw).__module__.startswith("PIL.")

    def read(self, raw: Any) -> Message:
        if self.is_bare(raw):
            calls = isinstance(raw, dict) and (raw.get("function_call") or raw.get("functionCall"))
            message = Message(self, "part", "model" if calls else "user")
            raw = {"parts": raw if isinstance(raw, list) else [raw]}
        elif (label := need(raw, "role", str, "user")) in _GEMINI_ROLES:
            message = Message(self, label, _GEMINI_ROLES[label])
        else:
            raise unknown_format(f"it has 'parts' and the role {label!r:.40}")
        message.has_blocks = True
        for i, part in enumerate(need(raw, "parts", list, [])):
            if isinstance(part, str):
                message.parts.append(Part("said", part, ("parts", i)))
            elif isinstance(part, dict):
                self._read_part(message, part, ("parts", i))
            elif self.is_bare(part):
                message.parts.append(media_part(None, ("parts", i), {"text": ""}))
            else:
                raise ValueError(f"has {part!r:.40} where a part belongs")
        return message

    def _read_part(self, message: Message, part: dict[str, Any], path: Path) -> None:
        if "type" in part:
            raise unknown_format("it has 'parts' that are tagged by 'type'")
        signature = part.get("thought_signature") or part.get("thoughtSignature")
        key = next((key for key in part if key in _GEMINI_KEYS and part[key] is not None), "")
        name = _GEMINI_KEYS.get(key)
        if name == "text":
            kind: PartKind = "said"
            if part.get("thought"):
                kind = "fixed" if signature else "reasoning"
            text = need(part, key, str)
            message.parts.append(Part(kind, text, (*path, key), is_signed=bool(signature)))
        elif name in ("function_call", "tool_call", "executable_code"):
            self._read_request(message, key, need(part, key, dict), (*path, key))
        elif name in ("function_response", "tool_response", "code_execution_result"):
            self._read_response(message, name, need(part, key, dict), (*path, key))
        elif name:
            message.parts.append(media_part(part, () if signature else path, {"text": ""}))
        else:
            message.parts += opaque_parts({k: v for k, v in part.items() if v != signature}, path)
        message.parts += signature_parts(signature)

    def _read_request(self, message: Message, key: str, call: dict[str, Any], path: Path) -> None:
        if _GEMINI_KEYS[key] == "function_call":
            made = Call(call.get("id"), need(call, "name", str), key)
            add_call(message, made, call.get("args"), (*path, "args"))
            return
        kind = call.get("tool_type") or call.get("toolType") or "code_execution"
        name = str(getattr(kind, "value", kind)).lower()
        given = "code" if "code" in call else "args"
        add_call(
            message, Call(call.get("id"), name, is_hosted=True), call.get(given), (*path, given)
        )

    def _read_response(self, message: Message, name: str, found: dict[str, Any], at: Path) -> None:
        response, outcome = need(found, "response", dict, {}), found.get("outcome")
        only = next((key for key in _RESPONSE_KEYS if response.keys() == {key}), None)
        failed = outcome != "OUTCOME_OK" if outcome else None
        if only == "error" and response[only]:
            failed = True
        running = bool(found.get("will_continue") or found.get("willContinue"))
        tool, is_hosted = need(found, "name", str, "") or None, name != "function_response"
        link = add_result(message, Result(found.get("id"), failed, running, tool, is_hosted))
        if is_hosted:
            message.parts += opaque_parts(
                {k: found.get(k) for k in ("output", "response")}, at, link
            )
        elif only:
            message.parts.append(data_part(response[only], (*at, "response", only), link))
        else:  # a response has to stay an object
            message.parts.append(data_part(response, (*at, "response"), link, {"output": ""}))
        for i, file in enumerate(need(found, "parts", list, [])):
            is_cited = '"$ref"' in dump(response)
            message.parts.append(media_part(file, () if is_cited else (*at, "parts", i)))

    def edited(self, raw: Any, edits: Edits) -> Any:
        if not self.is_bare(plain(raw)):
            is_object = is_gemini_object(raw)
            return edited(raw, edits, self._types().Part.model_validate if is_object else plain)
        if isinstance(raw, (list, tuple)):
            return edited({"parts": raw}, edits)["parts"]
        parts = edited({"parts": [raw]}, edits)["parts"]
        if len(parts) == 1:
            return parts[0]
        return self._as_content(self._turn("model", parts))  # a call and our note

    def like(self, sample: Any, raw: Any) -> Any:
        return self._as_content(raw) if is_gemini_object(sample) or self.is_bare(sample) else raw

    def _as_content(self, turn: Any) -> Any:
        """The SDK would put a dict ahead of the bare parts that stand before it."""
        return self._types().Content.model_validate(turn) if self._types() else turn

    def _types(self) -> Any:
        return sys.modules.get("google.genai.types")

    def text_block(self, text: str) -> Any:
        return {"text": text}

    def _turn(self, role: str, blocks: list[Any]) -> Any:
        return {"role": role, "parts": blocks}

    def _no_result(self, call: Call) -> Any:
        key = "functionResponse" if call.type == "functionCall" else "function_response"
        response = {"name": call.name, "response": {"error": NO_RESULT}}
        return {key: response | {"id": call.id} if call.id else response}


GEMINI = Gemini()


# ---- The steps of Gemini's Interactions API -----------------------------------------------------

_STEP_ROLES: dict[str, Role] = {
    "system_input": "system",
    "user_input": "user",
    "model_output": "model",
}
_CALL_STEP_KEYS = {"type", "id", "name", "arguments", "signature", "server_name", "search_type"}


class Interactions(Chat):
    """A flat list of steps, each tagged by `type`. None has a role."""

    is_flat = True
    notes_go_in_results = False
    holds_notes = False

    def is_step(self, raw: dict[str, Any]) -> bool:
        """OpenAI's Responses has calls of the same types, with a `call_id` or a `status`."""
        name = str(raw.get("type"))
        if name.endswith("_call"):
            return raw.keys() <= _CALL_STEP_KEYS and not isinstance(raw.get("arguments"), str)
        is_result = name.endswith("_result") and "call_id" in raw
        return is_result or name in (*_STEP_ROLES, "thought")

    def read(self, raw: dict[str, Any]) -> Message:
        name = raw["type"]
        message = Message(self, name, _STEP_ROLES.get(name, "model"))
        if name in _STEP_ROLES:
            self._read_words(message, raw)
        elif name == "thought":
            message.has_reasoning = True
            message.parts.append(whole_part("fixed", raw, ()))
        elif name.endswith("_call"):
            tool = need(raw, "name", str, name.removesuffix("_call"))
            call = Call(need(raw, "id", str), tool, is_hosted=name != "function_call")
            add_call(message, call, raw.get("arguments"), ("arguments",))
        else:
            self._read_result(message, raw)
        message.parts += signature_parts(raw.get("signature"))
        return message

    def _read_words(self, message: Message, step: dict[str, Any]) -> None:
        if step.get("content") is not None:
            message.has_blocks = isinstance(step["content"], list)
            _read_content(message, step, ("content",), "said")
        if step.get("added_tools"):
            message.parts.append(Part("fixed", dump(step["added_tools"])))

    def _read_result(self, message: Message, step: dict[str, Any]) -> None:
        if step["type"] == "function_result":
            message.role = "tool"
        link = add_result(message, Result(need(step, "call_id", str), failure_flag(step)))
        value = step.get("result")
        is_blocks = isinstance(value, list) and all(
            isinstance(b, dict) and "type" in b for b in value
        )
        if message.role == "model":  # the provider's own, which has a shape to keep
            message.parts += opaque_parts(step, (), link)
        elif is_blocks:
            _read_content(message, step, ("result",), "result", link)
        else:
            message.parts.append(data_part(value, ("result",), link))

    def say(self, role: str, text: str, speaker: str | None = None) -> Any:
        name = "user_input" if role == "user" else "model_output"
        return {"type": name, "content": [self.text_block(text)]}

    def _no_result(self, call: Call) -> Any:
        step = {"type": "function_result", "call_id": call.id, "name": call.name}
        return step | {"result": NO_RESULT, "is_error": True}


INTERACTIONS = Interactions()


# ---- pydantic-ai --------------------------------------------------------------------------------

_PYDANTIC_MEDIA = ("binary", "image-url", "audio-url", "video-url", "document-url", "uploaded-file")
_PYDANTIC_CLASSES = {  # of what we write
    "request": "ModelRequest",
    "response": "ModelResponse",
    "text": "TextPart",
    "user-prompt": "UserPromptPart",
    "tool-return": "ToolReturnPart",
}


class PydanticAI(BlockFormat):
    """Requests and responses, as dataclasses or as their JSON. A request may mix every role."""

    key = "parts"

    def read(self, raw: dict[str, Any]) -> Message:
        role: Role = "model" if raw["kind"] == "response" else "user"
        message = Message(self, raw["kind"], role, has_blocks=True, model=_named_model(raw))
        # A request that was merged from two has a time and no run.
        message.run = raw.get("run_id") or (raw.get("timestamp") if role == "user" else None)
        message.instructions = need(raw, "instructions", str, "") or None
        for i, part in enumerate(need(raw, "parts", list)):
            self._read_part(message, part, ("parts", i))
        kinds = {part.kind for part in message.parts}
        if role == "user" and not message.results:
            if kinds == {"lasting"}:
                message.role = "system"
            elif kinds.isdisjoint(("said", "media")):
                message.observed = True
        return message

    def _read_part(self, message: Message, part: Any, path: Path) -> None:
        name, content = need(part, "part_kind", str), (*path, "content")
        if name == "text":
            is_signed = any(map(part.get, ("id", "provider_details", "citations")))
            text = need(part, "content", str)
            message.parts.append(Part("said", text, content, is_signed=is_signed))
        elif name == "user-prompt":
            self._read_items(message, need(part, "content", (str, list)), content, "said")
        elif name == "thinking":
            self._read_thinking(message, part, path)
        elif name.endswith(("tool-call", "tool-return")) or part.get("tool_name"):
            self._read_step(message, part, path)
        elif name.startswith("retry-"):
            message.parts.append(data_part(part.get("content"), content, -1))
        elif name == "file":
            message.parts.append(media_part(part.get("content"), path, self.text_block("")))
        elif name == "speech":
            text, at = need(part, "transcript", str, ""), (*path, "transcript")
            message.parts.append(
                Part("said", text, at, is_signed=True) if text else media_part(None)
            )
        elif self._stands(part):
            add_lasting(message, {k: part.get(k) for k in ("content", "encrypted_content")}, path)
            if name == "compaction" and part.get("provider_name") == "anthropic":
                message.supersedes = bool(part.get("content"))
        else:
            message.parts += opaque_parts(part, path)

    def _stands(self, part: dict[str, Any]) -> bool:
        name, voice = part["part_kind"], need(part, "rendering", dict, {}).get("voice")
        is_setting = name.endswith(("-delta", "-baseline")) or voice == "instruction"
        lasts = part.get("scope") != "request"
        return lasts and (is_setting or name in ("system-prompt", "compaction"))

    def _read_thinking(self, message: Message, part: dict[str, Any], path: Path) -> None:
        text, signature = need(part, "content", str, ""), part.get("signature")
        if signature and part.get("provider_name") in ("anthropic", "bedrock"):
            add_thinking(message, text or {"data": signature}, path)
        elif signature or str(part.get("id")).startswith(
            "rs_"
        ):  # OpenAI wants it back just before what it led to
            message.parts += [Part("fixed", text, path), *signature_parts(signature)]
        else:
            message.parts.append(Part("reasoning", text, (*path, "content")))

    def _read_step(self, message: Message, part: dict[str, Any], path: Path) -> None:
        name, call_id = part["part_kind"], part.get("tool_call_id")
        if name.endswith("-call"):
            call = Call(call_id, need(part, "tool_name", str), is_hosted=name != "tool-call")
            add_call(message, call, part.get("args"), (*path, "args"))
        else:
            outcome = part.get("outcome") or ("retried" if name == "retry-prompt" else "success")
            result = Result(call_id, outcome != "success" or None, is_refusal=outcome == "denied")
            link = add_result(message, result)
            if name.startswith("builtin-") or part.get("tool_kind"):  # these have a shape to keep
                message.parts += opaque_parts(part.get("content"), (*path, "content"), link)
            else:
                self._read_items(message, part.get("content"), (*path, "content"), "result", link)

    def _read_items(
        self, message: Message, content: Any, path: Path, kind: PartKind, link: int = -1
    ) -> None:
        """A user's content, or a tool's, which is one value unless it lists media."""
        items = [(path, content)]
        if isinstance(content, list) and (kind == "said" or any(map(self._is_media, content))):
            items = [((*path, i), item) for i, item in enumerate(content)]
        for at, item in items:
            if self._is_media(item):
                message.parts.append(media_part(item, at, ""))
            elif kind == "result" or isinstance(item, str):
                message.parts.append(data_part(item, at, link)._replace(kind=kind))
            elif text := need(item, "content", str, ""):  # a cache point has none
                message.parts.append(Part(kind, text, (*at, "content")))

    def _is_media(self, item: Any) -> bool:
        return isinstance(item, dict) and item.get("kind") in _PYDANTIC_MEDIA

    def edited(self, raw: Any, edits: Edits) -> Any:
        return edited(raw, edits, self._as_object if is_record(raw) else plain)

    def like(self, sample: Any, raw: Any) -> Any:
        if not is_record(sample):
            return raw
        return self._as_object(raw | {"parts": [self._as_object(part) for part in raw["parts"]]})

    def _as_object(self, raw: dict[str, Any]) -> Any:
        name = _PYDANTIC_CLASSES[raw.get("part_kind") or raw["kind"]]
        return getattr(sys.modules["pydantic_ai.messages"], name)(**raw)

    def text_block(self, text: str) -> Any:
        return {"part_kind": "text", "content": text}

    def say(self, role: str, text: str, speaker: str | None = None) -> Any:
        kind = "user-prompt" if role == "user" else "text"
        return self._turn(role, [{"part_kind": kind, "content": text}])

    def _turn(self, role: str, blocks: list[Any]) -> Any:
        return {"kind": "request" if role == "user" else "response", "parts": blocks}

    def _no_result(self, call: Call) -> Any:
        part = {"part_kind": "tool-return", "tool_name": call.name, "tool_call_id": call.id}
        return part | {"content": NO_RESULT, "outcome": "interrupted"}


PYDANTIC_AI = PydanticAI()


# ---- LangChain's messages, which are read as OpenAI Chat's --------------------------------------


def is_langchain(raw: Any) -> bool:
    return type(raw) is not dict and isinstance(getattr(raw, "additional_kwargs", None), dict)


def from_langchain(message: Any) -> dict[str, Any]:
    kind = message.type.removesuffix("MessageChunk").lower()
    role = {"human": "user", "ai": "assistant"}.get(kind) or getattr(message, "role", kind)
    calls = [
        {
            "id": call.get("id"),
            "function": {"name": call.get("name") or "", "arguments": call.get("args")},
        }
        for call in (
            *getattr(message, "tool_calls", ()),
            *getattr(message, "invalid_tool_calls", ()),
        )
    ]
    raw = {"role": role, "content": message.content, "tool_calls": calls}
    metadata = getattr(message, "response_metadata", None) or {}
    raw["model"] = _named_model(metadata)
    raw["reasoning_content"] = getattr(message, "additional_kwargs", {}).get("reasoning_content")
    return raw | {key: getattr(message, key, None) for key in ("name", "tool_call_id", "status")}


def to_langchain(original: Any, raw: dict[str, Any]) -> Any:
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


# ---- Telling them apart -------------------------------------------------------------------------


def _format_of(raw: Any) -> Format:
    if GEMINI.is_bare(raw):
        return GEMINI
    if not isinstance(raw, dict):
        raise unknown_format(f"it must be a dict, not {type(raw).__name__}")
    if "content" not in raw and ("parts" in raw or raw.get("role") == "model"):
        return PYDANTIC_AI if raw.get("kind") in ("request", "response") else GEMINI
    if "role" in raw and raw.get("type") not in ("message", *LASTING_ITEMS):
        content = raw.get("content")
        blocks = content if isinstance(content, list) and "tool_calls" not in raw else None
        is_untyped = blocks and all(isinstance(b, dict) and "type" not in b for b in blocks)
        return BEDROCK if is_untyped else CHAT
    if INTERACTIONS.is_step(raw):
        return INTERACTIONS
    if raw.get("type") or ("id" in raw and raw.keys() <= {"id", "type"}):
        return RESPONSES
    raise unknown_format("'role' is missing")


def snapshot(raw: Any) -> Any:
    """A plain copy of a message, for `read`."""
    return plain(from_langchain(raw) if is_langchain(raw) else raw)


def read(raw: Any) -> Message:
    """Read a snapshot of a message. Each is judged alone, so formats may be mixed."""
    message = _format_of(raw).read(raw)
    if message.calls and message.role != "model":
        raise ValueError(f"makes a tool call, but its role is {message.label!r}")
    if message.results and message.role == "system":
        raise ValueError(f"holds a tool result, but its role is {message.label!r}")
    return message


def write(entry: Entry, history: Sequence[Any]) -> Any:
    """The raw message for an entry. One that is shown as it was is the caller's own object."""
    if entry.source is None:
        if is_langchain(history[0]):
            return sys.modules["langchain_core.messages"].convert_to_messages([plain(entry.raw)])[0]
        return entry.message.format.like(history[0], plain(entry.raw))
    raw = history[entry.source]
    if not entry.edits:
        return raw
    if is_langchain(raw):
        return to_langchain(raw, edited(snapshot(raw), entry.edits))
    return entry.message.format.edited(raw, entry.edits)


def without_thinking(raw: Any) -> Any:
    """A message without Claude's thinking. None if it has nothing else."""
    message = read(snapshot(raw))
    edits = {part.path: None for part in message.parts if part.kind == "thinking"}
    if edits and len(edits) == len(message.parts):
        return None
    return write(Entry(0, message, message.parts, 0, edits), [raw])
