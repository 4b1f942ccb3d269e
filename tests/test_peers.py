"""The benchmark's peers probe other addresses, so they start only where there are none."""

import socket
import subprocess

import pytest

from peers.launch import run_peer


def test_no_peer_starts_beside_a_real_interface(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr(subprocess, "Popen", pytest.fail)
    with pytest.raises(SystemExit, match="eth0"):
        run_peer("peers.flower_app", tmp_path)
