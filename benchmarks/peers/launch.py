"""Running a peer: offline, in a home of its own, and leaving no process behind."""

import ctypes
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from peers.job import Job, version_file

_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS = 1800


def require_only_loopback():
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise SystemExit(
            f"Found the network interface {others[0]}, and the peers probe other addresses. "
            "Use `make bench`, which gives them a network namespace with only loopback."
        )


def run_peer(module, folder):
    """Call it in a process of its own, since it ends all that process's children."""
    require_only_loopback()
    # NVFlare's parties leave their parent. Adopted, they count in the memory and can be ended.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Without this file Ray asks the clouds' metadata addresses, even with its statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    here, log = Path(__file__).resolve().parent, folder / "peer.log"
    environment = {
        "HOME": str(folder),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{here.parent}{os.pathsep}{here / 'offline'}",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps it on loopback, on Linux too
        "NVFLARE_POC_WORKSPACE": str(folder / "workspace"),
    }
    last = version_file(folder, Job.load(folder).rounds)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with log.open("wb") as file:
        command = [sys.executable, "-m", module, folder]
        peer = subprocess.Popen(command, env=environment, cwd=folder, stdout=file, stderr=file)
    try:
        while not last.exists() and peer.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)
    finally:
        _end_children()  # an orderly end would take NVFlare most of a minute
    if not last.exists():
        raise RuntimeError(f"{module} did not finish:\n{log.read_text()[-3000:]}")


def _end_children():
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=1)
