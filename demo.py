"""See what an agent keeps when there is no room for everything.

    python3 demo.py                                  the policies, then fit, then UserMemory
    python3 demo.py LOG --max-tokens N               your chat log, through MemoryContext
    python3 demo.py locomo10.json --max-tokens N     a real conversation, through each policy

LOG is a Claude Code or Codex session, a ChatGPT export, ShareGPT, LangChain's dumps, or any
provider's messages as JSON or JSON Lines. Use - for standard input. To try one:

    python3 demo.py examples/support_log.json --max-tokens 600
    python3 demo.py examples/support_log.json --max-tokens 600 --call 9
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from baselines import LRU, POLICIES, Factory
from data_loader import Conversation, conversations_in, load_histories
from fading_memory import MemoryContext, UserMemory, recommended_engine
from memory_cli import replay_arguments
from memory_logs import LOCOMO
from memory_replay_report import check_html_path, fixed_budget, open_log, show
from memory_report import (
    Block,
    Cell,
    Table,
    as_html,
    as_text,
    make_parser,
    one_line,
    progress,
    run,
    write,
)
from metrics import evidence_held
from report import forgetting_curves, item_timeline
from scenarios import BUDGET, PUBLISHED
from session_generator import generate_session
from simulate import RunTrace, run_simulation

EXAMPLE_LOG = Path(__file__).parent / "examples" / "support_log.json"
EXAMPLE_BUDGET = 600
RULES = {
    "ebbinghaus": "Fades with time, more slowly once used",
    "window": "Stays for 15 turns after its last use",
    "palimpsest": "Fades as newer items are written over it",
    "admission": "Gets in only if it scores well enough",
    "recommended": "Admission and the curve, in {budget} tokens",
}


def _fate(trace: RunTrace, mem_id: str) -> str:
    if mem_id in trace.rejected:
        return "turned away"
    if mem_id in trace.evicted:
        return f"lost at {trace.evicted[mem_id]}"
    return "held"


def session_blocks(seed: int, budget: int | None) -> list[Block]:
    session = generate_session(replace(PUBLISHED, seed=seed))
    engines = {name: make(token_budget=budget) for name, make in POLICIES.items()}
    engines["recommended"] = recommended_engine(budget or BUDGET)
    traces = {
        name: run_simulation(engine, session, curves=True) for name, engine in engines.items()
    }
    texts = session.texts()
    facts: list[list[Cell]] = []
    for number, mem_id in enumerate(session.facts, 1):
        turns = [str(turn) for turn, used, _ in traces["window"].recalls if used == mem_id]
        facts.append([f"fact {number}", texts[mem_id], ", ".join(turns)])
    noise = next(text for mem_id, text in texts.items() if mem_id not in session.facts)
    fates: list[list[Cell]] = []
    for name, trace in traces.items():
        rule = RULES[name].format(budget=budget or BUDGET)
        fates.append([name, rule, *(_fate(trace, key) for key in session.facts), trace.tokens[-1]])
    return [
        Table(
            "1. An agent learns three facts on turn 1",
            ["fact", "text", "used on turns"],
            facts,
            f"Each of 150 turns then brings three items of noise, such as: {noise}",
        ),
        Table(
            "What four policies, and their blend, hold after turn 150",
            ["policy", "an item", *(str(row[0]) for row in facts), "tokens"],
            fates,
            "Once a fact is no longer used, only what a policy has learnt about it can keep it.",
        ),
        forgetting_curves(traces, next(iter(session.facts)), "How fact 1 fades"),
        *(item_timeline(traces[name], f"What {name} holds") for name in ("ebbinghaus", "window")),
    ]


def fit_table() -> Table:
    (history,) = load_histories(EXAMPLE_LOG)
    context = MemoryContext(EXAMPLE_BUDGET)
    rows: list[list[Cell]] = []
    for message in context.fit(history):
        calls = [f"calls {call['function']['name']}" for call in message.get("tool_calls", ())]
        role = message["role"]
        for line in filter(None, [*(message["content"] or "").splitlines(), *calls]):
            rows.append([role, one_line(line, 86)])
            role = ""
    sizes = f"{context.stats['tokens_in']:,} tokens into {EXAMPLE_BUDGET}"
    note = (
        "The user's words fade slowest, and old tool output soonest. A note keeps the values that "
        "later calls may need. Long lines are cut here, and not in the prompt."
    )
    title = f"2. The same idea trims a conversation: fit puts {sizes}"
    return Table(title, ["role", "what the model is sent"], rows, note)


def user_tables() -> list[Block]:
    said = {
        "2026-01-09": "I am allergic to peanuts, so please leave them out of any recipe.",
        "2026-02-02": "How do I get candle wax out of a tablecloth?",
        "2026-03-14": "What is 15 percent off 42 pounds?",
        "2026-05-20": "We moved from Lisbon to Berlin this month, and I now cycle to work.",
        "2026-06-11": "Why is my television saying no signal?",
    }
    request = "Plan a dinner for Saturday."
    budget = 90
    with UserMemory("ana") as memory:
        for day, text in said.items():
            memory.add(text, time=day)
        prompt = memory.prompt(request, budget, time="2026-10-01")
    return [
        Table(
            "3. And it remembers a user: UserMemory is told these, in five conversations",
            ["day", "Ana says"],
            [[day, text] for day, text in said.items()],
        ),
        Table(
            f'In October she asks "{request}", and there is room for {budget} tokens',
            ["added to the system prompt"],
            [[line] for line in prompt.splitlines()],
            "What she said of herself stays, word for word. Her passing questions have faded.\n"
            "Next: python3 benchmark.py measures the policies, and README.md shows the code.",
        ),
    ]


def conversation_blocks(talk: Conversation, budget: int) -> list[Block]:
    session, rows = talk.session(), list[list[Cell]]()
    samples: list[list[Cell]] = []
    policies: dict[str, Factory] = {
        "recommended": recommended_engine,
        **POLICIES,
        "newest that fit": LRU,
    }
    for name in progress([*policies], "policies"):
        engine = policies[name](token_budget=budget)
        trace = run_simulation(engine, session, curves=name == "recommended")
        share = fmean(evidence_held(q.evidence, trace.facts_held[-1]) for q in talk.questions)
        rows.append([name, share, trace.sizes[-1], trace.tokens[-1], len(trace.rejected)])
        items = engine.items()
        for item in items[:: len(items) // 3 + 1]:
            needed = "yes" if item.mem_id in session.facts else "no"
            samples.append([name, item.registered_turn, needed, one_line(item.content, 70)])
        if name == "recommended":
            timeline = item_timeline(trace, "What the recommended engine holds")
    sizes = f"{len(talk.turns)} turns, {trace.offered_tokens:,} tokens"
    title = f"{one_line(talk.name, 40)}: {sizes}, kept in {budget:,}"
    note = (
        f"Evidence is what {len(talk.questions)} later questions need. No policy sees them, and "
        "nothing is recalled. Admission was fitted on LoCoMo; docs/results.md has held-out figures."
    )
    return [
        Table(title, ["policy", "evidence held", "turns held", "tokens", "rejected"], rows, note),
        Table("Some of what each kept", ["policy", "turn", "needed later", "text"], samples),
        timeline,
    ]


def _show(blocks: list[Block], page: str | None) -> None:
    if page:
        write(page, as_html("fading-memory demo", blocks))
    print(as_text(blocks))


def main() -> None:
    parser = make_parser(__doc__)
    replay_arguments(parser, "a chat log, or a LoCoMo file", "2000 beyond the system prompt")
    parser.add_argument("--seed", type=int, default=0, help="for the generated session")
    parser.set_defaults(json=False)
    args = parser.parse_args()
    check_html_path(args)
    log = open_log(args.log) if args.log else None
    if log and (args.conversation or 1) > len(log.chats):
        parser.error(f"--conversation is {args.conversation}, and the file has {len(log.chats)}")
    if log and log.layout != LOCOMO:
        show(log.layout, log.histories(), args, fixed_budget)
    elif args.call or args.json:
        parser.error("--call and --json need an agent's log")
    elif log:
        talk = conversations_in(log.samples)[(args.conversation or 1) - 1]
        _show(conversation_blocks(talk, args.max_tokens or 2000), args.html)
    else:
        blocks = session_blocks(args.seed, args.max_tokens)
        _show([*blocks, fit_table(), *user_tables()], args.html)


if __name__ == "__main__":
    run(main)
