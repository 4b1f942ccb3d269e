"""A CSV or xlsx sheet as people save it: any separator, a title above the header, empty rows."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from oncofed_common.csv_files import unquoted
from oncofed_common.errors import InputError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1_000
_HEADER_WITHIN_ROWS = 50
_EXCEL_MAX_ROWS = 2**20
_STYLESHEET = "xl/styles.xml"
_SEPARATORS = ",;\t|"

Numbered = tuple[int, list[str]]
Required = Sequence[str | tuple[str, ...]]  # of a tuple, any one column will do


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # as a spreadsheet shows it
    cells: dict[str, str]


def column_name(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.strip().casefold())


def squashed(header: str) -> str:
    """What two spellings of a column share: PatientID and patient_id, or X (mm) and x_mm."""
    return re.sub(r"[\W_]+", "", header.casefold())


def read_table(path: Path, required: Required, optional: Sequence[str] = ()) -> list[Row]:
    """The named columns of every non-empty row under the header."""
    try:
        _require_within_size(path, path.stat().st_size)
        is_workbook = zipfile.is_zipfile(path)
        lines = _workbook(path, required) if is_workbook else _text(path, required)
        header_number, header = _find_header(path, lines, required)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    names = (*chain.from_iterable(map(_choices, required)), *optional)
    positions = {name: header.index(squashed(name)) for name in names if squashed(name) in header}
    if repeated := [name for name in positions if header.count(squashed(name)) > 1]:
        raise InputError(f"{path} has two columns named '{repeated[0]}'. Rename or remove one.")
    rows = []
    for number, line in lines:
        line = line[: len(header)] if is_workbook else line  # notes beside the table
        if not any(line) or list(map(squashed, line)) == header:
            continue
        if number > MAX_ROWS:
            raise InputError(f"{path} has more than {MAX_ROWS:,} rows. Split it.")
        if any(line[len(header) :]):
            raise InputError(
                f"{path}, row {number} has more cells than the header in row {header_number}. "
                "Put quotes around any value that contains the separator."
            )
        line += [""] * (len(header) - len(line))
        rows.append(Row(number, {name: unquoted(line[at]) for name, at in positions.items()}))
    if not rows:
        raise InputError(f"{path} has no rows under its header. Add one row per case.")
    return rows


def _choices(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def _missing(line: list[str], required: Required) -> list[tuple[str, ...]]:
    header = set(map(squashed, line))
    return [names for names in map(_choices, required) if header.isdisjoint(map(squashed, names))]


def _require_within_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} holds more than {MAX_BYTES // 2**20} MB. Is it the manifest?")


def _best_header(lines: Iterable[Numbered], required: Required) -> tuple[int, int, Numbered]:
    """The top row with the most required columns: how many it has, its width, and the row."""
    candidates = (
        (len(required) - len(_missing(line, required)), sum(map(bool, line)), (number, line))
        for number, line in islice(lines, _HEADER_WITHIN_ROWS)
    )
    return max(candidates, key=lambda found: found[:2], default=(0, 0, (1, [])))


def _find_header(path: Path, lines: Iterator[Numbered], required: Required) -> Numbered:
    """Consumes `lines` up to and including the header."""
    seen = []
    for number, line in islice(lines, _HEADER_WITHIN_ROWS):
        if not _missing(line, required):
            return number, list(map(squashed, line))
        seen.append((number, line))
    _, _, (number, line) = _best_header(seen, required)
    missing = "' or '".join(_missing(line, required)[0])
    found = ", ".join(filter(None, line))[:200] or "nothing"
    if not found.isprintable():
        raise InputError(f"{path} is neither CSV nor xlsx. Save it as one of them.")
    raise InputError(
        f"{path} has no '{missing}' column (row {number} has: {found}). Add it, or rename one."
    )


def _text(path: Path, required: Required) -> Iterator[Numbered]:
    from bs4.dammit import UnicodeDammit  # slow to import, and only a reader of tables needs it

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""

    def lines(separator: str, *, strict: bool) -> Iterator[Numbered]:
        source, number = io.StringIO(text, newline=""), 0
        reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            for number, line in enumerate(reader, start=1):
                yield number, [cell.strip().rstrip("\0 ") for cell in line]  # NUL pads fixed widths
        except csv.Error as error:
            raise InputError(f"{path}, row {number + 1}: {error}. Check its quotes.") from None

    fits = {found: _best_header(lines(found, strict=False), required)[:2] for found in _SEPARATORS}
    # Strictly, or a quote that is never closed would swallow the rows after it.
    return lines(max(fits, key=fits.__getitem__), strict=True)


def _workbook(path: Path, required: Required) -> Iterator[Numbered]:
    content = path.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            return iter(_read_worksheet(path, content, required))
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib, the XML parser and openpyxl share no base class
        cause = " ".join(str(error).split())[:100] or type(error).__name__
        raise InputError(
            f"{path} is not a readable xlsx file ({cause}). Save it as xlsx or CSV."
        ) from None


def _read_worksheet(path: Path, content: bytes, required: Required) -> list[Numbered]:
    """Return the non-empty rows of the worksheet that has the required columns."""
    import openpyxl  # slow to import

    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        _require_within_size(path, sum(entry.file_size for entry in archive.infolist()))
        if _STYLESHEET in archive.namelist():  # of two members with one name, the last is read
            archive.writestr(_STYLESHEET, _keep_number_formats(archive.read(_STYLESHEET)))
    book = openpyxl.load_workbook(file, read_only=True, data_only=True)

    def lines(title: str) -> Iterator[Numbered]:
        book[title].reset_dimensions()  # writers misstate them
        for number, row in enumerate(book[title].iter_rows(max_row=_EXCEL_MAX_ROWS), start=1):
            line = [_shown(cell.value, cell.number_format) for cell in row[:MAX_COLUMNS]]
            if any(line):
                yield number, line

    found = {sheet.title: _best_header(lines(sheet.title), required)[0] for sheet in book}
    complete = [title for title, count in found.items() if count == len(required)]
    if len(complete) > 1:
        raise InputError(f"{path} has a manifest in each of the sheets {complete}. Keep one.")
    return list(lines(max(found, key=found.__getitem__)))


def _keep_number_formats(stylesheet: bytes) -> str | bytes:
    """Drop all other styles, in which openpyxl rejects values that Excel accepts."""
    from openpyxl.xml.functions import fromstring, tostring

    root = fromstring(stylesheet)
    root[:] = [child for child in root if child.tag.endswith(("}numFmts", "}cellXfs"))]
    for cell_format in root.iterfind("{*}cellXfs/{*}xf"):
        format_id = cell_format.get("numFmtId", "0")
        cell_format.clear()
        cell_format.set("numFmtId", format_id)
    return tostring(root)


def _shown(value: object, number_format: str | None) -> str:
    """A cell as the sheet shows it, so that the id 7 formatted as 000 stays 007."""
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        padded = re.fullmatch("0+", number_format or "")
        return str(int(value)).zfill(len(padded[0]) if padded else 0)
    return "" if value is None else str(value).strip()
