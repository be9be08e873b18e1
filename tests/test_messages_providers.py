"""What single providers and frameworks ask for, beyond what every format must do."""

import base64
import copy
import json
import unittest
from dataclasses import make_dataclass
from unittest import mock

from memory_context import MemoryContext
from memory_engine import estimate_tokens
from memory_replay import size
from tests import formats
from tests.histories import (
    LONG,
    PICTURE,
    TASK,
    assistant,
    blocks,
    broken_rules,
    chatter,
    exchange,
    picture,
    said,
    shown,
    step,
    user,
)


def dump(messages):
    return json.dumps(messages, ensure_ascii=False, default=str)


def text(words):
    return {"type": "text", "text": words}


def views(history, budgets=range(200, 1400, 60)):
    return [MemoryContext(budget).fit(history) for budget in budgets]


class TestProviders(unittest.TestCase):
    def test_thinking(self):
        rounds = [
            m
            for n in range(12)
            for m in exchange("anthropic", n, [({"n": n}, LONG[:300])], think=True)
        ]
        history = [TASK, *chatter(3), *rounds]
        self.assertEqual(MemoryContext(10**5).fit(history), history)
        self.assertNotIn("signature", dump(MemoryContext(400).fit(history)))
        view = MemoryContext(400, thinking="keep").fit(history)
        opening = max(i for i, message in enumerate(view) if message == user("Go on."))
        self.assertEqual(
            (view[opening + 1], view[-2]["content"][0]), (rounds[0], rounds[-2]["content"][0])
        )

    def test_thinking_stays_for_as_long_as_nothing_before_it_changes(self):
        def thoughtless(messages):
            return [b for m in messages for b in blocks(m) if b["type"] != "thinking"]

        context, history, sent_before, kept = MemoryContext(4000), [TASK], {}, 0
        for n in range(70):
            view = context.fit(history)
            for i, message in enumerate(view):
                for block in (b for b in blocks(message) if b["type"] == "thinking"):
                    self.assertEqual(thoughtless(view[:i]), sent_before[block["signature"]])
                    kept += size(history) > 4000
            sent_before[f"sig{n}"] = thoughtless(view)
            output = f"The pilot boat is named Heron{n}. {LONG[:300]}"
            history = history + exchange("anthropic", n, [({"n": n}, output)], think=True)
            if n % 5 == 4:
                history += [assistant("Checked."), user(f"Which boat is Heron{n // 4}?")]
        self.assertGreater(kept, 20)

    def test_reasoning_is_counted_wherever_it_travels(self):
        text = LONG[:2000]
        for extra in (
            {"reasoning": text},
            {"reasoning_content": text},
            {"thinking": text},
            {"reasoning_details": [{"type": "reasoning.text", "text": text}]},
            {"reasoning_details": [{"type": "reasoning.encrypted", "data": "QUJD" * 700}]},
            {"thinking_blocks": [{"type": "thinking", "thinking": text, "signature": "s"}]},
            {"content": [{"type": "reasoning", "reasoning": text}]},
            {"content": [{"type": "redacted_thinking", "data": "QUJD" * 700}]},
        ):
            history = [TASK, *[assistant("Yes.") | extra, user("Go on.")] * 9]
            self.assertGreater(size(history), 9 * 400, extra)
            self.assertLess(len(dump(MemoryContext(1200).fit(history))), 9000, extra)

    def test_encrypted_reasoning_that_must_stay_fits_or_is_refused(self):
        history = [TASK, *exchange("responses", 1, [({}, "ok")], think=True)]
        history[1]["encrypted_content"] = "x" * 30_000
        self.assertEqual(MemoryContext(5200).fit(history), history)
        with self.assertRaisesRegex(ValueError, "about 5000 are encrypted.* max_tokens is 4000"):
            MemoryContext(4000).fit(history)
        later = MemoryContext(4000).fit([*history, assistant("Done."), user("Go on.")])
        self.assertNotIn(history[1], later)

    def test_a_late_result_stays_with_its_running_call(self):
        call, result = exchange("anthropic", 1, [({}, "started")])
        late = copy.deepcopy(result)
        result["content"][0]["status"] = "running"
        view = MemoryContext(200).fit(
            [TASK, call, result, *chatter(30), assistant("Waiting."), late]
        )
        self.assertEqual([m for m in view if m in (call, result, late)], [call, result, late])

    def test_what_a_provider_needs_back_stays(self):
        for item in (
            {"type": "compaction", "encrypted_content": "QUJD" * 50},
            {"type": "configuration_update", "reasoning": {"effort": "high"}},
            {"type": "additional_tools", "role": "developer", "tools": [{"name": "look"}]},
            {"role": "system", "output_config": {"effort": "low"}},
            assistant([{"type": "compaction", "content": LONG[:300], "signature": "s"}]),
        ):
            self.assertIs(MemoryContext(400).fit([item, TASK, *chatter(40)])[0], item)

    def test_items_whose_other_half_the_server_holds(self):
        hosted = {"execution": "server", "call_id": None}
        for items in (
            [{"id": "fc_1"}, {"type": "function_call_output", "call_id": "c", "output": "ok"}],
            [{"type": "tool_search_call"} | hosted, {"type": "tool_search_output"} | hosted],
        ):
            self.assertEqual(MemoryContext(400).fit([TASK, *chatter(40), *items])[-2:], items)

    def test_other_responses_tools(self):
        call = {"type": "shell_call", "call_id": "s", "action": {"commands": ["ls"]}}
        output = {
            "type": "shell_call_output",
            "call_id": "s",
            "output": [{"stdout": LONG, "stderr": ""}],
        }
        view = MemoryContext(100).fit([TASK, call, output])
        self.assertEqual(view[:2], [TASK, call])
        self.assertIn("#2 omitted", view[2]["output"][0]["stdout"])

    def test_text_in_other_places_is_counted_and_cut(self):
        patch = {"type": "apply_patch_call", "call_id": "p", "operation": {"diff": LONG}}
        for tail in (
            [assistant("Yes.") | {"reasoning_content": LONG}],
            [user([{"type": "document", "source": {"type": "text", "data": LONG * 9}}])],
            [patch, {"type": "apply_patch_call_output", "call_id": "p", "status": "completed"}],
        ):
            self.assertLess(len(dump(MemoryContext(1200).fit([TASK, *tail]))), 6000)

    def test_sdk_objects_and_null_fields(self):
        block = mock.Mock(model_dump=lambda **_: {"type": "text", "text": LONG})
        history = [
            TASK,
            assistant([block]) | {"refusal": None, "tool_calls": None, "audio": None},
            user("Go on."),
        ]
        self.assertIn("#1 omitted", blocks(MemoryContext(300).fit(history)[1])[0]["text"])

    def test_malformed_messages_are_named_by_index(self):
        _, result = exchange("chat", 1, [({}, "ok")])
        loop = {"role": "user"}
        loop["content"] = [loop]
        for bad, cause in (
            (["text"], "must be a dict"),
            ([7], "unknown format.*Gemini"),
            ([{"from": "human", "value": "x"}], "unknown format.*Bedrock"),
            ([{"role": "user", "parts": [{"type": "text", "text": "x"}]}], "unknown format"),
            ([{"content": "x"}], "'role' is missing"),
            ([{"role": "robot", "content": "x"}], "unknown role"),
            ([user(None)], "'content' is missing"),
            ([user(5)], "cannot be int"),
            ([result], "no call"),
            ([loop], "nested"),
        ):
            self.assertRaisesRegex(
                ValueError, f"message 1: .*{cause}", MemoryContext(999).fit, [TASK, *bad]
            )
        self.assertRaisesRegex(ValueError, "empty", MemoryContext(9).fit, [])
        self.assertRaisesRegex(TypeError, "list", MemoryContext(9).fit, "hello")
        self.assertRaisesRegex(ValueError, "max_tokens", MemoryContext, 0)
        self.assertRaisesRegex(ValueError, "'look'", MemoryContext, 9, tool_kinds={"look": "see"})
        self.assertRaisesRegex(TypeError, "tool_kinds", MemoryContext, 9, tool_kinds=["look"])
        self.assertRaisesRegex(TypeError, "is_observation", MemoryContext, 9, is_observation=1)


