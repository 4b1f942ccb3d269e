"""How a long-running command starts: its log, and what ends it."""

import logging
import os
import signal
import sys
import threading

from pythonjsonlogger.json import JsonFormatter


def run_as_service(supervised: bool = False) -> None:
    """The log is plain on a terminal, and one JSON object per line anywhere else."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S")
        if sys.stderr.isatty()
        else JsonFormatter(
            ["levelname", "message"], rename_fields={"levelname": "level"}, timestamp="time"
        )
    )
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in ("oncofed", "oncofed_client", "oncofed_server"):
        logging.getLogger(package).setLevel(logging.INFO)
    if supervised:
        threading.Thread(target=_exit_with_stdin, daemon=True).start()
    else:
        signal.signal(signal.SIGTERM, _stop)


def _stop(number: int, frame: object) -> None:
    """It is how Docker and systemd end a service, and all that matters is already on disk."""
    logging.getLogger(__name__).info("Stopped. Run the same command to resume.")
    sys.exit(0)


def _exit_with_stdin() -> None:
    """The simulation holds the other end, which closes even if it is killed outright."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
