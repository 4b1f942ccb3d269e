"""Each statistic that a study releases: whose data it is of, its noise, and how it is measured."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from oncofed_client.cohort import Patient
from oncofed_client.privacy import measurements
from oncofed_client.privacy.accounting import Mechanism
from oncofed_client.privacy.budget import Budget
from oncofed_client.privacy.noise import add_noise
from oncofed_client.slide_prediction import compute_logit_grid
from oncofed_client.tile_store import TileStore
from oncofed_client.training.network import Network
from oncofed_common.calibration import Calibration
from oncofed_common.errors import ProtocolError
from oncofed_common.messages import Noised
from oncofed_common.metrics import noised_total
from oncofed_common.settings import Group
from oncofed_common.slide_calibration import SlideCalibration

COUNTS = "counts"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Release:
    group: Group
    name: str
    mechanism: Mechanism
    measure: Callable[[Sequence[Patient]], Tensor]

    @property
    def title(self) -> str:
        return f"{self.group}/{self.name}"

    def of(self, patients: Sequence[Patient]) -> Noised:
        total, noise = self.measure(patients), self.mechanism.noise_multiplier
        add_noise(total, noise)
        values = tuple(total.numpy().astype(np.float32).tolist())
        return Noised(release=self.title, values=values, noise_std=noise)


def counts(budget: Budget, group: Group) -> Release:
    return Release(group, COUNTS, budget.counts, measurements.label_shares)


def feature_statistics(
    network: Network, counts: Noised, release: Callable[[Release], Noised]
) -> dict[str, Noised]:
    """The spread is taken about the site's own centre, as that was released."""
    found: dict[str, Noised] = {}

    def spread(patients: Sequence[Patient]) -> Tensor:
        centre = torch.tensor(found["centre"].values) / noised_total(counts)
        return measurements.deviation_sum(patients, network, centre)

    measures: dict[str, Callable[[Sequence[Patient]], Tensor]] = {
        "centre": partial(measurements.unit_feature_sum, network=network),
        "spread": spread,
    }
    for name in network.settings.feature_statistics:
        mechanism = Budget(network.settings).feature_statistic
        found[name] = release(Release("train", name, mechanism, measures[name]))
    return found


def scheduled_validation(network: Network, version: int, bins: int) -> Release:
    if version not in network.settings.validated_versions:
        raise ProtocolError(f"the study schedules no validation of version {version}")
    return Release(
        "validation",
        f"version-{version}",
        Budget(network.settings).scheduled_validation,
        lambda patients: measurements.score_histogram(patients, network, bins),
    )


def final_histogram(network: Network, group: Group, bins: int, calibration: Calibration) -> Release:
    return Release(
        group,
        "final",
        Budget(network.settings).final(group),
        lambda patients: measurements.score_histogram(patients, network, bins, calibration),
    )


def define_slide_histogram(
    network: Network, store: TileStore, calibration: SlideCalibration, edges: Sequence[float]
) -> Release:
    """`network` must hold the final model with its calibration, as `predict` loads it."""
    if not network.settings.has_slide_calibration:
        raise ProtocolError("the study has no slide calibration")

    def score_slide(key: str) -> float:
        try:
            with store.open_slide(key) as slide:
                logits = compute_logit_grid(network.model, slide.grid_shape, slide.blocks)
            return calibration.compute_score(logits)
        except Exception as error:  # a refusal would reveal that the site has this slide
            log.warning("Validation slide %s is left out: %r", key, error)
            return math.nan

    return Release(
        "validation",
        "slides",
        Budget(network.settings).slide_histogram,
        lambda patients: measurements.compute_slide_histogram(patients, score_slide, edges),
    )
