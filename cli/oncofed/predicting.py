"""`oncofed predict`."""

from dataclasses import replace
from pathlib import Path

from oncofed.outputs import require_new_file
from oncofed.terminal import plain_console
from oncofed_client.findings import STAYS_IN_HOSPITAL
from oncofed_client.manifest import Entry, read_entries
from oncofed_client.preparation.workers import warm_up_workers
from oncofed_common.csv_files import write_table
from oncofed_common.errors import InputError
from oncofed_common.models.folder import load_description
from oncofed_common.storage import require_unused
from oncofed_common.tasks import find_task


def predict_manifest(
    model: Path,
    manifest: Path,
    out: Path,
    *,
    overwrite: bool,
    explain: bool,
    nnunet: Path | None,
    workers: int | None,
) -> None:
    description = load_description(model)
    is_pathology = find_task(description.task).is_pathology
    if explain and is_pathology:
        raise InputError("--explain is for CT and MRI. A slide always gets a heat map. Drop it.")
    entries = read_unlabelled(manifest, description.task)
    require_new_file(out, manifest, overwrite=overwrite)
    warm_up_workers()
    # Each import is slow. The workers read the first cases during the second.
    from oncofed.batch import Batch

    batch = Batch(description, entries, nnunet, workers)
    has_slides, pictures = bool(batch.slides), None
    if has_slides or explain:
        pictures = out.with_name(f"{out.stem}-{'heat-maps' if has_slides else 'saliency'}")
        if not overwrite:
            require_unused(pictures)
    from oncofed_client.prediction import Predictor

    console = plain_console()
    predictions = batch.predict(console, Predictor(model), pictures)
    scored = sum(prediction.probability is not None for prediction in predictions)
    if not scored:
        raise InputError(
            f"No case in {manifest} can be scored. The first, '{entries[0].name}', is "
            f"{predictions[0].status}. Image paths are relative to the manifest."
        )
    columns: dict[str, list[object]] = {
        "image": [entry.name for entry in entries],
        "probability": [p.probability for p in predictions],
        "status": [p.status for p in predictions],
    }
    if has_slides:
        columns["largest_lesion_mm"] = [p.largest_lesion_mm for p in predictions]
    if pictures:
        names: list[object] = [p.picture and p.picture.name for p in predictions]
        drawn = {p.picture.stem for p in predictions if p.picture}
        for file in (*pictures.glob("row-*.png"), *pictures.glob("row-*.geojson")):
            if file.stem not in drawn:  # of the run that this one overwrites
                file.unlink()
        columns["heat_map" if has_slides else "saliency"] = names
        console.print(f"The pictures{', and regions for QuPath,' * has_slides} are in {pictures}.")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_table(out, list(columns), zip(*columns.values(), strict=True))
    console.print(f"Scored {scored} of {len(entries)} cases into {out}. {STAYS_IN_HOSPITAL}.")
    if doubtful := sum(prediction.status != "ok" for prediction in predictions):
        console.print(f"Flagged or rejected: {doubtful}. The status column says why.")
    threshold = f"{description.threshold:.3g}"
    if has_slides and description.slide_threshold is not None:
        threshold = f"{description.slide_threshold:.3g} for slides, and {threshold} for patches"
    console.print(f"The operating threshold is {threshold}. For research use only.")
    if description.trained_on_synthetic_data:
        console.print("This model was trained on synthetic phantoms and says nothing of patients.")


def read_unlabelled(manifest: Path, task: str) -> list[Entry]:
    """A prediction never looks at a slide's outlines."""
    entries = read_entries(manifest, find_task(task))
    if not find_task(task).is_pathology:
        return entries
    return [replace(e, source=replace(e.source, annotation=None, mask=None)) for e in entries]
