"""How a study's ε is divided among its releases. Only public facts go in.

Train, validation and test patients are disjoint, so each group has the whole budget. A share is
a fraction of 1/σ², the quantity that adds up when Gaussian releases compose.
"""

import math
from dataclasses import dataclass

from oncofed_client.privacy.accounting import Mechanism, calibrate
from oncofed_common.settings import GROUPS, Group, Settings

COUNTS_SHARE = 0.03
FEATURES_SHARE = 0.15
SCHEDULED_VALIDATION_SHARE = 0.6
SLIDES_SHARE = 0.25  # taken from the scheduled validations, or else from the final histogram
# The accountant's discretisation must not lift the shares' total above the whole.
_WHOLE = 0.999

Plan = dict[Group, list[Mechanism]]


@dataclass(frozen=True)
class Budget:
    settings: Settings

    def share(self, fraction: float) -> Mechanism:
        """One release of a sum to which each patient adds a vector of length at most 1."""
        if not self.settings.privacy:
            return Mechanism(0.0)
        return Mechanism(calibrate(self.settings.epsilon, self.settings.delta) / fraction**0.5)

    @property
    def counts(self) -> Mechanism:
        return self.share(COUNTS_SHARE)

    @property
    def feature_statistic(self) -> Mechanism:
        return self.share(FEATURES_SHARE / len(self.settings.feature_statistics))

    @property
    def scheduled_validation(self) -> Mechanism:
        total_share = SCHEDULED_VALIDATION_SHARE - self._slides_share
        return self.share(total_share / len(self.settings.validated_versions))

    @property
    def slide_histogram(self) -> Mechanism:
        return self.share(SLIDES_SHARE)

    def final(self, group: Group) -> Mechanism:
        """The final model's score histogram, which gets all that the group has left."""
        if group != "validation":
            other_share = 0.0
        elif self.settings.validated_versions:
            other_share = SCHEDULED_VALIDATION_SHARE
        else:
            other_share = self._slides_share
        return self.share(_WHOLE - COUNTS_SHARE - other_share)

    def training(self, patients: float) -> Mechanism:
        """One local training, for the noised number of training patients."""
        settings = self.settings
        rate = min(1.0, settings.batch_size / patients)
        steps = settings.local_epochs * math.ceil(patients / settings.batch_size)
        if not settings.privacy:
            return Mechanism(0.0, rate, steps)
        noise = calibrate(
            settings.epsilon,
            settings.delta,
            sample_rate=rate,
            steps=steps * settings.rounds,
            after=self._before_training,
        )
        return Mechanism(noise, rate, steps)

    @property
    def stand_in_plan(self) -> Plan:
        """The exact plan needs the noised count, so until then one release of all ε stands in."""
        return {group: [self.share(1)] for group in GROUPS}

    def plan(self, patients: float) -> Plan:
        """Every release that the study may make."""
        training = self.training(patients)
        validations = [self.scheduled_validation for _ in self.settings.validated_versions]
        slides = [self.slide_histogram] if self.settings.has_slide_calibration else []
        return {
            "train": [*self._before_training, *[training] * self.settings.rounds],
            "validation": [self.counts, *validations, self.final("validation"), *slides],
            "test": [self.counts, self.final("test")],
        }

    @property
    def _slides_share(self) -> float:
        return SLIDES_SHARE if self.settings.has_slide_calibration else 0.0

    @property
    def _before_training(self) -> tuple[Mechanism, ...]:
        return (self.counts, *(self.feature_statistic for _ in self.settings.feature_statistics))
