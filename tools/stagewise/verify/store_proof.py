"""Proves that what one engine stores is a hit for another."""

import time
from collections.abc import Callable

from stagewise.errors import StagewiseError
from stagewise.verify.answers import distance
from stagewise.verify.checks import Check, Watch, judge_answers, unanswered
from stagewise.verify.prompts import LONG_PROMPT, draw_prompts, new_name
from stagewise.verify.server import NEW_TOKENS, Server

STORE_SECONDS = 10
_QUIET_SECONDS = 1
_STORED = "vllm:aibrix_chunks_stored_total"
_NO_HIT = (
    "The reader computed a prompt that the writer had answered. Check that both have "
    "the store's connector, one L2 and namespace, and the same weights, attention "
    "backend and block size. Look in both logs for KV store errors."
)


def prove_store(
    writer: Server, reader: Server, tolerance: float, report: Callable[[str], None]
) -> list[Check]:
    """The reader has never seen the prompt's salt, so only the store can have it."""
    length = min(LONG_PROMPT + NEW_TOKENS, writer.max_length, reader.max_length)
    prompt, _ = draw_prompts(reader, length - NEW_TOKENS)
    try:
        report("Sending a prompt to the writer")
        stored = writer.metrics().get(_STORED, 0)
        writer.answer(prompt, name := new_name(), length=1)
        report("Sending it to the reader")
        own = reader.answer(prompt, new_name())
        _wait_for_store(writer, stored)
        watch = Watch(reader)
        loaded = reader.answer(prompt, name)
    except StagewiseError as error:
        return [unanswered(error)]
    return [
        judge_answers(distance(own, loaded), len(prompt), tolerance, "reader"),
        watch.judge_received("store", "reader", 1, _NO_HIT),
    ]


def _wait_for_store(writer: Server, before: float) -> None:
    """Until the count has risen and come to rest. Another store gets all the time."""
    deadline, last = time.monotonic() + STORE_SECONDS, before
    while time.monotonic() < deadline:
        now = writer.metrics().get(_STORED, 0)
        if before < now == last:
            return
        last = now
        time.sleep(_QUIET_SECONDS)
