"""Fit the admission scorer's weights and threshold to labelled turns, by cross-validation.

    python3 weight_optimizer.py turns.jsonl --output weights.json
    python3 weight_optimizer.py --refit locomo10.json

The data is LoCoMo, or lines of {"conversation": "a", "text": "...", "label": true} in the order
they were said. Load the output with MemoryAdmissionScorer.load("weights.json").
"""

from __future__ import annotations

import json
import operator
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, product
from pathlib import Path
from statistics import fmean

from console import check_writable, make_parser, positive, progress, run
from data_loader import LabelledTurn, load_labelled
from memory_engine import _FEATURES, MemoryAdmissionScorer, MemoryCandidate, WeightedAdmissionEngine
from metrics import classification

__all__ = ["WeightOptimizerCV", "by_conversation", "replay"]

_BINS = 100  # thresholds are searched in steps of 1 / _BINS
_SMOOTHING = 4  # a threshold is judged together with this many steps on each side

Weights = tuple[float, ...]


def by_conversation(data: Iterable[LabelledTurn]) -> dict[str, list[LabelledTurn]]:
    groups: dict[str, list[LabelledTurn]] = {}
    for row in data:
        groups.setdefault(row.conversation, []).append(row)
    return groups


def replay(rows: Iterable[LabelledTurn], scorer: MemoryAdmissionScorer) -> list[bool]:
    """Offer each conversation's turns to a fresh engine, and return its decisions."""
    decisions = []
    for talk in by_conversation(rows).values():
        engine = WeightedAdmissionEngine(scorer)
        decisions += [engine.register(str(i), row.turn.text, i) for i, row in enumerate(talk)]
    return decisions


class _Recorder(MemoryAdmissionScorer):
    """Decides as another scorer does, and notes all five features of each candidate."""

    def __init__(self, scorer: MemoryAdmissionScorer) -> None:
        vars(self).update(vars(scorer))
        self.rows: list[list[float]] = []

    def score(self, candidate: object) -> float:
        assert isinstance(candidate, MemoryCandidate)
        report = self.explain(candidate)
        self.rows.append(list(report["features"].values()))
        return float(report["score"])


