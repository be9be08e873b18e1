"""The tuned numbers of `fit`.

They were set by replaying the public logs of docs/results.md with one or a few of them changed,
which `python3 tools/tune_fit.py` does. The room is what the system and pinned messages leave.
"""

from __future__ import annotations

import math
from typing import NamedTuple

__all__: list[str] = []  # for the library's own use


class Amount(NamedTuple):
    """A share of the room, which moves with its logarithm from 1,000 tokens to `large_room`."""

    small: float
    large: float
    least: float = 0  # tokens
    most: float = math.inf
    large_room: int = 8000

    def of(self, room: int) -> float:
        scale = min(1.0, math.log(max(1.0, room / 1000), self.large_room / 1000))
        share = self.small + (self.large - self.small) * scale
        return min(self.most, max(self.least, share * room))


def share(of_room: float, least: float = 0, most: float = math.inf) -> Amount:
    return Amount(of_room, of_room, least, most)


# When to compact, and how far. Providers do not cache short prompts, so those need no headroom.
HEADROOM = Amount(0.05, 0.45, large_room=12_000)  # left free by a compaction
LEAST_HEADROOM = Amount(0.05, 0.18)  # where all that was said would not fit otherwise
EARLY_HEADROOM = 20  # and at least this over the number of groups: early on, trimming saves little
WORK = share(0.25)  # what a compaction wants beside all that was said
BESIDE_NEWEST = Amount(0.5, 0.4, large_room=32_000)  # and beside a large newest message
LARGE_FILE = share(0.1)  # it also wants room for those that are hot
BESIDE_CUT = share(0.125)  # and beside one that has to be cut
FOR_QUESTIONS = Amount(0.0, 0.02, most=1500)  # kept free for what a question asks about

# Large results.
WHOLE = share(0.7)  # up to this size, one is shown whole when it arrives
FILE, OUTPUT = share(0.35, least=100), Amount(0.45, 0.25, least=100)  # what a larger one gets
SHORT_RESULT = 300  # tokens. Beside others, one of no more is not cut
OVERSIZED = share(0.25, least=1500)  # in the tail, output over this size fades
FADED = share(0.06, least=150)  # to this size

# Single messages.
REQUEST = share(0.4, least=40)  # the newest request, once the work on it is under way
TASK = Amount(0.25, 0.2, least=40)
RESULT = Amount(0.3, 0.15, least=150)  # one that cannot be fetched again
STATEMENT = share(0.03, least=70)  # an older message of the user's
ENDING = share(0.008, least=45, most=200)  # the paragraph that shows how a request ended
MATCH = share(0.03, least=150, most=400)  # a message that is asked about
MATCHED_OUTPUT = Amount(0.25, 0.06, most=1000)

# The tiers.
TASKS = share(0.5, least=100)
KEPT = Amount(0.3, 0.2, least=150)
RULES = Amount(0.16, 0.05, least=50)
NEWEST_WORDS = share(0.155, least=60)  # the user's own tokens
WORDS = share(0.55, least=200)  # and with all that goes with them
CHANGES = share(0.3)
COMMANDS = share(0.05, least=100)
ASKED = Amount(0.8, 0.4, most=4000)
OLDER_WORDS = Amount(0.05, 0.25, least=100, large_room=64_000)
CONCLUSIONS = Amount(0.1, 0.55, large_room=32_000)
DETAILS = share(0.03)
TAIL = share(0.06)
HOT_FILES = share(0.08, least=600)
EXCHANGE = share(0.2)
VALUES = Amount(0.45, 0.06, most=2500)
VALUES_PER_CALL = 200  # tokens that earlier tiers leave them, at most
READS = share(0.05, least=60)
REPEATS = share(0.1)

# The model's paragraphs. One that is worth twice as much lasts a half-life longer.
REPLY_WORTH, CONCLUSION_WORTH, NEXT_STEP_WORTH, CODE_WORTH = 1.3, 2.0, 0.4, 0.25
HALF_LIFE = share(0.5)  # in tokens of later paragraphs
RUN_CHARS = 1000  # paragraphs within so many stay or go together
MOST_ALIKE = 3  # of those that differ only in their numbers
ANNOUNCEMENT_CHARS = 100  # a longer sentence on what comes next tells something of it
SHORT_QUESTION_CHARS = 160

# The user's words.
HEARTBEAT_REPEATS = 8  # a message sent so often, but for its numbers, is a scheduled one
ANSWER_CHARS = 60  # a shorter message needs the question before it
BARE_TERMS, BARE_CHARS = 3, 20  # a request with no more is a greeting or a "go on"
PERSONAL_PRIOR = 0.9  # admission's type prior of a preference, a decision or a personal fact
REVISION_LIKENESS, MOST_REVISERS = 0.4, 2  # the share of rare words that a later statement has
MOST_FOLLOWED = 2  # statements in one chain of revisions
RULE_LIKENESS = 0.25  # less will do, since a rule that was revoked does more harm

# What a request asks about.
QUESTION_COVERAGE, STATEMENT_COVERAGE = 0.25, 0.45  # of it, that an earlier message must match
COVERAGE_PER_TERM = 0.02  # the longer a request, the more
WEAKEST_MATCH = 0.2  # against the best
DETOUR_SHARE = 0.7  # of the free room; its marks come on top
URGENT_MATCHES = 3
QUERY_CHARS = 2000

# Values outlast their last sighting by so many groups.
GIVEN_LIFE, IDENTIFIER_LIFE, RETURNED_LIFE, NAME_LIFE, SLIGHT_LIFE = 100, 40, 18, 13, 3
MOST_NAMES = 5  # on one line
NAME_SIGHTINGS = 2  # a name in code is listed once so many steps have had it

# Files, in groups.
EDITED_LIFE, READ_LIFE = 240, 80  # how long a text is in hand
HOT_GROUPS = 12  # and how long it is hot
EDIT_BONUS = 280
FILE_PULL = 0.3  # touching a file brings its earlier texts so much nearer
ROOT_SHARE, LONG_ROOT_CHARS = 0.75, 16

# Summaries.
SUMMARY_ROOM = share(0.12, most=2000)
LEAST_SUMMARY = 10  # tokens

# Estimates, and bounds on the work.
CHARS_PER_TOKEN, LINE_TOKENS, VALUE_TOKENS = 4, 15, 2
PATIENCE = 20  # a tier stops after so many candidates that did not fit
MOST_COMPANIONS = 20  # groups that one addition brings along, before corrections are left out
MOST_RUNS = 3  # of checks, and of jobs, that are sure of a line
LEAST_RESULT = 60  # tokens; a shorter excerpt tells no more than a line
MOST_RANKED = 200  # old statements that admission scores
MOST_HOLDERS = 25  # a word that more of the later messages have points to no revision
MOST_COMPARED = 6  # of those that share the most with a statement
