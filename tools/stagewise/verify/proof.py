"""The requests that prove a pair, and the verdicts on their answers."""

import random
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.verify.answers import Answer, distance
from stagewise.verify.server import NEW_TOKENS, Server

PASS, FAIL, UNKNOWN = "pass", "fail", "unknown"
# Within one block, and across several.
PROMPT_LENGTHS = (30, 100, 300)
# Past most sliding windows and the large blocks of Mamba hybrids, if there is time.
LONG_PROMPT = 2500
# A decoy ends like the prompt, as the decoder computes the last tokens itself.
KEPT_TOKENS = 3
# Well within the 30 s after which a lease would free the blocks anyway.
RELEASE_SECONDS = 10
# An engine counts a request just after it has answered.
COUNT_SECONDS = 2

_USAGE = "vllm:kv_cache_usage_perc"
_EXPIRED = "vllm:nixl_num_kv_expired_reqs_total"
_RECEIVED = "vllm:prompt_tokens_by_source_total external_kv_transfer"
_FINISHED, _RUNNING = "vllm:request_success_total", "vllm:num_requests_running"
_WRONG_KV = "The KV that arrived is not the prompt's."
_RECOMPUTED = (
    "The decoder recomputed the prompt. Check that it has a NIXL connector, and look "
    "in its log for failed loads."
)
_WORDS = "river stone apple window garden silver horse cloud table music winter bread"


@dataclass(frozen=True)
class Check:
    """One verdict: `pass`, `fail`, or `unknown` if the pair gave no way to tell."""

    name: str
    result: str
    detail: str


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
    first, *others = (_prompts(decode, min(length, room)) for length in PROMPT_LENGTHS)
    _nudge(prefill)
    before, sent = prefill.metrics(), prefill.completions
    counted, asked = decode.metrics(), decode.completions
    held: list[float] = []

    def trial(prompts: tuple[list[int], list[int]], watch: bool = False) -> _Trial:
        prompt, decoy = prompts

        def disaggregate(told: list[int]) -> tuple[Answer, dict[str, Any]]:
            params = prefill.prefill(prompt, name := _name())
            if watch:
                held.append(prefill.metrics().get(_USAGE, 0))
            return decode.answer(told, name, params), params

        own = decode.answer(prompt, _name())
        split, params = disaggregate(prompt)
        decoyed = None
        if not params.get("remote_input_proof"):
            control, (misled, _) = decode.answer(decoy, _name()), disaggregate(decoy)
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
            trials.append(trial(_prompts(decode, length)))
    except StagewiseError as error:
        if error.code not in ("refused", "no-connector", "timeout"):
            raise
        return [Check("answers", FAIL, f"{str(error)[0].upper()}{str(error)[1:]}")]
    if decoys := [trial.decoy for trial in trials if trial.decoy]:
        transfer = _judge_decoys(decoys, tolerance)
    elif any(trial.split > tolerance for trial in trials):
        transfer = Check("transfer", FAIL, _WRONG_KV)
    else:
        transfer = _judge_count(decode, counted, asked, trials)
    report("Waiting for the prefill engine's blocks")
    return [
        _judge_answers(trials, tolerance),
        transfer,
        _judge_release(prefill, before, sent, max(held)),
    ]


def _name() -> str:
    return f"stagewise-verify-{uuid.uuid4().hex}"


def _nudge(server: Server) -> None:
    """An idle vLLM 0.10.2 neither frees blocks nor updates its metrics."""
    server.answer([100], _name(), length=1)


def _prompts(server: Server, length: int) -> tuple[list[int], list[int]]:
    """A prompt and its decoy, each drawn at random from a few words of its own.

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
    return prompt[:length], decoy[: length - KEPT_TOKENS] + prompt[:length][
        -KEPT_TOKENS:
    ]


def _judge_answers(trials: list[_Trial], tolerance: float) -> Check:
    worst = max(trial.split for trial in trials)
    detail = (
        f"On prompts of up to {max(trial.length for trial in trials)} tokens, logprobs "
        f"differ from the decoder's own by {worst:.2g}"
    )
    if worst <= tolerance:
        return Check("answers", PASS, f"{detail} (limit {tolerance}).")
    return Check(
        "answers",
        FAIL,
        f"{detail}, more than {tolerance}. Give both engines the same model, dtype "
        "and attention backend.",
    )


def _judge_count(
    decode: Server, before: dict[str, float], asked: int, trials: list[_Trial]
) -> Check:
    """Right answers from KV that the decoder did not compute prove the transfer."""
    if _RECEIVED not in before:
        detail = "The decoder has no /metrics. Drop --disable-log-stats."
        return Check("transfer", UNKNOWN, detail)
    # It computes each prompt's last token itself.
    least = sum(trial.offered - 1 for trial in trials)
    deadline = time.monotonic() + COUNT_SECONDS
    while True:
        try:
            now = decode.metrics()
        except StagewiseError as error:
            return Check("transfer", UNKNOWN, f"Cannot read the count: {error}")
        received = now.get(_RECEIVED, 0) - before[_RECEIVED]
        if received >= least or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    if received < least:
        return Check("transfer", FAIL, _RECOMPUTED)
    if _has_other_traffic(before, now, decode.completions - asked):
        return Check(
            "transfer",
            UNKNOWN,
            "Other requests use the decoder, so the KV that it received cannot be "
            "told apart. Run it again with no traffic.",
        )
    detail = f"The decoder answered from {received:.0f} tokens of KV that it received."
    return Check("transfer", PASS, detail)


def _has_other_traffic(
    before: dict[str, float], now: dict[str, float], ours: int
) -> bool:
    finished = now.get(_FINISHED, 0) - before.get(_FINISHED, 0)
    return bool(before.get(_RUNNING) or now.get(_RUNNING) or finished > ours)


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


def _judge_release(
    prefill: Server, before: dict[str, float], sent: int, held: float
) -> Check:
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

    is_busy = _has_other_traffic(before, now, prefill.completions - sent)
    if is_busy or held <= before[_USAGE]:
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
