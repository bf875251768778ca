"""Proves the engines behind a router, which splits every request.

No prompt can be kept from being split, but a decoder does compute the KV of what
it generates. So it first writes a text from one token. A start of that text, sent
as a prompt, must then give the odds that the decoder had at that place.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from stagewise.errors import StagewiseError
from stagewise.verify.answers import Answer, distance
from stagewise.verify.checks import (
    FAIL,
    PASS,
    UNKNOWN,
    Check,
    judge_answers,
    unanswered,
)
from stagewise.verify.prompts import KEPT_TOKENS, PROMPT_LENGTHS, draw_prompts, new_name
from stagewise.verify.server import NEW_TOKENS, Server


def prove_router(
    router: Server, tolerance: float, report: Callable[[str], None]
) -> list[Check]:
    """Only a prompt's first step can be compared, so each length stands for several."""
    room = router.max_length - NEW_TOKENS
    ends = sorted({min(length, room) for length in PROMPT_LENGTHS})
    runs = [range(end - NEW_TOKENS + 1, end + 1) for end in ends]

    def trial(length: int) -> tuple[float, bool | None]:
        answer = router.answer(text[:length], new_name(), length=1)
        step = slice(length - 1, length)
        count = answer.received
        return (
            distance(Answer(own.tokens[step], own.steps[step]), answer),
            None if count is None else count >= length - KEPT_TOKENS,
        )

    try:
        report("Having a decoder write a text")
        words, _ = draw_prompts(router, ends[0])
        text, own = router.write(sorted(set(words)), ends[-1], new_name())
        report("Sending prompts one at a time")
        trials = [[*map(trial, runs[0])]]
        report("Sending longer prompts together")
        with ThreadPoolExecutor(NEW_TOKENS) as pool:
            trials += ([*pool.map(trial, run)] for run in runs[1:])
    except StagewiseError as error:
        return [unanswered(error)]
    worst = max(fmean(apart for apart, _ in run) for run in trials)
    answers = judge_answers(worst, ends[-1], tolerance, "decoder")
    return [answers, _judge_transfer([[got for _, got in run] for run in trials])]


def _judge_transfer(runs: Sequence[Sequence[bool | None]]) -> Check:
    """By run of lengths, whether a decoder received each prompt's KV, if it said."""
    every = [each for run in runs for each in run]
    missed = f"A decoder computed {every.count(False)} of {len(every)} prompts itself."
    # Some pairs that work recompute one length in each block's worth.
    if any(run.count(False) > 1 for run in runs):
        return Check(
            "transfer",
            FAIL,
            f"{missed} Check that the router splits every request and passes "
            "kv_transfer_params on, and look in the decoders' logs for failed loads.",
        )
    if None in every:
        return Check(
            "transfer",
            UNKNOWN,
            "A reply does not say how much KV was received. Its decoder is stock or "
            "has older patches, or the router drops vllm_xargs or kv_transfer_params. "
            "Name the engines themselves, with --prefill and --decode.",
        )
    if False in every:
        return Check("transfer", UNKNOWN, f"{missed} See the decoders' logs for why.")
    return Check(
        "transfer", PASS, f"A decoder received the KV of {len(every)} prompts."
    )
