"""Map each provider's messages to the neutral form, and write them back in the caller's own."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

from memory_messages import (
    FREE_TEXT_KEYS,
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
    is_dataclass_instance,
    is_gemini_object,
    media_part,
    opaque_parts,
    plain,
    signature_parts,
    typed_field,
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
    content = typed_field(holder, path[-1], (str, list))
    if isinstance(content, str):
        message.parts.append(Part(kind, content, path, link))
        return
    for i, block in enumerate(content):
        if isinstance(block, str):
            message.parts.append(Part(kind, block, (*path, i), link))
        elif isinstance(block, dict) and block and "type" not in block:
            BEDROCK.read_block(message, block, (*path, i), kind, link)
        else:
            name = typed_field(block, "type", str)
            is_call = name in ("tool_use", "tool_call", "function_call")
            if name in ("text", "input_text", "output_text"):
                text = typed_field(block, "text", str)
                cites = bool(block.get("citations"))
                message.parts.append(Part(kind, text, (*path, i, "text"), link, is_signed=cites))
                if name != "text":
                    message.format = RESPONSES
            elif not (is_call and holder.get("tool_calls")):  # LangChain lists calls twice
                ANTHROPIC.read_block(message, block, (*path, i), link)


def _is_claude_reasoning(details: list[Any]) -> bool:
    """Whether OpenRouter's `reasoning_details` are tagged with Anthropic's format."""
    formats = (detail.get("format") for detail in details if isinstance(detail, dict))
    return any(str(name).startswith("anthropic") for name in formats)


def _model_name(raw: dict[str, Any]) -> str:
    """The model that wrote a message, as an SDK or a framework recorded it."""
    data = raw.get("provider_data")
    if isinstance(data, dict):
        name = data.get("model")
    else:
        name = raw.get("model") or raw.get("model_name")
    return name if isinstance(name, str) else ""


def _agents_sdk_model(item: Any) -> str:
    """The model behind an item that OpenAI Agents converted from a Chat Completions response."""
    data = item.get("provider_data") if isinstance(item, dict) else None
    if not isinstance(data, dict):
        return ""
    return "claude" if data.get("thinking_blocks") else str(data.get("model")).lower()


def with_own_reasoning(sent: Sequence[Any], history: Sequence[Any]) -> list[Any]:
    """For OpenAI Agents: add the reasoning that DeepSeek requires to generated assistant messages.

    The SDK reads it from a reasoning item, and only if the message has the form of an output item.
    """
    sample = next((item for item in reversed(history) if _agents_sdk_model(item)), None)
    if sample is None or "deepseek" not in _agents_sdk_model(sample):
        return list(sent)
    origin = {"id": sample.get("id"), "provider_data": {"model": _agents_sdk_model(sample)}}
    items = []
    for item in sent:
        is_plain = item.keys() == {"role", "content"} and isinstance(item["content"], str)
        if is_plain and item["role"] == "assistant":
            summary = [{"type": "summary_text", "text": " "}]
            content = [{"type": "output_text", "text": item["content"], "annotations": []}]
            reply = {"role": "assistant", "status": "completed", "content": content}
            items.append({"type": "reasoning", **origin, "summary": summary})
            items.append({"type": "message", **origin, **reply})
        else:
            items.append(item)
    return items


class Chat(Format):
    """OpenAI Chat and Ollama. The other formats override what differs."""

    notes_go_in_results = True

    def read(self, raw: dict[str, Any]) -> Message:
        label = typed_field(raw, "role", str)
        message = Message(self, label, has_blocks=isinstance(raw.get("content"), list))
        if label in ("tool", "function"):
            name = typed_field(raw, "tool_name", str, "") or None
            message.results.append(Result(raw.get("tool_call_id"), failure_flag(raw), name=name))
        elif label in _ROLES:
            message.role = _ROLES[label]
            message.speaker = typed_field(raw, "name", str, "") or None
        else:
            raise unknown_format(f"it has the unknown role {label!r:.40}")
        if raw.get("content") is not None:
            kind: PartKind = "result" if message.results else "said"
            _read_content(message, raw, ("content",), kind, len(message.results) - 1)
        elif not self._may_be_empty(raw):
            raise unknown_format("'content' is missing")
        if len(raw) > 2 or "content" not in raw:  # it has more than a role and content
            message.model = _model_name(raw)
            self._read_fields(message, raw)
            self._read_calls(message, raw)
        return message

    def _may_be_empty(self, raw: dict[str, Any]) -> bool:
        if raw["role"] == "function" or raw.get("output_config"):
            return True
        if raw["role"] == "assistant":
            has_other_text = any(isinstance(raw.get(key), str) for key in ("text", "message"))
            return "content" in raw or not has_other_text
        return raw.keys() <= _OLLAMA_FIELDS and raw.keys() != {"role", "content"}

    def _read_fields(self, message: Message, raw: dict[str, Any]) -> None:
        refusal = typed_field(raw, "refusal", str, "")
        if refusal:
            message.parts.append(Part("said", refusal, ("refusal",)))
        message.has_reasoning_content = isinstance(raw.get("reasoning_content"), str)
        for key in filter(raw.get, _REASONING_FIELDS):
            kind: PartKind = "reasoning" if isinstance(raw[key], str) else "sealed"
            message.parts.append(whole_part(kind, raw[key], (key,)))
        for key in filter(raw.get, _REASONING_LISTS):
            blocks = [whole_part("sealed", block, (key,)) for block in typed_field(raw, key, list)]
            text = "".join(block.text for block in blocks)
            hidden = sum(block.hidden_tokens for block in blocks)
            kind = (
                "thinking"
                if key == "thinking_blocks" or _is_claude_reasoning(raw[key])
                else "sealed"
            )
            message.parts.append(Part(kind, text, (key,), hidden_tokens=hidden))
        for i, _ in enumerate(typed_field(raw, "images", list, [])):
            message.parts.append(media_part(None, ("images", i)))
        if raw.get("audio"):
            message.parts.append(media_part(None))
        is_all_text = all(part.kind == "said" for part in message.parts)
        if raw.get("clear_at") == "next_user_message" and message.role == "system" and is_all_text:
            message.transient_text = message.text("said")
            message.parts = []
            message.is_aside = True

    def _read_calls(self, message: Message, raw: dict[str, Any]) -> None:
        for i, entry in enumerate(typed_field(raw, "tool_calls", list, [])):
            key = "custom" if typed_field(entry, "type", str, "") == "custom" else "function"
            call = Call(entry.get("id"), typed_field(typed_field(entry, key, dict), "name", str))
            self._read_call(message, call, entry[key], ("tool_calls", i, key))
        legacy = raw.get("function_call")
        if legacy:
            call = Call(None, typed_field(legacy, "name", str), "function")
            self._read_call(message, call, legacy, ("function_call",))

    def _read_call(self, message: Message, call: Call, holder: Any, path: Path) -> None:
        key, empty = ("input", "") if "input" in holder else ("arguments", "{}")
        add_call(message, call, typed_field(holder, key, (str, dict), ""), (*path, key), empty)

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

    def interrupted_results(self, calls: list[Call]) -> list[Any]:
        return [result for result in map(self._interrupted_result, calls) if result]

    def _interrupted_result(self, call: Call) -> Any:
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

    def interrupted_results(self, calls: list[Call]) -> list[Any]:
        return [self._turn("user", [self._interrupted_result(call) for call in calls])]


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
        elif name == "compaction":  # a summary of the messages that the server removed
            add_lasting(message, block, path)
            message.supersedes = bool(block.get("content"))  # a failed one has no content
        elif (
            name == "document"
            and typed_field(block, "source", dict, {}).get("type") in FREE_TEXT_KEYS
        ):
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
        """Whether it is Claude's thinking block, bare or wrapped by LangChain."""
        inner = block.get("value") or block.get("reasoning_content") or block.get("extras")
        inner = inner if isinstance(inner, dict) else {}
        if block["type"] in ("reasoning", "reasoning_content"):
            return bool(inner.get("signature"))
        if block["type"] == "non_standard":
            block = inner
        return block.get("type") in _THINKING

    def _read_use(self, message: Message, block: dict[str, Any], path: Path) -> None:
        is_hosted = block["type"] != "tool_use"
        call = Call(
            typed_field(block, "id", str), typed_field(block, "name", str), is_hosted=is_hosted
        )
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
            result = Result(typed_field(block, "tool_use_id", str), failure_flag(block), running)
            link = add_result(message, result)
            if block.get("content") is not None:
                _read_content(message, block, (*path, "content"), "result", link)
            return
        outcome = block["content"] if isinstance(block.get("content"), dict) else {}
        has_failed = str(outcome.get("type")).endswith("_error") or outcome.get("return_code")
        call_id = block.get("tool_use_id") or block.get("tool_call_id")
        result = Result(call_id, True if has_failed else failure_flag(block), is_hosted=True)
        message.parts += opaque_parts(block, path, add_result(message, result))

    def _interrupted_result(self, call: Call) -> Any:
        block = {"type": "tool_result", "tool_use_id": call.id, "content": NO_RESULT}
        return block | {"is_error": True}


