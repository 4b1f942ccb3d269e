"""The server's only durable state: its progress, every model version, and an unopened sum."""

from collections.abc import Iterator
from pathlib import Path

from oncofed_common.codec.update import SparseUpdate
from oncofed_common.documents import Record
from oncofed_common.envelope import pack, unpack
from oncofed_common.errors import InputError
from oncofed_common.messages import Dealing, SumTerms
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.storage import create_database, open_database, transaction
from oncofed_server.events import Committed
from oncofed_server.progress import Progress

FORMAT = 2  # version 1 has no slide calibration in its progress
_SCHEMA = """
CREATE TABLE state (name TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE versions (
    version INTEGER PRIMARY KEY, event TEXT NOT NULL, digest BLOB NOT NULL, change BLOB NOT NULL)
"""


class AnnouncedSum(Record):
    """Sites keep their uploads to it, and send them again if it is announced again."""

    terms: SumTerms
    mask: bytes
    values: int


class SealedSum(AnnouncedSum):
    """The contributors' added ciphertexts, and their boxes by recipient, then dealer."""

    contributors: tuple[str, ...]
    total: bytes
    dealings: dict[str, dict[str, Dealing]]


class _Held(Record):
    sum: SealedSum | AnnouncedSum


class Checkpoint:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"{path} is missing. Restore the study's folder.")
        self._path = path
        self._connection = open_database(path, FORMAT)
        self.progress = Progress.model_validate_json(self._get("progress") or "{}")

    @staticmethod
    def create(path: Path) -> None:
        create_database(path, _SCHEMA, FORMAT)

    def close(self) -> None:
        self._connection.close()

    def save(self) -> None:
        self._put("progress", self.progress.model_dump_json().encode())

    def held_sum(self) -> AnnouncedSum | None:
        packed = self._get("held sum")
        return unpack(_Held, packed).sum if packed else None

    def hold(self, held: AnnouncedSum | None) -> None:
        self._put("held sum", pack(_Held(sum=held)) if held else b"")

    def commit(self, model: GlobalModel, update: SparseUpdate, event: Committed) -> None:
        """Apply the update and store it as the next version, in place of the held sum."""
        change = pack(update)
        model.apply(change)
        with transaction(self._connection):
            row = (model.version, event.model_dump_json(), model.digest(), change)
            self._connection.execute("INSERT INTO versions VALUES (?, ?, ?, ?)", row)
            self.hold(None)
            self.save()

    @property
    def latest_version(self) -> int:
        return int(self._connection.execute("SELECT count(*) FROM versions").fetchone()[0])

    def commits(self) -> list[Committed]:
        rows = self._connection.execute("SELECT event FROM versions ORDER BY version").fetchall()
        return [Committed.model_validate_json(event) for (event,) in rows]

    def changes(self, after: int, up_to: int) -> Iterator[bytes]:
        for version in range(after + 1, up_to + 1):
            query = "SELECT change FROM versions WHERE version = ?"
            yield self._connection.execute(query, (version,)).fetchone()[0]

    def move(self, model: GlobalModel, version: int) -> None:
        """Bring the model to any stored version."""
        if version < model.version:
            model.reset()
        if self.progress.centre is not None:
            model.set_centre(self.progress.centre)
        for change in self.changes(model.version, version):
            model.apply(change)
        query = "SELECT digest FROM versions WHERE version = ?"
        if version and self._connection.execute(query, (version,)).fetchone()[0] != model.digest():
            raise InputError(f"{self._path} is damaged at version {version}. Restore it.")

    def _get(self, name: str) -> bytes | None:
        row = self._connection.execute(
            "SELECT content FROM state WHERE name = ?", (name,)
        ).fetchone()
        return row[0] if row else None

    def _put(self, name: str, content: bytes) -> None:
        self._connection.execute("REPLACE INTO state VALUES (?, ?)", (name, content))
