"""`oncofed compare`, on synthetic phantoms."""

import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from sklearn.metrics import roc_auc_score

from oncofed.comparison import folds as folds_module
from oncofed.comparison import runs
from oncofed.comparison.federation import federate
from oncofed.simulation.cases import prepare_cohort
from oncofed.simulation.partition import PAPER_SITES, partition_cases
from oncofed.simulation.phantoms.cohort import write_phantoms
from oncofed.terminal import plain_console
from oncofed_client.cohort import Image, Patient, form_cohort
from oncofed_client.manifest import Case, read_manifest
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.training.network import Network
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.tasks import TASKS, resolve_settings
from parties import MASKED, make_federation, tiny_settings
from studies import rows, run_study

SMALL = ["--set", "input_size=16x16x8", "--set", "pretrained=random", "--rounds", 3]
STILL = {"views": 0, "dropout": 0, "learning_rate": 1e-3}


@pytest.mark.parametrize(
    "changes", [{"scale_features": True}, MASKED | STILL], ids=["head", "masked"]
)
def test_one_process_gives_the_model_of_the_real_study_with_privacy_off(tmp_path, changes):
    made = make_federation(
        tmp_path, 3, 14, privacy=False, validate_every=1, validation_fraction=0.3, **changes
    )
    run_study(made)
    settings, model = (
        made.study.settings,
        GlobalModel(made.study, made.server / "initial.safetensors"),
    )
    cohorts = {site: form_cohort(own, settings, b"").patients for site, own in made.cases.items()}
    initial = model.weights.copy()
    calibration, _ = federate(Network(settings, model, made.cache.load), model, cohorts)
    real = safetensors.numpy.load_file(made.server / "model/model.safetensors")
    assert np.abs(model.weights - initial).max() > 1e-3
    for name, tensor in model.calibrated(calibration).tensors().items():
        np.testing.assert_allclose(tensor, real[name], atol=1e-6, err_msg=name)


def test_the_table_has_every_method_and_resumes_where_it_stopped(run, tmp_path, monkeypatch):
    out, trained, train, seen = tmp_path / "out", [], runs.Runner._train, []
    command = ["compare", *SMALL, "--sites", 2, "--phantoms", 30, "--folds", 2, "--repeats", 2]
    command += ["--rates", "1,0.1", "--out", out]

    def interrupted(self, method, fold):
        trained.append((method.key, fold.repeat, fold.number))
        seen.append(fold)
        if len(trained) == 6:
            raise SystemExit(1)
        return train(self, method, fold)

    monkeypatch.setattr(runs.Runner, "_train", interrupted)
    assert run(*command).code == 1
    assert "in its settings" in run(*command, "--set", "epsilon=2").error
    assert "in its sites" in run(*command, "--deal", "skew").error
    assert run(*command).code == 0
    assert [count for _, count in Counter(trained).most_common(2)] == [2, 1]

    report = json.loads((out / "report.json").read_text())
    table = {row["name"]: row for section in report["sections"] for row in section["rows"]}
    private = ["Federated", *(f"ε = {e}" for e in (1, 2, 4, 8, 16)), "Dense float", "Size weights"]
    open_ = ["Pooled", "Sequential transfer", "site-1 alone", "site-2 alone", "ε off"]
    assert [name for name, row in table.items() if row["privacy"] == "not private"] == open_
    assert set(table) == {*private, *open_} == set(report["auc_at_each_site"])
    assert table["ε = 8"]["tests"]["delong"] == {"value": 0, "p_value": 1}
    assert table["Pooled"]["evaluation"]["figures"]["auc"]["value"] > 0.65

    folds, aucs, pairs = seen[:4], [], []
    for fold, (key, *place) in zip(folds, trained, strict=False):
        stored = json.loads((out / "trainings/{}-{}-{}.json".format(key, *place)).read_text())
        aucs.append(roc_auc_score(fold.tested.labels, stored["test_probabilities"]))
        pairs.append(np.bincount(fold.tested.labels).prod())
        groups = [{p.pseudonym for p in fold.patients(g)} for g in ("train", "validation", "test")]
        assert sum(map(len, groups)) == len(set.union(*groups)) == 60
    assert len({p.pseudonym for fold in folds[:2] for p in fold.patients("test")}) == 60
    found = table["Federated"]["evaluation"]
    assert found["patients"] == 60
    assert found["figures"]["auc"]["value"] == pytest.approx(np.average(aucs, weights=pairs))


def test_sites_are_dealt_by_the_papers_table_or_by_label():
    sizes, prevalences = np.array(PAPER_SITES).T
    case = Case(None, "", None, "", 0, "train", False)
    cases = [replace(case, patient=str(n), label=n < sizes @ prevalences) for n in range(12_847)]
    for deal, expected in (("paper", prevalences), ("skew", [0.08, 0.25, 0.44, 0.64, 0.87])):
        dealt = partition_cases(cases, tiny_settings(), 0, 5, deal).values()
        assert [np.mean([c.label for c in own]) for own in dealt] == pytest.approx(
            expected, abs=0.01
        )
        if deal == "paper":
            assert list(map(len, dealt)) == pytest.approx(sizes, abs=2)


def test_flipping_spares_the_test_patients():
    images = (Image(key="", label=1),)
    patients = [Patient(pseudonym="", split=s, images=images) for s in ["train", "test"] * 500]
    labels = [own.images[0].label for own in folds_module._flipped(patients, 0.4, 0)]
    assert (np.mean(labels[::2]), np.mean(labels[1::2])) == pytest.approx((0.6, 1), abs=0.04)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "best"], "--only best"),
        (["--rates", "0"], "--rates 0"),
        (["--flip-labels", 2], "flipped_share"),
        (["--deal", "paper", "--sites", 3], "five sites"),
        (["--phantoms", 4, "--sites", 2, "--folds", 9], "cannot fill 9 folds"),
    ],
)
def test_bad_options_get_one_message(run, tmp_path, arguments, message):
    code, error, _ = run("compare", *SMALL, *arguments, "--out", tmp_path / "out")
    assert (code, len(error.splitlines()), message in error) == (2, 1, True)


def test_a_patch_at_several_jpeg_qualities_is_reported_once(tmp_path):
    manifest = write_phantoms(tmp_path / "phantoms", "lymph-node", 1, 4, seed=0)
    cases = read_manifest(manifest, TASKS["lymph-node"])
    cases += [replace(case, source=replace(case.source, jpeg_quality=6)) for case in cases]
    settings = resolve_settings("lymph-node", None, {})
    data = SimpleNamespace(nnunet=None)
    options = SimpleNamespace(task="lymph-node", settings=settings, data=data, out=tmp_path)
    prepared = prepare_cohort(plain_console(), options, cases, VolumeCache(tmp_path / "cache"))
    assert len({own.key for own in prepared}) == 8
    assert [row["row"] for row in rows(tmp_path / "qc.csv")] == ["2", "3", "4", "5"]
