"""Replay OpenAI Chat logs through `fit` and LangChain's `trim_messages`. Needs langchain.

python3 tools/compare_langchain.py logs.jsonl 1000
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

from langchain_core.messages import convert_to_messages, trim_messages

from benchmark import log_table
from data_loader import load_histories
from memory_logs_files import History
from memory_replay import TRIMMERS, Fit, Trimmer, size
from memory_report import as_text, make_parser, positive, run


def langchain(max_tokens: int, start_on: str | tuple[str, ...]) -> Fit:
    """The newest messages and the system prompt, priced as `fit` prices them."""
    converted: list[Any] = []
    prices: list[int] = []

    def fit(history: History) -> History:
        for raw in history[len(converted) :]:
            converted.append(convert_to_messages([{**raw, "id": str(len(converted))}])[0])
            prices.append(size([raw]))
        kept = trim_messages(
            converted,
            max_tokens=max_tokens,
            token_counter=lambda messages: sum(prices[int(m.id)] for m in messages),
            strategy="last",
            include_system=True,
            start_on=start_on,
        )
        return [history[int(str(message.id))] for message in kept]

    return fit


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("logs")
    parser.add_argument("budget", type=positive, nargs="+", help="tokens beyond the system prompt")
    args = parser.parse_args()
    trimmers: dict[str, Trimmer] = {
        "fit": TRIMMERS["fit"],
        "trim_messages, from a user": partial(langchain, start_on="human"),
        "trim_messages, from either": partial(langchain, start_on=("human", "ai")),
    }
    print(as_text([log_table(load_histories(args.logs), args.budget, trimmers)]))


if __name__ == "__main__":
    run(main)
