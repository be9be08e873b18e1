"""Decide what an agent keeps in its context. One file, standard library only: copy it.

Every policy has one interface. `register` what the agent learns, `recall` what it uses, and
`step` once a turn. Time is your turn counter, so a pause forgets nothing.

    >>> memory = recommended_engine(token_budget=40)
    >>> memory.register("rule", "We only use Python 3.11.", 1)
    True
    >>> for turn in range(2, 200):
    ...     _ = memory.register(f"log{turn}", f"DEBUG worker {turn} polled the queue", turn)
    ...     _ = memory.step(turn)
    >>> memory.is_present("rule")
    True

    EbbinghausMemoryEngine    items fade with time, and more slowly after each recall
    RecencyOnlyBaseline       a sliding window over turns
    PalimpsestMemoryEngine    each write fades the layers under it
    WeightedAdmissionEngine   five features decide what gets in; nothing expires
    recommended_engine        admission, decay and a budget together; start here

For a policy of your own, subclass `MemoryEngine` and override its five hooks.

The file has four parts:

    1. The interface          `MemoryItem` and `MemoryEngine`, then their helpers
    2. The four policies      each under its formula, then `recommended_engine`
    3. Admission's features   the scorer, its five extractors, and the text analysis under them
    4. The cue tables         word lists, patterns and fitted weights
"""

from __future__ import annotations

import hashlib
import inspect
import json
import math
import operator
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from datetime import datetime, timezone
from functools import cached_property, lru_cache, partial
from heapq import heappop, heappush
from itertools import islice, pairwise
from typing import Any, NamedTuple, Protocol

__all__ = [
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
]

__version__ = "0.5.0"

_FORMAT_VERSION = 1
_MAX_STABILITY = 1e15  # longer than any run, and small enough for exact deadlines


# ==== 1. The interface ============================================================================


@dataclass
class MemoryItem:
    """One memory. Engines return copies, so changing one does not affect the engine.

    A touch is a registration, a correction or a recall. A write is a registration or a correction.
    """

    mem_id: str
    content: str
    registered_turn: int
    last_turn: int  # the turn of the last touch
    _born: int = field(default=0, repr=False)  # the engine's write count at creation: its row key
    _written: int = field(default=0, repr=False)  # the engine's write count at the last touch
    _touch: int = field(default=0, repr=False)  # the last touch's sequence number; it breaks ties
    pinned: bool = False
    metadata: dict[str, Any] | None = None
    recalls: int = 0
    stability: float = 1.0  # set by the policy: the higher, the slower the item fades
    score: float = 1.0  # set by the policy: the admission score
    _recalled_turn: int | None = field(default=None, repr=False)
    _deadline: int | None = field(default=None, repr=False)  # the first time at which it is expired
    _priority: float | None = field(default=None, repr=False)
    _flag: bool = field(default=False, repr=False)  # "has faded", in `recommended_engine`
    _tokens: int | None = field(default=None, repr=False, compare=False)  # a cache, never stored


def estimate_tokens(text: str) -> int:
    """Estimate the count of OpenAI's tokenizer without a vocabulary, erring a little high.

    >>> estimate_tokens("We only use Python 3.11.")
    9
    """
    check_text("text", text)
    if len(text) > 100_000:  # a list of its pieces would take twenty times its size
        pieces = sum(1 for _ in _TOKEN.finditer(text))
    else:
        pieces = len(_TOKEN.findall(text))
    data = text.encode("utf-8", "surrogatepass")
    non_ascii_bytes = len(data) - len(text)
    return pieces + _count_rare_pairs(data) + math.ceil(0.4 * non_ascii_bytes)


class MemoryEngine:
    """Storage, deadlines, the budget, pins, locking and state, for every policy.

    Used as it is, it keeps everything, and under a budget drops the least recently touched.
    A subclass overrides `admit`, `lifetime`, `reinforce`, `strength` and `priority`. Whatever
    else it must remember across a restart goes in the JSON dict `self.state`.
    """

    _DERIVED: tuple[str, ...] = ("_lock", "_items", "_due", "_deadlines", "_queues")  # not pickled

    def __init__(
        self,
        *,
        token_budget: int | None = None,
        count_tokens: Callable[[str], int] = estimate_tokens,
        on_evict: Callable[[MemoryItem, str], object] | None = None,
    ) -> None:
        if token_budget is not None:
            token_budget = check_integer("token_budget", token_budget, 1)
        self._budget = token_budget
        self._count_tokens = check_function("count_tokens", count_tokens) or estimate_tokens
        self._on_evict = check_function("on_evict", on_evict)
        self._journal: Journal | None = None
        # Every new item's stability and turns to its deadline, if `_enable_fast_path` applies.
        self._uniform: tuple[float, int] | None = None
        self._lock = threading.RLock()
        self.state: dict[str, Any] = {}
        self._turn = self._writes = self._touches = 0
        self._clear()

    def _clear(self) -> None:
        self._items: dict[str, MemoryItem] = {}
        self._due: dict[int, dict[str, MemoryItem]] = {}  # a bucket per deadline, in touch order
        self._deadlines: list[int] = []  # a heap of the keys of `_due`, with lazy deletion
        self._tracking = self._budget is not None  # whether `_track` has anything to do
        # The eviction queues of unpinned items, and the totals. Both are kept only under a budget.
        self._queues = [_Queue()]
        self._held_tokens = self._pinned_tokens = 0

    # The five hooks that make a policy.

    def admit(self, item: MemoryItem) -> bool:
        """Say whether a new item gets in, and set its `stability` and `score` if you use them."""
        return True

    def lifetime(self, item: MemoryItem) -> int | None:
        """Return how many turns the item stays after its last touch, or None for no limit."""
        return None

    def reinforce(self, item: MemoryItem) -> None:
        """Update the item for a recall, which `item.recalls` already counts."""

    def strength(self, item: MemoryItem, turn: int) -> float:
        """Return how strong the item is at `turn`, from 0 to 1. Only reported, never acted on."""
        return 1.0

    def priority(self, item: MemoryItem) -> float:
        """Rank an item when it is touched. Over budget, the lowest leaves first.

        The default is the deadline. Ranking by current strength would let fresh noise, at 1.0,
        push out a rule that has been recalled ten times.
        """
        return 1e300 if item._deadline is None else item._deadline

    # Writing.

    def register(
        self,
        mem_id: str,
        content: str,
        current_turn: int,
        *,
        pinned: bool = False,
        metadata: dict[str, Any] | None = None,
    ) -> bool:
        """Offer a new item, or correct the one with this id. Return whether it was accepted."""
        if type(mem_id) is not str or type(content) is not str:
            check_text("mem_id", mem_id)
            check_text("content", content)
            mem_id = str.__str__(mem_id)  # convert a subclass, such as an enum, to a plain str
            content = str.__str__(content)
        fast_path = self._uniform
        if pinned is not False or metadata is not None:
            fast_path = None
            if type(pinned) is not bool:
                raise TypeError(f"pinned must be True or False, not {pinned!r}")
            if metadata is not None:
                metadata = _json_copy("metadata", metadata)
        self._lock.acquire()  # half the cost of `with`, in the three calls made every turn
        try:
            if type(current_turn) is not int or current_turn < self._turn:
                current_turn = self._checked_turn(current_turn)
            item = _NewItem()
            item.mem_id = mem_id
            item.content = content
            item.registered_turn = item.last_turn = current_turn
            item._born = item._written = writes = self._writes + 1
            item._touch = touches = self._touches + 1
            if fast_path is not None and self._journal is None and mem_id not in self._items:
                item.stability, turns_to_deadline = fast_path
                item._deadline = deadline = current_turn + turns_to_deadline
                bucket = self._due[deadline] if deadline in self._due else self._bucket(deadline)
                self._items[mem_id] = bucket[mem_id] = item
            elif not self._upsert(item, pinned, metadata):
                return False
            self._turn = current_turn
            self._writes = writes
            self._touches = touches
            return True
        finally:
            self._lock.release()

    def recall(self, mem_id: str, current_turn: int) -> bool:
        """Record that an item was used. Return whether it was held."""
        if type(mem_id) is not str:
            check_text("mem_id", mem_id)
        self._lock.acquire()
        try:
            if type(current_turn) is not int or current_turn < self._turn:
                current_turn = self._checked_turn(current_turn)
            old = self._items.get(mem_id)
            if old is None:
                return False
            item = old if self._uniform else _copy_of(old)
            if item._recalled_turn != current_turn:  # recalls within one turn count once
                item._recalled_turn = current_turn
                item.recalls += 1
                self.reinforce(item)
                if not item.stability <= _MAX_STABILITY:  # unlike `>`, this catches NaN too
                    item.stability = _MAX_STABILITY
            item.last_turn = current_turn
            item._written = self._writes
            item._touch = touches = self._touches + 1
            self._put(item, old)
            self._turn = current_turn
            self._touches = touches
            return True
        finally:
            self._lock.release()

    def step(self, current_turn: int) -> list[str]:
        """Evict expired items, then evict until the budget holds. Return the evicted ids."""
        if type(current_turn) is not int:
            current_turn = check_integer("current_turn", current_turn)
        self._lock.acquire()
        try:
            if current_turn < self._turn:
                return []
            self._turn = current_turn
            evicted = self._expire(self._now())
            expired_count = len(evicted)
            while self._is_over_budget():
                item = self._items[self._victim()]
                evicted[item.mem_id] = item
                self._remove(item)
                if self._journal:
                    self._journal.left(item._born, item, current_turn, "budget")
        finally:
            self._lock.release()
        if self._on_evict is not None:
            self._notify_evicted(evicted.values(), expired_count)
        return [*evicted]

    def pin(self, mem_id: str) -> bool:
        """Keep an item whatever the policy says. Return whether it was held."""
        return self._set_pin(mem_id, True)

    def unpin(self, mem_id: str) -> bool:
        """Hand an item back to the policy, aged from its last touch. Return whether it was held."""
        return self._set_pin(mem_id, False)

    def forget(self, mem_id: str) -> bool:
        """Erase an item, and at the next save its archived versions. Return whether it was held."""
        with self._lock:
            item = self._find(mem_id)
            if item is not None:
                self._remove(item)
            if self._journal:
                self._journal.forgot(item._born if item else None, mem_id)
            return item is not None

    # Reading, which never reinforces.

    @property
    def token_budget(self) -> int | None:
        return self._budget

    @property
    def current_turn(self) -> int:
        """The latest turn seen. After a load, continue from it."""
        return self._turn

    def is_present(self, mem_id: str) -> bool:
        return self._find(mem_id) is not None

    def working_set_size(self) -> int:
        with self._lock:
            return len(self._items)

    def token_count(self) -> int:
        with self._lock:
            if self._budget is None:
                return sum(map(self.tokens, self._items.values()))
            return self._held_tokens

    def tokens(self, item: MemoryItem) -> int:
        """Return an item's size in tokens. It is counted once, when first needed."""
        if item._tokens is None:
            item._tokens = checked_count(self._count_tokens, item.content)
        return item._tokens

    def get(self, mem_id: str) -> MemoryItem | None:
        item = self._find(mem_id)
        return item and _copy_of(item)

    def items(self) -> list[MemoryItem]:
        """Return the held items, oldest first."""
        with self._lock:
            return [_copy_of(item) for item in self._in_order()]

    def render(self) -> str:
        """Return the held items as text for a prompt, one per line."""
        with self._lock:
            return "\n".join(item.content for item in self._in_order())

    def explain(self, mem_id: str) -> dict[str, Any] | None:
        """Describe a held item. `leaves_at` is the turn at which it would fade, if it would."""
        with self._lock:
            item = self._find(mem_id)
            if item is None:
                return None
            return {
                "strength": self.strength(item, self._turn),
                "recalls": item.recalls,
                "pinned": item.pinned,
                "score": item.score,
                "stability": item.stability,
                "tokens": self.tokens(item),
                "last_turn": item.last_turn,
                "leaves_at": item._deadline,
            }

    # Saving and loading.

    def to_dict(self) -> dict[str, Any]:
        """Return everything needed to resume, as strict JSON. Callables are not included."""
        with self._lock:
            rows = _rows_of(map(_copy_of, self._items.values()), _STORED)
            return {**self._header(), "items": [dict(zip(_STORED, row)) for row in rows]}

    def load_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the contents with a saved state that has the same policy and settings.

        Only `token_budget` may differ. This engine's budget applies from the next `step`, and
        pinned items stay even if they exceed it.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict from to_dict, not {type(state).__name__}")
        self._check_header(state)
        try:
            rows = list(map(operator.itemgetter(*_STORED), state["items"]))
        except (KeyError, TypeError) as error:
            raise DamagedState(f"its items lack {error}") from None
        with self._lock:
            self._restore(state, _items_from(rows, list(_STORED)))
            if self._journal:
                self._journal.replaced()

    def __getstate__(self) -> tuple[dict[str, Any], list[MemoryItem]]:
        with self._lock:
            own = {name: value for name, value in vars(self).items() if name not in self._DERIVED}
            own.update(state=deepcopy(self.state), _journal=deepcopy(self._journal))
            return own, [_copy_of(item) for item in self._items.values()]

    def __setstate__(self, pickled: tuple[dict[str, Any], list[MemoryItem]]) -> None:
        attributes, items = pickled
        vars(self).update(attributes, _lock=threading.RLock())
        self._replace_items(items)

    def _settings(self) -> dict[str, Any]:
        """Return the scalar constructor arguments that are attributes of the same name."""
        settings = {}
        for name in _constructor_parameters(type(self).__mro__):
            value = getattr(self, name, ...)
            if isinstance(value, float) and not math.isfinite(value):
                value = repr(value)  # strict JSON has no infinity or NaN
            if isinstance(value, (int, float, str, type(None))) and name != "token_budget":
                settings[name] = value
        return settings

    def _header(self) -> dict[str, Any]:
        return {
            "version": _FORMAT_VERSION,
            "policy": type(self).__name__.lstrip("_"),
            "settings": self._settings(),
            "turn": self._turn,
            "writes": self._writes,
            "touches": self._touches,
            "state": _json_copy("the engine's state", self.state),
        }

    def _check_header(self, saved: Mapping[str, Any]) -> None:
        ours = self._header()
        if saved.get("version") != _FORMAT_VERSION:
            raise ValueError(
                f"state has format version {saved.get('version')!r}; "
                f"this release reads version {_FORMAT_VERSION}"
            )
        for key, value in ours.items():
            if type(saved.get(key)) is not type(value):
                raise DamagedState(f"{key!r} is missing or has the wrong type")
        if saved["policy"] != ours["policy"]:
            raise ValueError(f"state was saved by policy {saved['policy']}, not {ours['policy']}")
        for name, value in saved["settings"].items():
            mine = ours["settings"].get(name)
            if not self._is_same_setting(name, value, mine):
                raise ValueError(f"state was saved with {name}={value!r}, not {name}={mine!r}")

    def _is_same_setting(self, name: str, saved: Any, mine: Any) -> bool:
        return bool(saved == mine)

    def _restore(self, header: Mapping[str, Any], items: list[MemoryItem]) -> None:
        for item in items:
            if item._born > header["writes"] or item.last_turn > header["turn"]:
                raise DamagedState("an item is newer than the engine")
        previous_state = self.state
        self.state = _json_copy("the saved state", header["state"])
        if self._budget is not None:
            try:  # run the caller's code first, so that a failure leaves the engine unchanged
                for item in items:
                    self.tokens(item)
                    if item._priority is None and not item.pinned:  # saved with no budget
                        item._priority = self.priority(item)
            except BaseException:
                self.state = previous_state
                raise
        self._turn = header["turn"]
        self._writes = header["writes"]
        self._touches = header["touches"]
        self._replace_items(items)

    def _replace_items(self, items: list[MemoryItem]) -> None:
        self._clear()
        for item in items:
            self._items[item.mem_id] = item
            self._track(None, item)
        for item in sorted(items, key=_by_touch):
            if item._deadline is not None:
                self._bucket(item._deadline)[item.mem_id] = item

    # Internals. Hooks get a new item or a copy, which is stored only after they have all returned,
    # so a hook that raises leaves the items unchanged.

    def _checked_turn(self, turn: Any) -> int:
        checked = check_integer("current_turn", turn)
        if checked < self._turn:
            raise ValueError(f"current_turn {turn} is earlier than the latest turn, {self._turn}")
        return checked

    def _find(self, mem_id: str) -> MemoryItem | None:
        check_text("mem_id", mem_id)
        with self._lock:
            return self._items.get(mem_id)

    def _in_order(self) -> list[MemoryItem]:
        return list(self._items.values())

    def _now(self) -> int:
        """Return the time on the clock that measures lifetimes: by default, the turn."""
        return self._turn

    def _touched_at(self, item: MemoryItem) -> int:
        return item.last_turn

    def _enable_fast_path(self, policy: type[MemoryEngine]) -> None:
        """Let `register` skip the hooks of a built-in policy that treats all new items alike.

        This applies only with no budget and no overridden hook. Built-in hooks cannot raise, so
        `recall` then also skips its copy of the item.
        """
        if self._budget is not None:
            return
        for hook in ("admit", "lifetime", "reinforce"):
            if getattr(type(self), hook) is not getattr(policy, hook):
                return
        sample = MemoryItem("", "", 0, 0)
        if not self.admit(sample):
            return
        lifetime = self.lifetime(sample)
        if lifetime is not None:
            self._uniform = (sample.stability, lifetime + 1)

    def _upsert(self, new: MemoryItem, pinned: bool, metadata: dict[str, Any] | None) -> bool:
        """Insert a new item if it is admitted, or update the one with its id."""
        item = new
        old = self._items.get(new.mem_id)
        if old is not None:
            item = _copy_of(old)
            item.content = new.content
            item._tokens = None
            item.last_turn = new.last_turn
            item._written = new._written
            item._touch = new._touch
        item.pinned |= pinned
        if metadata is not None:
            item.metadata = metadata
        if not self._fits(item, old):
            return False
        # `admit` runs for a pinned item too, since it sets the stability and the score.
        if old is None and not self.admit(item) and not item.pinned:
            return False
        if self._touches >= item._touch:
            raise RuntimeError("admit must not call register or recall")
        self._put(item, old)
        if old and self._journal and old.content != item.content:
            self._journal.left(old._born, old, item.last_turn, "corrected")
        return True

    def _fits(self, item: MemoryItem, old: MemoryItem | None) -> bool:
        """Return whether the budget can hold the item. Raise if pinned items would exceed it."""
        if self._budget is None:
            return True
        if not item.pinned:
            return self.tokens(item) <= self._budget
        freed = self.tokens(old) if old and old.pinned else 0
        tokens = self._pinned_tokens - freed + self.tokens(item)
        if tokens > max(self._budget, self._pinned_tokens):
            raise ValueError(f"pinned items need {tokens} tokens; token_budget is {self._budget}")
        return True

    def _is_over_budget(self) -> bool:
        """Return whether to evict. After a load, pinned items alone may exceed the budget."""
        if self._budget is None:
            return False
        return self._held_tokens > self._budget and self._held_tokens > self._pinned_tokens

    def _set_pin(self, mem_id: str, pinned: bool) -> bool:
        with self._lock:
            old = self._find(mem_id)
            if old is not None and old.pinned != pinned:
                item = _copy_of(old)
                item.pinned = pinned
                self._fits(item, old)  # raises if the pin does not fit
                self._put_untouched(item, old)
            return old is not None

    def _put_untouched(self, item: MemoryItem, old: MemoryItem) -> None:
        """Like `_put` for an item that was not touched: its bucket must be sorted again."""
        self._put(item, old)
        if item._deadline is not None:
            peers = sorted(self._due[item._deadline].values(), key=_by_touch)
            self._due[item._deadline] = {peer.mem_id: peer for peer in peers}

    def _put(self, item: MemoryItem, old: MemoryItem | None) -> None:
        """Compute the item's deadline and priority, then store it in place of `old`."""
        if not self._uniform:  # the values that hooks set must be valid in JSON
            item.stability = check_number("item.stability", item.stability + 0.0)
            item.score = check_number("item.score", item.score + 0.0)
        deadline = None
        lifetime = None if item.pinned else self.lifetime(item)
        if lifetime is not None:
            if type(lifetime) is not int:
                lifetime = math.floor(check_number("lifetime's result", lifetime))
            deadline = self._touched_at(item) + lifetime + 1
        priority = None
        if self._budget is not None and not item.pinned:
            item._deadline = deadline
            priority = check_number("priority's result", self.priority(item))
        if old is not None:
            self._unschedule(old)
        item._deadline = deadline
        item._priority = priority
        self._items[item.mem_id] = item
        if deadline is not None:
            self._bucket(deadline)[item.mem_id] = item
        if self._tracking:
            self._track(old, item)
        if self._journal:
            self._journal.changed(item._born, item)

    def _unschedule(self, item: MemoryItem) -> None:
        if item._deadline is not None:
            bucket = self._due[item._deadline]
            del bucket[item.mem_id]
            if not bucket:
                del self._due[item._deadline]
                if len(self._deadlines) > 2 * len(self._due) + 32:
                    self._deadlines = sorted(self._due)

    def _bucket(self, deadline: int) -> dict[str, MemoryItem]:
        bucket = self._due.get(deadline)
        if bucket is None:
            bucket = self._due[deadline] = {}
            heappush(self._deadlines, deadline)
        return bucket

    def _track(self, old: MemoryItem | None, new: MemoryItem | None) -> None:
        """Update the token totals and the queues as `new` replaces `old`. Either may be None."""
        if self._budget is None:
            return
        if old is not None:
            self._held_tokens -= self.tokens(old)
            if old.pinned:
                self._pinned_tokens -= self.tokens(old)
            else:
                self._dequeue(old)
        if new is not None:
            self._held_tokens += self.tokens(new)
            if new.pinned:
                self._pinned_tokens += self.tokens(new)
            else:
                self._enqueue(new)

    def _remove(self, item: MemoryItem) -> None:
        self._unschedule(item)
        del self._items[item.mem_id]
        self._track(item, None)

    def _expire(self, now: int) -> dict[str, MemoryItem]:
        """Remove the items whose deadline has come, and return them by id."""
        heap = self._deadlines
        expired: dict[str, MemoryItem] = {}
        while heap and heap[0] <= now:
            bucket = self._due.pop(heappop(heap), None)
            if bucket and expired:
                expired |= bucket
            elif bucket:  # usually the only one, so it is not copied
                expired = bucket
        for mem_id in expired:
            del self._items[mem_id]
        if self._tracking or self._journal:
            for item in expired.values():
                self._track(item, None)
                if self._journal:
                    self._journal.left(item._born, item, self._turn, "faded")
        return expired

    def _enqueue(self, item: MemoryItem) -> None:
        self._queues[0].add(item, item._priority or 0.0)

    def _dequeue(self, item: MemoryItem) -> None:
        self._queues[0].remove(item)

    def _victim(self) -> str:
        """Return the id to evict next. Over budget, there is always an unpinned item."""
        _, mem_id = next(filter(None, map(_Queue.peek, self._queues)))
        return mem_id

    def _notify_evicted(self, evicted: Iterable[MemoryItem], expired_count: int) -> None:
        """Call `on_evict` for every item even if a call fails, then raise the first failure."""
        failure = None
        for i, item in enumerate(evicted):
            try:
                self._on_evict(_copy_of(item), "faded" if i < expired_count else "budget")
            except Exception as error:
                failure = failure or error
        if failure:
            raise failure


