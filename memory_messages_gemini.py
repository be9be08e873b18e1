"""Gemini's contents, as dicts or as the SDK's objects."""

from __future__ import annotations

import re
import sys
from typing import Any

from memory_messages import Call, Edits, Message, Part, PartKind, Path, Result, Role
from memory_messages_chat import BlockFormat
from memory_messages_copies import dump, edited, is_gemini_object, plain
from memory_messages_parts import (
    NO_RESULT,
    add_call,
    add_result,
    data_part,
    media_part,
    need,
    opaque_parts,
    signature_parts,
    unknown_format,
)

__all__: list[str] = []  # for the library's own use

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
