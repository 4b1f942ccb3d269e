"""The series that could fill one of a task's sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from oncofed_client.dicom.series import Series


@dataclass(frozen=True)
class Selection:
    candidates: Sequence[Series] = ()
    doubt: str = ""  # why the admin must confirm even a single candidate

    @property
    def is_ambiguous(self) -> bool:
        return len(self.candidates) > 1 or bool(self.candidates and self.doubt)


def prefer[T](items: Sequence[T], predicate: Callable[[T], object]) -> list[T]:
    """Return the items that satisfy `predicate`, or all of them if none does."""
    return [item for item in items if predicate(item)] or list(items)
