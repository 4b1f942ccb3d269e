import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from oncofed_client.cohort import Image, Patient
from oncofed_client.privacy import measurements
from oncofed_client.privacy.accounting import Mechanism
from oncofed_client.radiology.augmentation import augment
from oncofed_client.radiology.volume import Volume
from oncofed_client.training import dp_sgd, lanes
from oncofed_client.training.gradients import clipped_gradient_sum
from oncofed_client.training.inputs import as_batch
from oncofed_client.training.network import Network
from oncofed_client.training.optimisers import carried_share
from oncofed_common.messages import Noised
from oncofed_common.models.pretrained import initial_model
from parties import MASKED, tiny_settings

STILL = {"rotation_degrees": 0, "translation_mm": 0, "intensity_change": 0, "dropout": 0}
EVEN = (1.0, 1.0)


def volume(key, shape=(8, 16, 16)):
    if key == "unreadable":
        return None
    voxels = np.random.default_rng(list(key.encode())).normal(size=(1, *shape)).astype("f4")
    voxels *= math.nan if key == "nan" else 1
    measurements = voxels[0, 0, 0, :10].copy()
    return Volume(voxels, np.ones(shape, bool), np.array([30, 30, 10], "f4"), measurements)


def network_for(load_volume=volume, **changes):
    settings = tiny_settings(**STILL | changes)
    tensors = safetensors.numpy.load(initial_model(settings, 0))
    network = Network(settings, SimpleNamespace(tensors=lambda: tensors), load_volume)
    torch.manual_seed(0)
    network.weights += 0.01 * torch.randn_like(network.weights)  # no layer stays at zero
    return network


def patient(*keys, label=1):
    images = tuple(Image(key=key, label=label) for key in keys)
    return Patient(pseudonym="", split="train", images=images)


