"""The files that release 0.1.0 wrote still open, and give the values that it recorded."""

import json
import shlex
import tarfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import monai.bundle
import numpy as np
import pytest
import safetensors.numpy
import torch

import oncofed
from oncofed.changes import parse_changes
from oncofed.comparison.methods import Method
from oncofed.comparison.plan import Plan
from oncofed.comparison.runs import Runner
from oncofed.simulation.provisioning import LOOPBACK, free_port
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.site import process as site_process
from oncofed_client.site.folder import open_ledger
from oncofed_client.slide_prediction import SlideScorer
from oncofed_common import messages
from oncofed_common.envelope import open_reply, open_request, pack
from oncofed_common.evidence.report import Report
from oncofed_common.models.folder import load_model
from oncofed_common.study import Study
from oncofed_common.tasks import resolve_settings
from oncofed_server.authority import Authority
from oncofed_server.gateway import Gateway
from parties import of_kind
from studies import run_study

ARCHIVE = Path(__file__).parent / "fixtures/format_1/files.tar.xz"
SITES = ("site-1", "site-2", "site-3")
TOLERANCE = 2e-3  # the inputs are stored as float16, and CPUs round differently


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Extract the archive into the working directory, and return the recorded values."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def read_epsilons(directory):
    study = Study.load(Path(directory, "server/study.toml"))
    epsilons = {}
    for site in SITES:
        ledger = open_ledger(Path(directory, "sites", site))
        with closing(ledger.connection):
            epsilons[site] = ledger.study_epsilon(study.id, study.settings.delta)
    return epsilons


def verify_audit_logs(run, directory):
    assert run("study", "verify", f"{directory}/server").code == 0
    for site in SITES:
        assert run("site", "verify", f"{directory}/sites/{site}").code == 0


def predict_probabilities(model, manifest):
    return [prediction.probability for prediction in oncofed.predict(model, manifest)]


@pytest.mark.parametrize("directory", ["stopped", "finished"])
def test_audit_logs_verify_and_ledgers_report_the_same_epsilon(run, expected, directory):
    verify_audit_logs(run, directory)
    assert read_epsilons(directory) == pytest.approx(expected["epsilons"][directory], rel=1e-9)
    assert Study.load(Path(directory, "server/study.toml")).digest.hex() == expected["study_digest"]


def test_a_study_stopped_before_decryption_resumes_and_finishes(run, expected, monkeypatch):
    server = Path("stopped/server")
    sites = {site: Path("stopped/sites", site) for site in SITES}
    study = Study.load(server / "study.toml")
    authority = Authority.load(server / "authority.key", study.authority)
    (server / "certificate.pem").write_bytes(authority.certify_server(LOOPBACK, study.server_key))
    for site, directory in sites.items():
        certificate = authority.certify_site(site, study.members[site].signing_key)
        (directory / "certificate.pem").write_bytes(certificate)
    # The study's hash covers its port, which may be in use here.
    port = free_port()
    start_gateway = Gateway.start
    site_link = site_process.SiteLink
    monkeypatch.setattr(Gateway, "start", lambda self, h, _, tls: start_gateway(self, h, port, tls))
    monkeypatch.setattr(site_process, "SiteLink", lambda h, _, *rest: site_link(h, port, *rest))

    commits = of_kind(run_study(SimpleNamespace(server=server, sites=sites)), "committed")

    assert [(commit["round"], len(commit["weights"])) for commit in commits] == [
        (round_number, len(SITES)) for round_number in (1, 2, 3)
    ]
    for directory in (server, *sites.values()):
        description, _ = load_model(directory / "model")
        assert description.preprocessing == "nodule-crop-1"
        assert description.architecture == load_model(Path("finished/server/model"))[0].architecture
    # The sites had uploaded this round's noisy updates, so its sum is the uninterrupted study's.
    for directory in ("stopped", "finished"):
        options = ["--version", expected["stopped_round"], "--out", f"{directory}/version"]
        assert run("study", "model", f"{directory}/server", *options).code == 0
    _, resumed = load_model(Path("stopped/version"))
    assert resumed["head.0.weight"].any()
    np.testing.assert_equal(resumed, load_model(Path("finished/version"))[1])
    assert read_epsilons("stopped") == pytest.approx(expected["epsilons"]["finished"], rel=1e-6)
    verify_audit_logs(run, "stopped")


def test_each_message_opens_and_serializes_to_the_same_bytes(expected):
    study = Study.load(Path("finished/server/study.toml"))
    assert len(expected["message_fields"]) == 17
    for name, field_names in expected["message_fields"].items():
        wire = Path("messages", name).read_bytes()
        if issubclass(getattr(messages, name), messages.Request):
            message, _ = open_request(study, wire)
        else:
            nonce = bytes.fromhex(expected["reply_nonces"][name])
            message = open_reply(study, "site-1", wire, nonce)
        assert type(message).__name__ == name
        assert sorted(message.model_fields_set) == field_names
        assert pack(message) in wire


@pytest.mark.parametrize(
    "directory", ["finished/server", "finished/sites/site-1", "simulation", "comparison"]
)
def test_reports_open_and_are_rebuilt_with_the_same_figures(run, expected, directory):
    def read_figures():
        report = Report.load(Path(directory, "report.json"))
        evaluation = report.sections[0].rows[0].evaluation
        return evaluation.patients, {name: str(value) for name, value in evaluation.figures.items()}

    stored_figures = read_figures()
    Path(directory, "report.html").unlink()
    assert run("report", directory).code == 0
    assert Path(directory, "report.html").stat().st_size > 1000
    assert read_figures() == stored_figures


