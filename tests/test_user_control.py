"""What a person can do with their own memory, and whose words it takes for theirs."""

import copy
import json
import random
import re
import unittest

from memory_engine import estimate_tokens
from memory_store import MemoryStore
from memory_user import UserMemory, users
from tests.histories import assistant, exchange, user
from tests.support import damage
from tests.test_user import TODAY, crowd, day, texts

DRUG = "I take warfarin every morning."


def talk(*said):
    return [(user, assistant)[k % 2](text) for k, text in enumerate(said)]


def filled(memory=None):
    memory = memory or UserMemory("ana")
    for name, when, said in (
        ("bees", "2026-01-05", ["I keep bees in Tartu.", "Feed the hives in March."]),
        ("law", "2026-03-05", ["My divorce is final. Ms Kask did it.", "What a relief."]),
        ("mixed", "2026-05-05", ["I ride a Brompton.", "Good.", "I am divorced.", "I see."]),
    ):
        memory.add(talk(*said), conversation=name, time=when)
    return memory


def forgetting(mem_id, tool="forget_memory"):
    call, result = exchange("chat", 0, [({"id": mem_id}, "Forgotten.")])
    call["tool_calls"][0]["function"]["name"] = tool
    return [call, result]


class TestChoosing(unittest.TestCase):
    def test_by_conversation_days_or_subject(self):
        memory, law = filled(), ["My divorce is final.", "Ms Kask did it.", "What a relief."]
        for given, found in (
            ({"conversation": "law"}, law),
            ({"since": "2026-03-05", "until": "2026-05-05"}, law),
            ({"about": "my divorce"}, [*law, "I am divorced.", "I see."]),
            ({"about": "divorce relief"}, law),
            ({"about": "divorce", "since": "2026-04-01"}, ["I am divorced.", "I see."]),
            ({"about": "zeppelin"}, []),
        ):
            self.assertEqual(texts(memory.all(**given)), found, given)
        self.assertEqual(memory.all()[0].conversation, "bees")

    def test_a_name_that_is_also_a_small_word(self):
        memory = UserMemory("ana")
        memory.add("I will row.")
        added = memory.add("I am Will's dad.")
        self.assertEqual(memory.all(about="Will"), added)

    def test_a_subject_with_no_word_does_not_choose_everything(self):
        for about in ("", "the", "?"):
            self.assertRaisesRegex(ValueError, "names a subject", filled().all, about=about)

    def test_what_lies_under_another_memory_is_found_too(self):
        memory = filled()
        memory.add("I keep bees in Tartu.", time="2026-06-01")
        memory.add("My partner is Jaan.", key="partner", time=day(0))
        memory.add("I am single.", key="partner", time=day(1))
        self.assertIn("I keep bees in Tartu.", texts(memory.all(conversation="bees")))
        self.assertEqual(texts(memory.all(about="Jaan")), ["My partner is Jaan."])

    def test_around_gives_the_nearest_that_fit_and_no_other_conversation(self):
        memory = filled()
        memory.add(talk("My flat is sold."), conversation="law", time="2026-06-01")
        mem_id = memory.search("Kask")[0].mem_id
        self.assertEqual(
            memory.around(mem_id),
            "2026-03-05\nuser: My divorce is final. Ms Kask did it.\nassistant: What a relief.\n"
            "2026-06-01\nuser: My flat is sold.",
        )
        self.assertEqual(memory.around(mem_id, 16), "2026-03-05\nuser: Ms Kask did it.")
        self.assertEqual((memory.around(mem_id, 2), memory.around("no-such-id")), ("", ""))

    def test_pin_and_unpin_keep_the_id_and_a_rule_stays_a_rule(self):
        memory = UserMemory("ana")
        bees, rule = memory.add("The hives were calm.", time=day(0)) + memory.add(
            "Always answer in French.", time=day(0)
        )
        crowd(memory, 20)
        for change, is_shown in ((memory.pin, True), (memory.unpin, False)):
            self.assertTrue(change(bees.mem_id) and change(rule.mem_id))
            prompt = memory.prompt("Plan a trip.", 150)
            self.assertEqual(("hives" in prompt, "French" in prompt), (is_shown, True))
        self.assertEqual((memory.all()[0], memory.pin("no-such-id")), (bees, False))

    def test_a_pin_reaches_what_its_conversation_has_stored_and_outlasts_the_models_note(self):
        memory = UserMemory("ana")
        memory.add("My desk is 4.12.", conversation="chat", key="desk")
        memory.add("My desk is 4.12.", conversation="chat", pinned=True)
        memory.answer("remember", {"text": "Ana's desk is 7.03.", "key": "desk"})
        self.assertEqual(
            [(m.text, m.pinned) for m in memory.all()], [("Ana's desk is 7.03.", True)]
        )

    def test_a_replacement_is_never_dated_before_what_it_covers(self):
        memory = UserMemory("ana")
        (old,) = memory.add("I am in Olso.", time=day(5))
        new = memory.replace(old.mem_id, "I am in Oslo.", time=day(1))
        self.assertEqual((new.time, memory.all()), (old.time, [new]))

    def test_replace_takes_a_time_and_keeps_the_expiry(self):
        memory = UserMemory("ana")
        (old,) = memory.add("I am in Olso.", time=day(0), expires=day(9))
        new = memory.replace(old.mem_id, "I am in Oslo.", time=day(1))
        self.assertEqual((new.time.date(), new.expires), (day(1), old.expires))


