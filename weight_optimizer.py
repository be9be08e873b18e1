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
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, cycle, product
from pathlib import Path
from statistics import fmean
from typing import Any

import memory_engine
from data_loader import LabelledTurn, load_labelled
from memory_engine import (
    CUE_WEIGHTS,
    FEATURES,
    MemoryAdmissionScorer,
    MemoryCandidate,
    WeightedAdmissionEngine,
    cues_of,
    logistic,
    sentence_texts,
    utility_of,
)
from memory_report import check_writable, make_parser, positive, progress, run
from metrics import classification
from report import parallel

__all__ = [
    "Model",
    "WeightOptimizerCV",
    "by_conversation",
    "fit_model",
    "held_out_models",
    "refit",
    "replay",
]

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
        tenths = (w for w in product(range(10, -1, -1), repeat=len(FEATURES)) if sum(w) == 10)
        grid = (tuple(tenth / 10 for tenth in weights) for weights in tenths)
        self._grid = [w for w in grid if all(map(operator.ge, w, min_weights))]
        if len(min_weights) != len(FEATURES) or not self._grid:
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
            for k in range(len(best)):
                others = counts[:k] + counts[k + 1 :]
                hits, admitted = ([*map(sum, zip(*part))] for part in zip(*others))
                f1, cut = _best_cut(hits, admitted, sum(wanted[:k] + wanted[k + 1 :]))
                if f1 > best[k][0]:
                    best[k] = (f1, weights, cut)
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
    return _at_or_above(wanted), _at_or_above(every)


def _at_or_above(tally: Counter[int]) -> list[int]:
    total = tally.total()
    return [
        total - below for below in accumulate((tally[at] for at in range(_BINS - 1)), initial=0)
    ]


