"""The sum of per-patient gradients, each clipped once.

One patient at a time needs memory for one gradient, where Opacus's hooks need one per sample. A
linear head's gradients have a closed form. The tests hold both equal to Opacus's result.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from oncofed_client.cohort import Images, Patient, in_pieces
from oncofed_client.training.clipping import clipping_factors
from oncofed_client.training.lane import Piece
from oncofed_client.training.network import Network


def clipped_gradient_sum(
    network: Network, patients: Sequence[Patient], class_weights: tuple[float, ...], clip: float
) -> Tensor:
    """A patient's gradient is that of their class-weighted loss over images and views."""
    if network.is_linear:
        total = torch.zeros(len(network.weights))
        for piece in in_pieces(patients):
            gradients = _linear_gradients(network, piece, class_weights)
            total += clipping_factors(gradients, clip) @ gradients.nan_to_num_(0, 0, 0)
        return total.to(network.weights)
    if clip == math.inf and network.trained_at_once > 1:
        # With nothing to clip, patients share passes, unless one's gradient is not finite.
        total = network.lanes.clipped_sum([_pieces(network, patients, class_weights)], clip)
        if total.any():
            return total
    return network.lanes.clipped_sum((_pieces(network, [p], class_weights) for p in patients), clip)


def _pieces(
    network: Network, patients: Sequence[Patient], class_weights: tuple[float, ...]
) -> Iterator[Piece]:
    images = Images.of(patients)
    labels, weights = torch.from_numpy(images.labels), _loss_weights(network, images, class_weights)
    for inputs, places in network.training_inputs(images.keys):
        yield Piece(inputs, labels[places], weights[places])


def _loss_weights(network: Network, images: Images, class_weights: tuple[float, ...]) -> Tensor:
    settings = network.settings
    image_weights = torch.from_numpy(images.shares)
    if settings.privacy and settings.patient_gradient == "sqrt":
        # The mean of k images' gradients is up to sqrt(k) times shorter than one, while clip_norm
        # sets the noise. This uses the patient's data alone, and the clip still bounds it.
        image_weights = image_weights.sqrt()
    weights = torch.tensor(class_weights)[images.labels] * image_weights
    return weights.float() / (settings.views or 1)


@torch.no_grad()
def _linear_gradients(
    network: Network, patients: Sequence[Patient], class_weights: tuple[float, ...]
) -> Tensor:
    """A row for each patient: the bias, then the weights. An unreadable image adds nothing.

    A matrix product rounds each row by its place in the batch, as do a GPU's sums. With huge
    weights, a server could make one patient's presence decide the others' logits. Hence sums by
    row, on the CPU.
    """
    images, weights = Images.of(patients), network.weights.cpu()
    inputs = network.model.head_inputs(network.view_features(images.keys))
    logits = (inputs * weights[1:]).sum(dim=2) + weights[0]
    errors = logits.sigmoid() - torch.from_numpy(images.labels)[:, None]
    errors *= _loss_weights(network, images, class_weights)[:, None]
    errors[unreadable := errors.isnan()] = 0
    inputs[unreadable] = 0
    gradients = inputs.new_zeros(len(patients), len(weights))
    by_image = torch.cat(
        [errors.sum(dim=1, keepdim=True), (errors[..., None] * inputs).sum(dim=1)], dim=1
    )
    return gradients.index_add_(0, torch.from_numpy(images.owners), by_image)
