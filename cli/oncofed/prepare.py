"""`oncofed prepare`, which `simulate` also runs first."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console

from oncofed.outputs import require_writable
from oncofed.terminal import plain_console, printable, progress_bar
from oncofed_client.findings import STAYS_IN_HOSPITAL
from oncofed_client.manifest import Case, read_manifest
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import SAME_SCAN, PreparedCase, prepare_cases
from oncofed_client.preparation.mask_export import export_masks
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.preparation.report import tally, write_report
from oncofed_common.errors import InputError
from oncofed_common.settings import Settings
from oncofed_common.storage import exclusive_use
from oncofed_common.tasks import find_task

CACHE = "cache"
MASKS = "masks"


def prepare_manifest(
    task: str,
    settings: Settings,
    manifest: Path,
    out: Path,
    *,
    nnunet: Path | None,
    workers: int | None,
    save_masks: bool,
) -> None:
    if save_masks and find_task(task).is_pathology:
        raise InputError(f"--save-masks is for CT and MRI, and {task} takes slides. Drop it.")
    cases = read_manifest(manifest, find_task(task))
    recipe = Recipe.of(find_task(task), settings.architecture, nnunet)
    require_writable(out)
    cache = VolumeCache(out / CACHE)
    if not cache.folder.is_dir() and ((out / "qc.csv").exists() or (out / "qc.html").exists()):
        raise InputError(f"{out} holds a quality report that is not its own. Choose another.")
    cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    console = plain_console()
    with exclusive_use(out):
        prepared = prepare_with_progress(console, cases, recipe, cache, workers)
        mask_paths = None
        if save_masks:
            with progress_bar(console, "Writing masks") as advance:
                mask_paths = export_masks(
                    prepared, cache, out / MASKS, workers=workers, advance=advance
                )
        report(console, out, task, prepared, cache, mask_paths)
    console.print(f"{STAYS_IN_HOSPITAL}: everything in {out}.")


def existing_cache(prepared: Path) -> VolumeCache:
    if not (prepared / CACHE).is_dir():
        raise InputError(f"--prepared {prepared} has no cache. Give the --out of oncofed prepare.")
    return VolumeCache(prepared / CACHE)


def prepare_with_progress(
    console: Console, cases: Sequence[Case], recipe: Recipe, cache: VolumeCache, workers: int | None
) -> list[PreparedCase]:
    with progress_bar(console, "Preparing") as advance:
        return prepare_cases(
            cases, recipe, cache, workers=workers, advance=lambda: advance(1, len(cases))
        )


def report(
    console: Console,
    out: Path,
    task: str,
    prepared: Sequence[PreparedCase],
    cache: VolumeCache,
    mask_paths: Mapping[str, Path] | None = None,
) -> None:
    write_report(out, task, prepared, cache, mask_paths)
    counts = ", ".join(f"{n} {name}" for name, n in reversed(tally(prepared).items()) if n)
    console.print(f"Quality control: {counts}. See {out / 'qc.html'}")
    if left_out := [own for own in prepared if not own.is_used]:
        console.print(printable(f"The first left out is {describe(left_out[0])}"))
    if shared := sum(any(f.kind == SAME_SCAN for f in own.findings) for own in prepared):
        console.print(
            f"{shared} rows share a scan with another patient_id. One person under two ids would "
            "spend two privacy budgets, so correct the manifest before training."
        )


def describe(prepared: PreparedCase) -> str:
    return f"row {prepared.case.row.number}, '{prepared.case.name}': {prepared.reason}"
