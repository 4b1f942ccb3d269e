"""Exact scores of the global model. Only a simulation has them, since it owns every site's data."""

from contextlib import closing

import numpy as np

from oncofed.simulation.provisioning import Federation
from oncofed_client.training.network import Network
from oncofed_common.evidence.scores import exact_auc
from oncofed_common.models.global_model import GlobalModel
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.folder import ServerFolder

MAX_IMAGES = 500  # enough for a progress line, and it leaves the cores to the sites


class ExactValidation:
    def __init__(self, federation: Federation) -> None:
        study, cases = federation.study, federation.used("validation")
        images = [image for _, own in cases for image in own.images]
        self._images = images[:: len(images) // MAX_IMAGES + 1]
        self.curve: dict[int, float | None] = {}
        self._folder = ServerFolder.at(federation.server)
        self._model = GlobalModel(study, self._folder.initial_model)
        self._network = Network(study.settings, self._model, federation.cache.load)

    def auc(self, version: int) -> float | None:
        with closing(Checkpoint(self._folder.checkpoint)) as checkpoint:
            checkpoint.move(self._model, version)
        self._network.load(self._model)
        scores = np.nan_to_num(self._network.probabilities([key for key, _ in self._images]))
        self.curve[version] = exact_auc([label for _, label in self._images], scores)
        return self.curve[version]
