"""Patients' exact scores under the weights that a network holds."""

from collections.abc import Sequence

import numpy as np

from oncofed_client.cohort import Images, Patient
from oncofed_client.training.network import Network
from oncofed_common.evidence.scores import Scores


def score_patients(network: Network, patients: Sequence[Patient], threshold: float) -> Scores:
    """An image that cannot be scored counts at the threshold, so that all models share rows."""
    images = Images.of(patients)
    probabilities = np.nan_to_num(network.probabilities(images.keys), nan=threshold)
    return Scores.of(images.labels, probabilities, images.owners, threshold)
