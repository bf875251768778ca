"""How two things are measured side by side, and what comes of it."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_RESAMPLES = 2000


@dataclass(frozen=True)
class Effort:
    """A trial runs every step at a size too small for its figures to mean anything."""

    is_trial: bool = False

    def pick(self, full: _Value, trial: _Value) -> _Value:
        return trial if self.is_trial else full

    def rounds(self, full: int) -> int:
        return self.pick(full, 2)

    @property
    def aging(self) -> int:
        """How many requests a pool serves before anything is measured."""
        return self.pick(3000, 100)


def interleave(
    contenders: Mapping[_Key, Callable[[int], _Value]], rounds: int, warm_up: int = 1
) -> dict[_Key, list[_Value]]:
    """Calls each once a round, with the round's number. They take turns to go first."""
    names = list(contenders)
    samples: dict[_Key, list[_Value]] = {name: [] for name in names}
    for turn in range(warm_up + rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(contenders[name](turn))
    return {name: values[warm_up:] for name, values in samples.items()}


def quartiles(values: Sequence[float]) -> list[float]:
    if len(values) == 1:
        return [values[0]] * 3
    return statistics.quantiles(values, method="inclusive")


@dataclass
class Comparison:
    """Two series of samples, paired by round, and the bounds on their ratio.

    Attributes:
        beside: What gave the `baseline` samples.
        facts: Whatever else was seen, such as counts of descriptors.
    """

    measure: str
    case: str
    unit: str
    samples: list[float]
    beside: str
    baseline: list[float]
    at_least: float | None = None
    at_most: float | None = None
    facts: dict[str, float] = field(default_factory=dict)

    @property
    def ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.samples, self.baseline, strict=True)]

    @property
    def ratio(self) -> float:
        """The median over rounds, which a drift in the machine's speed leaves alone."""
        return statistics.median(self.ratios)

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% bootstrap interval for `ratio`."""
        ratios, draw = self.ratios, random.Random(0).choices
        medians = sorted(
            statistics.median(draw(ratios, k=len(ratios))) for _ in range(_RESAMPLES)
        )
        return medians[_RESAMPLES // 40], medians[-1 - _RESAMPLES // 40]

    def _meets(self, ratio: float) -> bool:
        return (self.at_least is None or ratio >= self.at_least) and (
            self.at_most is None or ratio <= self.at_most
        )

    @property
    def verdict(self) -> str:
        """`met` or `missed`, with a `?` if the interval leaves it open."""
        if self.at_least is None and self.at_most is None:
            return ""
        met = self._meets(self.ratio)
        sure = all(self._meets(end) == met for end in self.interval)
        return ("met" if met else "missed") + ("" if sure else "?")

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "quartiles": quartiles(self.samples),
            "baseline_quartiles": quartiles(self.baseline),
            "ratio": self.ratio,
            "interval": self.interval,
            "verdict": self.verdict,
        }


@dataclass
class Skipped:
    """A comparison that this machine cannot make."""

    measure: str
    reason: str

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


Result = Comparison | Skipped
