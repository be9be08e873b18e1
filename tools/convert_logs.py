"""Turn the public agent logs of docs/results.md into OpenAI Chat, one conversation a line.

    python3 tools/convert_logs.py tau-bench gpt-4o-airline.json > airline.jsonl

tau-bench        a file of historical trajectories
tau2-bench       a file of simulation results; the user's own tool calls are left out
pi               session files; a compaction starts a new conversation, with its summary
openhands        a run's events, or lines that have them as "history"
mini-swe-agent   .traj.json files, as an object or as a list of messages
"""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

from memory_logs_files import History, read_records, tool_call
from memory_report import make_parser, run

Converter = Callable[[list[Any]], Iterator[History]]


def said(role: str, text: str | None, calls: Any = ()) -> dict[str, Any]:
    message: dict[str, Any] = {"role": role, "content": text or (None if calls else "")}
    made = [tool_call(call["id"], call["name"], call["arguments"]) for call in calls or ()]
    return message | {"tool_calls": made} if made else message


def result(call_id: str, text: str | None) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call_id, "content": text or ""}


def text_of(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if block["type"] == "text")


def tau_bench(runs: list[Any]) -> Iterator[History]:
    for trial in runs:
        yield [
            {k: v for k, v in m.items() if v is not None or k == "content"} for m in trial["traj"]
        ]


def tau2_bench(files: list[Any]) -> Iterator[History]:
    for results in files:
        policy = results.get("info", {}).get("environment_info", {}).get("policy")
        for simulation in results["simulations"]:
            history = [said("system", policy)] if policy else []
            for m in simulation["messages"]:
                if m["role"] == "tool" and m.get("requestor") != "user":
                    history.append(result(m["id"], m["content"]))
                elif m["role"] == "assistant" or (m["role"] == "user" and not m.get("tool_calls")):
                    history.append(said(m["role"], m["content"], m.get("tool_calls")))
            yield history


def pi(entries: list[Any]) -> Iterator[History]:
    """Thinking, and calls that were aborted before they ran, are left out."""
    answered = {entry.get("message", {}).get("toolCallId") for entry in entries}
    history: History = []
    for entry in entries:
        m: Any = entry["message"] if entry["type"] == "message" else {"role": None}
        if entry["type"] == "compaction":
            yield history
            history = [said("user", entry["summary"])]
        elif m["role"] == "toolResult":
            history.append(result(m["toolCallId"], text_of(m["content"])))
        elif m["role"] in ("user", "assistant"):
            blocks = [] if isinstance(m["content"], str) else m["content"]
            calls = [b for b in blocks if b["type"] == "toolCall" and b["id"] in answered]
            if calls or text_of(m["content"]):
                history.append(said(m["role"], text_of(m["content"]), calls))
    yield history


def openhands(records: list[Any]) -> Iterator[History]:
    for events in [record["history"] for record in records if "history" in record] or [records]:
        history: History = []
        for event in events:
            if not (made := event.get("tool_call_metadata")):
                if event.get("action") == "message":
                    role = "user" if event["source"] == "user" else "assistant"
                    history.append(said(role, event["args"]["content"]))
            elif "observation" in event:
                history.append(result(made["tool_call_id"], event["content"]))
            else:  # the response has all of a step's calls, and each action repeats it
                reply = made["model_response"]["choices"][0]["message"]
                calls = [{"id": c["id"], **c["function"]} for c in reply["tool_calls"]]
                own = [call for call in calls if call["id"] == made["tool_call_id"]]
                history.append(said("assistant", reply["content"] if own == calls[:1] else "", own))
        yield history


def mini_swe_agent(runs: list[Any]) -> Iterator[History]:
    for trial in [{"messages": runs}] if "role" in runs[0] else runs:  # early files are a bare list
        kept = ("role", "content", "tool_calls", "tool_call_id")
        messages = (m for m in trial["messages"] if m["role"] != "exit")
        yield [{key: m[key] for key in kept if key in m} for m in messages]


CONVERTERS: dict[str, Converter] = {
    "tau-bench": tau_bench,
    "tau2-bench": tau2_bench,
    "pi": pi,
    "openhands": openhands,
    "mini-swe-agent": mini_swe_agent,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("source", choices=CONVERTERS)
    parser.add_argument("files", nargs="+")
    args = parser.parse_args()
    histories: list[History] = []
    for path in args.files:
        try:
            found = list(filter(None, CONVERTERS[args.source]([r for _, r in read_records(path)])))
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(f"{path}: not in the layout of {args.source} ({error!r})") from None
        if not found:
            raise ValueError(f"{path}: not in the layout of {args.source} (no messages)")
        histories += found
    for history in histories:
        print(json.dumps({"messages": history}))


if __name__ == "__main__":
    run(main)
