"""MONAI's own tools accept an exported bundle. The model and the images are synthetic."""

import zipfile
from pathlib import Path

import monai.bundle
import numpy as np
import pytest
import torch

import oncofed
from oncofed.export.run import export_model
from oncofed.simulation.phantoms.cohort import write_phantoms
from stand_ins import write_random_model


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    model = write_random_model(directory / "model", "lung-nodule", input_size=(16, 16, 8))
    export_model(model, directory / "handover")
    return directory / "handover"


@pytest.fixture(scope="module")
def cases(export_directory):
    """Return the inputs that the export alone prepares, and the original model's probabilities."""
    manifest = write_phantoms(export_directory.with_name("phantoms"), "lung-nodule", 1, 3, seed=0)
    predictions = oncofed.predict(export_directory.with_name("model"), manifest)
    probabilities = [prediction.probability for prediction in predictions]
    assert np.ptp(probabilities) > 1e-3
    return oncofed.load_model(export_directory).inputs(manifest), probabilities


def get_bundle_options(export_directory):
    root = export_directory / "bundle"
    return {"config_file": str(root / "configs/inference.json"), "bundle_root": str(root)}


def test_the_workflow_has_each_required_property_and_runs(export_directory, cases, tmp_path):
    inputs, expected = cases
    np.save(tmp_path / "images.npy", inputs)
    workflow = monai.bundle.create_workflow(
        workflow_type="inference",
        dataset_dir=str(tmp_path),
        output=str(tmp_path / "output.npy"),
        **get_bundle_options(export_directory),
    )
    assert workflow.check_properties() == []
    workflow.run()
    assert np.load(tmp_path / "output.npy")[:, 0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("use_trace", [False, True])
def test_ckpt_export_gives_the_models_probabilities(export_directory, cases, tmp_path, use_trace):
    inputs, expected = cases
    file = str(tmp_path / "model.ts")
    options = get_bundle_options(export_directory)
    monai.bundle.ckpt_export(filepath=file, use_trace=use_trace, **options)
    probabilities = torch.jit.load(file)(torch.from_numpy(inputs))
    assert probabilities[:, 0].tolist() == pytest.approx(expected, abs=1e-4)


def test_the_torchscript_file_holds_no_source_path(export_directory):
    with zipfile.ZipFile(export_directory / "bundle/models/model.ts") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert bytes(Path(oncofed.__file__).parent) not in content
