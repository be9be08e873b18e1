"""Replay logs through `fit` with its tuned numbers as they are, then with each change.

python3 tools/tune_fit.py logs.jsonl 8000 32000 --set TAIL=0.3 "HEADROOM=(0.2, 0.4)"

A share of the room takes one number, or a pair: for a small room and for a large one.
"""

import sys
from ast import literal_eval
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

import memory_fit_tuning
from benchmark import log_table
from data_loader import load_histories
from log_replay import TRIMMERS, Fit, Trimmer
from memory_fit_tuning import Amount
from report import as_text, make_parser, positive, run

NUMBERS = {
    name: value
    for name, value in vars(memory_fit_tuning).items()
    if name.isupper() and isinstance(value, (int, float, tuple))
}


def fit_with(changes: dict[str, object], max_tokens: int) -> Fit:
    for name, value in (NUMBERS | changes).items():
        setattr(memory_fit_tuning, name, value)
    return TRIMMERS["fit"](max_tokens)


def changed(old: object, new: object) -> object:
    if not isinstance(old, Amount):
        return new
    small, large = new if isinstance(new, tuple) else (new, new)
    return old._replace(small=float(small), large=float(large))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("logs")
    parser.add_argument("budget", type=positive, nargs="+", help="tokens beyond the system prompt")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    args = parser.parse_args()
    trimmers: dict[str, Trimmer] = {"as tuned": partial(fit_with, {})}
    for setting in args.set:
        name, _, value = setting.partition("=")
        if name not in NUMBERS:
            parser.error(f"{name!r} is not one of {', '.join(NUMBERS)}")
        try:
            trimmers[setting] = partial(
                fit_with, {name: changed(NUMBERS[name], literal_eval(value))}
            )
        except (SyntaxError, TypeError, ValueError):
            parser.error(f"{setting!r} must give a number, or a pair of them")
    print(as_text([log_table(load_histories(args.logs), args.budget, trimmers)]))


if __name__ == "__main__":
    run(main)
