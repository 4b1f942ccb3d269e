"""Safetensors files of fp32 arrays, written and read in place.

The library copies each array on the way, which at the size of a model takes longer than the cipher.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from oncofed_common.arrays import Floats
from oncofed_common.storage import write_atomically

_LENGTH_BYTES = 8


def write_arrays(path: Path, arrays: Mapping[str, Floats]) -> None:
    entries, contents, start = {}, [], 0
    for name, array in arrays.items():
        contents.append(array.astype("<f4", casting="equiv", copy=False).ravel().data)
        end = start + array.nbytes
        entries[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": (start, end)}
        start = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)  # aligns the arrays
    parts = (len(header).to_bytes(_LENGTH_BYTES, "little"), header, *contents)
    write_atomically(path, parts, secret=True)  # type: ignore[arg-type]


def map_arrays(path: Path) -> dict[str, Floats]:
    """Read-only. Only what is used is ever read."""
    content = np.asarray(np.memmap(path, mode="r"))
    data_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    data, entries = content[data_start:], json.loads(content[_LENGTH_BYTES:data_start].tobytes())
    return {
        name: data[slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])
        for name, entry in entries.items()
    }