# ---- The base class's helpers --------------------------------------------------------------------


class _NewItem(MemoryItem):
    """Skips the slow dataclass `__init__`: `register` sets the fields that have no default."""

    __init__ = object.__init__


_ATTRIBUTES = [f.name for f in fields(MemoryItem)]
_all_fields = operator.attrgetter(*_ATTRIBUTES)
_by_touch = operator.attrgetter("_touch")


def _copy_of(item: MemoryItem) -> MemoryItem:
    copy = MemoryItem(*_all_fields(item))
    if item.metadata is not None:
        copy.metadata = deepcopy(item.metadata)
    return copy


class _Queue:
    """A min-heap of items with lazy deletion, and the total of their tokens."""

    def __init__(self) -> None:
        self.tokens = 0
        self._heap: list[tuple[float, int, str]] = []
        self._live: dict[str, tuple[float, int, str]] = {}

    def add(self, item: MemoryItem, key: float) -> None:
        entry = (key, item._touch, item.mem_id)
        self._live[item.mem_id] = entry
        heappush(self._heap, entry)
        self.tokens += item._tokens or 0

    def remove(self, item: MemoryItem) -> None:
        del self._live[item.mem_id]
        self.tokens -= item._tokens or 0
        if len(self._heap) > 2 * len(self._live) + 32:  # mostly stale entries, so compact it
            self._heap = sorted(self._live.values())

    def peek(self) -> tuple[float, str] | None:
        """Return the lowest key and its item's id, or None if the queue is empty."""
        while self._heap:
            entry = self._heap[0]
            key, _, mem_id = entry
            if self._live.get(mem_id) is entry:
                return key, mem_id
            heappop(self._heap)
        return None


@lru_cache(maxsize=64)
def _constructor_parameters(classes: tuple[type, ...]) -> list[str]:
    constructors = (vars(cls)["__init__"] for cls in classes if "__init__" in vars(cls))
    return [name for init in constructors for name in inspect.signature(init).parameters]


# ---- Serialisation, and the interface for stores -------------------------------------------------


_INT = {int}
_REAL = {int, float}
_NONE = {type(None)}
_STORED: dict[str, tuple[str, set[Any]]] = {  # stored field name: (attribute, allowed types)
    "mem_id": ("mem_id", {str}),
    "content": ("content", {str}),
    "registered_turn": ("registered_turn", _INT),
    "last_turn": ("last_turn", _INT),
    "born": ("_born", _INT),
    "written": ("_written", _INT),
    "touch": ("_touch", _INT),
    "pinned": ("pinned", {bool}),
    "metadata": ("metadata", {dict} | _NONE),
    "recalls": ("recalls", _INT),
    "stability": ("stability", _REAL),
    "score": ("score", _REAL),
    "recalled_turn": ("_recalled_turn", _INT | _NONE),
    "deadline": ("_deadline", _INT | _NONE),
    "priority": ("_priority", _REAL | _NONE),
    "faded": ("_flag", {bool}),
}


class DamagedState(ValueError):
    """A saved state is corrupt: no engine can have written it."""

    def __str__(self) -> str:
        return f"state is damaged: {super().__str__()}"


def _rows_of(items: Iterable[MemoryItem], names: Iterable[str]) -> Iterator[tuple[Any, ...]]:
    return map(operator.attrgetter(*(_STORED[name][0] for name in names)), items)


def _items_from(rows: Sequence[Sequence[Any]], names: Sequence[str]) -> list[MemoryItem]:
    """Build items from stored rows. It validates by column, which is faster than by row."""
    if any(len(row) != len(names) for row in rows):
        raise DamagedState("an item has the wrong number of fields")
    columns = {}
    for name, column in zip(names, zip(*rows)):
        attribute, kinds = _STORED[name]
        if not set(map(type, column)) <= kinds:
            raise DamagedState(f"an item's {name} has the wrong type")
        if float in kinds and not all(map(math.isfinite, filter(None, column))):
            raise DamagedState(f"an item's {name} is not finite")
        if name in ("mem_id", "born") and len(set(column)) < len(column):
            raise DamagedState(f"two items have the same {name}")
        columns[attribute] = column
    nulls = [None] * len(rows)
    arguments = [columns.get(attribute, nulls) for attribute in _ATTRIBUTES]
    items = list(map(MemoryItem, *arguments))
    for item in items:
        if item.metadata is not None:
            item.metadata = _json_copy("metadata", item.metadata)
    return items