class TestResponses(unittest.TestCase):
    def test_a_result_whose_call_the_server_holds_stays(self):
        output = {"type": "function_call_output", "call_id": "c", "output": "412 crates"}
        self.assertEqual(MemoryContext(99).fit([output]), [output])
        self.assertIn(output, MemoryContext(300).fit([TASK, output, *chatter(40)]))

    def test_a_result_that_comes_after_the_user_has_spoken(self):
        call, output = exchange("responses", 1, [({}, "412 crates")])
        history, warm = [TASK, call, user("Hurry."), output, *chatter(30)], MemoryContext(300)
        self.assertIn("interrupted", shown(warm.fit(history[:3])))
        self.assertEqual(warm.fit(history[:5]), history[:5])
        self.assertIn("interrupted", shown(warm.fit(history[:3])))
        for view in views(history):
            self.assertEqual(call in view, output in view)

    def test_an_unknown_item_is_charged_for_and_goes_with_its_neighbour(self):
        item = {"type": "weather_report", "forecast": "Gales from the north-west. " * 5}
        self.assertGreater(size([item]), 30)
        budgets = range(200, 1400, 20)
        for place, neighbour in ((9, 10), (10, 9)):  # before a reply, and after one
            history, warm = [TASK, *chatter(30)], MemoryContext(500)
            history.insert(place, item)
            having = [view for view in views(history, budgets) if item in view]
            self.assertTrue(0 < len(having) < len(budgets))
            for view in having:
                beside = view[view.index(item) + neighbour - place]
                self.assertIn(history[neighbour]["content"], beside["content"])
            for stop in (*range(1, 30), place + 1):
                self.assertEqual(warm.fit(history[:stop]), MemoryContext(500).fit(history[:stop]))
        with self.assertRaisesRegex(ValueError, "unknown format.*'human'.*pydantic-ai"):
            MemoryContext(99).fit([{"type": "human", "data": {"content": "Hello."}}])

    def test_a_videos_frame_costs_what_an_image_does(self):
        frames = {"frames": [{"image_url": f"data:image/jpeg;base64,{'QUJD' * 9000}"}]}
        output = {"type": "video_read_call_output", "call_id": "v", "output": frames}
        self.assertLess(size([output]), 1100)

    def test_no_result_is_made_up_for_a_call_of_an_unknown_type(self):
        history = [TASK, {"type": "sonar_call", "call_id": "s"}, user("Go on.")]
        self.assertEqual(MemoryContext(99).fit(history), history)

    def test_a_large_compaction_item_counts_in_full(self):
        item = {"type": "compaction", "encrypted_content": "QUJD" * 5000}
        history = [item, TASK, *chatter(40)]
        view = MemoryContext(3800).fit(history)
        self.assertEqual(view[:2], [item, TASK])
        self.assertLessEqual(size(view), 3800)
        self.assertRaisesRegex(ValueError, "need 33", MemoryContext(800).fit, history)

    def test_a_hosted_change_has_its_line(self):
        sent = {"type": "mcp_call", "id": "m", "name": "send_mail", "server_label": "post"}
        sent |= {"arguments": json.dumps({"to": "ada@example.com", "body": LONG}), "error": "full"}
        view = MemoryContext(400).fit([TASK, sent, *chatter(40)])
        self.assertRegex(shown(view), r"send_mail\(ada@example.com, body=.*\) -> error")

    def test_an_approved_call_stays_with_its_approval_and_has_one_line(self):
        call = {"name": "send_mail", "server_label": "post", "arguments": '{"to": "ada@b.example"}'}
        items = [
            {"type": "mcp_approval_request", "id": "r", **call},
            {"type": "mcp_approval_response", "approval_request_id": "r", "approve": True},
            {"type": "mcp_call", "id": "m", "approval_request_id": "r", "output": "Sent.", **call},
        ]
        for view in views([TASK, *chatter(9), *items, *chatter(20)]):
            kept = [item for item in items if item in view]
            self.assertIn((kept, shown(view).count("send_mail(")), [(items, 0), ([], 1)])

    def test_tool_media_gives_way_to_input_text(self):
        call, output = exchange("responses", 1, [({}, "")])
        output["output"] = [{"type": "input_image", "image_url": PICTURE}]
        block = MemoryContext(200).fit([TASK, call, output])[2]["output"][0]
        self.assertEqual(block, {"type": "input_text", "text": "[… media of #2 omitted …]"})


