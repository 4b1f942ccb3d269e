"""What quality control can say about one case. None of it leaves the hospital."""

from dataclasses import dataclass, field

STAYS_IN_HOSPITAL = "Patient data, which must not leave the hospital"


class UnusableImageError(Exception):
    """The case is rejected. The message says why."""


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    holds: bool = True  # keeps the case out of training until the admin accepts it
    evidence: bytes = field(default=b"", compare=False, repr=False)  # a JPEG of the slice at fault

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"
