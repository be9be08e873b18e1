"""The gateway loads this by its name in config.yaml. See docs/gateway.md."""

from fading_memory import for_litellm

trim = for_litellm(64_000)  # add watch=True to change nothing, and log what it would have sent
