"""Verdicts, and those that more than one kind of proof gives."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from stagewise.errors import StagewiseError
from stagewise.verify.endpoint import Endpoint
from stagewise.verify.prompts import KEPT_TOKENS
from stagewise.verify.server import NEW_TOKENS, Server

PASS, FAIL, UNKNOWN = "pass", "fail", "unknown"
# An engine counts a request just after it has answered.
COUNT_SECONDS = 2

_RECEIVED = "vllm:prompt_tokens_by_source_total external_kv_transfer"
_FINISHED, _RUNNING = "vllm:request_success_total", "vllm:num_requests_running"


@dataclass(frozen=True)
class Check:
    """One verdict: `pass`, `fail`, or `unknown` if there was no way to tell."""

    name: str
    result: str
    detail: str


def unanswered(error: StagewiseError) -> Check:
    """The verdict if a server refused a request or was late. Raises other errors."""
    if error.code not in ("refused", "bad-request", "no-connector", "timeout"):
        raise error
    return Check("answers", FAIL, f"{str(error)[0].upper()}{str(error)[1:]}")


class Counts:
    """Tells what several decoders have counted."""

    def __init__(self, decoders: Sequence[Endpoint]) -> None:
        self._decoders = decoders
        self._before = self._read()

    def restart(self) -> None:
        """Leave out the requests so far."""
        time.sleep(COUNT_SECONDS if self._decoders else 0)
        self._before = self._read()

    def _read(self) -> tuple[float, float]:
        found = [decoder.metrics() for decoder in self._decoders]
        for decoder, metrics in zip(self._decoders, found):
            if _RECEIVED not in metrics:
                raise StagewiseError(
                    "not-vllm",
                    f"{decoder.name} has none of vLLM's metrics at /metrics. Give "
                    "--metrics the port that has them, such as DYN_SYSTEM_PORT.",
                )
        return sum(m[_FINISHED] for m in found), sum(m[_RECEIVED] for m in found)

    def judge(self, lengths: Sequence[int], if_less: str) -> Check:
        """Whether they have received the KV of these prompts, since the last call."""
        deadline = time.monotonic() + COUNT_SECONDS
        while True:
            now = self._read()
            finished, received = (a - b for a, b in zip(now, self._before))
            if finished >= len(lengths) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        self._before = now
        missing = sum(lengths) - KEPT_TOKENS * len(lengths) - received
        said = (
            f"The decoders received the KV of {received:.0f} of {sum(lengths)} tokens."
        )
        # Some pairs that work recompute one length in each block's worth.
        if finished >= len(lengths) and missing > sum(lengths) / NEW_TOKENS + 1:
            return Check("transfer", FAIL, f"{said} {if_less}")
        if finished != len(lengths):
            return Check(
                "transfer",
                UNKNOWN,
                f"The decoders answered {finished:.0f} requests, where {len(lengths)} "
                "were sent. Give --metrics every decoder, and run it with no traffic.",
            )
        if missing > 0:
            return Check("transfer", UNKNOWN, f"{said} See their logs for why.")
        return Check("transfer", PASS, said)


def is_idle(metrics: dict[str, float]) -> bool:
    """For a moment after a reply, an engine may still show its request as running."""
    return not metrics.get(_RUNNING)


class Watch:
    """Tells what an engine has counted since this was made."""

    def __init__(self, server: Server) -> None:
        self._server, self._asked = server, server.completions
        self.before = server.metrics()
        # The Rust front end counts a request just after it has answered it.
        for _ in range(5):
            time.sleep(0.1)
            earlier, self.before = self.before, server.metrics()
            is_counted = self.before.get(_FINISHED) == earlier.get(_FINISHED)
            if is_counted and is_idle(self.before):
                break

    def saw_other_traffic(self, now: dict[str, float]) -> bool:
        """Whether, by these later metrics, it has served anyone else."""
        finished = now.get(_FINISHED, 0) - self.before.get(_FINISHED, 0)
        ours = self._server.completions - self._asked
        return not (is_idle(self.before) and is_idle(now)) or finished > ours

    def judge_received(self, name: str, who: str, least: int, if_less: str) -> Check:
        """Whether it has skipped that many tokens, as another engine's KV came."""
        if _RECEIVED not in self.before:
            detail = f"The {who} has no /metrics. Drop --disable-log-stats."
            return Check(name, UNKNOWN, detail)
        deadline = time.monotonic() + COUNT_SECONDS
        while True:
            try:
                now = self._server.metrics()
            except StagewiseError as error:
                return Check(name, UNKNOWN, f"Cannot read the count: {error}")
            received = now.get(_RECEIVED, 0) - self.before[_RECEIVED]
            if (received >= least and is_idle(now)) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        if received < least:
            return Check(name, FAIL, if_less)
        if self.saw_other_traffic(now):
            return Check(
                name,
                UNKNOWN,
                f"Other requests use the {who}, so the KV that it received cannot be "
                "told apart. Run it again with no traffic.",
            )
        detail = f"answered from {received:.0f} tokens of KV that it received"
        return Check(name, PASS, f"The {who} {detail}.")
