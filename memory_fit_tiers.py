"""One compaction: the tiers, in the order of what matters most. docs/fit.md has the same table."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import memory_fit_tuning as tuning
from memory_fit_asked import Asked
from memory_fit_draft import Draft
from memory_fit_essentials import essentials
from memory_fit_history import History
from memory_fit_listing import list_values
from memory_fit_spine import (
    keep_approved_plan,
    keep_asked,
    keep_conclusions,
    keep_newest_words,
    keep_older_words,
    keep_plans_and_reports,
    keep_repeats,
    keep_rules,
    keep_tasks,
    keep_words_whole,
    list_changes,
    list_commands,
    list_details,
    list_earlier_changes,
    list_reads,
)
from memory_fit_tuning import Amount, share
from memory_fit_work import fill_tail, keep_exchange, keep_files, keep_hot_files, keep_tail

__all__: list[str] = []  # for the library's own use

THE_REST = share(1)


class Tier(NamedTuple):
    reason: str  # what `explain` says of the messages that it shows
    fill: Callable[[Draft], None]
    takes: Amount = THE_REST  # at most
    yields: bool = False  # whether it leaves the values their room


def tiers() -> list[Tier]:
    return [
        Tier("latest task", keep_tasks, tuning.TASKS),
        Tier("the user's words", keep_newest_words, tuning.WORDS),
        Tier("a change", list_changes, tuning.CHANGES),
        Tier("a plan, or cannot be fetched again", keep_plans_and_reports, tuning.KEPT),
        Tier("a standing rule", keep_rules, tuning.RULES),
        Tier("a command", list_commands, tuning.COMMANDS),
        Tier("asked about", keep_asked, tuning.ASKED, yields=True),
        Tier("an approved plan", keep_approved_plan, tuning.RESULT, yields=True),
        Tier("recent", keep_exchange, tuning.EXCHANGE, yields=True),
        Tier("recent", keep_tail, tuning.TAIL, yields=True),
        Tier("file in hand", keep_hot_files, tuning.HOT_FILES, yields=True),
        Tier("a change", list_details, tuning.DETAILS, yields=True),
        Tier("the user's words", keep_older_words, tuning.OLDER_WORDS, yields=True),
        Tier("the model's words", keep_conclusions, tuning.CONCLUSIONS, yields=True),
        Tier("file in hand", keep_files, yields=True),
        Tier("a value", list_values, tuning.VALUES),
        Tier("the user's words", keep_words_whole),
        Tier("a change", list_earlier_changes),
        Tier("the model's words", keep_conclusions),
        Tier("a read", list_reads, tuning.READS),
        Tier("the user's words", keep_repeats, tuning.REPEATS),
        Tier("recent", fill_tail),
    ]


def compact(history: History, max_tokens: int, limit: int, asked: Asked) -> Draft:
    """Choose what to show in `limit` tokens. Only what has to stay may take up to `max_tokens`."""
    draft = essentials(history, max_tokens, asked)
    if not draft.marks_gaps:  # with no room for a note, anything more could be misread
        return draft
    essential = len(draft.additions)
    for_values = min(draft.tokens(tuning.VALUES), tuning.VALUES_PER_CALL * len(history.actions))
    for tier in tiers():
        if tier.fill in (list_values, fill_tail):  # these fill up what the estimates left
            draft.measure()
        draft.reason = tier.reason
        most = limit - for_values if tier.yields else limit
        draft.ceiling = min(most, draft.used + draft.tokens(tier.takes))
        tier.fill(draft)
    while draft.measure() > limit and len(draft.additions) > essential:  # the estimates were low
        while draft.used > limit and len(draft.additions) > essential:
            draft.undo()
    return draft
