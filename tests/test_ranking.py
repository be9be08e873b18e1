import unittest

from memory_engine import sentences
from memory_ranking import Index, Ranking, passages
from memory_text import paragraphs

FILLER = [("reply", f"The tide table for day {n} is ready.") for n in range(12)]


def ranked(request, said):
    index = Index()
    for voice, text in said:
        for passage in passages(text, voice):
            index.append(passage)
    return [
        (hit.place, hit.passage.text[slice(*hit.span)]) for hit in Ranking(request, index).hits()
    ]


class TestRanking(unittest.TestCase):
    def test_it_gives_the_sentence_and_not_its_whole_message(self):
        said = [*FILLER, ("person", "It rained. We adopted a greyhound in May. Lunch was late.")]
        self.assertEqual(
            ranked("When did we adopt?", said)[0], (12, "We adopted a greyhound in May.")
        )

    def test_an_answer_is_found_by_the_question_before_it(self):
        said = [*FILLER, ("reply", "Which harbour do you prefer?"), ("person", "Bergen."), *FILLER]
        self.assertIn((13, "Bergen."), ranked("my preferred harbour", said)[:2])

    def test_replies_count_as_much_only_when_the_request_asks_about_one(self):
        said = [
            ("person", "I like a hotel with a pool."),
            *FILLER,
            ("reply", "Try Hotel Sol."),
            *FILLER,
        ]
        self.assertEqual(ranked("Which hotel?", said)[0][0], 0)
        self.assertEqual(ranked("Which hotel did you suggest?", said)[0][0], 13)

    def test_of_a_text_said_twice_the_later_counts(self):
        twice = ("person", "The crane is broken.")
        hits = ranked("crane", [twice, *FILLER, twice])
        self.assertEqual([place for place, text in hits if text == twice[1]], [13])

    def test_nothing_matches_a_request_with_no_known_word(self):
        self.assertEqual(ranked("zebra", FILLER), [])


class TestText(unittest.TestCase):
    def pieces(self, split, text):
        return [text[start:end] for start, end in split(text)]

    def test_an_abbreviation_or_a_list_number_ends_no_sentence(self):
        self.assertEqual(
            self.pieces(sentences, "1. See Dr. Lee, e.g. at 9.30. Why? 好。对"),
            ["1. See Dr. Lee, e.g. at 9.30.", "Why?", "好。", "对"],
        )

    def test_a_heading_or_a_lead_in_stays_with_what_follows(self):
        first, second = (
            "## Cause\n\nThe filter is clogged with sand.",
            "Run it so:\n\n```\na\n\nb\n```",
        )
        self.assertEqual(self.pieces(paragraphs, f"{first}\n\n{second}"), [first, second])
