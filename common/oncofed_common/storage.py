"""Durable files: atomic writes, versioned SQLite databases, and one process per folder."""

import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import filelock

from oncofed_common.errors import InputError


def write_atomically(path: Path, content: bytes | Iterable[bytes], *, secret: bool = False) -> None:
    """After a crash `path` holds the old content or the new, never a part of either."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fchmod(descriptor, 0o600 if secret else 0o644)
            os.fsync(descriptor)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def copy_secret(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(target, source.read_bytes(), secret=True)


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. Choose a new one.")


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Gives a private place to fill, which becomes the new `folder` only if all goes well."""
    require_unused(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    is_given = folder.exists()  # perhaps a mount point, which cannot be replaced
    with tempfile.TemporaryDirectory(dir=folder if is_given else folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir(mode=0o700)
        yield draft
        if is_given:
            for path in list(draft.iterdir()):
                path.rename(folder / path.name)
        else:
            draft.rename(folder)


def require_format(path: Path, found: object, supported: int) -> None:
    """Raise InputError unless `found` is a format version from 1 to `supported`."""
    if found is None:
        raise InputError(f"{path} states no format version. Add 'format = {supported}' at its top.")
    if str(found) not in map(str, range(1, supported + 1)):
        raise InputError(
            f"{path} has format version {found}, and this release reads up to version "
            f"{supported}. Use the release that wrote it, or a later one."
        )


def create_database(path: Path, schema: str, version: int) -> None:
    with sqlite3.connect(":memory:") as draft:
        draft.executescript(f"{schema}; PRAGMA user_version = {version};")
        write_atomically(path, draft.serialize(), secret=True)
    draft.close()


def copy_database(source: Path, target: Path, version: int) -> None:
    """A consistent copy, even while another process writes."""
    with closing(open_database(source, version)) as connection:
        write_atomically(target, b"", secret=True)
        with closing(sqlite3.connect(target)) as copy:
            connection.backup(copy)


def require_intact(path: Path, version: int) -> None:
    try:
        with closing(open_database(path, version)) as connection:
            is_intact = connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    except sqlite3.DatabaseError:
        is_intact = False
    if not is_intact:
        raise InputError(f"{path} is missing or damaged. Use another copy.")


def open_database(path: Path, version: int) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"{path.resolve().as_uri()}?mode=rw", uri=True, isolation_level=None, timeout=60
    )
    _configure(connection, path, "main", version)
    return connection


def attach_database(connection: sqlite3.Connection, path: Path, name: str, version: int) -> None:
    """SQLite commits attached databases together, as long as none uses write-ahead logging."""
    connection.execute(f"ATTACH DATABASE ? AS {name}", (f"{path.resolve().as_uri()}?mode=rw",))
    _configure(connection, path, name, version)


def _configure(connection: sqlite3.Connection, path: Path, name: str, version: int) -> None:
    require_format(path, connection.execute(f"PRAGMA {name}.user_version").fetchone()[0], version)
    connection.execute(f"PRAGMA {name}.synchronous = EXTRA")
    connection.execute(f"PRAGMA {name}.secure_delete = ON")


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


@contextmanager
def rehearsed(connection: sqlite3.Connection) -> Iterator[None]:
    """A transaction that is always undone."""
    connection.execute("BEGIN IMMEDIATE")
    try:
        yield
    finally:
        connection.rollback()


@contextmanager
def exclusive_use(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / "running.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is running {folder}. Stop it first.") from None
    try:
        yield
    finally:
        lock.release()
