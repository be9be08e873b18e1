"""Measure what `llm=` and `embed=` change in admission, on the opening turns of LoCoMo.

python3 tools/compare_hooks.py locomo10.json --embed
python3 tools/compare_hooks.py locomo10.json --llm http://localhost:11434/v1 qwen2.5:3b
"""

import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

from data_loader import LabelledTurn, load_locomo
from examples.llm_utility import chat_client
from memory_engine import MemoryAdmissionScorer, ScoringError, WeightedAdmissionEngine
from memory_report import Cell, Table, as_text, make_parser, positive, progress, run
from metrics import classification


def measure(talks: list[list[LabelledTurn]], hook: dict[str, Any]) -> list[Cell]:
    """A turn whose scoring fails counts as rejected, and as a failure."""
    guesses, failures, started = [], 0, time.perf_counter()
    for talk in progress(talks, "conversations"):
        engine = WeightedAdmissionEngine(MemoryAdmissionScorer(**hook))
        for i, row in enumerate(talk):
            try:
                guesses.append(engine.register(str(i), row.turn.text, i))
            except ScoringError:
                guesses.append(False)
                failures += 1
    ms = 1000 * (time.perf_counter() - started) / len(guesses)
    return [
        *classification(guesses, [row.label for t in talks for row in t]).values(),
        failures,
        ms,
    ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("locomo")
    parser.add_argument("--turns", type=positive, default=30, help="of each conversation")
    parser.add_argument("--embed", action="store_true", help="needs sentence-transformers")
    parser.add_argument("--llm", nargs=2, metavar=("URL", "MODEL"))
    args = parser.parse_args()
    talks = [talk.labelled()[: args.turns] for talk in load_locomo(args.locomo)]
    hooks: dict[str, dict[str, Any]] = {"none": {}}
    if args.embed:
        from examples.minilm_novelty import minilm

        hooks["embed"] = {"embed": minilm()}
    if args.llm:
        hooks["llm"] = {"llm": chat_client(*args.llm)}
    columns = ["hook", "precision", "recall", "F1", "failures", "ms a decision"]
    rows = [[name, *measure(talks, hook)] for name, hook in hooks.items()]
    print(as_text([Table(f"Admission on {sum(map(len, talks))} turns", columns, rows)]))


if __name__ == "__main__":
    run(main)
