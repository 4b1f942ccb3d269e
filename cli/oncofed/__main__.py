"""The entry point, and the exit codes: 0 done, 2 the user's input is wrong, 1 anything else."""

import atexit
import gc
import os
import signal
import sqlite3
import sys

from oncofed.commands import app
from oncofed.terminal import printable
from oncofed_common.errors import InputError, StudyError
from oncofed_common.tuning import TORCH_ENVIRONMENT


def main() -> None:
    # Being terminated, or losing the terminal, cleans up just as Ctrl-C does.
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if ending != signal.SIGHUP or signal.getsignal(ending) != signal.SIG_IGN:  # as nohup sets
            signal.signal(ending, _stop)
    os.environ.update(TORCH_ENVIRONMENT | os.environ)
    # Importing torch leaves a million objects that never die. Searching them for garbage, again and
    # again during the import and once more at the exit, would take seconds.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    atexit.register(_skip_final_collection)
    # A terminal that cannot show "ε" must not end a run.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="oncofed")
    except (InputError, StudyError, OSError, sqlite3.Error) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _skip_final_collection() -> None:
    gc.freeze()
    # Triton, which torch imports, would report the frozen objects as leaks as the process ends.
    # The command's own errors and tracebacks have been written by now.
    if "triton" in sys.modules:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _stop(number: int, frame: object) -> None:
    sys.exit(f"Stopped by {signal.Signals(number).name}.")


if __name__ == "__main__":
    main()
