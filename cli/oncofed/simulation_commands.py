"""The commands that hold every site's data on this machine."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from oncofed.options import TASKS, Changes, NnUnet, Prepared, Preset

app = Typer()
Task = Annotated[str, Option(help=TASKS)]
Cases = Annotated[
    Path | None, Option(help="CSV, xlsx or a MedMNIST 3D file.  [default: synthetic phantoms]")
]
Sites = Annotated[int | None, Option(help="Number of sites.  [default: 5]")]
SplitBy = Annotated[
    str | None, Option(metavar="COLUMN", help="One site per value of this manifest column.")
]
Deal = Annotated[
    str, Option(help="'even'; 'skew' by label; or 'paper', its five sizes and prevalences.")
]
Phantoms = Annotated[
    int | None, Option(metavar="PER_SITE", help="Synthetic patients per site.  [default: 60]")
]
SmallSite = Annotated[
    float | None,
    Option(metavar="SHARE", help="The last site keeps this share of its training patients."),
]
DegradeSite = Annotated[
    bool, Option("--degrade-site", help="The last site's patches get JPEG quality 6 to 9.")
]
Rounds = Annotated[int | None, Option(help="Rounds of training.")]
Seed = Annotated[
    int, Option(min=0, max=2**32, help="Fixes phantoms, sites and splits; never the noise.")
]


@app.command()
def simulate(
    task: Task = "lung-nodule",
    manifest: Cases = None,
    sites: Sites = None,
    split_by: SplitBy = None,
    deal: Deal = "even",
    phantoms: Phantoms = None,
    small_site: SmallSite = None,
    degrade_site: DegradeSite = False,
    evaluation_site: Annotated[
        bool, Option("--evaluation-site", help="The last site only tests the model.")
    ] = False,
    rounds: Rounds = None,
    preset: Preset = None,
    changes: Changes = None,
    prepared: Prepared = None,
    nnunet: NnUnet = None,
    seed: Seed = 0,
    out: Annotated[Path | None, Option(help="A new folder.  [default: runs/DATE-TIME]")] = None,
) -> None:
    """Run the server and every site on this machine, with all protections on."""
    started = time.monotonic()
    from oncofed.simulation.options import Data, simulation_options

    last_site = (small_site, degrade_site, deal.casefold(), evaluation_site)
    options = simulation_options(
        task=task,
        data=Data(manifest, sites, split_by, phantoms, prepared, nnunet, *last_site),
        rounds=rounds,
        preset=preset,
        changes=changes or [],
        seed=seed,
        out=out,
    )
    from oncofed.simulation.setup import set_up
    from oncofed.terminal import plain_console

    console = plain_console()
    federation = set_up(console, options)
    from oncofed.simulation.run import run_simulation

    run_simulation(console, federation, options, started)


@app.command()
def compare(
    task: Task = "lung-nodule",
    manifest: Cases = None,
    sites: Sites = None,
    split_by: SplitBy = None,
    deal: Deal = "even",
    phantoms: Phantoms = None,
    small_site: SmallSite = None,
    degrade_site: DegradeSite = False,
    flip_labels: Annotated[
        float, Option(metavar="SHARE", help="The last site has this share of wrong labels.")
    ] = 0,
    folds: Annotated[
        int | None,
        Option(min=1, max=100, help="[default: 5, or 1 if the manifest marks test patients]"),
    ] = None,
    repeats: Annotated[int, Option(min=1, max=100, help="Each with the next seed.")] = 3,
    only: Annotated[
        list[str] | None,
        Option(help="Of: federated, pooled, local, transfer, epsilon, compression, weighting."),
    ] = None,
    rates: Annotated[
        str, Option(help="Rows that are not private try the learning rate times each of these.")
    ] = "0.03,0.1,0.3,1,3",
    rounds: Rounds = None,
    preset: Preset = None,
    changes: Changes = None,
    prepared: Prepared = None,
    nnunet: NnUnet = None,
    seed: Seed = 0,
    out: Annotated[
        Path | None, Option(help="A new folder, or one to resume.  [default: runs/DATE-TIME]")
    ] = None,
) -> None:
    """Cross-validate the federation against pooled, local and sequential training, and sweep ε."""
    from oncofed.comparison.plan import design_of, runs_folder
    from oncofed.simulation.options import Data, simulation_options

    design = design_of(folds, repeats, only or [], rates, flip_labels)
    last_site = (small_site, degrade_site, deal.casefold())
    options = simulation_options(
        task=task,
        data=Data(manifest, sites, split_by, phantoms, prepared, nnunet, *last_site),
        rounds=rounds,
        preset=preset,
        changes=changes or [],
        seed=seed,
        out=out,
        is_resumed=bool(out and runs_folder(out).is_dir()),
    )
    from oncofed.comparison.run import compare

    compare(options, design)


@app.command()
def audit(
    run: Annotated[Path, Argument(help="The folder of a finished simulation.")],
    references: Annotated[
        int, Option(min=2, max=64, help="Models that the calibrated attack trains.")
    ] = 8,
    victims: Annotated[int, Option(min=1, max=32, help="Images to reconstruct.")] = 4,
    canaries: Annotated[int, Option(min=1_000, max=1_000_000)] = 50_000,
) -> None:
    """Attack your own simulated run, and a control with privacy off; write audit.html."""
    from oncofed.audit.run import audit_run

    audit_run(run, references=references, victims=victims, canaries=canaries)
