"""Seconds for a five-site round, with and without training, beside stock Flower and NVFlare.

All train the lung-nodule task's default model on the same synthetic phantoms, on the processor,
with one thread a site. The trunk's weights are random, so nothing is downloaded. It runs only in
a network namespace that has nothing but loopback, as under `make bench`.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from oncofed_client.privacy.budget import Budget
from oncofed_client.training.inputs import as_batch
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.models.networks import build_classifier
from oncofed_common.tasks import resolve_settings
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.folder import ServerFolder
from parties import TINY, Follower, make_federation, of_kind, parties_of, wait_until
from peers.job import NO_TRAINING, STORED, TRUNK, Job, fixed_update, recorded_versions
from peers.launch import require_only_loopback, run_peer
from side_by_side import PeakMemory, in_own_process, print_comparison, require_agreement

SITES = 5
QUICK_POLL_SECONDS = 0.1
_MEMORY_INTERVAL = 0.5  # a closer watch would take the cores from the rounds


class Run(NamedTuple):
    start_up: float  # seconds until the first round is done
    seconds: float  # the mean of the other rounds
    peak_bytes: int
    weights: np.ndarray
    exact: np.ndarray  # what the weights should be if there was no training


def federation_in(folder, per_site, rounds):
    default = resolve_settings("lung-nodule", None, {})
    changes = {name: getattr(default, name) for name in TINY}
    changes |= {"pretrained": "random", "rounds": rounds}
    return make_federation(folder, SITES, per_site, **changes)


def latest_model(federation):
    folder = ServerFolder.at(federation.server)
    model = GlobalModel(federation.study, folder.initial_model)
    with closing(Checkpoint(folder.checkpoint)) as checkpoint:
        model.set_centre(checkpoint.progress.centre)
        checkpoint.move(model, checkpoint.latest_version)
    return model


def run_ours(federation, trains):
    parties, started = parties_of(federation, federation.server.parent), time.time()
    for site in () if trains else federation.sites:
        parties[site].command[1:3] = [Path(__file__).with_name("untrained_site.py")]
    commits, new_events = [], Follower(federation.server)

    def is_done():
        commits.extend(of_kind(new_events(), "committed"))
        has_ended = any(party.has_finished() for party in parties.values())
        return has_ended or len(commits) == federation.study.settings.rounds

    try:
        with PeakMemory(_MEMORY_INTERVAL) as memory:
            for party in parties.values():
                party.start()
            wait_until(is_done, 1800)
    finally:
        for party in parties.values():
            party.kill()
    if any(len(commit["weights"]) < SITES for commit in commits):
        raise SystemExit("A round went on without a site. Run it again on an idle machine.")
    times = [datetime.fromisoformat(commit["time"]).timestamp() for commit in commits]
    weights = latest_model(federation).weights
    exact = sum(
        commit["weights"][site] * fixed_update(number, len(weights))
        for commit in commits
        for number, site in enumerate(federation.sites)
    )
    return Run(times[0] - started, np.diff(times).mean(), memory.bytes, weights, exact)


def run_theirs(module, job):
    """A run for each of the job's phases."""
    with tempfile.TemporaryDirectory() as name, PeakMemory(_MEMORY_INTERVAL) as memory:
        job.save(folder := Path(name))
        started = time.time()
        run_peer(module, folder)
        times, versions = recorded_versions(folder, job)
    rounds, size = job.settings.rounds, len(versions[0])
    exact = rounds * np.mean([fixed_update(site, size) for site in range(SITES)], axis=0)
    runs = {}
    for number, phase in enumerate(job.phases, start=1):
        last = number * rounds
        seconds = (times[last] - times[last - rounds + 1]) / (rounds - 1)
        runs[phase] = Run(times[1] - started, seconds, memory.bytes, versions[last], exact)
    return runs


def write_inputs(federation, folder):
    """The peers get our prepared volumes, our centre of the features, and the same ε.

    Returns each site's noise multiplier, and what the head sees of the cases that none trains on.
    """
    settings, model = federation.study.settings, latest_model(federation)
    model.reset()
    safetensors.numpy.save_file(model.tensors(), folder / "model")
    network = build_classifier(settings.architecture, model.tensors())

    def tensors_of(cases):
        images = [as_batch(federation.cache.load(own.key), network) for own in cases]
        return {
            "images": torch.cat(images).contiguous(),
            "features": torch.cat(list(map(network.features, images))),
            "labels": torch.tensor([float(own.case.label) for own in cases]),
        }

    noise = []
    for number, site in enumerate(federation.sites):
        cases = [own for owner, own in federation.used("train") if owner == site]
        safetensors.torch.save_file(tensors_of(cases), folder / f"site-{number}")
        noise.append(Budget(settings).training(len(cases)).noise_multiplier)
    held_out = [own for group in ("validation", "test") for _, own in federation.used(group)]
    return tuple(noise), network.head_inputs(tensors_of(held_out)["features"]).numpy()


def report(work, runs):
    print_comparison(work, {name: (run.seconds, run.peak_bytes) for name, run in runs.items()})
    starts = ", ".join(f"{run.start_up:.0f} s" for run in runs.values())
    print(f"  Start-up to the end of the first round, in that order: {starts}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-site", type=int, default=60, help="cases")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, as the first counts as start-up")
    require_only_loopback()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        federation = federation_in(folder / "trained", options.per_site, options.rounds)
        ours = in_own_process(run_ours, federation, True)
        empty = in_own_process(run_ours, federation_in(folder / "empty", 8, options.rounds), False)
        noise, held_out = write_inputs(federation, folder)

        def theirs(module, phases, poll_seconds=None):
            print(f"Running {module}", file=sys.stderr)
            job = Job(federation.study.settings, phases, name, noise, poll_seconds)
            return in_own_process(run_theirs, module, job)

        flower = theirs("peers.flower_app", (TRUNK, STORED))
        quick = theirs("peers.nvflare_job", (TRUNK, STORED, NO_TRAINING), QUICK_POLL_SECONDS)
        stock = theirs("peers.nvflare_job", (NO_TRAINING,))

    nvflare, polling = "NVFlare, TenSEAL", f"{QUICK_POLL_SECONDS} s polls"
    trained = {
        "Flower, no encryption": flower[TRUNK],
        "Flower, no encryption, stored features": flower[STORED],
        f"{nvflare}, {polling}": quick[TRUNK],
        f"{nvflare}, {polling}, stored features": quick[STORED],
    }
    report(
        f"A round of DP training, {SITES} sites of {options.per_site} synthetic nodules",
        {"oncofed, all protections": ours} | trained,
    )
    for peer, run in trained.items():
        # Each side draws its own noise, so the models cannot be equal. The bias comes first.
        correlation = np.corrcoef(held_out @ ours.weights[1:], held_out @ run.weights[1:])[0, 1]
        require_agreement(
            f"1 - correlation with our held-out scores, {peer}", 1 - correlation, 0.05
        )

    untrained = {
        "oncofed, all protections": empty,
        f"{nvflare}, as it ships": stock[NO_TRAINING],
        f"{nvflare}, {polling}": quick[NO_TRAINING],
    }
    report(f"A round with no training, {SITES} sites, {len(empty.weights)} weights", untrained)
    for side, run in untrained.items():
        error = np.linalg.norm(run.weights - run.exact) / np.linalg.norm(run.exact)
        require_agreement(f"Relative error against the exact mean, {side}", error, 0.02)


if __name__ == "__main__":
    main()
