"""Bound a LangChain agent's context. Needs: pip install langchain

The model is a stand-in that calls a tool 20 times, so this runs with no key and no network.
"""

import os
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

os.environ["LANGSMITH_TRACING"] = "false"

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from fading_memory import for_langchain

TASK = "Check every shelf in the warehouse. Never reorder from Acme."
prompts: list[list[BaseMessage]] = []


class StandIn(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "stand-in"

    def bind_tools(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        prompts.append(messages)
        n = len(prompts)
        calls = [{"id": f"call{n}", "name": "stock", "args": {"shelf": n}}] if n <= 20 else []
        return ChatResult(
            generations=[ChatGeneration(message=AIMessage("On it.", tool_calls=calls))]
        )


def stock(shelf: int) -> str:
    """Report on a shelf."""
    return f"batch=B{shelf:04}. " + "All boxes are sealed and dry. " * 10 * shelf


agent = create_agent(StandIn(), [stock], middleware=[for_langchain(900)])
history = agent.invoke({"messages": [{"role": "user", "content": TASK}]})["messages"]

shown = "\n".join(message.text for message in prompts[-1])
print(f"The history has {len(history)} messages; the last call was shown {len(prompts[-1])}.")
assert len(prompts[-1]) < 10 and len(shown) < 3000
assert TASK in shown and "B0019" in shown and "B0020" in shown
