"""Measure the policies against each other and against simple rivals.

With no options it runs on generated sessions, in under half a minute. The options add real data;
docs/results.md says where to get it. --policy adds your own to the tables that compare policies.
"""

from __future__ import annotations

import itertools
import json
import random
import sqlite3
import sys
import tempfile
import time
import tracemalloc
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median

from baselines import POLICIES, RIVALS, Factory, contenders, load_policy
from data_loader import Conversation, load_histories, load_locomo
from memory_context import MemoryContext
from memory_engine import (
    FEATURES,
    EbbinghausMemoryEngine,
    MemoryEngine,
    RecencyOnlyBaseline,
    WeightedAdmissionEngine,
    estimate_tokens,
    is_rule,
    recommended_engine,
)
from memory_logs_files import History
from memory_replay import CACHED_PRICE, TRIMMERS, Fit, Trimmer, measure, system_size, text_of
from memory_report import (
    Block,
    Cell,
    Chart,
    Series,
    Table,
    as_html,
    as_svg,
    as_text,
    check_writable,
    fraction,
    make_parser,
    positive,
    progress,
    run,
    write,
)
from memory_search import SearchIndex
from memory_store import MemoryStore
from metrics import (
    classification,
    evidence_held,
    footprint_reduction,
    frr,
    interval,
    noise_resistance,
    survival_times,
    terminal_survival_rate,
)
from report import forgetting_curves, item_timeline, parallel
from scenarios import BUDGET, RULES, SCENARIOS, rules_among, varied
from session_generator import Session, SessionConfig, generate_session
from simulate import RunTrace, count_once, run_simulation
from user_benchmark import user_speed_table, users_table
from weight_optimizer import Model, held_out_models, replay

__all__ = ["log_table"]


# ---- Generated sessions --------------------------------------------------------------------------

_BUILT_IN = frozenset(POLICIES)
_CASES = [(name, alike) for name in SCENARIOS for alike in (False, True)]


def _own_policies() -> dict[str, Factory]:
    """Those that --policy has added."""
    return {name: make for name, make in POLICIES.items() if name not in _BUILT_IN}


def _sessions(seeds: int, **changes: int) -> list[Session]:
    return [varied(**changes)(seed, False) for seed in range(seeds)]


def _run(make: Callable[..., MemoryEngine], session: Session) -> RunTrace:
    return run_simulation(make(count_tokens=count_once), session)


def _runs(make: Callable[..., MemoryEngine], sessions: list[Session]) -> list[RunTrace]:
    return parallel(partial(_run, make), sessions, "sessions")


def headline(seeds: int) -> Table:
    rows: list[list[Cell]] = []
    sessions = _sessions(seeds)
    for name, make in POLICIES.items():
        runs = _runs(make, sessions)
        times = [turns for run in runs for turns in survival_times(run).values()]
        rows.append(
            [
                name,
                fmean(map(frr, runs)),
                fmean(len(run.evicted.keys() & run.session.facts) for run in runs),
                fmean(times) if times else None,
                fmean(map(terminal_survival_rate, runs)),
                fmean(len(run.rejected) for run in runs),
                fmean(map(footprint_reduction, runs)),
                fmean(footprint_reduction(run, by_tokens=True) for run in runs),
            ]
        )
    columns = ["policy", "terminal FRR", "facts evicted", "ST", "survival rate", "rejected"]
    note = (
        f"{seeds} seeds, 150 turns, 3 facts with 4 recalls each, 3 noise items a turn, no budget. "
        "FRR: share of facts still held. ST: mean turns to eviction."
    )
    return Table(
        "The published session", [*columns, "footprint reduction", "by tokens"], rows, note
    )


def noise_table(seeds: int) -> Table:
    levels = {noise: _sessions(seeds, noise_per_turn=noise) for noise in (1, 5, 10, 20)}
    rows: list[list[Cell]] = []
    for name, make in POLICIES.items():
        runs = {noise: _runs(make, sessions) for noise, sessions in levels.items()}
        rows.append([name, *noise_resistance(runs).values()])
    note = (
        f"{seeds} seed(s). With no budget, noise hurts only the palimpsest, which ages by writes."
    )
    return Table(
        "NR: terminal FRR by noise items a turn", ["policy", *map(str, levels)], rows, note
    )


