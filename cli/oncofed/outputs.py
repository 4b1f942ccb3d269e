"""Checks on where a command is asked to write."""

import os
from pathlib import Path

from oncofed_common.errors import InputError


def require_writable(out: Path) -> None:
    parent = next(folder for folder in (out, *out.parents) if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{out} is refused: {parent} is not a writable folder. Choose another.")


def require_metrics_file(out: Path) -> None:
    """It is replaced every few seconds, so it must not be mistaken for another file."""
    if out.suffix != ".prom" or out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--metrics {out} is refused. Name a .prom file in an existing folder.")
    require_writable(out.parent)


def require_new_file(out: Path, source: Path | None, *, overwrite: bool | None) -> None:
    """`overwrite` is None for a command that has no such option."""
    is_source = source and source.exists() and out.exists() and out.samefile(source)
    if is_source or (out.exists() and not out.is_file()):
        raise InputError(f"{out} is a folder, a device or the input. Name a new file.")
    if out.exists() and out.stat().st_size and not overwrite:
        option = "" if overwrite is None else ", or add --overwrite"
        raise InputError(f"{out} already exists. Choose another name{option}.")
    require_writable(out.parent)