class Bedrock(BlockFormat):
    """Bedrock Converse and Strands: a block has no `type`, and its only key names its kind."""

    def read_block(
        self, message: Message, block: dict[str, Any], path: Path, kind: PartKind, link: int
    ) -> None:
        name = "text" if "text" in block else next(iter(block))
        inner = block[name]
        at = (*path, name)
        if name == "text":
            message.parts.append(Part(kind, typed_field(block, name, str), at, link))
        elif name == "json":
            message.parts.append(data_part(inner, path, link, {"text": ""}))
        elif name in ("toolUse", "toolResult", "reasoningContent"):
            self._read_step(message, name, typed_field(block, name, dict), at)
        elif name in ("guardContent", "citationsContent"):  # the sender's text, in a wrapper
            quoted = {
                key: v for key, v in typed_field(block, name, dict).items() if key != "citations"
            }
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
        return not typed_field(document, "source", dict, {}).keys().isdisjoint(FREE_TEXT_KEYS)

    def _read_step(self, message: Message, name: str, inner: dict[str, Any], path: Path) -> None:
        if name == "toolUse":
            is_hosted = inner.get("type") == "server_tool_use"
            call = Call(
                typed_field(inner, "toolUseId", str),
                typed_field(inner, "name", str),
                is_hosted=is_hosted,
            )
            add_call(message, call, inner.get("input"), (*path, "input"))
            message.parts += signature_parts(inner.get("reasoningSignature"))
        elif name == "toolResult":
            link = add_result(
                message, Result(typed_field(inner, "toolUseId", str), failure_flag(inner))
            )
            _read_content(message, inner, (*path, "content"), "result", link)
        else:
            self._read_reasoning(message, inner, path)

    def _read_reasoning(self, message: Message, inner: dict[str, Any], path: Path) -> None:
        is_text = inner.keys() == {"reasoningText"}
        if is_text and not typed_field(inner["reasoningText"], "signature", str, ""):
            text = typed_field(inner["reasoningText"], "text", str, "")
            message.parts.append(Part("reasoning", text, (*path, "reasoningText", "text")))
        else:
            add_thinking(message, inner, path[:-1])

    def text_block(self, text: str) -> Any:
        return {"text": text}

    def _interrupted_result(self, call: Call) -> Any:
        result = {"toolUseId": call.id, "content": [{"text": NO_RESULT}], "status": "error"}
        return {"toolResult": result}


