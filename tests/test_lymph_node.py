"""The pathology task's network, its training, and a study from slides to heat maps."""

import copy
import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import shapely
import timm
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from PIL import Image as Picture
from shapely.geometry import shape

from oncofed.simulation.partition import under_resourced
from oncofed.simulation.phantoms.cohort import write_phantoms
from oncofed.simulation.phantoms.tissue import tissue
from oncofed_client.cohort import Image, Patient, form_cohort
from oncofed_client.manifest import read_manifest
from oncofed_client.pathology.heat_map import HeatMap
from oncofed_client.pathology.patches import Patches
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import prepare_cases
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.privacy import measurements
from oncofed_client.training import network as network_module
from oncofed_client.training.gradients import clipped_gradient_sum
from oncofed_client.training.inputs import as_batch
from oncofed_client.training.network import Network
from oncofed_client.training.optimisers import MIME_MOMENTUM, Optimiser
from oncofed_common.errors import InputError
from oncofed_common.models.networks import build_classifier
from oncofed_common.models.pretrained import initial_model
from oncofed_common.tasks import TASKS, resolve_settings
from parties import make_federation, model_files
from slides import square, write_geojson, write_mosaic
from studies import rows, run_study

IDC = Path(__file__).parents[2] / "shared/data/idc.tar.gz"
SCANNER = np.full(3, 0.5)


def settings_of(**changes):
    return resolve_settings("lymph-node", None, {"pretrained": "random"} | changes)


def patch(key):
    return Patches(
        tissue(np.random.default_rng(list(key.encode())), len(key) % 2, SCANNER, 32)[None]
    )


def patient(*keys, label=1):
    return Patient(
        pseudonym="", split="train", images=tuple(Image(key=k, label=label) for k in keys)
    )


