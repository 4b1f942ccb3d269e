"""A study in one process, for speed. It makes the sites' releases and the server's decisions by the
same functions, and adds the quantised values in the clear, which gives what the secure sum gives.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from oncofed_client.cohort import Patient, in_group
from oncofed_client.privacy import releases
from oncofed_client.privacy.budget import Budget
from oncofed_client.training import dp_sgd
from oncofed_client.training.network import Network
from oncofed_client.training.optimisers import carried_share, sensitivities
from oncofed_common.arrays import Floats
from oncofed_common.calibration import Calibration
from oncofed_common.codec import quantisation
from oncofed_common.codec.blocks import Blocks
from oncofed_common.codec.update import SparseUpdate
from oncofed_common.messages import Joined
from oncofed_common.metrics import noised_total
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.settings import GROUPS
from oncofed_server.progress import Progress
from oncofed_server.validation import version_to_stop_at
from oncofed_server.weighting import cap_heaviest

Cohorts = Mapping[str, Sequence[Patient]]


@dataclass
class _Site:
    training: list[Patient]
    validation: list[Patient]
    residual: Floats
    optimiser: dict[str, Floats] = field(default_factory=dict)


def federate(
    network: Network, model: GlobalModel, cohorts: Cohorts, *, is_dense: bool = False
) -> tuple[Calibration, set[str]]:
    """Leaves the final weights in `model`, and also gives the sites that ever sat out.

    `is_dense` averages float updates, uncompressed.
    """
    settings, progress, validated = network.settings, Progress(), {}
    model.reset()
    network.load(model)
    progress.admit({name: _join(network, own) for name, own in cohorts.items()}, cohorts, settings)
    model.set_centre(progress.centre or ())
    sites = {
        name: _Site(in_group(own, "train"), in_group(own, "validation"), 0 * model.weights)
        for name, own in cohorts.items()
    }
    change, sat_out = None, set()
    for version in range(settings.rounds):
        if version in settings.validated_versions:
            network.load(model)
            release = releases.scheduled_validation(network, version, progress.bins.scheduled)
            progress.validations[version] = {n: release.of(s.validation) for n, s in sites.items()}
            validated[version] = model.weights.copy()
        if best := version_to_stop_at(progress.validations, settings.patience):
            model.weights = validated[best]
            break
        planned = progress.weights(sites, version, settings)
        for name, site in ((name, site) for name, site in sites.items() if planned[name]):
            counts = progress.counts[name]["train"]
            network.load(model)
            update, site.optimiser = dp_sgd.train(
                network,
                site.training,
                Budget(settings).training(noised_total(counts)),
                noised_counts=counts,
                version=version,
                optimiser_state=site.optimiser,
                last_update=change,
            )
            site.residual = update + site.residual * carried_share(version, settings.rounds)
        weights = cap_heaviest(planned)
        sat_out |= {name for name in sites if not weights[name]}
        change = _dense(sites, weights) if is_dense else _compressed(sites, weights, model.blocks)
        model.weights += change
    network.load(model)
    final = releases.final_histogram(network, "validation", progress.bins.validation, Calibration())
    progress.evaluations["validation"] = {n: final.of(s.validation) for n, s in sites.items()}
    return progress.fit_calibration(sites, settings), sat_out


def _join(network: Network, patients: Sequence[Patient]) -> Joined:
    budget, training = Budget(network.settings), in_group(patients, "train")
    counts = {
        group: releases.counts(budget, group).of(in_group(patients, group)) for group in GROUPS
    }
    features = releases.feature_statistics(network, counts["train"], lambda own: own.of(training))
    return Joined(counts=counts, features=features, epsilon=None)


def _dense(sites: Mapping[str, _Site], weights: Mapping[str, float]) -> Floats:
    residuals = [site.residual for site in sites.values()]
    mean: Floats = np.average(residuals, axis=0, weights=[weights[name] for name in sites])
    for residual in residuals:
        residual.fill(0)
    return mean.astype(np.float32)


def _compressed(sites: Mapping[str, _Site], weights: Mapping[str, float], blocks: Blocks) -> Floats:
    mask = blocks.full_mask()
    if not blocks.sends_all:
        voters = [site for name, site in sites.items() if weights[name]]
        scores = [blocks.scores(s.residual, sensitivities(s.optimiser)) for s in voters]
        step = quantisation.score_step([own.max() for own in scores])
        mask = blocks.top_mask(
            np.sum([quantisation.quantise_scores(s, step) for s in scores], axis=0)
        )
    rms = {name: blocks.tensor_rms(site.residual).tolist() for name, site in sites.items()}
    steps, relative = (
        quantisation.value_steps(blocks, rms, weights),
        quantisation.relative_weights(weights),
    )
    sent = [
        quantisation.take(blocks, mask, steps, s.residual, relative[n]) for n, s in sites.items()
    ]
    change = np.zeros(blocks.values, np.float32)
    SparseUpdate.of_sum(weights, steps, mask, sites, np.sum(sent, axis=0)).apply(blocks, change)
    return change
