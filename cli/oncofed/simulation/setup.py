"""Everything before the first process starts. It spends no budget, and a failure leaves nothing."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from oncofed.simulation.cases import cache_of, deal_cases, prepare_sites, read_cases
from oncofed.simulation.options import Options
from oncofed.simulation.provisioning import Federation, provision
from oncofed_common.errors import InputError

_OWN_FOLDERS = ("phantoms", "medmnist", "cache", "sites", "ledgers", "server", "logs")


def set_up(console: Console, options: Options) -> Federation:
    cache = cache_of(options)
    with _new_run_folder(options.out):
        with console.status("Gathering the cases"):
            partition = deal_cases(options, read_cases(options))
            from oncofed_common.models.pretrained import initial_model  # slow to import

            initial = initial_model(options.settings, options.seed)
        cases = prepare_sites(console, options, partition, cache)
        with console.status("Setting up the sites"):
            evaluators = list(cases)[-1:] * options.data.evaluation_site
            return provision(
                options.out,
                options.task,
                options.settings,
                initial,
                cases,
                cache,
                evaluators=evaluators,
            )


@contextmanager
def _new_run_folder(out: Path) -> Iterator[None]:
    """Emptied again on failure, so that the corrected command can use the same name."""
    existed = out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        (out / "logs").mkdir()
    except FileExistsError:
        raise InputError(f"Another run has just taken {out}. Choose a new folder.") from None
    try:
        yield
    except BaseException:
        for name in _OWN_FOLDERS:
            shutil.rmtree(out / name, ignore_errors=True)
        for report in out.glob("qc.*"):
            report.unlink()
        if not existed and not any(out.iterdir()):
            out.rmdir()
        raise
