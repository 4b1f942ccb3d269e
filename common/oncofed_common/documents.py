"""Validated TOML and JSON files, with errors that name the file and the key."""

import difflib
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, ValidationError

from oncofed_common.errors import InputError
from oncofed_common.storage import require_format, write_atomically


class Record(BaseModel):
    """Immutable, with no unknown keys and no non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Mapping[str, object], source: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{source}: {cls._first_problem(error)}") from None

    @classmethod
    def _first_problem(cls, error: ValidationError) -> str:
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        key = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(key, cls.model_fields, n=1)
            fix = f"Did you mean '{close[0]}'?" if close else "Remove it."
            return f"unknown key '{key}'. {fix}"
        if problem["type"] == "missing":
            return f"'{key}' is missing. Add it."
        return f"{key} = {problem['input']!r:.80} is refused. {reason}." if key else f"{reason}."


class Document(Record):
    """A record that is a whole file, TOML or JSON by its suffix, with a format version."""

    format_version: ClassVar[int] = 1  # what `save` writes; `load` also reads each earlier one
    is_hashed: ClassVar[bool] = False  # then saving it must add no later release's defaults

    @classmethod
    def load(cls, path: Path) -> Self:
        parse = json.loads if path.suffix == ".json" else tomllib.loads
        try:
            values: dict[str, Any] = dict(parse(path.read_text(encoding="utf-8-sig")))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"{path} is not valid UTF-8 {path.suffix[1:].upper()}: {error}. Correct the file."
            ) from None
        require_format(path, values.pop("format", None), cls.format_version)
        return cls.checked(values, str(path))

    def save(self, path: Path, *, secret: bool = False) -> None:
        as_json = path.suffix == ".json"
        fields = self.model_dump(
            mode="json", exclude_none=not as_json, exclude_unset=self.is_hashed
        )
        values = {"format": self.format_version, **fields}
        text = json.dumps(values, indent=2) + "\n" if as_json else tomli_w.dumps(values)
        write_atomically(path, text.encode(), secret=secret)
