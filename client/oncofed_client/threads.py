"""Torch on many inputs at once, where each operation is too small to keep many cores busy."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch


def in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], most: int
) -> Iterator[Result]:
    """In order, and `most` at a time at the most. The threads divide torch's own among them."""
    cores = torch.get_num_threads()
    threads = max(min(cores, most), 1)
    torch.set_num_threads(cores // threads)
    try:
        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future[Result]] = deque()
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        torch.set_num_threads(cores)
