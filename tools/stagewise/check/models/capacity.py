"""How many tokens of KV a layout holds on a GPU of a given size."""

import itertools
import math
from dataclasses import dataclass

from stagewise.check.models.model import ATTENTION, Model
from stagewise.check.models.pair import Layout
from stagewise.check.models.weights import Weights

GIB = 1 << 30
# Of a GPU's memory: what the engine may use, and what goes to activations and graphs.
USABLE, RESERVE = 0.9, 3 * GIB
_WORTH_A_HINT = 1.05
# For more layers, the search for a partition would take too long.
_MAX_SEARCHED = 300


@dataclass(frozen=True)
class Capacity:
    """What one layout holds.

    Attributes:
        fits: Whether every stage has room for its weights, and some for KV.
        weight_bytes: Those of the stage that has the most, on each of its GPUs.
        tokens: For the stage that holds the fewest. None if no layer keeps any.
        better_partition: One that holds at least 5% more, and has no longer stage.
        better_tokens: What that holds.
    """

    fits: bool
    weight_bytes: int
    tokens: int | None
    better_partition: list[int] | None = None
    better_tokens: int | None = None


class Stages:
    """The cost of any run of layers as one stage, on each of its GPUs."""

    def __init__(
        self, model: Model, weights: Weights, tp: int, item_bytes: int, with_mtp: bool
    ) -> None:
        self._model, self._weights, self._tp = model, weights, tp
        self._count = len(model.layers)
        kv = [
            sum(cache.bytes_per_token(tp, item_bytes) for cache in model.caches(i)) / tp
            for i in range(self._count)
        ]
        self._kv = [0, *itertools.accumulate(kv)]
        self._bytes = [0, *itertools.accumulate(weights.layers)]
        self._drafts = weights.draft_layers if with_mtp else []
        # A draft layer is like the model's last one that has attention.
        attending = (n for n, kind in zip(kv, model.layers) if kind == ATTENTION)
        self._draft_kv = len(self._drafts) * [0, *attending][-1]

    def weight_bytes(self, start: int, end: int) -> float:
        weights, is_last = self._weights, end == self._count
        size = self._bytes[end] - self._bytes[start] + weights.other
        size += is_last * sum(self._drafts)
        size += (start == 0) * weights.embedding
        if is_last:
            # With no head of its own, the last stage needs the embedding too.
            size += weights.head or (start > 0) * weights.embedding
        return size / self._tp

    def tokens(self, start: int, end: int, memory: float) -> float:
        """Below zero if it does not fit."""
        room = memory * USABLE - RESERVE - self.weight_bytes(start, end)
        kv = self._kv[end] - self._kv[start] + (end == self._count) * self._draft_kv
        return room if room <= 0 else room / kv if kv else math.inf

    def length(self, start: int, end: int) -> int:
        return end - start + (end == self._count) * len(self._drafts)

    def best(self, pp: int, longest: int, memory: float) -> tuple[float, list[int]]:
        """The partition that holds the most, with what it holds."""
        # By the layers that the stages so far have taken.
        found: dict[int, tuple[float, list[int]]] = {0: (math.inf, [])}
        for left in reversed(range(pp)):
            before, found = found, {}
            for start, (least, counts) in before.items():
                for end in range(start + 1, min(start + longest, self._count) + 1):
                    if (
                        left <= self._count - end <= left * longest
                        and self.length(start, end) <= longest
                        and self._model.may_end_a_stage(end)
                    ):
                        tokens = min(least, self.tokens(start, end, memory))
                        option = tokens, [*counts, end - start]
                        found[end] = max(found.get(end, option), option)
        return found.get(self._count, (0, []))


def estimate(stages: Stages, layout: Layout, layers: int, memory: float) -> Capacity:
    """`memory` is that of one GPU, in bytes."""
    spans = [(each.start, each.stop) for each in layout.stages(layers)]
    weight = math.ceil(max(stages.weight_bytes(*span) for span in spans))
    tokens = min(stages.tokens(*span, memory) for span in spans)
    if tokens == math.inf:
        return Capacity(True, weight, None)
    best, partition = 0.0, list[int]()
    if layers <= _MAX_SEARCHED:
        longest = max(stages.length(*span) for span in spans)
        best, partition = stages.best(layout.pp, longest, memory)
    held = max(int(tokens), 0)
    if best >= max(_WORTH_A_HINT * held, 1):
        return Capacity(held > 0, weight, held, partition, int(best))
    return Capacity(held > 0, weight, held)