def test_cache_entries_load(expected):
    volume_file = min(Path("stopped/sites/site-1/cache").iterdir())
    volume = VolumeCache(volume_file.parent).load(volume_file.stem)
    stored = safetensors.numpy.load_file(volume_file)
    for name in ("voxels", "organ", "extent_mm"):
        np.testing.assert_array_equal(getattr(volume, name), stored[name])

    (slide_file,) = Path("prepared/cache").iterdir()
    patch_file = min(Path("simulation/cache").iterdir())
    for file, suffix, index in ((slide_file, ":1", 1), (patch_file, "", 0)):
        patches = VolumeCache(file.parent).load(file.stem + suffix)
        np.testing.assert_array_equal(
            patches.pixels, [safetensors.numpy.load_file(file)["pixels"][index]]
        )


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("lung-nodule", "nodule-crop-1"),
        ("lung-ct", "chest-1"),
        ("breast-mri", "breasts-1"),
        ("brain-mri", "brain-1"),
        ("lymph-node", "tiles-1"),
        ("lymph-node-normalized", "tiles-1"),
    ],
)
def test_each_recipe_gives_the_recorded_inputs_and_probabilities(expected, name, recipe):
    model = oncofed.load_model(Path("models", name))
    manifest = f"inputs/{model.description.task}.csv"
    assert model.description.preprocessing == recipe
    recorded_inputs = np.load(f"models/{name}.npy")
    np.testing.assert_allclose(model.inputs(manifest), recorded_inputs, rtol=1e-3, atol=TOLERANCE)
    probabilities = expected["models"][name]["probabilities"]
    assert np.ptp(probabilities) > 0.1
    assert predict_probabilities(model, manifest) == pytest.approx(probabilities, abs=TOLERANCE)


@pytest.mark.parametrize("name", ["lymph-node", "lymph-node-normalized"])
def test_a_slide_gets_the_recorded_tile_probabilities_and_score(expected, monkeypatch, name):
    heat_maps = []
    compute_heat_map = SlideScorer.heat_map

    def record_heat_map(*arguments):
        result = compute_heat_map(*arguments)
        heat_maps.append(result[0])
        return result

    monkeypatch.setattr(SlideScorer, "heat_map", record_heat_map)
    (prediction,) = oncofed.predict(Path("models", name), "inputs/slide.csv")
    slide = expected["models"][name]["slide"]
    (heat_map,) = heat_maps
    np.testing.assert_allclose(heat_map.probabilities, slide["tile_probabilities"], atol=TOLERANCE)
    assert prediction.probability == pytest.approx(slide["probability"], abs=TOLERANCE)
    assert prediction.largest_lesion_mm == slide["largest_lesion_mm"]


@pytest.mark.parametrize("directory", ["finished/server/model", "simulation/model"])
def test_trained_models_predict_the_recorded_probabilities(expected, directory):
    model = oncofed.load_model(directory)
    probabilities = predict_probabilities(model, f"inputs/{model.description.task}.csv")
    assert probabilities == pytest.approx(expected["trained_models"][directory], abs=TOLERANCE)


def test_an_exported_bundle_runs_with_the_installed_network_class(expected):
    inputs = np.load("models/lung-nodule.npy").astype(np.float32)
    np.save("images.npy", inputs)
    monai.bundle.run(
        config_file="export/bundle/configs/inference.json", bundle_root="export/bundle"
    )
    traced = torch.jit.load("export/bundle/models/model.ts")(torch.from_numpy(inputs))
    probabilities = expected["models"]["lung-nodule"]["probabilities"]
    for output in (np.load("probabilities.npy"), traced.numpy()):
        assert output[:, 0] == pytest.approx(probabilities, abs=TOLERANCE)


def test_a_comparison_resumes_with_the_options_in_the_error_message(run, expected, monkeypatch):
    options = expected["comparison"]["options"]
    stored_report = Report.load(Path("comparison/report.json"))
    refused = run("compare", *options, *expected["comparison"]["changes"])
    assert refused.code == 2
    set_options = shlex.split(refused.error.partition("--set options: ")[2])
    assert "preprocessing_version=1" in set_options

    monkeypatch.setattr(Runner, "_train", lambda *_: pytest.fail("A stored training was repeated"))
    resumed = run("compare", *options, *set_options)
    assert (resumed.code, resumed.error) == (0, "")
    assert Report.load(Path("comparison/report.json")).sections == stored_report.sections


@pytest.mark.parametrize(
    ("task", "preset", "changes"),
    [
        ("lung-nodule", None, {}),
        ("lung-ct", "paper", {"head_widths": (), "threshold": 4, "pretrained": "A b's.pt"}),
        ("brain-mri", None, {"trainable": "adapters", "learning_rate": 0.15, "privacy": False}),
        ("lymph-node", "paper", {"delta": 1e-7}),
    ],
)
def test_the_listed_options_reproduce_a_plans_settings(task, preset, changes):
    settings = resolve_settings(task, preset, changes)
    arguments = Plan.model_construct(task=task, settings=settings).list_set_options()
    assert resolve_settings(task, None, parse_changes(arguments[1::2])) == settings


def test_a_later_setting_changes_a_trainings_key_unless_it_has_its_default(expected):
    stored = Plan.load(Path("comparison/plan.json")).settings
    changed = stored.model_copy(update={"preprocessing_version": 2})
    stored_keys = {file.name.partition("-")[0] for file in Path("comparison/trainings").iterdir()}
    assert Method("", "", "federated", stored).key in stored_keys
    assert Method("", "", "federated", changed).key not in stored_keys
