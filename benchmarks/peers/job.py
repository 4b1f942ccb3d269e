"""What a peer is to do, and its record of each model that it made."""

import pickle
import time
from dataclasses import dataclass

import numpy as np

from oncofed_common.settings import Settings

# Each starts from the initial model. A peer does several in one run, as it is slow to start.
TRUNK = "the frozen trunk runs in every epoch"
STORED = "the trunk's features are stored"
NO_TRAINING = "no training"


@dataclass(frozen=True)
class Job:
    settings: Settings
    phases: tuple[str, ...]
    inputs: str  # the folder of the initial model and of each site's tensors
    noise_multipliers: tuple[float, ...]  # by site
    poll_seconds: float | None = None  # NVFlare's own if None

    @property
    def rounds(self):
        return len(self.phases) * self.settings.rounds

    @property
    def sites(self):
        return len(self.noise_multipliers)

    def save(self, folder):
        (folder / "job.pickle").write_bytes(pickle.dumps(self))

    @staticmethod
    def load(folder):
        return pickle.loads((folder / "job.pickle").read_bytes())


def fixed_update(site, size):
    """What a site sends when there is no training, so that the true result is known."""
    return np.random.default_rng(site).standard_normal(size, np.float32) / 100


def version_file(folder, version):
    return folder / f"version-{version}.npz"


def record_version(folder, version, head):
    weights = np.concatenate([np.ravel(head[name]) for name in sorted(head)])
    np.savez(draft := folder / "draft.npz", time=time.time(), weights=weights)
    draft.rename(version_file(folder, version))


def recorded_versions(folder, job):
    """When each version was there, and its trained weights, from the initial one on."""
    files = [dict(np.load(version_file(folder, n))) for n in range(job.rounds + 1)]
    return [float(file["time"]) for file in files], [file["weights"] for file in files]
