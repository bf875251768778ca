"""The requests that prove a pair, and the verdicts on their answers."""

import random
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from stagewise.errors import StagewiseError
from stagewise.verify.answers import distance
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

_USAGE = "vllm:kv_cache_usage_perc"
_EXPIRED = "vllm:nixl_num_kv_expired_reqs_total"
_FINISHED, _RUNNING = "vllm:request_success_total", "vllm:num_requests_running"
_WORDS = "river stone apple window garden silver horse cloud table music winter bread"


@dataclass(frozen=True)
class Check:
    """One verdict: `pass`, `fail`, or `unknown` if the pair gave no way to tell."""

    name: str
    result: str
    detail: str


@dataclass(frozen=True)
class _Trial:
    """Distances from the decoder's own answer to a prompt.

    Attributes:
        length: The prompt's tokens.
        split: Of the disaggregated answer.
        decoy: Of the answer to a decoy, given the prompt's KV.
        control: Of the decoder's own answer to the decoy.
        recomputed: Between those two answers to the decoy.
    """

    length: int
    split: float
    decoy: float
    control: float
    recomputed: float


def prove(
    prefill: Server, decode: Server, tolerance: float, report: Callable[[str], None]
) -> list[Check]:
    """Try one prompt alone, then the others at once."""
    room = min(prefill.max_length, decode.max_length) - NEW_TOKENS
    first, *others = (_prompts(decode, min(length, room)) for length in PROMPT_LENGTHS)
    _nudge(prefill)
    before, sent = prefill.metrics(), prefill.completions
    held: list[float] = []

    def trial(prompts: tuple[list[int], list[int]], watch: bool = False) -> _Trial:
        prompt, decoy = prompts
        own, control = (decode.answer(each, _name()) for each in (prompt, decoy))
        answers = []
        for told in (prompt, decoy):
            params = prefill.prefill(prompt, name := _name())
            if watch:
                held.append(prefill.metrics().get(_USAGE, 0))
            answers.append(decode.answer(told, name, params))
        split, misled = answers
        return _Trial(
            length=len(prompt),
            split=distance(own, split),
            decoy=distance(own, misled),
            control=distance(own, control),
            recomputed=distance(control, misled),
        )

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
    report("Waiting for the prefill engine's blocks")
    return [
        _judge_answers(trials, tolerance),
        _judge_transfer(trials, tolerance),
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


def _judge_transfer(trials: list[_Trial], tolerance: float) -> Check:
    # A decoy tells something only if its own answer is not the prompt's.
    telling = [trial for trial in trials if trial.control > 2 * tolerance]
    if any(trial.recomputed <= tolerance for trial in telling):
        return Check(
            "transfer",
            FAIL,
            "The decoder recomputed the prompt. Check that it has a NIXL connector, "
            "and look in its log for failed loads.",
        )
    if any(trial.decoy > tolerance for trial in trials):
        return Check("transfer", FAIL, "The KV that arrived is not the prompt's.")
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

    finished = now.get(_FINISHED, 0) - before.get(_FINISHED, 0)
    is_busy = before.get(_RUNNING) or now.get(_RUNNING)
    if is_busy or finished > prefill.completions - sent or held <= before[_USAGE]:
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
