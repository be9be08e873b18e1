"""Benchmarks on real conversations whose questions name their evidence, such as LoCoMo."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from baselines import contenders
from bench_sessions import curves
from console import progress
from data_loader import Conversation
from log_replay import TRIMMERS, Fit, History, text_of
from memory_context import MemoryContext
from memory_engine import _CUE_WEIGHTS, _FEATURES, _THRESHOLD, _WEIGHTS, estimate_tokens
from memory_search import SearchIndex
from metrics import classification, evidence_held
from report import Block, Cell, Chart, Table
from simulate import run_simulation
from utility_model import Model, held_out_models
from weight_optimizer import replay

__all__ = ["conversation_blocks"]

# Weights of utility, confidence, novelty, recency and type prior. The paper's three baselines are
# formulas over our features, with importance as utility and relevance as confidence.
_FORMULAS: dict[str, tuple[Sequence[float], float]] = {
    "the paper's weights": ((0.1, 0.1, 0.1, 0.1, 0.6), 0.55),
    "equal weights": ((0.2,) * 5, 0.5),
    "MemGPT-style formula": ((0.6, 0, 0, 0.4, 0), 0.5),
    "MemoryBank-style formula": ((0.3, 0.4, 0, 0.3, 0), 0.5),
    "A-mem-style formula": ((0.7, 0, 0.3, 0, 0), 0.5),
}

Models = Mapping[str, Model]  # the one to use on each conversation


def _ablated(model: Model, feature: int) -> Model:
    """Share a feature's weight out among the others, at the same threshold."""
    rest = [0 if i == feature else weight for i, weight in enumerate(model.weights)]
    return replace(model, weights=[weight / sum(rest) for weight in rest])


def _admission(talks: list[Conversation], models: Models, basis: str) -> Table:
    labels = [row.label for talk in talks for row in talk.labelled()]

    def row(name: str, guesses: list[bool], ms: float | None = None) -> list[Cell]:
        first = classification(guesses[:100], labels[:100])["f1"]
        return [name, *classification(guesses, labels).values(), first, ms]

    variants: dict[str, Callable[[Model], Model]] = {"ours": lambda model: model}
    variants |= {
        f"  without {name}": partial(_ablated, feature=i) for i, name in enumerate(_FEATURES)
    }
    variants |= {n: partial(replace, weights=w, threshold=t) for n, (w, t) in _FORMULAS.items()}
    rows = []
    for name in progress([*variants], "admission"):
        started = time.process_time()
        scorers = (variants[name](models[talk.name]).scorer() for talk in talks)
        guesses = [
            g for talk, scorer in zip(talks, scorers) for g in replay(talk.labelled(), scorer)
        ]
        rows.append(row(name, guesses, 1000 * (time.process_time() - started) / len(labels)))
    coin = random.Random(0)
    rows += [
        row("admit all", [True] * len(labels)),
        row("random", [coin.random() < 0.5 for _ in labels]),
    ]
    note = (
        f"{len(labels):,} turns; a turn is wanted if a question cites it. {basis} "
        "The three formulas are over our features, and are not those systems."
    )
    columns = ["scorer", "precision", "recall", "F1", "F1, first 100", "ms a decision"]
    return Table("Admission on real conversations", columns, rows, note)


def _retention(talks: list[Conversation], models: Models, percent: int) -> dict[str, float]:
    held: dict[str, list[float]] = {}
    for talk in talks:
        tokens = {key: estimate_tokens(turn.text) for key, turn in talk.turns.items()}
        density = dict.fromkeys(tokens, 0.0)
        for question in talk.questions:
            for key in question.evidence:
                density[key] += 1 / len(question.evidence) / max(1, tokens[key])
        budget, session = max(1, sum(tokens.values()) * percent // 100), talk.session()
        for name, engine in contenders(budget, density, models[talk.name].scorer()).items():
            present = run_simulation(engine, session).facts_held[-1]
            held.setdefault(name, []).extend(
                evidence_held(q.evidence, present) for q in talk.questions
            )
    return {name: fmean(shares) for name, shares in held.items()}


def _searched(talks: list[Conversation], budget: int = 1000) -> float:
    found = []
    for talk in progress(talks, "search"):
        index, tokens = SearchIndex(), {k: estimate_tokens(t.text) for k, t in talk.turns.items()}
        for key, turn in talk.turns.items():
            index.add(key, turn.text, turn.speaker)
        for question in talk.questions:
            room, hits = budget, set()
            for key, _ in index.search(question.text, limit=300):
                if tokens[key] <= room:
                    room -= tokens[key]
                    hits.add(key)
            found.append(evidence_held(question.evidence, hits))
    return fmean(found)


def _shown(talks: list[Conversation], name: str, show: Callable[[History, str], str]) -> float:
    """The share of the evidence that stands whole in what `show` gives for each question."""
    shown = []
    for talk in progress(talks, name):
        turns = list(talk.turns.values())
        history = [
            {
                "role": "user" if t.speaker == turns[0].speaker else "assistant",
                "name": t.speaker,
                "content": t.text,
            }
            for t in turns
        ]
        for question in talk.questions:
            text = show(history, question.text)
            shown.append(fmean(talk.turns[key].text.strip() in text for key in question.evidence))
    return fmean(shown)


def _trimmed(fit: Fit, history: History, question: str) -> str:
    return "\n".join(map(text_of, fit([*history, {"role": "user", "content": question}])))


def conversation_blocks(talks: list[Conversation], held_out: bool) -> list[Block]:
    """With `held_out`, each conversation is judged by a model that was refitted without it."""
    blocks: list[Block] = []
    models = {talk.name: Model(_CUE_WEIGHTS, _WEIGHTS, _THRESHOLD) for talk in talks}
    basis = "The shipped model was fitted on LoCoMo: for held-out figures there, add --held-out."
    if held_out:
        basis = "Each conversation is judged by a model fitted without it."
        guesses, labels = [], []
        for model, name, lines in held_out_models(
            [row for talk in talks for row in talk.labelled()]
        ):
            models[name] = model
            guesses += replay(lines, model.scorer())
            labels += [row.label for row in lines]
        rows: list[list[Cell]] = [[len(labels), *classification(guesses, labels).values()]]
        note = "Invented and model-labelled, and the cues were written with them in view."
        blocks.append(
            Table("Admission on agent lines", ["lines", "precision", "recall", "F1"], rows, note)
        )
    blocks.append(_admission(talks, models, basis))
    scores = {
        float(p): _retention(talks, models, p) for p in progress((5, 10, 25, 50), "retention")
    }
    rows = [[name, *(row[name] for row in scores.values())] for name in scores[25]]
    title, note = (
        "Evidence held, with no question seen",
        f"Columns are shares of the tokens. {basis}",
    )
    blocks.append(Table(title, ["policy", *(f"{p:g}%" for p in scores)], rows, note))
    x_label = "budget, % of the conversation's tokens"
    blocks.append(Chart(title, x_label, "share of evidence held", curves(scores), basis))
    rows = [["search, in 1,000 tokens", _searched(talks)]]
    for name in ("fit", "window"):
        share = _shown(talks, name, partial(_trimmed, TRIMMERS[name](2000)))
        rows.append([f"{name}, in 2,000 tokens", share])
    rows.append(
        ["recall, with a budget of 8,000", _shown(talks, "recall", MemoryContext(8000).recall)]
    )
    return [*blocks, Table("Evidence found once the question is asked", ["method", "share"], rows)]
