"""A lane takes one patient at a time: their gradient, clipped, joins its total."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from oncofed_client.privacy.noise import secret_uniforms
from oncofed_client.training.clipping import clipping_factors
from oncofed_client.training.flat import per_parameter
from oncofed_client.training.replay import Replayed
from oncofed_common.models.classifier import Classifier


class Piece(NamedTuple):
    """Some of one patient's images and views, for one pass."""

    inputs: Tensor  # features, if the trunk is frozen
    labels: Tensor  # on the CPU, as are the weights
    loss_weights: Tensor


class Lane:
    def __init__(self, twin: Classifier) -> None:
        self._twin, self._parameters = twin, twin.trained_parameters()
        size, device = sum(p.numel() for p in self._parameters), self._parameters[0].device
        self.total, self._gradient = (torch.empty(size, device=device) for _ in range(2))
        self.total_parts = per_parameter(self.total, self._parameters)
        self._parts = per_parameter(self._gradient, self._parameters)
        self.stream = torch.cuda.Stream() if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._run = Replayed(self.stream)

    def begin(self) -> None:
        self.total.zero_()
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())

    def end(self) -> None:
        if self.stream:
            torch.cuda.current_stream().wait_stream(self.stream)

    def add(self, pieces: Iterable[Piece], clip: Tensor) -> None:
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            has_gradient = False
            for piece in pieces:
                earlier = self._gradient.clone() if has_gradient else None
                targets = torch.column_stack(
                    [piece.labels, piece.loss_weights, self._dropout(piece)]
                )
                self._run(self._differentiate, piece.inputs, targets.float())
                if earlier is not None:
                    self._gradient += earlier
                has_gradient = True
            if has_gradient:
                self._run(self._add_clipped, clip)

    def _dropout(self, piece: Piece) -> Tensor:
        """From a shared generator, one patient's presence would shift the others' dropout."""
        rate, units = self._twin.architecture.dropout, sum(self._twin.architecture.head_widths)
        draws = secret_uniforms(len(piece.labels) * units).view(len(piece.labels), units)
        return (draws >= rate) / (1 - rate)

    def _differentiate(self, inputs: Tensor, targets: Tensor) -> None:
        features = inputs if self._twin.has_frozen_trunk else self._twin.features(inputs)
        logits = self._twin.classify(features, targets[:, 2:])
        labels, weights = targets.T[:2]
        loss = binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
        torch._foreach_copy_(self._parts, torch.autograd.grad(loss, self._parameters))

    def _add_clipped(self, clip: Tensor) -> None:
        factor = clipping_factors(self._gradient, clip)
        self.total.addcmul_(self._gradient.nan_to_num_(0, 0, 0), factor)
