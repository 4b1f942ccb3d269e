"""A figure with its 95% interval, or the reason that there is none."""

import math
from statistics import NormalDist
from typing import Self

from oncofed_common.documents import Record

CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


class Interval(Record):
    value: float
    low: float
    high: float

    @classmethod
    def wilson(cls, share: float, trials: float, added_variance: float = 0) -> Self:
        """Wilson 1927: every p within reach of the share, at the variance that p itself implies."""
        share, k = min(max(share, 0), 1), _Z**2 / trials
        middle = (share + k / 2) / (1 + k)
        half = math.sqrt(middle**2 - (share**2 - _Z**2 * added_variance) / (1 + k))
        low, high = max(middle - half, 0), min(middle + half, 1)
        return cls(value=share, low=min(low, share), high=max(high, share))

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


class NotEstimable(Record):
    reason: str

    def __str__(self) -> str:
        return f"not estimable: {self.reason}"


Figure = Interval | NotEstimable