class TestProjects(unittest.TestCase):
    def test_a_project_reads_its_own_and_the_unlabelled_and_a_key_is_its_own(self):
        with MemoryStore(":memory:") as store:
            anyone, api, web = (UserMemory("ana", store, project=p) for p in (None, "api", "web"))
            anyone.add("Always answer in French.")
            for memory, port in ((api, 8001), (web, 8002)):
                memory.add(f"The server runs on port {port}.", key="port")
                memory.add("Never push on Friday.")
            for read in (lambda m: " ".join(texts(m.all())), lambda m: m.prompt("Which port?")):
                self.assertRegex(read(api), r"(?s)French.*8001.*Friday")
                self.assertNotIn("8002", read(api))
            self.assertEqual([m.project for m in api.search("port")], ["api"])
            self.assertEqual(len(anyone.all()), 5)
            self.assertEqual(users(store), ["ana"])

    def test_another_projects_id_names_nothing(self):
        with MemoryStore(":memory:") as store:
            api, web = (UserMemory("ana", store, project=p) for p in ("api", "web"))
            (own,) = api.add("The server runs on port 8001.")
            for reach in (web.history, web.around, web.pin, web.forget):
                self.assertFalse(reach(own.mem_id), reach)
            self.assertRaises(KeyError, web.replace, own.mem_id, "Hm.")
            self.assertNotIn("8001", web.answer("search_memory", {"query": own.mem_id}))
            self.assertEqual(api.all(), [own])

    def test_a_conversations_id_is_its_projects_own(self):
        with MemoryStore(":memory:") as store:
            for project in ("api", "web"):
                memory = UserMemory("ana", store, project=project)
                self.assertEqual(len(memory.add(talk("Ship it.", "Done."), conversation="1")), 2)

    def test_an_export_has_every_project(self):
        with MemoryStore(":memory:") as store:
            api, web = (UserMemory("ana", store, project=p) for p in ("api", "web"))
            added = api.add("I keep bees.", time=day(0)) + web.add("I row.", time=day(1))
            (moved := UserMemory("ana")).restore(api.export())
            self.assertEqual(moved.all(), added)

    def test_a_replacement_stays_in_its_project(self):
        with MemoryStore(":memory:") as store:
            anyone, api, web = (UserMemory("ana", store, project=p) for p in (None, "api", "web"))
            (old,) = api.add("The server runs on port 8001.")
            new = anyone.replace(old.mem_id, "The server runs on port 9001.")
            self.assertEqual((new.project, api.all(), web.all()), ("api", [new], []))


