"""The options of `oncofed compare`, checked before anything slow is imported or written."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from oncofed.comparison.methods import PARTS
from oncofed_common.documents import Document, Record
from oncofed_common.errors import InputError
from oncofed_common.settings import Settings
from oncofed_common.tasks import resolve_settings

DEFAULT_FOLDS = 5


class Design(Record):
    folds: int | None  # None leaves it to the manifest
    repeats: int
    parts: tuple[str, ...]
    rates: tuple[float, ...] = Field(min_length=1, max_length=20)
    flipped_share: float = Field(ge=0, le=1)


class Plan(Document):
    """What a comparison's stored runs rest on. It may be resumed with more rows or repeats."""

    format_version = 2

    task: str
    settings: Settings
    seed: int
    folds: int | None
    flipped_share: float
    sites: str  # how they are made
    manifest: str  # its hash
    initial_model: str

    def require_same_as(self, file: Path) -> None:
        earlier = self.load(file) if file.exists() else self
        for name in (name for name, value in self if value != getattr(earlier, name)):
            advice = "Repeat its command to resume it, or choose a new --out."
            if name == "settings":  # the defaults may have changed since it was stored
                options = shlex.join(earlier.list_set_options())
                advice = "Choose a new --out, or resume it without --preset and --rounds, and with "
                advice += f"exactly these --set options: {options}" if options else "no --set."
            raise InputError(
                f"{file.parent} holds a comparison that differs in its {name.replace('_', ' ')}. "
                + advice
            )

    def list_set_options(self) -> list[str]:
        """Return the command-line arguments that turn the task's defaults into `settings`."""
        changes: dict[str, object] = {}
        if self.settings.trainable != resolve_settings(self.task, None, {}).trainable:
            changes["trainable"] = self.settings.trainable  # it changes other defaults
        defaults = resolve_settings(self.task, None, changes)
        changes |= {
            name: value for name, value in self.settings if value != getattr(defaults, name)
        }
        arguments = []
        for name, value in changes.items():
            text = ",".join(map(str, value)) if isinstance(value, tuple) else value
            arguments += ["--set", f"{name}={text}"]
        return arguments


def design_of(
    folds: int | None, repeats: int, only: Sequence[str], rates: str, flip: float
) -> Design:
    parts = [part for text in only for part in re.findall(r"\w+", text.casefold())]
    for part in set(parts) - {*PARTS, "federated"}:
        raise InputError(f"--only {part} is refused. Choose from: federated, {', '.join(PARTS)}.")
    values = {"folds": folds, "repeats": repeats, "parts": parts or PARTS, "flipped_share": flip}
    design = Design.checked(values | {"rates": re.findall(r"[^\s,;]+", rates)}, "Options")
    if not all(1e-3 <= rate <= 1e3 for rate in design.rates):
        raise InputError(f"--rates {rates} is refused. Give factors such as 0.3,1,3.")
    return design


def runs_folder(out: Path) -> Path:
    return out / "trainings"
