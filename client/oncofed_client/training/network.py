"""The classifier at a site: its trained weights as one flat tensor, and cached images as input."""

import copy
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np
import torch
from opacus.validators import ModuleValidator
from torch import Tensor

from oncofed_client.preparation.cache import Sample
from oncofed_client.training.feature_store import FeatureStore
from oncofed_client.training.flat import flatten_weights
from oncofed_client.training.inputs import as_batch, augmented, images_at_once
from oncofed_client.training.lanes import Lanes
from oncofed_common.arrays import Doubles
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.models.networks import build_classifier
from oncofed_common.settings import Settings

_SMALL_INPUTS_AT_ONCE = 32
_SCORED_AT_ONCE = 1024


class Network:
    """No layer mixes the images of a batch. Under privacy no pass mixes patients either, since
    an image's rounding depends on its place in one."""

    def __init__(
        self, settings: Settings, model: GlobalModel, load_sample: Callable[[str], Sample | None]
    ) -> None:
        self.settings = settings
        self.model = build_classifier(settings.architecture, model.tensors())
        self.parameters = self.model.trained_parameters()
        self.weights = flatten_weights(self.model)
        ModuleValidator.validate(self.model.train(), strict=True)
        self.model.eval()
        self._load_sample = load_sample
        # A frozen trunk gives the same features in every round, so they are computed once.
        self._trunk_is_frozen = self.model.has_frozen_trunk
        self._features = FeatureStore(1, self.model.width)
        self._view_features = FeatureStore(settings.views or 1, self.model.width)

    @property
    def is_linear(self) -> bool:
        """Whether all that trains is one linear layer."""
        return self._trunk_is_frozen and not self.settings.head_widths

    @property
    def trained_at_once(self) -> int:
        is_small = self._trunk_is_frozen or self.settings.network == "mobilenet"
        return _SMALL_INPUTS_AT_ONCE if is_small else 1

    @cached_property
    def lanes(self) -> Lanes:
        return Lanes(self.model)

    def rest(self) -> None:
        """Give back the memory that training holds."""
        vars(self).pop("lanes", None)
        torch.cuda.empty_cache()

    def under(self, settings: Settings) -> Self:
        """The same weights and stored features, for settings with the same network and views."""
        twin = copy.copy(self)
        twin.settings = settings
        return twin

    def load(self, model: GlobalModel) -> None:
        self.weights.copy_(torch.from_numpy(model.weights))
        if self.settings.centre_features:
            self.model.centre.copy_(torch.from_numpy(model.centre))

    def share_features(self, other: "Network") -> None:
        """With a network on the same trunk, if that is frozen in both."""
        if self._trunk_is_frozen and other._trunk_is_frozen:
            self._features = other._features

    def features(self, keys: Sequence[str]) -> Tensor:
        """On the CPU, a row for each image as it is, which is NaN if it cannot be read."""
        store = self._features if self._trunk_is_frozen else FeatureStore(1, self.model.width)
        return self._stored(store, keys, self._as_it_is)[:, 0]

    def view_features(self, keys: Sequence[str]) -> Tensor:
        """[image, view, feature], of a frozen trunk.

        An image's views follow from its key, so they are the same after a restart. That is a
        function of the patient's own data, like the rest of their gradient.
        """
        if not self.settings.views:
            return self.features(keys)[:, None]
        return self._stored(
            self._view_features,
            keys,
            lambda key: self._views(key, np.random.default_rng(list(key.encode()))),
        )

    @torch.no_grad()
    def logits(self, keys: Sequence[str]) -> Tensor:
        at_once, logits = 1 if self.settings.privacy else _SCORED_AT_ONCE, [torch.zeros(0)]
        for start in range(0, len(keys), _SCORED_AT_ONCE):
            features = self.features(keys[start : start + _SCORED_AT_ONCE]).to(self.weights)
            logits += [
                self.model.classify(rows.clone()).cpu() for rows in torch.split(features, at_once)
            ]
        return torch.cat(logits).double()

    def probabilities(self, keys: Sequence[str]) -> Doubles:
        return self.logits(keys).sigmoid().numpy()

    def training_inputs(self, keys: Sequence[str]) -> Iterator[tuple[Tensor, list[int]]]:
        """Augmented views, or a frozen trunk's features of them, and their images' places.

        Each piece's size is a power of two, so that a GPU records few shapes.
        """
        drawn: Iterator[tuple[Tensor, int]]
        if self._trunk_is_frozen:
            stored = enumerate(self.view_features(keys))
            drawn = ((row[None], at) for at, rows in stored for row in rows if row.isfinite().all())
        else:
            random = np.random.default_rng(secrets.randbits(128))
            drawn = ((view, at) for at, key in enumerate(keys) for view in self._views(key, random))
        while rest := list(islice(drawn, self.trained_at_once)):
            while rest:
                size = 2 ** (len(rest).bit_length() - 1)
                piece, rest = rest[:size], rest[size:]
                yield torch.cat([view for view, _ in piece]), [place for _, place in piece]

    @torch.no_grad()
    def _stored(
        self, store: FeatureStore, keys: Sequence[str], views: Callable[[str], Iterator[Tensor]]
    ) -> Tensor:
        new = ((key, list(views(key))) for key in dict.fromkeys(keys) if key not in store)
        readable, at_once = (found for found in new if found[1]), images_at_once(self.model)
        while piece := list(islice(readable, 1 if self.settings.privacy else at_once)):
            batches = torch.split(torch.cat([view for _, own in piece for view in own]), at_once)
            features = torch.cat(list(map(self.model.steady_features, batches)))
            for (key, _), rows in zip(piece, features.chunk(len(piece)), strict=True):
                store.put(key, rows)
        return store.get(keys)

    def _as_it_is(self, key: str) -> Iterator[Tensor]:
        if (sample := self._load_sample(key)) is not None:
            yield as_batch(sample, self.model)

    def _views(self, key: str, random: np.random.Generator) -> Iterator[Tensor]:
        if (sample := self._load_sample(key)) is not None:
            batch = as_batch(sample, self.model)
            if not self.settings.views:
                yield batch
            for _ in range(self.settings.views):
                yield augmented(sample, batch, self.settings, random)
