"""See what each policy keeps.

    python3 demo.py                                  a generated session of 150 turns
    python3 demo.py LOG --max-tokens N               your chat log, through MemoryContext
    python3 demo.py locomo10.json --max-tokens N     a real conversation, through each policy

LOG is a Claude Code or Codex session, a ChatGPT export, ShareGPT, LangChain's dumps, or any
provider's messages as JSON or JSON Lines. Use - for standard input. To try one:

    python3 demo.py examples/support_log.json --max-tokens 600
    python3 demo.py examples/support_log.json --max-tokens 600 --call 9
"""

from __future__ import annotations

import gc
import json
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Any

from baselines import LRU, POLICIES, Factory
from data_loader import Conversation, read_log
from log_replay import (
    CACHED_PRICE,
    FRESH_PRICE,
    TRIMMERS,
    History,
    Replay,
    prompt_text,
    sample,
    size,
    text_of,
)
from memory_context import MemoryContext
from memory_engine import recommended_engine
from memory_messages_notes import LABEL, NOTE
from metrics import evidence_held, frr
from report import (
    Beside,
    Block,
    Cell,
    Passage,
    Table,
    Timeline,
    as_html,
    as_text,
    check_writable,
    clip,
    forgetting_curves,
    item_timeline,
    make_parser,
    positive,
    printable,
    progress,
    run,
    write,
)
from scenarios import BUDGET, PUBLISHED
from session_generator import generate_session
from simulate import RunTrace, run_simulation

_MOST_ROWS = 40  # of one log's messages, unless --all is given
_MOST_TOKENS = 5_000_000  # of one conversation
_MOST_PAGE_CHARS = 4_000_000  # of the messages that were not sent
_TIMELINE_CALLS = 20


# ---- The policies ------------------------------------------------------------------------------


def _story(name: str, trace: RunTrace) -> Table:
    """Everything that happened to the facts, and the first of each thing that happened to noise."""
    texts = trace.session.texts()
    facts = {mem_id: f"fact {i}" for i, mem_id in enumerate(trace.session.facts, 1)}
    events = [
        (turn, "recalled" if held else "needed, but gone", facts[k])
        for turn, k, held in trace.recalls
    ]
    for fate, turns in (("rejected", trace.rejected), ("faded", trace.evicted)):
        noise = [key for key in turns if key not in facts]
        events += [(turns[key], fate, f"noise: {clip(texts[key], 60)}") for key in noise[:1]]
        events += [(turns[key], f"LOST ({fate})", facts[key]) for key in facts if key in turns]
    grouped: dict[tuple[int, str], list[str]] = {}
    for turn, event, what in sorted(events):
        grouped.setdefault((turn, event), []).append(what)
    rows: list[list[Cell]] = [[*key, ", ".join(whats)] for key, whats in grouped.items()]
    return Table(name, ["turn", "event", "what"], rows)


