"""The options of `oncofed simulate`, checked before anything slow is imported or written."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oncofed.changes import parse_changes
from oncofed.outputs import require_writable
from oncofed_client.table import column_name
from oncofed_common.errors import InputError
from oncofed_common.settings import Settings
from oncofed_common.storage import require_unused
from oncofed_common.study import MAX_SITES
from oncofed_common.tasks import find_task, resolve_settings

DEFAULT_SITES = 5
DEFAULT_PHANTOMS = 60
DEALS = ("even", "skew", "paper")
PHANTOM_RANGE = range(4, 20_001)


@dataclass(frozen=True)
class Data:
    """Where the cases come from, and how they are dealt and prepared."""

    manifest: Path | None  # None for phantoms
    sites: int | None
    split_by: str | None
    phantoms: int | None
    prepared: Path | None
    nnunet: Path | None
    small_site: float | None = None  # the share of its training patients that the last site keeps
    degrade_site: bool = False
    deal: str = "even"
    evaluation_site: bool = False  # the last one

    def __post_init__(self) -> None:
        if self.sites is not None and not 2 <= self.sites <= MAX_SITES:
            raise InputError(f"--sites {self.sites} is refused. Choose from 2 to {MAX_SITES}.")
        if self.phantoms is not None and self.phantoms not in PHANTOM_RANGE:
            raise InputError(
                f"--phantoms {self.phantoms} is refused. Choose from 4 to {PHANTOM_RANGE[-1]}."
            )
        if self.small_site is not None and not 0 < self.small_site <= 1:
            raise InputError(
                f"--small-site {self.small_site} is refused. Give a share, such as 0.25."
            )
        if self.deal not in DEALS:
            raise InputError(f"--deal {self.deal} is refused. Choose from: {', '.join(DEALS)}.")
        if self.deal != "even" and self.split_by:
            raise InputError("--deal and --split-by each make the sites. Drop one of them.")
        if self.deal == "paper" and self.sites not in (None, DEFAULT_SITES):
            raise InputError("--deal paper makes the paper's five sites. Drop --sites.")
        if self.manifest and self.phantoms:
            raise InputError("--manifest and --phantoms each give the data. Drop one of them.")
        if self.split_by and not self.manifest:
            raise InputError("--split-by names a manifest's column. Add --manifest, or drop it.")

    @property
    def site_column(self) -> str | None:
        is_own = self.manifest or self.deal != "even"
        return column_name(self.split_by or "") if is_own else "site"

    @property
    def is_medmnist(self) -> bool:
        return self.manifest is not None and self.manifest.suffix.lower() == ".npz"


@dataclass(frozen=True)
class Options:
    task: str
    settings: Settings
    data: Data
    seed: int
    out: Path


def simulation_options(
    *,
    task: str,
    data: Data,
    rounds: int | None,
    preset: str | None,
    changes: Sequence[str],
    seed: int,
    out: Path | None,
    is_resumed: bool = False,
) -> Options:
    all_changes = [*changes, *([] if rounds is None else [f"rounds={rounds}"])]
    settings = resolve_settings(task, preset, parse_changes(all_changes))
    out = out or Path("runs", time.strftime("%Y%m%d-%H%M%S"))
    if not is_resumed:
        require_unused(out)
    require_writable(out)
    if data.is_medmnist and task != "lung-nodule":
        raise InputError("MedMNIST's images are small crops. Use --task lung-nodule for them.")
    if data.degrade_site and not find_task(task).is_pathology:
        raise InputError("--degrade-site recompresses slides and patches. Use it with lymph-node.")
    if not data.split_by:
        require_threshold(settings, data.sites or DEFAULT_SITES)
    return Options(task, settings, data, seed, out)


def require_threshold(settings: Settings, sites: int) -> None:
    try:
        settings.threshold_for(sites)
    except ValueError as error:
        raise InputError(f"Settings: {error}.") from None
