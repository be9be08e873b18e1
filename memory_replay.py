"""Replay a log through `fit`, and print what it would cost, lose and show."""

from __future__ import annotations

import gc
import json
from argparse import Namespace
from collections.abc import Callable
from functools import partial

from memory_logs import Log, latest, read_log
from memory_logs_files import History
from memory_replay_calls import Replay
from memory_replay_prompt import Prompt
from memory_replay_reading import prompt_text
from memory_replay_tables import summary
from memory_report import as_text, clip
from memory_report_html import as_html, write
from memory_terminal import progress

__all__: list[str] = []  # for the library's own use

_MOST_TOKENS = 5_000_000  # of one conversation
_USUAL_ROOM = 2000  # beyond the system prompt


def opened(path: str) -> Log:
    gc.set_threshold(100_000)  # a log is many objects and little garbage
    return read_log(path, partial(progress, label="checking"))


def usual_room(largest: int) -> int:
    return _USUAL_ROOM


def telling_room(largest: int) -> int:
    """A round quarter of the largest prompt, so that there is something to trim in any log."""
    return min(100_000, max(300, int(float(f"{largest / 4:.1g}"))))


def show(layout: str, logs: list[History], args: Namespace, room: Callable[[int], int]) -> None:
    """`room` takes the largest prompt to the default budget, both without the system prompt."""
    if (args.conversation or 1) > len(logs):
        raise ValueError(f"--conversation is {args.conversation}, and the file has {len(logs)}")
    chosen = logs[args.conversation - 1] if args.conversation else max(logs, key=len)
    replays = [Replay(log) for log in progress(latest(logs), "reading")]
    max_tokens = _budget(replays, args.max_tokens, room)
    replay = next((replay for replay in replays if replay.log is chosen), None) or Replay(chosen)
    prompt = Prompt(replay, args.call, max_tokens)
    is_prompt_only = (args.call or args.json) and not args.html
    tables = [] if is_prompt_only else summary(layout, replays, prompt, args.exact)
    if len(logs) > 1:
        request = next((text for who, text in map(prompt_text, replay.log) if who == "user"), "")
        prompt.title += f' In conversation {logs.index(chosen) + 1}: "{clip(request, 40)}"'
    if args.html:
        write(
            args.html,
            as_html("fading-memory replay", [*tables, prompt.beside(), prompt.timeline()]),
        )
    if args.json:
        print(json.dumps(prompt.sent, indent=1))
    else:
        print(prompt.as_text() if args.call else as_text([*tables, prompt.fates(args.all)]))


def _budget(replays: list[Replay], given: int | None, room: Callable[[int], int]) -> int:
    largest = max(max(replay.points.values(), default=0) for replay in replays)
    if largest > _MOST_TOKENS:
        raise ValueError(
            f"a conversation has {largest:,} tokens, and the limit is {_MOST_TOKENS:,}"
        )
    system = max(replay.system_tokens for replay in replays)
    if (max_tokens := given or system + room(largest - system)) <= system:
        beyond = max(max_tokens, _USUAL_ROOM)
        raise ValueError(
            f"the system prompt alone has {system:,} tokens, and --max-tokens includes it; "
            f"for {beyond:,} beyond it, give --max-tokens {system + beyond}"
        )
    return max_tokens
