"""A site's training of a head on a frozen trunk for 20 epochs, beside stock Opacus.

The model is the lung-nodule task's, with random weights, and the scans are synthetic. Every patient
is in every step, as by default. The results are compared with the noise off.
"""

import tempfile
import warnings

import numpy as np
import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

from oncofed_client.cohort import Image, Patient
from oncofed_client.privacy.accounting import Mechanism
from oncofed_client.radiology.volume import Volume
from oncofed_client.training import dp_sgd
from oncofed_client.training.network import Network
from oncofed_common.messages import Noised
from oncofed_common.models.networks import build_classifier
from oncofed_common.models.pretrained import initial_model
from oncofed_common.tasks import resolve_settings
from precision import global_model
from side_by_side import PeakMemory, in_own_process, print_comparison, require_agreement, timed

PATIENTS, EPOCHS = 60, 20
_CHANGES = {"pretrained": "random", "rounds": 1, "measurement_count": 0}  # the scans are noise
SETTINGS = resolve_settings("lung-nodule", None, _CHANGES)
COUNTS = Noised(release="train/counts", values=(PATIENTS / 2, PATIENTS / 2), noise_std=0)


def ours(model, scans, labels, noise, epochs):
    organ, extent = np.ones(scans.shape[2:], bool), np.full(3, 50, np.float32)
    network = Network(SETTINGS, model, lambda key: Volume(scans[int(key)], organ, extent))
    patients = [
        Patient(pseudonym="", split="train", images=(Image(key=str(at), label=label),))
        for at, label in enumerate(labels)
    ]
    options = {"noised_counts": COUNTS, "version": 0, "optimiser_state": {}}
    return dp_sgd.train(network, patients, Mechanism(noise, 1, epochs), **options)[0]


def stock(model, scans, labels, noise, epochs):
    network = build_classifier(SETTINGS.architecture, model.tensors()).train()
    network.head.requires_grad_()
    parameters = network.trained_parameters()
    adam = torch.optim.Adam(parameters, SETTINGS.learning_rate, weight_decay=SETTINGS.weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, epochs)
    data = TensorDataset(torch.from_numpy(scans), torch.tensor(labels).float())
    network, optimiser, loader = PrivacyEngine().make_private(
        module=network,
        optimizer=adam,
        data_loader=DataLoader(data, len(data)),
        noise_multiplier=noise,
        max_grad_norm=SETTINGS.clip_norm,
    )
    optimiser.secure_mode, device = True, parameters[0].device
    for _ in range(epochs):
        for batch, truth in loader:
            optimiser.zero_grad()
            logits = network(batch.to(device))
            torch.nn.BCEWithLogitsLoss()(logits, truth.to(device)).backward()
            optimiser.step()
            schedule.step()
    return torch.cat([parameter.detach().flatten() for parameter in parameters]).cpu().numpy()


def measure(side):
    warnings.simplefilter("ignore")
    random, labels = np.random.default_rng(0), [at % 2 for at in range(PATIENTS)]
    scans = random.standard_normal((PATIENTS, 1, *reversed(SETTINGS.input_size)), np.float32)
    scans[1::2, :, 4:12, 24:40, 24:40] += 1
    with tempfile.TemporaryDirectory() as folder, PeakMemory() as memory:
        model = global_model(SETTINGS, initial_model(SETTINGS, 0), folder)
        weights = side(model, scans, labels, 0, 3)
        seconds = timed(side, model, scans, labels, 1, EPOCHS)[0]
    return seconds, memory.bytes, weights


def main():
    found = {"oncofed": in_own_process(measure, ours), "Opacus": in_own_process(measure, stock)}
    work = f"{EPOCHS} epochs over {PATIENTS} patients, with a frozen trunk"
    print_comparison(work, {name: own[:2] for name, own in found.items()})
    weights, expected = (own[2] for own in found.values())
    distance = np.linalg.norm(weights - expected) / np.linalg.norm(expected)
    require_agreement("Distance between the trained weights", distance, 0.02)


if __name__ == "__main__":
    main()
