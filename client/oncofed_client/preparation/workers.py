"""Work on many files in child processes, so that a decoder's crash costs one case only."""

import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess
from types import ModuleType
from typing import cast

from pebble import ProcessExpired, ProcessPool
from threadpoolctl import threadpool_limits

from oncofed_client.findings import UnusableImageError
from oncofed_common.errors import InputError

MAX_DEFAULT_WORKERS = 8  # each may need a gigabyte
_AHEAD = 8  # results held for each worker
_STARTING = threading.Lock()


@contextmanager
def _script_hidden() -> Iterator[None]:
    """A child would import the caller's script, and so run it again unless that is guarded."""
    with _STARTING:
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = script


class _Worker(ForkServerProcess):
    def start(self) -> None:
        with _script_hidden():
            super().start()


class _Context(ForkServerContext):
    Process = _Worker


def usable_cores() -> int:
    return os.process_cpu_count() or 1


def in_workers[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result | UnusableImageError]:
    """One result for each item, in order. Whatever goes wrong with an item is its result.

    The work starts at once, so the caller can do something else before it asks for the first.
    """
    results = _results(function, items, workers or min(usable_cores(), MAX_DEFAULT_WORKERS))
    next(results)
    return cast("Iterator[Result | UnusableImageError]", results)


def warm_up_workers() -> None:
    """Their parent imports the readers in the background. Called early, that costs no time."""
    forkserver.set_forkserver_preload(["oncofed_client.preparation.cases"])
    with _script_hidden():
        forkserver.ensure_running()


def _results[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result | UnusableImageError | None]:
    """None comes first, once the work has started."""
    warm_up_workers()
    threads = max(usable_cores() // workers, 1)
    pool = ProcessPool(workers, initializer=_start_worker, initargs=[threads], context=_Context())
    futures = (pool.schedule(_guarded, [function, item]) for item in items)
    try:
        pending: deque[Future[Result]] = deque(islice(futures, _AHEAD * workers))
        yield None
        while pending:
            pending.extend(islice(futures, 1))
            try:
                yield pending.popleft().result()
            except UnusableImageError as error:
                yield UnusableImageError(str(error))
            except ProcessExpired:
                yield UnusableImageError("reading it crashed the decoder, or used up the memory")
    finally:
        pool.stop()  # type: ignore[no-untyped-call]
        pool.join()


def _start_worker(threads: int) -> None:
    import SimpleITK as sitk  # noqa: N813  (slow to import, and the parent may not need it)

    threadpool_limits(threads)
    # With one thread ITK adds in a fixed order, so a case gives the same input on any machine.
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _guarded[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    try:
        return function(item)
    except UnusableImageError, InputError, OSError:  # the last two concern the whole cohort
        raise
    except Exception as error:
        raise UnusableImageError(f"it could not be processed ({error!r:.200})") from None