@pytest.fixture
def network_for(monkeypatch):
    monkeypatch.setattr(network_module, "augmented", lambda sample, batch, *_: batch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def build(**changes):
        settings = settings_of(input_size=(32, 32), **changes)
        tensors = safetensors.numpy.load(initial_model(settings, 0))
        network = Network(settings, SimpleNamespace(tensors=lambda: tensors), patch)
        torch.manual_seed(0)
        network.weights += 0.001 * torch.randn_like(network.weights)
        return network

    return build


def test_folding_batch_norm_keeps_the_pretrained_networks_features(tmp_path):
    source, images = timm.create_model("mobilenetv2_100", num_classes=0), torch.rand(8, 3, 64, 64)
    mean, spread = (torch.tensor(source.pretrained_cfg[k])[:, None, None] for k in ("mean", "std"))
    for module in source.modules():
        module.momentum = 1.0
    source((images - mean) / spread)  # gives it statistics
    safetensors.torch.save_file(source.state_dict(), file := tmp_path / "weights.safetensors")
    settings = settings_of(trainable="all", pooling="average", pretrained=str(file))
    ours = build_classifier(settings, safetensors.numpy.load(initial_model(settings, 0))).cpu()
    expected = source.eval()((images - mean) / spread)
    assert expected.std() > 0.1
    torch.testing.assert_close(ours.features(images), expected, atol=5e-3, rtol=0)
    assert not [name for name, _ in ours.named_buffers()]


def test_the_second_half_of_paired_features_ignores_a_colour_cast(network_for):
    model = network_for(measurement_count=0).model
    batch = as_batch(patch("a"), model)
    cast = batch - torch.tensor([0.2, 0, 0.1]).to(batch)[:, None, None]
    (plain, levelled), (tinted, relevelled) = (model.features(v).chunk(2, 1) for v in (batch, cast))
    assert (relevelled - levelled).norm() < 1e-3 * levelled.norm()
    assert (tinted - plain).norm() > 0.05 * plain.norm()


def test_all_eight_orientations_of_a_patch_get_one_score(network_for):
    model = network_for(orientations=8).model
    batch = as_batch(patch("a"), model)
    features = [model.steady_features(v) for v in (batch, batch.flip(2), batch.rot90(1, (2, 3)))]
    torch.testing.assert_close(
        torch.cat(features[1:]), features[0].expand(2, -1), atol=1e-3, rtol=0
    )
    assert not torch.allclose(model.features(batch), features[0], atol=1e-2)


def test_the_clipped_sum_equals_opacus(network_for):
    network, keys, labels = network_for(trainable="all"), ["a", "bb", "c"], [1, 0, 1]
    model = copy.deepcopy(network.model).train()
    for layer in model.modules():  # Opacus misreads a convolution's channels-last input
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    oracle = GradSampleModule(model, loss_reduction="sum")
    logits = oracle(torch.cat([as_batch(patch(key), network.model) for key in keys]))
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    loss(logits, torch.tensor(labels).to(logits), reduction="sum").backward()
    parameters = oracle._module.trained_parameters()
    options = {"noise_multiplier": 0, "max_grad_norm": 1, "expected_batch_size": 3}
    DPOptimizer(torch.optim.SGD(parameters, lr=1), **options).clip_and_accumulate()
    expected = torch.cat([parameter.summed_grad.flatten() for parameter in parameters])
    patients = [patient(key, label=label) for key, label in zip(keys, labels, strict=True)]
    ours = clipped_gradient_sum(network, patients, (1, 1), clip=1)
    assert expected.norm() > 0.5
    assert (ours - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("trainable", ["head", "all"])
def test_a_patient_with_40_patches_is_clipped_once_and_unclipped_ones_share_a_pass(
    network_for, trainable
):
    network, others = network_for(trainable=trainable), [patient("a"), patient("bb", "c", label=0)]
    cohorts = (others, [*others, patient(*map(str, range(40)))])
    for bound, measure in [
        (0.05, lambda patients: clipped_gradient_sum(network, patients, (9, 9), 0.05)),
        (1, lambda patients: measurements.score_histogram(patients, network, 2)),
    ]:
        moved = float((measure(cohorts[1]) - measure(cohorts[0])).double().norm())
        assert 0.4 * bound < moved <= bound * (1 + 1e-4)
    together, alone = (
        clipped_gradient_sum(network, cohorts[1], (1, 2), c) for c in (math.inf, 1e9)
    )
    assert (together - alone).norm() < 0.01 * alone.norm()


@pytest.mark.skipif(not IDC.exists(), reason="the IDC patches are not on this machine")
def test_no_real_patient_with_about_40_patches_moves_the_sum_past_the_clipping_norm(tmp_path):
    shutil.unpack_archive(IDC, tmp_path)
    settings, cache = (
        settings_of(input_size=(48, 48), orientations=1),
        VolumeCache(tmp_path / "cache"),
    )
    cases = read_manifest(tmp_path / "idc/labels.csv", TASKS["lymph-node"])[:240]
    prepared = prepare_cases(cases, Recipe.of(TASKS["lymph-node"], settings.architecture), cache)
    patients = form_cohort(prepared, settings, b"").patients
    tensors = safetensors.numpy.load(initial_model(settings, 0))
    network = Network(settings, SimpleNamespace(tensors=lambda: tensors), cache.load)
    sums = [
        clipped_gradient_sum(network, patients[:n], (9, 9), 1) for n in range(len(patients) + 1)
    ]
    assert np.median([len(own.images) for own in patients]) > 30
    assert 0.99 < torch.stack(sums).diff(dim=0).norm(dim=1).max() <= 1 + 1e-5


def test_mime_lite_equals_its_paper_with_momentum_kept_at_the_server():
    """With one local step, the gradient that a site uses is the one that Mime would ask for."""
    settings = settings_of(optimiser="mime-lite", learning_rate=0.1, weight_decay=0, rounds=10_000)
    targets = [torch.tensor([1.0, -2]), torch.tensor([3.0, 5])]  # of two sites' quadratic losses
    ours, theirs, momentum, last = torch.zeros(2), torch.zeros(2), torch.zeros(2), None
    for version in range(6):
        local = [ours.clone() for _ in targets]
        for weights, target in zip(local, targets, strict=True):
            Optimiser(weights, settings, {}, last, steps=1).step(weights - target, version, 0)
        last, ours = (sum(local) / 2 - ours).numpy(), sum(local) / 2
        gradient = theirs - sum(targets) / 2
        momentum = (1 - MIME_MOMENTUM) * gradient + MIME_MOMENTUM * momentum
        theirs = theirs - 0.1 * momentum
    torch.testing.assert_close(ours, theirs)


def test_mime_lite_runs_in_a_study_of_any_task(tmp_path):
    federation = make_federation(tmp_path, sites=2, per_site=4, optimiser="mime-lite")
    run_study(federation)
    assert len(set(model_files(federation))) == 1


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("lymph-node", {"input_size": (96, 96, 8)}, "square"),
        ("lymph-node", {"trainable": "adapters"}, "no adapters"),
        ("lymph-node", {"pooling": "peak"}, "pyramid or average"),
        ("lymph-node", {"network": "resnet3d"}, "the task decides"),
        ("lung-ct", {"orientations": 2}, "for pathology"),
        ("lung-ct", {"input_size": (96, 96)}, "x,y,z"),
    ],
)
def test_settings_of_the_other_kind_of_image_are_refused(task, changes, message):
    with pytest.raises(InputError, match=message):
        resolve_settings(task, None, changes)


