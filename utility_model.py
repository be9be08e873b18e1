"""Fit the logistic model behind `UtilityExtractor`, and with it every shipped constant."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import memory_engine
from console import parallel
from data_loader import LabelledTurn, load_labelled
from memory_engine import MemoryAdmissionScorer, UtilityExtractor, _cues, _logistic, _utility
from weight_optimizer import WeightOptimizerCV, by_conversation, replay

__all__ = ["Model", "fit_model", "held_out_models", "refit"]

AGENT_LINES = Path(__file__).parent / "data" / "agent_lines.jsonl"
_RIDGE = 1.0
# Novelty keeps a say, or `embed=` would change nothing. Utility keeps most of it, or a repeat or
# a log line could pass on its likeness to what is held.
_MIN_WEIGHTS = (0.8, 0, 0.1, 0, 0)


@dataclass(frozen=True)
class Model:
    cue_weights: dict[str, float]
    weights: Sequence[float] = (1, 0, 0, 0, 0)
    threshold: float = 0.3

    def scorer(self) -> MemoryAdmissionScorer:
        utility = UtilityExtractor()
        utility._cue_weights = self.cue_weights
        return MemoryAdmissionScorer(self.weights, self.threshold, utility=utility)


class _CueRecorder:
    """Stands in for the utility feature, to see the cues just as an engine presents them."""

    def __init__(self, cue_weights: dict[str, float]) -> None:
        self._cue_weights = cue_weights
        self.rows: list[dict[str, float]] = []

    def score(self, memory: Any, history: Any) -> float:
        self.rows.append(cues := _cues(memory, history))
        return _utility(cues, self._cue_weights)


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
        guesses = [_logistic(_dot(row, beta)) for row in rows]
        errors = [label - p for label, p in zip(labels, guesses)]
        spread = [p * (1 - p) for p in guesses]
        scaled = [list(map(operator.mul, column, spread)) for column in columns]
        lower = [[_dot(a, b) for b in columns[: i + 1]] for i, a in enumerate(scaled)]
        size = range(len(columns))
        hessian = [[lower[max(i, j)][min(i, j)] + _RIDGE * (i == j) for j in size] for i in size]
        step = _solve(hessian, [_dot(c, errors) - _RIDGE * b for c, b in zip(columns, beta)])
        beta = list(map(operator.add, beta, step))
        if max(map(abs, step)) < 1e-3:
            break
    return beta


def fit_model(chat: list[LabelledTurn], agent: list[LabelledTurn]) -> Model:
    """Fit the cues, then the five weights and the threshold.

    Cues depend on what is held, which depends on the model. So the first round holds every turn,
    and the second holds what the first round's model admits.
    """
    talks = list(by_conversation(chat).values())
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
        f"_CUE_WEIGHTS = {{\n{cues}}}\n"
        f"_WEIGHTS = {tuple(model.weights)}\n"
        f"_THRESHOLD = {model.threshold}\n"
    )
    fitted = re.compile(
        r"^_CUE_WEIGHTS = .*?(?=^# End of the fitted block)", re.DOTALL | re.MULTILINE
    )
    source, found = fitted.subn(block, target.read_text(encoding="utf-8"))
    if found != 1:
        raise ValueError(f"{target} has no fitted block to rewrite")
    target.write_text(source, encoding="utf-8")
    return block
