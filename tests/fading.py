"""What the model is told of some steps, long after them."""

import random
import re

from memory_context import MemoryContext
from tests.histories import (
    LONG,
    TASK,
    assistant,
    chatter,
    said,
    user,
)

PADDING = "\n" + LONG[:3000]

WORDS = "anchor buoy cleat davit ensign fender galley halyard jetty keel lanyard mast".split()


def faded(*steps, budget=1200, **options):
    """What the model is told of these steps, long after them."""
    history = [TASK, *(message for messages in steps for message in messages), *chatter(60)]
    return MemoryContext(budget, **options).fit(history)


def notes(*steps, **options):
    return said(faded(*steps, **options), "assistant")


def lines(*steps, **options):
    """The note for these steps, if none of them fits whole and there is room for every line."""
    listing, history = "```\n" + "x = 1\n" * 150 + "```\n\n", [TASK]
    for call, result in steps:
        blocks = call["content"] if isinstance(call["content"], list) else None
        text = f"{listing * 20}{call['content'] or ''}"
        content = [{"type": "text", "text": listing * 20}, *blocks] if blocks else text
        history += [call | {"content": content}, result]
    view = MemoryContext(1200, **options).fit([*history, assistant(listing * 20), *chatter(1)])
    return re.sub(r"(?m)^#\d+ I said: (?:```|\[…\]).*\n(?:  .*\n)*", "", said(view, "assistant"))


def statements(count, seed=0):
    """Turns in which the user says things of no consequence, each different."""
    rng = random.Random(seed)
    lines = (f"The {' '.join(rng.sample(WORDS, 4))} looked grey." for _ in range(count))
    return [message for line in lines for message in (assistant(LONG[:200]), user(line))]


def remarks(count, seed=0):
    """Turns in which the model says things of no consequence, each different."""
    rng = random.Random(seed)
    lines = (f"The {', the '.join(rng.sample(WORDS, 10))} were all wet." for _ in range(count))
    return [message for line in lines for message in (assistant(line), user("Go on."))]
