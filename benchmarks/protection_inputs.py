"""What every side of the protection benchmark starts from, and what it reports."""

from dataclasses import dataclass

import numpy as np

UPDATE_RMS = 1e-3
WATCH_SECONDS = 0.2  # watching memory more often would add to the CPU seconds


def update_of(site, values, round_number=0):
    """Dense noise, as private training leaves it, without outliers that would wait for a round."""
    random = np.random.default_rng([site, round_number])
    return random.standard_normal(values, np.float32).clip(-4, 4) * np.float32(UPDATE_RMS)


def mean_update(sites, values, round_number=0):
    return sum(update_of(site, values, round_number) for site in range(sites)) / np.float32(sites)


def largest_error(found, expected):
    return float(np.abs(found - expected).max()) / UPDATE_RMS


@dataclass
class Costs:
    """Of one round. A site's figures are the mean over the sites."""

    site_seconds: float = 0
    server_seconds: float = 0
    bytes_up: float = 0
    bytes_down: float = 0
    error: float = 0  # against the plain mean, in units of an update's RMS
    peak_bytes: int | None = None  # with all parties in one process
    site_allocated: int = 0  # the most at one time, if traced
    server_allocated: int = 0

    def seconds(self, sites):
        return self.site_seconds * sites + self.server_seconds
