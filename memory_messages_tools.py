"""What is sent apart from the messages: the system prompt and the declarations of tools."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from memory_messages import Message
from memory_messages_copies import dump, plain
from memory_messages_parts import opaque_parts

__all__: list[str] = []  # for the library's own use


def declared(
    format: str, name: str, description: str, schema: dict[str, Any], strict: bool = False
) -> dict[str, Any]:
    """A tool's declaration, as a provider wants it."""
    named: dict[str, Any] = {"name": name, "description": description}
    if strict:
        if format not in ("openai-chat", "openai-responses"):
            raise ValueError(f"strict is for openai-chat and openai-responses, not {format!r}")
        named, schema = named | {"strict": True}, _strict(schema)
    chat = {"type": "function", "function": named | {"parameters": schema}}
    declarations: dict[str, dict[str, Any]] = {
        "openai-chat": chat,
        "openai-responses": {
            "type": "function",
            **named,
            "parameters": schema,
            "strict": bool(strict),
        },
        "anthropic": named | {"input_schema": schema},
        "ollama": chat,
        "gemini": {"function_declarations": [named | {"parameters_json_schema": schema}]},
        "bedrock": {"toolSpec": named | {"inputSchema": {"json": schema}}},
    }
    if not isinstance(format, str) or format not in declarations:
        raise ValueError(f"format must be one of {', '.join(declarations)}, not {format!r}")
    return declarations[format]


def _strict(schema: dict[str, Any]) -> dict[str, Any]:
    """Every argument is required, and one that was optional may be null."""
    fields = {
        key: field if key in schema["required"] else field | {"type": [field["type"], "null"]}
        for key, field in schema["properties"].items()
    }
    return schema | {"properties": fields, "required": list(fields), "additionalProperties": False}


def system_text(system: Any) -> str:
    """The text of a system prompt that is sent apart: a string, or a list of blocks."""
    if not isinstance(system, (str, list, tuple, Mapping)) and not hasattr(system, "model_dump"):
        raise TypeError(f"system must be a string or a list, not {type(system).__name__}")
    return "\n".join(part.text for part in opaque_parts(plain(system), ("system",)))


def _described(tool: Any) -> Any:
    """A tool's declaration. Of a function or a framework's tool, about what its client sends."""
    if inspect.isroutine(tool):
        schema = {name: str(kind) for name, kind in inspect.signature(tool).parameters.items()}
        return declared("ollama", tool.__name__, inspect.getdoc(tool) or "", schema)
    if isinstance(tool, type) and hasattr(tool, "model_json_schema"):
        return declared("ollama", tool.__name__, "", tool.model_json_schema())
    for key in ("params_json_schema", "parameters_json_schema", "args"):  # of the frameworks
        if isinstance(getattr(tool, key, None), dict):
            return declared("ollama", tool.name, tool.description, getattr(tool, key))
    declaration = plain(tool.to_dict() if hasattr(tool, "to_dict") else tool)
    if not isinstance(declaration, dict):
        raise TypeError(f"tools must hold declarations, not {type(tool).__name__}")
    return declaration


def tools_text(tools: Any, history: Sequence[Message]) -> str:
    """Tool declarations as the model gets them. A deferred one is a name until it is loaded."""
    if isinstance(tools, Mapping):  # as Bedrock's toolConfig is
        return dump(plain(tools))
    if isinstance(tools, (str, bytes)) or not isinstance(tools, Sequence):
        raise TypeError(f"tools must be a list, not {type(tools).__name__}")
    described = [_described(tool) for tool in tools]
    if any(tool.get("defer_loading") for tool in described):
        named = {part.text for message in history for part in message.parts if part.kind == "fixed"}
        described = [
            tool.get("name")
            if tool.get("defer_loading") and tool.get("name") not in named
            else tool
            for tool in described
        ]
    return dump(described) if described else ""
