"""Dates as people, spreadsheets and DICOM write them."""

import re
import time
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, timedelta

DATE_ORDERS = ("dmy", "mdy", "ymd")
_EXCEL_EPOCH = date(1899, 12, 30)
_EXCEL_SERIAL = re.compile(r"([2-6][0-9]{4})(?:[.,][0-9]+)?")
_COMPACT = re.compile(r"((?:19|20)[0-9]{2})([01][0-9])([0-3][0-9])(?:t?[0-9]{6})?(?:[.,][0-9]+)?")
_TIME = re.compile(
    r"(?:t|\bat )?[0-9]{1,2}:[0-9]{2}[0-9:.,]* ?(?:[ap]\.?m\.?)? ?(?:z|utc|[+-][0-9:]+)?"
)
# Prefixes in English, German, French, Spanish, Italian, Portuguese and Dutch, without accents.
_MONTHS = (
    "jan|ene|gen",
    "fe[bv]",
    "mar(?!tes|di|tedi)|mrz|maa?rt|mrt|maer",
    "a[pbv]r",
    "ma[yig]|mei",
    "jun|juin|giu",
    "jul|juil|lug",
    "aug|ago|aou",
    "se[pt]",
    "o[ckut]t",
    "nov",
    "de[cz]|dic",
)


def parse_date(text: str, orders: Iterable[str] = ("dmy", "mdy")) -> dict[str, date]:
    """Return the date that `text` denotes in each of `orders` in which it is valid.

    A month name or a leading four-digit year fixes the order, so all values are then equal.
    """
    ascii_text = unicodedata.normalize("NFKD", text.casefold())
    ascii_text = "".join(char for char in ascii_text if not unicodedata.combining(char)).strip()
    readings = {}
    for order in orders:
        with suppress(ValueError, OverflowError):
            readings[order] = _parse_in_order(ascii_text, order)
    return readings


def infer_date_orders(texts: Iterable[str]) -> list[str]:
    """Return the one order that a column's unambiguous dates imply, or else both dmy and mdy."""
    implied = {next(iter(readings)) for text in texts if len(readings := parse_date(text)) == 1}
    return sorted(implied) or ["dmy", "mdy"]


def _parse_in_order(text: str, order: str) -> date:
    if serial := _EXCEL_SERIAL.fullmatch(text):
        return _EXCEL_EPOCH + timedelta(days=int(serial[1]))
    if compact := _COMPACT.fullmatch(text):
        return date(*map(int, compact.groups()))
    text = _TIME.sub(" ", text)
    if re.fullmatch("[0-9]{8}", text):
        text = f"{text[:2]} {text[2:4]} {text[4:]}"
    numbers = re.findall("[0-9]+", text)
    months = [
        number
        for word in re.findall("[a-z]+", text)
        for number, prefixes in enumerate(_MONTHS, start=1)
        if re.match(prefixes, word)
    ]
    if numbers and len(numbers[0]) == 4:
        order = "ymd"
    if months:
        order = "myd" if order == "ymd" else "mdy"
        numbers.insert(0, str(months[-1]))
    fields = dict(zip(order, numbers, strict=True))
    if len(fields["y"]) == 2:
        year = time.strptime(fields["y"], "%y").tm_year
    elif len(fields["y"]) == 4:
        year = int(fields["y"])
    else:
        raise ValueError(f"year={fields['y']} has neither 2 nor 4 digits")
    return date(year, int(fields["m"]), int(fields["d"]))
