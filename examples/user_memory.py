"""Remember a user from one conversation to the next. Needs no package, key or network.

The engine decides which of their words to hold, the store keeps those between conversations,
search picks the ones that bear on a request, and `fit` bounds the conversation itself.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

from memory_context import MemoryContext
from memory_engine import MemoryEngine, recommended_engine
from memory_search import SearchIndex
from memory_store import MemoryStore

HEADING = "What the user has said before, oldest first. Where two conflict, the later one holds."


def remembered(memory: MemoryEngine, request: str) -> str:
    """The best matches, in the order they were said, so that the newer is the last word."""
    items, index = memory.items(), SearchIndex()
    for item in items:
        index.add(item.mem_id, item.content)
    found = {mem_id for mem_id, _ in index.search(request, limit=4)}
    return "\n".join([HEADING, *(f"- {item.content}" for item in items if item.mem_id in found)])


def model(system: str, messages: list[Any]) -> str:
    """Stands in for a real one. It answers a question about seats from the last line on them."""
    known = [line[2:] for line in system.splitlines() if "seat" in line]
    if "seat" in messages[-1]["content"] and messages[-1]["content"].endswith("?") and known:
        return f'You told me: "{known[-1]}"'
    return "Noted."


def converse(path: Path, user: str, requests: list[str]) -> str:
    """One conversation, which starts with nothing but what is stored. Returns the last reply."""
    memory, context, history = recommended_engine(300), MemoryContext(400), list[Any]()
    with MemoryStore(path) as store:
        store.load(user, memory)
        for request in requests:
            history.append({"role": "user", "content": request})
            system = remembered(memory, request)
            reply = model(system, context.fit(history, system=system))
            history.append({"role": "assistant", "content": reply})

            turn = memory.current_turn + 1
            if not request.endswith("?"):
                memory.register(f"turn{turn}", request, turn)
            memory.step(turn)
            store.save(user, memory)
    return reply


with tempfile.TemporaryDirectory() as folder:
    database, small_talk = Path(folder, "users.db"), [f"Thanks, see you in {n}." for n in range(30)]
    question = "Which seat do I prefer?"
    converse(database, "user-1", ["I prefer an aisle seat.", *small_talk])
    print("In March:    ", before := converse(database, "user-1", [question]))
    converse(database, "user-1", [*small_talk, "I prefer a window seat now."])
    print("In May:      ", after := converse(database, "user-1", [question]))
    print("Someone else:", other := converse(database, "user-2", [question]))
    assert "aisle" in before and "window" in after and "seat" not in other