class TestAnthropic(unittest.TestCase):
    def test_a_server_call_stays_with_its_result_in_a_later_message(self):
        use = {
            "type": "server_tool_use",
            "id": "s",
            "name": "web_search",
            "input": {"query": "tide"},
        }
        page = {"type": "web_search_result", "title": "Tides", "encrypted_content": "QUJD" * 300}
        found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]}
        self.assertGreater(size([assistant([found])]), 200)
        for between in ([], exchange("anthropic", 1, [({}, "ok")])):
            opening = assistant([use, *(between[0]["content"] if between else [])])
            answer = assistant([found, text("High tide is at noon.")])
            history = [
                TASK,
                *chatter(9),
                opening,
                *between[1:],
                answer,
                user("Go on."),
                *chatter(9),
            ]
            seen = set()
            for view in views(history, range(300, 2400, 90)):
                kept = [b for m in view for b in blocks(m) if b in (use, found)]
                seen.add(len(kept))
                self.assertTrue(not kept or any(blocks(m)[0] == found for m in view))
            self.assertEqual(seen, {0, 2})

    def test_a_page_that_the_server_fetched_is_cut_and_can_be_recalled(self):
        page = {"type": "document", "source": {"type": "text", "data": f"Tides. {LONG}"}}
        use = {"type": "server_tool_use", "id": "s", "name": "web_fetch", "input": {"url": "u"}}
        found = {"type": "web_fetch_tool_result", "tool_use_id": "s", "content": {"content": page}}
        history = [TASK, assistant([use, found]), user("Go on.")]
        self.assertLessEqual(size(MemoryContext(400).fit(history[:2])), 400)
        self.assertIn("Tides.", MemoryContext(400).recall(history, ref=1))

    def test_signed_reasoning_as_langchain_wraps_it_is_whole_or_gone(self):
        for block in (
            {"type": "reasoning", "reasoning": LONG[:900], "extras": {"signature": "s"}},
            {
                "type": "reasoning_content",
                "reasoning_content": {"text": LONG[:900], "signature": "s"},
            },
        ):
            history = [TASK, *chatter(30), assistant([block, text("Yes.")]), user("Go on.")]
            self.assertNotIn("signature", dump(MemoryContext(900).fit(history)))
            self.assertEqual(MemoryContext(2000, thinking="keep").fit(history * 2)[-2], history[-2])

    def test_a_turn_of_nothing_but_thinking_leaves_a_mark(self):
        thought = {"type": "thinking", "thinking": "Hmm.", "signature": "s"}
        history = [TASK, *chatter(30), assistant([thought]), user("Well?"), *chatter(1)]
        for view in views(history, range(300, 700, 50)):
            self.assertNotIn("uu", "".join(message["role"][0] for message in view))

    def test_a_system_message_keeps_a_legal_place(self):
        history = [TASK, *chatter(40)]
        for place in (61, 31, 11):
            history.insert(place, {"role": "system", "content": f"Rule {place} holds."})
        for view in views(history):
            self.assertEqual(said(view, "system"), said(history, "system"))
            self.assertNotRegex("".join(m["role"][0] for m in view), "^s|as|su")

    def test_an_expired_system_message_costs_nothing_and_a_live_one_does(self):
        def reminder(words):
            return {"role": "system", "clear_at": "next_user_message", "content": words}

        history, context, last = [TASK, reminder(LONG * 3)], MemoryContext(4000), []
        compactions = 0
        for n in range(150):
            history += [*chatter(1, n), reminder(f"Reminder {n}. {LONG[:150]}")]
            view = context.fit(history)
            self.assertEqual(view[-2:], history[-2:])
            self.assertLessEqual(size(view) + size([user(view[-1]["content"])]), 4000)
            self.assertNotRegex("".join(m["role"][0] for m in view), "^s|as|su|ss")
            compactions, last = compactions + (view[: len(last)] != last), view
        self.assertTrue(0 < compactions < 25, compactions)
        self.assertEqual(view, MemoryContext(4000).fit(history))

    def test_a_compaction_block_stays_while_the_result_beside_it_is_cut(self):
        call, result = exchange("anthropic", 1, [({}, LONG * 3)])
        call["content"].insert(0, block := {"type": "compaction", "content": "So far, so good."})
        for tail in ([], chatter(40)):
            view = MemoryContext(500).fit([TASK, call, result, *tail])
            self.assertEqual((view[1]["content"][0], broken_rules("anthropic", view)), (block, []))

    def test_a_replaced_image_keeps_its_cache_marker(self):
        message, marker = picture("anthropic", "Is it sound?"), {"type": "ephemeral"}
        message["content"][0]["cache_control"] = marker
        self.assertEqual(
            MemoryContext(99).fit([message])[0]["content"][0],
            text("[… media of #0 omitted …]") | {"cache_control": marker},
        )

    def test_documents_are_charged_by_what_they_hold(self):
        pdf = b"%PDF-1.4 /Type /Pages" + b" << /Type /Page >>" * 7
        for block, least in (
            ({"type": "document", "source": {"type": "content", "content": [text(LONG)]}}, 2000),
            ({"type": "document", "source": {"data": base64.b64encode(pdf).decode()}}, 7000),
            ({"document": {"format": "pdf", "source": {"bytes": pdf}}}, 7000),
            ({"document": {"format": "txt", "source": {"bytes": LONG.encode()}}}, 2000),
            ({"document": {"format": "txt", "source": {"text": LONG}}}, 2000),
        ):
            self.assertTrue(least < size([user([block])]) < least + 1000, block.keys())
            self.assertLess(len(dump(MemoryContext(300).fit([user([block])]))), 1500)