def session_blocks(seed: int, budget: int | None) -> list[Block]:
    session = generate_session(replace(PUBLISHED, seed=seed))
    engines = {name: make(token_budget=budget) for name, make in POLICIES.items()}
    engines["recommended"] = recommended_engine(budget or BUDGET)
    traces = {
        name: run_simulation(engine, session, curves=True) for name, engine in engines.items()
    }
    texts = session.texts()
    facts: list[list[Cell]] = [[f"fact {i}", texts[key]] for i, key in enumerate(session.facts, 1)]
    ending: list[list[Cell]] = [
        [
            name,
            f"{len(t.facts_held[-1])} of {len(facts)}",
            frr(t),
            t.sizes[-1],
            t.tokens[-1],
            len(t.evicted),
            len(t.rejected),
        ]
        for name, t in traces.items()
    ]
    about = "Each is recalled four times early on. Three noise items arrive on each of 150 turns."
    columns = ["policy", "facts held", "FRR", "items", "tokens", "evicted", "rejected"]
    return [
        Table("Said on turn 1", ["fact", "text"], facts, about),
        *(_story(name, trace) for name, trace in traces.items()),
        Table(
            "After turn 150",
            columns,
            ending,
            f"The recommended engine has {budget or BUDGET} tokens.",
        ),
        forgetting_curves(traces, next(iter(session.facts)), "How fact 1 fades"),
        *(item_timeline(traces[name], f"What {name} holds") for name in ("ebbinghaus", "window")),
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
            samples.append([name, item.registered_turn, needed, clip(item.content, 70)])
        if name == "recommended":
            timeline = item_timeline(trace, "What the recommended engine holds")
    sizes = f"{len(talk.turns)} turns, {trace.offered_tokens:,} tokens"
    title = f"{clip(talk.name, 40)}: {sizes}, kept in {budget:,}"
    note = (
        f"Evidence is what {len(talk.questions)} later questions need. No policy sees them, and "
        "nothing is recalled. Admission was fitted on LoCoMo; docs/results.md has held-out figures."
    )
    return [
        Table(title, ["policy", "evidence held", "turns held", "tokens", "rejected"], rows, note),
        Table("Some of what each kept", ["policy", "turn", "needed later", "text"], samples),
        timeline,
    ]


# ---- A log: the cost and the losses ------------------------------------------------------------

_TRIMMERS = {"fit": "fit", "stepped": "stepped window", "window": "plain window"}
_LOSSES = {
    "said": "Said: the user's newest messages, word for word",
    "told": "Told: the model's paragraphs, from the whole log",
    "acted": "Acted: the newest changes, with their outcome",
    "quoted": "Quoted: the text that the next edit replaces",
    "kept": "Kept: earlier values that the next call uses",
}
Counts = dict[str, Counter[str]]  # by trimmer


def _replayed(replays: list[Replay], chosen: list[set[int]], shown: _Prompt) -> Counts:
    counts: Counts = {name: Counter() for name in _TRIMMERS}
    max_tokens = shown.context.max_tokens
    for name, total in counts.items():
        with closing(progress(range(sum(map(len, chosen))), f"{_TRIMMERS[name]}, calls")) as ticks:
            for replay, points in filter(itemgetter(1), zip(replays, chosen)):
                is_shown = name == "fit" and replay is shown.replay  # so that it is read only once
                fit = shown.context.fit if is_shown else TRIMMERS[name](max_tokens)
                total.update(replay.counts(max_tokens, fit, points, partial(next, ticks)))
    return counts


def _verdict(counts: Counts) -> str:
    bill, everything = counts["fit"]["bill"], counts["fit"]["all bill"]
    rival = f"It costs {bill / max(1, counts['stepped']['bill']):.2f} times the stepped window."
    if bill <= everything:
        return f"fit saves {1 - bill / everything:.0%} of the cost of sending everything. {rival}"
    return (
        f"Trimming costs more than it saves here: {bill / everything - 1:.0%} more than sending "
        "everything, because each cut loses the cache. If the model has the room, raise "
        f"--max-tokens or do not trim. {rival}"
    )


def _cost_table(counts: Counts) -> Table:
    whole = counts["fit"]
    totals = {"send everything": (whole["all saved"], whole["all cached"], whole["all bill"])}
    for name, n in counts.items():
        totals[_TRIMMERS[name]] = (n["all saved"] - n["saved"], n["cached"], n["bill"])
    rows: list[list[Cell]] = [
        [
            name,
            round(sent / whole["calls"]),
            f"{cached / max(1, sent):.0%}",
            f"{bill / whole['all bill']:.2f}",
        ]
        for name, (sent, cached, bill) in totals.items()
    ]
    note = (
        f"{_verdict(counts)}\nThe bill is for input, with a cached token at {CACHED_PRICE} and any "
        f"other at {FRESH_PRICE}, and a cache that never expires. The stepped window keeps the "
        "first request, and cuts the rest to 60% when it is full."
    )
    return Table("What would it cost?", ["", "tokens a call", "cached", "bill"], rows, note)


def _loss_table(counts: Counts) -> Table:
    def share(n: Counter[str], key: str) -> str:
        shown, wanted = n[key], n[f"all {key}"]
        percent = 100 if shown == wanted else min(99, round(100 * shown / wanted))
        return f"{shown:,} of {wanted:,} ({percent}%)"

    measured = [key for key in _LOSSES if counts["fit"][f"all {key}"]]
    rows: list[list[Cell]] = [
        [_LOSSES[key], *(share(n, key) for n in counts.values())] for key in measured
    ]
    rows.append(
        ["Calls that are invalid, or have no request", *(str(n["faults"]) for n in counts.values())]
    )
    note = "Each is counted at every call. This is what the prompt holds, not how the agent fares."
    if absent := [key for key in _LOSSES if key not in measured]:
        note += f" These calls have nothing to measure for: {', '.join(absent)}."
    return Table("What would be lost?", ["Still shown", *_TRIMMERS.values()], rows, note)


def _summary(layout: str, replays: list[Replay], shown: _Prompt, is_exact: bool) -> list[Block]:
    max_tokens = shown.context.max_tokens
    sizes = [tokens for replay in replays for tokens in replay.points.values()]
    chosen, over = sample(replays, max_tokens, is_exact), sum(n > max_tokens for n in sizes)
    note = "The figures below are for the calls over the budget. The others are sent whole."
    if not over:
        note = f"No model call's history exceeds {max_tokens:,} tokens. Try a smaller --max-tokens."
    elif (taken := sum(map(len, chosen))) < over:
        note = (
            f"The figures below are estimates, from {taken:,} of the calls over the budget, in "
            "stretches spread over the log. Add --exact to replay them all."
        )
    columns = ["conversations", "messages", "model calls", "largest prompt", "calls over budget"]
    messages = sum(len(replay.log) for replay in replays)
    row = [len(replays), messages, len(sizes), max(sizes, default=0), over]
    opening = Table(
        f"Read as {layout}, with a budget of {max_tokens:,} tokens", columns, [row], note
    )
    if not over:
        return [opening]
    counts = _replayed(replays, chosen, shown)
    return [opening, _cost_table(counts), _loss_table(counts)]


# ---- A log: one call's prompt ------------------------------------------------------------------

_OUR_WORDS = re.compile(
    rf"{NOTE}|{LABEL}"
    r"|\[… [^\n]*? …\]|\[#\d+, from earlier[^\n]*\]|\[end of what is repeated[^\n]*\]"
)


class _Prompt:
    """What `fit` makes of the history at one model call, counted from 1, or at the last."""

    def __init__(self, replay: Replay, number: int | None, max_tokens: int) -> None:
        self.replay, self.context = replay, MemoryContext(max_tokens)
        self._points = [*replay.points] or [len(replay.log)]
        number, calls = number or len(self._points), len(self._points)
        if number > calls:
            raise ValueError(f"--call is {number}, and the conversation has {calls} model calls")
        self._history = replay.log[: self._points[number - 1]]
        self.title = f"What does the model see at call {number} of {calls}?"

    @cached_property
    def sent(self) -> History:
        return self.context.fit(self._history)

    @cached_property
    def _report(self) -> list[dict[str, Any]]:
        self.context.fit(self._history)
        return self.context.explain()

    @cached_property
    def _sources(self) -> dict[int, dict[str, Any]]:
        return {entry["position"]: entry for entry in self._report}

    def _note(self) -> str:
        actions = Counter(entry["action"] for entry in self._report)
        fates = ", ".join(f"{count:,} {action}" for action, count in actions.items())
        tokens = sum(entry["tokens"] for entry in self._report)
        if actions.keys() == {"kept"}:
            return f"All {tokens:,} tokens are sent."
        return (
            f"{tokens:,} tokens became {size(self.sent):,}: {fates}. A ghosted message has a line "
            "in a note. Reasons are as of the last compaction."
        )

    def _passage(self, position: int) -> Passage:
        raw, entry = self.sent[position], self._sources.get(position)
        role, text = prompt_text(raw)
        if entry and raw is self._history[entry["index"]]:
            return Passage(f"#{entry['index']} {role}", text)
        heading = f"{role}, written by fit"
        if entry:
            change = "shortened" if entry["action"] == "shortened" else "with a note"
            heading = f"#{entry['index']} {role}, {change}"
        return Passage(heading, text, [mark.span() for mark in _OUR_WORDS.finditer(text)])

    def as_text(self) -> str:
        passages = map(self._passage, range(len(self.sent)))
        messages = (f"--- {passage.heading}\n{passage.text}" for passage in passages)
        return printable("\n\n".join([f"== {self.title}\n{self._note()}", *messages]))

    def beside(self) -> Beside:
        note = f"{self._note()} The words that fit wrote are highlighted."
        return Beside(self.title, list(self._rows()), note)

    def _rows(self) -> Iterator[tuple[list[Passage], Passage | None, Passage]]:
        left_out = [entry["index"] for entry in self._report if entry["position"] is None]
        chars = _MOST_PAGE_CHARS // max(1, len(left_out))
        for position in range(len(self.sent)):
            later = (self._sources.get(k) for k in range(position, len(self.sent)))
            index = next((entry["index"] for entry in later if entry), len(self._history))
            gap = [self._original(i, chars) for i in left_out if i < index]
            del left_out[: len(gap)]
            is_ours = position not in self._sources
            yield (
                gap,
                None if is_ours else self._original(index, _MOST_PAGE_CHARS),
                self._passage(position),
            )

    def _original(self, index: int, chars: int) -> Passage:
        (role, text), entry = prompt_text(self._history[index]), self._report[index]
        heading = (
            f"#{index} {role}, {entry['tokens']:,} tokens: {entry['action']} ({entry['reason']})"
        )
        if len(text) > chars:
            text = f"{text[:chars]}\n(and {len(text) - chars:,} more characters)"
        return Passage(heading, text)

    def _fate(self, entry: dict[str, Any]) -> list[Cell]:
        raw = self._history[entry["index"]]
        text = clip(text_of(raw, tool_names=True), 44)
        return [str(entry["index"]), prompt_text(raw)[0], entry["action"], entry["reason"], text]

    def fates(self, is_whole: bool) -> Table:
        """The messages that are sent, with a row for each run of those that are not."""
        rows: list[list[Cell]] = []
        for is_gap, run_of in groupby(self._report, lambda entry: entry["position"] is None):
            entries = list(run_of)
            if is_gap and len(entries) > 1 and not is_whole:
                ghosts = sum(entry["action"] == "ghosted" for entry in entries)
                span = f"{entries[0]['index']}-{entries[-1]['index']}"
                rows.append([span, "", "left out", f"a note has lines for {ghosts}", ""])
            else:
                rows += map(self._fate, entries)
        note = f"{self._note()} Add --call K to print the prompt of call K, in full."
        if len(rows) > _MOST_ROWS and not is_whole:
            rows = [*rows[: _MOST_ROWS // 4], ["..."] * 5, *rows[-_MOST_ROWS * 3 // 4 :]]
            note += " Add --all to list every message."
        return Table(self.title, ["#", "role", "fate", "why", "text"], rows, note)

    def timeline(self) -> Timeline:
        """Some messages at some calls. Each of those stands for the calls up to the next."""
        shades, log = {"kept": 1.0, "shortened": 0.6, "ghosted": 0.2}, self.replay.log
        rows = {i: dict[int, float]() for i in range(0, len(log), len(log) // 60 + 1)}
        calls = len(self._points)
        step = calls // (_TIMELINE_CALLS if len(log) < 1000 else _TIMELINE_CALLS // 2) + 1
        for k in progress(range(0, calls, step), "timeline"):
            with suppress(ValueError):  # reported by the tables, if it matters
                self.context.fit(log[: self._points[k]])
            for entry in self.context.explain():
                if entry["index"] in rows and entry["action"] in shades:
                    numbers = range(k + 1, min(calls, k + step) + 1)
                    rows[entry["index"]] |= dict.fromkeys(numbers, shades[entry["action"]])
        labels = {i: f"{i} {prompt_text(log[i])[0]}: {text_of(log[i], True)}" for i in rows}
        note = "Solid: kept whole. Medium: shortened. Pale: a line in a note. Blank: dropped."
        if step > 1:
            note += f" One call in {step} was looked at."
        return Timeline(
            "Each message as it fades", "model call", [(labels[i], rows[i]) for i in rows], note
        )


def _latest(logs: list[History]) -> list[History]:
    """Without the histories that a later one continues, as in a log of each request."""

    def is_continued(k: int) -> bool:
        later = (log for log in logs[k + 1 : k + 20] if len(log) > len(logs[k]))
        return any(log[: len(logs[k])] == logs[k] for log in later)

    return [log for k, log in enumerate(logs) if not is_continued(k)]


def _show_log(layout: str, logs: list[History], args: Namespace) -> None:
    chosen = logs[args.conversation - 1] if args.conversation else max(logs, key=len)
    replays = [Replay(log) for log in progress(_latest(logs), "reading")]
    largest = max(max(replay.points.values(), default=0) for replay in replays)
    if largest > _MOST_TOKENS:
        raise ValueError(
            f"a conversation has {largest:,} tokens, and the limit is {_MOST_TOKENS:,}"
        )
    system = max(replay.system_tokens for replay in replays)
    if (max_tokens := args.max_tokens or 2000 + system) <= system:
        beyond = max(max_tokens, 2000)
        raise ValueError(
            f"the system prompt alone has {system:,} tokens, and --max-tokens includes it; "
            f"for {beyond:,} beyond it, give --max-tokens {system + beyond}"
        )
    replay = next((replay for replay in replays if replay.log is chosen), None) or Replay(chosen)
    prompt = _Prompt(replay, args.call, max_tokens)
    is_prompt_only = (args.call or args.json) and not args.html
    summary = [] if is_prompt_only else _summary(layout, replays, prompt, args.exact)
    if len(logs) > 1:
        request = next((text for who, text in map(prompt_text, replay.log) if who == "user"), "")
        prompt.title += f' In conversation {logs.index(chosen) + 1}: "{clip(request, 40)}"'
    if args.html:
        write(
            args.html, as_html("fading-memory demo", [*summary, prompt.beside(), prompt.timeline()])
        )
    if args.json:
        print(json.dumps(prompt.sent, indent=1))
    else:
        print(prompt.as_text() if args.call else as_text([*summary, prompt.fates(args.all)]))


def _show(blocks: list[Block], page: str | None) -> None:
    if page:
        pictures_first = sorted(blocks[1:], key=lambda block: isinstance(block, Table))
        write(page, as_html("fading-memory demo", [blocks[0], *pictures_first]))
    print(as_text(blocks))


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("log", nargs="?", metavar="LOG", help="a chat log, or a LoCoMo file")
    add("--max-tokens", type=positive, metavar="N", help="default: 2000 beyond the system prompt")
    add("--conversation", type=positive, metavar="K", help="which one to show in detail, from 1")
    add("--call", type=positive, metavar="K", help="print the prompt of this model call, from 1")
    add("--json", action="store_true", help="print that prompt, or the last, as fit returns it")
    add("--exact", action="store_true", help="replay every call of a long log, not a sample")
    add("--all", action="store_true", help="list every message of a long log")
    add("--seed", type=int, default=0, help="for the generated session")
    add("--html", metavar="FILE", help="also write a page with pictures")
    args = parser.parse_args()
    gc.set_threshold(100_000)  # a log is many objects and little garbage
    check_writable(args.html, inputs=[args.log])
    layout, talks = read_log(args.log) if args.log else ("", [])
    logs = [talk for talk in talks if isinstance(talk, list)]
    if talks and (args.conversation or 1) > len(talks):
        parser.error(f"--conversation is {args.conversation}, and the file has {len(talks)}")
    if not logs and (args.call or args.json):
        parser.error("--call and --json need an agent's log")
    if not talks:
        _show(session_blocks(args.seed, args.max_tokens), args.html)
    elif isinstance(chosen := talks[(args.conversation or 1) - 1], Conversation):
        _show(conversation_blocks(chosen, args.max_tokens or 2000), args.html)
    else:
        _show_log(layout, logs, args)


if __name__ == "__main__":
    run(main)
