"""One DP step of each whole network, beside stock Opacus; on a GPU, the paper's training too.

It needs only torch, timm, Opacus and psutil, so it runs on a bare machine:
PYTHONPATH=client:common python benchmarks/training.py [PART ...]

The images are synthetic and the weights random. Dropout is off, so that the results can agree.
"""

import argparse
import gc
import os
import statistics
import tempfile
import warnings
from functools import partial
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from opacus import PrivacyEngine
from torch.nn.functional import binary_cross_entropy_with_logits

from oncofed_client.privacy.noise import add_noise, poisson_sample
from oncofed_client.radiology.augmentation import augment
from oncofed_client.training.flat import flatten_weights
from oncofed_client.training.lane import Piece
from oncofed_client.training.lanes import Lanes
from oncofed_client.training.optimisers import Optimiser
from oncofed_client.training.working_copy import trunk_precision
from oncofed_common.models.networks import new_classifier
from oncofed_common.tuning import TORCH_ENVIRONMENT
from side_by_side import PeakMemory, in_own_process, print_comparison, require_agreement, timed

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
MODES = ("hooks", "functorch", "ghost", "ew")
TURNS = 1 if ON_GPU else 3
PAPER_PATIENTS, PAPER_EPOCHS = 2600, 5

# What these parts of the paper presets' settings are, without the library that validates them.
_BOTH = {
    "trainable": "all",
    "pooling": "average",
    "centre_features": False,
    "measurement_count": 0,
    "weight_decay": 1e-4,
    "clip_norm": 1,
}
PAPER = {
    "resnet3d": _BOTH
    | {"network": "resnet3d", "input_size": (128, 128, 64), "channels": 1, "stages": 4}
    | {"head_widths": (1024, 512, 256), "dropout": 0.4, "batch_size": 8, "rounds": 200}
    | {"optimiser": "adam", "learning_rate": 1e-4}
    | {"rotation_degrees": 15, "translation_mm": 10, "intensity_change": 0.1},
    "mobilenet": _BOTH
    | {"network": "mobilenet", "input_size": (96, 96), "channels": 3, "stages": 7}
    | {"head_widths": (), "dropout": 0, "rounds": 10, "optimiser": "sgd", "learning_rate": 0.01},
}


def problem(network, batch, **changes):
    settings = SimpleNamespace(**PAPER[network] | {"dropout": 0} | changes)
    torch.manual_seed(0)
    model = new_classifier(settings)
    torch.nn.init.normal_(model.head[-1].weight, std=0.03)
    images = torch.rand(batch, settings.channels, *reversed(settings.input_size))
    return settings, model.to(DEVICE), images, (torch.arange(batch) % 2).float()


def our_steps(settings, model, precision=None):
    torch.backends.cudnn.allow_tf32 = precision is not None  # a site's is off, and Opacus's on
    optimiser = Optimiser(flatten_weights(model), settings, {}, None, 1)
    lanes = Lanes(model, precision)

    def step(patients, noise):
        gradient = lanes.clipped_sum(patients, settings.clip_norm)
        add_noise(gradient, noise * settings.clip_norm)
        optimiser.step(gradient.div_(max(len(patients), 1)), 0, 0)
        return [gradient]

    return step


def ours(settings, model, images, labels, precision=None):
    rows = zip(images.split(1), labels.split(1), strict=True)
    patients = [[Piece(image, label, torch.ones(1))] for image, label in rows]
    return partial(our_steps(settings, model, precision), patients)


def stock(settings, model, images, labels, mode=None, guarded=True, bfloat16=False):
    """With Opacus as its docs show, or with no privacy if there is no mode."""
    torch.backends.cudnn.allow_tf32 = True
    parameters, criterion = model.trained_parameters(), torch.nn.BCEWithLogitsLoss()
    kind = torch.optim.Adam if settings.optimiser == "adam" else torch.optim.SGD
    optimiser = kind(parameters, settings.learning_rate, weight_decay=settings.weight_decay)
    if mode:
        if settings.network == "mobilenet":  # Opacus misreads a channels-last input
            model.trunk.conv_stem.register_forward_pre_hook(lambda _, x: x[0].contiguous())
        model, optimiser, *rest = PrivacyEngine().make_private(
            module=model,
            optimizer=optimiser,
            criterion=criterion,
            data_loader=torch.utils.data.DataLoader(images, len(images)),
            noise_multiplier=1,
            max_grad_norm=settings.clip_norm,
            grad_sample_mode=mode,
            poisson_sampling=False,
        )
        # The engine's own switch needs torchcsprng, which ended at torch 1.8. So Opacus adds four
        # Gaussians as we do, but from torch's generator, which is not cryptographic.
        optimiser.secure_mode = guarded
        criterion = rest[0] if mode == "ghost" else binary_cross_entropy_with_logits

    def step(noise):
        optimiser.noise_multiplier = noise
        optimiser.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
            loss = criterion(model(images.to(DEVICE)), labels.to(DEVICE))
        loss.backward()
        optimiser.step()
        return [parameter.grad for parameter in parameters]

    return step