LASTING_ITEMS = ("configuration_update", "additional_tools")
_REMINDER_ITEMS = ("current_time_reminder", "reasoning_deadline")
_MODEL_ITEMS = ("reasoning", "item_reference", "mcp_list_tools")


class Responses(Chat):
    """OpenAI Responses: a flat list of items, some of which refer to the server's state by id."""

    is_flat = True
    notes_go_in_results = False
    holds_notes = False

    def read(self, raw: dict[str, Any]) -> Message:
        name = typed_field(raw, "type", str, "item_reference")
        if name == "message":
            return super().read(raw)
        message = Message(self, name, "model", model=_model_name(raw))
        is_hosted = raw.get("execution") == "server"  # its result is part of the model's step
        if name in LASTING_ITEMS or "compaction" in name:
            message.role = "system"
            add_lasting(message, raw, ())
        elif name.endswith("_output") or name == "mcp_approval_response":
            message.role = "model" if is_hosted else "tool"
            self._read_output(message, raw)
        elif name in ("function_call", "custom_tool_call"):
            is_blocking = not raw.get("async")
            call = Call(
                typed_field(raw, "call_id", str), typed_field(raw, "name", str), name, is_blocking
            )
            self._read_call(message, call, raw, ())
        elif name.endswith("_call") or raw.get("call_id") or name == "mcp_approval_request":
            self._read_other_call(message, raw, is_hosted)
        elif name == "reasoning":
            message.has_reasoning = True
            kind: PartKind = "thinking" if "claude" in _agents_sdk_model(raw) else "fixed"
            message.parts.append(whole_part(kind, raw, ()))
        else:
            message.is_aside = name in _REMINDER_ITEMS
            message.is_unknown = not message.is_aside and name not in _MODEL_ITEMS
            message.parts += opaque_parts(raw, ())
        return message

    def _read_other_call(self, message: Message, item: dict[str, Any], is_hosted: bool) -> None:
        name = item["type"]
        # A web search, for example, holds both the call and its result.
        has_result = not (is_hosted or item.get("call_id") or name == "mcp_approval_request")
        tool = typed_field(item, "name", str, name.removesuffix("_call"))
        call_id = item.get("call_id") or (None if is_hosted else item.get("id"))
        message.calls.append(Call(call_id, tool, name, is_hosted=is_hosted or has_result))
        fields = {key: value for key, value in item.items() if key not in ("name", "server_label")}
        if has_result:
            failed = True if item.get("error") else failure_flag(item)
            link = add_result(message, Result(call_id, failed))
            for key in [k for k in fields if k.startswith(("output", "result", "error"))]:
                output = fields.pop(key)
                if name == "image_generation_call" and key == "result":
                    message.parts.append(media_part(None))
                else:
                    message.parts += opaque_parts(output, (key,), link)
        message.parts.append(Part("fixed", typed_field(item, "name", str, "")))
        message.parts += opaque_parts(fields, (), call=0)

    def _read_output(self, message: Message, item: dict[str, Any]) -> None:
        output = item.get("output")
        is_refusal = item.get("approve") is False
        failed = is_refusal or failure_flag(item)
        if isinstance(output, list):
            for run in output:
                if isinstance(run, dict) and isinstance(run.get("outcome"), dict):
                    failed = failed or run["outcome"].get("exit_code") != 0
        call_id = item.get("call_id") or item.get("approval_request_id")
        link = add_result(message, Result(call_id, failed, is_refusal=is_refusal))
        if isinstance(output, list) and item["type"].startswith(("function", "custom")):
            _read_content(message, item, ("output",), "result", link)
        elif isinstance(item.get("reason"), str):
            message.parts.append(Part("result", item["reason"], ("reason",), link))
        else:
            message.parts += opaque_parts({k: v for k, v in item.items() if k != "name"}, (), link)

    def _interrupted_result(self, call: Call) -> Any:
        item = {"type": f"{call.type}_output", "call_id": call.id}
        run = {"stdout": "", "stderr": NO_RESULT, "outcome": {"type": "timeout"}}
        refusal = {"approval_request_id": call.id, "approve": False}
        return {  # None for a result that cannot be made up, such as a screenshot
            "function_call": item | {"output": NO_RESULT},
            "custom_tool_call": item | {"output": NO_RESULT},
            "local_shell_call": item | {"id": call.id, "output": NO_RESULT},
            "apply_patch_call": item | {"output": NO_RESULT, "status": "failed"},
            "shell_call": item | {"output": [run]},
            "tool_search_call": item | {"type": "tool_search_output", "tools": []},
            "mcp_approval_request": {"type": "mcp_approval_response", **refusal},
        }.get(call.type)


