"""Paired comparisons of means. A median would hide a cost that comes in rare windows, as `auto`'s does."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

RESAMPLES = 1000
FEWEST_ROUNDS = 3
# Seconds, by the round in which they were measured.
Times = Mapping[int, float]


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def paired(statistic: Callable[..., float], *series: Times) -> Estimate | None:
    """The statistic of the series' means over the rounds that they share, with those rounds resampled together."""
    rounds = sorted(set.intersection(*(set(times) for times in series)))
    if len(rounds) < FEWEST_ROUNDS:
        return None

    def over(chosen: Sequence[int]) -> float:
        return statistic(*(sum(map(times.__getitem__, chosen)) / len(chosen) for times in series))

    generator = random.Random(0)
    cuts = statistics.quantiles([over(generator.choices(rounds, k=len(rounds))) for _ in range(RESAMPLES)], n=40)
    return Estimate(over(rounds), cuts[0], cuts[-1])


def excess(times: Times, baseline: Times) -> Estimate | None:
    return paired(lambda mean, base: mean / base - 1, times, baseline)


def difference(times: Times, baseline: Times) -> Estimate | None:
    return paired(lambda mean, base: mean - base, times, baseline)


def verdict(estimate: Estimate, limit: float) -> str:
    if estimate.high <= limit:
        return "met"
    if estimate.low > limit:
        return "MISSED"
    return "unsure, under" if estimate.value <= limit else "unsure, over"
