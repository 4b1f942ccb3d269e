"""Whether training every layer of the 3D ResNet-50 in bfloat16 costs accuracy.

python benchmarks/precision.py labels.csv

All training patients are pooled, and neither noise nor the density features hide a difference.
Without a GPU the network is smaller, and bfloat16 convolutions are emulated: their inputs, weights,
results and gradients are bfloat16 and their sums float32, as in the hardware.
"""

import secrets
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from scipy import stats

from oncofed.comparison.folds import make_folds
from oncofed.comparison.plan import design_of
from oncofed.simulation.cases import cache_of, read_cases
from oncofed.simulation.options import Data, Options
from oncofed.terminal import plain_console
from oncofed_client.privacy import noise
from oncofed_client.training.alone import train_alone
from oncofed_client.training.convolution import OneImageConvolution
from oncofed_client.training.lanes import Lanes
from oncofed_client.training.network import Network
from oncofed_client.training.scoring import score_patients
from oncofed_common.evidence.scores import exact_auc
from oncofed_common.hashing import content_hash
from oncofed_common.models import resnet3d
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.models.pretrained import initial_model
from oncofed_common.models.resnet3d import DENSITY_LEVELS
from oncofed_common.tasks import resolve_settings

ON_GPU = torch.cuda.is_available()
_WHOLE = {"trainable": "all", "rounds": 4, "local_epochs": 1, "batch_size": 16}
# With the paper's pooling and head, so few nodules teach too little to compare.
_WHOLE |= {"pooling": "contrast", "head_widths": (64,), "dropout": 0, "learning_rate": 3e-4}
_SMALLER = {"input_size": (32, 32, 16), "stages": 2}
SETTINGS = resolve_settings("lung-nodule", None, _WHOLE | ({} if ON_GPU else _SMALLER))
PRECISIONS = (torch.float32, torch.bfloat16)


def global_model(settings, initial, folder):
    (file := Path(folder, "initial.safetensors")).write_bytes(initial)
    pinning = SimpleNamespace(settings=settings, initial_model=content_hash(initial))
    return GlobalModel(pinning, file)


def emulated_convolution(layer, maps, convolve=OneImageConvolution.forward):
    if maps.dtype == torch.float32:
        return convolve(layer, maps)
    exact = torch.func.functional_call(layer, {"weight": layer.weight.float()}, maps.float())
    return exact.to(maps.dtype)


def no_densities(scans):
    return scans.new_zeros(len(scans), len(DENSITY_LEVELS), *scans.shape[2:])


def fix_chance(seed):
    """Only here: both precisions get the same batches, views and dropout."""
    random = np.random.default_rng(seed)
    noise._host_words = lambda count: torch.from_numpy(random.integers(-(2**63), 2**63, count))
    secrets.randbits = lambda _: int(random.integers(2**63))


def auc_at(precision, fold, model, load_sample):
    fix_chance([fold.repeat, fold.number])
    network = Network(SETTINGS, model, load_sample)
    network.lanes = Lanes(network.model, precision)
    train_alone(network, model, [fold.patients("train")])
    network.load(model)
    scores = score_patients(network, fold.patients("test"), 0.5)
    auc = exact_auc(scores.labels, scores.probabilities)
    print(f"Fold {fold.number}, {precision}: {auc:.4f}", flush=True)
    return auc


def print_difference(aucs):
    """Of a row for each fold, and a column for each precision."""
    full, half = np.transpose(aucs)
    low, high = stats.ttest_rel(half, full).confidence_interval()
    print(f"Mean AUC over {len(aucs)} folds: float32 {full.mean():.3f}, bfloat16 {half.mean():.3f}")
    print(f"95% interval of the difference: {low:+.3f} to {high:+.3f}")


def folds_of(manifest, folder):
    data = Data(Path(manifest), None, None, None, None, None)
    options = Options("lung-nodule", SETTINGS, data, 0, Path(folder))
    design, cache = design_of(5, 3 if ON_GPU else 1, [], "1", 0), cache_of(options)
    return make_folds(plain_console(), options, design, read_cases(options), cache)[0], cache


def main():
    resnet3d._denser_than_levels = no_densities
    if not ON_GPU:
        OneImageConvolution.forward = emulated_convolution
    with tempfile.TemporaryDirectory() as folder:
        folds, cache = folds_of(sys.argv[1], folder)
        model = global_model(SETTINGS, initial_model(SETTINGS, 0), folder)
        print_difference([[auc_at(p, f, model, cache.load) for p in PRECISIONS] for f in folds])


if __name__ == "__main__":
    main()