def sweep(seeds: int) -> Table:
    sessions = _sessions(seeds)

    def terminal(make: Callable[..., MemoryEngine]) -> float:
        return fmean(map(frr, _runs(make, sessions)))

    windows = {size: terminal(partial(RecencyOnlyBaseline, size)) for size in (10, 15, 20, 30, 50)}
    decay = {cut: terminal(partial(EbbinghausMemoryEngine, cut)) for cut in (0.1, 0.2, 0.3)}
    own = {name: terminal(make) for name, make in _own_policies().items()}
    rows: list[list[Cell]] = [
        [f"{cut}", ours, *windows.values(), *own.values()] for cut, ours in decay.items()
    ]
    wins = [ours > theirs for ours in decay.values() for theirs in windows.values()]
    columns = ["threshold", "ebbinghaus", *(f"window {size}" for size in windows), *own]
    note = f"{seeds} seeds. Ebbinghaus is ahead in {sum(wins)} of {len(wins)} settings."
    return Table("Terminal FRR by threshold and window", columns, rows, note)


def failure_case(seeds: int) -> Table:
    sessions = _sessions(seeds, num_foundational=1, recalls_per_foundational=0)
    rows: list[list[Cell]] = [
        [n, fmean(map(frr, _runs(make, sessions)))] for n, make in POLICIES.items()
    ]
    note = f"{seeds} seeds. No decay curve saves a fact that is never recalled."
    return Table("A fact that is never recalled", ["policy", "terminal FRR"], rows, note)


def _contest(policies: dict[str, Factory], entry: tuple[str, bool, int, int]) -> dict[str, float]:
    """Each contender's terminal FRR for one scenario, kind of text, seed and budget.

    The policies are passed in, since a worker process need not know those that were added.
    """
    name, alike, seed, budget = entry
    session = SCENARIOS[name](seed, alike)
    needed_until = {mem_id: span.stop for mem_id, span in session.facts.items()}
    engines = contenders(budget, needed_until, policies=policies)
    return {who: frr(run_simulation(engine, session)) for who, engine in engines.items()}


def _by_contender(results: list[dict[str, float]]) -> dict[str, list[float]]:
    return {name: [result[name] for result in results] for name in results[0]}


def scenario_table(seeds: int) -> Table:
    entries = [(*case, seed, BUDGET) for case in _CASES for seed in range(seeds)]
    results = parallel(partial(_contest, POLICIES), entries, "scenarios")
    rows: list[list[Cell]] = []
    behind = []
    for i, (name, alike) in enumerate(_CASES):
        scores = _by_contender(results[i * seeds : (i + 1) * seeds])
        means: list[Cell] = [interval(row) if seeds > 1 else row[0] for row in scores.values()]
        rows.append([name, "alike" if alike else "telling", *means])
        best = max([*POLICIES, *RIVALS], key=lambda rival: fmean(scores[rival]))
        if (gap := fmean(scores[best]) - fmean(scores["recommended"])) > 0.005:
            behind.append(f"{name}, {rows[-1][1]} ({gap:.2f} behind {best})")
    basis = f"Mean and 95% interval over {seeds} seeds"
    if seeds == 1:
        basis = "One seed, so luck plays a part; --seeds 50 gives means and intervals"
    note = (
        f"{basis}. Where the text is alike, only use tells facts from noise. "
        f"The recommended engine loses on: {'; '.join(behind) or 'none of these'}."
    )
    return Table(f"Terminal FRR in {BUDGET} tokens", ["scenario", "text", *scores], rows, note)


def _rules_held(
    policies: list[Factory], noise: Sequence[str], entry: tuple[str, int]
) -> list[Cell]:
    language, budget = entry
    session = rules_among(RULES[language], noise)
    engines = (make(token_budget=budget) for make in policies)
    held = (len(run_simulation(engine, session).facts_held[-1]) for engine in engines)
    return [language, budget, *(f"{count} of {len(session.facts)}" for count in held)]


