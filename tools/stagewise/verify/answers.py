"""How far apart two greedy answers are."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

# How many tokens a step lists, and how many where a front end allows no more.
LISTED, FEWER = 20, 5
# Only the likeliest quarter are compared, as noise changes which the last ones are.
_COMPARED = 0.25
# What one of those counts at least, if the other answer does not even list it.
UNLISTED = 2.0


@dataclass(frozen=True)
class Answer:
    """The tokens chosen, and at each step the logprobs of the likeliest ones.

    Attributes:
        received: For how many of the prompt's tokens KV came, if the engine said.
        listed: How many tokens each step was asked to list.
    """

    tokens: list[str]
    steps: list[dict[str, float]]
    received: int | None = None
    listed: int = LISTED

    @classmethod
    def of(cls, reply: Any, listed: int = LISTED) -> "Answer":
        """Read a completion. Raises `LookupError` or `TypeError` if it is none."""
        logprobs = reply["choices"][0]["logprobs"]
        steps = [
            {token: float(value) for token, value in dict(step).items()}
            for step in logprobs["top_logprobs"]
        ]
        if not (steps and all(steps) and logprobs["tokens"]):
            raise LookupError("logprobs")
        count = dict(reply.get("kv_transfer_params") or {}).get(
            "external_cached_tokens"
        )
        return cls(list(logprobs["tokens"]), steps, count and int(count), listed)


def distance(a: Answer, b: Answer) -> float:
    """The mean difference in logprobs over the steps that both reached alike.

    Rounding may tip a near tie, and from there the answers have different pasts. So
    tokens need not be equal, and the step where they part is the last to count.
    """
    differences, compared = [], math.ceil(_COMPARED * min(a.listed, b.listed))
    for ours, theirs, x, y in zip(a.tokens, b.tokens, a.steps, b.steps):
        differences.append(_step_distance(x, y, compared))
        if ours != theirs:
            break
    return fmean(differences)


def _step_distance(a: dict[str, float], b: dict[str, float], compared: int) -> float:
    """The mean difference, weighted by probability: unlikely tokens are noisy."""
    total = weights = 0.0
    for token in {t for s in (a, b) for t in sorted(s, key=s.__getitem__)[-compared:]}:
        # A token that one does not list is at most as likely as its last.
        x, y = (each.get(token, min(each.values())) for each in (a, b))
        least = 0 if token in a and token in b else UNLISTED
        weight = math.exp(min(max(x, y), 0))
        total, weights = total + weight * max(abs(x - y), least), weights + weight
    # An engine that computes NaN agrees with nothing.
    return total / weights if weights and math.isfinite(total) else 1e9
