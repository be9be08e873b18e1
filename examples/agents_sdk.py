"""Bound every model call of an OpenAI Agents run. Needs: pip install openai-agents

The model is a stand-in that calls a tool 20 times, so this runs with no key and no network.
"""

import json
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

from agents import Agent, Model, ModelResponse, RunConfig, Runner, Usage, function_tool
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

from fading_memory import for_openai_agents

TASK = "Check every shelf in the warehouse. Never reorder from Acme."
prompts: list[Any] = []


class StandIn(Model):
    async def get_response(
        self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any
    ) -> ModelResponse:
        prompts.append(input)
        n = len(prompts)
        item: Any = ResponseFunctionToolCall(
            type="function_call", call_id=f"call{n}", name="stock", arguments=f'{{"shelf": {n}}}'
        )
        if n > 20:
            text: Any = {"type": "output_text", "text": "Done.", "annotations": []}
            item = ResponseOutputMessage(
                id="end", type="message", role="assistant", status="completed", content=[text]
            )
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("this example does not stream")


@function_tool
def stock(shelf: int) -> str:
    """Report on a shelf."""
    return f"batch=B{shelf:04}. " + "All boxes are sealed and dry. " * 10 * shelf


agent = Agent(name="clerk", instructions="You keep the stock book.", model=StandIn(), tools=[stock])
config = for_openai_agents(agent, 900, run_config=RunConfig(tracing_disabled=True))
history = Runner.run_sync(agent, TASK, run_config=config, max_turns=30).to_input_list()

shown = json.dumps(prompts[-1])
print(f"The history has {len(history)} items; the last call was shown {len(prompts[-1])}.")
assert len(prompts[-1]) < 10 and len(shown) < 3500
assert TASK in shown and "B0019" in shown and "B0020" in shown
