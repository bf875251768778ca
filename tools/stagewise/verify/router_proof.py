"""Proves the engines behind a router, which splits every request.

No prompt can be kept from being split, but a decoder does compute the KV of what
it generates. So it first writes a text from one token. A start of that text, sent
as a prompt, must then give the odds that the decoder had at that place. The shortest
starts move next to no KV, so they show the engines' noise.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import fmean

from stagewise.errors import StagewiseError
from stagewise.verify.answers import Answer, distance
from stagewise.verify.checks import FAIL, PASS, UNKNOWN, Check, Counts, unanswered
from stagewise.verify.endpoint import Endpoint
from stagewise.verify.noise import Judge, Sample
from stagewise.verify.plan import MEDIUM, SHORT, Plan
from stagewise.verify.prompts import KEPT_TOKENS, draw_prompts, new_name
from stagewise.verify.router import Router
from stagewise.verify.server import NEW_TOKENS

_CURE = (
    "Check that the router splits every request and passes kv_transfer_params on, and "
    "look in the decoders' logs for failed loads."
)


def prove_router(
    router: Router,
    plan: Plan,
    report: Callable[[str], None],
    decoders: Sequence[Endpoint] = (),
) -> list[Check]:
    """Only a prompt's first step can be compared, so each length stands for several."""
    ends = plan.choose_lengths(router, usual=[SHORT, 100, MEDIUM])
    judge = Judge(plan.tolerance)
    received: list[list[bool | None]] = []
    text: list[int] = []
    counts, counted = Counts(decoders), list[Check]()

    def trial(length: int) -> tuple[float, bool | None]:
        answer = router.answer(text[:length], new_name(), length=1)
        step = slice(length - 1, length)
        count = answer.received
        return (
            distance(Answer(own.tokens[step], own.steps[step]), answer),
            None if count is None else count >= length - KEPT_TOKENS,
        )

    def run(end: int) -> None:
        lengths = range(max(end - NEW_TOKENS, 1) + 1, end + 1)
        repeats = max(1, -(-plan.load // len(lengths)))
        with ThreadPoolExecutor(len(lengths) * repeats) as pool:
            results = [*pool.map(trial, [*lengths] * repeats)]
        if decoders:
            counted.append(counts.judge([*lengths] * repeats, _CURE))
        for start in range(0, len(results), len(lengths)):
            errors, said = zip(*results[start : start + len(lengths)])
            received.append([*said])
            judge.samples.append(Sample(end, fmean(errors), noise))

    try:
        report("Having a decoder write a text")
        words, _ = draw_prompts(router, SHORT)
        words = router.usable(sorted(set(words)))
        text, own = router.write(words, ends[-1], new_name())
        report("Sending short prompts one at a time")
        noise = [trial(length)[0] for length in range(2, 2 + NEW_TOKENS)]
        report("Sending longer prompts together")
        counts.restart()
        for end in ends:
            run(end)
    except StagewiseError as error:
        check = unanswered(error)
        # A front end that takes less than vLLM's API may still serve its clients.
        if error.code == "bad-request" and not text and router.serves_plain_requests():
            check = replace(check, result=UNKNOWN)
        return [check]
    transfer = _judge_transfer(received)
    if counted and any(None in each for each in received):
        by_result = {check.result: check for check in counted}
        transfer = by_result.get(FAIL) or by_result.get(UNKNOWN) or counted[-1]
    return [judge.verdict("decoder"), transfer]


def _judge_transfer(runs: Sequence[Sequence[bool | None]]) -> Check:
    """By run of lengths, whether a decoder received each prompt's KV, if it said."""
    every = [each for run in runs for each in run]
    missed = f"A decoder computed {every.count(False)} of {len(every)} prompts itself."
    # Some pairs that work recompute one length in each block's worth.
    if any(run.count(False) > 1 for run in runs):
        return Check("transfer", FAIL, f"{missed} {_CURE}")
    if None in every:
        return Check(
            "transfer",
            UNKNOWN,
            "A reply does not say how much KV was received. Its decoder is stock or "
            "has older patches, or the router drops vllm_xargs or kv_transfer_params. "
            "Add --metrics with the address of each decoder's metrics.",
        )
    if False in every:
        return Check("transfer", UNKNOWN, f"{missed} See the decoders' logs for why.")
    return Check(
        "transfer", PASS, f"A decoder received the KV of {len(every)} prompts."
    )