class TestChat(unittest.TestCase):
    def test_deepseek_gets_reasoning_on_the_messages_that_we_write(self):
        history = [TASK, *step("look", {}, LONG), *chatter(40)]
        self.assertNotIn("reasoning_content", dump(MemoryContext(300).fit(history)))
        history = [
            m | {"reasoning_content": "Hm."} if m["role"] == "assistant" else m for m in history
        ]
        reasons = [
            m.get("reasoning_content")
            for v in views(history)
            for m in v
            if m["role"] == "assistant"
        ]
        self.assertEqual(set(reasons), {"Hm.", " "})

    def test_what_ollama_and_legacy_functions_allow(self):
        for message in (
            {"role": "user"},
            {"role": "user", "content": None, "images": None, "thinking": None},
            {"role": "tool", "content": "ok"},
            {"role": "function", "name": "look", "content": "ok"},
        ):
            self.assertEqual(MemoryContext(99).fit([TASK, message]), [TASK, message])

    def test_an_image_that_nothing_can_replace_leaves_a_mark(self):
        view = MemoryContext(99).fit([picture("ollama", "Is it sound?")])
        self.assertEqual(view, [user("Is it sound?\n[… media of #0 omitted …]") | {"images": []}])

    def test_a_cache_point_among_typed_blocks(self):
        message = user([text(LONG), {"cachePoint": {"type": "default"}}])
        self.assertEqual(MemoryContext(99).fit([message])[0]["content"][1], message["content"][1])


