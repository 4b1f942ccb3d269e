"""One line of the checklist."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    found: str
    fix: str = ""  # empty if it passed
