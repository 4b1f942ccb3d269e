"""The Python API. Each function imports what it needs, so that `import oncofed` is quick."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from oncofed_common.errors import InputError

if TYPE_CHECKING:
    from oncofed.simulation.summary import Summary
    from oncofed_client.prediction import Prediction, Predictor
    from oncofed_common.arrays import Floats
    from oncofed_common.models.folder import ModelDescription


@dataclass(frozen=True)
class Run:
    folder: Path
    summary: Summary

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def report(self) -> Path:
        return self.folder / "report.html"


@dataclass(frozen=True)
class Model:
    predictor: Predictor

    @property
    def description(self) -> ModelDescription:
        return self.predictor.description

    def inputs(self, manifest: str | Path) -> Floats:
        """A manifest's scans or patches, prepared as one batch for an exported model."""
        from oncofed.predicting import read_unlabelled

        return self.predictor.inputs(read_unlabelled(Path(manifest), self.description.task))


def simulate(
    out: str | Path,
    *,
    task: str = "lung-nodule",
    manifest: str | Path | None = None,
    sites: int | None = None,
    split_by: str | None = None,
    phantoms: int | None = None,
    preset: str | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    quiet: bool = False,
) -> Run:
    """As `oncofed simulate`. With no manifest it makes synthetic phantoms."""
    started = time.monotonic()
    from oncofed.simulation.options import Data, simulation_options
    from oncofed.simulation.run import run_simulation
    from oncofed.simulation.setup import set_up
    from oncofed.terminal import plain_console

    if not 0 <= seed <= 2**32:
        raise InputError(f"seed = {seed} is refused. Choose from 0 to {2**32}.")
    options = simulation_options(
        task=task,
        data=Data(Path(manifest) if manifest else None, sites, split_by, phantoms, None, None),
        rounds=None,
        preset=preset,
        changes=[f"{name}={value}" for name, value in (settings or {}).items()],
        seed=seed,
        out=Path(out),
    )
    console = plain_console()
    console.quiet = quiet
    return Run(options.out, run_simulation(console, set_up(console, options), options, started))


def load_model(folder: str | Path) -> Model:
    """From the model/ folder of a finished run."""
    from oncofed_client.prediction import Predictor

    return Model(Predictor(Path(folder)))


def predict(
    model: Model | str | Path, manifest: str | Path, *, heat_maps: str | Path | None = None
) -> list[Prediction]:
    """One for each row, in order. Slides' heat maps are written if a new folder is given.

    The operating threshold is the model's `description.threshold`. For a whole slide it is
    `description.slide_threshold`, unless that is None.
    """
    from oncofed.batch import Batch
    from oncofed.predicting import read_unlabelled
    from oncofed.terminal import plain_console
    from oncofed_common.storage import require_unused

    predictor = (model if isinstance(model, Model) else load_model(model)).predictor
    entries = read_unlabelled(Path(manifest), predictor.description.task)
    if pictures := Path(heat_maps) if heat_maps else None:
        require_unused(pictures)
    return Batch(predictor.description, entries).predict(plain_console(), predictor, pictures)
