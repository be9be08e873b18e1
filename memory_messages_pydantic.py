"""The messages of pydantic-ai."""

from __future__ import annotations

import sys
from typing import Any

from memory_messages import Call, Edits, Message, Part, PartKind, Path, Result, Role
from memory_messages_chat import BlockFormat
from memory_messages_copies import edited, is_record, plain
from memory_messages_parts import (
    NO_RESULT,
    add_call,
    add_lasting,
    add_result,
    add_thinking,
    data_part,
    media_part,
    need,
    opaque_parts,
    signature_parts,
)

__all__: list[str] = []  # for the library's own use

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
        message = Message(self, raw["kind"], role, has_blocks=True)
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
