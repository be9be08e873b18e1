"""Summaries from a small local model, in an async server. Needs: pip install torch transformers

The model is downloaded from Hugging Face. One this small makes mistakes: use your agent's own.
"""

import asyncio
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

from transformers import pipeline

from fading_memory import MemoryContext

generate = pipeline("text-generation", "HuggingFaceTB/SmolLM2-360M-Instruct")


def summarize(text: str, previous: str) -> str:
    request = f"{previous}\n{text}\n\nIn two sentences, what was asked, and what has been done?"
    answer = generate([{"role": "user", "content": request}], max_new_tokens=60, do_sample=False)
    return str(answer[0]["generated_text"][-1]["content"])


async def main() -> None:
    log = json.loads(Path(__file__).with_name("support_log.json").read_text(encoding="utf-8"))
    context = MemoryContext(1000, summarize=summarize)
    messages = await asyncio.to_thread(context.fit, log["messages"])  # `fit` waits for the hook
    print(*(m["content"] for m in messages if "omitted" in (m["content"] or "")), sep="\n")
    print(context.stats)


asyncio.run(main())
