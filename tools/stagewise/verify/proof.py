"""The requests that prove a pair, and the verdicts on their answers."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.verify.answers import Answer, distance
from stagewise.verify.checks import (
    FAIL,
    PASS,
    UNKNOWN,
    Check,
    Watch,
    is_idle,
    unanswered,
)
from stagewise.verify.endpoint import Refused
from stagewise.verify.noise import Judge, Sample, measure_noise
from stagewise.verify.plan import Plan
from stagewise.verify.prompts import draw_prompts, new_name
from stagewise.verify.server import Server

# Well within the 30 s after which a lease would free the blocks anyway.
RELEASE_SECONDS = 10

_USAGE = "vllm:kv_cache_usage_perc"
_EXPIRED = "vllm:nixl_num_kv_expired_reqs_total"
_WRONG_KV = "The KV that arrived is not the prompt's."
_RECOMPUTED = (
    "The decoder recomputed the prompt. Check that it has a NIXL connector, and look "
    "in its log for failed loads."
)


@dataclass(frozen=True)
class _Decoy:
    """Distances that show what the decoder did with a decoy and the prompt's KV.

    Attributes:
        misled: Of that answer from the decoder's own to the prompt.
        control: Between the decoder's own answers to the decoy and to the prompt.
        recomputed: Of that answer from the decoder's own to the decoy.
    """

    misled: float
    control: float
    recomputed: float


def prove(
    prefill: Server, decode: Server, plan: Plan, report: Callable[[str], None]
) -> list[Check]:
    """Try one prompt alone, then the others at once, and then any load."""
    first, *others = lengths = plan.choose_lengths(prefill, decode)
    _nudge(prefill)
    at_prefill, at_decode = Watch(prefill), Watch(decode)
    judge = Judge(plan.tolerance)
    held: list[float] = []
    offered: list[int] = []
    decoys: list[_Decoy] = []

    def trial(length: int, watch: bool = False) -> Sample:
        prompt, decoy = draw_prompts(decode, length)

        def disaggregate(told: list[int]) -> tuple[Answer, dict[str, Any]]:
            params = prefill.prefill(prompt, name := new_name())
            if watch:
                held.append(_usage_above(prefill, at_prefill.before.get(_USAGE, 0)))
            return decode.answer(told, name, params), params

        split, params = disaggregate(prompt)
        own = decode.answer(prompt, new_name())
        noise = measure_noise(decode, prompt, own, prefill.answer(prompt, new_name()))
        # A pair that checks prompts would see through a decoy.
        if not params.get("remote_input_proof"):
            control, (misled, _) = decode.answer(decoy, new_name()), disaggregate(decoy)
            apart = distance(own, misled), distance(own, control)
            decoys.append(_Decoy(*apart, distance(control, misled)))
        count = params.get("remote_num_tokens")
        offered.append(count if isinstance(count, int) else len(prompt))
        return Sample(len(prompt), distance(own, split), noise)

    try:
        report("Sending one prompt")
        judge.samples.append(trial(first, watch=True))
        load = [*itertools.islice(itertools.cycle(lengths), plan.load)]
        for together in filter(None, [others, load]):
            report(f"Sending {len(together)} prompts together")
            with ThreadPoolExecutor(len(together)) as pool:
                judge.samples += pool.map(trial, together)
        judge.confirm(trial)
        transfer = _judge_decoys(decoys, judge) if decoys else None
        if transfer and transfer.detail == _RECOMPUTED:
            transfer = _judge_empty_offer(prefill, decode, first, judge) or transfer
    except StagewiseError as error:
        return [unanswered(error)]
    if transfer is None and judge.is_wrong:
        transfer = Check("transfer", FAIL, _WRONG_KV)
    elif transfer is None:
        # It computes each prompt's last token itself.
        least = sum(offered) - len(offered)
        transfer = at_decode.judge_received("transfer", "decoder", least, _RECOMPUTED)
    report("Waiting for the prefill engine's blocks")
    release = _judge_release(prefill, at_prefill, max(held))
    return [judge.verdict("decoder"), transfer, release]


def _nudge(server: Server) -> None:
    """An idle vLLM 0.10.2 neither frees blocks nor updates its metrics."""
    server.answer([100], new_name(), length=1)


def _usage_above(server: Server, before: float) -> float:
    """The share of its pool in use. The metric may lag a little behind a reply."""
    for _ in range(10):
        if (usage := server.metrics().get(_USAGE, 0)) > before:
            break
        time.sleep(0.1)
    return usage


def _judge_decoys(decoys: list[_Decoy], judge: Judge) -> Check:
    # A decoy tells something only if its own answer is not the prompt's.
    telling = [decoy for decoy in decoys if decoy.control > 2 * judge.limit]
    if any(decoy.recomputed <= judge.limit for decoy in telling):
        return Check("transfer", FAIL, _RECOMPUTED)
    if judge.is_wrong or median(decoy.misled for decoy in decoys) > judge.limit:
        return Check("transfer", FAIL, _WRONG_KV)
    if not telling:
        detail = "The model answers the decoys as it does the prompts. Run it again."
        return Check("transfer", UNKNOWN, detail)
    detail = (
        f"{len(telling)} decoy prompt(s) got the answer that only the real KV gives."
    )
    return Check("transfer", PASS, detail)


def _judge_empty_offer(
    prefill: Server, decode: Server, length: int, judge: Judge
) -> Check | None:
    """A patched vLLM 0.10.2 sees through a decoy, and counts nothing.

    It never computes a prompt whose load has failed. So if it fails on an offer that
    lists no blocks, it has loaded the offers that it answered.
    """
    (prompt, _), name = draw_prompts(decode, length), new_name()
    params = prefill.prefill(prompt, name)
    try:
        if "remote_proof" in params:
            decode.answer(prompt, name, params | {"remote_block_ids": []})
    except Refused as error:
        if "bad remote_block_ids" not in str(error):
            raise
        decode.answer(prompt, name, params)
        if judge.is_wrong:
            return Check("transfer", FAIL, _WRONG_KV)
        detail = "The decoder answered with the prefill's blocks, and not without them."
        return Check("transfer", PASS, detail)
    return None


def _judge_release(prefill: Server, watch: Watch, held: float) -> Check:
    before = watch.before
    if _USAGE not in before:
        detail = "The prefill engine has no /metrics. Drop --disable-log-stats."
        return Check("release", UNKNOWN, detail)
    deadline, now = time.monotonic() + RELEASE_SECONDS, before
    while True:
        try:
            _nudge(prefill)
            if not is_idle(now := prefill.metrics()):
                time.sleep(0.25)
                now = prefill.metrics()
        except StagewiseError as error:
            return Check("release", UNKNOWN, f"Cannot watch the blocks: {error}")
        is_free = now.get(_USAGE, 1) <= before[_USAGE]
        if is_free or time.monotonic() > deadline:
            break
        time.sleep(0.25)

    if watch.saw_other_traffic(now) or held <= before[_USAGE]:
        return Check(
            "release",
            UNKNOWN,
            "Other requests use the prefill engine's blocks, so ours cannot be told "
            "apart. Run it again with no traffic.",
        )
    has_expired = now.get(_EXPIRED, 0) > before.get(_EXPIRED, 0)
    if has_expired and before[_USAGE]:
        detail = "Blocks of earlier requests expired meanwhile. Run it again."
        return Check("release", UNKNOWN, detail)
    if is_free and not has_expired:
        return Check(
            "release", PASS, "The prefill engine freed the blocks that it held."
        )
    return Check(
        "release",
        FAIL,
        "The prefill engine keeps blocks until they expire. Check that the decoder "
        "reads them, and that both run the same patch set.",
    )
