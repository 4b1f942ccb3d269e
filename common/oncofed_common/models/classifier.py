"""What every network shares: measurements and centred trunk features, and a head's one logit."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from oncofed_common.arrays import Floats
from oncofed_common.models.names import BLOCK_COUNT, CENTRE, trained_names

if TYPE_CHECKING:
    from oncofed_common.settings import Architecture

# Centred features get this length, so that no case's gradient dwarfs the others'.
FEATURE_LENGTH = 4.0


class Classifier(nn.Module, ABC):
    # Each trunk feature's mean; then, if they are scaled, the logarithm of its gain; then, if
    # there are measurements, the logarithms of the two block weights.
    centre: Tensor

    def __init__(self, architecture: Architecture, trunk: Any, trunk_width: int) -> None:
        super().__init__()
        self.architecture = architecture
        self.trunk = trunk
        self.trunk_width = trunk_width
        self.width = architecture.measurement_count + trunk_width
        self.head = _head(self.width, architecture)
        if architecture.centre_features:
            size = trunk_width * len(architecture.feature_statistics)
            size += BLOCK_COUNT if architecture.measurement_count else 0
            self.register_buffer(CENTRE, torch.zeros(size))

    @property
    def has_frozen_trunk(self) -> bool:
        return self.architecture.trainable == "head"

    @abstractmethod
    def extract_trunk_features(self, images: Tensor) -> Tensor:
        """Return one row per image, from one pass through the trunk."""

    @abstractmethod
    def extract_measurements(self, images: Tensor) -> Tensor:
        """Return one row of physical features per image, each on a fixed scale of about ±1."""

    def features(self, images: Tensor) -> Tensor:
        """One row per image: its measurements, if the architecture has any, then the trunk's."""
        trunk_features = self.extract_trunk_features(images)
        if not self.architecture.measurement_count:
            return trunk_features
        return torch.cat([self.extract_measurements(images), trunk_features], dim=1)

    def select_trunk_features(self, features: Tensor) -> Tensor:
        return features[..., self.architecture.measurement_count :]

    def get_block_weights(self) -> Tensor:
        """Return the weights of the measurements and of the trunk's features, in that order."""
        if not self.architecture.measurement_count:
            return torch.tensor([0.0, 1.0])
        if not self.architecture.centre_features:
            return torch.ones(BLOCK_COUNT)
        # At most 1, whatever the server sends: a large input would amplify the rounding of a
        # batch's sigmoid, which depends on the other patients, beyond the clip norm.
        return self.centre[-BLOCK_COUNT:].clamp(max=0).exp()

    def steady_features(self, images: Tensor) -> Tensor:
        """For all but training the trunk, so it may average over several passes."""
        return self.features(images)

    @abstractmethod
    def pretrained_tensors(self, source: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The trunk's tensors by its own names, from those in a weights file."""

    def load_tensors(self, tensors: Mapping[str, Floats]) -> None:
        self.load_state_dict({name: torch.from_numpy(array) for name, array in tensors.items()})

    def head_inputs(self, features: Tensor) -> Tensor:
        if not self.architecture.centre_features:
            return features
        centre = self.centre.to(features)
        width = self.trunk_width
        centred = normalize(self.select_trunk_features(features), dim=-1) - centre[:width]
        if self.architecture.scale_features:
            centred = centred * centre[width : 2 * width].exp()
        trunk_inputs = FEATURE_LENGTH * normalize(centred, dim=-1)
        if not (count := self.architecture.measurement_count):
            return trunk_inputs
        # Measurements need no estimate of their mean, and their magnitude is information.
        measurements = FEATURE_LENGTH / math.sqrt(count) * features[..., :count]
        weights = self.get_block_weights().to(features)
        return torch.cat([weights[0] * measurements, weights[1] * trunk_inputs], dim=-1)

    def classify(self, features: Tensor, dropout: Tensor | None = None) -> Tensor:
        """One logit per row. `dropout` gives each row a factor for each hidden unit."""
        hidden, widths = self.head_inputs(features), list(self.architecture.head_widths)
        factors = iter(() if dropout is None or not widths else torch.split(dropout, widths, 1))
        for layer in self.head:
            given = dropout is not None and isinstance(layer, nn.Dropout)
            hidden = hidden * next(factors) if given else layer(hidden)
        return hidden.squeeze(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.features(images))

    def trained_parameters(self) -> list[nn.Parameter]:
        named = dict(self.named_parameters())
        return [named[name] for name in trained_names(named, self.architecture.trainable)]


def _head(features: int, architecture: Architecture) -> nn.Sequential:
    widths = (features, *architecture.head_widths)
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(architecture.dropout)]
    output = nn.Linear(widths[-1], 1)
    nn.init.zeros_(output.bias)
    if not layers:  # a linear model needs no symmetry broken
        nn.init.zeros_(output.weight)
    return nn.Sequential(*layers, output)
