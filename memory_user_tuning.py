"""The tuned numbers of `UserMemory`. They were set on the three benchmarks of docs/results.md."""

__all__: list[str] = []  # for the library's own use

# A record's score: its message's BM25, plus these times that of the sentence and of the session.
SENTENCE_WEIGHT, SESSION_WEIGHT = 1.0, 1.0
LENT = 1.0  # of a question's score, to its answer
LEAST_TOP = 0.01
MEANING_WEIGHT, LEAST_SPREAD = 1.0, 0.3  # the nearest vector, against the best match by words
SESSION_MEANING = 0.5  # of the nearest in its session
DATE_WEIGHT = 1.0  # for what was said on the day that a request names; less for a longer period

# Its prior.
BASE_PRIOR = 1.0  # to which admission's score is added
LEAST_WORTH = 0.15  # of a sentence that has none of the request's words
REPLY_PRIOR, SEARCHED_REPLY = 0.35, 0.6  # unless the request asks about a reply
PASTED_PRIOR, QUESTION_PRIOR = 0.5, 0.9
TASTE_PRIOR = 1.5  # when the request seeks advice
STABILITY_DAYS, MOST_REPEATS = 30.0, 5
FADING = 0.2  # the most that it loses with time

# Search.
LEAST_COVERAGE, LEAST_COSINE = 0.4, 0.5
REPLY_COVERAGE = 0.6  # a paragraph has some of any words
LEAST_RARITY = 0.7  # that a word of the query counts for, against the rarest
LIGHT_WORD, IDENTIFIER = 0.3, 2.0  # and times these
NEAR_BEST = 0.7  # of the best match's

# Revisions.
REVISION_LIKENESS = 0.5
SHORT_TERMS = 7  # a statement with no more is about one thing
RARE, RARE_SHARE = 4, 0.04  # a word with no more holders names something
MOST_REVISERS = 2

# The prompt's shares.
RULE_SHARES = ((0.85, 0.3), (0.65, 0.15))  # rules of at least this strength may fill this much
RULE_TOKEN = 0.005  # what each of its tokens takes off a rule's rank
MATCHES_SHARE = 0.85  # with the rules; the newest lasting facts have the rest
ADVICE_MATCHES_SHARE = 0.6  # the same, when the request seeks advice
LEAST_TOLD = 0.25  # admission's score of any other statement, if there is still room
WEAKEST_MATCH = 0.15  # against the best

# Bounds on the work.
MOST_TERMS, MOST_HOLDERS = 40, 400
MOST_PASSAGES, FEW_REPLIES, MOST_SESSIONS, SESSION_REACH = 70, 8, 5, 6
MOST_DATED, MOST_RULES, MOST_LASTING = 100, 20, 300
MOST_REVISED, RAREST_TERMS, MOST_LATER, MOST_COMPARED = 10, 5, 60, 6
PATIENCE = 10  # so many records in a row that do not fit end a part of the prompt
