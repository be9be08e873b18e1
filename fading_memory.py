"""fading-memory decides what an agent keeps, word for word, with no model.

>>> from fading_memory import recommended_engine
>>> memory = recommended_engine(token_budget=200)
>>> memory.register("rule", "We only use Python 3.11.", current_turn=1)
True

Every public name is here, and docs/api.md describes each. A module is loaded when one of its names
is first asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memory_context import *  # noqa: F403
    from memory_engine import *  # noqa: F403
    from memory_engine import __version__ as __version__
    from memory_frameworks import *  # noqa: F403
    from memory_search import *  # noqa: F403
    from memory_store import *  # noqa: F403
    from memory_user import *  # noqa: F403
else:
    _NAMES = {
        "memory_engine": [
            "ConfidenceExtractor",
            "ConversationTurn",
            "EbbinghausMemoryEngine",
            "Layer",
            "MemoryAdmissionScorer",
            "MemoryCandidate",
            "MemoryEngine",
            "MemoryItem",
            "NoveltyExtractor",
            "PalimpsestMemoryEngine",
            "RecencyExtractor",
            "RecencyOnlyBaseline",
            "ScoringError",
            "TypePriorExtractor",
            "UtilityExtractor",
            "WeightedAdmissionEngine",
            "estimate_tokens",
            "recommended_engine",
        ],
        "memory_search": ["SearchIndex"],
        "memory_store": ["ArchivedItem", "ConflictError", "MemoryStore", "StoreError"],
        "memory_context": ["MemoryContext"],
        "memory_user": ["Memory", "UserMemory", "users"],
        "memory_frameworks": [
            "for_langchain",
            "for_litellm",
            "for_openai_agents",
            "for_pydantic_ai",
            "for_strands",
        ],
    }
    _MODULES = {name: module for module, names in _NAMES.items() for name in names}
    __all__ = sorted(_MODULES)
    _MODULES["__version__"] = "memory_engine"

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return __all__
