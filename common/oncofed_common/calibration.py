"""From the trained logit to a calibrated probability and a threshold (Platt 1999).

Training weights the labels equally. `slope` and `shift` calibrate the logit for such a balanced
population, and the prevalence then moves it to the study's own. Sensitivity plus specificity peaks
where the balanced logit is zero, so the threshold is the prevalence.
"""

import math

from pydantic import Field

from oncofed_common.documents import Record

MAX_SLOPE = 50
MAX_SHIFT = 50


class Calibration(Record):
    """The defaults change nothing."""

    slope: float = Field(default=1, ge=1 / MAX_SLOPE, le=MAX_SLOPE)
    shift: float = Field(default=0, ge=-MAX_SHIFT, le=MAX_SHIFT)
    # The hash of the delivered weights must not depend on a machine's logarithm, so this travels.
    log_odds: float = Field(default=0, ge=-10, le=10)

    @property
    def intercept(self) -> float:
        return self.shift + self.log_odds

    @property
    def threshold(self) -> float:
        return 1 / (1 + math.exp(-self.log_odds))
