"""The commands that report on a finished model and hand it over."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from oncofed.options import Manifest, Model, NnUnet, Prepared

app = Typer()
NewFolder = Annotated[Path, Option(help="A new folder.")]


@app.command()
def report(
    folder: Annotated[Path, Argument(help="Of a finished simulation, study or site.")],
) -> None:
    """Write report.html again, with its numbers as JSON and CSV."""
    from oncofed.report import rebuild_report

    print(f"Wrote {rebuild_report(folder)}")


@app.command()
def evaluate(
    model: Model,
    manifest: Manifest,
    out: NewFolder,
    by: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Also by subgroup, such as sex or age.")
    ] = None,
    tests_only: Annotated[
        bool, Option("--test-only", help="Only the rows whose split is test.")
    ] = False,
    prepared: Prepared = None,
    nnunet: NnUnet = None,
) -> None:
    """Report on any model with labelled cases."""
    from oncofed.evaluate import evaluate

    evaluate(
        model, manifest, out, by=by or [], tests_only=tests_only, prepared=prepared, nnunet=nnunet
    )


@app.command()
def export(model: Model, out: NewFolder) -> None:
    """Write a model as ONNX and as a MONAI bundle, check both, and add a model card."""
    from oncofed.export.run import export_model

    export_model(model, out)
