"""Proves that what one engine stores is a hit for another."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from stagewise.errors import StagewiseError
from stagewise.verify.answers import distance
from stagewise.verify.checks import Check, Watch, unanswered
from stagewise.verify.noise import Judge, Sample, measure_noise
from stagewise.verify.plan import Plan
from stagewise.verify.prompts import draw_prompts, new_name
from stagewise.verify.server import Server

STORE_SECONDS = 10
_QUIET_SECONDS = 1
_LEAST = 2500
_STORED = "vllm:aibrix_chunks_stored_total"
_NO_HIT = (
    "The reader computed a prompt that the writer had answered. Check that both have "
    "the store's connector, one L2 and namespace, and the same weights, attention "
    "backend and block size. Look in both logs for KV store errors."
)


def prove_store(
    writer: Server, reader: Server, plan: Plan, report: Callable[[str], None]
) -> list[Check]:
    """The reader has never seen the prompt's salt, so only the store can have it."""
    # A store keeps whole chunks, so a short prompt would show nothing.
    longest = max(_LEAST, *plan.choose_lengths(writer, reader))
    lengths = plan.choose_lengths(writer, reader, usual=[longest])
    judge = Judge(plan.tolerance)

    def store(length: int) -> Callable[[], Sample]:
        """Returns what has the reader load the prompt."""
        (prompt, _), name = draw_prompts(reader, length), new_name()
        writers, own = writer.answer(prompt, name), reader.answer(prompt, new_name())
        noise = measure_noise(reader, prompt, own, writers)
        return lambda: Sample(length, distance(own, reader.answer(prompt, name)), noise)

    def trials(together: list[int]) -> tuple[list[Sample], Check]:
        with ThreadPoolExecutor(len(together)) as pool:
            report("Sending prompts to the writer")
            stored = writer.metrics().get(_STORED, 0)
            loads = [*pool.map(store, together)]
            _wait_for_store(writer, stored)
            report("Sending them to the reader")
            watch = Watch(reader)
            samples = [*pool.map(lambda load: load(), loads)]
        # Whole chunks make up more than half of a prompt that has any.
        *_, last = together
        least = (together.count(last) - 1) * last // 2 + 1
        return samples, watch.judge_received("store", "reader", least, _NO_HIT)

    try:
        judge.samples, hit = trials(
            lengths + [lengths[-1]] * (plan.load - len(lengths))
        )
        judge.confirm(lambda length: trials([length])[0][0])
    except StagewiseError as error:
        return [unanswered(error)]
    return [judge.verdict("reader"), hit]


def _wait_for_store(writer: Server, before: float) -> None:
    """Until the count has risen and come to rest. Another store gets all the time."""
    deadline, last = time.monotonic() + STORE_SECONDS, before
    while time.monotonic() < deadline:
        now = writer.metrics().get(_STORED, 0)
        if before < now == last:
            return
        last = now
        time.sleep(_QUIET_SECONDS)
