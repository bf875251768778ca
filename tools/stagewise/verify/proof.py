"""The requests that prove a pair, and the verdicts on their answers."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.verify.answers import Answer, distance
from stagewise.verify.checks import (
    FAIL,
    PASS,
    UNKNOWN,
    Check,
    Watch,
    judge_answers,
    unanswered,
)
from stagewise.verify.prompts import LONG_PROMPT, PROMPT_LENGTHS, draw_prompts, new_name
from stagewise.verify.server import NEW_TOKENS, Server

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


@dataclass(frozen=True)
class _Trial:
    """One prompt.

    Attributes:
        length: Its tokens.
        offered: How many of them the prefill engine offered KV for.
        split: The distance of the disaggregated answer from the decoder's own.
        decoy: None if the pair checks prompts, and so would see through one.
    """

    length: int
    offered: int
    split: float
    decoy: _Decoy | None


def prove(
    prefill: Server, decode: Server, tolerance: float, report: Callable[[str], None]
) -> list[Check]:
    """Try one prompt alone, then the others at once."""
    room = min(prefill.max_length, decode.max_length) - NEW_TOKENS
    first, *others = (
        draw_prompts(decode, min(length, room)) for length in PROMPT_LENGTHS
    )
    _nudge(prefill)
    at_prefill, at_decode = Watch(prefill), Watch(decode)
    held: list[float] = []

    def trial(prompts: tuple[list[int], list[int]], watch: bool = False) -> _Trial:
        prompt, decoy = prompts

        def disaggregate(told: list[int]) -> tuple[Answer, dict[str, Any]]:
            params = prefill.prefill(prompt, name := new_name())
            if watch:
                held.append(prefill.metrics().get(_USAGE, 0))
            return decode.answer(told, name, params), params

        own = decode.answer(prompt, new_name())
        split, params = disaggregate(prompt)
        decoyed = None
        if not params.get("remote_input_proof"):
            control, (misled, _) = decode.answer(decoy, new_name()), disaggregate(decoy)
            decoyed = _Decoy(
                distance(own, misled), distance(own, control), distance(control, misled)
            )
        offered = params.get("remote_num_tokens")
        offered = offered if isinstance(offered, int) else len(prompt)
        return _Trial(len(prompt), offered, distance(own, split), decoyed)

    try:
        report("Sending one prompt")
        trials = [trial(first, watch=True)]
        report("Sending longer prompts together")
        start = time.monotonic()
        with ThreadPoolExecutor(len(others)) as pool:
            trials += pool.map(trial, others)
        length, so_far = min(LONG_PROMPT, room), sum(t.length for t in trials[1:])
        expected = (time.monotonic() - start) * length / so_far
        if length > so_far and 2 * expected < decode.seconds_left - RELEASE_SECONDS:
            report("Sending a long prompt")
            trials.append(trial(draw_prompts(decode, length)))
    except StagewiseError as error:
        return [unanswered(error)]
    if decoys := [trial.decoy for trial in trials if trial.decoy]:
        transfer = _judge_decoys(decoys, tolerance)
    elif any(trial.split > tolerance for trial in trials):
        transfer = Check("transfer", FAIL, _WRONG_KV)
    else:
        # It computes each prompt's last token itself.
        least = sum(trial.offered - 1 for trial in trials)
        transfer = at_decode.judge_received("transfer", "decoder", least, _RECOMPUTED)
    worst, longest = max(t.split for t in trials), max(t.length for t in trials)
    report("Waiting for the prefill engine's blocks")
    return [
        judge_answers(worst, longest, tolerance, "decoder"),
        transfer,
        _judge_release(prefill, at_prefill, max(held)),
    ]


def _nudge(server: Server) -> None:
    """An idle vLLM 0.10.2 neither frees blocks nor updates its metrics."""
    server.answer([100], new_name(), length=1)


def _judge_decoys(decoys: list[_Decoy], tolerance: float) -> Check:
    # A decoy tells something only if its own answer is not the prompt's.
    telling = [decoy for decoy in decoys if decoy.control > 2 * tolerance]
    if any(decoy.recomputed <= tolerance for decoy in telling):
        return Check("transfer", FAIL, _RECOMPUTED)
    if any(decoy.misled > tolerance for decoy in decoys):
        return Check("transfer", FAIL, _WRONG_KV)
    if not telling:
        detail = "The model answers the decoys as it does the prompts. Run it again."
        return Check("transfer", UNKNOWN, detail)
    detail = (
        f"{len(telling)} decoy prompt(s) got the answer that only the real KV gives."
    )
    return Check("transfer", PASS, detail)


def _judge_release(prefill: Server, watch: Watch, held: float) -> Check:
    before = watch.before
    if _USAGE not in before:
        detail = "The prefill engine has no /metrics. Drop --disable-log-stats."
        return Check("release", UNKNOWN, detail)
    deadline, now = time.monotonic() + RELEASE_SECONDS, before
    while True:
        try:
            _nudge(prefill)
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