def _best_cut(hits: list[int], admitted: list[int], positives: int) -> tuple[float, int]:
    """The best F1, and its threshold. F1 is jagged, and a lone spike does not carry over."""
    f1 = [2 * hit / max(1, count + positives) for hit, count in zip(hits, admitted)]
    smooth = [fmean(f1[max(0, i - _SMOOTHING) : i + _SMOOTHING + 1]) for i in range(_BINS)]
    top = max(smooth)
    ties = [i for i, value in enumerate(smooth) if value == top]
    return top, ties[len(ties) // 2]


# ---- The cues of the utility model, and with them every shipped constant -------------------------

AGENT_LINES = Path(__file__).parent / "data" / "agent_lines.jsonl"
_RIDGE = 1.0
_BURST_EVERY = 12  # more bursts make admission stricter, and cost evidence on whole turns
# Novelty keeps a say, or `embed=` would change nothing. Utility keeps most of it, or a repeat or
# a log line could pass on its likeness to what is held.
_MIN_WEIGHTS = (0.8, 0, 0.1, 0, 0)


@dataclass(frozen=True)
class Model:
    cue_weights: dict[str, float]
    weights: Sequence[float] = (1, 0, 0, 0, 0)
    threshold: float = 0.3

    @staticmethod
    def shipped() -> Model:
        scorer = MemoryAdmissionScorer()
        return Model(CUE_WEIGHTS, scorer.weights, scorer.threshold)

    def score(self, memory: Any, history: Any) -> float:
        """The utility feature, with these cue weights."""
        return utility_of(cues_of(memory, history), self.cue_weights)

    def scorer(self) -> MemoryAdmissionScorer:
        return MemoryAdmissionScorer(self.weights, self.threshold, utility=self)


class _CueRecorder:
    """Stands in for the utility feature, to see the cues just as an engine presents them."""

    def __init__(self, cue_weights: dict[str, float]) -> None:
        self._cue_weights = cue_weights
        self.rows: list[dict[str, float]] = []

    def score(self, memory: Any, history: Any) -> float:
        self.rows.append(cues := cues_of(memory, history))
        return utility_of(cues, self._cue_weights)


def _dot(a: Sequence[float], b: Sequence[float]) -> float:
    return float(sum(map(operator.mul, a, b)))


def _solve(matrix: list[list[float]], values: list[float]) -> list[float]:
    """Gauss-Jordan elimination. The matrix is positive definite, so no pivot is zero."""
    rows = [[*row, value] for row, value in zip(matrix, values)]
    for i in range(len(rows)):
        pivot = [x / rows[i][i] for x in rows[i]]
        rows = [[x - row[i] * p for x, p in zip(row, pivot)] for row in rows]
        rows[i] = pivot
    return [row[-1] for row in rows]


def _regress(rows: list[list[float]], labels: list[bool]) -> list[float]:
    """Logistic regression with a ridge, by Newton's method."""
    columns = list(zip(*rows))
    beta = [0.0] * len(columns)
    for _ in range(25):
        guesses = [logistic(_dot(row, beta)) for row in rows]
        errors = [label - p for label, p in zip(labels, guesses)]
        spread = [p * (1 - p) for p in guesses]
        scaled = [list(map(operator.mul, column, spread)) for column in columns]
        lower = [[_dot(a, b) for b in columns[: i + 1]] for i, a in enumerate(scaled)]
        size = range(len(columns))
        hessian = [[lower[max(i, j)][min(i, j)] for j in size] for i in size]
        for i in size:
            hessian[i][i] += _RIDGE
        step = _solve(hessian, [_dot(c, errors) - _RIDGE * b for c, b in zip(columns, beta)])
        beta = list(map(operator.add, beta, step))
        if max(map(abs, step)) < 1e-3:
            break
    return beta


def _with_bursts(chat: list[LabelledTurn]) -> Iterator[LabelledTurn]:
    """Some turns that were not needed come a sentence at a time, as they do in a messenger."""
    for i, row in enumerate(chat):
        is_split = not row.label and i % _BURST_EVERY == 0
        for text in sentence_texts(row.turn.text) if is_split else [row.turn.text]:
            yield replace(row, turn=replace(row.turn, text=text))


def fit_model(chat: list[LabelledTurn], agent: list[LabelledTurn]) -> Model:
    """Fit the cues, then the five weights and the threshold.

    Cues depend on what is held, which depends on the model. So the first round holds every turn,
    and the second holds what the first round's model admits.
    """
    talks = list(by_conversation(_with_bursts(chat)).values())
    hosts = cycle(talks[:])
    for host, lines in zip(hosts, by_conversation(agent).values()):
        # Once alone and once after a long chat, so that a rule gets in however much is held.
        host += [replace(row, conversation=host[0].conversation) for row in lines]
        talks.append(lines)
    data = [row for talk in talks for row in talk]
    model = Model({})
    for _ in range(2):
        recorder = _CueRecorder(model.cue_weights)
        replay(data, MemoryAdmissionScorer(model.weights, model.threshold, utility=recorder))
        rows = [[*map(float, cues.values())] for cues in recorder.rows]
        beta = _regress(rows, [row.label for row in data])
        model = Model({cue: round(b, 2) for cue, b in zip(recorder.rows[0], beta)})
    optimizer = WeightOptimizerCV(2, scorer=model.scorer(), min_weights=_MIN_WEIGHTS)
    return Model(model.cue_weights, *optimizer.optimize(data))


def _fit_without(chat: list[LabelledTurn], k: int) -> tuple[Model, str, list[LabelledTurn]]:
    names = list(by_conversation(chat))
    agents = list(by_conversation(load_labelled(AGENT_LINES)).values())
    unseen = [row for talk in agents[k :: len(names)] for row in talk]
    seen = [row for talk in agents for row in talk if row not in unseen]
    return fit_model([row for row in chat if row.conversation != names[k]], seen), names[k], unseen


def held_out_models(chat: list[LabelledTurn]) -> list[tuple[Model, str, list[LabelledTurn]]]:
    """For each conversation, a model fitted without it and without a share of the agent lines.

    Each comes with the conversation's name and the agent lines that were left out.
    """
    count = len(by_conversation(chat))
    if count < 2:
        raise ValueError("holding a conversation out needs at least two of them")
    return parallel(
        partial(_fit_without, chat), range(count), "refitting without each conversation"
    )


def refit(chat: list[LabelledTurn], target: Path = Path(memory_engine.__file__)) -> str:
    """Fit on everything, write the constants into the engine's source, and return them."""
    model = fit_model(chat, load_labelled(AGENT_LINES))
    cues = "".join(f'    "{cue}": {weight},\n' for cue, weight in model.cue_weights.items())
    block = (
        f"CUE_WEIGHTS = {{\n{cues}}}\n"
        f"_WEIGHTS = {tuple(model.weights)}\n"
        f"_THRESHOLD = {model.threshold}\n"
    )
    fitted = re.compile(
        r"^CUE_WEIGHTS = .*?(?=^# End of the fitted block)", re.DOTALL | re.MULTILINE
    )
    source, found = fitted.subn(block, target.read_text(encoding="utf-8"))
    if found != 1:
        raise ValueError(f"{target} has no fitted block to rewrite")
    target.write_text(source, encoding="utf-8")
    return block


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
        print(refit(data))
        return
    optimizer = WeightOptimizerCV(args.folds, args.seed)
    weights, threshold = optimizer.optimize(data)
    print(f"{len(data)} turns, {sum(row.label for row in data)} of them needed later")
    print("weights:", ", ".join(f"{name} {weight}" for name, weight in zip(FEATURES, weights)))
    print("threshold:", threshold)
    folds = ", ".join(f"{f1:.3f}" for f1 in optimizer.fold_f1)
    print(f"held-out F1: {optimizer.cv_f1:.3f} (folds: {folds})")
    if args.output:
        optimizer.save(args.output)


if __name__ == "__main__":
    run(main)
