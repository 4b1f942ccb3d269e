"""All that the server knows of a study, and the decisions that follow from that alone."""

from collections.abc import Collection, Mapping

from pydantic import BaseModel

from oncofed_common.calibration import Calibration
from oncofed_common.messages import Joined, Noised, Receipt
from oncofed_common.metrics import Histogram, feature_centre, noised_total
from oncofed_common.settings import Group, Settings
from oncofed_common.slide_calibration import OptionalSlideCalibration
from oncofed_server.validation import Bins
from oncofed_server.weighting import Quality, site_weights


class Progress(BaseModel):
    round: int = 0
    edition: int = 0  # of the roster in force; 0 until the server first runs
    receipts: dict[str, Receipt] = {}
    counts: dict[str, dict[Group, Noised]] = {}  # of the sites that have joined
    centre: tuple[float, ...] | None = None
    bins: Bins = Bins()  # like the centre, fixed by the first sites to join
    validations: dict[int, dict[str, Noised]] = {}  # by model version, then site
    suspects: list[str] = []  # of the last aborted round, the likeliest first
    suspects_until: int = 0  # the last round that leaves them out
    tried_without: set[str] = set()  # the suspects left out since the last commit
    epsilon: dict[str, float | None] = {}
    bytes_up: dict[str, int] = {}
    bytes_down: dict[str, int] = {}
    final_version: int | None = None
    ending: str = ""
    evaluations: dict[Group, dict[str, Noised]] = {}  # of the final model, by group, then site
    calibration: Calibration | None = None
    slide_calibration: OptionalSlideCalibration = None
    delivered: set[str] = set()

    def admit(
        self, joined: Mapping[str, Joined], trainers: Collection[str], settings: Settings
    ) -> None:
        self.counts |= {site: reply.counts for site, reply in joined.items()}
        if self.centre is None:
            training = [reply for site, reply in joined.items() if site in trainers]
            features, counts = [r.features for r in training], [r.counts["train"] for r in training]
            self.centre = feature_centre(features, counts, settings)
            self.bins = Bins.of(
                [reply.counts["validation"] for reply in training],
                [reply.counts["test"] for reply in joined.values()],
            )

    def weights(
        self, trainers: Collection[str], version: int, settings: Settings
    ) -> dict[str, float]:
        """For each site that has joined."""
        latest = {
            site: histogram
            for _, histograms in sorted(self.validations.items())
            for site, histogram in histograms.items()
            if site in trainers
        }
        qualities = {
            site: Quality.of(Histogram.pooled([own]), noised_total(self.counts[site]["validation"]))
            for site, own in latest.items()
        }
        sizes = {s: _size(own["train"]) for s, own in self.counts.items() if s in trainers}
        return dict.fromkeys(self.counts, 0.0) | site_weights(sizes, qualities, version, settings)

    def fit_calibration(self, trainers: Collection[str], settings: Settings) -> Calibration:
        """Without the sites that sit out, whose labels are in doubt."""
        from oncofed_common.calibration_fit import fit_calibration  # slow to import

        histograms = self.drop_benched_sites(self.evaluations["validation"], trainers, settings)
        counts = [self.counts[site]["train"] for site in histograms]
        return fit_calibration(histograms.values(), counts) if histograms else Calibration()

    def drop_benched_sites(
        self, histograms: Mapping[str, Noised], trainers: Collection[str], settings: Settings
    ) -> dict[str, Noised]:
        """Return the histograms of the sites whose final weight is above zero."""
        weights = self.weights(trainers, settings.rounds, settings)
        return {site: histogram for site, histogram in histograms.items() if weights[site]}


def _size(counts: Noised) -> float:
    """No less than its noise. By chance alone a small site could otherwise weigh too little to
    hide another's update, and the round would abort when a third dropped out."""
    return max(noised_total(counts), counts.noise_std * len(counts.values) ** 0.5)