CHAT = Chat()
ANTHROPIC = Anthropic()
BEDROCK = Bedrock()
RESPONSES = Responses()


# ---- Gemini's contents, as dicts or as the SDK's objects ----------------------------------------

_GEMINI_ROLES: dict[str, Role] = {
    "user": "user",
    "function": "user",
    "tool": "user",
    "model": "model",
}
_GEMINI_KEYS = {  # from snake_case or camelCase to snake_case
    spelling: name
    for name in """text function_call function_response inline_data file_data file_uri uri
    executable_code code_execution_result tool_call tool_response""".split()
    for spelling in (name, re.sub("_(.)", lambda match: match[1].upper(), name))
}
_RESPONSE_KEYS = ("output", "error", "result", "content")


class Gemini(BlockFormat):
    """A turn is a list of parts, each named by its key. A bare part may replace a turn."""

    key = "parts"
    has_chunks = True

    def is_bare_part(self, raw: Any) -> bool:
        """Whether it is a text, a part, a file, an image or a list of those, with no role."""
        if isinstance(raw, dict):
            is_message = not raw.keys().isdisjoint(("role", "type", "parts"))
            return not is_message and not raw.keys().isdisjoint(_GEMINI_KEYS)
        if isinstance(raw, list):
            return bool(raw) and all(not isinstance(x, list) and self.is_bare_part(x) for x in raw)
        return isinstance(raw, str) or type(raw).__module__.startswith("PIL.")

    def read(self, raw: Any) -> Message:
        if self.is_bare_part(raw):
            calls = isinstance(raw, dict) and (raw.get("function_call") or raw.get("functionCall"))
            message = Message(self, "part", "model" if calls else "user")
            raw = {"parts": raw if isinstance(raw, list) else [raw]}
        else:
            label = typed_field(raw, "role", str, "user")
            if label not in _GEMINI_ROLES:
                raise unknown_format(f"it has 'parts' and the role {label!r:.40}")
            message = Message(self, label, _GEMINI_ROLES[label])
        message.has_blocks = True
        for i, part in enumerate(typed_field(raw, "parts", list, [])):
            if isinstance(part, str):
                message.parts.append(Part("said", part, ("parts", i)))
            elif isinstance(part, dict):
                self._read_part(message, part, ("parts", i))
            elif self.is_bare_part(part):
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
            text = typed_field(part, key, str)
            message.parts.append(Part(kind, text, (*path, key), is_signed=bool(signature)))
        elif name in ("function_call", "tool_call", "executable_code"):
            self._read_gemini_call(message, key, typed_field(part, key, dict), (*path, key))
        elif name in ("function_response", "tool_response", "code_execution_result"):
            self._read_response(message, name, typed_field(part, key, dict), (*path, key))
        elif name:
            message.parts.append(media_part(part, () if signature else path, {"text": ""}))
        else:
            message.parts += opaque_parts({k: v for k, v in part.items() if v != signature}, path)
        message.parts += signature_parts(signature)

    def _read_gemini_call(
        self, message: Message, key: str, body: dict[str, Any], path: Path
    ) -> None:
        if _GEMINI_KEYS[key] == "function_call":
            call = Call(body.get("id"), typed_field(body, "name", str), key)
            arguments_key = "args"
        else:
            kind = body.get("tool_type") or body.get("toolType") or "code_execution"
            name = str(getattr(kind, "value", kind)).lower()
            call = Call(body.get("id"), name, is_hosted=True)
            arguments_key = "code" if "code" in body else "args"
        add_call(message, call, body.get(arguments_key), (*path, arguments_key))

    def _read_response(self, message: Message, name: str, body: dict[str, Any], at: Path) -> None:
        response = typed_field(body, "response", dict, {})
        outcome = body.get("outcome")
        only_key = next((key for key in _RESPONSE_KEYS if response.keys() == {key}), None)
        failed = outcome != "OUTCOME_OK" if outcome else None
        if only_key == "error" and response[only_key]:
            failed = True
        running = bool(body.get("will_continue") or body.get("willContinue"))
        tool = typed_field(body, "name", str, "") or None
        is_hosted = name != "function_response"
        link = add_result(message, Result(body.get("id"), failed, running, tool, is_hosted))
        if is_hosted:
            output = {key: body.get(key) for key in ("output", "response")}
            message.parts += opaque_parts(output, at, link)
        elif only_key:
            message.parts.append(data_part(response[only_key], (*at, "response", only_key), link))
        else:  # a response has to stay an object
            message.parts.append(data_part(response, (*at, "response"), link, {"output": ""}))
        for i, file in enumerate(typed_field(body, "parts", list, [])):
            is_cited = '"$ref"' in dump(response)
            message.parts.append(media_part(file, () if is_cited else (*at, "parts", i)))

    def edited(self, raw: Any, edits: Edits) -> Any:
        if not self.is_bare_part(plain(raw)):
            is_object = is_gemini_object(raw)
            return edited(raw, edits, self._types().Part.model_validate if is_object else plain)
        if isinstance(raw, (list, tuple)):
            return edited({"parts": raw}, edits)["parts"]
        parts = edited({"parts": [raw]}, edits)["parts"]
        if len(parts) == 1:
            return parts[0]
        return self._as_content(self._turn("model", parts))  # a call and our note

    def to_sdk_object(self, sample: Any, raw: Any) -> Any:
        return (
            self._as_content(raw) if is_gemini_object(sample) or self.is_bare_part(sample) else raw
        )

    def _as_content(self, turn: Any) -> Any:
        """A turn as a `Content`, since the SDK moves a dict ahead of earlier bare parts."""
        return self._types().Content.model_validate(turn) if self._types() else turn

    def _types(self) -> Any:
        return sys.modules.get("google.genai.types")

    def text_block(self, text: str) -> Any:
        return {"text": text}

    def _turn(self, role: str, blocks: list[Any]) -> Any:
        return {"role": role, "parts": blocks}

    def _interrupted_result(self, call: Call) -> Any:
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
        """Whether it is a step. OpenAI Responses' calls have a `call_id` or a `status` too."""
        name = str(raw.get("type"))
        if name.endswith("_call"):
            return raw.keys() <= _CALL_STEP_KEYS and not isinstance(raw.get("arguments"), str)
        is_result = name.endswith("_result") and "call_id" in raw
        return is_result or name in (*_STEP_ROLES, "thought")

    def read(self, raw: dict[str, Any]) -> Message:
        name = raw["type"]
        message = Message(self, name, _STEP_ROLES.get(name, "model"))
        if name in _STEP_ROLES:
            self._read_text_step(message, raw)
        elif name == "thought":
            message.has_reasoning = True
            message.parts.append(whole_part("fixed", raw, ()))
        elif name.endswith("_call"):
            tool = typed_field(raw, "name", str, name.removesuffix("_call"))
            call = Call(typed_field(raw, "id", str), tool, is_hosted=name != "function_call")
            add_call(message, call, raw.get("arguments"), ("arguments",))
        else:
            self._read_result(message, raw)
        message.parts += signature_parts(raw.get("signature"))
        return message

    def _read_text_step(self, message: Message, step: dict[str, Any]) -> None:
        if step.get("content") is not None:
            message.has_blocks = isinstance(step["content"], list)
            _read_content(message, step, ("content",), "said")
        if step.get("added_tools"):
            message.parts.append(Part("fixed", dump(step["added_tools"])))

    def _read_result(self, message: Message, step: dict[str, Any]) -> None:
        if step["type"] == "function_result":
            message.role = "tool"
        link = add_result(message, Result(typed_field(step, "call_id", str), failure_flag(step)))
        value = step.get("result")
        if message.role == "model":  # a hosted tool's result must keep its structure
            message.parts += opaque_parts(step, (), link)
        elif isinstance(value, list) and all(isinstance(b, dict) and "type" in b for b in value):
            _read_content(message, step, ("result",), "result", link)
        else:
            message.parts.append(data_part(value, ("result",), link))

    def say(self, role: str, text: str, speaker: str | None = None) -> Any:
        name = "user_input" if role == "user" else "model_output"
        return {"type": name, "content": [self.text_block(text)]}

    def _interrupted_result(self, call: Call) -> Any:
        step = {"type": "function_result", "call_id": call.id, "name": call.name}
        return step | {"result": NO_RESULT, "is_error": True}


