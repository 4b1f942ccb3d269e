"""Whether this machine can train the study's model, from a short trial on random voxels."""

import math
import resource
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from oncofed_client.cohort import Cohort, Image, Patient
from oncofed_client.pathology.patches import Patches
from oncofed_client.preflight.check import Check
from oncofed_client.preparation.cache import Sample
from oncofed_client.privacy.noise import add_noise
from oncofed_client.radiology.volume import Volume
from oncofed_client.training.gradients import clipped_gradient_sum
from oncofed_client.training.network import Network
from oncofed_common.hashing import content_hash
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.models.pretrained import RANDOM, initial_model
from oncofed_common.study import Study

# Of the trained values, in float32: weights, gradients, Adam's moments, the residual, and copies.
_COPIES_IN_MEMORY = 8
_COPIES_ON_DISK = 8
_SPARE_DISK_BYTES = 200e6
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class _Trial:
    first_image_seconds: float
    image_seconds: float  # once a frozen trunk's features are stored
    noise_seconds: float
    trained_bytes: int
    model_bytes: int
    volume_bytes: int


def check_machine(study: Study, cohort: Cohort, root: Path, *, is_cached: bool) -> Iterator[Check]:
    try:
        trial = _try_training(study)
    except torch.OutOfMemoryError, MemoryError:
        fix = "Free the memory, use a larger machine, or ask for a smaller input_size."
        yield Check("Memory", "a trial of training ran out of it", fix)
        return
    images = sum(len(patient.images) for patient in cohort.patients)
    # Approving prepares each image, and then keeps its own copy.
    needed = 0 if is_cached else 2 * images * trial.volume_bytes
    needed += 2 * trial.model_bytes + _COPIES_ON_DISK * trial.trained_bytes
    fix = f"Free space under {root}, or put the site's folder on a larger disk."
    yield _room("Disk", needed + _SPARE_DISK_BYTES, shutil.disk_usage(root).free, fix)

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    available = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    if _MEMORY_LIMIT.exists() and (limit := _MEMORY_LIMIT.read_text().strip()).isdigit():
        available = min(available, int(limit))
    fix = "Stop other programs, raise the container's limit, or use a larger machine."
    yield _room("Memory", peak + _COPIES_IN_MEMORY * trial.trained_bytes, available, fix)
    yield _check_gpu()
    yield _check_round_time(study, cohort, trial)


def _try_training(study: Study) -> _Trial:
    settings = study.settings
    initial = initial_model(settings.model_copy(update={"pretrained": RANDOM}), seed=0)
    shape, random = tuple(reversed(settings.input_size)), np.random.default_rng(0)
    sample: Sample = Patches(random.integers(256, size=(1, *shape, 3), dtype=np.uint8))
    if len(shape) == 3:
        voxels = random.random((settings.channels, *shape), np.float32)
        measurements = np.zeros(settings.measurement_count, np.float32)
        mask = np.ones(shape, bool)
        sample = Volume(voxels, mask, np.full(3, 100, np.float32), measurements, anomaly=mask)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(initial)
        model = GlobalModel(study.changed(initial_model=content_hash(initial)), Path(file.name))
        network = Network(settings, model, lambda key: sample)
    seconds = []  # of two images, twice each. The quicker counts, since the first warms up
    for key in "aabb":
        patient = Patient(pseudonym="", split="train", images=(Image(key=key, label=1),))
        started = time.perf_counter()
        gradient = clipped_gradient_sum(network, [patient], (1.0, 1.0), settings.clip_norm)
        float(gradient.sum())  # waits for the GPU
        seconds.append(time.perf_counter() - started)
    add_noise(gradient[:1], 1.0)  # a GPU first compiles its generator
    float(gradient.sum())
    started = time.perf_counter()
    add_noise(gradient, 1.0)
    float(gradient.sum())
    return _Trial(
        first_image_seconds=min(seconds[::2]),
        image_seconds=min(seconds[1::2]),
        noise_seconds=time.perf_counter() - started,
        trained_bytes=model.weights.nbytes,
        model_bytes=len(initial),
        volume_bytes=sum(array.nbytes for array in vars(sample).values()),
    )


def _room(name: str, needed: float, free: float, fix: str) -> Check:
    found = f"needs about {needed / 1e9:.1f} GB, and has {free / 1e9:.1f} GB"
    return Check(name, found, fix if needed > free else "")


def _check_gpu() -> Check:
    if torch.cuda.is_available():
        return Check("GPU", torch.cuda.get_device_name())
    if _NVIDIA_DRIVER.exists():
        return Check(
            "GPU",
            "none in use. To use this machine's, install torch for CUDA, or build the image with "
            "TORCH=cuda and run it with --gpus all",
        )
    return Check("GPU", f"none; training uses {torch.get_num_threads()} CPU threads")


def _check_round_time(study: Study, cohort: Cohort, trial: _Trial) -> Check:
    settings = study.settings
    training = [patient for patient in cohort.patients if patient.split == "train"]
    images = sum(len(patient.images) for patient in training)
    steps = settings.local_epochs * math.ceil(max(len(training), 1) / settings.batch_size)
    passes = steps * min(settings.batch_size / max(len(training), 1), 1) * images
    later = passes * trial.image_seconds + steps * trial.noise_seconds
    first = later + images * max(trial.first_image_seconds - trial.image_seconds, 0)
    found = f"about {_duration(later)} of training, and {_duration(first)} after each start"
    if later <= settings.round_deadline:
        return Check("A round", found)
    fix = "Use a GPU, or ask for a study with a longer round_deadline: this site would miss rounds."
    return Check("A round", f"{found}; the deadline is {_duration(settings.round_deadline)}", fix)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
