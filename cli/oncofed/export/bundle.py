"""A MONAI bundle."""

import io
import json
import logging
import warnings
import zipfile
from importlib.metadata import version
from pathlib import Path

import monai.bundle
import torch
from monai.data import save_net_with_metadata
from torch import Tensor

from oncofed.export.evaluator import Evaluator
from oncofed.export.portable import INPUT, Portable, get_extra_channels, input_shape
from oncofed_common.models.folder import ModelDescription
from oncofed_common.tasks import find_task

_SCHEMA = (
    "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/"
    "meta_schema_20240725.json"
)


def write_bundle(network: Portable, description: ModelDescription, card: str, folder: Path) -> None:
    for part in ("configs", "models", "docs"):
        (folder / part).mkdir(parents=True)
    metadata = _metadata(description)
    for name, content in (("metadata", metadata), ("inference", _inference(description))):
        (folder / f"configs/{name}.json").write_text(json.dumps(content, indent=2) + "\n")
    torch.save(network.state_dict(), folder / "models/model.pt")
    _write_torchscript(network, metadata, folder / "models/model.ts")
    (folder / "docs/README.md").write_text(card, encoding="utf-8")
    (folder / "LICENSE").write_text(
        "For research use only. The study's owners set all other terms.\n"
    )


def _write_torchscript(network: Portable, metadata: dict[str, object], file: Path) -> None:
    """Write the traced network without its debug records, which hold this machine's paths."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        save_net_with_metadata(network.trace_forward(), buffer, meta_values=metadata)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))


def run_bundle(folder: Path, images: Tensor, *, as_script: bool) -> Tensor:
    for name in ("monai.bundle.scripts", "monai.bundle.workflows", "monai.networks.utils"):
        logging.getLogger(name).disabled = True  # they narrate each step
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        loaded = monai.bundle.load(
            folder.name,
            bundle_dir=folder.parent,
            workflow_type="inference",
            load_ts_module=as_script,
            device="cpu",
        )
        probabilities: Tensor = (loaded[0] if as_script else loaded)(images)
    return probabilities


def _inference(description: ModelDescription) -> dict[str, object]:
    return {
        "imports": ["$import numpy", "$import os"],
        "bundle_root": ".",
        "device": "cpu",
        "dataset_dir": ".",
        "images": "images.npy",
        "output": "probabilities.npy",
        "network_def": {
            "_target_": f"{Portable.__module__}.{Portable.__name__}",
            "architecture": description.architecture.model_dump(mode="json"),
        },
        "weights": "$torch.load(@bundle_root + '/models/model.pt', weights_only=True)",
        "dataset": {
            "_target_": "Dataset",
            "data": "$list(numpy.load(os.path.join(@dataset_dir, @images)))",
        },
        "inferer": {"_target_": "SimpleInferer"},
        "evaluator": {
            "_target_": f"{Evaluator.__module__}.{Evaluator.__name__}",
            **{name: f"@{name}" for name in ("inferer", "dataset", "device", "output")},
            "network": "@network_def",
        },
        "run": ["$@network_def.load_state_dict(@weights)", "$@evaluator.run()"],
    }


def _metadata(description: ModelDescription) -> dict[str, object]:
    channels, *size = input_shape(description.architecture)
    task = find_task(description.task)
    names = ("red", "green", "blue") if task.is_pathology else task.sequences
    names += get_extra_channels(description.architecture)
    shared = {"dtype": "float32", "is_patch_data": task.is_pathology}
    image = {
        "type": "image",
        "format": "magnitude",
        "modality": task.modality,
        "num_channels": channels,
        "spatial_shape": size,
        "value_range": [0, 1] if task.is_pathology else [],
        "channel_def": dict(enumerate(names)),
    }
    probability = {
        "type": "probabilities",
        "format": "classification",
        "num_channels": 1,
        "spatial_shape": [],
        "value_range": [0, 1],
        "channel_def": {0: description.positive_label},
    }
    return {
        "schema": _SCHEMA,
        "version": f"0.0.{description.version}",
        "monai_version": version("monai"),
        "pytorch_version": version("torch"),
        "numpy_version": version("numpy"),
        "required_packages_version": {"oncofed": version("oncofed")},
        "task": f"Classification for {description.task}",
        "description": "A federated model. See docs/README.md.",
        "authors": f"The sites of study {description.study}",
        "copyright": "The study's owners",
        "intended_use": "Research use only. It is not a medical device.",
        "network_data_format": {
            "inputs": {INPUT: image | shared},
            "outputs": {"pred": probability | shared},
        },
    }
