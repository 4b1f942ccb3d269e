"""What the benchmarks against peers share: a fresh process for each side, and one kind of row."""

import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import psutil


def in_own_process(function, *arguments):
    """So that neither side inherits the other's memory or warm caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_bytes(root):
    """Summed over all processes, so shared libraries count once for each."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


class PeakMemory:
    """Of a process, by default this one, and its children, in `bytes`, while the block runs."""

    def __init__(self, interval=0.05, pid=None):
        self.bytes, self._interval, self._root = 0, interval, psutil.Process(pid)

    def __enter__(self):
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._watcher.join()

    def _watch(self):
        while True:
            self.bytes = max(self.bytes, resident_bytes(self._root))
            if self._done.wait(self._interval):
                return


def timed(function, *arguments):
    """Its wall seconds, and its result."""
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def run_python(*arguments, output=sys.stderr, code=0):
    """The wall seconds and peak bytes of a new interpreter, which must exit with `code`."""
    command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
    with (
        subprocess.Popen(command, stdout=output, stderr=output) as process,
        PeakMemory(0.1, process.pid) as peak,
    ):
        if process.wait() != code:
            raise subprocess.CalledProcessError(process.returncode, command)
        return time.perf_counter() - started, peak.bytes


def print_comparison(work, sides, unit="s"):
    """`sides` gives each name's cost and peak bytes, which may be None. Ours comes first."""
    print(f"\n{work}")
    ours = next(iter(sides.values()))[0]
    for name, (cost, peak) in sides.items():
        memory = "" if peak is None else f"{peak / 1e9:6.2f} GB"
        print(f"  {name:<52}{cost:10.3f} {unit:<6}{cost / ours:8.1f}x  {memory}", flush=True)


def require_agreement(what, difference, tolerance):
    print(f"  {what}: {difference:.3g} (at most {tolerance:g})", flush=True)
    if not difference <= tolerance:
        raise SystemExit(f"The results disagree. {what}: {difference:.3g}")
