"""The tiers that keep the work in hand: the newest messages, and the text of files."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import memory_fit_tuning as tuning
from memory_fit_digest import Digest
from memory_fit_draft import Draft
from memory_fit_ghosts import Action
from memory_fit_history import History

__all__: list[str] = []  # for the library's own use


class _FileText(NamedTuple):
    nearness: float  # the group at which it counts as last seen
    group: int
    changes: list[int]  # the later groups that altered it


def keep_exchange(draft: Draft) -> None:
    """What the user's newest message answers."""
    history = draft.history
    k = history.spoken_before(history.last)
    is_answered = k >= 0 and history.groups[history.last].role == "user"
    if is_answered and draft.free > tuning.LEAST_RESULT:
        draft.show(k, history.digests[k].within(draft.free - tuning.LINE_TOKENS))


def keep_tail(draft: Draft) -> None:
    """The newest messages, with none left out. Oversized output fades before the rest."""
    for k in range(draft.history.last - 1, -1, -1):
        digest, tokens = draft.history.digests[k], math.inf
        is_output = not (digest.group.is_reply or digest.group.role == "user" or digest.holds_file)
        if is_output and digest.tokens > draft.tokens(tuning.OVERSIZED):
            tokens = draft.tokens(tuning.FADED)
        if not draft.show(k, digest.within(tokens)):
            return


def fill_tail(draft: Draft) -> None:
    """A longer tail, and an excerpt of the step before it."""
    keep_tail(draft)
    if (k := draft.tail - 1) >= 0 and draft.free > draft.tokens(tuning.FADED):
        draft.show(k, draft.history.digests[k].within(draft.free - tuning.LINE_TOKENS))


def keep_files(draft: Draft, within: float = math.inf) -> None:
    """The newest texts of the files being read or edited, each with the changes made to it."""
    digests, oldest = draft.history.digests, draft.history.last - within
    for _, k, changes in sorted(_file_texts(draft.history), reverse=True):
        if k > oldest:
            draft.add({j: digests[j].current for j in (*changes, k)})


def keep_hot_files(draft: Draft) -> None:
    keep_files(draft, within=tuning.HOT_GROUPS)


def _file_texts(history: History) -> Iterator[_FileText]:
    changes: defaultdict[str, list[tuple[int, Action]]] = defaultdict(list)
    touched: dict[str, int] = {}
    reads = set()
    for k, action in history.actions:
        intent = action.intent
        if k <= history.last - tuning.EDITED_LIFE:
            return
        if action.outcome.failed or not intent.files:
            continue
        later = [change for name in sorted(history.aliases(action)) for change in changes[name]]
        nearness = k + tuning.FILE_PULL * (touched.setdefault(intent.files[0], k) - k)
        is_in_hand = later or action.has_changed or nearness > history.last - tuning.READ_LIFE
        is_void = intent.head in reads or any(c.detail.edit.replaces_file for _, c in later)
        if is_in_hand and not is_void:
            altering = [j for j, c in later if c.detail.edit.alters(action.file_text)]
            yield _FileText(nearness + _bonus(history.digests[k], action), k, altering)
        if action.has_changed:
            for name in intent.files:
                changes[name].append((k, action))
        else:
            reads.add(intent.head)


def _bonus(digest: Digest, action: Action) -> float:
    """The model quotes its own edits more often than what it read, and a short one costs little."""
    return tuning.EDIT_BONUS / math.sqrt(digest.tokens + 50) if action.has_changed else 0
