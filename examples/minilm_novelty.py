"""Judge novelty by meaning, with all-MiniLM-L6-v2. Needs: pip install sentence-transformers"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

from sentence_transformers import SentenceTransformer

from fading_memory import MemoryAdmissionScorer, MemoryCandidate


def minilm() -> Callable[[list[str]], Any]:
    """Return a function from texts to vectors, which is all that `embed=` needs."""
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    return lambda texts: model.encode(texts, show_progress_bar=False)


if __name__ == "__main__":
    scorers = (MemoryAdmissionScorer(), MemoryAdmissionScorer(embed=minilm()))
    held = ["I am allergic to peanuts."]
    print(f"Novelty beside {held[0]!r}\nwords  MiniLM  text")
    for text in ("Nuts give me a bad allergy.", "I drive a blue van."):
        candidate = MemoryCandidate(text, existing_memories=held)
        words, meaning = (scorer.explain(candidate)["features"]["novelty"] for scorer in scorers)
        print(f"{words:5.2f}  {meaning:6.2f}  {text}")
