"""A manifest's rows grouped by a column, as people fill one in."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from statistics import quantiles
from unicodedata import normalize

from oncofed_client.manifest import Case
from oncofed_common.errors import InputError

MAX_GROUPS = 50
_MAX_DISTINCT_NUMBERS = 8
_NOT_GIVEN = "(not given)"
_BLANKS = ("n/a", "#n/a", "nan", "null")
_SEXES = {"f": "female", "m": "male"}


def subgroups(column: str, cases: Sequence[Case]) -> dict[str, set[int]]:
    """Each group's rows. A column of many numbers, such as ages, is cut at its quartiles."""
    cells = {
        case.row.number: " ".join(normalize("NFKC", case.row.cells[column]).casefold().split())
        for case in cases
    }
    cells = {row: "" if cell in _BLANKS else cell for row, cell in cells.items()}
    if column in ("sex", "gender", "patient_sex"):
        cells = {row: _SEXES.get(cell, cell) for row, cell in cells.items()}
    numbers = {row: number for row, cell in cells.items() if (number := _number(cell)) is not None}
    order: dict[str, float] = {_NOT_GIVEN: float("inf")}
    if len(set(numbers.values())) > _MAX_DISTINCT_NUMBERS:
        cuts = sorted(set(quantiles(numbers.values())))
        bands = defaultdict(list)
        for row, number in numbers.items():
            bands[bisect_right(cuts, number)].append(row)
        for rows in bands.values():
            low, high = (end(numbers[row] for row in rows) for end in (min, max))
            cells |= dict.fromkeys(rows, f"{low:.12g} to {high:.12g}")
    elif len(numbers) == sum(map(bool, cells.values())):
        cells |= {row: f"{number:.12g}" for row, number in numbers.items()}
    order |= {cells[row]: number for row, number in numbers.items()}
    groups = defaultdict(set)
    for row, cell in cells.items():
        groups[cell or _NOT_GIVEN].add(row)
    if len(groups) > MAX_GROUPS:
        raise InputError(
            f"'{column}' has {len(groups)} different values, and the limit is {MAX_GROUPS}. "
            "Give --by a column that groups patients."
        )
    return dict(sorted(groups.items(), key=lambda group: (order.get(group[0], 1e300), group[0])))


def _number(cell: str) -> float | None:
    """Also 58,5 and 58 years, and DICOM's 058Y."""
    found = re.fullmatch(
        r"(-?[0-9]{1,9}(?:[.,][0-9]+)?(?:e[+-]?[0-9]{1,2})?) ?(y|yrs?|years?|mm|%)?", cell
    )
    return float(found[1].replace(",", ".")) if found else None