class TestBedrock(unittest.TestCase):
    def test_cache_points_stay_and_a_failure_is_told(self):
        history = formats.to_bedrock([TASK, *step("book", {"id": "B7"}, LONG, "anthropic")])
        history[2]["content"][0]["toolResult"]["status"] = "error"
        for message in history:
            message["content"].append(point := {"cachePoint": {"type": "default"}})
        self.assertEqual([m["content"][-1] for m in MemoryContext(200).fit(history)], [point] * 3)
        view = MemoryContext(300).fit(history + formats.to_bedrock(chatter(40)))
        self.assertIn("book(B7) -> error", dump(view))

    def test_guarded_words_are_the_users(self):
        rule = user([{"guardContent": {"text": {"text": "Never move the red barge."}}}])
        history = formats.to_bedrock([TASK, *chatter(60)])
        history[20] = rule
        self.assertIn(rule, MemoryContext(400).fit(history))


class TestGemini(unittest.TestCase):
    def test_results_are_paired_by_name_in_either_spelling(self):
        calls = [
            {"functionCall": {"name": n, "args": {"id": "B7"}}} for n in ("book", "pay", "ship")
        ]
        results = [
            {"functionResponse": {"name": "pay", "response": {"error": "card declined"}}},
            {"functionResponse": {"name": "book", "response": {"result": "Booked. " + LONG}}},
        ]
        history = [
            {"parts": [{"text": "Book it."}]},
            {"role": "model", "parts": calls},
            {"parts": results},
        ]
        history += formats.to_gemini(chatter(40))
        view = dump(MemoryContext(300).fit(history))
        for line in (
            "book(B7) -> returned",
            r"pay(B7) -> error: \"card declined",
            "ship(B7) -> interrupted",
        ):
            self.assertIn(line, view)
        mended = MemoryContext(9999).fit(history)[2]["parts"]
        self.assertEqual([p["functionResponse"]["name"] for p in mended], ["pay", "book", "ship"])

    def test_a_note_is_never_put_into_a_signed_text(self):
        history = formats.to_gemini([TASK, *chatter(40)])
        for message in history[1::2]:
            message["parts"][0]["thoughtSignature"] = "QUJD"
        signed = [message["parts"][0] for message in history[1::2]]
        for view in views(history):
            self.assertIn("omitted", dump(view))
            for part in (p for m in view for p in m["parts"] if "thoughtSignature" in p):
                self.assertIn(part, signed)

    def test_a_streamed_reply_is_quoted_as_one(self):
        chunks = [assistant("I could not confirm that"), assistant(f" it is cancelled.\n\n{LONG}")]
        history = formats.to_gemini([TASK, *chunks, user("Go on."), *chatter(40)])
        self.assertIn("not confirm that it is cancelled.", dump(MemoryContext(400).fit(history)))

    def test_bare_texts_and_parts(self):
        file = {"file_data": {"file_uri": "files/chart", "mime_type": "image/png"}}
        history = ["Audit the quay.", [file, "Here it is."], {"text": "Go on."}]
        self.assertEqual(MemoryContext(2000).fit(history), history)
        self.assertRegex(MemoryContext(99).fit([LONG])[0], "^The water(?s:.*)omitted")


