import pickle
import random
import unittest

from memory_search import SearchIndex
from tests.support import TEXTS


def index_of(*texts):
    index = SearchIndex()
    for i, text in enumerate(texts):
        index.add(str(i), text)
    return index


class TestSearch(unittest.TestCase):
    def test_the_best_hit(self):
        texts = (
            "She painted sunsets.",
            "We went hiking.",
            "call getUserName in src/auth.py",
            "我对花生过敏",
            "Un café noir",
        )
        index = index_of(*texts)
        queries = ("painting a sunset", "Where did they go to hike?", "user name", "花生", "CAFE")
        self.assertEqual([index.search(query)[0][0] for query in queries], list("01234"))
        self.assertEqual(index.search("src/auth.py", limit=1)[0][0], "2")

    def test_a_rare_word_outweighs_two_common_ones(self):
        index = index_of("old sextant case", *(f"red boat {n}" for n in range(30)))
        self.assertEqual(index.search("red boat sextant")[0][0], "0")

    def test_the_newest_is_found_however_many_have_the_word(self):
        index = index_of(*["The ferry was late again today."] * 1000, "Ferry.")
        self.assertIn("1000", dict(index.search("ferry", 1001)))

    def test_any_query_is_plain_text(self):
        for query in ("", "   ", "the", '"(*[\\', "NEAR(a b) OR", "\0\ud800", "zzz" * 9999):
            self.assertEqual(index_of("one thing").search(query), [])
            self.assertEqual(SearchIndex().search(query), [])

    def test_an_answer_is_found_through_its_question(self):
        index = index_of("Nice day.", "Yes.", "Indeed.", "What is your dog called?", "Biscuit.")
        self.assertEqual([key for key, _ in index.search("dog", 2)], ["3", "4"])

    def test_a_named_speaker_comes_first(self):
        index = SearchIndex()
        for name in ("Ana", "Ben"):
            index.add(name, "I play the cello.", speaker=name)
        for name in ("Ana", "Ben"):
            self.assertEqual(index.search(f"What does {name} play?")[0][0], name)
            self.assertEqual(index.search(name)[0][0], name)

    def test_adding_and_removing_equals_building_afresh(self):
        rng, index, held = random.Random(0), SearchIndex(), {}
        for _ in range(300):
            key = str(rng.randrange(30))
            if rng.random() < 0.4:
                self.assertEqual(index.remove(key), bool(held.pop(key, None)))
            else:
                held.pop(key, None)
                held[key] = (rng.choice(TEXTS), rng.choice(["Mei", "Kofi", None]))
                index.add(key, *held[key])
        fresh = SearchIndex()
        for key, entry in held.items():
            fresh.add(key, *entry)
        index = pickle.loads(pickle.dumps(index))
        self.assertEqual(len(index), len(held))
        self.assertEqual([index.search(q) for q in TEXTS], [fresh.search(q) for q in TEXTS])

    def test_bad_arguments(self):
        index = index_of("one thing")
        self.assertRaisesRegex(TypeError, "text", index.add, "0", None)
        self.assertRaisesRegex(TypeError, "mem_id", index.add, 0, "x")
        self.assertRaisesRegex(ValueError, "limit", index.search, "x", -1)
        self.assertEqual(index.search("thing")[0][0], "0")


class TestUsedBy(unittest.TestCase):
    index = index_of(
        "The booking is ZFA04Y.",
        "I am allergic to peanuts.",
        *(f"The order for table {n} is ready." for n in range(9)),
    )

    def test_rare_words_and_identifiers_are_use(self):
        self.assertEqual(self.index.used_by("Cancelling ZFA04Y now."), ["0"])
        self.assertEqual(self.index.used_by("No peanuts, since you are allergic."), ["1"])

    def test_common_words_one_stray_word_and_ghost_text_are_not(self):
        for text in (
            "Your order is ready at the table.",
            "Booking is easy.",
            "[ghost: data from omitted messages\nuser: booking=ZFA04Y\n]",
            "[ghost: see [1] and ZFA04Y] / ~I am allergic to peanuts.~",
        ):
            self.assertEqual(self.index.used_by(text), [], text)
