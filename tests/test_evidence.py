"""What is made of a finished synthetic run: reports, evaluation, exports and the audit."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import monai.bundle
import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.metrics import roc_auc_score

import oncofed
from oncofed.audit.canaries import bound_epsilon, lower_bound
from oncofed.audit.target import Target
from oncofed.export import run as exporting
from oncofed.export.onnx_file import run_onnx
from oncofed.subgroups import subgroups
from oncofed_client.manifest import read_manifest
from oncofed_client.table import Row
from oncofed_client.training import dp_sgd
from oncofed_common.hashing import file_hash
from oncofed_common.models.folder import save_model
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.models.pretrained import initial_model
from oncofed_common.tasks import TASKS, resolve_settings
from parties import TINY, events, make_federation, model_files, of_kind
from studies import CHROMIUM_FLAGS, rows, run_study

MARKUP = "=<script>document.title='run'</script>"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    settings = TINY | {"epsilon": 1, "test_fraction": 0.45, "views": 0}
    out = tmp_path_factory.mktemp("evidence") / "run"
    return oncofed.simulate(out, sites=2, phantoms=100, settings=settings, quiet=True)


def numbers(folder):
    return json.loads((folder / "report.json").read_text())


def value(report, section, row=0, figure="auc"):
    found = next(own for own in report["sections"] if own["title"] == section)
    return found["rows"][row]["evaluation"]["figures"][figure].get("value")


def main_figures(lines):
    wanted = (line for line in lines if line["figure"] in ("auc", "patients", "epsilon"))
    return {
        (line["table"], line["row"], line["figure"]): float(line["value"] or -1) for line in wanted
    }


def test_the_example_runs(tmp_path):
    example = Path(__file__).parents[1] / "examples/simulate_and_predict.py"
    command = [sys.executable, example, tmp_path / "run"]
    first, *scored = subprocess.check_output(command, text=True, timeout=600).splitlines()
    assert "at epsilon 8.0" in first
    assert [(0 < float(line.split()[0]) < 1, line.split()[1]) for line in scored] == [
        (True, "ok")
    ] * 3


def test_each_party_has_a_report_that_is_rebuilt_the_same(finished, run):
    tested = rows(finished.folder / "test_predictions.csv")
    labels, scores = ([float(row[name]) for row in tested] for name in ("label", "probability"))
    exact = value(numbers(finished.folder), "Test patients, exact")
    assert exact == pytest.approx(roc_auc_score(labels, scores))
    table = {(r["table"], r["row"], r["figure"]): r for r in rows(finished.folder / "report.csv")}
    assert float(table["Test patients, exact", "All sites", "auc"]["value"]) == exact
    assert float(table["Costs", "site-1", "epsilon"]["value"]) == pytest.approx(1, abs=0.01)
    site = finished.folder / "sites/site-2"
    at_site = value(numbers(finished.folder), "At each site, exact", row=1)
    assert value(numbers(site), "Test patients") == pytest.approx(at_site)
    assert "exact" not in json.dumps(numbers(finished.folder / "server")["sections"])
    for folder in (finished.folder, finished.folder / "server", site):
        before = rows(folder / "report.csv")
        for file in folder.glob("report.*"):
            file.unlink()
        assert run("report", folder).code == 0
        assert main_figures(rows(folder / "report.csv")) == pytest.approx(
            main_figures(before), abs=0.005
        )
        assert (folder / "report.html").exists()
    assert "nothing to report" in run("report", finished.folder / "logs").error


@pytest.fixture
def with_columns(finished, tmp_path):
    header, *lines = (finished.folder / "phantoms/manifest.csv").read_text().splitlines()
    sexes, phantoms = ("F", "female ", "m", "MALE"), finished.folder / "phantoms"
    lines = [
        f"{phantoms}/{line},{sexes[n % 4]},{40 + n:03}Y,{MARKUP if n < 3 else 'Acme'}"
        for n, line in enumerate(lines[:48])
    ]
    (manifest := tmp_path / "cases.csv").write_text("\n".join([f"{header},Sex,Age,vendor", *lines]))
    return manifest


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_evaluate_reports_subgroups_whose_names_stay_text(finished, with_columns, run, tmp_path):
    command = ["evaluate", "--model", finished.model, "--manifest", with_columns, "--out"]
    assert "no 'ward' column" in run(*command, tmp_path / "out", "--by", "ward").error
    assert run(*command, tmp_path / "out", "--by", "sex", "--by", "AGE", "--by", "vendor").code == 0
    report, cases = numbers(tmp_path / "out"), rows(with_columns)
    scores = [found.probability for found in oncofed.predict(finished.model, with_columns)]
    women = [n for n in range(len(cases)) if n % 4 < 2]
    expected = roc_auc_score([int(cases[n]["label"]) for n in women], [scores[n] for n in women])
    assert value(report, "By sex") == pytest.approx(expected)
    assert [[row["name"] for row in section["rows"]] for section in report["sections"][1:]] == [
        ["female", "male"],
        ["40 to 51", "52 to 63", "64 to 75", "76 to 87"],
        [MARKUP, "acme"],
    ]
    assert f"'{MARKUP}" in {row["row"] for row in rows(tmp_path / "out/report.csv")}

    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        page, requested = browser.new_page(), []
        page.on("request", lambda request: requested.append(request.url))
        for file, pictures in ((finished.report, 6), (tmp_path / "out/report.html", 2)):
            page.goto(file.as_uri())
            widths = page.eval_on_selector_all("img", "all => all.map(img => img.naturalWidth)")
            assert len(widths) >= pictures
            assert all(widths)
            assert page.pdf().startswith(b"%PDF")
            assert "nan" not in page.inner_text("body").casefold().split()
        assert MARKUP in page.inner_text("body")
        assert "Not estimable: " in page.inner_text("body")
    assert [url for url in requested if not url.startswith(("file:", "data:"))] == []


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["+", "-", "None", "", "N/A"], ["+", "-", "none", "(not given)"]),
        (["1000001", "1000002", "1000002,0"], ["1000001", "1000002"]),
        (["10", "2 mm", "0,5", "5,00E-01", "\N{FULLWIDTH DIGIT TWO}"], ["0.5", "2", "10"]),
    ],
)
def test_a_columns_values_are_kept_apart_and_in_order(cells, names):
    cases = [SimpleNamespace(row=Row(n, {"kind": cell})) for n, cell in enumerate(cells)]
    assert list(subgroups("kind", cases)) == names


def test_a_column_that_groups_nobody_is_refused(finished):
    cases = read_manifest(finished.folder / "phantoms/manifest.csv", TASKS["lung-nodule"])
    with pytest.raises(oncofed.InputError, match="200 different values"):
        subgroups("patient_id", cases)


def test_exports_give_the_models_probability_in_their_own_runtimes(
    finished, run, tmp_path, monkeypatch
):
    out, model = tmp_path / "export", oncofed.load_model(finished.model)
    assert run("export", "--model", finished.model, "--out", out).code == 0
    tested = rows(finished.folder / "test_predictions.csv")[0]
    (tmp_path / "one.csv").write_text(f"image\n{finished.folder / 'phantoms' / tested['image']}")
    inputs, expected = model.inputs(tmp_path / "one.csv"), tested["probability"]
    np.save(tmp_path / "images.npy", inputs)
    monkeypatch.chdir(tmp_path)
    monai.bundle.run(
        config_file=str(out / "bundle/configs/inference.json"), bundle_root=str(out / "bundle")
    )
    answers = [run_onnx(out / "model.onnx", torch.from_numpy(inputs)), np.load("probabilities.npy")]
    assert [answer.item() for answer in answers] == pytest.approx([float(expected)] * 2, abs=1e-4)
    assert all(
        words in (out / "README.md").read_text() for words in ("research use only", "synthetic")
    )
    assert str(Path(oncofed.__file__).parent).encode() not in (out / "model.onnx").read_bytes()

    monkeypatch.setattr(exporting, "write_onnx", lambda *_: None)
    monkeypatch.setattr(
        exporting, "run_onnx", lambda file, images: torch.full((len(images), 1), 2.0)
    )
    assert (
        "differs from the model" in run("export", "--model", finished.model, "--out", "bad").error
    )
    assert not Path("bad").exists()


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("brain-mri", {"input_size": (20, 24, 18)}),
        ("lymph-node", {"input_size": (48, 48), "stages": 3, "orientations": 2}),
    ],
)
def test_the_other_networks_export_too(run, tmp_path, task, changes):
    settings = resolve_settings(task, None, changes | {"pretrained": "random"})
    (file := tmp_path / "initial.safetensors").write_bytes(initial_model(settings, 0))
    words = {"id": "0" * 32, "task": task, "positive_label": "*a*", "synthetic": True}
    study = SimpleNamespace(settings=settings, initial_model=file_hash(file), **words)
    model = GlobalModel(study, file)
    model.weights += np.random.default_rng(0).normal(size=len(model.weights))
    save_model(tmp_path / "model", study, model, None)
    exported = run("export", "--model", tmp_path / "model", "--out", tmp_path / "out")
    assert (exported.code, exported.output.count("agrees")) == (0, 3)
    card = (tmp_path / "out/README.md").read_text()
    assert all(words in card for words in ("It is not calibrated", r"\*a\*"))


def test_explain_draws_each_scored_case(finished, with_columns, run, tmp_path):
    with_columns.write_text("\n".join([*with_columns.read_text().splitlines()[:2], "none.nii"]))
    command = ["predict", "--model", finished.model, "--manifest", with_columns, "--explain"]
    assert run(*command, "--out", tmp_path / "scores.csv").code == 0
    drawn, missing = rows(tmp_path / "scores.csv")
    plain, coloured = np.split(
        np.array(Image.open(tmp_path / "scores-saliency" / drawn["saliency"])), 2
    )
    assert (np.ptp(plain, axis=2).max(), missing["saliency"]) == (0, "")
    assert np.ptp(coloured, axis=2).max() > 150


def test_the_audits_controls_succeed_where_the_private_run_resists(finished, run):
    options = ["--references", 2, "--victims", 3, "--canaries", 4000]
    assert run("audit", finished.folder, *options).code == 0
    audit = json.loads((finished.folder / "audit.json").read_text())
    assert audit["control_succeeds"] == {"membership": True, "inversion": True, "canaries": True}
    assert audit["membership"]["run"]["Loss threshold"]["accuracy"]["value"] < 0.7
    assert audit["canaries"]["lower_bound"] <= 1 < audit["canaries"]["control_lower_bound"]
    assert (finished.folder / "audit.html").read_text().count("data:image/png") == 9
    assert "finished simulation" in run("audit", finished.model).error


@pytest.mark.parametrize("broken", ["noise", "clipping"])
def test_the_canaries_expose_a_broken_mechanism_that_claims_epsilon_1(
    finished, monkeypatch, broken
):
    add_noise, clipped = dp_sgd.add_noise, dp_sgd.clipped_gradient_sum
    if broken == "noise":
        monkeypatch.setattr(dp_sgd, "add_noise", lambda values, std: add_noise(values, std / 10))
    else:
        monkeypatch.setattr(dp_sgd, "clipped_gradient_sum", lambda *given: clipped(*given[:3], 10))
    found = bound_epsilon(Target(finished.folder), 4000, lambda: None)
    assert (found.claimed_epsilon, found.breaks_the_claim) == (1, True)


def test_the_canary_bound_nears_but_never_passes_the_epsilon_of_randomised_response():
    random = np.random.default_rng(0)
    present = random.random(100_000) < 0.5
    answers = present ^ (random.random(len(present)) < 1 / (1 + np.exp(2)))
    assert 1.9 < lower_bound(present, answers.astype(float), 1e-5) <= 2


def test_one_real_row_keeps_a_report_in_the_hospital(finished, with_columns, run, tmp_path):
    header, first, *lines = with_columns.read_text().splitlines()
    with_columns.write_text("\n".join([header, first.replace(",yes,", ",,"), *lines[:3]]))
    assert (
        run(
            "evaluate",
            "--model",
            finished.model,
            "--manifest",
            with_columns,
            "--out",
            tmp_path / "out",
        ).code
        == 0
    )
    assert numbers(finished.folder)["may_leave_hospital"]
    assert not numbers(tmp_path / "out")["may_leave_hospital"]
    assert (tmp_path / "out/report.html").stat().st_mode & 0o777 == 0o600


def test_a_site_can_join_for_evaluation_only(tmp_path):
    federation = make_federation(
        tmp_path, 3, 30, evaluators=["site-3"], epsilon=40, rounds=2, validate_every=1
    )
    commits = of_kind(run_study(federation), "committed")
    assert federation.study.threshold == 3
    replies = of_kind(events(federation.server), "received")
    assert {e["site"] for e in replies if e["step"] == "validate"} == {"site-1", "site-2"}
    assert [(c["weights"]["site-3"], sum(c["weights"].values())) for c in commits] == [
        (0, pytest.approx(1))
    ] * 2
    assert len(set(model_files(federation))) == 1
    own = numbers(federation.sites["site-3"])
    assert [count["patients"] for count in own["cohort"]["site-3"].values()] == [0, 0, 30]
    assert [row["name"] for row in own["sections"][0]["rows"]] == ["Federated"]
    sent = of_kind(events(federation.sites["site-3"]), "sent")
    assert [e["content"]["has_update"] for e in sent if e["kind"] == "Trained"] == [False] * 2
    with pytest.raises(oncofed.InputError, match="two sites that train"):
        make_federation(tmp_path / "two", 2, 4, evaluators=["site-2"])