def rules_table(talks: list[Conversation] | None) -> Table:
    if talks:
        noise = [turn.text for talk in talks for turn in talk.turns.values()]
    else:
        config = SessionConfig(session_length=400)
        noise = list(generate_session(config, alike=True).texts().values())
    cases = [(language, budget) for language in RULES for budget in (500, 2000)]
    policies: dict[str, Factory] = {"recommended": recommended_engine}
    policies |= {"sliding window": RIVALS["lru"], **_own_policies()}
    rows = parallel(partial(_rules_held, list(policies.values()), noise), cases, "rules")
    source = "real chat" if talks else "generated records; --locomo gives real chat"
    note = f"Each is said once and never recalled. Then come {len(noise):,} turns of {source}."
    columns = ["rules", "budget", *policies]
    return Table("Standing rules still held", columns, rows, note)


def wording_table() -> Table:
    path = Path(__file__).parent / "data" / "rule_sentences.json"
    kinds = json.loads(path.read_text(encoding="utf-8"))
    rows: list[list[Cell]] = [
        [k, sum(map(is_rule, texts)), len(texts)] for k, texts in kinds.items()
    ]
    note = "Model-written and model-labelled. The cues were written without seeing them."
    return Table("Sentences taken for rules", ["kind", "taken", "of"], rows, note)


def curves(scores: dict[float, dict[str, float]]) -> list[Series]:
    """From each budget's scores to a line for each policy, with a rival, a floor and a ceiling."""
    names = {name: name for name in ("recommended", *POLICIES, "lru")}
    frame = {"clairvoyant": "ceiling: clairvoyant", "random": "floor: random"}
    return [
        Series(label, [(x, row[name]) for x, row in scores.items()], reference=name in frame)
        for name, label in (names | frame).items()
    ]


def pictures() -> list[Block]:
    session = _sessions(1)[0]
    traces = {name: run_simulation(make(), session, curves=True) for name, make in POLICIES.items()}
    return [
        forgetting_curves(traces, next(iter(session.facts)), "How a fact fades"),
        item_timeline(traces["ebbinghaus"], "What ebbinghaus holds"),
    ]


def budget_chart() -> Chart:
    scores = {}
    for budget in (150, 300, 600, 1200):
        entries = [(*case, 0, budget) for case in _CASES]
        results = parallel(partial(_contest, POLICIES), entries, f"{budget} tokens")
        scores[float(budget)] = {name: fmean(row) for name, row in _by_contender(results).items()}
    note = "Mean over every scenario, with both kinds of text and one seed."
    return Chart("Facts held against budget", "token budget", "terminal FRR", curves(scores), note)


# ---- Real conversations whose questions name their evidence --------------------------------------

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
        f"  without {name}": partial(_ablated, feature=i) for i, name in enumerate(FEATURES)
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
    models = {talk.name: Model.shipped() for talk in talks}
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


# ---- Time and memory -----------------------------------------------------------------------------


def _ms(action: Callable[[], object], times: int = 1, rounds: int = 7) -> float:
    """The median over rounds of the mean wall time."""
    means = []
    for _ in range(rounds):
        started = time.perf_counter()
        for _ in range(times):
            action()
        means.append(1000 * (time.perf_counter() - started) / times)
    return median(means)


def _turns(engine: MemoryEngine, warm_up: int) -> Callable[[], None]:
    """A function that plays the next turn: three registrations, a recall and a step."""
    clock = itertools.count()

    def turn() -> None:
        now = next(clock)
        for key in ("a", "b", "c"):
            engine.register(f"{key}{now}", f"Order {key}{now} went to depot {now % 97}.", now)
        engine.recall("a0", now)
        engine.step(now)

    for _ in range(warm_up):
        turn()
    return turn


def _decision_ms(held: int) -> float:
    config = SessionConfig(session_length=held + 700, noise_per_turn=1)
    texts = iter(generate_session(config, alike=True).texts().values())
    engine = WeightedAdmissionEngine()
    for i in range(held):
        engine.register(str(i), next(texts), 0, pinned=True)
    return _ms(lambda: engine.register("new", next(texts), 0) and engine.forget("new"), 100)