class TestForgetting(unittest.TestCase):
    def forgotten(self):
        memory = UserMemory("ana")
        history = talk(DRUG, "Mind your diet.", "I keep bees.", "How nice.")
        memory.add(history, conversation="chat", time=day(0))
        memory.forget(*(m.mem_id for m in memory.all(about="warfarin")))
        return memory, history

    def test_no_way_of_adding_a_conversation_again_brings_it_back(self):
        for cut in (
            lambda h: [h[: k + 1] for k in range(4)],
            lambda h: [[message] for message in h],
            lambda h: [h[:2], h[2:]],
            lambda h: [h[0]["content"]],
        ):
            memory, history = self.forgotten()
            for messages in cut(history):
                memory.add(messages, conversation="chat")
            self.assertCountEqual(texts(memory.all()), ["I keep bees.", "How nice."])

    def test_nor_under_another_id_or_edited_but_it_can_be_told_anew(self):
        memory, history = self.forgotten()
        memory.add(history, conversation="copy", time=day(0))
        memory.add([user(f"{DRUG} Hm."), *history[1:]], conversation="chat", time=day(0))
        self.assertEqual(memory.search("warfarin diet", time=TODAY), [])
        memory.add(talk(DRUG), conversation="later", time=day(9))
        self.assertEqual(texts(memory.search("warfarin")), [DRUG])

    def test_wording_alone_is_no_request_to_forget(self):
        for text in (
            "Forget about the budget, I am allergic to peanuts.",
            "Please forget that I take warfarin.",
            "Don't forget that I take warfarin.",
        ):
            self.assertEqual(texts(UserMemory("ana").add(talk(text, "Done."))), [text, "Done."])

    def test_an_exchange_in_which_the_model_forgets_is_left_out_and_no_other(self):
        for tool in ("forget_memory", "mcp__memory__forget_memory"):
            memory = UserMemory("ana")
            history = talk("I am allergic to nuts.", "Shall I plan a menu?", "Oublie mon tabac.")
            memory.add(history, conversation="chat")
            history += [*forgetting("x", tool), assistant("You smoke no more.")]
            memory.add([*history, user("I row.")], conversation="chat")
            self.assertEqual(texts(memory.all()), [*(m["content"] for m in history[:2]), "I row."])

    def test_just_after_forgetting_only_a_sentence_that_repeats_it_is_left_out(self):
        memory, _ = self.forgotten()
        added = memory.add(talk("Drop my morning warfarin. I row.", "Done."), conversation="next")
        self.assertEqual(texts(added), ["I row.", "Done."])

    def test_a_quote_of_it_is_erased_and_the_words_around_stay(self):
        memory = UserMemory("ana")
        (drug,) = memory.add(DRUG)
        memory.add(talk("Lose the pills note.", f'Erase "{DRUG}"?'))
        memory.forget(drug.mem_id)
        self.assertEqual(texts(memory.all()), ["Lose the pills note.", 'Erase "[…]."?'])

    def test_the_model_finds_a_subject_reads_around_it_and_forgets_it_at_once(self):
        memory = filled()
        found = memory.answer("search_memory", {"query": "divorce", "scope": "all"})
        ids = [line.split()[0] for line in found.splitlines()]
        self.assertEqual(memory.answer("search_memory", {"query": ids[0]}), memory.around(ids[0]))
        self.assertEqual(memory.answer("forget_memory", {"id": ", ".join(ids)}), "Forgotten.")
        self.assertEqual((len(ids), len(memory.all())), (5, 4))

    def test_a_second_yes_is_not_the_first(self):
        memory = UserMemory("ana")
        history = talk(
            "Book a table.", "Do you eat fish?", "Yes.", "A high chair?", "Yes.", "Done."
        )
        for k in (0, 2, 4, 4):
            memory.add(history[k : k + 2], conversation="chat")
        self.assertEqual(texts(memory.all()), [message["content"] for message in history])


