"""Prompts on which a fault in the KV shows."""

import random
import uuid

from stagewise.verify.server import Server

# A decoder may compute so many of a prompt's last tokens itself.
KEPT_TOKENS = 3

_WORDS = "river stone apple window garden silver horse cloud table music winter bread"


def new_name() -> str:
    """A request's id, and its cache salt."""
    return f"stagewise-verify-{uuid.uuid4().hex}"


def draw_prompts(server: Server, length: int) -> tuple[list[int], list[int]]:
    """A prompt and a decoy that ends alike, each drawn from a few words of its own.

    A model can only guess what comes next. The odds that it gives depend on all the
    KV, so a fault shows in them long before it changes a token.
    """
    words, ids = random.sample(_WORDS.split(), 6), random.sample(range(100, 1000), 6)
    odds = (6, 3, 1)
    prompt, decoy = (
        server.tokenize(" ".join(random.choices(words[half], odds, k=length)))
        or random.choices(ids[half], odds, k=length)
        for half in (slice(3), slice(3, 6))
    )
    prompt = prompt[:length]
    return prompt, decoy[: length - KEPT_TOKENS] + prompt[-KEPT_TOKENS:]
