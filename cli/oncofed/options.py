"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

TASKS = "lung-nodule, lung-ct, breast-mri, brain-mri or lymph-node."
ServerArgument = Annotated[Path, Argument(help="The coordinator's folder for the study.")]
Supervised = Annotated[bool, Option("--exit-with-stdin", hidden=True)]
Manifest = Annotated[Path, Option(help="CSV or xlsx with image, patient_id and label.")]
Prepared = Annotated[
    Path | None, Option(metavar="DIR", help="Use the cache that `oncofed prepare` made here.")
]
Preset = Annotated[
    str | None, Option(help="'paper' for the paper's settings; 'pilot' for 3 rounds at ε=1.")
]
Changes = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change any study setting.")
]
NnUnet = Annotated[
    Path | None, Option(metavar="DIR", help="An nnU-Net model folder that segments the organ.")
]
Workers = Annotated[
    int | None, Option(min=1, max=256, help="Cases at a time.  [default: one per core, up to 8]")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing file.")]
Listen = Annotated[
    str | None, Option(metavar="ADDRESS", help="Such as 0.0.0.0.  [default: the study's host]")
]
Model = Annotated[Path, Option(help="The model/ folder of a finished run.")]
