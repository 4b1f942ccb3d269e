"""Which of a network's tensors are trained, by their names."""

from collections.abc import Iterable

CENTRE = "centre"
BLOCK_COUNT = 2  # of a head's inputs: the measurements, and the trunk's features
_MARKERS = {"head": ("head.",), "adapters": ("head.", ".adapter."), "all": ("head.", "trunk.")}


def trained_names(names: Iterable[str], trainable: str) -> list[str]:
    """In the order in which they make up the flat vector."""
    return sorted(name for name in names if any(marker in name for marker in _MARKERS[trainable]))
