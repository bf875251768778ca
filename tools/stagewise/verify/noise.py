"""Judges answers by how far the same engines differ when no KV moves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from stagewise.verify.answers import Answer, distance
from stagewise.verify.checks import FAIL, PASS, Check
from stagewise.verify.prompts import new_name
from stagewise.verify.server import NEW_TOKENS, Server

# The limit is so many times the largest noise, and at least the finest difference.
_MARGIN, _FINEST = 2, 1e-3
# One answer fails by itself at so many times the limit. Others are tried again.
_GROSS = 5
# Engines that usually differ by more than this do not compute the same thing.
_DISAGREEMENT = 0.5


@dataclass(frozen=True)
class Sample:
    """One prompt.

    Attributes:
        length: Its tokens.
        error: The distance of the answer from moved KV from the receiver's own.
        noise: Distances between answers that differ only by rounding.
    """

    length: int
    error: float
    noise: Sequence[float]


def measure_noise(
    receiver: Server, prompt: list[int], own: Answer, senders: Answer
) -> list[float]:
    """Between the two engines, and between the receiver's prefill and its decoding."""
    longer = [*prompt, receiver.token_id(own.tokens[0])]
    again = receiver.answer(longer, new_name(), length=NEW_TOKENS - 1)
    rest = Answer(own.tokens[1:], own.steps[1:])
    return [distance(own, senders), distance(rest, again)]


class Judge:
    """Collects the samples of one proof."""

    def __init__(self, tolerance: float | None) -> None:
        self._tolerance = tolerance
        self.samples: list[Sample] = []

    @property
    def _noise(self) -> list[float]:
        return [each for sample in self.samples for each in sample.noise]

    @property
    def limit(self) -> float:
        """The largest distance that rounding explains."""
        return self._tolerance or max(_FINEST, _MARGIN * max(self._noise))

    @property
    def is_wrong(self) -> bool:
        """Whether the KV that moved has changed an answer."""
        return self._worst()[0] > self.limit

    def _worst(self) -> tuple[float, int]:
        """The largest error that counts, and the length of its prompt."""
        errors: dict[int, list[float]] = {}
        for sample in self.samples:
            errors.setdefault(sample.length, []).append(sample.error)
        gross = self._tolerance or _GROSS * self.limit
        return max(
            (max(each) if max(each) > gross else median(each), length)
            for length, each in errors.items()
        )

    def confirm(self, draw: Callable[[int], Sample]) -> None:
        """Noise has outliers, but a fault shows in other prompts of the same length."""
        tried: set[int] = set()
        while not self._tolerance:
            error, length = self._worst()
            if length in tried or not self.limit < error <= _GROSS * self.limit:
                return
            tried.add(length)
            self.samples += draw(length), draw(length)

    def verdict(self, whose: str) -> Check:
        """`whose` answers are the reference."""
        noisy = (max(each.noise) for each in self.samples if each.noise)
        if not self._tolerance and (usual := median(noisy)) > _DISAGREEMENT:
            return Check(
                "answers",
                FAIL,
                f"The engines' logprobs differ by {usual:.2g} even on prompts that "
                "should only show their rounding. Give both the same model and dtype.",
            )
        (error, length), limit = self._worst(), f"the limit is {self.limit:.2g}"
        if not self._tolerance:
            limit += f", from noise of up to {max(self._noise):.2g}"
        differ = f"logprobs differ from the {whose}'s own by {error:.2g}; {limit}."
        if self.is_wrong:
            cure = "Give both engines the same model, dtype and attention backend."
            return Check("answers", FAIL, f"At {length} tokens, {differ} {cure}")
        *others, last = sorted({sample.length for sample in self.samples})
        lengths = f"{', '.join(map(str, others))} and {last}" if others else last
        return Check("answers", PASS, f"At {lengths} tokens, {differ}")
