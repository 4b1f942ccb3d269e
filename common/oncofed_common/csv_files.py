"""Writing CSV files in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from oncofed_common.storage import write_atomically

SHARING_COLUMN = "may_leave_hospital"
# Where semicolons separate, a spreadsheet also starts a cell after one.
_CELL_START = r"(?:^|(?<=;))"
# Leading apostrophes are escaped too, so that `unquoted` is the exact inverse.
_FORMULA = r"(?='*\s*[=+\-@])"


def write_table(
    path: Path,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    may_leave: bool | None = None,
) -> None:
    """`may_leave` adds a column that says whether the file may leave the hospital."""
    if may_leave is not None:
        header = (*header, SHARING_COLUMN)
        rows = ((*row, "yes" if may_leave else "no") for row in rows)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, row) for row in (header, *rows))
    write_atomically(path, text.getvalue().encode(errors="replace"), secret=not may_leave)


def unquoted(cell: str) -> str:
    """A cell as it was before `write_table`."""
    return re.sub(f"{_CELL_START}'{_FORMULA}", "", cell) if "'" in cell else cell


def _as_text(cell: object) -> object:
    """Keeps a spreadsheet from running a user's text as a formula."""
    if not isinstance(cell, str) or re.fullmatch(r"-[0-9.,]+", cell):
        return cell
    return re.sub(_CELL_START + _FORMULA, "'", re.sub(r"[\x00-\x1f]", " ", cell))
