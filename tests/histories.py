"""Seeded chat histories in four formats, and an independent check of their rules."""

import json
import random
from itertools import pairwise

FORMATS = ("chat", "responses", "anthropic", "ollama")
PROSE = (
    "the tide came in over grey sand while gulls circled and boats rocked slowly 潮水 café".split()
)
PICTURE = "QUJD" * 3000


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def picture(form, text):
    url = f"data:image/png;base64,{PICTURE}"
    source = {"type": "base64", "media_type": "image/png", "data": PICTURE}
    if form == "ollama":
        return user(text) | {"images": [PICTURE]}
    return user(
        {
            "chat": [
                {"type": "text", "text": text},
                {"type": "image_url", "image_url": {"url": url}},
            ],
            "responses": [
                {"type": "input_text", "text": text},
                {"type": "input_image", "image_url": url, "detail": "auto"},
            ],
            "anthropic": [
                {"type": "image", "source": source},
                {"type": "text", "text": text},
            ],
        }[form]
    )


def exchange(form, n, pairs, think=False, tool="look"):
    """Calls and their results, from (arguments, output) pairs. Chat reuses its ids."""
    calls = [(f"c{n}_{i}", arguments, output) for i, (arguments, output) in enumerate(pairs)]
    if form == "chat":
        made = [
            {
                "id": c[-1],
                "type": "function",
                "function": {"name": tool, "arguments": json.dumps(a)},
            }
            for c, a, _ in calls
        ]
        results = [{"role": "tool", "tool_call_id": c[-1], "content": o} for c, _, o in calls]
        return [assistant(None) | {"tool_calls": made}, *results]
    if form == "ollama":
        made = [{"function": {"name": tool, "arguments": a}} for _, a, _ in calls]
        results = [{"role": "tool", "tool_name": tool, "content": o} for *_, o in calls]
        return [
            assistant("") | {"tool_calls": made} | ({"thinking": "Hmm."} if think else {}),
            *results,
        ]
    if form == "responses":
        reasoning = [{"type": "reasoning", "id": f"rs{n}", "summary": []}] * think
        mark = {"id": f"rs{n}-call"} if think else {}
        made = [
            {"type": "function_call", "call_id": c, "name": tool, "arguments": json.dumps(a)} | mark
            for c, a, _ in calls
        ]
        return [
            *reasoning,
            *made,
            *({"type": "function_call_output", "call_id": c, "output": o} for c, _, o in calls),
        ]
    thinking = [{"type": "thinking", "thinking": "Hmm.", "signature": f"sig{n}"}] * think
    made = [{"type": "tool_use", "id": c, "name": tool, "input": a} for c, a, _ in calls]
    return [
        assistant(thinking + made),
        user([{"type": "tool_result", "tool_use_id": c, "content": o} for c, _, o in calls]),
    ]


def random_history(form, seed, turns=14):
    """Returns the messages, and the lengths at which a model would be called."""
    rng = random.Random(seed)

    def prose():
        return " ".join(rng.choices(PROSE, k=rng.choice([1, 6, 20, 60, 500])))

    messages, stops = [{"role": "system", "content": "Be brief."}] * (form != "anthropic"), []
    for n in range(turns):
        text = f"Request {n}: {prose()}" + rng.choice(["", "?", ". Never be late."])
        messages.append(picture(form, text) if rng.random() < 0.1 else user(text))
        stops.append(len(messages))
        for k in range(rng.choice([0, 1, 3])):
            outputs = [
                f"SECRET_{n}x{k} {prose()}",
                json.dumps({"key": f"SECRET_{n}y{k}", "text": prose()}),
            ]
            pairs = [
                ({"query": prose(), "page": k}, rng.choice(outputs))
                for _ in range(rng.choice([1, 1, 3]))
            ]
            messages += exchange(form, f"{n}_{k}", pairs, think=rng.random() < 0.5)
            stops.append(len(messages))
        messages += [assistant(prose())] * (rng.random() < 0.9)
    return messages, stops


def blocks(message):
    content = message.get("content")
    return (
        content
        if isinstance(content, list)
        else [{"type": "text", "text": content}] * bool(content)
    )


def said(messages, *roles):
    """The text spoken in these roles, without tool results."""
    return "\n".join(
        b.get("text", "") for m in messages if m.get("role") in roles for b in blocks(m)
    )