INTERACTIONS = Interactions()


# ---- pydantic-ai --------------------------------------------------------------------------------

_PYDANTIC_MEDIA = ("binary", "image-url", "audio-url", "video-url", "document-url", "uploaded-file")
_PYDANTIC_CLASSES = {  # for generated messages and parts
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
        message = Message(self, raw["kind"], role, has_blocks=True, model=_model_name(raw))
        # A request that was merged from two has a timestamp and no run id.
        message.run = raw.get("run_id") or (raw.get("timestamp") if role == "user" else None)
        message.instructions = typed_field(raw, "instructions", str, "") or None
        for i, part in enumerate(typed_field(raw, "parts", list)):
            self._read_part(message, part, ("parts", i))
        kinds = {part.kind for part in message.parts}
        if role == "user" and not message.results:
            if kinds == {"lasting"}:
                message.role = "system"
            elif kinds.isdisjoint(("said", "media")):
                message.observed = True
        return message

    def _read_part(self, message: Message, part: Any, path: Path) -> None:
        name = typed_field(part, "part_kind", str)
        content = (*path, "content")
        if name == "text":
            is_signed = any(map(part.get, ("id", "provider_details", "citations")))
            text = typed_field(part, "content", str)
            message.parts.append(Part("said", text, content, is_signed=is_signed))
        elif name == "user-prompt":
            self._read_items(message, typed_field(part, "content", (str, list)), content, "said")
        elif name == "thinking":
            self._read_thinking(message, part, path)
        elif name.endswith(("tool-call", "tool-return")) or part.get("tool_name"):
            self._read_step(message, part, path)
        elif name.startswith("retry-"):
            message.parts.append(data_part(part.get("content"), content, -1))
        elif name == "file":
            message.parts.append(media_part(part.get("content"), path, self.text_block("")))
        elif name == "speech":
            text = typed_field(part, "transcript", str, "")
            transcript = Part("said", text, (*path, "transcript"), is_signed=True)
            message.parts.append(transcript if text else media_part(None))
        elif self._is_lasting(part):
            add_lasting(message, {k: part.get(k) for k in ("content", "encrypted_content")}, path)
            if name == "compaction" and part.get("provider_name") == "anthropic":
                message.supersedes = bool(part.get("content"))
        else:
            message.parts += opaque_parts(part, path)

    def _is_lasting(self, part: dict[str, Any]) -> bool:
        name = part["part_kind"]
        voice = typed_field(part, "rendering", dict, {}).get("voice")
        is_setting = name.endswith(("-delta", "-baseline")) or voice == "instruction"
        lasts = part.get("scope") != "request"
        return lasts and (is_setting or name in ("system-prompt", "compaction"))

    def _read_thinking(self, message: Message, part: dict[str, Any], path: Path) -> None:
        text = typed_field(part, "content", str, "")
        signature = part.get("signature")
        if signature and part.get("provider_name") in ("anthropic", "bedrock"):
            add_thinking(message, text or {"data": signature}, path)
        elif signature or str(part.get("id")).startswith("rs_"):
            # OpenAI requires a reasoning item just before the output that it led to.
            message.parts += [Part("fixed", text, path), *signature_parts(signature)]
        else:
            message.parts.append(Part("reasoning", text, (*path, "content")))

    def _read_step(self, message: Message, part: dict[str, Any], path: Path) -> None:
        name = part["part_kind"]
        call_id = part.get("tool_call_id")
        if name.endswith("-call"):
            call = Call(call_id, typed_field(part, "tool_name", str), is_hosted=name != "tool-call")
            add_call(message, call, part.get("args"), (*path, "args"))
        else:
            outcome = part.get("outcome") or ("retried" if name == "retry-prompt" else "success")
            failed = None if outcome == "success" else True
            link = add_result(message, Result(call_id, failed, is_refusal=outcome == "denied"))
            if name.startswith("builtin-") or part.get("tool_kind"):  # its structure must stay
                message.parts += opaque_parts(part.get("content"), (*path, "content"), link)
            else:
                self._read_items(message, part.get("content"), (*path, "content"), "result", link)

    def _read_items(
        self, message: Message, content: Any, path: Path, kind: PartKind, link: int = -1
    ) -> None:
        """Read a user's content, or a tool's, which is one value unless it lists media."""
        items = [(path, content)]
        if isinstance(content, list) and (kind == "said" or any(map(self._is_media, content))):
            items = [((*path, i), item) for i, item in enumerate(content)]
        for at, item in items:
            if self._is_media(item):
                message.parts.append(media_part(item, at, ""))
            elif kind == "result" or isinstance(item, str):
                message.parts.append(data_part(item, at, link)._replace(kind=kind))
            elif typed_field(item, "content", str, ""):  # a cache point has none
                message.parts.append(Part(kind, item["content"], (*at, "content")))

    def _is_media(self, item: Any) -> bool:
        return isinstance(item, dict) and item.get("kind") in _PYDANTIC_MEDIA

    def edited(self, raw: Any, edits: Edits) -> Any:
        return edited(raw, edits, self._as_object if is_dataclass_instance(raw) else plain)

    def to_sdk_object(self, sample: Any, raw: Any) -> Any:
        if not is_dataclass_instance(sample):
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

    def _interrupted_result(self, call: Call) -> Any:
        part = {"part_kind": "tool-return", "tool_name": call.name, "tool_call_id": call.id}
        return part | {"content": NO_RESULT, "outcome": "interrupted"}


PYDANTIC_AI = PydanticAI()


# ---- LangChain's messages, which are read as OpenAI Chat's --------------------------------------


def is_langchain(raw: Any) -> bool:
    return type(raw) is not dict and isinstance(getattr(raw, "additional_kwargs", None), dict)


def from_langchain(message: Any) -> dict[str, Any]:
    kind = message.type.removesuffix("MessageChunk").lower()
    role = {"human": "user", "ai": "assistant"}.get(kind) or getattr(message, "role", kind)
    calls = []
    for call in (*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())):
        function = {"name": call.get("name") or "", "arguments": call.get("args")}
        calls.append({"id": call.get("id"), "function": function})
    raw = {"role": role, "content": message.content, "tool_calls": calls}
    metadata = getattr(message, "response_metadata", None) or {}
    raw["model"] = _model_name(metadata)
    raw["reasoning_content"] = getattr(message, "additional_kwargs", {}).get("reasoning_content")
    return raw | {key: getattr(message, key, None) for key in ("name", "tool_call_id", "status")}


