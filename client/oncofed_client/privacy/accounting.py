"""ε from a history of releases, and noise from a target ε, by Opacus's PRV accountant.

Opacus takes seconds to import, so commands that only open the ledger do without it.
"""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from oncofed_common.errors import StudyError

_TOLERANCE = 0.002  # the share of the target ε that calibration may leave unspent


class Mechanism(NamedTuple):
    """`steps` Gaussian releases of a sum over Poisson-sampled patients, in Opacus's terms."""

    noise_multiplier: float
    sample_rate: float = 1.0
    steps: int = 1


def epsilon(history: Iterable[Mechanism], delta: float) -> float:
    """An upper bound. Infinite if any release had no noise."""
    steps: Counter[tuple[float, float]] = Counter()
    for mechanism in history:
        if mechanism.noise_multiplier == 0:
            return math.inf
        steps[mechanism.noise_multiplier, mechanism.sample_rate] += mechanism.steps
    merged = [Mechanism(noise, rate, count) for (noise, rate), count in steps.items() if rate < 1]
    # Unsampled Gaussians compose exactly into one (Dong, Roth and Su 2022, corollary 3.3).
    precision = math.fsum(count / noise**2 for (noise, rate), count in steps.items() if rate == 1)
    if precision:
        merged.append(Mechanism(precision**-0.5))
    return _prv_epsilon(tuple(sorted(merged)), delta) if merged else 0.0


@lru_cache(maxsize=64)
def calibrate(
    target: float,
    delta: float,
    *,
    sample_rate: float = 1.0,
    steps: int = 1,
    after: tuple[Mechanism, ...] = (),
) -> float:
    """The noise multiplier at which these steps, composed with `after`, just meet the target."""
    from opacus.accountants.utils import get_noise_multiplier

    def spent(noise: float) -> float:
        return epsilon([*after, Mechanism(noise, sample_rate, steps)], delta)

    # Opacus's own search takes no earlier releases, so its answer is where ours starts. Starting
    # near matters: the accountant's memory grows quickly as the noise falls.
    reachable = max(target, 1)  # its Rényi orders cannot show a much smaller ε
    with _accountant_errors():
        high = (reachable / target) * get_noise_multiplier(
            target_epsilon=reachable, target_delta=delta, sample_rate=sample_rate, steps=steps
        )
    if epsilon(after, delta) >= target:
        raise StudyError(f"The earlier releases alone exceed ε = {target}.")
    while spent(high) > target:
        high *= 1.1
    low = high / 1.1
    while spent(low) <= target:
        low, high = low / 1.1, low
    while spent(high) < target * (1 - _TOLERANCE) and high - low > high * 1e-6:
        middle = (low + high) / 2
        low, high = (middle, high) if spent(middle) > target else (low, middle)
    return float(high)


@lru_cache(maxsize=1024)
def _prv_epsilon(history: tuple[Mechanism, ...], delta: float) -> float:
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = list(history)
    with _accountant_errors():
        bound = float(accountant.get_epsilon(delta))
    if not math.isfinite(bound):
        raise StudyError(f"The privacy accountant gave ε = {bound}, so training stops.")
    return max(bound, 0.0)


@contextmanager
def _accountant_errors() -> Iterator[None]:
    with warnings.catch_warnings():
        # At a sample rate of 1 it takes log(0) on the way to the right answer.
        warnings.filterwarnings("ignore", module="opacus")
        try:
            yield
        except (ArithmeticError, MemoryError, RuntimeError, ValueError) as error:
            raise StudyError(
                f"The privacy accountant failed ({error}), so training stops."
            ) from error
