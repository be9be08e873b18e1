"""Let a language model rate each turn's utility, through any OpenAI-compatible server.

    python3 examples/llm_utility.py http://localhost:11434/v1 qwen2.5:3b      # Ollama

Set LLM_API_KEY if the server wants a key. Needs no other package.
"""

import json
import os
import sys
import urllib.request
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

from fading_memory import MemoryAdmissionScorer, ScoringError


def chat_client(base_url: str, model: str) -> Callable[[str], str]:
    """Return a function from a prompt to the model's reply, which is all that `llm=` needs."""
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("LLM_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"

    def ask(prompt: str) -> str:
        body = {"model": model, "temperature": 0, "messages": [{"role": "user", "content": prompt}]}
        url = f"{base_url.rstrip('/')}/chat/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=120) as response:
            return str(json.load(response)["choices"][0]["message"]["content"])

    return ask


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    plain, rated = MemoryAdmissionScorer(), MemoryAdmissionScorer(llm=chat_client(*sys.argv[1:]))
    print("default  llm   text")
    for text in ("We only use Python 3.11.", "My birthday is on March 15th.", "Thanks, bye!"):
        try:
            print(f"{plain.score(text):7.2f}  {rated.score(text):.2f}  {text}")
        except ScoringError as error:  # the server failed, or its reply held no rating
            sys.exit(f"error: {error}")
