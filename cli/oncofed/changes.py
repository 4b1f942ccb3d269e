"""Settings as they are typed after --set."""

import re
from collections.abc import Sequence

from oncofed_client.table import column_name
from oncofed_common.errors import InputError


def parse_changes(changes: Sequence[str]) -> dict[str, object]:
    """KEY=VALUE pairs. Lists may be written 64,64,16 or 64x64x16 or [64, 64, 16]."""
    parsed: dict[str, object] = {}
    for change in changes:
        name, equals, text = (part.strip() for part in change.partition("="))
        if not equals:
            raise InputError(f"--set {change} is refused. Write KEY=VALUE, such as local_epochs=1.")
        key = column_name(name)
        text = text if key == "pretrained" else text.casefold()
        is_list = key in ("input_size", "head_widths")
        value = tuple(re.findall(r"[^\s,x\[\]()]+", text)) if is_list else text
        if parsed.setdefault(key, value) != value:
            raise InputError(f"'{key}' is given twice with different values. Give it once.")
    return parsed
