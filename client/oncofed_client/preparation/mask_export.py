"""The NIfTI files of `prepare --save-masks`, written from the cache."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from oncofed_client.findings import UnusableImageError
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import PreparedCase
from oncofed_client.preparation.workers import in_workers
from oncofed_client.radiology.volume_files import write_nifti
from oncofed_common.errors import InputError

_NAME_LENGTH = 16  # hexadecimal digits of the cache key


def export_masks(
    prepared: Sequence[PreparedCase],
    cache: VolumeCache,
    output_directory: Path,
    *,
    workers: int | None,
    advance: Callable[[int, int], None],
) -> dict[str, Path]:
    """Write each case's mask, and return the absolute paths by cache key.

    A file is named after its key, so reordering the manifest never gives a path to another
    patient. An existing file is kept, since the user may have corrected it.
    """
    output_directory.mkdir(mode=0o700, exist_ok=True)
    row_numbers = {own.key: own.case.row.number for own in prepared if own.key}
    export = partial(_export_mask, cache, output_directory.absolute())
    paths = {}
    for key, result in zip(row_numbers, in_workers(export, row_numbers, workers), strict=True):
        if isinstance(result, UnusableImageError):
            raise InputError(
                f"The mask of row {row_numbers[key]} cannot be written: {result}. "
                "Run the command again with --workers 1."
            )
        if result:
            paths[key] = result
        advance(1, len(row_numbers))
    return paths


def _export_mask(cache: VolumeCache, output_directory: Path, key: str) -> Path | None:
    path = output_directory / f"{key[:_NAME_LENGTH]}.nii.gz"
    if not path.exists():
        if (stored := cache.load_mask(key)) is None:
            return None
        write_nifti(stored.resample_to_reference(), path)
    return path
