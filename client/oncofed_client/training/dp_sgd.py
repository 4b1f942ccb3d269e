"""One local training: DP-SGD (Abadi et al. 2016) over patients."""

import math
from collections.abc import Sequence

from oncofed_client.cohort import Patient
from oncofed_client.privacy.accounting import Mechanism
from oncofed_client.privacy.noise import add_noise, poisson_sample
from oncofed_client.training.gradients import clipped_gradient_sum
from oncofed_client.training.network import Network
from oncofed_client.training.optimisers import Optimiser
from oncofed_common.arrays import Floats
from oncofed_common.messages import Noised
from oncofed_common.metrics import noised_total, positive_share


def train(
    network: Network,
    patients: Sequence[Patient],
    mechanism: Mechanism,
    *,
    noised_counts: Noised,
    version: int,
    optimiser_state: dict[str, Floats],
    last_update: Floats | None = None,
) -> tuple[Floats, dict[str, Floats]]:
    """The change in the weights, and the optimiser's new state. Both are already private."""
    settings, weights = network.settings, network.weights
    start = weights.to("cpu", copy=True)
    optimiser = Optimiser(weights, settings, optimiser_state, last_update, mechanism.steps)
    expected_batch = mechanism.sample_rate * noised_total(noised_counts)
    for step in range(mechanism.steps):
        batch = [patients[i] for i in poisson_sample(len(patients), mechanism.sample_rate)]
        clip = settings.clip_norm if settings.privacy else math.inf
        gradient = clipped_gradient_sum(network, batch, class_weights(noised_counts), clip)
        add_noise(gradient, mechanism.noise_multiplier * settings.clip_norm)
        optimiser.step(gradient.div_(expected_batch), version, step)
    return (weights.cpu() - start).numpy(), optimiser.state()


def class_weights(noised_counts: Noised) -> tuple[float, float]:
    """For labels 0 and 1, such that each class carries half of the loss."""
    share = positive_share([noised_counts])
    return 0.5 / (1 - share), 0.5 / share
