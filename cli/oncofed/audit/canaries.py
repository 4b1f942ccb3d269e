"""A lower bound on ε from canaries in the real training code (Nasr et al. 2023).

Each canary is a made-up patient whose gradient is one coordinate, far above the clipping norm. A
coin decides whether it takes part, and the attacker reads that coordinate of the trained weights.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.stats import beta
from torch import Tensor

from oncofed.audit.target import Target
from oncofed_client.cohort import Image, Patient
from oncofed_client.privacy.accounting import Mechanism
from oncofed_client.training import dp_sgd
from oncofed_client.training.network import Network
from oncofed_common.arrays import Doubles
from oncofed_common.documents import Record
from oncofed_common.evidence.intervals import CONFIDENCE
from oncofed_common.evidence.scores import Flags
from oncofed_common.messages import Noised

_LOUDNESS = 1e6  # of a canary's feature; the bias's gradient is nothing beside it
_PILOT_SHARE = 0.1  # of the canaries, spent on choosing the threshold
# The weights stay at about zero, so they add up the noised gradients and nothing else.
_STILL = {
    "head_widths": (),
    "centre_features": False,
    "views": 0,
    "optimiser": "sgd",
    "learning_rate": 1e-20,
    "weight_decay": 0,
}


class Canaries(Record):
    count: int
    claimed_epsilon: float | None
    lower_bound: float
    control_lower_bound: float
    largest_showable: float  # by this many canaries

    @property
    def control_succeeds(self) -> bool:
        return self.control_lower_bound > min(self.claimed_epsilon or 0, self.largest_showable / 2)

    @property
    def breaks_the_claim(self) -> bool:
        return self.claimed_epsilon is not None and self.lower_bound > self.claimed_epsilon


class _Aviary(Network):
    def view_features(self, keys: Sequence[str]) -> Tensor:
        features = torch.zeros(len(keys), 1, self.model.width)
        features[range(len(keys)), 0, list(map(int, keys))] = _LOUDNESS
        return features


def bound_epsilon(target: Target, count: int, advance: Callable[[], None]) -> Canaries:
    settings, (mechanism, size) = target.study.settings, target.training()
    with target.with_new_head(**_STILL) as (network, model):
        aviary = _Aviary(network.settings, model, target.load_sample)
    counts = Noised(release="train/counts", values=(size / 2, size / 2), noise_std=0)
    bounds = []
    for own in (mechanism, mechanism._replace(noise_multiplier=0)):
        trials = [_trial(aviary, own, counts) for _ in range(-(-count // aviary.model.width))]
        present, heard = map(np.concatenate, zip(*trials, strict=True))
        bounds.append(lower_bound(present, heard, settings.delta))
        advance()
    return Canaries(
        count=len(present),
        claimed_epsilon=settings.epsilon if settings.privacy else None,
        lower_bound=bounds[0],
        control_lower_bound=bounds[1],
        largest_showable=lower_bound(present, present.astype(float), settings.delta),
    )


def _trial(network: Network, mechanism: Mechanism, counts: Noised) -> tuple[Flags, Doubles]:
    present = np.random.default_rng().random(network.model.width) < 0.5
    canaries = [
        Patient(pseudonym="", split="train", images=(Image(key=str(place), label=1),))
        for place in np.flatnonzero(present)
    ]
    heard = np.zeros(len(present))
    for _ in range(network.settings.rounds):
        with torch.no_grad():
            network.weights.zero_()
        # Always as the first version, so that the schedule weights no round above another.
        update, _ = dp_sgd.train(
            network, canaries, mechanism, noised_counts=counts, version=0, optimiser_state={}
        )
        heard += update[1:]
    return present, heard


def lower_bound(present: Flags, heard: Doubles, delta: float) -> float:
    """(ε, δ) demands that found - δ ≤ e^ε · false alarms. Both have Clopper-Pearson bounds."""
    pilot = np.arange(len(present)) < _PILOT_SHARE * len(present)

    def bound(rows: Flags, threshold: float) -> float:
        (found, members), (alarms, others) = (
            (int((heard[rows & side] > threshold).sum()), int((rows & side).sum()))
            for side in (present, ~present)
        )
        if not found or alarms == others:
            return 0
        tail = (1 - CONFIDENCE) / 2
        surely_found = beta.ppf(tail, found, members - found + 1) - delta
        return math.log(max(surely_found / beta.isf(tail, alarms + 1, others - alarms), 1))

    thresholds = np.quantile(heard[pilot & ~present], 1 - np.geomspace(0.5, 1e-6, 40))
    return bound(~pilot, max(thresholds, key=lambda threshold: bound(pilot, threshold)))
