"""The rows of a comparison, and how each is trained."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from oncofed_common.hashing import digest
from oncofed_common.settings import Settings

PARTS = ("pooled", "local", "transfer", "epsilon", "compression", "weighting")
EPSILONS = (1, 2, 4, 8, 16)
FEDERATED = "Federated"

Kind = Literal["federated", "dense", "pooled", "local", "transfer"]

# Method.key always hashes these, so that the trainings stored in format 1 keep their file names.
_FORMAT_1_SETTINGS = frozenset(
    """
    network input_size channels trainable stages pooling centre_features scale_features head_widths
    dropout microns_per_pixel normalise_stain patches_per_slide orientations pretrained optimiser
    local_epochs batch_size learning_rate weight_decay views rotation_degrees translation_mm
    intensity_change privacy epsilon delta clip_norm validation_fraction test_fraction rounds
    keep_fraction threshold sites_per_round round_deadline validate_every patience weighting
    quality_threshold warmup_rounds
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Method:
    name: str
    part: str
    kind: Kind
    settings: Settings
    site: str = ""  # of a local model

    @property
    def key(self) -> str:
        """The same for two rows that train alike. A later setting at its default adds nothing."""
        names = {*_FORMAT_1_SETTINGS, *self.settings.model_dump(exclude_defaults=True)}
        return digest(self.kind, self.site, self.settings.model_dump_json(include=names)).hex()[:16]

    def candidates(self, rates: Sequence[float]) -> list[Method]:
        """Tuning would spend a private method's budget, so it keeps the study's settings."""
        if self.settings.privacy:
            return [self]
        tuned = (_with(self.settings, learning_rate=self.settings.learning_rate * r) for r in rates)
        return [Method(self.name, self.part, self.kind, own, self.site) for own in tuned]


def methods(settings: Settings, sites: Collection[str], parts: Collection[str]) -> list[Method]:
    """The study itself comes first."""
    found = (method for method in _others(settings, sites) if method.part in parts)
    return [Method(FEDERATED, "", "federated", settings), *found]


def _others(settings: Settings, sites: Collection[str]) -> Iterator[Method]:
    open_ = _with(settings, privacy=False)
    yield Method("Pooled", "pooled", "pooled", open_)
    yield Method("Sequential transfer", "transfer", "transfer", open_)
    yield from (Method(f"{site} alone", "local", "local", open_, site) for site in sites)
    for epsilon in EPSILONS:
        private = _with(settings, privacy=True, epsilon=float(epsilon))
        yield Method(str(epsilon), "epsilon", "federated", private)
    yield Method("off", "epsilon", "federated", open_)
    yield Method("Dense float", "compression", "dense", settings)
    other = "size" if settings.weighting == "adaptive" else "adaptive"
    yield Method(
        f"{other.title()} weights", "weighting", "federated", _with(settings, weighting=other)
    )


def _with(settings: Settings, **changes: object) -> Settings:
    return settings.model_copy(update=changes)