def to_langchain(original: Any, raw: dict[str, Any]) -> Any:
    """Write the edits back, to every place where LangChain keeps a call's arguments."""
    update = {"content": raw["content"]}
    calls = iter(raw["tool_calls"])
    for name in ("tool_calls", "invalid_tool_calls"):
        listed = getattr(original, name, None)
        if listed:
            update[name] = [old | {"args": next(calls)["function"]["arguments"]} for old in listed]
    reasoning = raw.get("reasoning_content")
    if reasoning:
        update["additional_kwargs"] = original.additional_kwargs | {"reasoning_content": reasoning}
    by_call_id = {call["id"]: call["function"]["arguments"] for call in raw["tool_calls"]}
    for block in (b for b in raw["content"] if isinstance(b, dict)):
        arguments = by_call_id.get(block.get("call_id") or block.get("id"))
        if arguments is None:
            continue
        for key in block.keys() & {"input", "args", "arguments"}:
            needs_json = key == "arguments" and isinstance(arguments, dict)
            block[key] = dump(arguments) if needs_json else arguments
    return original.model_copy(update=update)


# ---- Detecting the format, reading and writing --------------------------------------------------


def _format_of(raw: Any) -> Format:
    if GEMINI.is_bare_part(raw):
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
    """Parse a snapshot of a message. The format is detected per message, so a history may mix."""
    message = _format_of(raw).read(raw)
    if message.calls and message.role != "model":
        raise ValueError(f"makes a tool call, but its role is {message.label!r}")
    if message.results and message.role == "system":
        raise ValueError(f"holds a tool result, but its role is {message.label!r}")
    return message


def write(entry: Entry, history: Sequence[Any]) -> Any:
    """The raw message for an entry. An unedited one is the caller's own object."""
    if entry.source is None:
        if is_langchain(history[0]):
            return sys.modules["langchain_core.messages"].convert_to_messages([plain(entry.raw)])[0]
        return entry.message.format.to_sdk_object(history[0], plain(entry.raw))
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
