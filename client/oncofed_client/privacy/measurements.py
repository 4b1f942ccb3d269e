"""Exact sums over patients, to which each patient adds a vector of length at most 1."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from oncofed_client.cohort import Images, Patient, in_pieces
from oncofed_client.training.network import Network
from oncofed_common.arrays import Integers
from oncofed_common.calibration import Calibration


def label_shares(patients: Sequence[Patient]) -> Tensor:
    return _bounded_sum(patients, 2, lambda images: one_hot(torch.from_numpy(images.labels), 2))


def unit_feature_sum(patients: Sequence[Patient], network: Network) -> Tensor:
    width = network.model.trunk_width
    return _bounded_sum(patients, width, lambda images: _compute_unit_features(network, images))


def deviation_sum(patients: Sequence[Patient], network: Network, centre: Tensor) -> Tensor:
    def deviations(images: Images) -> Tensor:
        features = _compute_unit_features(network, images)
        return normalize((features - centre.to(features)).abs())

    return _bounded_sum(patients, len(centre), deviations)


def score_histogram(
    patients: Sequence[Patient], network: Network, bins: int, calibration: Calibration | None = None
) -> Tensor:
    """Flat [label, bin], over equal bins of the balanced probability."""
    scale, edges = calibration or Calibration(), (torch.arange(1, bins).double() / bins).logit()

    def cells(images: Images) -> Tensor:
        balanced = scale.slope * network.logits(images.keys) + scale.shift
        return _encode_bins(balanced, images.labels, edges)

    return _bounded_sum(patients, 2 * bins, cells)


def compute_slide_histogram(
    patients: Sequence[Patient], score_slide: Callable[[str], float], edges: Sequence[float]
) -> Tensor:
    """Return the flat [slide label, bin] histogram. A slide whose score is NaN adds zero."""

    def measure_slides(slides: Images) -> Tensor:
        scores = torch.tensor([score_slide(key) for key in slides.keys], dtype=torch.float64)
        return _encode_bins(scores, slides.labels, torch.tensor(sorted(edges), dtype=torch.float64))

    owners = [p.model_copy(update={"images": p.slides}) for p in patients if p.slides]
    return _bounded_sum(owners, 2 * (len(edges) + 1), measure_slides)


def _encode_bins(scores: Tensor, labels: Integers, edges: Tensor) -> Tensor:
    """Return a one-hot row over [label, bin] for each score, and a zero row for NaN."""
    bin_count = len(edges) + 1
    indices = torch.bucketize(scores.nan_to_num(), edges, right=True)
    rows = one_hot(torch.from_numpy(labels) * bin_count + indices, 2 * bin_count)
    return rows * ~scores.isnan()[:, None]


def _compute_unit_features(network: Network, images: Images) -> Tensor:
    return normalize(network.model.select_trunk_features(network.features(images.keys)))


def _bounded_sum(
    patients: Sequence[Patient], size: int, measure: Callable[[Images], Tensor]
) -> Tensor:
    """Of each patient's mean over their images. What cannot be measured contributes zero."""
    total = torch.zeros(size, dtype=torch.float64)
    for piece in in_pieces(patients):
        images = Images.of(piece)
        vectors = measure(images).to(total) * torch.from_numpy(images.shares)[:, None]
        vectors[~vectors.isfinite().all(dim=1)] = 0
        owners = torch.from_numpy(images.owners)
        means = total.new_zeros(len(piece), size).index_add_(0, owners, vectors)
        total += (means / means.norm(dim=1, keepdim=True).clamp(min=1)).sum(dim=0)
    return total