def settled(function, *arguments):
    function(*arguments)
    if ON_GPU:
        torch.cuda.synchronize()


def measure(side, network, batch):
    """A step's median seconds, peak bytes, and some of a first step's gradient without noise."""
    warnings.simplefilter("ignore")
    with PeakMemory() as memory:
        step = side(*problem(network, batch))
        sample = torch.cat([part.flatten() for part in step(0)])[::101].cpu().numpy().copy()
        seconds = [timed(settled, step, 1)[0] for _ in range(1 + 8 * ON_GPU)]
        while sum(seconds) < 3 * (not ON_GPU):
            seconds.append(timed(settled, step, 1)[0])
    peak = torch.cuda.max_memory_reserved() if ON_GPU else memory.bytes
    return statistics.median(seconds), peak, sample


def afresh(function, *arguments):
    if not ON_GPU:
        return in_own_process(function, *arguments)
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return function(*arguments)


def medians_in_turn(sides):
    """A shared machine's speed drifts by a third within minutes."""
    turns = [{name: run() for name, run in sides.items()} for _ in range(TURNS)]
    return {name: sorted((t[name] for t in turns), key=itemgetter(0))[TURNS // 2] for name in sides}


def compare_steps(network, batch):
    def run(side, size=batch, is_tuned=False):
        with patch.dict(os.environ, TORCH_ENVIRONMENT if is_tuned else {}):
            return afresh(measure, side, network, size)

    def run_ours(size=batch, **options):
        return run(partial(ours, **options), size, is_tuned=True)

    def distance(name):
        return np.linalg.norm(found[name][2] - expected) / np.linalg.norm(expected)

    found, modes = {"oncofed": None}, {}
    for mode in MODES:
        try:
            modes[mode] = found[f"Opacus, {mode}"] = run(partial(stock, mode=mode))
        except (RuntimeError, NotImplementedError) as error:
            print(f"Opacus's {mode} mode cannot run {network}: {error!s:.100}")
    best = min(modes, key=lambda mode: modes[mode][0])
    peer = partial(run, partial(stock, mode=best))
    closest = {"oncofed": run_ours, f"Opacus, {best}": peer}
    if not ON_GPU:
        closest[f"Opacus, {best}, in our environment"] = partial(peer, is_tuned=True)
    found |= medians_in_turn(closest)
    found[f"Opacus, {best}, unguarded noise"] = run(partial(stock, mode=best, guarded=False))
    found["no privacy"] = run(stock)
    if is_halved := trunk_precision(problem(network, 1)[1]) == torch.bfloat16:
        found["oncofed in float32"] = run_ours(precision=torch.float32)
        found[f"Opacus, {best}, in bfloat16"] = run(partial(stock, mode=best, bfloat16=True))
        found["no privacy, in bfloat16"] = run(partial(stock, bfloat16=True))
    found["oncofed at twice the batch"] = run_ours(2 * batch)
    sides = {name: (1000 * seconds, peak) for name, (seconds, peak, _) in found.items()}
    print_comparison(f"One DP step of the whole {network}, batch {batch}", sides, "ms")
    expected = modes[best][2]
    exact = "oncofed in float32" if is_halved else "oncofed"
    require_agreement("Distance from Opacus's gradient, in float32", distance(exact), 0.1)
    if is_halved:
        theirs = distance(f"Opacus, {best}, in bfloat16")
        require_agreement(
            f"In bfloat16, where Opacus's own is {theirs:.2g}", distance("oncofed"), 1.5 * theirs
        )


def paper_training():
    """Each scan is read from a file and augmented, as at a site."""
    settings, model, scans, _ = problem("resnet3d", 64, dropout=0.4)
    step, random, passes = our_steps(settings, model), np.random.default_rng(), 0
    with tempfile.TemporaryDirectory() as folder:
        for number, scan in enumerate(scans):
            np.save(Path(folder, f"{number}.npy"), scan[None].numpy())

        def pieces(patient):
            scan = torch.from_numpy(np.load(Path(folder, f"{patient % len(scans)}.npy")))
            view = augment(scan.to(DEVICE), np.full(3, 300.0), settings, random)
            yield Piece(view, torch.tensor([patient % 2]), torch.ones(1))

        def train():
            nonlocal passes
            for _ in range(PAPER_EPOCHS * PAPER_PATIENTS // settings.batch_size):
                batch = poisson_sample(PAPER_PATIENTS, settings.batch_size / PAPER_PATIENTS)
                step(list(map(pieces, batch)), 1)
                passes += len(batch)

        seconds = timed(settled, train)[0]
    peak = torch.cuda.max_memory_reserved() / 1e9
    print(f"\nThe paper's local training: {passes:,} scan passes in {seconds:.0f} s, {peak:.1f} GB")


def main():
    parts = {
        "resnet3d": partial(compare_steps, "resnet3d", 8),
        "mobilenet": partial(compare_steps, "mobilenet", 64),
    } | ({"paper": partial(afresh, paper_training)} if ON_GPU else {})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or parts
    hardware = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"On {hardware}, with torch {torch.__version__}")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