@pytest.mark.parametrize(
    "changes",
    [
        {"trainable": "head"},
        {"head_widths": (8,)},
        {"trainable": "adapters"},
        {"trainable": "all", "stages": 4},
    ],
)
def test_the_clipped_sum_equals_opacus(changes, monkeypatch):
    monkeypatch.setattr(lanes, "trunk_precision", lambda model: torch.float32)
    network = network_for(lambda key: volume(key, (16, 32, 32)), **changes)
    oracle = GradSampleModule(copy.deepcopy(network.model).train(), loss_reduction="sum")
    keys, labels, class_weights = "abc", [1, 0, 1], (0.02, 3.0)
    logits = oracle(torch.cat([as_batch(volume(key, (16, 32, 32)), network.model) for key in keys]))
    torch.nn.functional.binary_cross_entropy_with_logits(
        logits,
        torch.tensor(labels).to(logits),
        torch.tensor([class_weights[label] for label in labels]).to(logits),
        reduction="sum",
    ).backward()
    parameters = oracle._module.trained_parameters()
    DPOptimizer(
        torch.optim.SGD(parameters, lr=1),
        noise_multiplier=0,
        max_grad_norm=1,
        expected_batch_size=3,
    ).clip_and_accumulate()
    expected = torch.cat([parameter.summed_grad.flatten() for parameter in parameters]).double()

    patients = [patient(key, label=label) for key, label in zip(keys, labels, strict=True)]
    ours = clipped_gradient_sum(network, patients, class_weights, clip=1).double()
    assert expected.norm() > 0.5
    assert (ours - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("changes", [{"views": 3}, MASKED])
def test_a_patient_with_100_images_moves_every_sum_by_at_most_its_bound(changes):
    network, others = network_for(**changes), [patient("a"), patient("b", "c", label=0)]
    cohorts = (others, [*others, patient(*["many"] * 50, *map(str, range(50)))])
    sums = [(0.05, lambda patients: clipped_gradient_sum(network, patients, (9, 9), 0.05))]
    sums += [(1, measurements.label_shares)]
    sums += [(1, lambda patients: measurements.score_histogram(patients, network, 2))]
    if network.settings.centre_features:
        sums += [(1, lambda patients: measurements.unit_feature_sum(patients, network))]
        far = torch.full((network.model.trunk_width,), 1e3)
        sums += [(1, lambda patients: measurements.deviation_sum(patients, network, far))]
    for bound, measure in sums:
        moved = float((measure(cohorts[1]) - measure(cohorts[0])).double().norm())
        assert 0.4 * bound < moved <= bound * (1 + 1e-4)


@pytest.mark.parametrize("changes", [{}, {"head_widths": (8,)}])
def test_weights_at_which_rounding_decides_each_logit_break_no_bound(changes):
    network = network_for(**changes, measurement_count=0)
    patients = [patient(str(n), label=n % 2) for n in range(40)]
    direction = torch.nn.functional.normalize(torch.randn_like(network.model.centre), dim=0)
    network.model.centre.copy_(1e12 * direction)
    with torch.no_grad():
        weights = network.model.head[0].weight.normal_()
        weights.copy_(1e10 * (weights - (weights @ direction)[:, None] * direction))
    for measure in (
        lambda some: clipped_gradient_sum(network, some, EVEN, 1),
        lambda some: measurements.score_histogram(some, network, 2),
    ):
        sums = torch.stack([measure(patients[start:]) for start in range(len(patients))])
        assert 0 < sums.diff(dim=0).norm(dim=1).max() <= 1 + 1e-4


@pytest.mark.parametrize("changes", [{}, MASKED])
@pytest.mark.parametrize("key", ["nan", "unreadable"])
def test_a_broken_case_contributes_zero(changes, key):
    network, good = network_for(**changes), [patient("a")]
    for measure in (
        lambda patients: clipped_gradient_sum(network, patients, EVEN, 1),
        lambda patients: measurements.score_histogram(patients, network, 4),
    ):
        assert measure(good).any()
        torch.testing.assert_close(measure([patient(key), *good]), measure(good), atol=1e-6, rtol=0)


def test_an_empty_batch_still_adds_noise_of_sigma_times_the_clip_norm():
    network = network_for(**MASKED, clip_norm=0.5, weight_decay=0)
    counts = Noised(release="train/counts", values=(30, 10), noise_std=1)
    update, state = dp_sgd.train(
        network, [], Mechanism(3, 0.25, 1), noised_counts=counts, version=0, optimiser_state={}
    )
    gradient = state["exp_avg"] / (1 - 0.9)  # Adam's first moment after one step
    assert gradient.std() == pytest.approx(3 * 0.5 / (0.25 * 40), rel=0.01)
    assert np.mean(update != 0) > 0.99


def test_without_noise_training_is_adam_with_a_cosine_schedule_across_rounds():
    network = network_for(privacy=False, rounds=2, learning_rate=0.01)
    head = copy.deepcopy(network.model)
    adam = torch.optim.Adam(head.trained_parameters(), lr=0.01, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, T_max=6)
    features = network.features(list("abcd")).to(network.weights)
    labels = torch.tensor([1.0, 0, 0, 0]).to(features)
    for _ in range(6):
        adam.zero_grad()
        weights = torch.where(labels == 1, 2, 2 / 3)
        loss = torch.nn.functional.binary_cross_entropy_with_logits
        loss(head.classify(features), labels, weights).backward()
        adam.step()
        schedule.step()

    patients = [patient(key, label=int(key == "a")) for key in "abcd"]
    counts, state = Noised(release="train/counts", values=(3, 1), noise_std=0), {}
    for version in range(2):
        _, state = dp_sgd.train(
            network,
            patients,
            Mechanism(0, 1, 3),
            noised_counts=counts,
            version=version,
            optimiser_state=state,
        )
    expected = torch.cat([parameter.detach().flatten() for parameter in head.trained_parameters()])
    assert (network.weights - expected).norm() < 0.01 * expected.norm()


def test_a_residual_shrinks_as_the_learning_rate_does():
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule, rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, T_max=24), []
    for _ in range(24):
        optimiser.step()
        schedule.step()
        rates += schedule.get_last_lr()
    carried = np.cumprod([carried_share(version, 12) for version in range(1, 12)])
    assert carried == pytest.approx(np.array(rates[2::2]) / rates[0])


def test_augmentation_moves_by_true_degrees_and_millimetres():
    settings = tiny_settings(rotation_degrees=90, translation_mm=4, intensity_change=0.1)
    image = torch.zeros(1, 1, 8, 32, 32)
    image[0, 0, 3:5, 15:17, 23:25] = 1  # 16 mm along x, in voxels of 2 x 1.5 x 3 mm

    def peak_mm(turn, gain, shift):
        draw = SimpleNamespace(uniform=lambda *_: np.array([turn, gain, 0, shift, 0]))
        moved = augment(image, np.array([64, 48, 24], "f4"), settings, draw)[0, 0].sum(0)
        y, x = torch.meshgrid(*[torch.arange(32) - 15.5] * 2, indexing="ij")
        mass = moved.sum()
        return float((moved * x).sum() / mass * 2), float((moved * y).sum() / mass * 1.5), mass

    assert peak_mm(1, 0, 0)[:2] == pytest.approx((0, -16), abs=0.5)
    assert peak_mm(0, 1, 1) == pytest.approx((16, -4, 8 * 1.1), abs=0.01)