def test_an_under_resourced_site_loses_training_patients_and_image_quality(tmp_path):
    manifest = write_phantoms(tmp_path, "lymph-node", 1, 50, seed=0)
    header, *lines = manifest.read_text().splitlines()
    splits = (f"{line},{'train' if n < 40 else 'test'}" for n, line in enumerate(lines))
    manifest.write_text("\n".join([f"{header},split", *splits]))
    poor = under_resourced(read_manifest(manifest, TASKS["lymph-node"]), 0.25, True, seed=0)
    assert [case.split for case in poor] == ["train"] * 10 + ["test"] * 10
    assert {case.source.jpeg_quality for case in poor} == {6, 7, 8, 9}


def test_lesions_are_measured_across_and_a_lone_tile_is_none():
    logits = np.full((20, 20), -30.0)
    logits[2:5, 10:14] = math.log(0.8 / 0.2)
    logits[15, 3] = 30
    survey = SimpleNamespace(tiles=np.ones((20, 20), bool), tile_side=400)
    heat_map = HeatMap(survey, None, logits, 0.5, 0.25, scanned_corner=(100, 0))
    assert heat_map.compute_slide_probability(None) == pytest.approx(0.8)
    assert [lesion.size_mm for lesion in heat_map.lesions] == pytest.approx([0.5])
    largest = json.loads(heat_map.geojson())["features"][0]
    assert shape(largest["geometry"]).bounds == (3900, 800, 5500, 2000)


def test_slides_go_from_outlines_through_a_study_to_a_heat_map(run, tmp_path):
    random, lines = np.random.default_rng(0), ["image,patient_id,label,annotation,split"]
    for number in range(9):
        patches = [tissue(random, int(n >= 6), SCANNER) for n in range(12)]
        layout, label = np.full((14, 14), -1), number % 2 == 0
        layout[1:13, 1:13] = random.integers(6, size=(12, 12))
        layout[3:6, 7:10] += 6 * label
        write_mosaic(tmp_path / f"{number}.tif", patches, layout)
        write_geojson(tmp_path / f"{number}.json", *[("Tumor", square(672, 288, 288))] * label)
        lines.append(
            f"{number}.tif,p{number},{label},{number}.json,{'train' if number < 7 else 'test'}"
        )
    (tmp_path / "slides.csv").write_text("\n".join(lines))
    options = ["--task", "lymph-node", "--manifest", tmp_path / "slides.csv"]
    for change in ("patches_per_slide=16", "orientations=1", "stages=4", "privacy=false"):
        options += ["--set", change]
    assert run("prepare", *options, "--out", tmp_path / "prepared").code == 0
    assert [row["status"] for row in rows(tmp_path / "prepared/qc.csv")] == ["ok"] * 9
    options += [
        "--prepared",
        tmp_path / "prepared",
        "--sites",
        2,
        "--rounds",
        8,
        "--set",
        "intensity_change=0",
    ]
    assert (
        run("simulate", *options, "--set", "learning_rate=0.3", "--out", tmp_path / "run").code == 0
    )
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["test_cases"], summary["privacy_unit"]) == (32, "patient")
    assert summary["test_auc"] > 0.9

    Picture.fromarray(patches[-1]).save(tmp_path / "patch.png")
    (tmp_path / "new.csv").write_text("image\n8.tif\npatch.png\n7.tif\nnone.svs")
    command = ["predict", "--model", tmp_path / "run/model", "--manifest", tmp_path / "new.csv"]
    assert run(*command, "--out", tmp_path / "scores.csv").code == 0
    tumour, alone, normal, missing = rows(tmp_path / "scores.csv")
    assert float(tumour["probability"]) > float(normal["probability"]) + 0.2
    assert float(tumour["largest_lesion_mm"]) == pytest.approx(0.288 * 0.97 * 2**0.5, abs=0.1)
    assert (alone["status"], alone["heat_map"]) == ("ok", "")
    assert missing["status"] == "rejected: none.svs does not exist"
    picture = tmp_path / "scores-heat-maps" / tumour["heat_map"]
    found = shape(
        json.loads(picture.with_suffix(".geojson").read_text())["features"][0]["geometry"]
    )
    truth = shapely.Polygon(square(672, 288, 288))
    assert found.intersection(truth).area > 0.6 * found.union(truth).area
    assert Picture.open(picture).size == (2000, 2000)
    assert "scores-heat-maps already" in run(*command, "--out", tmp_path / "scores.tsv").error
