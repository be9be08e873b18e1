"""A user's script, which mypy checks against the installed wheel."""

from typing import Any

from typing_extensions import assert_type

from memory_context import MemoryContext
from memory_engine import __version__, recommended_engine
from memory_frameworks import for_langchain
from memory_search import SearchIndex
from memory_store import MemoryStore
from memory_user import Memory, UserMemory

assert_type(__version__, str)
assert_type(recommended_engine(200).render(), str)
assert_type(MemoryContext(8000).fit([{"role": "user", "content": "Hi"}]), list[Any])
assert_type(MemoryStore("users.db").sessions(), list[str])
assert_type(UserMemory("ana").search("bees"), list[Memory])
assert_type(SearchIndex(), SearchIndex)
for_langchain("8000")  # type: ignore[arg-type]