def _store_ms(folder: Path, held: int) -> list[Cell]:
    """A turn's save, a bare commit of as many rows, and a load."""
    engine = EbbinghausMemoryEngine(0.2, held / 3 / 1.61)
    turn = _turns(engine, held // 3)
    with (
        MemoryStore(folder / f"{held}.db") as store,
        closing(sqlite3.connect(folder / f"bare{held}.db")) as bare,
    ):
        store.save("session", engine)
        bare.execute("CREATE TABLE rows (n INTEGER PRIMARY KEY, text TEXT)")

        def save() -> None:
            turn()
            store.save("session", engine)

        def commit() -> None:
            with bare:  # 4 items written, 3 deleted and archived, and the session's own row
                bare.executemany("INSERT INTO rows (text) VALUES (?)", [("x" * 120,)] * 11)

        return [
            _ms(save, 20),
            _ms(commit, 20),
            _ms(lambda: store.load("session", engine), rounds=3),
        ]


def _kilobytes(engine: MemoryEngine, marks: list[int]) -> list[Cell]:
    turn, sizes = _turns(engine, 0), list[Cell]()
    tracemalloc.start()
    for done, mark in zip([0, *marks], marks):
        for _ in range(mark - done):
            turn()
        sizes.append(tracemalloc.get_traced_memory()[0] // 1024)
    tracemalloc.stop()
    return sizes


def _turn_us(make: Factory, held: int) -> float:
    """With a budget of so many items."""
    engine = make(token_budget=held, count_tokens=lambda _: 1)
    return 1000 * _ms(_turns(engine, held // 3), 200)


def speed_tables(shrink: int = 1) -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        rows: list[list[Cell]] = [
            [
                held,
                _ms(_turns(EbbinghausMemoryEngine(0.2, held / 3 / 1.61), held // 3), 2000) * 1000,
                _decision_ms(held) if held <= 10_000 else None,
                *_store_ms(Path(folder), held),
                *(_turn_us(make, held) for make in _own_policies().values()),
            ]
            for held in progress((100, 10_000 // shrink, 100_000 // shrink), "time")
        ]
    columns = [
        "items held",
        "us a turn",
        "ms a decision",
        "ms a save",
        "ms a bare commit",
        "ms a load",
        *(f"us a turn of {name}" for name in _own_policies()),
    ]
    cases = [
        ("ebbinghaus", EbbinghausMemoryEngine(), 10**6 // shrink),
        ("recommended", recommended_engine(600), 10**4 // shrink),
        *((n, make(token_budget=600), 10**4 // shrink) for n, make in _own_policies().items()),
    ]
    memory: list[list[Cell]] = [
        [name, turns, *_kilobytes(engine, [turns // 10, turns // 2, turns])]
        for name, engine, turns in progress(cases, "memory")
    ]
    return [
        Table(
            "Time by items held", columns, rows, "A turn is 3 registrations, a recall and a step."
        ),
        Table(
            "KiB in use", ["policy", "turns", "after a tenth", "after half", "at the end"], memory
        ),
    ]


# ---- Agent logs ----------------------------------------------------------------------------------


def log_table(
    logs: list[History],
    budgets: Sequence[int],
    trimmers: Mapping[str, Trimmer],
    cached_price: float = CACHED_PRICE,
) -> Table:
    rows: list[list[Cell]] = []
    for budget, name in progress([(b, name) for b in budgets for name in trimmers], "replays"):
        runs = ((log, budget + system_size(log)) for log in logs)
        figures = measure(runs, trimmers[name], cached_price)
        rows.append([budget, name, *figures.values()])
    note = (
        "The budget is beyond the system prompt. The share shown of the user's newest words "
        "(said), the model's paragraphs (told), the newest changes (acted), the text that the next "
        "edit replaces (quoted) and the values that the next call needs (kept; intact if in an "
        f"unaltered message). bill: input cost with a cached token at {cached_price:g}, against "
        "sending everything. prefix: tokens that a provider can cache. These measure what is in "
        "the prompt, not task success."
    )
    return Table(
        f"Agent logs: {len(logs)} conversation(s)", ["budget", "trimmer", *figures], rows, note
    )


def bill_chart(table: Table) -> Chart:
    """From `log_table`: what is still known against what it costs, with a dot for each budget."""
    rows = [dict(zip(table.columns, row)) for row in table.rows]
    series = []
    for name in ("fit", "masking"):
        pairs = [(row["bill"], row["told"]) for row in rows if row["trimmer"] == name]
        points = [(100 * x, y) for x, y in pairs if isinstance(x, float) and isinstance(y, float)]
        series.append(Series(name, points, dots=points))
    budgets = dict.fromkeys(f"{row['budget']:,}" for row in rows)
    x_label = f"bill, % of sending everything. Dots are budgets of {'; '.join(budgets)}"
    return Chart(
        "What the model still knows, against the bill",
        x_label,
        "share of its own paragraphs shown",
        series,
    )


def _arguments() -> Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add(
        "--seeds",
        type=positive,
        help="for every table; default: 20 for the headline, fewer elsewhere",
    )
    add(
        "--policy",
        action="append",
        default=[],
        metavar="MODULE:CLASS",
        help="add your own subclass of MemoryEngine, from this folder or PYTHONPATH",
    )
    add("--locomo", metavar="PATH", help="add admission, retention and search on LoCoMo")
    add("--held-out", action="store_true", help="with --locomo: refit without each conversation")
    add("--logs", metavar="PATH", help="add a replay of agent logs through fit and its rivals")
    add(
        "--budget",
        type=positive,
        nargs="+",
        default=[2000],
        metavar="N",
        help="for --logs; default: 2000",
    )
    add("--cached-price", type=fraction, default=CACHED_PRICE, metavar="P", help="for --logs")
    add("--users", metavar="PATH", help="add UserMemory on a benchmark of long-term memory")
    add("--embed", metavar="MODULE", help="with --users: a module that has embed(texts)")
    add("--speed", action="store_true", help="add time and memory")
    add("--quick", action="store_true", help="with --speed: at a twentieth of the sizes")
    add("--no-sessions", action="store_true", help="leave out the generated sessions")
    add("--json", action="store_true", help="print the tables as JSON")
    add("--html", metavar="FILE", help="also write a page with the tables and charts")
    add("--svg", metavar="FILE", help="also write the last chart")
    args = parser.parse_args()
    if args.held_out and not args.locomo:
        parser.error("--held-out needs --locomo")
    if args.quick and not args.speed:
        parser.error("--quick needs --speed")
    if args.embed and not (args.users and find_spec(args.embed)):
        parser.error("--embed needs --users, and a module that Python can find")
    has_chart = args.locomo or (args.logs and len(args.budget) > 1)
    has_table = args.locomo or args.logs or args.users or args.speed
    if args.no_sessions and not (has_chart if args.svg else has_table):
        parser.error("--no-sessions leaves nothing to " + ("draw" if args.svg else "run"))
    check_writable(args.html, args.svg, inputs=[args.locomo, args.logs, args.users])
    return args


def _session_blocks(seeds: int | None, draws: bool) -> list[Block]:
    tables: list[Block] = [
        headline(seeds or 20),
        noise_table(seeds or 1),
        sweep(seeds or 5),
        failure_case(seeds or 3),
        scenario_table(seeds or 1),
    ]
    return [*tables, *pictures(), budget_chart()] if draws else tables


def _blocks(args: Namespace) -> list[Block]:
    talks = load_locomo(args.locomo) if args.locomo else None
    logs = load_histories(args.logs) if args.logs else None
    blocks = [] if args.no_sessions else _session_blocks(args.seeds, bool(args.html or args.svg))
    blocks += [rules_table(talks), wording_table()] if talks or not args.no_sessions else []
    blocks += conversation_blocks(talks, args.held_out) if talks else []
    if logs:
        table = log_table(logs, args.budget, TRIMMERS, args.cached_price)
        blocks += [table, bill_chart(table)] if len(args.budget) > 1 else [table]
    embed = import_module(args.embed).embed if args.embed else None
    blocks += [users_table(args.users, embed)] if args.users else []
    shrink = 20 if args.quick else 1
    return [*blocks, *speed_tables(shrink), user_speed_table(shrink)] if args.speed else blocks


def main() -> None:
    args = _arguments()
    sys.path.append(str(Path.cwd()))
    for name in args.policy:
        POLICIES[name] = load_policy(name)
    blocks = _blocks(args)
    if args.html:
        write(args.html, as_html("fading-memory benchmark", blocks))
    if args.svg:
        write(args.svg, as_svg([block for block in blocks if isinstance(block, Chart)][-1]))
    if args.json:
        tables = (block for block in blocks if isinstance(block, Table))
        rows = {
            t.title: {"rows": [dict(zip(t.columns, r)) for r in t.rows], "note": t.note}
            for t in tables
        }
        print(json.dumps(rows, indent=1, allow_nan=False))
    else:
        print(as_text(blocks))


if __name__ == "__main__":
    run(main)
