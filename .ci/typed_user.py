"""A user's script, which mypy checks against the installed wheel."""

from typing import Any

from typing_extensions import assert_type

from fading_memory import (
    Memory,
    MemoryContext,
    MemoryStore,
    SearchIndex,
    UserMemory,
    __version__,
    for_langchain,
    recommended_engine,
)
from memory_engine import MemoryEngine

assert_type(__version__, str)
assert_type(recommended_engine(200).render(), str)
assert_type(MemoryContext(8000).fit([{"role": "user", "content": "Hi"}]), list[Any])
assert_type(MemoryStore("users.db").sessions(), list[str])
assert_type(UserMemory("ana").search("bees"), list[Memory])
assert_type(MemoryEngine().render(), str)
assert_type(SearchIndex(), SearchIndex)
for_langchain("8000")  # type: ignore[arg-type]
