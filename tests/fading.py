"""What the model is told of some steps, long after them."""

import random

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
