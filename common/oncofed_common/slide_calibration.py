"""The slide score, and its conversion to a slide probability with its own threshold.

For each window size, the highest mean logit of a window of tiles is taken, minus the slide's
median logit. The subtraction cancels an offset that the whole slide shares, such as one from its
stain. What normal tissue of the same area and spread would reach by chance is subtracted too.
"""

import math
from statistics import NormalDist
from typing import Annotated

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from oncofed_common.arrays import Doubles
from oncofed_common.documents import Record

WINDOW_SIDES = (2, 3)  # in tiles: by default 0.2 mm, the smallest micrometastasis, and 0.3 mm
# A large tumor widens the slide's own spread, and must not thereby hide itself.
_MAX_SPREAD_RATIO = 1.25
_MIN_MEDIAN_ERROR = 1 / 6  # the standard error of a large slide's median, relative to `tile_std`
_LOCAL_STD_TOLERANCE = 0.5  # the relative excess over `tile_std` that scattered tumor can explain
_PRIOR_WINDOW_COUNT = 100  # the weight of `tile_std` against the slide's own windows
_DECILE_RANGE = 2 * NormalDist().inv_cdf(0.9)
_LINEAR_LOGIT_RANGE = 4  # beyond it the logit grows slowly, so that no probability rounds to 1
_MAX_VALUE = 1e6


class SlideCalibration(Record):
    """The parameters that turn the final model's tile logits into a slide probability."""

    # The cap on the subtracted median, which on a slide that is mostly tumor is a tumor logit.
    max_baseline: float = Field(ge=-_MAX_VALUE, le=_MAX_VALUE)
    tile_std: float = Field(ge=1 / _MAX_VALUE, le=_MAX_VALUE)  # of the logits of normal tiles
    midpoint: float = Field(ge=-_MAX_VALUE, le=_MAX_VALUE)  # the score at the threshold
    slope: float = Field(gt=0, le=_MAX_VALUE)
    log_odds: float = Field(ge=-10, le=10)  # of a tumor slide among the validation slides

    @property
    def threshold(self) -> float:
        return _compute_sigmoid(self.log_odds)

    def compute_score(self, tile_logits: Doubles) -> float:
        """Return the score of a [row, column] grid of logits that is NaN outside the tissue.

        Its unit is the standard error of a window's mean. Normal tissue scores about 0.
        """
        median = float(np.nanmedian(tile_logits))
        excess_logits = tile_logits - min(median, self.max_baseline)
        # A few validation patients, or logits beyond the histogram's edges, understate `tile_std`.
        local_std = _estimate_local_std(tile_logits)
        tile_std = max(self.tile_std, local_std - _LOCAL_STD_TOLERANCE * self.tile_std)
        scores = [_score_windows(excess_logits, side, tile_std / side) for side in WINDOW_SIDES]
        # On a slide that is mostly tumor no window need stand out, so the median counts too.
        tile_count = int(np.isfinite(tile_logits).sum())
        median_error = math.hypot(_MIN_MEDIAN_ERROR, math.sqrt(math.pi / 2 / tile_count))
        scores.append((median - self.max_baseline) / (median_error * self.tile_std))
        return max(scores)

    def compute_probability(self, tile_logits: Doubles) -> float:
        logit = self.slope * (self.compute_score(tile_logits) - self.midpoint)
        compressed = _LINEAR_LOGIT_RANGE * math.asinh(logit / _LINEAR_LOGIT_RANGE)
        return _compute_sigmoid(compressed + self.log_odds)


# None is not serialized, so that a study without slide calibration keeps format 1's records.
OptionalSlideCalibration = Annotated[
    SlideCalibration | None, Field(exclude_if=lambda value: value is None)
]


def compute_median_maximum(sample_count: int) -> float:
    """Return the median of the maximum of `sample_count` independent standard normal values."""
    return NormalDist().inv_cdf(0.5 ** (1 / sample_count))


def _score_windows(excess_logits: Doubles, side: int, expected_std: float) -> float:
    padded = np.pad(excess_logits, side - 1, constant_values=np.nan)
    spread = _estimate_spread(_compute_window_means(padded, side), expected_std)
    chance_maximum = spread * compute_median_maximum(int(np.isfinite(excess_logits).sum()))
    # A tile without tissue counts as the baseline, so that a lone tile cannot fill a window.
    maximum = float(_compute_window_means(np.nan_to_num(padded), side).max())
    return (maximum - chance_maximum) / expected_std


def _estimate_local_std(tile_logits: Doubles) -> float:
    """Return the logits' standard deviation from adjacent tiles, which a solid tumor preserves."""
    differences = np.concatenate([np.diff(tile_logits, axis=axis).ravel() for axis in (0, 1)])
    distances = np.abs(differences[np.isfinite(differences)])
    return float(distances.mean()) * math.sqrt(math.pi) / 2 if len(distances) else 0.0


def _compute_window_means(grid: Doubles, side: int) -> Doubles:
    means: Doubles = sliding_window_view(grid, (side, side)).mean(axis=(2, 3))
    return means


def _estimate_spread(window_means: Doubles, expected_std: float) -> float:
    """Return a robust standard deviation of the means that are not NaN."""
    means = window_means[np.isfinite(window_means)]
    if not len(means):
        return expected_std
    observed_std = float(np.ptp(np.quantile(means, [0.1, 0.9]))) / _DECILE_RANGE
    capped_std = min(observed_std, _MAX_SPREAD_RATIO * expected_std)
    weight = len(means) / (len(means) + _PRIOR_WINDOW_COUNT)
    return weight * capped_std + (1 - weight) * expected_std


def _compute_sigmoid(logit: float) -> float:
    return math.exp(-np.logaddexp(0, -logit))
