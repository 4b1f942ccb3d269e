"""What a process that runs for days needs: chores on a timer, and outlasting a full disk."""

import errno
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

FIRST_PAUSE_SECONDS = 4
_MAX_PAUSE_SECONDS = 60

log = logging.getLogger(__name__)


@contextmanager
def every(seconds: float, chore: Callable[[], None]) -> Iterator[None]:
    """In a thread. Leaving does not wait for a chore that hangs on the network."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            try:
                chore()
            except Exception as error:
                if not stop.is_set() and not is_disk_full(error):
                    log.exception("A background task failed")

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(1)


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        # SQLite reports a quota, a lack of inodes and a full disk found on syncing in other words.
        return getattr(error, "sqlite_errorname", "") in (
            "SQLITE_FULL",
            "SQLITE_CANTOPEN",
            "SQLITE_IOERR_WRITE",
            "SQLITE_IOERR_FSYNC",
        )
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def outlast_full_disk(work: Callable[[], None]) -> None:
    """`work` must resume from what is on disk. The pauses grow until peers stop waiting for it."""
    pause = FIRST_PAUSE_SECONDS
    while True:
        started = time.monotonic()
        try:
            return work()
        except (OSError, sqlite3.Error) as error:
            if not is_disk_full(error):
                raise
            log.error("Cannot write (%s). Free some disk space, or mend the permissions.", error)
        if time.monotonic() - started > 10 * _MAX_PAUSE_SECONDS:
            pause = FIRST_PAUSE_SECONDS
        time.sleep(pause)
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)
