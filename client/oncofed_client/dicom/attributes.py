"""Attribute lookup for one frame, in its functional groups and then in the file's data set."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydicom import Dataset
from pydicom.multival import MultiValue


class PrivateTag(NamedTuple):
    manufacturer: str  # a substring of Manufacturer, in upper case
    creator: str
    group: int
    element: int  # in the block that the scanner assigns; a PACS can move the block


# In an enhanced file, Philips stores each frame's classic attributes in this sequence.
_PHILIPS_FRAME_SEQUENCE = PrivateTag("PHILIPS", "Philips MR Imaging DD 005", 0x2005, 0x140F)


class MalformedAttributeError(ValueError):
    """An attribute that determines the geometry or the pixel values is not numeric."""


class FrameAttributes:
    """An empty `macro` argument means that the attribute belongs to no functional group."""

    def __init__(self, dataset: Dataset, functional_groups: Sequence[Dataset]) -> None:
        self._dataset = dataset
        self._functional_groups = functional_groups
        self._manufacturer = str(dataset.get("Manufacturer") or "").upper()
        self._vendor_items: list[Dataset] = []
        for group in functional_groups:
            items = self._get_private_value(group, _PHILIPS_FRAME_SEQUENCE)
            self._vendor_items += [item for item in items or () if isinstance(item, Dataset)]

    def get_required_numbers(self, keyword: str, macro: str) -> tuple[float, ...]:
        """Return the values, or an empty tuple if the attribute is absent.

        Raises:
            MalformedAttributeError: If a value is not a finite number.
        """
        value = self._find_value(keyword, macro, [self._dataset])
        if value is None:
            return ()
        parts = value.split("\\") if isinstance(value, str) else _as_list(value)
        numbers = tuple(map(_parse_number, parts))
        if None in numbers:
            raise MalformedAttributeError(
                f"malformed: {keyword}={str(value)[:60]!r} is not a number"
            )
        return tuple(number for number in numbers if number is not None)

    def get_number(self, keyword: str, macro: str = "") -> float:
        """Return the first value, or 0 if the attribute is absent or malformed."""
        return _parse_number(_as_list(self._get_optional_value(keyword, macro))[0]) or 0

    def get_text(self, keyword: str, macro: str = "") -> str:
        """Return the values in upper case, joined by backslashes."""
        values = _as_list(self._get_optional_value(keyword, macro) or "")
        return "\\".join(map(str, values)).strip().upper()

    def get_private_number(self, tag: PrivateTag, *, is_binary: bool) -> float:
        """Return the first value, or 0. If the VR is unknown, `is_binary` selects FL over IS."""
        for holder in (*self._vendor_items, self._dataset):
            value = self._get_private_value(holder, tag)
            if isinstance(value, bytes) and not is_binary:
                value = value.split(b"\\")[0].strip(b"\0")
            elif isinstance(value, bytes):
                value = struct.unpack("<f", value)[0] if len(value) == 4 else None
            if number := _parse_number(_as_list(value)[0]):
                return number
        return 0

    def _find_value(self, keyword: str, macro: str, fallbacks: Sequence[Dataset]) -> Any:
        items = [group[macro][0] for group in self._functional_groups if macro and group.get(macro)]
        for holder in (*items, *fallbacks):
            if (value := holder.get(keyword)) not in (None, ""):
                return value
        return None

    def _get_optional_value(self, keyword: str, macro: str) -> Any:
        try:
            return self._find_value(keyword, macro, [self._dataset, *self._vendor_items])
        except Exception:  # pydicom converts on access, with an exception type per VR
            return None

    def _get_private_value(self, holder: Dataset, tag: PrivateTag) -> Any:
        try:
            block_creator = holder.get((tag.group, tag.element >> 8))
            if block_creator is None and tag.manufacturer in self._manufacturer:
                element = holder.get((tag.group, tag.element))  # de-identifiers drop the creator
                if element is not None:
                    return element.value
            return holder.get_private_item(tag.group, tag.element & 0xFF, tag.creator).value
        except Exception:  # absent, or not convertible
            return None


def _as_list(value: Any) -> list[Any]:
    return (list(value) or [None]) if isinstance(value, MultiValue | list) else [value]


def _parse_number(value: Any) -> float | None:
    try:
        number = float(value)
    except TypeError, ValueError:
        return None
    return number if math.isfinite(number) else None
