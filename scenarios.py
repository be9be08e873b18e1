"""Workloads that a policy can lose. Each comes with telling text, and with text all alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from session_generator import Event, Session, SessionBuilder, SessionConfig, generate_session

__all__ = ["BUDGET", "PUBLISHED", "RULES", "SCENARIOS", "rules_among", "varied"]

PUBLISHED = SessionConfig(
    session_length=150, num_foundational=3, recalls_per_foundational=4, noise_per_turn=3
)
BUDGET = 600  # tokens: about 40 of the generated items
_FACTS = 6

Scenario = Callable[[int, bool], Session]  # from a seed, and whether facts and noise read alike


def varied(**changes: int) -> Scenario:
    """The published session, with some settings changed."""
    config = replace(PUBLISHED, **changes)  # type: ignore[arg-type]
    return lambda seed, alike: generate_session(replace(config, seed=seed), alike=alike)


def _scenario(add_facts: Callable[[SessionBuilder], None]) -> Scenario:
    """Run `add_facts` on top of the published length and noise."""

    def make(seed: int, alike: bool) -> Session:
        builder = SessionBuilder(seed, PUBLISHED.session_length, alike=alike)
        builder.steady_noise(PUBLISHED.noise_per_turn)
        add_facts(builder)
        return builder.build()

    return make


def _few_recalls(builder: SessionBuilder) -> None:
    for i in range(_FACTS):
        builder.fact(1, builder.spaced(replace(PUBLISHED, recalls_per_foundational=1 + i % 2)))


def _random_recalls(builder: SessionBuilder) -> None:
    for _ in range(_FACTS):
        builder.fact(1, builder.random.sample(range(2, builder.length + 1), 4))


def _recalled_noise(builder: SessionBuilder) -> None:
    """One more noise item a turn is used once or twice soon after it arrives, then never."""
    for _ in range(_FACTS):
        builder.fact(1, builder.spaced(PUBLISHED))
    for turn in range(1, builder.length + 1):
        builder.noise(turn, builder.random.sample(range(turn + 1, turn + 6), 1 + turn % 2))


def _stated_once(builder: SessionBuilder) -> None:
    for i in range(_FACTS):
        builder.fact(builder.random.randint(1, 100) if i else 1)


def _corrected(builder: SessionBuilder) -> None:
    for _ in range(_FACTS):
        mem_id = builder.fact(1, builder.spaced(replace(PUBLISHED, recalls_per_foundational=3)))
        builder.correct(mem_id, builder.random.randint(30, 50))


def _late_facts(builder: SessionBuilder) -> None:
    """Facts arrive when the budget is already full, and wait up to 10 turns for a first use."""
    for _ in range(_FACTS):
        turn = builder.random.randint(30, 100)
        first = turn + builder.random.randint(1, 10)
        builder.fact(turn, [first, first + builder.random.randint(5, 25)])


def _drift(builder: SessionBuilder) -> None:
    """Five topics in a row, each with 10 facts that are used often and then never again."""
    for start in range(1, builder.length, 30):
        for _ in range(10):
            turn, end = start + builder.random.randint(0, 9), start + 29
            uses = [t for t in range(turn + 1, end + 1) if builder.random.random() < 0.3]
            builder.fact(turn, uses, until=end)


SCENARIOS: dict[str, Scenario] = {
    "published": varied(),
    "one or two recalls": _scenario(_few_recalls),
    "random recall times": _scenario(_random_recalls),
    "600 turns": varied(session_length=600),
    "noise is recalled too": _scenario(_recalled_noise),
    "20 noise items a turn": varied(noise_per_turn=20),
    "stated once": _scenario(_stated_once),
    "corrected fact": _scenario(_corrected),
    "late facts": _scenario(_late_facts),
    "drifting topics": _scenario(_drift),
}

RULES = {
    "English": (
        "We only use Python 3.11.",
        "Never deploy on Fridays.",
        "I am allergic to penicillin.",
        "Keep answers under 100 words.",
        "All amounts must be in euros.",
    ),
    "other languages": (
        "Antworte immer auf Deutsch.",
        "Nunca envíes correos a los clientes.",
        "Ne supprime jamais la base de données.",
        "不要在周五发布新版本。",
        "Никогда не трогай папку legacy.",
    ),
}


def rules_among(rules: Sequence[str], noise: Sequence[str]) -> Session:
    """Rules that are said once and never recalled, then a text of noise on each turn."""
    turns = [[Event(f"m{n}", text)] for n, text in enumerate([*rules, *noise])]
    return Session(turns, {f"m{n}": range(n + 1, len(turns) + 1) for n in range(len(rules))})
