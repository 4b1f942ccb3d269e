"""The finished simulation that is audited, and other models on its trunk."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from oncofed.simulation.summary import SUMMARY, Summary
from oncofed_client.cohort import Patient, in_group
from oncofed_client.preparation.cache import Sample, VolumeCache
from oncofed_client.privacy.accounting import Mechanism
from oncofed_client.privacy.budget import Budget
from oncofed_client.site.approval import open_approval
from oncofed_client.site.folder import SiteFolder, open_ledger
from oncofed_client.training.network import Network
from oncofed_common.errors import InputError
from oncofed_common.hashing import file_hash
from oncofed_common.metrics import noised_total
from oncofed_common.models.folder import load_model
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.models.networks import new_classifier
from oncofed_common.settings import Group, Settings
from oncofed_common.study import Study
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.folder import ServerFolder


@dataclass(frozen=True)
class _Pinning:
    settings: Settings
    initial_model: str


class Target:
    def __init__(self, run: Path) -> None:
        if not (run / SUMMARY).is_file():
            raise InputError(f"{run} has no {SUMMARY}. Give the folder of a finished simulation.")
        self.run, self.summary = run, Summary.load(run / SUMMARY)
        self._server = ServerFolder.at(run / "server")
        self.study = study = Study.load(self._server.study_file)
        self.cohorts: dict[str, list[Patient]] = {}
        self._caches: dict[str, VolumeCache] = {}
        with closing(Checkpoint(self._server.checkpoint)) as checkpoint:
            self._counts, commits = checkpoint.progress.counts, checkpoint.commits()
        for site in (s for s in study.trainers if any(c.weights.get(s) for c in commits)):
            with closing((ledger := open_ledger(root := run / "sites" / site)).connection):
                self.cohorts[site] = patients = list(open_approval(root, ledger)[2].cohort.patients)
            cache = VolumeCache(SiteFolder.at(root).cache)
            self._caches |= {image.key: cache for patient in patients for image in patient.images}
        self.model = GlobalModel(study, self._server.initial_model)
        self.network = Network(study.settings, self.model, self.load_sample)

    def patients(self, group: Group) -> list[Patient]:
        return [patient for own in self.cohorts.values() for patient in in_group(own, group)]

    def load_sample(self, key: str) -> Sample | None:
        return self._caches[key].load(key)

    def delivered(self) -> Network:
        self.network.model.load_tensors(load_model(self.run / "model")[1])
        return self.network

    def training(self) -> tuple[Mechanism, float]:
        """One round of it at the site with the least noise, and that site's noised size."""
        sizes = (noised_total(self._counts[site]["train"]) for site in self.cohorts)
        return min((Budget(self.study.settings).training(size), size) for size in sizes)

    @contextmanager
    def with_new_head(self, **changes: object) -> Iterator[tuple[Network, GlobalModel]]:
        """On the study's initial trunk, frozen."""
        settings = self.study.settings.model_copy(update={"trainable": "head", **changes})
        initial = safetensors.torch.load_file(self._server.initial_model)
        with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            tensors = new_classifier(settings.architecture).state_dict()
            tensors |= {name: initial[name] for name in tensors if name.startswith("trunk.")}
            safetensors.torch.save_file(tensors, file := Path(folder, "initial.safetensors"))
            model = GlobalModel(_Pinning(settings, file_hash(file)), file)
            network = Network(settings, model, self.load_sample)
            network.share_features(self.network)
            yield network, model
