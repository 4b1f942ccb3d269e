"""The `oncofed` command as a user runs it, with real processes."""

import json
import signal
import subprocess
import sys
import zipfile
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from sklearn.metrics import roc_auc_score

from oncofed.simulation.phantoms.cohort import write_phantoms
from oncofed_client.privacy.ledger import Ledger
from parties import events, of_kind, wait_until
from studies import rows

ONCOFED = [sys.executable, "-m", "oncofed"]
SMALL = ["--set", "input_size=16x16x8", "--set", "pretrained=random"]
ROOT = Path(__file__).parents[1]


@contextmanager
def started(*arguments, stderr=None):
    command = [*ONCOFED, *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.kill()
        process.communicate()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def interrupted_run(tmp_path_factory):
    """A five-site run in which one site is killed after training, and restarted a round later."""
    out = tmp_path_factory.mktemp("command") / "run"
    site, server = out / "sites/site-3", out / "server"
    options = ["--phantoms", 40, "--rounds", 24, "--set", "views=1", "--set", "patience=99"]

    def ledger_epsilon():
        ledger, study = Ledger(out / "ledgers/site-3"), (site / "study.toml").read_text()
        with closing(ledger.connection):
            return ledger.study_epsilon(study.split('id = "')[1][:32], 1e-5)

    def committed():
        return of_kind(events(server), "committed")

    with started("simulate", *options, "--out", out) as simulation:
        wait_until(lambda: len(committed()) >= 2)
        children = {child: child.cmdline() for child in simulation.children(recursive=True)}
        (victim,) = (child for child, command in children.items() if str(site) in command)
        log = out / "logs/site-3.site.log"
        wait_until(lambda: "version 3" in log.read_text())
        victim.kill()
        spent = [committed()[-1]["epsilon"], ledger_epsilon()]
        wait_until(lambda: len(committed()[-1]["weights"]) == 4)
        # Without a quorum the study waits, so it cannot finish before site-3 has restarted.
        other_site = str(out / "sites/site-2")
        (paused,) = (child for child, command in children.items() if other_site in command)
        paused.suspend()
        restart_log = out.with_name("restart.log")
        with restart_log.open("w") as file, started("site", "run", site, stderr=file) as restarted:
            try:
                wait_until(lambda: "Connected to" in restart_log.read_text())
            finally:
                paused.resume()
            output = simulation.communicate(timeout=600)[0]
            assert (simulation.returncode, restarted.wait(60)) == (0, 0)
    return out, output, children, [*spent, ledger_epsilon()]


def test_a_killed_site_misses_rounds_rejoins_and_never_regains_budget(interrupted_run):
    out, output, _, spent = interrupted_run
    sizes = [len(event["weights"]) for event in of_kind(events(out / "server"), "committed")]
    assert (len(sizes), sizes[0], min(sizes), sizes[-1]) == (24, 5, 4, 5)
    assert "site-3 stopped" in output
    assert spent[0] - 0.05 < spent[1] < spent[2] < 8
    models = [path.read_bytes() for path in out.rglob("model.safetensors")]
    assert (len(models), len(set(models))) == (7, 1)


def test_the_run_learns_reports_and_leaves_no_process(interrupted_run):
    out, output, children, _ = interrupted_run
    summary, tested = (
        json.loads((out / "summary.json").read_text()),
        rows(out / "test_predictions.csv"),
    )
    labels, scores = ([float(row[name]) for row in tested] for name in ("label", "probability"))
    assert summary["test_auc"] == pytest.approx(roc_auc_score(labels, scores))
    assert summary["test_auc"] > 0.7
    assert 7.9 < summary["epsilon"] <= 8
    assert (summary["delta"], summary["rounds"], summary["sites"]) == (1e-5, 24, 5)
    assert 300_000 < summary["upload_bytes_per_site_round"] < 400_000  # a ciphertext and five boxes
    assert summary["synthetic"]
    assert "SYNTHETIC" in output
    assert sum("--exit-with-stdin" in command for command in children.values()) == 6
    assert all(map(is_gone, children))


def test_predict_needs_only_the_model_and_keeps_every_row(interrupted_run, run, tmp_path):
    out = interrupted_run[0]
    tested = rows(out / "test_predictions.csv")[:3]
    (tmp_path / "model").mkdir()
    for file in (out / "model").iterdir():
        (tmp_path / "model" / file.name).write_bytes(file.read_bytes())
    (tmp_path / "=bad.nii").write_text("not an image")
    images = ["=bad.nii", *(str(out / "phantoms" / row["image"]) for row in tested), "missing.nii"]
    (tmp_path / "new.csv").write_text("\n".join(["Image", *images]))
    command = ["predict", "--model", tmp_path / "model", "--manifest", tmp_path / "new.csv"]
    command += ["--out", tmp_path / "scores.csv"]
    assert run(*command)[0] == 0

    bad, *good, missing = rows(tmp_path / "scores.csv")
    assert list(bad) == ["image", "probability", "status"]
    assert list(bad.values()) == ["'=bad.nii", "", "rejected: the file is damaged or unreadable"]
    assert missing["status"] == "rejected: the file does not exist"
    assert [(row["image"], row["status"]) for row in good] == [(i, "ok") for i in images[1:4]]
    expected = [float(row["probability"]) for row in tested]
    assert [float(row["probability"]) for row in good] == pytest.approx(expected, abs=1e-4)

    assert "already exists" in run(*command)[1]
    (tmp_path / "model/model.safetensors").write_bytes(b"cut")
    assert "is damaged" in run(*command, "--overwrite")[1]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("moment", ["phantoms/synthetic-1-00001", "logs/site-2.site.log"])
def test_no_process_outlives_an_interrupted_simulation(tmp_path, ending, moment):
    with started("simulate", *SMALL, "--sites", 2, "--out", tmp_path / "run") as simulation:
        wait_until((tmp_path / "run" / moment).exists)
        children = simulation.children(recursive=True)
        assert len(children) >= 3
        simulation.send_signal(ending)
        assert simulation.wait(30) != 0
    wait_until(lambda: all(map(is_gone, children)), seconds=30)


@pytest.mark.parametrize(
    ("arguments", "edit", "message"),
    [
        (["--task", "toes"], None, "Unknown task 'toes'. Choose from: lung-nodule"),
        (["--preset", "fast"], None, "Unknown preset"),
        (["--sites", 1], None, "--sites 1"),
        (["--rounds", 0], None, "rounds = '0'"),
        (["--set", "epsilon"], None, "KEY=VALUE"),
        (["--set", "epsilon=0"], None, "epsilon = '0'"),
        (["--set", "threshold=2"], None, "from 3 to 5"),
        (["--set", "pretrained=/no/such.pth"], None, "pretrained = '/no/such.pth'"),
        (["--manifest", "/no/such.csv"], None, "Cannot read /no/such.csv"),
        ([], (",1,", ",0,"), "only one class"),
        ([], (",1,", ",2,"), "row 2: unknown label '2'"),
        ([], ("label", "finding"), "no 'label' column"),
        ([], ("1-00001/", "gone/"), "row 3: the image"),
        (["--split-by", "vendor"], ("", ""), "no 'vendor' column"),
        (["--split-by", "site", "--sites", 3], ("", ""), "'site' has 2 values"),
    ],
)
def test_bad_input_is_exit_2_with_one_message_and_no_folder(
    run, tmp_path, arguments, edit, message
):
    if edit:
        manifest = write_phantoms(tmp_path / "phantoms", "lung-nodule", 2, 10, seed=0)
        manifest.write_text(manifest.read_text().replace(*edit))
        arguments = [*arguments, "--manifest", manifest]
    code, error, _ = run("simulate", *arguments, "--out", tmp_path / "run")
    assert (code, len(error.splitlines())) == (2, 1)
    assert message in error
    assert not (tmp_path / "run").exists()


def test_mostly_unusable_images_stop_the_run_before_it_starts(run, tmp_path):
    manifest = write_phantoms(tmp_path / "phantoms", "lung-nodule", 2, 10, seed=0)
    for image in sorted(manifest.parent.glob("*/image/001.dcm"))[1:]:
        image.write_bytes(image.read_bytes()[:-50])
    code, error, _ = run("simulate", *SMALL, "--manifest", manifest, "--out", tmp_path / "run")
    assert code == 2
    assert "19 of 20 cases cannot be used. The first is row 3" in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("task", ["lung-ct", "breast-mri", "brain-mri"])
def test_each_task_goes_from_an_export_to_predictions(run, tmp_path, task):
    phantoms = write_phantoms(tmp_path / "export", task, 2, 3, seed=0)
    manifest, model = tmp_path / "manifest.csv", tmp_path / "run/model"
    labels = tmp_path / "labels.csv"
    lines = (f"{row['patient_id']},{row['label']}" for row in rows(phantoms))
    splits = ["train"] * 4 + ["test"] * 2
    labels.write_text(
        "\n".join(["MRN,Label,Split", *map(",".join, zip(lines, splits, strict=True))])
    )
    assert (
        run("index", phantoms.parent, "--task", task, "--labels", labels, "--out", manifest)[0] == 0
    )
    options = ["--task", task, "--manifest", manifest, *SMALL]
    assert run("prepare", *options, "--out", tmp_path / "prepared")[0] == 0
    assert [row["status"] for row in rows(tmp_path / "prepared/qc.csv")] == ["ok"] * 6
    options += ["--prepared", tmp_path / "prepared", "--sites", 2, "--rounds", 1]
    assert run("simulate", *options, "--out", model.parent)[0] == 0
    assert not (model.parent / "cache").exists()

    tested = {
        row["image"]: row["probability"] for row in rows(model.parent / "test_predictions.csv")
    }
    header, *cases = manifest.read_text().splitlines()
    manifest.write_text("\n".join([header, *cases[4:]]))
    assert (
        run("predict", "--model", model, "--manifest", manifest, "--out", labels, "--overwrite")[0]
        == 0
    )
    assert {row["image"]: row["probability"] for row in rows(labels)} == tested
    assert len(set(tested.values())) == 2


def test_a_medmnist_file_runs_with_its_own_splits(run, tmp_path):
    random, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 8), ("val", 2), ("test", 4)):  # synthetic, in MedMNIST's layout
        arrays[f"{split}_images"] = random.integers(0, 256, (count, 28, 28, 28), np.uint8)
        arrays[f"{split}_labels"] = (np.arange(count) % 2).astype(np.uint8)[:, None]
    file = tmp_path / "nodulemnist3d.npz"
    command = ["simulate", *SMALL, "--manifest", file, "--sites", 2, "--rounds", 1, "--out"]
    for wrong, message in (
        ({"val_labels": np.array([0, 2])}, "one label, 0 or 1"),
        ({"val_images": np.zeros((2, 28, 28), np.uint8)}, "images of (28, 28)"),
        ({"val_labels": np.array([print, print])}, "not a MedMNIST file"),
    ):
        np.savez_compressed(file, **arrays | wrong)
        assert message in run(*command, tmp_path / "run")[1]
    np.savez_compressed(file, **arrays)
    assert run(*command, tmp_path / "run")[0] == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["test_cases"], summary["privacy_unit"]) == (4, "image")


def test_an_earlier_run_is_never_overwritten(run, tmp_path):
    (tmp_path / "summary.json").write_text("earlier")
    code, error, _ = run("simulate", "--out", tmp_path)
    assert code == 2
    assert "already exists" in error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_the_wheel_holds_every_source_file(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packaged = {name for name in wheel.namelist() if name.endswith(".py")}
    folders = [ROOT / name for name in ("cli", "client", "common", "server")]
    assert packaged == {
        str(p.relative_to(folder)) for folder in folders for p in folder.rglob("*.py")
    }


@pytest.mark.parametrize(
    "module", ["oncofed.hospital", "oncofed.status", "oncofed_client.site.recovery"]
)
def test_housekeeping_commands_start_without_torch_or_flower(module):
    program = f"import sys; sys.modules.update(torch=None, flwr=None); import {module}"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
