"""Remember a user from one conversation to the next. Needs no package, key or network."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

from fading_memory import UserMemory

with tempfile.TemporaryDirectory() as folder, UserMemory("ana", Path(folder, "users.db")) as memory:
    conversation = [
        {"role": "user", "content": "I live in Lisbon. I'm allergic to shellfish."},
        {"role": "assistant", "content": "Noted. Which seat do you prefer?"},
        {"role": "user", "content": "The aisle."},
    ]
    memory.add(conversation, conversation="chat-1", time="2026-01-03")
    memory.add("I moved to Berlin.", time="2026-05-20")
    memory.add("I take warfarin every morning.", time="2026-06-02")

    for found in memory.search("warfarin"):  # only what matches, so nothing else goes
        memory.forget(found.mem_id)

    print(prompt := memory.prompt("Book me a seat on a flight from where I live."))
    assert prompt.index("Lisbon") < prompt.index("Berlin")
    assert "aisle" in prompt and "shellfish" in prompt and "warfarin" not in prompt