def broken_rules(form, messages):
    problems, waiting, reasoning = [], [], set()
    if next(m.get("role") for m in messages if m.get("role") != "system") != "user":
        problems.append("does not open with the user")
    for i, m in enumerate(messages):
        calls = [call.get("id") for call in m.get("tool_calls", [])]
        calls += [b["id"] for b in blocks(m) if b["type"] == "tool_use"]
        calls += [m["call_id"]] if m.get("type") == "function_call" else []
        results = [b["tool_use_id"] for b in blocks(m) if b["type"] == "tool_result"]
        if m.get("role") == "tool" or m.get("type") == "function_call_output":
            results.append(m.get("tool_call_id", m.get("call_id")))
        if waiting and not results and m.get("type") != "function_call":
            problems.append(f"{i}: a call has no result")
        for key in results:
            waiting.remove(key) if key in waiting else problems.append(f"{i}: a result has no call")
        waiting += calls
        if m.get("type") == "reasoning":
            reasoning.add(m["id"] + "-call")
            problems += [f"{i}: lone reasoning"] * (messages[i + 1].get("id") not in reasoning)
        elif "id" in m and m["id"] not in reasoning:
            problems.append(f"{i}: a call without its reasoning")
        if form == "anthropic" and not (blocks(m) and all(b.get("text", True) for b in blocks(m))):
            problems.append(f"{i}: empty content")
        for call in [c["function"] for c in m.get("tool_calls", [])] + [m] * ("arguments" in m):
            arguments = call["arguments"] if form == "ollama" else json.loads(call["arguments"])
            problems += [f"{i}: arguments are no object"] * (not isinstance(arguments, dict))
    return problems + ["a call has no result"] * bool(waiting)


def kept_order(messages):
    """The rules of strict chat templates that a history keeps."""
    kinds = "".join("c" if m.get("tool_calls") else m.get("role", "?")[0] for m in messages)
    spoken = "".join(kind for kind in kinds if kind in "ua")
    rules = {
        "alternation": not spoken.startswith("a") and all(a != b for a, b in pairwise(spoken)),
        "no call after a reply": "ac" not in kinds,
        "no user after a result": "tu" not in kinds,
    }
    return {rule for rule, holds in rules.items() if holds}


def passages(messages):
    """All that a model reads, as (speaker, text). A call's text is its name and its arguments."""
    for m in messages:
        for key in ("reasoning", "reasoning_content", "thinking"):
            if isinstance(m.get(key), str):
                yield "thought", m[key]
        if m.get("role") == "tool" or "output" in m:
            yield "result", m.get("output") or "".join(b["text"] for b in blocks(m))
        for block in blocks(m) if m.get("role") != "tool" else ():
            if block["type"] == "tool_result":
                yield "result", "".join(b["text"] for b in blocks(block))
            elif "text" in block or "thinking" in block:
                yield (
                    m["role"] if "text" in block else "thought",
                    block.get("text", block.get("thinking")),
                )
        for name, arguments in calls_in(m):
            given = (
                arguments
                if isinstance(arguments, str)
                else json.dumps(arguments, ensure_ascii=False)
            )
            yield "call", name + given


def calls_in(message):
    listed = [call["function"] for call in message.get("tool_calls") or []]
    listed += [message] if message.get("type") == "function_call" else []
    used = [(b["name"], b["input"]) for b in blocks(message) if b["type"] == "tool_use"]
    return used + [(call["name"], call["arguments"]) for call in listed]


def shown(messages, *speakers):
    return "\n".join(text for who, text in passages(messages) if who in speakers or not speakers)


def characters(messages):
    """The size of a history with `count_tokens=len`, counted without the product's help."""
    return sum(4 + sum(len(text) for _, text in passages([m])) for m in messages)


def step(tool, arguments, output, form="chat", n=0):
    """One call and its result."""
    text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
    return exchange(form, n, [(arguments, text)], tool=tool)


def chatter(turns, start=0, berths=2):
    """Turns that repeat, with nothing to keep. They open with a reply and end on a request."""
    pairs = (
        [assistant(f"Berth {n % berths} is in order. " + "Nothing is amiss. " * 6), user("Go on.")]
        for n in range(start, start + turns)
    )
    return [message for pair in pairs for message in pair]


TASK = user("Audit the moorings of the north quay.")
LONG = "The water is calm and the ropes are sound. " * 200