class Journal(Protocol):
    """The change log that a store attaches to an engine. `position` is an item's row key."""

    def changed(self, position: int, item: MemoryItem) -> None: ...
    def left(self, position: int, item: MemoryItem, turn: int, reason: str) -> None: ...
    def forgot(self, position: int | None, mem_id: str) -> None: ...
    def replaced(self) -> None: ...


class EngineAccess:
    """A store's access to an engine's internals. As a context manager, it holds the lock."""

    def __init__(self, engine: MemoryEngine) -> None:
        if not isinstance(engine, MemoryEngine):
            raise TypeError(f"engine must be a MemoryEngine, not {type(engine).__name__}")
        self._engine = engine

    def __enter__(self) -> EngineAccess:
        self._engine._lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._engine._lock.release()

    @property
    def journal(self) -> Journal | None:
        return self._engine._journal

    @journal.setter
    def journal(self, journal: Journal) -> None:
        self._engine._journal = journal

    def header(self) -> dict[str, Any]:
        """Return the engine's saved state without its items."""
        return self._engine._header()

    def rows(
        self, names: Iterable[str], items: Iterable[MemoryItem] | None = None
    ) -> Iterator[tuple[Any, ...]]:
        """Return the named fields of the given items, or by default of all held items."""
        return _rows_of(self._engine._items.values() if items is None else items, names)

    def restore(self, header: Mapping[str, Any], names: Sequence[str], rows: list[Any]) -> None:
        """Replace the engine's contents, or raise and leave them unchanged."""
        items = _items_from(rows, names)
        self._engine._check_header(header)
        self._engine._restore(header, items)


# ---- Argument checks -----------------------------------------------------------------------------


