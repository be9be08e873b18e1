"""Run a real LiteLLM gateway on the loopback address, with its telemetry and its downloads off."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from tests.histories import TASK, exchange
from tests.support import ROOT

KEY = "sk-mock"
SYSTEM = "You look after the moorings of a small harbour. " * 60
LISTS = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"
ROUTES = {"chat": "chat/completions", "anthropic": "messages", "responses": "responses"}


def request_of(form, steps, berth="north"):
    """An agent's, after it has read so many files."""
    history = [{"role": "user", "content": f"{TASK['content']} Start at berth {berth}."}]
    for n in range(steps):
        lines = "".join(f"rope_{berth}_{n}_{k} = tension({k})\n" for k in range(50))
        history += exchange(form, n, [({"path": f"{berth}{n}.py"}, lines)], tool="read")
    if form == "anthropic":
        return {"model": "big", "max_tokens": 99, "system": SYSTEM, "messages": history}
    if form == "responses":
        return {"model": "small", "instructions": SYSTEM, "input": history}
    return {"model": "small", "messages": [{"role": "system", "content": SYSTEM}, *history]}


def history_in(request):
    return request.get("messages") or request["input"]


def items_of(request):
    """In the order in which a provider caches them, and without the marks that move."""

    def unmarked(item):
        if "role" in item and isinstance(item.get("content"), str):
            return item | {"content": [{"type": "text", "text": item["content"]}]}
        return {key: item[key] for key in item if key != "cache_control"}

    items = [request.get(key) for key in ("tools", "system", "instructions")] + history_in(request)
    return json.loads(json.dumps(items), object_hook=unmarked)


def prefix_of(before, after):
    same = takewhile(lambda pair: pair[0] == pair[1], zip(items_of(before), items_of(after)))
    return [item for item, _ in same]


class Gateway:
    def __init__(self, port, log):
        self.url, self.log = f"http://127.0.0.1:{port}", log

    def send(self, form, request):
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        body = json.dumps(request).encode()
        asked = urllib.request.Request(f"{self.url}/v1/{ROUTES[form]}", body, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(asked, timeout=120) as reply:
            return reply.read().decode()


def config_for(provider, has_callback):
    models = {
        "big": ("anthropic/claude-opus-4-7", provider),
        "claude-*": ("anthropic/claude-*", provider),
        "small": ("openai/gpt-4o", f"{provider}/v1"),
        "mock": ("openai/gpt-5", f"{provider}/v1"),
    }
    listed = [
        {"model_name": name, "litellm_params": {"model": model, "api_base": url, "api_key": "mock"}}
        for name, (model, url) in models.items()
    ]
    settings = {"callbacks": ["callback.trim"] if has_callback else [], "telemetry": False}
    general = {"master_key": KEY}
    return {"model_list": listed, "litellm_settings": settings, "general_settings": general}


@contextmanager
def running_gateway(provider, arguments, workers=1):
    """`arguments` are those of `for_litellm`, as source. With none, it has no callback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        example = (ROOT / "examples/gateway/callback.py").read_text(encoding="utf-8")
        Path(home, "callback.py").write_text(example.replace("64_000", arguments), encoding="utf-8")
        config = json.dumps(config_for(provider, bool(arguments)))
        Path(home, "config.yaml").write_text(config, encoding="utf-8")
        env = {f"LITELLM_LOCAL_{name}": "True" for name in LISTS.split()}
        env |= {"HOME": home, "PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
        env |= {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
        command = ["litellm", "--config", "config.yaml", "--host", "127.0.0.1"]
        command += ["--port", str(port), "--num_workers", str(workers)]
        command += ["--timeout_worker_healthcheck", "120"]  # or a busy machine's worker is killed
        gateway = Gateway(port, Path(home, "log"))
        with gateway.log.open("wb") as log:
            server = subprocess.Popen(command, cwd=home, env=env, stdout=log, stderr=log)
        try:
            wait_for(server, gateway.log, port, workers)
            yield gateway
        finally:
            server.terminate()
            server.wait()


def wait_for(server, log, port, workers):
    for _ in range(1200):
        printed = log.read_text(encoding="utf-8")
        if server.poll() is not None:
            break
        if printed.count("Application startup complete") >= workers:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return
        time.sleep(0.25)
    raise RuntimeError(f"the gateway did not start:\n{printed[-3000:]}")