class TestPydanticAI(unittest.TestCase):
    def test_a_system_prompt_stays_whole_while_the_request_beside_it_is_cut(self):
        history = formats.to_pydantic_ai([user(f"Audit the quay. {LONG}"), *chatter(40)])
        history[0]["parts"].insert(
            0, system := {"part_kind": "system-prompt", "content": LONG[:2000]}
        )
        for stop in (1, len(history)):
            view = MemoryContext(900).fit(history[:stop])
            self.assertEqual(view[0]["parts"][0], system)
            self.assertRegex(view[0]["parts"][1]["content"], "^Audit the quay(?s:.*)omitted")
            self.assertLessEqual(size(view), 900)

    def test_a_dataclass_that_a_tool_returned_is_counted_whole(self):
        history = formats.to_pydantic_ai([TASK, *step("look", {}, "", "anthropic")])
        history[2]["parts"][0]["content"] = make_dataclass("Page", ["metadata"])(LONG)
        self.assertIn("#2 omitted", MemoryContext(400).fit(history)[2]["parts"][0]["content"])

    def test_the_newest_instructions_are_counted(self):
        history = formats.to_pydantic_ai([TASK, *chatter(40)])
        history[0]["instructions"] = history[-1]["instructions"] = LONG[:2000]
        sent = size(MemoryContext(900).fit(history))
        self.assertTrue(200 < sent <= 900 - estimate_tokens(LONG[:2000]), sent)

    def test_a_denial_keeps_its_reason_and_a_retry_is_not_the_user(self):
        history = formats.to_pydantic_ai(
            [TASK, *step("ship", {}, "Not before May.", "anthropic"), *chatter(60)]
        )
        history[2]["parts"][0]["outcome"] = "denied"
        history[-1]["parts"] = [{"part_kind": "retry-feedback", "content": [{"msg": "not JSON"}]}]
        context = MemoryContext(400)
        self.assertIn(history[2], context.fit(history))
        self.assertEqual(context.explain()[-3]["reason"], "newest request")