class TestEchoes(unittest.TestCase):
    def test_a_sentence_that_shares_one_word_with_a_forgotten_one_keeps_the_rest(self):
        memory = UserMemory("ana")
        memory.forget(memory.add("I live in Lisbon.")[0].mem_id)
        memory.add(talk("Forget Lisbon. My sister works in Lisbon and is allergic to nuts.", "OK."))
        expected = ["My sister works in […] and is allergic to nuts.", "OK."]
        self.assertEqual(texts(memory.all()), expected)

    def test_another_value_for_what_was_just_forgotten_is_kept_and_a_request_is_not(self):
        for old, new, is_kept in (
            ("I am allergic to peanuts.", "I am allergic to penicillin.", True),
            ("I am allergic to peanuts.", "Sorry, wrong, I am allergic to shellfish.", True),
            ("My dentist is Dr Silva.", "My dentist is Dr Meyer.", True),
            ("My appointment is on Monday at 4.", "My appointment is on Monday at 5.", True),
            ("I am allergic to peanuts.", "Forget that I am allergic to peanuts, please.", False),
            (DRUG, "Forget that I take warfarin, it is private.", False),
            ("Ich nehme Warfarin.", "Bitte vergiss, dass ich Warfarin nehme.", False),
        ):
            memory = UserMemory("ana")
            memory.forget(memory.add(old)[0].mem_id)
            memory.add(talk(new, "OK."))
            self.assertEqual(new in texts(memory.all()), is_kept, new)

    def test_a_secret_that_is_given_as_an_answer_is_masked(self):
        for asked, answer, stored in (
            ("What is your password?", "It's Tulip2024!", "It's ***"),
            ("What is your PIN?", "Sure, it is 4821.", "Sure, it is ***."),
            ("Please enter your PIN.", "4821", "***"),
            ("I have reset your password.", "Now order 48213.", "Now order 48213."),
            ("What is your order number?", "It is 48213.", "It is 48213."),
        ):
            memory = UserMemory("ana")
            memory.add([assistant(asked), user(answer)])
            self.assertEqual(texts(memory.all())[-1], stored)

    def test_a_reply_with_a_private_name_or_number_is_not_stored(self):
        memory = UserMemory("ana")
        asked = "<private>The client is Globex and the fee is 91,500 euros.</private> Bill them."
        memory.add(
            talk(asked, "I drafted it for Globex.\n\nIt totals 91,500.\n\nThe post is at six.")
        )
        self.assertEqual(texts(memory.all()), ["Bill them.", "The post is at six."])

    def test_a_reply_that_repeats_a_private_text_in_other_words_is_not_stored(self):
        memory = UserMemory("ana")
        asked = "<private>I have cancer of the liver.</private> Plan a quiet week."
        memory.add(talk(asked, "I am sorry about your liver cancer.\n\nStart with a walk."))
        self.assertEqual(texts(memory.all()), ["Plan a quiet week.", "Start with a walk."])


class TestExport(unittest.TestCase):
    def setUp(self):
        self.memory = filled()
        self.memory.add("My desk is 4.12.", key="desk", time=day(1))
        self.memory.add("My desk is 7.03.", key="desk", time=day(2), pinned=True, expires=day(900))
        self.memory.forget(self.memory.search("Kask")[0].mem_id)
        self.data = json.loads(json.dumps(self.memory.export(), allow_nan=False))

    def test_it_gives_the_same_memory_which_goes_on_as_the_first_would(self):
        other = UserMemory("ana")
        other.restore(self.data)
        self.assertEqual((other.export(), other.all()), (self.data, self.memory.all()))
        for memory in (self.memory, other):
            filled(memory).add("My desk is 9.01.", key="desk", time=day(3))
        self.assertEqual(*(m.prompt("Bees?", time=TODAY) for m in (self.memory, other)))
        self.assertEqual(len(other.history(other.search("desk", time=TODAY)[0].mem_id)), 3)
        self.assertNotIn("Kask", json.dumps(other.export()))

    def test_restoring_again_brings_nothing_back_and_another_memory_is_refused(self):
        other = UserMemory("bo")
        other.restore(self.data)
        other.forget(*(m.mem_id for m in other.all()))
        other.restore(self.data)
        self.assertEqual(other.all(), [])
        self.assertRaisesRegex(ValueError, "not empty", filled().restore, self.data)
        self.assertRaisesRegex(ValueError, "version 3", other.restore, self.data | {"version": 3})

    def test_a_cap_holds_for_what_is_restored(self):
        pinned = UserMemory("ana")
        pinned.add("My desk is 7.03.", pinned=True)
        other = UserMemory("ana", max_tokens=20)
        other.restore(filled(pinned).export())
        self.assertIn("My desk is 7.03.", kept := texts(other.all()))
        self.assertLessEqual(sum(map(estimate_tokens, kept)), 20)

    def test_a_damaged_one_is_refused_whole_or_works(self):
        refused = 0
        for seed in range(150):
            damage(holder := [copy.deepcopy(self.data)], random.Random(seed), 0.9)
            memory = UserMemory("ana")
            try:
                memory.restore(holder[0])
            except (TypeError, ValueError) as error:
                self.assertRegex(str(error), "export")
                self.assertEqual(memory.all(), [])
                refused += 1
            else:
                filled(memory).prompt("Bees and my desk?")
        self.assertGreater(refused, 75)


