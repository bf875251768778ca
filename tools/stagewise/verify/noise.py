"""Judges answers by how far the same engines differ when no KV moves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_high

from stagewise.verify.answers import Answer, distance
from stagewise.verify.checks import FAIL, PASS, Check
from stagewise.verify.prompts import new_name
from stagewise.verify.server import NEW_TOKENS, Server

# The limit is so many times the largest noise, and at least the finest difference.
_MARGIN, _FINEST = 2, 1e-3
# One answer fails by itself at so many times the limit. Others are tried again.
_GROSS = 5
# No rounding explains more. Engines that differ by more compute different things.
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
        measured = max(_FINEST, _MARGIN * max(self._noise))
        return self._tolerance or min(measured, _DISAGREEMENT)

    @property
    def is_wrong(self) -> bool:
        """Whether the KV that moved has changed an answer."""
        return self._worst()[0] > self.limit

    def _by_length(self) -> dict[int, list[Sample]]:
        found: dict[int, list[Sample]] = {}
        for sample in self.samples:
            found.setdefault(sample.length, []).append(sample)
        return found

    def _worst(self) -> tuple[float, int]:
        """The largest error that counts, and the length of its prompt."""

        def counted(samples: list[Sample]) -> float:
            errors = sorted((sample.error for sample in samples), reverse=True)
            if len(errors) == 1 or errors[0] > (self._tolerance or _GROSS * self.limit):
                return errors[0]
            # One error, or one in twenty, may be an outlier of the noise.
            return errors[max(1, len(errors) // 20)]

        return max((counted(each), n) for n, each in self._by_length().items())

    def _noisiest(self) -> tuple[float, int]:
        """The noise that two thirds of one length's prompts reach, and that length."""

        def usual(samples: list[Sample]) -> float:
            noise = sorted(median_high(sample.noise) for sample in samples)
            return noise[(len(noise) - 1) // 3]

        return max((usual(each), n) for n, each in self._by_length().items())

    def confirm(self, draw: Callable[[int], Sample]) -> None:
        """Noise has outliers, but a fault shows in other prompts of the same length."""
        tried: set[int] = set()
        while not self._tolerance:
            noise, length = self._noisiest()
            if noise <= _DISAGREEMENT:
                error, length = self._worst()
                if not self.limit < error <= _GROSS * self.limit:
                    return
            if length in tried:
                return
            tried.add(length)
            self.samples += draw(length), draw(length)

    def verdict(self, whose: str) -> Check:
        """`whose` answers are the reference."""
        usual, length = self._noisiest()
        if not self._tolerance and usual > _DISAGREEMENT:
            return Check(
                "answers",
                FAIL,
                f"At {length} tokens, the engines' logprobs differ by {usual:.2g} "
                "where they should only show their rounding. Give both the same model, "
                "dtype and attention backend.",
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
