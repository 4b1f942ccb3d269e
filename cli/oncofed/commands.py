"""The commands and their options. Each imports what it needs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from oncofed import evidence_commands, simulation_commands, site_commands, study_commands
from oncofed.options import (
    TASKS,
    Changes,
    Listen,
    Manifest,
    Model,
    NnUnet,
    Overwrite,
    Preset,
    ServerArgument,
    Supervised,
    Workers,
)
from oncofed.service import run_as_service
from oncofed_common.errors import InputError

app = Typer(
    help="Train one cancer-diagnosis model across hospitals, while no image leaves any of them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(simulation_commands.app)
app.add_typer(evidence_commands.app)
app.add_typer(site_commands.app, name="site")
app.add_typer(study_commands.app, name="study")


@app.command()
def index(
    folder: Annotated[Path, Argument(help="A folder exported from the PACS.")],
    task: Annotated[str | None, Option(help=f"{TASKS}  [default: any CT or MR volume]")] = None,
    labels: Annotated[
        Path | None,
        Option(help="CSV or xlsx with a label and an accession number, study UID or patient id."),
    ] = None,
    label_column: Annotated[str | None, Option(help="[default: label or diagnosis]")] = None,
    date_column: Annotated[
        str | None,
        Option(help="The study date in --labels, or 'none'.  [default: study_date, date, ...]"),
    ] = None,
    date_order: Annotated[
        str | None, Option(help="dmy, mdy or ymd, for dates such as 03/04/2019.")
    ] = None,
    series: Annotated[
        list[str] | None,
        Option(
            metavar="[SEQUENCE=]TEXT",
            help="Take series whose description has this text. '^TEXT$' matches all of it; "
            "'TEXT[phase 2]' selects a phase.",
        ),
    ] = None,
    prefer: Annotated[
        list[str] | None, Option(help="'thinnest' slices; the 'earliest' or 'latest' study.")
    ] = None,
    out: Annotated[Path, Option(help="The manifest to write.")] = Path("manifest.csv"),
    overwrite: Overwrite = False,
) -> None:
    """List the series in an export, and draft its manifest."""
    from oncofed.index import index_export
    from oncofed_client.export.label_sheet import LabelSheet
    from oncofed_client.export.rule import Rule
    from oncofed_common.tasks import find_task

    if task and find_task(task).is_pathology:
        raise InputError("index is for CT and MRI. List slides or patches in a manifest yourself.")
    rule = Rule.of(find_task(task) if task else None, series or [], prefer or [])
    sheet = LabelSheet(labels, label_column, date_column, date_order) if labels else None
    index_export(folder, out, rule, sheet=sheet, overwrite=overwrite)


@app.command()
def prepare(
    task: Annotated[str, Option(help=TASKS)],
    manifest: Manifest,
    out: Annotated[Path, Option(help="For the cache and the report. Run again to resume.")],
    preset: Preset = None,
    changes: Changes = None,
    nnunet: NnUnet = None,
    workers: Workers = None,
    save_masks: Annotated[
        bool, Option("--save-masks", help="Also write each mask as NIfTI; qc.csv names the files.")
    ] = False,
) -> None:
    """Check and preprocess every case; write qc.csv and qc.html."""
    from oncofed.changes import parse_changes
    from oncofed.prepare import prepare_manifest
    from oncofed_common.tasks import resolve_settings

    settings = resolve_settings(task, preset, parse_changes(changes or []))
    prepare_manifest(
        task, settings, manifest, out, nnunet=nnunet, workers=workers, save_masks=save_masks
    )


@app.command()
def convert(
    source: Annotated[
        str, Argument(help="A scan or a mask. PATH#ID picks a series, a phase or a segment.")
    ],
    out: Annotated[Path, Argument(help="The .nii or .nii.gz file to write.")],
    reference: Annotated[
        str | None, Option(help="The scan on whose voxels the source, a mask, is written.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one series or mask as NIfTI, with its values and geometry."""
    from oncofed.convert import convert_series

    convert_series(source, out, reference=reference, overwrite=overwrite)


@app.command()
def predict(
    model: Model,
    manifest: Annotated[Path, Option(help="CSV or xlsx with an image column.")],
    out: Annotated[Path, Option(help="The CSV to write: image, probability, status.")],
    overwrite: Overwrite = False,
    explain: Annotated[
        bool, Option("--explain", help="Also draw where each CT or MRI's score comes from.")
    ] = False,
    nnunet: NnUnet = None,
    workers: Workers = None,
) -> None:
    """Score new cases, one row per manifest row."""
    from oncofed.predicting import predict_manifest

    predict_manifest(
        model, manifest, out, overwrite=overwrite, explain=explain, nnunet=nnunet, workers=workers
    )


@app.command()
def phantoms(
    out: Annotated[Path, Argument(help="A new folder.")],
    task: Annotated[str, Option(help=TASKS)] = "lung-nodule",
    patients: Annotated[int, Option(min=1, max=20_000)] = 60,
    seed: Annotated[int, Option(min=0, max=2**32, help="Fixes the patients and scanner.")] = 0,
) -> None:
    """Write one hospital's synthetic patients as DICOM, with their manifest."""
    from oncofed.outputs import require_writable
    from oncofed_common.storage import require_unused
    from oncofed_common.tasks import find_task

    find_task(task)
    require_unused(out)
    require_writable(out)
    from oncofed.simulation.phantoms.cohort import write_phantoms

    print(f"Wrote {write_phantoms(out, task, 1, patients, seed)}. All of it is synthetic.")


@app.command()
def server(
    folder: ServerArgument,
    listen: Listen = None,
    linger: Annotated[
        int, Option(min=0, metavar="SECONDS", help="At the end, wait this long for absent sites.")
    ] = 86_400,
    supervised: Supervised = False,
) -> None:
    """Run a study's server, or resume it."""
    run_as_service(supervised)
    from oncofed.report import rebuild_report
    from oncofed_server.process import run_server

    run_server(folder, listen, linger)
    rebuild_report(folder)
