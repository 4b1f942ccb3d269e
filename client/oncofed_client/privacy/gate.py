"""The gate between patients' data and everything that a site sends.

Only the gate holds the cohort. It noises each value and charges the ledger before handing it
over, and it gives the stored value again when asked twice.
"""

import logging
from collections.abc import Iterator
from functools import cached_property

from oncofed_client.cohort import Cohort, Patient
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.privacy import releases
from oncofed_client.privacy.budget import Budget
from oncofed_client.privacy.ledger import Ledger
from oncofed_client.site.spending import TRAINING, Spending
from oncofed_client.site.state import OPTIMISER, RESIDUAL, SiteState
from oncofed_client.tile_store import TileStore
from oncofed_client.training import dp_sgd
from oncofed_client.training.network import Network
from oncofed_client.training.optimisers import carried_share
from oncofed_common.calibration import Calibration
from oncofed_common.messages import EvaluateSlides, Noised, Reply
from oncofed_common.metrics import noised_total
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.settings import GROUPS, Group
from oncofed_common.study import Study

log = logging.getLogger(__name__)


class Gate:
    def __init__(
        self, study: Study, ledger: Ledger, state: SiteState, cohort: Cohort, cache: VolumeCache
    ) -> None:
        self._study = study
        self._ledger = ledger
        self._state = state
        self._cohort = cohort
        self._cache = cache
        self._budget = Budget(study.settings)
        self._spending = Spending(study, ledger, state)
        self.network: Network | None = None

    @cached_property
    def counts(self) -> dict[Group, Noised]:
        """The first release. Sampling rates, steps and noise all follow from it."""
        counts = {group: self._release(releases.counts(self._budget, group)) for group in GROUPS}
        if not self._spending.has_reserved:
            plan = self._budget.plan(noised_total(counts["train"]))
            with self._state.transaction():
                set_aside = self._spending.reserve(plan)
            if set_aside:
                log.warning("%d more patients are set aside for too little budget", len(set_aside))
        return counts

    def feature_statistics(self, model: GlobalModel) -> dict[str, Noised]:
        network = self._network_at(model)
        return releases.feature_statistics(network, self.counts["train"], self._release)

    def scheduled_validation(self, model: GlobalModel, bins: int) -> Noised:
        network = self._network_at(model)
        return self._release(releases.scheduled_validation(network, model.version, bins))

    def final_histogram(
        self, model: GlobalModel, group: Group, bins: int, calibration: Calibration
    ) -> Noised:
        network = self._network_at(model)
        return self._release(releases.final_histogram(network, group, bins, calibration))

    def release_slide_histogram(self, model: GlobalModel, request: EvaluateSlides) -> Noised:
        network = self._network_at(model.calibrated(request.calibration))
        store = TileStore(self._cache.folder)
        return self._release(
            releases.define_slide_histogram(
                network, store, request.slide_calibration, request.edges
            )
        )

    def has_trained(self, version: int) -> bool:
        return version in self._spending.trained_versions()

    def train(self, model: GlobalModel) -> bool:
        """Add an update to the residual, once per model version. False if none is left to buy."""
        if self.has_trained(model.version):
            return True
        # The plan pays for one training on each version before the last, and for no others.
        if model.version >= self._study.settings.rounds:
            return False
        counts = self.counts["train"]
        mechanism = self._budget.training(noised_total(counts))
        update, optimiser = dp_sgd.train(
            network := self._network_at(model),
            self._patients("train"),
            mechanism,
            noised_counts=counts,
            version=model.version,
            optimiser_state=self._state.arrays(OPTIMISER),
            last_update=model.last_change()
            if self._study.settings.optimiser == "mime-lite"
            else None,
        )
        network.rest()
        if earlier := self._state.arrays(RESIDUAL):
            update += earlier[RESIDUAL] * carried_share(model.version, self._study.settings.rounds)
        with self._state.transaction({RESIDUAL: {RESIDUAL: update}, OPTIMISER: optimiser}):
            self._spending.charge("train", f"{TRAINING}{model.version}", mechanism)
        return True

    def epsilon(self) -> float | None:
        settings = self._study.settings
        return (
            self._ledger.study_epsilon(self._study.id, settings.delta) if settings.privacy else None
        )

    def admit(self, reply: Reply) -> Reply:
        """The last check before a reply is signed: each statistic in it was paid for."""
        for statistic in _statistics(vars(reply)):
            if statistic != self._state.get(statistic.release, Noised):
                raise RuntimeError(f"{statistic.release} did not come from the gate")
        return reply

    def _release(self, release: releases.Release) -> Noised:
        if stored := self._state.get(release.title, Noised):
            return stored
        if release.name != releases.COUNTS:
            _ = self.counts  # which reserves the plan that this release is a part of
        noised = release.of(self._patients(release.group))
        with self._state.transaction():
            self._spending.charge(release.group, release.name, release.mechanism)
            self._state.put(release.title, noised)
        return noised

    def _patients(self, group: Group) -> list[Patient]:
        members = self._ledger.members(self._study.id)
        return [p for p in self._cohort.patients if p.split == group and p.pseudonym in members]

    def _network_at(self, model: GlobalModel) -> Network:
        if self.network is None:
            self.network = Network(self._study.settings, model, self._cache.load)
        self.network.load(model)
        return self.network


def _statistics(fields: dict[str, object]) -> Iterator[Noised]:
    for field in fields.values():
        if isinstance(field, Noised):
            yield field
        elif isinstance(field, dict):
            yield from _statistics(field)