class WeightOptimizerCV:
    """Search a grid of weights and thresholds for F1, with folds grouped by conversation.

    `scorer` supplies the features, and its decisions what is held when each is computed. After
    `optimize`, `fold_f1` has each fold's F1 under the setting chosen on the other folds, and
    `cv_f1` is those folds pooled.
    """

    def __init__(
        self,
        n_folds: int = 5,
        random_state: int = 42,
        *,
        scorer: MemoryAdmissionScorer | None = None,
        min_weights: Sequence[float] = (0, 0, 0, 0, 0),
    ) -> None:
        if type(n_folds) is not int or n_folds < 2:
            raise ValueError(f"n_folds must be an integer of at least 2, not {n_folds!r}")
        self._n_folds, self._seed = n_folds, random_state
        self._scorer = scorer or MemoryAdmissionScorer()
        tenths = (w for w in product(range(10, -1, -1), repeat=len(_FEATURES)) if sum(w) == 10)
        grid = (tuple(tenth / 10 for tenth in weights) for weights in tenths)
        self._grid = [w for w in grid if all(map(operator.ge, w, min_weights))]
        if len(min_weights) != len(_FEATURES) or not self._grid:
            raise ValueError(
                f"min_weights must be five numbers that sum to at most 1: {min_weights}"
            )
        self.fold_f1: list[float] = []
        self.cv_f1 = 0.0
        self._best: tuple[Weights, float] | None = None

    def optimize(self, data: Iterable[LabelledTurn]) -> tuple[list[float], float]:
        """Return the weights and threshold that do best on all the data."""
        folds = [self._featured(rows) for rows in progress(self._split(data), "features")]
        wanted = [sum(labels) for _, labels in folds]
        # Slot k holds the best setting without fold k; the last slot leaves nothing out.
        best: list[tuple[float, Weights, int]] = [(-1, (), 0)] * (len(folds) + 1)
        # A feature that never varies would only shift the threshold, so it gets the least weight.
        columns = zip(*(row for rows, _ in folds for row in rows))
        constant = [i for i, column in enumerate(columns) if len(set(column)) == 1]
        least = min(sum(w[i] for i in constant) for w in self._grid)
        grid = [w for w in self._grid if sum(w[i] for i in constant) <= least + 1e-9]
        for weights in progress(grid, "weights"):
            counts = [_counts_above(weights, *fold) for fold in folds]
            hits, admitted = ([*map(sum, zip(*part))] for part in zip(*counts))
            for k, (own_hits, own_admitted) in enumerate([*counts, ([0] * _BINS, [0] * _BINS)]):
                positives = sum(wanted) - sum(wanted[k : k + 1])
                f1 = [
                    2 * (h - own_h) / max(1, a - own_a + positives)
                    for h, own_h, a, own_a in zip(hits, own_hits, admitted, own_admitted)
                ]
                # F1 is jagged in the threshold, and a lone spike does not carry over to new data.
                f1 = [fmean(f1[max(0, i - _SMOOTHING) : i + _SMOOTHING + 1]) for i in range(_BINS)]
                if (top := max(f1)) > best[k][0]:
                    ties = [i for i, value in enumerate(f1) if value == top]
                    best[k] = (top, weights, ties[len(ties) // 2])
        guesses = [
            [cut <= at for at in _bins(weights, rows)]
            for (rows, _), (_, weights, cut) in zip(folds, best)
        ]
        truths = [labels for _, labels in folds]
        self.fold_f1 = [classification(*pair)["f1"] for pair in zip(guesses, truths)]
        self.cv_f1 = classification([*chain(*guesses)], [*chain(*truths)])["f1"]
        self._best = (best[-1][1], best[-1][2] / _BINS)
        return list(self._best[0]), self._best[1]

    def save(self, path: str | Path) -> None:
        """Write the result as JSON that `MemoryAdmissionScorer.load` reads."""
        if self._best is None:
            raise ValueError("there is nothing to save before optimize has run")
        saved = {"version": 1, "weights": self._best[0], "threshold": self._best[1]}
        Path(path).write_text(json.dumps(saved | {"cv_f1": self.cv_f1}) + "\n", encoding="utf-8")

    def _split(self, data: Iterable[LabelledTurn]) -> list[list[LabelledTurn]]:
        talks = list(by_conversation(data).values())
        if len(talks) < self._n_folds:
            raise ValueError(
                f"{self._n_folds} folds need as many conversations, and the data has {len(talks)}"
            )
        if len({row.label for talk in talks for row in talk}) < 2:
            raise ValueError("the data needs both true and false labels")
        random.Random(self._seed).shuffle(talks)
        return [[*chain(*talks[k :: self._n_folds])] for k in range(self._n_folds)]

    def _featured(self, rows: list[LabelledTurn]) -> tuple[list[list[float]], list[bool]]:
        recorder = _Recorder(self._scorer)
        replay(rows, recorder)
        return recorder.rows, [row.label for row in rows]


def _bins(weights: Weights, rows: list[list[float]]) -> list[int]:
    a, b, c, d, e = (weight * _BINS for weight in weights)
    return [int(a * u + b * v + c * x + d * y + e * z + 1e-9) for u, v, x, y, z in rows]


def _counts_above(
    weights: Weights, rows: list[list[float]], labels: list[bool]
) -> tuple[list[int], list[int]]:
    """For each threshold, how many wanted turns it admits, and how many turns in all."""
    bins = _bins(weights, rows)
    wanted, every = Counter(at for at, label in zip(bins, labels) if label), Counter(bins)
    hits, admitted = (
        list(accumulate(tally[at] for at in range(_BINS, -1, -1)))[:0:-1]
        for tally in (wanted, every)
    )
    return hits, admitted


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", help="LoCoMo or labelled JSON Lines; - for standard input")
    parser.add_argument("--folds", type=positive, default=5, help="default: 5")
    parser.add_argument("--seed", type=int, default=42, help="for the folds; default: 42")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--output", metavar="FILE", help="save the weights as JSON")
    mode.add_argument(
        "--refit", action="store_true", help="rewrite the fitted constants in memory_engine.py"
    )
    args = parser.parse_args()
    check_writable(args.output, inputs=[args.data])
    data = load_labelled(args.data)
    if args.refit:
        from utility_model import refit  # it imports this module

        print(refit(data))
        return
    optimizer = WeightOptimizerCV(args.folds, args.seed)
    weights, threshold = optimizer.optimize(data)
    print(f"{len(data)} turns, {sum(row.label for row in data)} of them needed later")
    print("weights:", ", ".join(f"{name} {weight}" for name, weight in zip(_FEATURES, weights)))
    print("threshold:", threshold)
    folds = ", ".join(f"{f1:.3f}" for f1 in optimizer.fold_f1)
    print(f"held-out F1: {optimizer.cv_f1:.3f} (folds: {folds})")
    if args.output:
        optimizer.save(args.output)


if __name__ == "__main__":
    run(main)