def check_text(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")


def check_integer(name: str, value: Any, least: float = -math.inf) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


@lru_cache(maxsize=32)
def _bounds(interval: str) -> tuple[float, float]:
    """Return the least and the greatest float in an interval written like "(0, 1]"."""
    low, high = map(float, interval[1:-1].split(","))
    return (
        low if interval[0] == "[" else math.nextafter(low, math.inf),
        high if interval[-1] == "]" else math.nextafter(high, -math.inf),
    )


def check_number(name: str, value: Any, within: str = "(-inf, inf)") -> float:
    if type(value) is not float and (isinstance(value, bool) or not hasattr(value, "__float__")):
        raise TypeError(f"{name} must be a number, not {value!r}")
    least, greatest = _bounds(within)
    if not least <= float(value) <= greatest:
        raise ValueError(f"{name} must be a finite number in {within}, not {value!r}")
    return float(value)


def checked_count(count_tokens: Callable[[str], int], text: str) -> int:
    """Call a caller's token counter, and validate its result."""
    return check_integer("count_tokens' result", count_tokens(text), 0)


def check_function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    return value


def _json_copy(name: str, value: Any) -> dict[str, Any]:
    """Copy a dict, and refuse one that a round trip through JSON would change."""
    if not isinstance(value, dict):
        raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be strict JSON: {error}") from None
    if copy != value:
        raise TypeError(f"{name} must be strict JSON: use string keys, and lists for tuples")
    return copy


# ---- Token estimation --------------------------------------------------------------------------

_TOKEN = re.compile(
    r"'?(?:[A-Z]?[a-z]{1,9}|[A-Z]{1,2})"  # word pieces
    r"|\d{1,3}| (?=\d)"  # digit triples, which never absorb the space before them
    r"|[!-/:-@\[-`{-~]{1,3}\n*"  # punctuation runs
    r"|\s{2,32}|\n|[\x00-\x08\x0e-\x1f]"
    r"|[\u0700-\u08ff\u0e80-\u0fff\u1200-\u177f]",  # scripts that vocabularies hardly cover
    re.ASCII,
)

# A tokenizer splits a word at pairs of letters that are rare in English and in code, as in Finnish
# or in a random id. Each row gives first letters, and the letters that are rare after them. Rows
# were fitted to o200k_base: docs/results.md has the data; `tools/compare_tokens.py` checks a text.
_RARE_PAIRS = (
    (b"iz", b"ijru "),
    (b"jkqz", b"chkmoprtv"),
    (b"jkxyz", b"abghjkuvx"),
    (b"kmtuvwx", b"jquvxz"),
    (b"bdjqvxy", b"dfghnqrwxz"),
    (b"bghmqsuvwxyz", b"bdfkvwz"),
)


def _row_masks(rows: Sequence[bytes]) -> bytes:
    """Return a translation table from each byte to a bitmask of the rows that contain it."""
    masks = bytearray(256)
    for row, letters in enumerate(rows):
        for byte in letters:
            masks[byte] |= 1 << row
    return bytes(masks)


_FIRST_LETTER_ROWS, _SECOND_LETTER_ROWS = map(_row_masks, zip(*_RARE_PAIRS))


def _count_rare_pairs(data: bytes) -> int:
    """Count rare pairs with one AND of two big integers: seven times as fast as a regex."""
    firsts = int.from_bytes(data[:-1].translate(_FIRST_LETTER_ROWS), "big")
    seconds = int.from_bytes(data[1:].translate(_SECOND_LETTER_ROWS), "big")
    return (firsts & seconds).bit_count()


# ==== 2. The four policies ========================================================================


# ---- Ebbinghaus: retention = exp(-t / S) -------------------------------------------------------


def retention(turns: float, stability: float) -> float:
    return math.exp(-turns / stability)


def reinforced(stability: float, recalls: int) -> float:
    """Return S * (1 + ln(1 + count)), where the count includes the registration."""
    return stability * (1 + math.log(2 + recalls))


def _exact_lifetime(estimate: float, is_held: Callable[[int], bool]) -> int:
    """Return the greatest age that `is_held`. Rounding can put the closed form off by one."""
    age = int(estimate)
    if is_held(age + 1):
        return age + 1
    return age if is_held(age) else age - 1


class EbbinghausMemoryEngine(MemoryEngine):
    """Evict an item once its retention is below the threshold. Each recall slows the decay.

    >>> memory = EbbinghausMemoryEngine()
    >>> memory.register("used", "a fact", 1) and memory.register("unused", "a fact", 1)
    True
    >>> memory.recall("used", 5)
    True
    >>> memory.step(20)
    ['unused']
    """

    def __init__(
        self,
        eviction_threshold: float = 0.20,
        baseline_stability: float = 8.0,
        *,
        max_stability: float | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self._threshold = check_number("eviction_threshold", eviction_threshold, "(0, 1)")
        self._baseline = check_number("baseline_stability", baseline_stability, "(0, 1e15]")
        self._cap = max_stability
        if max_stability is not None:
            self._cap = check_number("max_stability", max_stability, f"[{self._baseline}, inf)")
        self._enable_fast_path(EbbinghausMemoryEngine)

    eviction_threshold = property(lambda self: self._threshold)
    baseline_stability = property(lambda self: self._baseline)
    max_stability = property(lambda self: self._cap)

    def admit(self, item: MemoryItem) -> bool:
        item.stability = self._baseline
        return True

    def reinforce(self, item: MemoryItem) -> None:
        cap = self._cap or _MAX_STABILITY
        if item.stability < cap:
            item.stability = min(cap, reinforced(item.stability, item.recalls))

    def strength(self, item: MemoryItem, turn: int) -> float:
        return retention(turn - item.last_turn, item.stability)

    def lifetime(self, item: MemoryItem) -> int | None:
        return decay_lifetime(item.stability, self._threshold)


@lru_cache(maxsize=256)
def decay_lifetime(stability: float, threshold: float) -> int:
    """Return the last age, in turns, at which retention is at least the threshold."""
    estimate = -stability * math.log(threshold)
    return _exact_lifetime(estimate, lambda turns: retention(turns, stability) >= threshold)


# ---- The window: held while t <= window_size ---------------------------------------------------


class RecencyOnlyBaseline(MemoryEngine):
    """Evict an item once more than `window_size` turns have passed since its last touch."""

    def __init__(self, window_size: int = 15, **shared: Any) -> None:
        super().__init__(**shared)
        self._window = check_integer("window_size", window_size, 0)
        self._enable_fast_path(RecencyOnlyBaseline)

    window_size = property(lambda self: self._window)

    def lifetime(self, item: MemoryItem) -> int | None:
        return self._window

    def strength(self, item: MemoryItem, turn: int) -> float:
        return float(turn - item.last_turn <= self._window)


# ---- Palimpsest: opacity = decay_factor ** (writes since the last touch) -----------------------

_GHOST_BELOW = 0.5
_ILLEGIBLE_BELOW = 0.1


@dataclass(frozen=True)
class Layer:
    """A palimpsest item as it looks now. Index 0 is the oldest."""

    mem_id: str
    content: str
    timestamp: Any
    opacity: float
    layer_index: int

    def render(self) -> str:
        if self.opacity < _ILLEGIBLE_BELOW:
            return "[too faded to read]"
        return f"~{self.content}~" if self.opacity < _GHOST_BELOW else self.content


class PalimpsestMemoryEngine(MemoryEngine):
    """Each write fades every layer under it. A recall lifts a layer back to the top.

    >>> page = PalimpsestMemoryEngine(decay_factor=0.6)
    >>> ids = [page.write(text) for text in ("first", "second", "third")]
    >>> page.composite()
    '[ghost: first] / second / third'
    """

    def __init__(
        self, decay_factor: float = 0.85, min_opacity: float = 0.01, **shared: Any
    ) -> None:
        super().__init__(**shared)
        self._factor = check_number("decay_factor", decay_factor, "(0, 1]")
        self._floor = check_number("min_opacity", min_opacity, "[0, 1]")

    decay_factor = property(lambda self: self._factor)
    min_opacity = property(lambda self: self._floor)

    def lifetime(self, item: MemoryItem) -> int | None:
        """Return the lifetime in writes, not turns."""
        if self._factor == 1 or self._floor == 0:
            return None
        estimate = math.log(self._floor, self._factor)
        return _exact_lifetime(estimate, lambda writes: self._factor**writes >= self._floor)

    def strength(self, item: MemoryItem, turn: int) -> float:
        return 1.0 if item.pinned else self._factor ** (self._writes - item._written)

    def write(self, content: str, timestamp: str | float | None = None) -> str | None:
        """Register under a new id and return it, or None if the content exceeds the budget."""
        metadata = None if timestamp is None else _json_copy("timestamp", {"timestamp": timestamp})
        with self._lock:
            mem_id = f"layer-{self._writes + 1}"
            while mem_id in self._items:
                mem_id += "+"
            return mem_id if self.register(mem_id, content, self._turn, metadata=metadata) else None

    def prune(self) -> int:
        """Remove the layers below `min_opacity` now, and return how many there were."""
        with self._lock:
            expired = self._expire(self._now())
        if self._on_evict is not None:
            self._notify_evicted(expired.values(), len(expired))
        return len(expired)

    def layer_count(self) -> int:
        return self.working_set_size()

    def layer(self, i: int) -> Layer:
        layers = self._layers()
        if not -len(layers) <= check_integer("i", i) < len(layers):
            raise IndexError(f"there is no layer {i}: {len(layers)} are held")
        return layers[i]

    def top(self) -> Layer | None:
        return next(reversed(self._layers()), None)

    def read_top(self) -> str | None:
        top = self.top()
        return top.content if top else None

    def drill_down(self, min_opacity: float) -> list[str]:
        """Return the contents at or above an opacity, oldest first."""
        floor = check_number("min_opacity", min_opacity)
        return [layer.content for layer in self._layers() if layer.opacity >= floor]

    def search(self, text: str) -> tuple[int, str] | None:
        """Return the index and content of the newest layer that contains `text`."""
        check_text("text", text)
        for layer in reversed(self._layers()):
            if text in layer.content:
                return layer.layer_index, layer.content
        return None

    def composite(self) -> str:
        return " / ".join(
            f"[ghost: {layer.content}]" if layer.opacity < _GHOST_BELOW else layer.content
            for layer in self._layers()
        )

    def ghost_traces(self) -> list[Layer]:
        return [layer for layer in self._layers() if layer.opacity < _GHOST_BELOW]

    def explain(self, mem_id: str) -> dict[str, Any] | None:
        """Describe a held item. It expires after `writes_left` writes, so `leaves_at` is None."""
        with self._lock:
            report = super().explain(mem_id)
            if report is None or report["leaves_at"] is None:
                return report
            writes_left = max(0, report["leaves_at"] - self._writes)
            return report | {"leaves_at": None, "writes_left": writes_left}

    def _now(self) -> int:
        return self._writes

    def _touched_at(self, item: MemoryItem) -> int:
        return item._written

    def _in_order(self) -> list[MemoryItem]:
        return sorted(self._items.values(), key=_by_touch)

    def _layers(self) -> list[Layer]:
        with self._lock:
            layers = []
            for i, item in enumerate(self._in_order()):
                timestamp = (item.metadata or {}).get("timestamp")
                opacity = self.strength(item, 0)
                layers.append(Layer(item.mem_id, item.content, timestamp, opacity, i))
            return layers


# ---- Weighted admission: admit if sum(weight * feature) >= threshold ---------------------------


class WeightedAdmissionEngine(MemoryEngine):
    """Admit by score, with no expiry. Over budget, evict the lowest score per token.

    The scorer sees the held items as the history. `state["asked"]` records whether the previous
    text, admitted or not, asked a question, since an answer is more often needed later.
    """

    _DERIVED = (*MemoryEngine._DERIVED, "_corpus")
    _corpus: _Corpus | None

    def __init__(self, scorer: MemoryAdmissionScorer | None = None, **shared: Any) -> None:
        super().__init__(**shared)
        if scorer is not None and not isinstance(scorer, MemoryAdmissionScorer):
            raise TypeError(f"scorer must be a MemoryAdmissionScorer, not {type(scorer).__name__}")
        self.scorer = scorer or MemoryAdmissionScorer()

    def admit(self, item: MemoryItem) -> bool:
        corpus = self._held_corpus()
        corpus.asked = self.state.get("asked", 0)
        item.score = self.scorer.score(MemoryCandidate(_as_turn(item), corpus, corpus))
        self.state.pop("asked", None)
        asked = _question_level(item)
        if asked:
            self.state["asked"] = asked
        return item.score >= self.scorer.threshold

    def strength(self, item: MemoryItem, turn: int) -> float:
        return item.score

    def priority(self, item: MemoryItem) -> float:
        return item.score / max(1, self.tokens(item))

    def _held_corpus(self) -> _Corpus:
        if self._corpus is None:
            items = sorted(self._items.values(), key=_by_touch)
            self._corpus = _Corpus((item.mem_id, _as_turn(item)) for item in items)
        return self._corpus

    def _settings(self) -> dict[str, Any]:
        # The fitted defaults are stored by name, so that states still load after a refit.
        chosen = {"weights": self.scorer.weights, "threshold": self.scorer.threshold}
        return super()._settings() | {"scorer": "default" if chosen == _DEFAULTS[-1] else chosen}

    def _is_same_setting(self, name: str, saved: Any, mine: Any) -> bool:
        """Treat all past and present defaults of the weights, or of the threshold, as equal."""
        if name != "scorer" or not (saved == "default" or isinstance(saved, dict)):
            return super()._is_same_setting(name, saved, mine)
        if saved == "default":
            saved = _DEFAULTS[-1]
        if mine == "default":
            mine = _DEFAULTS[-1]
        for key, value in mine.items():
            defaults = [default[key] for default in _DEFAULTS]
            are_defaults = saved.get(key) in defaults and value in defaults
            if saved.get(key) != value and not are_defaults:
                return False
        return True

    def _clear(self) -> None:
        super()._clear()
        self._tracking = True
        self._corpus = None  # built at the first decision, so loading is quick

    def _track(self, old: MemoryItem | None, new: MemoryItem | None) -> None:
        super()._track(old, new)
        was_touched = not (old and new and old._touch == new._touch)
        if self._corpus is not None and was_touched:
            if old is not None:
                self._corpus.remove(old.mem_id)
            if new is not None:
                self._corpus.add(new.mem_id, _as_turn(new))


def _as_turn(item: MemoryItem) -> ConversationTurn:
    return ConversationTurn("", item.content)


# ---- The recommended engine: admission, decay and the budget together --------------------------


def recommended_engine(token_budget: int, **shared: Any) -> MemoryEngine:
    """Return the engine to start with: one configuration that holds up across workloads.

    Admission rejects only duplicates. An item is live while its Ebbinghaus retention lasts, longer
    for a higher score, which gives a new item time to earn a recall. Once it fades, a weak item
    that was never recalled is evicted, and any other stays while there is room: over budget, the
    faded item with the least value per token goes first. Live items may fill only part of the
    budget, so a flood of them cannot push out a fact that was said once. A standing rule, a ban
    or a safety fact stays as long as such rules fit in 30% of the budget that pins leave.
    """
    return _RecommendedEngine(token_budget=check_integer("token_budget", token_budget, 1), **shared)


class _RecommendedEngine(WeightedAdmissionEngine):
    """See `recommended_engine`. Each unpinned item is in one of four queues, in eviction order:

        faded   faded items that are not rules, by priority
        new     live items that were never recalled, by the turn at which they fade
        used    live items that were recalled, likewise
        rules   faded rules, by weight

    Whether an item is a rule follows from its wording, unless a later text overrides that.
    `state["stands"]` holds the overrides, as {mem_id: is a rule}.
    """

    _DERIVED = (*WeightedAdmissionEngine._DERIVED, "_rules")
    _THRESHOLD = 0.20  # the retention below which an item has faded
    _STABILITY = 8.0
    _MAX_STABILITY = 16.0
    _KEEP_SCORE = 0.5  # an item with a lower relative score is evicted as soon as it fades
    _LIVE_SHARE = 0.85  # the most of the budget that new and used items may fill together
    _USED_SHARE = 0.3  # the share of the budget that new items cannot take from used ones
    _RULES_SHARE = 0.3  # the share of the budget that nothing can take from rules
    _HALF_LIFE = 2000  # turns after which an idle item's value has halved
    _MAX_REVISION_CHARS = 300  # a longer text is not checked for revisions
    _SHORT_REVISION_CHARS = 100
    _RECENT_WRITES = 6  # for this many writes after a rule, "Scratch that" may refer to it

    def admit(self, item: MemoryItem) -> bool:
        admitted = super().admit(item)
        item.stability = self._STABILITY * min(1.0, max(0.4, self._relative_score(item)))
        if admitted:
            return True
        is_duplicate = self._held_corpus().has_duplicate(item, _terms(_text_of(item)))
        return not is_duplicate or self._reinstates_rule(item)

    def reinforce(self, item: MemoryItem) -> None:
        grown = reinforced(max(item.stability, self._STABILITY), item.recalls)
        item.stability = min(grown, self._MAX_STABILITY)

    def strength(self, item: MemoryItem, turn: int) -> float:
        return retention(turn - item.last_turn, item.stability)

    def lifetime(self, item: MemoryItem) -> int | None:
        if self._relative_score(item) >= self._KEEP_SCORE or self._rule_of(item):
            return None
        return decay_lifetime(item.stability, self._THRESHOLD)

    def priority(self, item: MemoryItem) -> float:
        """Return log2 of the value per token, with forward decay, so that it never goes stale."""
        value = (self._relative_score(item) + 1e-9) ** 1.75 * (1 + item.recalls) ** 2
        return math.log2(value / (self.tokens(item) + 10)) + item.last_turn / self._HALF_LIFE

    def _relative_score(self, item: MemoryItem) -> float:
        """Return score / threshold, and at least 1 for an item that was recalled or corrected."""
        ratio = item.score / self.scorer.threshold if self.scorer.threshold else 1.0
        was_used = item.recalls or item._written > item._born
        return max(ratio, 1.0) if was_used else ratio

    # Rules and their revisions.

    def _rule_of(self, item: MemoryItem) -> _Rule | None:
        override = self.state.get("stands", {}).get(item.mem_id)
        if override is False:
            return None
        text = _text_of(item)
        rule_text = _rules_in(text)
        if rule_text:
            return _Rule.of(text, rule_text)
        return _Rule.of(text, text)._replace(weight=0.5) if override else None

    def _upsert(self, new: MemoryItem, pinned: bool, metadata: dict[str, Any] | None) -> bool:
        was_rule = new.mem_id in self._rules or new.mem_id in self.state.get("stands", ())
        if not super()._upsert(new, pinned, metadata):
            return False
        if was_rule:  # a corrected rule is still a rule, whatever its new wording
            self._set_is_rule(new.mem_id, True)
        if self._rules and len(new.content) <= self._MAX_REVISION_CHARS:
            self._apply_revision(self._items[new.mem_id])
        return True

    def _apply_revision(self, item: MemoryItem) -> None:
        """Keep a possible revision of a rule as a rule too, and demote any that it overrules."""
        text = _text_of(item)
        may_revise = item.mem_id in self._rules or has_revision_cue(text)
        if not may_revise or has_question(text) or _LOG_OPENING.match(text):
            return
        retracts = is_correction(text, plainly=True)
        new = _Rule.of(text, text)
        revised = {
            mem_id: rule
            for mem_id, rule in self._rules.items()
            if new.is_about(rule) and mem_id != item.mem_id
        }
        if revised or (retracts and self._may_refer_to_rule(item, new)):
            self._set_is_rule(item.mem_id, True)
        for mem_id, old in sorted(revised.items()):
            contradicts = old.is_exclusive and new.is_exclusive
            if old.topic == new.topic and (retracts or contradicts):
                self._set_is_rule(mem_id, False)

    def _may_refer_to_rule(self, item: MemoryItem, new: _Rule) -> bool:
        """Return whether a short text closely follows a strong rule, or shares a word with one."""
        if len(item.content) > self._SHORT_REVISION_CHARS:
            return False
        words = new.topic - {_ANY_NUMBER}
        for mem_id, rule in self._rules.items():
            writes_since = item._written - self._items[mem_id]._born
            if rule.weight > 0.6 and (
                0 < writes_since <= self._RECENT_WRITES or words & rule.topic
            ):
                return True
        return False

    def _reinstates_rule(self, item: MemoryItem) -> bool:
        """Return whether a duplicate restates a rule that has since been revised."""
        rule = self._rule_of(item)
        if not rule:
            return False
        versions = [
            self._items[mem_id] for mem_id, other in self._rules.items() if other.is_about(rule)
        ]
        newest = max(versions, key=_by_touch, default=None)
        return newest is not None and _normalised_words(newest) != _normalised_words(item)

    def _set_is_rule(self, mem_id: str, is_now_rule: bool) -> None:
        item = self._items[mem_id]
        if is_now_rule != (mem_id in self._rules) and not item.pinned:
            self.state.setdefault("stands", {})[mem_id] = is_now_rule
            self._put_untouched(_copy_of(item), item)

    def _track(self, old: MemoryItem | None, new: MemoryItem | None) -> None:
        super()._track(old, new)
        if old is None:
            return
        if new is None:
            self.state.get("stands", {}).pop(old.mem_id, None)
        if new is None or new.pinned:
            self._rules.pop(old.mem_id, None)

    # The queues.

    def _clear(self) -> None:
        super()._clear()
        self._queues += [_Queue(), _Queue(), _Queue()]
        self._rules: dict[str, _Rule] = {}  # the unpinned rules, live or faded, by id

    def _put(self, item: MemoryItem, old: MemoryItem | None) -> None:
        if old is not None and item._touch != old._touch:
            item._flag = False  # a touch makes a faded item live again
        super()._put(item, old)

    def _enqueue(self, item: MemoryItem) -> None:
        rule = self._rule_of(item)
        if rule:
            self._rules[item.mem_id] = rule
        else:
            self._rules.pop(item.mem_id, None)
        self._add_to_queue(item)

    def _add_to_queue(self, item: MemoryItem) -> None:
        key = item._priority or 0.0
        if not item._flag:
            key = item.last_turn + decay_lifetime(item.stability, self._THRESHOLD)
        elif item.mem_id in self._rules:
            key = self._rules[item.mem_id].weight
        self._queue_of(item).add(item, key)

    def _dequeue(self, item: MemoryItem) -> None:
        self._queue_of(item).remove(item)

    def _queue_of(self, item: MemoryItem) -> _Queue:
        faded, new, used, rules = self._queues
        if item._flag:
            return rules if item.mem_id in self._rules else faded
        return used if item.recalls else new

    def _victim(self) -> str:
        """Rules compete with other faded items only while they exceed their share of the budget."""
        faded, _, _, rules = self._queues
        room = max(0, (self._budget or 0) - self._pinned_tokens)
        self._fade_live_items(room)
        weakest_rule = rules.peek()
        weakest_faded = faded.peek()
        if weakest_rule and rules.tokens > self._RULES_SHARE * room:
            item = self._items[weakest_rule[1]]
            if weakest_faded is None or (item._priority or 0.0) < weakest_faded[0]:
                return self._oldest_version(item).mem_id
        return super()._victim()

    def _oldest_version(self, item: MemoryItem) -> MemoryItem:
        """Return the oldest faded rule on the item's topic, so that none outlasts its revision."""
        rule = self._rules[item.mem_id]
        versions = [item]
        for mem_id, other in self._rules.items():
            if self._items[mem_id]._flag and rule.is_about(other):
                versions.append(self._items[mem_id])
        return min(versions, key=_by_touch)

    def _fade_live_items(self, room: int) -> None:
        """Fade the items whose time has come, then more until the live ones fit their share."""
        _, new, used, rules = self._queues
        for queue in (new, used):
            while (head := queue.peek()) and head[0] < self._turn:
                self._fade(head[1])
        while True:
            reserved = min(rules.tokens, self._RULES_SHARE * room)
            if new.tokens + used.tokens <= min(self._LIVE_SHARE * room, room - reserved):
                return
            queue = used if used.tokens > self._USED_SHARE * room else new
            head = queue.peek()
            if head:
                self._fade(head[1])

    def _fade(self, mem_id: str) -> None:
        item = self._items[mem_id]
        self._dequeue(item)
        item._flag = True
        self._add_to_queue(item)
        if self._journal:
            self._journal.changed(item._born, item)

    def __setstate__(self, pickled: tuple[dict[str, Any], list[MemoryItem]]) -> None:
        for item in pickled[1]:  # in pickles from 0.1 the flag is named `_faded`
            item._flag = vars(item).pop("_faded", item._flag)
        super().__setstate__(pickled)


_ANY_NUMBER = "0"  # stands for every number in a topic, since a revision often changes one


class _Rule(NamedTuple):
    """A standing rule's topic and weight."""

    topic: frozenset[str]  # word stems, and character bigrams for scripts without spaces
    weight: float  # its `rule_strength`, times the share of the text that is the rule
    is_exclusive: bool  # it says "only", so another such rule on its topic contradicts it

    @staticmethod
    def of(text: str, rule_text: str) -> _Rule:
        """Describe a text, of which `rule_text` is the part that states a rule."""
        topic = set(re.findall(f"(?=([{_UNSPACED}]{{2}}))", rule_text))
        for word in _terms(re.sub(f"[{_UNSPACED}]", " ", rule_text)):
            if word[0].isdigit():
                topic.add(_ANY_NUMBER)
            elif word not in _RULE_WORDS:
                topic.add(word.removesuffix("s")[:5])
        strength = max(map(rule_strength, sentence_texts(rule_text)))
        weight = round(strength * len(rule_text) / max(1, len(text)), 1)
        return _Rule(frozenset(topic), weight, "only" in _words(rule_text))

    def is_about(self, other: _Rule) -> bool:
        """Return whether the shared words are half of the other's topic and a third of this one."""
        least = max(min(2, len(other.topic)), len(other.topic) / 2, len(self.topic) / 3, 1)
        return len(self.topic & other.topic) >= least


# ==== 3. Admission's features =====================================================================


@dataclass(frozen=True)
class ConversationTurn:
    speaker: str
    text: str
    timestamp: str | datetime | None = None  # ISO 8601, if a string

    def __post_init__(self) -> None:
        check_text("speaker", self.speaker)
        check_text("text", self.text)
        moment("timestamp", self.timestamp)


_Memory = str | ConversationTurn | MemoryItem


@dataclass(frozen=True)
class MemoryCandidate:
    """A turn to judge, with what came before it and what is already held."""

    turn: _Memory
    conversation_history: Sequence[_Memory] = ()
    existing_memories: Sequence[_Memory] = ()
    current_time: str | datetime | None = None


class ScoringError(RuntimeError):
    """An `llm` or `embed` hook failed, or gave a reply that cannot be read."""


FEATURES = ("utility", "confidence", "novelty", "recency", "type_prior")


class MemoryAdmissionScorer:
    """A weighted sum of utility, confidence, novelty, recency and type prior, in that order.

    With no arguments it uses our fitted weights. Pass any object with a `score` method under a
    feature's name to replace that feature.

    >>> scorer = MemoryAdmissionScorer()
    >>> scorer.should_admit("My birthday is on March 15th."), scorer.should_admit("Thanks!")
    (True, False)
    """

    def __init__(
        self,
        weights: Sequence[float] | None = None,
        threshold: float | None = None,
        *,
        llm: Callable[[str], str] | None = None,
        embed: Callable[[list[str]], Any] | None = None,
        utility: Any = None,
        confidence: Any = None,
        novelty: Any = None,
        recency: Any = None,
        type_prior: Any = None,
    ) -> None:
        weights = _WEIGHTS if weights is None else weights
        if not isinstance(weights, Iterable):
            raise TypeError(f"weights must be a list of five numbers, not {weights!r}")
        self.weights = [check_number("each of weights", weight, "[0, 1]") for weight in weights]
        if len(self.weights) != len(FEATURES) or abs(sum(self.weights) - 1) > 0.001:
            raise ValueError(f"weights must be five numbers that sum to 1, not {self.weights}")
        threshold = _THRESHOLD if threshold is None else threshold
        self.threshold = check_number("threshold", threshold, "[0, 1]")
        if (llm and utility) or (embed and novelty):
            raise ValueError("llm and embed set up the default utility and novelty: give only one")
        self._extractors: list[Any] = [
            utility or UtilityExtractor(llm),
            confidence or ConfidenceExtractor(),
            novelty or NoveltyExtractor(embed),
            recency or RecencyExtractor(),
            type_prior or TypePriorExtractor(),
        ]
        for name, extractor in zip(FEATURES, self._extractors):
            if not callable(getattr(extractor, "score", None)):
                raise TypeError(f"{name} must have a score method")
        if llm and not self.weights[0]:
            raise ValueError("llm would never be called: its feature has weight 0")
        if embed and not self.weights[2]:
            raise ValueError("embed would never be called: its feature has weight 0")

    @classmethod
    def paper(cls, **options: Any) -> MemoryAdmissionScorer:
        """The weights and threshold of A-MAC (Zhang et al., arXiv 2603.04549)."""
        return cls([0.1, 0.1, 0.1, 0.1, 0.6], 0.55, **options)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> MemoryAdmissionScorer:
        """Read the weights and threshold that `weight_optimizer.py --output` saved."""
        with open(path, "rb") as file:
            try:
                saved = json.load(file)
                version, weights, threshold = saved["version"], saved["weights"], saved["threshold"]
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{path} is not a file of saved weights: {error!r}") from None
        if version != _FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version!r}, not {_FORMAT_VERSION}")
        return cls(weights, threshold, **options)

    def score(self, candidate: MemoryCandidate | _Memory) -> float:
        return self._total(self._features(candidate, self.weights))

    def should_admit(self, candidate: MemoryCandidate | _Memory) -> bool:
        return self.score(candidate) >= self.threshold

    def explain(self, candidate: MemoryCandidate | _Memory) -> dict[str, Any]:
        """Return the score, the decision, and each feature's value and weight."""
        features = self._features(candidate, [1] * len(FEATURES))
        score = self._total(features)
        return {
            "score": score,
            "threshold": self.threshold,
            "admitted": score >= self.threshold,
            "features": dict(zip(FEATURES, features)),
            "weights": dict(zip(FEATURES, self.weights)),
        }

    def _total(self, features: Sequence[float]) -> float:
        # Rounded so that a sum which equals the threshold on paper also does so here.
        return min(1.0, round(sum(map(operator.mul, self.weights, features)), 12))

    def _features(self, given: MemoryCandidate | _Memory, weights: Sequence[float]) -> list[float]:
        """Return the five features. One with weight 0 is not computed, and is returned as 0."""
        candidate = given if isinstance(given, MemoryCandidate) else MemoryCandidate(given)
        turn = candidate.turn
        if not isinstance(turn, ConversationTurn):
            turn = ConversationTurn("", _whole_text(turn))
        history = _Corpus.of("conversation_history", candidate.conversation_history)
        history.held = _Corpus.of("existing_memories", candidate.existing_memories)
        arguments = [  # for each extractor, what follows the turn
            (history,),
            (candidate.conversation_history,),
            (history.held,),
            (candidate.current_time,),
            (),
        ]
        features = []
        for name, extractor, extra, weight in zip(FEATURES, self._extractors, arguments, weights):
            value = extractor.score(turn, *extra) if weight else 0.0
            features.append(check_number(f"the {name} score", value, "[0, 1]"))
        return features


# ---- The five extractors -------------------------------------------------------------------------


class UtilityExtractor:
    """How likely a turn is to be needed later: a logistic model over cues, or an LLM's rating."""

    def __init__(self, llm: Callable[[str], str] | None = None, *, cache_size: int = 1024) -> None:
        self._llm = check_function("llm", llm)
        self._cache = _Cache(cache_size)

    def score(self, memory: _Memory, conversation_history: Sequence[_Memory] = ()) -> float:
        history = _Corpus.of("conversation_history", conversation_history)
        if self._llm is None:
            return utility_of(cues_of(memory, history), CUE_WEIGHTS)
        earlier = "\n".join(_text_of(turn)[:300] for turn in history[-2:]) or "(nothing)"
        prompt = _PROMPT.format(history=earlier, text=_text_of(memory))
        return float(self._cache.fetch([prompt], self._rate)[0])

    def _rate(self, prompts: list[str]) -> list[float]:
        return [_parse_rating(_call_hook("llm", self._llm, prompt)) for prompt in prompts]


def utility_of(cues: Mapping[str, float], weights: Mapping[str, float]) -> float:
    return logistic(sum(weight * cues[cue] for cue, weight in weights.items()))


def logistic(x: float) -> float:
    return 0.5 + 0.5 * math.tanh(x / 2)


class ConfidenceExtractor:
    """How well earlier turns support this one: the best ROUGE-L F1."""

    def score(self, memory: _Memory, conversation_history: Sequence[_Memory] = ()) -> float:
        text = _text_of(memory)
        earlier = conversation_history
        if isinstance(earlier, _Corpus):  # an engine's may be large, so try only the nearest
            earlier = [other for _, other in earlier.nearest(_terms(text))]
        words = _words(text)
        if not words:
            return 0.0
        return max((_rouge_l(words, _words(_text_of(other))) for other in earlier), default=0.0)


class NoveltyExtractor:
    """1 minus the greatest cosine similarity to what is held, by words or by embeddings."""

    def __init__(
        self, embed: Callable[[list[str]], Any] | None = None, *, cache_size: int = 4096
    ) -> None:
        self._embed = check_function("embed", embed)
        self._cache = _Cache(cache_size)

    def score(self, memory: _Memory, existing_memories: Sequence[_Memory] = ()) -> float:
        text = _text_of(memory)
        held = _Corpus.of("existing_memories", existing_memories)
        if self._embed is not None and held:
            embed = partial(unit_vectors, self._embed)
            new, *old = self._cache.fetch([text, *map(_text_of, held)], embed)
            if any(len(vector) != len(new) for vector in old):
                raise ScoringError("the embed hook gave vectors of different lengths")
            similarity = max(sum(map(operator.mul, new, vector)) for vector in old)
        else:
            similarity = max((cosine for cosine, _ in held.nearest(_terms(text))), default=0)
        return min(1.0, max(0.0, 1.0 - similarity))


def unit_vectors(embed: Callable[[list[str]], Any], texts: list[str]) -> list[list[float]]:
    """Embed texts with the caller's hook, and normalise each vector to length 1."""
    rows = _call_hook("embed", lambda batch: [[*map(float, row)] for row in embed(batch)], texts)
    norms = [math.hypot(*row) for row in rows]
    if len(rows) != len(texts) or not all(0 < norm < math.inf for norm in norms):
        raise ScoringError("the embed hook must give one finite, non-zero vector for each text")
    return [[x / norm for x in row] for row, norm in zip(rows, norms)]


class RecencyExtractor:
    """exp(-decay_rate * hours) from the turn's timestamp to `current_time`; 1 without both."""

    def __init__(self, decay_rate: float = 0.01) -> None:
        self.decay_rate = check_number("decay_rate", decay_rate, "[0, inf)")

    def score(self, memory: _Memory, current_time: str | datetime | None = None) -> float:
        then = moment("timestamp", getattr(memory, "timestamp", None))
        now = moment("current_time", current_time)
        if then is None or now is None:
            return 1.0
        return math.exp(-self.decay_rate * max(0.0, (now - then).total_seconds() / 3600))


class TypePriorExtractor:
    """Preference, identity or standing rule 0.9; fact 0.7; plan 0.5; temporary or none 0.2."""

    def score(self, memory: _Memory) -> float:
        text = _text_of(memory)
        lower = text.lower()
        if _LOG_OPENING.match(text):
            return 0.2
        kinds = (_OBLIGATION, _PREFERENCE, _IDENTITY)
        if any(kind.search(lower) for kind in kinds) or _rules_in(text):
            return 0.9
        if _DECISION.search(lower):
            return 0.7
        if _MACHINE.search(text) or _PROGRESS.search(lower) or _TEMPORARY.search(lower):
            return 0.2
        if _PLAN.search(lower):
            return 0.5
        return 0.7 if _FACT.search(lower) else 0.2


# ---- Calling the `llm` and `embed` hooks ---------------------------------------------------------


_PROMPT = """An assistant can remember only part of a long conversation. Standing rules, decisions,
preferences and facts about people or systems are worth remembering. Greetings, small talk, logs
and progress reports are not.

Earlier:
{history}

Message:
{text}

How useful is the message to remember, from 0 to 10? Answer with the number only."""
_NUMBER = r"(?<![\w.])(-?\d+(?:\.\d+)?)"


def _parse_rating(reply: Any) -> float:
    """Parse "7", "7/10", "Score: 7" or '{"score": 7}' into 0.7. Raise if it is ambiguous."""
    text = reply.rpartition("</think>")[2].lower() if isinstance(reply, str) else ""
    if "<think>" in text:  # the reply was cut off during its reasoning
        text = ""
    text = re.sub(r"\b[01] ?(?:to|-|–) ?10\b", "", text)  # an echo of the scale
    ratios = re.findall(rf"{_NUMBER}\s*(?:/|out of)\s*(5|10|100)\b", text)
    ratings = {float(number) / int(scale) for number, scale in ratios}
    if not ratios:
        labelled = rf"(?:score|rating|utility|answer)(?:\W{{1,6}}?| is | of ){_NUMBER}"
        numbers = re.findall(labelled, text) or re.findall(_NUMBER, text)
        ratings = {float(number) / 10 for number in numbers}
    if len(ratings) == 1:
        rating = ratings.pop()
        is_ambiguous = not ratios and 0 < rating < 0.1  # "0.8" may mean 8 out of 10
        if 0 <= rating <= 1 and not is_ambiguous:
            return rating
    raise ScoringError(f"the llm's reply holds no single rating from 0 to 10: {reply!r:.200}")


def _call_hook(name: str, hook: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return hook(argument)
    except Exception as error:
        raise ScoringError(f"the {name} hook failed: {error!r}") from error


class _Cache:
    """An LRU cache, keyed by a hash of the text so that it retains no forgotten text."""

    def __init__(self, size: int) -> None:
        self._size = check_integer("cache_size", size, 0)
        self._values: dict[bytes, Any] = {}

    def fetch(self, texts: list[str], compute: Callable[[list[str]], list[Any]]) -> list[Any]:
        """Return a value for each text, computing all the misses in one batch."""
        keys = [hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest() for text in texts]
        found = {key: self._values.get(key) for key in keys}
        missing = {key: text for key, text in zip(keys, texts) if found[key] is None}
        if missing:
            found.update(zip(missing, compute(list(missing.values()))))
        # Copy on write, so that engines on several threads can share a scorer without a lock.
        merged = {key: value for key, value in self._values.items() if key not in found} | found
        excess = max(0, len(merged) - self._size)
        self._values = dict(islice(merged.items(), excess, None))
        return [found[key] for key in keys]


# ---- The utility model's cues --------------------------------------------------------------------


class _TextProfile:
    """The properties of a text that follow from its wording alone."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.lower = text.lower()
        self.sentences = sentence_texts(self.lower.strip())
        self.words: list[str] = []
        self.stated_words: list[str] = []  # from the statements that do not mention the listener
        self.own_words: list[str] = []  # from those of them that mention the speaker
        for sentence in self.sentences:
            words = _words(sentence)
            self.words += words
            if not sentence.endswith(("?", "？")) and _SECOND_PERSON.isdisjoint(words):
                self.stated_words += words
                if not _FIRST_PERSON.isdisjoint(words):
                    self.own_words += words
        self.distinct = set(self.words)
        self.small_talk = len(self.distinct & _SMALL_TALK)
        self.content_words = len(self.distinct - _COMMON_WORDS)
        self.is_question = is_question(text)
        self.is_calm = "!" not in text
        self.is_impersonal = _FIRST_PERSON.isdisjoint(self.distinct) and _SECOND_PERSON.isdisjoint(
            self.distinct
        )
        self.is_progress = bool(_PROGRESS.search(self.lower))
        self.machine_signs = self._count_machine_signs()
        self.is_rule_or_decision = self.is_personal = False
        if _LOG_OPENING.match(text):
            self.machine_signs += 2
        elif not self.is_question:
            cue = _OBLIGATION.search(self.lower) or _DECISION.search(self.lower)
            self.is_rule_or_decision = bool(cue or _rules_in(text))
            self.is_personal = bool(_PREFERENCE.search(self.lower) or _IDENTITY.search(self.lower))
        self.is_lasting = self.is_rule_or_decision or self.is_personal

    def _count_machine_signs(self) -> int:
        """Count the signs that a program wrote the text."""
        signs = len(_MACHINE.findall(self.text))
        if not self.is_impersonal:
            return signs
        status_words = len(self.distinct & _STATUS)
        is_prose = self.text.endswith(".") and sum(word in _STOP_WORDS for word in self.words) >= 3
        if is_prose and status_words:
            status_words -= 1  # prose may have one
        if len(_FIGURE.findall(self.text)) >= max(3, len(self.words) / 4):
            signs += 1
        return signs + status_words

    def is_noise(self) -> bool:
        """Return whether it is a log line or a progress report."""
        if self.is_lasting:
            return False
        has_sign = self.machine_signs > 0 or self.is_progress
        return self.machine_signs > 1 or (has_sign and len(self.own_words) < 12)

    def is_brief_statement(self) -> bool:
        if self.machine_signs or self.is_progress or self.is_question or self.small_talk:
            return False
        return self.is_calm and len(self.words) <= 25 and len(self.sentences) <= 2

    def is_specific(self) -> bool:
        """Return whether it has a number or a name, or is a statement and not just a reaction."""
        if _VAGUE.search(self.lower) or _TEMPORARY.search(self.lower):
            return False
        if _HAS_NAME_OR_NUMBER(self.text):
            return self.content_words >= 2
        if self.content_words < 3:
            return False
        return not (_IS_REACTION(self.lower) or _FEELING.search(self.lower))

    def is_foreign_statement(self) -> bool:
        if self.is_question or self.small_talk or self.content_words < 3:
            return False
        return not _is_english(self.lower) and bool(_FOREIGN_LETTER.search(self.lower))


def cues_of(memory: _Memory, history: _Corpus) -> dict[str, float]:
    """Return the inputs of the utility model, named as in `CUE_WEIGHTS`."""
    profile = _TextProfile(_text_of(memory))
    is_noise = profile.is_noise()
    is_brief = profile.is_brief_statement()
    is_plain = is_brief and profile.is_specific()
    facts = _fact_cues(profile, history)
    terms = tuple(word for word in profile.words if word not in _STOP_WORDS)
    is_repeat = history.held.has_duplicate(memory, terms)
    if profile.is_lasting and not is_repeat and history.held.with_same_terms(terms):
        facts["new_share"] = 1.0  # the terms are old, but it says something else with them
    if is_noise:  # a log line is full of digits and new words, and none counts in its favour
        facts = dict.fromkeys(facts, 0)
    return {
        "bias": 1.0,
        **facts,
        "held_so_far": math.log1p(min(len(history), 200)),
        "question": profile.is_question,
        "any_question": "?" in profile.text,
        "parting": bool(_PARTING.search(profile.lower)),
        "addressed": bool(_ADDRESSED.search(profile.text)),
        "small_talk": math.log1p(profile.small_talk),
        "empty": profile.content_words < 2 and not profile.is_personal,
        "rule": profile.is_rule_or_decision and profile.is_calm,
        "personal": profile.is_personal,
        "short_fact": profile.is_lasting and (len(profile.sentences) == 1 or is_brief),
        "plain": is_plain,
        "impersonal": is_plain and profile.is_impersonal,
        "temporary": len(profile.words) <= 15 and bool(_TEMPORARY.search(profile.lower)),
        "foreign": not is_noise and profile.is_foreign_statement(),
        "log_or_progress": is_noise,
        "repeat": is_repeat,
    }


def _fact_cues(profile: _TextProfile, history: _Corpus) -> dict[str, float]:
    """Return the cues that a turn states a new fact. Most counts enter as ln(1 + n)."""
    log = math.log1p
    text = profile.text
    stated = profile.stated_words
    own = profile.own_words
    terms = profile.distinct - _STOP_WORDS
    new_terms = [term for term in terms if not history.frequency(term)]
    names = {name.lower() for name in _NAME.findall(text)}
    rarities = [1 / (1 + history.frequency(word)) for word in set(stated) - _STOP_WORDS]
    past_verbs = [
        word for word in own if word in _IRREGULAR_PAST or (len(word) > 4 and word.endswith("ed"))
    ]
    return {
        "rarity": log(math.fsum(rarities)),
        "new_words": log(len(new_terms)),
        "names": log(len(names)),
        "new_names": log(sum(history.frequency(name) < 3 for name in names)),
        "time_words": min(2, len(profile.distinct & _TIME)),
        "past_words": min(2, len(profile.distinct & _PAST)),
        "digits": any(map(str.isdigit, text)),
        "quotation": '"' in text or "“" in text,
        "articles": log(stated.count("a") + stated.count("an")),
        "listing": log(text.count(",") + profile.words.count("and")),
        "own_story": log(len(own)),
        "own_deeds": log(len(past_verbs)),
        "my": "my" in profile.distinct,
        "news": bool(_NEWS.search(profile.lower)),
        "new_share": len(new_terms) / max(1, len(terms)),
        "answers": history.asked == 2,
        "answers_at_length": log(len(stated)) if history.asked else 0,
        "answers_about_self": log(len(own)) if history.asked else 0,
        "answers_only": bool(history.asked) and "?" not in text,
    }


# ---- Words, similarity and duplicates ------------------------------------------------------------


_READ_LIMIT = 1200  # the characters that are analysed; it bounds the cost of a huge text
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts written without spaces
_WORD = rf"[{_UNSPACED}]{{1,2}}|(?:[^\W{_UNSPACED}]|[\u0900-\u0dff])+(?:['.]\w+)*"
_ASCII_WORD = re.compile(r"\w+(?:['.]\w+)*", re.ASCII)  # `_WORD` for ASCII text, and much faster


def _whole_text(memory: _Memory) -> str:
    if isinstance(memory, ConversationTurn):
        return memory.text
    if isinstance(memory, MemoryItem):
        return memory.content
    if not isinstance(memory, str):
        raise TypeError(f"a memory must be a text, a turn or an item, not {type(memory).__name__}")
    return memory


def _text_of(memory: _Memory) -> str:
    """Return the start of the text, with straight apostrophes, for analysis."""
    return _whole_text(memory)[:_READ_LIMIT].replace("\u2019", "'")


def _words(text: str) -> list[str]:
    return re.findall(_ASCII_WORD if text.isascii() else _WORD, text.lower())


def _terms(text: str) -> tuple[str, ...]:
    return tuple(word for word in _words(text) if word not in _STOP_WORDS)


def _rouge_l(a: Sequence[str], b: Sequence[str]) -> float:
    """Return ROUGE-L F1, by the bit-parallel algorithm for the longest common subsequence."""
    positions: dict[str, int] = {}  # for each word, a bitmask of where it occurs in `a`
    for i, word in enumerate(a):
        positions[word] = positions.get(word, 0) | 1 << i
    row = all_ones = (1 << len(a)) - 1
    for word in b:
        matched = row & positions.get(word, 0)
        row = ((row + matched) | (row - matched)) & all_ones
    common = len(a) - row.bit_count()
    return 2 * common / (len(a) + len(b))


_Match = tuple[float, _Memory]  # a cosine similarity, and the memory that has it


class _Corpus(Sequence[Any]):
    """A sequence of memories with an inverted index of their terms."""

    def __init__(self, memories: Iterable[tuple[Any, _Memory]] = ()) -> None:
        self.asked = 0  # the `_question_level` of the turn before the candidate
        self.held = self  # the corpus in which to look for duplicates
        # For each key: the memory, its terms, and the number of distinct terms.
        self._entries: dict[Any, tuple[_Memory, tuple[str, ...], int]] = {}
        self._postings: dict[Sequence[str], dict[Any, None]] = {}  # ordered sets of keys
        self._last_query: tuple[tuple[str, ...], list[_Match]] | None = None  # and its result
        for key, memory in memories:
            self.add(key, memory)

    @staticmethod
    def of(name: str, memories: Sequence[_Memory]) -> _Corpus:
        """Index the argument called `name`, unless it is a corpus already."""
        if isinstance(memories, _Corpus):
            return memories
        if isinstance(memories, str) or not isinstance(memories, Iterable):
            raise TypeError(f"{name} must be a list, not {type(memories).__name__}")
        corpus = _Corpus(enumerate(memories))
        if corpus:
            corpus.asked = _question_level(corpus[-1])
        return corpus

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[_Memory]:
        return (entry[0] for entry in self._entries.values())

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def add(self, key: Any, memory: _Memory) -> None:
        terms = _terms(_text_of(memory))
        self._entries[key] = (memory, terms, len(set(terms)))
        self._last_query = None
        for term in {terms, *terms}:  # the whole tuple too, so an exact duplicate is always found
            self._postings.setdefault(term, {})[key] = None

    def remove(self, key: Any) -> None:
        _, terms, _ = self._entries.pop(key)
        self._last_query = None
        for term in {terms, *terms}:
            del self._postings[term][key]
            if not self._postings[term]:
                del self._postings[term]

    def frequency(self, term: str) -> int:
        """Return the term's document frequency."""
        return len(self._postings.get(term, ()))

    def nearest(self, terms: tuple[str, ...]) -> list[_Match]:
        """Return the approximate nearest neighbours, best first. Three features ask in a row."""
        if self._last_query is None or self._last_query[0] != terms:
            self._last_query = (terms, self._search(terms))
        return self._last_query[1]

    def _search(self, terms: tuple[str, ...]) -> list[_Match]:
        """Score only the newest exact match, and the newest postings of the rarest terms."""
        query = set(terms)
        rarest = sorted((self.frequency(term), term) for term in query if term in self._postings)
        keys = list(islice(reversed(self._postings.get(terms, {})), 1))
        for _, term in rarest[:6]:
            keys += islice(reversed(self._postings[term]), 4)
        matches = []
        for key in dict.fromkeys(keys):
            memory, other_terms, size = self._entries[key]
            shared = len(query.intersection(other_terms))
            cosine = shared / math.sqrt(len(query) * size) if size else 1
            matches.append((cosine, memory))
        return sorted(matches, key=operator.itemgetter(0), reverse=True)[:3]

    def with_same_terms(self, terms: tuple[str, ...]) -> list[_Memory]:
        return [other for cosine, other in self.nearest(terms) if cosine > 0.99]

    def has_duplicate(self, memory: _Memory, terms: tuple[str, ...]) -> bool:
        """Compare the wording as well as the terms: a sign or a stop word can reverse a meaning."""
        candidates = self.with_same_terms(terms)
        return bool(candidates) and _normalised_words(memory) in map(_normalised_words, candidates)


def _normalised_words(memory: _Memory) -> list[str]:
    """Return the words without case, punctuation, "the", "please" or a lead-in such as "Again"."""
    text = _whole_text(memory).lower()
    text = re.sub(r"^(?:again|reminder|remember|as i (?:said|mentioned))\W+", "", text)
    return re.sub(r"[.,:;!。！，]+(?!\S)|\b(?:the|please)\b", " ", text).split()


_QUESTION_MARKS = ("?", "？", "؟")
_TAIL_CHARS = 300


def is_question(text: str) -> bool:
    """Return whether the text ends with a question mark."""
    return text[-_TAIL_CHARS:].rstrip().endswith(_QUESTION_MARKS)


def has_question(text: str) -> bool:
    """Return whether the text has a question mark near its end."""
    return any(mark in text[-_TAIL_CHARS:] for mark in _QUESTION_MARKS)


def _question_level(memory: _Memory) -> int:
    """Return 2 for a question, 1 for a text that has one, or else 0. Saved states hold this."""
    text = _whole_text(memory)
    if is_question(text):
        return 2
    return 1 if has_question(text) else 0


def moment(name: str, value: Any) -> datetime | None:
    """Parse a datetime or an ISO 8601 string. A time with no zone is taken as UTC."""
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value.replace("Z", "+00:00"))
        except ValueError:
            raise ValueError(f"{name} must be an ISO 8601 time, not {value!r}") from None
    if isinstance(value, datetime):
        return value if value.tzinfo else value.replace(tzinfo=timezone.utc)
    if value is not None:
        raise TypeError(f"{name} must be a datetime or an ISO 8601 string, not {value!r}")
    return None


# ---- Sentences, rules and revisions, which `fit` and `UserMemory` use too ------------------------


def stripped_span(text: str, start: int, end: int) -> tuple[int, int]:
    piece = text[start:end]
    return end - len(piece.lstrip()), start + len(piece.rstrip())


def sentences(text: str, start: int = 0, end: int = 60_000) -> list[tuple[int, int]]:
    """Return the spans of the sentences in text[start:end]. A line break also ends a sentence."""
    ends = [match.end() for match in _SENTENCE_END.finditer(text, start, end)]
    bounds = pairwise([start, *ends, min(end, len(text))])
    spans = (stripped_span(text, low, high) for low, high in bounds)
    return [(low, high) for low, high in spans if low < high]


def sentence_texts(text: str) -> list[str]:
    return [text[start:end] for start, end in sentences(text)] or [""]


def is_rule(sentence: str) -> bool:
    """Return whether a sentence clearly states a standing rule, a ban or a safety fact."""
    text = _text_of(sentence)
    if is_question(text) or _LOG_OPENING.match(text):
        return False
    lower = text.lower().lstrip(_BULLETS)
    return bool(_ENGLISH_RULE.search(lower)) or is_foreign_rule(lower)


def _is_english(lower: str) -> bool:
    return bool(re.search(r"\b(?:the|and|you|that|with|this)\b", lower))


def is_foreign_rule(text: str) -> bool:
    """Detect a rule in another language, by only the surest wordings, such as "always"."""
    lower = text.lower()
    if not _is_english(lower) and _SPACED_RULE.search(lower):
        return True
    return not text.isascii() and bool(_UNSPACED_RULE.search(text))


def rule_strength(sentence: str) -> float:
    """Return the confidence, from 0 to 1, that a sentence is a rule. Each doubt costs 0.1."""
    if not is_rule(sentence):
        return 0.0
    lower = _text_of(sentence).lower().strip().lstrip(_BULLETS)
    if _SAFETY_RULE.search(lower):
        return 1.0
    is_sure = _SURE_RULE.search(lower) or not _ENGLISH_RULE.search(lower)
    words = set(_words(lower))
    doubts = (
        not is_sure,
        not is_sure and "must" in words,  # guesses and error messages say "must" too
        len(lower) > 100,
        _IS_PLAYFUL(lower) or words & _SMALL_TALK,
        _FEELING.search(lower) or _IS_REACTION(lower),
        words & _PRONOUNS or len(words - _COMMON_WORDS - _RULE_WORDS) < 2,
    )
    return 0.9 - 0.1 * sum(map(bool, doubts))


@lru_cache(maxsize=2)  # `admit`, `lifetime` and `_enqueue` each call it for the same text
def _rules_in(text: str) -> str:
    """Return the sentences of the text that are rules, joined by spaces."""
    return " ".join(filter(is_rule, sentence_texts(text)))


def is_correction(text: str, plainly: bool = False) -> bool:
    """Return whether the text retracts something. With `plainly`, only sure cues count."""
    lower = text.lower()
    if _PLAIN_CORRECTION.search(lower):
        return True
    return not plainly and bool(_LIKELY_CORRECTION.search(lower))


def reports_change(text: str, plainly: bool = False) -> bool:
    """Return whether the text reports a change. With `plainly`, only sure cues count."""
    lower = text.lower()
    if _PLAIN_CHANGE.search(lower):
        return True
    return not plainly and bool(_LIKELY_CHANGE.search(lower))


def has_revision_cue(text: str) -> bool:
    """Return whether the text's wording suggests that it revises an earlier statement."""
    return is_correction(text) or reports_change(text)


# ==== 4. The cue tables ===========================================================================


class _Phrases:
    """A regex for whole words in lower-cased text. Line breaks and their indents are ignored."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern

    @cached_property
    def search(self) -> Callable[[str], re.Match[str] | None]:
        """Compile on first use: compiling every pattern would double the import time."""
        return re.compile(r"\b(?:" + re.sub(r"\n\s*", "", self._pattern) + r")\b").search


def _word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_STOP_WORDS = _word_set(
    """a an the and or but so if as of in on at to for from with by is are was were be been am
    do does did it it's its this that that's there i i'm i've me my we our us you your have has
    had just really very also again please remember reminder said mentioned"""
)


# ---- Standing rules ------------------------------------------------------------------------------


_BULLETS = " \t-*•–"
_LOG_OPENING = re.compile(  # a level, a time, an exception, a place in a file, or data
    r"\W{0,3}(?:(?:TRACE|DEBUG|INFO|NOTICE|WARN(?:ING)?|ERROR|FATAL|CRITICAL|(?:PASS|FAIL)(?:ED)?)\b"
    r"|(?i:trace|debug|info|warn|warning|error|fatal|panic)[:\]\[]|[\w.]+(?:Error|Exception):"
    r"|.{0,12}\d\d:\d\d:\d\d|[\w./-]+\.\w+[:(]\d|\d+:\d+ {2}|\w+=\S+ \w+=)"
    r'|\s*(?:\{|\[[\d{\["]|\[[\w -]*\d\]|\$ |==)'
)
_IMPERATIVE_START = (  # where an imperative can start: at the start of a sentence or of a clause
    r"(?:^\W*(?:(?:and|but|also|ok|remember|please),? )*(?:c(?:an|ould) you (?=always|never))?"
    r"|[,;:] (?:and |but )?(?:please )?)"
)
# The start of a sentence, after any filler words; and the verbs with which instructions begin.
_START = r"^\W*(?:(?:actually|also|and|no|ok|please|remember(?: that)?),? )*"
_VERB = """(?:run|check|back up|ask|confirm|verify|include|add|write|send|put|store|keep|cite|quote
    |log|format|round|convert|test|review|sign|cc|copy|translate|show|give|list|explain|treat|pin
    |escalate|encrypt|book|schedule|address|refer|limit|get|warn|notify|tell|state|flag|mark|name
    |prefix|wrap|end|start|indent|assume|commit|deploy|push|order|spell|redact|validate|return
    |contact|email|say|fix)"""
_ENGLISH_RULES = {
    "always, never and don't": rf"""{_IMPERATIVE_START}(?:(?:always|never)
        (?! (?:mind|give (?:up|in)|forget|let|been|there|here|happy|good|great|love|had|thought
        |seen|\w+ing|\w+[^e]ed|an?|the|so|on|in|glad|nice|fun|ready|stop|too|knew|got|felt|saw|say
        |done|heard|up|by|underestimate|remember|believe)\b)
        |(?:don't|do not)(?! (?:worry|forget|let|be|get|give|hesitate|quit|stop|know|think|you|have
        |mind|want|see|remember|lose|doubt|feel|miss|ever (?:give|quit|forget))\b)
        |avoid|only use|use only|stop \w+ing|no \w+,? please|address me as)""",
    "a standing instruction": rf"""{_START}(?![^!]*!)(?:make sure|be sure|ensure
        |only {_VERB}|refrain from|hands off|default to|stay (?:out of|away from)|steer clear
        |by default|(?:if|when|whenever|before|unless|(?:every|each|any) ?time)(?: \S+){{1,10}},
        (?: please)? (?!keep|get)(?:{_VERB}|use|stop)|treat(?: \S+){{1,8}} as
        |{_VERB}(?: \S+){{0,10}} (?:each|every(?! step)|whenever|before|prior to|by default|only
        |unless|(?:in|on|for|to|with) (?:all|any)|(?:in|as) (?:utc|iso|metric|json|markdown)))
        |{_START}(?:use|(?:i )?prefer|i'd (?:rather|prefer) you|stick (?:to|with)(?! it)
        |call me(?! (?:if|when|any\w+|later|back))
        |(?:ask|check with|tell) (?:me |us )?(?:first|before)
        |(?:answer|reply|respond|write)(?: \w+){{0,3}} (?:in|only|using)(?! (?:a|the|your|my) )
        |keep(?: \w+){{1,3}} (?:under|below|short|brief|concise|private|confidential|pinned)
        |keep(?: \w+){{1,3}} out of|leave(?: \S+){{1,4}} (?:alone|untouched)
        |(?!no,|nope|nah|yes|yeah|well)[\w-]+, not \w+)
        |from now on|going forward|at all times""",
    "a duty": rf"""(?<!it )(?<!that )(?<!this )(?<!you )(?<!they )(?<!a )(?<!i )(?<=\w )must
        (?![^!]*!| have| feel|'ve|-| be (?:so|really|such|very|quite|an?|great|\w+ing)\b)
        |must (?:not|never|always|only)|should (?:always|never)|mandatory
        |you (?:must|have to) (?:ask|check|use|run)|(?:essential|critical|vital) that
        |{_START}(?:all|every)(?! you)(?: [\w-]+){{1,3}} (?:should|needs?|requires?|ha(?:s|ve) to)
        |(?:has|have|needs?) to be (?:approved|reviewed|signed|encrypted|tested)
        |everything (?:has|needs) to|(?:needs?|requires?)(?: [\w']+){{0,3}} (?:approval|sign.off)
        |we (?:only|never|always|don't|do not) (?:use|support|accept|allow|ship|deploy|store|share)
        |(?:our|the|company|team) (?:policy|rule|convention) is|a hard (?:limit|requirement)""",
    "a ban": rf"""mustn't|under no circumstances|not allowed|forbidden|prohibited|off.limits
        |(?:is|are) (?:banned|not permitted|not to be|read.only)|nowhere else
        |(?<!i )(?<!you )(?<!we )(?<!it )(?:should(?: not|n't)(?! i)|may not|can(?:no|')t exceed)
        |without (?:asking|checking|telling|(?:\w+ )?(?:approval|permission))
        |you(?:'re| are) not to|can(?:no|')t \w+ (?:more|less) than|(?:don't|do not) want any
        |{_START}(?:(?:only|nobody|no one)(?: [\w-]+){{0,4}} (?:may|can|(?:is|are) allowed)
        |we never (?!\w+ed\b|had|got|went|know)\w+|no (?!worries|problem|way|idea|need|doubt|one)
        \w+(?: \w+){{0,2}},? (?:before|after|allowed|without|on|in|during|ever))""",
    "a matter of safety": r"""(?<!not )allergic to|(?:has|have) an?(?: \w+){1,2} allergy
        |(?:lactose|gluten).intolerant|(?:i|we) (?:can't|cannot|don't|do not|never) (?:eat|drink)
        |keeps? (?:kosher|halal)|wheelchair|anaphyla\w+|epi.?pen|blood thinners|dangerous for me
        |(?:am|i'm|is) (?:an? )?(?:diabetic|epileptic|co?eliac|deaf|colou?r.?blind|vegan)
        |i(?:'m| am) (?:an? )?(?:vegetarian|(?:\w+ \w+ )?pregnant)
        |makes? (?:me|him|her) (?:sick|ill)
        |(?:i take|i(?:'?m| am) (?:on|taking)|put me on) (?:warfarin|insulin|metformin|lithium
        |statins|aspirin|sertraline|(?:levo)?thyroxine|chemo\w*|antibiotics|antidepressants
        |steroids|medication
        |\d+ ?(?:mg|mcg|units)|[a-z]{5,}(?<!s|y),? (?:\d+ ?(?:mg|mcg|units)|daily|weekly|nightly
        |(?:once|twice|\w+ times) (?:a|per|daily)|(?:every|each) (?:day|morning|night|evening)))
        |(?:has|have) (?:a pacemaker|epilepsy|asthma|diabetes|co?eliac)|type \d diabet\w+
        |i(?: was| got|'ve been| have been)(?: \w+)? diagnosed with
        |i (?:can't|cannot) take(?! it| th| any ?more)""",
}
_ENGLISH_RULE = _Phrases("|".join(_ENGLISH_RULES.values()))
# "Always" and "never" count near the start of a sentence, and not in a story about the speaker.
_LEAD = r"^\W*(?:(?:por favor|bitte|per favore|пожалуйста|proszę|lütfen|tolong),? )?"
_SPACED_RULES = {  # other languages that put spaces between words
    "Spanish, Portuguese": rf"""{_LEAD}(?!(?:yo|eu|me|el[ea]?|ella|como|casi|quase) )(?:\w+ )?
        (?:nunca|jamás|siempre|sempre)
        (?! (?:me|he|has?|había|fui|fue|foi|es|é|hay|que|tive|vi|\w+(?:[éí]|ei|ba|ía))\b)
        |{_LEAD}no (?:me )?(?:us|toqu|env[ií]|borr|modifiqu|cambi|llam|despliegu|mencion|elimin)es
        |{_LEAD}não (?:use|toque|envie|apague|altere|mude|faça|mexa|ligue)
        |s[oó]lo (?:usa|usamos|utiliza\w*)|só (?:use|usamos)|a partir de (?:ahora|agora)
        |pro(?:h)?ibido|obligatorio|obrigatório|al[eé]rgic[oa]s?|alergia|no debes|não deve
        |não pode comer""",
    "French": rf"""{_LEAD}(?!j[e']|on |il |elle |c'|ça )(?:[\w'-]+ ){{0,3}}(?:jamais|toujours)
        |{_LEAD}(?:ne |n')(?:\w+ez pas|pas \w+)|désormais|dorénavant|interdite?|obligatoire
        |allergique|uniquement|n'utilisons que|il ne faut (?:pas|jamais)|anticoagulants?""",
    "German": rf"""{_LEAD}(?!(?:ich|das|es|er|sie|wie|schon|noch|habe|war\w*) )
        (?:\w+ ){{1,2}}(?:immer|nie|stets)|{_LEAD}(?:immer|nie|keine?)(?: \S+){{0,6}} \w+en\W*$
        |^bitte (?:immer|nie|keine?|nicht)|niemals|ab (?:sofort|jetzt)|auf keinen fall|verboten
        |(?:verwende|nutze|benutze)n? (?:sie )?(?:nur|ausschließlich|keine?)|allergisch|\w+allergie
        |(?:darf|darfst|dürfen)(?: \w+){{0,3}} (?:nie|nicht|nur)|ohne(?: \w+){{1,2}} zu fragen""",
    "Italian": rf"""{_LEAD}non \w+[aei]re|non (?!sono|ho|avevo|è)\w+ mai|vietato
        |d'ora in (?:poi|avanti)|allergic[oa]|celiac[oa]|(?:usa|usiamo) solo""",
    "Dutch, Swedish": rf"""{_LEAD}(?!(?:ik|jag|het|dat|det) )(?:\w+ )?(?:altijd|nooit|alltid|aldrig)
        |vanaf nu|voortaan|verboden|förbjudet|allergisk|gebruik(?:en)? alleen""",
    "Russian, Ukrainian": rf"""{_LEAD}(?!(?:я|мне|он|она|это|как) )(?:\w+ )?
        (?:никогда|всегда|ніколи|завжди)|{_LEAD}не (?!волнуй|переживай)\w+(?:ай|яй|уй|йте|ите)
        |нельзя|запрещено|заборонено|отныне|аллерги[яи]|алергія|использу\w+ только""",
    "Polish, Czech": rf"""{_LEAD}(?:\w+ )?(?:zawsze|nigdy|vždy|nikdy)(?!.*ł[ea]m\b)
        |nie wolno|od teraz|uczul\w+|alergi[ęi]|używa\w+ tylko""",
    "Turkish": r"""(?:asla|her zaman|daima)(?!.*[ıiuü]m\W*$)|bundan sonra|sormadan|yasak\w*
        |alerji\w*""",
    "Indonesian": rf"{_LEAD}(?:jangan(?! (?:khawatir|lupa))|selalu)|dilarang|alergi|mulai sekarang",
    "Vietnamese": rf"{_LEAD}(?:đừng(?! lo)|(?:hãy )?luôn|không bao giờ)|không được|dị ứng|từ giờ",
}
_SPACED_RULE = _Phrases("|".join(_SPACED_RULES.values()))
_UNSPACED_RULES = {  # in these scripts `\b` does not find the ends of words
    "Chinese": "不要(?!担心|紧)|请勿|切勿|不得(?!不|了)|不准|不许|必[须須]|[严嚴]禁|禁止"
    "|永[远遠]|始[终終]|[务務]必|只能|只用|只使用|一律|[过過]敏|总是用|从现在起|以后都",
    "Japanese": "必ず|絶対に|常に|ないで(?:ください|下さい|。|$)|ないこと|てはいけ"
    "|てはなら|アレルギー|のみを?使",
    "Korean": "절대|항상|반드시|(?<!걱정하)지 ?마(?:세요|십시오|라)?(?:[.!]|$)"
    "|앞으로는|금지|알레르기|만 사용",
    "Hindi": "हमेशा|कभी (?:भी )?(?:नहीं|मत|न )|(?<!चिंता) मत |एलर्जी",
    "Arabic, Persian": "دائم[اًا]|^لا ت(?!قلق)|ممنوع|يجب|حساسية|همیشه|هرگز|حساسیت",
    "Hebrew": "תמיד|לעולם|אסור|אלרגי",
    "Thai": "ห้าม|อย่า(?!ง)|เสมอ|แพ้(?:ยา|ถั่ว|อาหาร|กุ้ง)",
}
_UNSPACED_RULE = re.compile("|".join(_UNSPACED_RULES.values()))
_SURE_RULE = _Phrases(  # wordings that are rare in small talk
    rf"""{_START}(?:always|never|don't|do not|only|(?:all|every)(?: \S+){{1,3}} (?:must|should)
    |keep(?: \w+){{1,3}} (?:under|below|short|brief)|ask (?:me|us)|call me|address me
    |no \w+,? please)
    |from now on|going forward|at all times|must (?:not|never|always|only)|should (?:always|never)
    |we (?:only|never|always|don't|do not)|under no circumstances|not allowed|forbidden|off.limits
    |without asking|before (?:you|each|every|any)"""
)
_IS_PLAYFUL = re.compile(r"!|\.\.|[:;]-?[)(dp]|[\u2600-\u27bf\U0001f300-\U0001faff]").search
# A real rule names its subject, and does not point to it.
_PRONOUNS = _word_set("it that this them him her there one yourself u")
_SAFETY_RULE = _Phrases(_ENGLISH_RULES["a matter of safety"])
_RULE_WORDS = _word_set(
    """always never only must not no don't use now actually instead should longer
    anymore fine ok okay allowed scratch"""
)


# ---- Sentence ends, corrections and changes ------------------------------------------------------


_ABBREVIATIONS = r"\w [A-Z][a-z] Mrs Prof vs etc bzw ca approx incl".split()
_FULL_STOP = r"\.(?<!^\d\d\.)" + "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS)
_SENTENCE_END = re.compile(  # the lookahead only makes it faster
    rf"(?=[.!?。！？\n])(?:(?:{_FULL_STOP}|[!?])[*\"')]* |[。！？\n])", re.MULTILINE
)
_PLAIN_CORRECTION = _Phrases(
    """actually|instead|no longer|any ?more|(?:fine|ok|okay|allowed) now|scratch that|i meant
    |never ?mind|make that|forget (?:that|the)|switch to|correction|second thought|stattdessen
    |ya no|nicht mehr|больше не|\\w*(?:不对|改成|改为|算了)\\w*"""
)
_LIKELY_CORRECTION = _Phrases(
    r"""^\W*(?:\w+,? ){0,2}(?:(?<!t )wait|oops|sorry(?! to| for| about| you))|^no|i'd rather
    |forget (?:what|it)|changed? (?:of plan|my mind|that)|from (?:now|here) on|doch|mejor|plutôt"""
)
_PLAIN_CHANGE = _Phrases(
    """stop(?:ped)?|quit|started|left|moved|switch(?:ed)?|changed|sold|used to|gave up
    |(?:is|are) (?:fine|ok|okay)|these days|back to|no longer|any ?more"""
)
_LIKELY_CHANGE = _Phrases(
    """now|(?:switch|mov|chang|upgrad|migrat)(?:ed|ing)|(?:you|we) (?:can|may)|ahora|agora|jetzt
    |теперь"""
)


# ---- Cues for utility and for the type prior -----------------------------------------------------


_CLAUSE = r"(?:^|(?<=[.:;,!] )|(?<=\n)|(?<=please )|(?<=and )|(?<=but ))"
_OBLIGATION = _Phrases(  # weaker signs than those of `is_rule`: each is only one cue among many
    rf"""{_CLAUSE}(?:always|never(?! mind| give)|don't(?! worry| forget)|do not|only|use)
    |must(?! have| feel|'ve| be (?:so|really|such|very|an?|great|\w+ing)\b)|shall|make sure
    |(?:should|can|may) (?:always|never|only|not)|we (?:only|never|always|don't|do not|use)
    |required|requires?|policy|rules?|convention|no (?:more|later|longer) than|at most
    |(?:has|needs) to be|read.only"""
)
_DECISION = _Phrases(
    """decided|decision|agreed (?:to|on|that)|settled on|(?:go|going|stick|sticking) with|chose
    |we(?:'ll| will|'re| are) (?:use|using|keep|keeping|drop|dropping|moving)|let's (?:use|keep)
    |switch(?:ed|ing)? to|instead of|deadline|approved"""
)
_PREFERENCE = _Phrases(
    """prefers?|preferred|preference|favou?rite|i'd rather|allergic|allergy|can't stand
    |i (?:really |always |usually )?(?:like|love|enjoy|hate|dislike|don't like|don't eat|never)
    (?! (?:it|that|this|how|your?|the way)\\b)"""
)
_IDENTITY = _Phrases(
    r"""my name(?:'s| is)|call me|i(?:'m| am) (?:an? |from |based |\d|\w+(?:an|ic|ant|ist)\b)
    |i (?:live|work) (?:in|at|as)
    |i was born|(?:my|our)(?: [\w'-]+){1,3} (?:is|are)|(?:id|number|address|e-?mail|code) is"""
)
_PLAN = _Phrases(r"will|\w+'ll|going to|gonna|plan(?:s|ning)?|intend|want to|next (?:week|month)")
_TEMPORARY = _Phrases(
    "right now|at the moment|currently|for now|today|tonight|this (?:morning|afternoon|evening)"
)
_FACT = _Phrases(r"is|are|was|were|has|have|had|\w{3,}ed|went|got|made|took|uses|runs|lives")
_PROGRESS = _Phrases(  # an agent's or a program's report of work under way
    r"""^(?:(?:ok|okay|now|next|first|still|just|alright|great|i'm|i am),? )*
    (?:let me(?! know)|let's see|i'll (?:now |just |quickly |go )?
    (?:check|look|take|have a|run|try|start|read|open|get|pull|see)
    |(?:check|look|runn|load|read|work|search|fetch|download|upload|install|build|compil|process
    |wait|retry|scann|start|connect|sync|pull|try|writ|generat|index|analy[sz]|resolv|updat|open
    |deploy|pars|extract|sav|copy|apply|collect|verify|review|prepar|send|clon|restart|test)ing
    (?!(?: \w+){0,2} (?:is|are|was|has|should)\b))
    |(?:one|just a|give me a|wait a) (?:moment|minute|sec(?:ond)?)|hold on|hang on|bear with
    |please (?:wait|hold)|stand by|(?:almost|nearly|halfway) (?:done|there|finished|through)
    |in progress|eta|\d+ (?:of|out of) \d+|(?:step|epoch|attempt|batch) \d+|elapsed|remaining"""
)
_MACHINE = re.compile(  # signs of a program's output, anywhere in a text
    r"\b(?:TRACE|DEBUG|INFO|WARN(?:ING)?|ERR(?:OR)?|FATAL|PASS(?:ED)?|FAIL(?:ED|URE)?|SUCCESS\w*)\b"
    r"|\d\d:\d\d:\d\d|\b\w+=\S+ \w+=|\d/\d+(?![/\d])|\d ?(?:ms|[kKMG]i?B/s|it/s)\b|\d\.\d+ ?s\b"
    r"|[=#.*>█━-]{4}|^\s\s+\S|\S {3,}\S|\w(?:Error|Exception)\b|Traceback|\.[a-z]+:\d|\", line \d"
    r"|\b(?:GET|POST|PUT|DELETE) /|HTTP/\d|\b0x[0-9a-f]|\[\d+\]|(?:\.\.\.|…)\s*(?:done|ok)?$"
)
_FIGURE = re.compile(r"(?<![\w.-])\d(?:[\d.:/-]|[ ,](?=\d{3}))*")
_STATUS = _word_set(
    """failed passed skipped succeeded successfully completed complete finished exited started
    stopped closed connected disconnected received processed loaded compiled installed resolved
    retry retries timeout refused denied deprecated heartbeat bytes rows packages warnings
    errors error warning already unexpected invalid missing cached connection ms kb mb"""
)
_NEWS = _Phrases("i(?:'ve| have) been|started|called|named|here's|here is|this is")
_PARTING = _Phrases("bye|take care|see you|talk (?:soon|later)|keep it up|let me know|good luck")
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]+")
_ADDRESSED = re.compile(r", [A-Z][a-z]+[.!?,]")
_PAST = _word_set("yesterday last ago recently since just lately earlier")
_TIME = _word_set(
    """today tomorrow tonight next week weeks weekend month months year years day days night
    morning monday tuesday wednesday thursday friday saturday sunday january february march
    april june july august september october november december summer winter spring autumn"""
)
_FIRST_PERSON = _word_set("i i'm i've i'd i'll my me mine myself we we're we've our us we'll")
_SECOND_PERSON = _word_set("you your you're you've you'll yours")
_IRREGULAR_PAST = _word_set(
    "went got had took made saw met bought found began won lost gave came did was were ran"
)
_SMALL_TALK = _word_set(
    """hi hey hello thanks thank thx ty bye goodbye wow great awesome cool nice glad congrats
    sorry sure yeah yep yes yup nope ok okay alright agree totally sounds luck welcome amazing
    good fine perfect lol haha hmm oh ah cheers appreciate appreciated worries np gotcha
    understood noted sense interesting wonderful lovely hola gracias vale merci bonjour salut
    danke hallo ciao grazie obrigado obrigada спасибо привет хорошо 谢谢 你好 好的 あり こん شكرا"""
)
_IS_REACTION = re.compile(  # a remark on what was just said or shown, which says nothing alone
    r"\W*(?:(?:and|but|so|well|plus|also|nah|no|yea|oh|definitely|agreed),? )*"
    r"(?:it|its|that|this|they|these|those|there|here|he|she|let's|gonna|gotta|looks|sounds|seems"
    r"|feels|pretty|very|really|so|such|super|quite|kinda|what|how|same|just|can't wait|not)\b"
).match
_FEELING = _Phrases(
    r"""\w{3,}ful|\w{2,}ing(?=\W*$)|fun|cute|adorable|incredible|tough|hard|rough|sad|happy|crazy
    |weird|funny|sweet|special|important|true|excit\w+|inspir\w+|feel\w*|felt|really|definitely
    |super|so|such|always|a lot|lots"""
)
_VAGUE = _Phrases("some(?:thing|one|where|how|time)|stuff|things|maybe|hopefully|a (?:bit|little)")
_HAS_NAME_OR_NUMBER = re.compile(r"\d|\w[_/@.]\w|`|(?<=[a-z] )(?!I\b)[A-Z]").search
_NEGATION = _word_set("not no never don't doesn't can't cannot won't isn't aren't without stop")
_COMMON_WORDS = _STOP_WORDS | _FIRST_PERSON | _SECOND_PERSON | _NEGATION | _SMALL_TALK
_FOREIGN_LETTER = re.compile(r"[^\W\d_a-z]")


# ---- The fitted weights --------------------------------------------------------------------------


# Fitted on LoCoMo (Maharana et al., 2024) and the model-labelled data/agent_lines.jsonl.
# `python3 weight_optimizer.py --refit locomo10.json` rewrites this block.
CUE_WEIGHTS = {
    "bias": -4.57,
    "rarity": 0.12,
    "new_words": 0.41,
    "names": 0.78,
    "new_names": 0.77,
    "time_words": 0.61,
    "past_words": 0.34,
    "digits": 0.78,
    "quotation": 0.92,
    "articles": 0.29,
    "listing": 0.15,
    "own_story": 0.26,
    "own_deeds": 0.31,
    "my": 0.34,
    "news": 0.48,
    "new_share": 1.23,
    "answers": 0.45,
    "answers_at_length": 0.33,
    "answers_about_self": -0.38,
    "answers_only": 0.38,
    "held_so_far": 0.13,
    "question": -0.55,
    "any_question": 0.47,
    "parting": -0.41,
    "addressed": -0.36,
    "small_talk": -0.13,
    "empty": -1.35,
    "rule": 1.07,
    "personal": 0.59,
    "short_fact": 1.24,
    "plain": 0.46,
    "impersonal": 1.96,
    "temporary": -0.26,
    "foreign": 1.28,
    "log_or_progress": 0.48,
    "repeat": -3.45,
}
_WEIGHTS = (0.8, 0.1, 0.1, 0.0, 0.0)
_THRESHOLD = 0.34
# End of the fitted block.
_DEFAULTS = (  # every default that a saved state may name, with the current one last
    {"weights": [0.8, 0.1, 0.1, 0.0, 0.0], "threshold": 0.36},
    {"weights": list(_WEIGHTS), "threshold": _THRESHOLD},
)
