"""The tuned numbers of `fit`."""

from __future__ import annotations

import math

_all__: list[str] = []  # for the library's own use

# They were set by replaying the public logs of docs/results.md with one or a few of them changed,
# which `python3 tools/tune_fit.py` does. A share is of the room that the system and pinned messages
# leave. A pair moves from its first number to its second as the room grows: see `by_scale`.

# When to compact, and how far.
HEADROOM = (0.2, 0.45)  # the share left free. Providers do not cache short prompts
LEAST_HEADROOM = (0.05, 0.29)
WORDS_ALLOWANCE = (2.0, 0.3)  # taken from the headroom for each token of the user's words
TASK_ALLOWANCE = 0.2  # the first request counts for so much among those
WORDS_GROUPS = 500  # how far back they are counted
RESERVE_SHARE = 0.25  # what a compaction wants beside the newest message and the user's words
SPARE_SHARE = (0.0, 0.025)  # kept free for what a question asks about

# Large results.
WHOLE_SHARE = 0.7  # up to this size, one is shown whole when it arrives
FILE_SHARE, OUTPUT_SHARE = 0.35, 0.25  # what a larger one gets: a file's text, or anything else
OVERSIZED_SHARE, FADED_SHARE = 0.45, 0.06  # in the tail, one over the first shrinks to the second
NEVER_OVERSIZED_TOKENS = 1500

# The tiers, in their order.
REQUEST_SHARE = 0.4  # the current request, once the work on it is under way
TASK_SHARE = 0.25
KEEP_SHARE = 0.25  # skills, plans and the user's answers
RULES_SHARE = 0.05
WORDS_SHARE = 0.155  # the user's newest words, not counting how each request ended
CHANGES_SHARE, SHELL_CHANGES_SHARE = 0.3, 0.05
REPEATS_SHARE = (-0.05, 0.06)  # earlier changes to the same things; none while it is negative
ASKED_SHARE, MOST_ASKED_TOKENS = 0.7, 1500
STATEMENTS_SHARE = 0.02
EXCHANGE_SHARE = 0.2  # what the newest request answers
TAIL_SHARE = 0.12
VALUES_SHARE = (0.35, 0.33)  # in 1,000 tokens; then their room grows with the square root
VALUES_BEFORE_TAIL = (0.7, 0.5)  # how much of that room the tail and the hot files must leave
LEAST_VALUES_TOKENS = 60  # and how much the changes must
LESSER_SHARE = (0.0, 0.02)  # what the other files must leave for the lesser tiers
EXTRA_SHARE = 0.05  # for each of those
SUMMARY_SHARE, MOST_SUMMARY_TOKENS = 0.12, 2000

# Times, in groups. A value's stability is greatest if the user or a call gave it.
GIVEN, IDENTIFIER, RETURNED, MENTIONED, MOST_STABLE = 30.0, 25.0, 11.0, 8.0, 110.0
SLIGHTNESS = 5  # a tiny value or a clock time fades so many times faster
FADES_AT = 0.2  # the retention at a deadline
FILE_RECALL = 0.3  # touching a file brings its earlier texts and values so much nearer
WRITTEN = 20.0  # an edit of 150 tokens outlasts a read by so much, and a shorter one by more
HOT_GROUPS, HOT_TEXT_GROUPS = 4, 12  # a text is hot if its file's last touch, and it, are so new
HAND_GROUPS, READ_GROUPS = 240, 80  # how long it is in hand if edited, and if only read
REUSE_GROUPS = 30  # how many of the model's newest steps can recall a message

# Bounds on the work.
SHORT_REPLY_TOKENS = 45  # a note that quoted such a reply would take as much room
MOST_REVISERS = 6  # a message with more is not worth them
MOST_REPEATED = 12  # groups that a question brings back out of their place
MOST_RANKED = 200  # statements with no rule in them that admission scores
PATIENCE = 20  # a tier stops after so many candidates that did not fit


def by_scale(room: int, ends: tuple[float, float]) -> float:
    """The first number in up to 1,000 tokens, moving with the logarithm to the second at 32,000."""
    small, large = ends
    return small + (large - small) * min(1.0, math.log(max(1.0, room / 1000), 32))


def values_tokens(room: int) -> float:
    return by_scale(room, VALUES_SHARE) * min(room, math.sqrt(1000 * room))


def asked_tokens(room: int) -> float:
    return min(ASKED_SHARE * room, MOST_ASKED_TOKENS)


def summary_tokens(room: int) -> int:
    return int(min(SUMMARY_SHARE * room, MOST_SUMMARY_TOKENS))


def quote_chars(room: int) -> int:
    return max(160, min(300, room // 120))
