"""Replay logs through `fit` with its numbers as they are, then with each change.

python3 tools/tune_fit.py logs.jsonl 8000 32000 --set reply=800 HEADROOM=0.3

A name is a row of the table of stabilities, or a number in capitals of `memory_fit_*`. With
`--policies`, it also switches off each of the three policies in turn.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

import memory_fit_calls
import memory_fit_choice
import memory_fit_pieces
import memory_fit_planner
from benchmark import log_table
from data_loader import load_histories
from memory_fit_choice import STABILITY, fading
from memory_replay import TRIMMERS, Fit, Trimmer
from memory_report import as_text, make_parser, positive, run

MODULES = (memory_fit_choice, memory_fit_pieces, memory_fit_planner, memory_fit_calls)
NAMES = """MAX_OUTPUT_SCORE RECENT_STEPS POSITION_PENALTY SUPERSEDED_PENALTY
MENTION_BOOST CUT_ABOVE_SHARE CUT_TO_SHARE ANSWER_CHARS LIKENESS COVERAGE MATCHES
RUN_CHARS TYPED_CHARS RECORD_CHARS ASIDE_CHARS HEADROOM CACHED_ROOM REPEATED_SHARE""".split()
NUMBERS = {name: kind.stability for name, kind in STABILITY.items()} | {
    name: value for module in MODULES for name, value in vars(module).items() if name in NAMES
}


SWITCHED_OFF: dict[str, dict[str, Any]] = {  # the argument of `fading` that is held constant
    "no admission": {"kind": "reply"},
    "no ages": {"age": 1},
    "no covers": {"layers": 0},
}


def fading_with(constant: dict[str, Any], *given: Any) -> float:
    arguments = dict(zip(("kind", "age", "tokens", "place", "layers"), given))
    return fading(**(arguments | constant))


def fit_with(changes: dict[str, float], constant: dict[str, Any], max_tokens: int) -> Fit:
    vars(memory_fit_choice)["fading"] = partial(fading_with, constant)
    for name, value in (NUMBERS | changes).items():
        if name in STABILITY:
            STABILITY[name] = STABILITY[name]._replace(stability=value)
        for module in (module for module in MODULES if hasattr(module, name) and name.isupper()):
            setattr(module, name, value)
    return TRIMMERS["fit"](max_tokens)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("logs")
    parser.add_argument("budget", type=positive, nargs="+", help="tokens beyond the system prompt")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    parser.add_argument("--policies", action="store_true", help="switch each off in turn")
    args = parser.parse_args()
    trimmers: dict[str, Trimmer] = {"as tuned": partial(fit_with, {}, {})}
    if args.policies:
        trimmers |= {name: partial(fit_with, {}, off) for name, off in SWITCHED_OFF.items()}
    for setting in args.set:
        name, _, value = setting.partition("=")
        if name not in NUMBERS:
            parser.error(f"{name!r} is not one of {', '.join(NUMBERS)}")
        if not value.replace(".", "", 1).isdecimal() or not float(value):
            parser.error(f"{setting!r} must give a number above 0")
        number = int(value) if value.isdecimal() else float(value)
        trimmers[setting] = partial(fit_with, {name: number}, {})
    print(as_text([log_table(load_histories(args.logs), args.budget, trimmers)]))


if __name__ == "__main__":
    run(main)