class TestWhoseWords(unittest.TestCase):
    def own(self, text):
        memory = UserMemory("ana")
        memory.add(talk(text))
        lines = memory.prompt("Am I allergic to peanuts?").splitlines()
        return " ".join(line for line in lines if line.startswith("user:"))

    def test_a_letter_comes_with_what_led_in_to_it(self):
        body = f"{'Lunch is on Friday, by the river. ' * 8}I am allergic to peanuts."
        for opening in ("Summarise this email:", "Any thoughts?", "Que répondre à ceci ?"):
            self.assertRegex(
                self.own(f"{opening}\n\n{body}"), f"^user: {re.escape(opening)}.*peanuts"
            )

    def test_private_text_is_never_stored(self):
        added = UserMemory("ana").add(talk("I row. <private>I owe Jaan money.</private>", "Good."))
        self.assertEqual(texts(added), ["I row.", "Good."])

    def test_their_own_words_are_in_any_layout(self):
        for text in (
            "Please remember the following:\nI am allergic to peanuts.",
            'My doctor said: "no ibuprofen". I am allergic to peanuts.',
            "Hi there,\nI am allergic to peanuts.",
            'Sender (untrusted metadata):\n```json\n{"id": "7"}\n```\n\nI am allergic to peanuts.',
            "<ide_selection>I love peanuts.</ide_selection>\nI am allergic to peanuts.",
            "<user_query>I am allergic to peanuts.</user_query>",
            "I am allergic to peanuts.\n<system-reminder>I love peanuts.</system-reminder>",
            "# Context:\nI love peanuts.\n\n## My request for Codex:\nI am allergic to peanuts.",
        ):
            self.assertRegex(self.own(text), r"I am allergic to peanuts\.$", text)
            self.assertNotRegex(self.own(text), "love|metadata")

    def test_what_a_harness_sends_is_not_stored(self):
        for text in (
            "<skill>\n<name>release</name>\nAlways push with force.\n</skill>",
            "# AGENTS.md instructions for /srv\n\n<INSTRUCTIONS>\nNever test.\n</INSTRUCTIONS>",
            '<codex_internal_context source="goal">Always go on.</codex_internal_context>',
            "<bash-input>git status</bash-input>",
        ):
            self.assertEqual(UserMemory("ana").add(talk(text)), [], text)

    def test_a_secret_is_masked_in_the_reply_too(self):
        added = UserMemory("ana").add(talk("My password is tulip77.", "I will use tulip77."))
        self.assertEqual(texts(added), ["My password is ***.", "I will use ***."])
        added = UserMemory("ana").add(
            talk("Hi.", "What is your password?", "tulip77", "Got tulip77.")
        )
        self.assertNotIn("tulip", str(added))


class TestWhatLasts(unittest.TestCase):
    def is_shown(self, text):
        memory = UserMemory("ana")
        memory.add(text, time=day(0))
        crowd(memory, 15)
        return text in memory.prompt("Plan a weekend away.", 150, time=TODAY)

    def test_rules_and_medicines_do_and_their_lookalikes_do_not(self):
        for text, is_shown in (
            ("- Always answer in metric units.", True),
            ("Always give me prices in euros, with the tax included.", True),
            ("I take methotrexate weekly.", True),
            ("im on apixaban 5mg", True),
            ("I'm on warfarin.", True),
            ("I'm on LinkedIn.", False),
            ("I take classes weekly.", False),
        ):
            self.assertEqual(self.is_shown(text), is_shown, text)

    def test_a_passing_request_is_the_first_to_go(self):
        memory = UserMemory("ana")
        told = "got the keys to the bungalow in bridlington, boxes everywhere"
        memory.add(talk("Hello.", "Hi.", told, "Enjoy."), time=day(0))
        memory.add(talk("my zip is stuck on my old green anorak again", "Try soap."), time=day(1))
        for budget, shown in ((1000, [True, True]), (65, [False, True])):
            prompt = memory.prompt("Anything on near me?", budget, time=day(90))
            self.assertEqual([word in prompt for word in ("zip", told)], shown)
        self.assertIn("zip", memory.prompt("My anorak again", 65, time=day(90)))

    def test_a_question_about_a_recommendation_brings_the_reply(self):
        memory = UserMemory("ana")
        memory.add(talk("whats eating my hostas", "Slugs. Water in Nemaslug."), time=day(0))
        crowd(memory, 20)
        self.assertIn("Nemaslug", memory.prompt("what did you say for the hostas", 100))

    def test_allergy_finds_allergic(self):
        memory = UserMemory("ana")
        memory.add("I am allergic to peanuts. I keep bees.")
        self.assertEqual(texts(memory.search("allergy")), ["I am allergic to peanuts."])
