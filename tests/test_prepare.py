"""`oncofed prepare`: the report, the cache and the workers."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import ANY

import bs4
import numpy as np
import pytest
import torch

from oncofed.simulation.phantoms.chest import chest
from oncofed.simulation.phantoms.cohort import write_phantoms
from oncofed_client.findings import UnusableImageError
from oncofed_client.manifest import read_manifest
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import prepare_cases, preprocess
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.preparation.workers import in_workers
from oncofed_client.threads import in_threads
from oncofed_common.errors import InputError
from oncofed_common.tasks import TASKS
from parties import make_federation, tiny_settings, wait_until
from scans import process, save, slices
from studies import rows

NODULES = TASKS["lung-nodule"]
MARKUP = "<img src=x onerror=alert(1)>"


def cut_short(file):
    file.write_bytes(file.read_bytes()[: -2 * 44 * 44 - 20])  # within the header


def test_every_case_is_reported_worst_first_and_text_stays_text(run, tmp_path):
    folder = write_phantoms(tmp_path / "data", "lung-nodule", 1, 6, seed=0).parent
    series = [folder / f"synthetic-1-{number:05}/image" for number in range(6)]
    (series[1] / "002.dcm").write_bytes((series[1] / "002.dcm").read_bytes()[:-50])
    for gappy in series[2:4]:
        for number in (2, 3):
            cut_short(gappy / f"00{number}.dcm")
    shutil.copytree(series[0], folder / "=copy")
    cases = [(series[0], "a", ""), (series[1], "b", "yes"), (series[5], MARKUP, "")]
    cases += [(series[2], "c", ""), (series[3], "d", "Yes"), ("=copy", "e", ""), ("gone", "@f", "")]
    lines = ["image,patient_id,accept,label", *(f"{i},{p},{a},1" for i, p, a in cases)]
    (folder / "m.csv").write_text("\n".join(lines))
    command = ["prepare", "--task", "lung-nodule", "--manifest", folder / "m.csv"]
    assert run(*command, "--out", tmp_path / "out")[0] == 0

    report = rows(tmp_path / "out/qc.csv")
    assert [(row["status"], row["used"], row["reason"].split(":")[0]) for row in report] == [
        ("flagged", "yes", "same scan under two ids"),
        ("rejected", "no", "corrupt file"),
        ("ok", "yes", ""),
        ("flagged", "no", ANY),
        ("flagged", "yes", ANY),
        ("flagged", "yes", "same scan under two ids"),
        ("rejected", "no", "the file does not exist"),
    ]
    assert all("corrupt files: 2 beside" in row["reason"] for row in report[3:5])
    assert (report[5]["image"], report[6]["patient_id"]) == ("'=copy", "'@f")
    assert {row["may_leave_hospital"] for row in report} == {"no"}
    page = bs4.BeautifulSoup((tmp_path / "out/qc.html").read_text(), "html.parser")
    statuses = [status.text for status in page.select(".status")]
    assert statuses[:3] == ["rejected", "rejected", "flagged, held back"]
    assert (statuses[-1], "flagged, accepted" in statuses) == ("ok", True)
    assert [image["src"][:22] for image in page("img")] == ["data:image/jpeg;base64"] * 5
    assert MARKUP in page.text
    assert "must not leave the hospital" in page.text


def test_the_cache_resumes_follows_content_and_equals_prediction(tmp_path):
    manifest = write_phantoms(tmp_path / "data", "lung-nodule", 1, 4, seed=0)
    cache, recipe = (
        VolumeCache(tmp_path / "cache"),
        Recipe.of(NODULES, tiny_settings(input_size=(16, 16, 8))),
    )

    def prepared(manifest, recipe=recipe):
        keys = [own.key for own in prepare_cases(read_manifest(manifest, NODULES), recipe, cache)]
        return [(key, (cache.folder / f"{key}.safetensors").stat().st_ino) for key in keys]

    first = prepared(manifest)
    (cache.folder / f"{first[0][0]}.safetensors").write_bytes(b"damaged")
    assert cache.load(first[0][0]) is None
    manifest = manifest.parent.rename(tmp_path / "moved") / manifest.name
    file = tmp_path / "moved/synthetic-1-00001/image/001.dcm"
    file.write_bytes(file.read_bytes()[:-2] + b"\1\1")
    second = prepared(manifest)
    assert second[2:] == first[2:]  # not written again
    assert (second[0][0], second[1][0] == first[1][0]) == (first[0][0], False)
    assert not dict(
        prepared(manifest, Recipe.of(NODULES, tiny_settings(input_size=(8, 8, 8))))
    ).keys() & dict(second)
    sources = [case.source for case in read_manifest(manifest, NODULES)]
    for (key, _), (volume, _) in zip(second, preprocess(sources, recipe), strict=True):
        assert np.array_equal(cache.load(key).voxels, volume.voxels)


def test_a_site_trains_on_its_own_passed_cases_only(tmp_path):
    def damage_one(cases):
        cut_short(cases[0].source.images["image"].path / "001.dcm")
        return cases

    federation = make_federation(tmp_path, sites=2, per_site=4, edit=damage_one)
    assert [[own.is_used for own in site] for site in federation.cases.values()] == [
        [False, True, True, True],
        [True] * 4,
    ]
    for site, folder in federation.sites.items():
        used = {own.key for own in federation.cases[site] if own.is_used}
        assert {file.stem for file in (folder / "cache").iterdir()} == used


def test_an_id_that_has_lost_its_leading_zeros_is_flagged(run, tmp_path):
    save(tmp_path / "a", slices([(0, 0, -20), (0, 0, -18)], PatientID="007"))
    (tmp_path / "m.csv").write_text("image,patient_id,label\na,7,1")
    run("prepare", "--task", "lung-nodule", "--manifest", tmp_path / "m.csv", "--out", tmp_path)
    assert "leading zeros" in rows(tmp_path / "qc.csv")[0]["reason"]


def fragile(number):
    if number == 2:
        os._exit(9)
    return 12 // (number - 4)


def test_a_crash_or_an_exception_costs_one_case():
    results = list(in_workers(fragile, range(1, 8)))
    assert [r for r in results if not isinstance(r, UnusableImageError)] == [-4, -12, 12, 6, 4]
    assert ("crashed" in str(results[1]), "ZeroDivision" in str(results[3])) == (True, True)


def test_workers_start_before_the_first_result_is_asked_for(tmp_path):
    results = in_workers(Path.touch, [tmp_path / "touched"])
    wait_until((tmp_path / "touched").exists, 60)
    assert list(results) == [None]


def test_threads_keep_the_order_and_give_the_cores_back():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        found = list(in_threads(lambda n: (n, torch.get_num_threads()), range(20), most=2))
        assert (found, torch.get_num_threads()) == ([(n, 2) for n in range(20)], 4)
    finally:
        torch.set_num_threads(before)


def write_tiny_nnunet(folder):
    """A U-Net whose weights are set to mark all that is above 250 HU."""
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    name = "dynamic_network_architectures.architectures.unet.PlainConvUNet"
    options = {
        "n_stages": 2,
        "features_per_stage": [2, 2],
        "conv_op": "torch.nn.modules.conv.Conv3d",
        "kernel_sizes": [[1, 1, 1]] * 2,
        "strides": [[1, 1, 1], [2, 2, 2]],
        "n_conv_per_stage": [1, 1],
        "n_conv_per_stage_decoder": [1],
        "conv_bias": True,
    }
    network = get_network_from_plans(name, options, ["conv_op"], 1, 2, deep_supervision=False)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.zero_()
        network.encoder.stages[0][0].convs[0].conv.weight[0] = 1
        network.decoder.stages[0].convs[0].conv.weight[0, 2] = 1  # the skip connection
        network.decoder.seg_layers[0].weight[1, 0] = 1
        network.decoder.seg_layers[0].bias[1] = -250
    configuration = {
        "data_identifier": "tiny",
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [32, 32, 32],
        "spacing": [5, 5, 5],
        "normalization_schemes": ["NoNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {
            "network_class_name": name,
            "arch_kwargs": options,
            "_kw_requires_import": ["conv_op"],
        },
    }
    for part in ("data", "seg", "probabilities"):
        configuration[f"resampling_fn_{part}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{part}_kwargs"] = {"is_seg": part == "seg", "order": 1}
    plans = {
        "plans_name": "tiny",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {"0": {}},
        "configurations": {"3d_fullres": configuration},
    }
    dataset = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "spine": 1}}
    (folder / "fold_0").mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset | {"file_ending": ".nii.gz"}))
    checkpoint = {
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": "3d_fullres"},
        "inference_allowed_mirroring_axes": None,
        "network_weights": network.state_dict(),
    }
    torch.save(checkpoint, folder / "fold_0/checkpoint_final.pth")


def test_an_nnunet_model_folder_sets_the_crop(run, tmp_path):
    write_tiny_nnunet(tmp_path / "model")
    scan = chest(np.random.default_rng(0), 1, np.zeros(3))["image"]
    scan.voxels[scan.voxels > 1000] = -1000  # without the cable, only the spine is dense
    by_model, _ = process("lung-ct", tmp_path, nnunet=tmp_path / "model", image=scan)
    spine = type(scan)(scan.voxels > 250, scan.grid)
    by_mask, _ = process("lung-ct", tmp_path, image=scan, mask=spine)
    assert by_mask.extent_mm[0] < 90
    np.testing.assert_allclose(by_model.extent_mm, by_mask.extent_mm, atol=4)
    assert np.corrcoef(by_model.voxels.ravel(), by_mask.voxels.ravel())[0, 1] > 0.8

    (tmp_path / "m.csv").write_text("image,patient_id,label\nimage.nii,a,1")
    command = ["prepare", "--task", "lung-ct", "--manifest", tmp_path / "m.csv", "--out", tmp_path]
    assert run(*command, "--nnunet", tmp_path / "model")[0] == run(*command)[0] == 0
    cache = VolumeCache(tmp_path / "cache")
    widths = {float(cache.load(file.stem).extent_mm[0]) for file in cache.folder.iterdir()}
    assert (len(widths), min(widths)) == (2, by_model.extent_mm[0])
    with pytest.raises(InputError, match=r"lacks plans\.json"):
        Recipe.of(TASKS["lung-ct"], tiny_settings(input_size=(8, 8, 8)), tmp_path)
