"""What a site must remember about a study, committed in the same transactions as the ledger."""

import sqlite3
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from oncofed_client.site.array_files import map_arrays, write_arrays
from oncofed_common import storage
from oncofed_common.arrays import Floats
from oncofed_common.documents import Record
from oncofed_common.envelope import pack, unpack

FORMAT = 2  # version 1 has no slides in its cohort
RESIDUAL = "residual"
OPTIMISER = "optimiser"
FINISHED = "finished"
_DATABASE = "state.sqlite"
_SCHEMA = """
CREATE TABLE records (name TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE arrays (name TEXT PRIMARY KEY, file TEXT NOT NULL)
"""


class SiteState:
    def __init__(self, folder: Path, ledger_connection: sqlite3.Connection) -> None:
        self._folder = folder
        self._connection = ledger_connection
        storage.attach_database(ledger_connection, folder / _DATABASE, "site", FORMAT)

    def close(self) -> None:
        self._connection.execute("DETACH DATABASE site")

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / _DATABASE).is_file()

    @staticmethod
    def create(folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        storage.create_database(folder / _DATABASE, _SCHEMA, FORMAT)

    @contextmanager
    def transaction(self, arrays: Mapping[str, dict[str, Floats]] = {}) -> Iterator[None]:
        """Arrays go to new files first, and become current when the transaction commits."""
        files = {name: f"{name}-{uuid.uuid4().hex}.safetensors" for name in arrays}
        try:
            for name, file in files.items():
                write_arrays(self._folder / file, arrays[name])
            with storage.transaction(self._connection):
                self._connection.executemany(
                    "REPLACE INTO site.arrays VALUES (?, ?)", files.items()
                )
                yield
        finally:
            current = {file for (file,) in self._connection.execute("SELECT file FROM site.arrays")}
            for path in self._folder.glob("*.safetensors*"):
                if path.name not in current:
                    path.unlink()

    def arrays(self, name: str) -> dict[str, Floats]:
        return {key: array.copy() for key, array in self.view(name).items()}

    def view(self, name: str) -> dict[str, Floats]:
        """Read-only, and with no copy in memory."""
        query = "SELECT file FROM site.arrays WHERE name = ?"
        row = self._connection.execute(query, (name,)).fetchone()
        return map_arrays(self._folder / row[0]) if row else {}

    def get[R: Record](self, name: str, kind: type[R]) -> R | None:
        query = "SELECT content FROM site.records WHERE name = ?"
        row = self._connection.execute(query, (name,)).fetchone()
        return unpack(kind, row[0]) if row else None

    def all[R: Record](self, prefix: str, kind: type[R]) -> list[R]:
        query = "SELECT content FROM site.records WHERE instr(name, ?) = 1 ORDER BY rowid"
        return [unpack(kind, row[0]) for row in self._connection.execute(query, (prefix,))]

    def put(self, name: str, record: Record) -> None:
        self._connection.execute("REPLACE INTO site.records VALUES (?, ?)", (name, pack(record)))

    def mark(self, name: str) -> None:
        self.put(name, Record())

    def has(self, name: str) -> bool:
        return self.get(name, Record) is not None

    def forget(self, prefix: str) -> None:
        self._connection.execute("DELETE FROM site.records WHERE instr(name, ?) = 1", (prefix,))
