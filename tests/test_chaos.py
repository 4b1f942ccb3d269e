"""A short run of the chaos benchmark, and that its checks can fail."""

import copy
import shutil
import subprocess
import sys

import pytest

import chaos
from invariants import site_violations
from parties import events, make_federation, of_kind
from studies import run_study


def has_namespaces():
    probe = ["unshare", "--map-root-user", "--net", "--mount", "nft", "list", "ruleset"]
    tools = all(map(shutil.which, ("unshare", "ip", "nft")))
    return tools and subprocess.run(probe, capture_output=True).returncode == 0


@pytest.mark.skipif(not has_namespaces(), reason="it needs namespaces, iproute2 and nftables")
def test_a_study_outlasts_each_kind_of_fault():
    options = ["--faults", "7", "--sites", "3", "--rounds", "6", "--longest", "5"]
    ran = subprocess.run([sys.executable, chaos.__file__, *options], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ran.stdout.startswith("7 faults")


def test_a_doctored_log_fails_the_checks(tmp_path):
    federation = make_federation(tmp_path, sites=2, per_site=4, rounds=1)
    commits, entries = (
        of_kind(run_study(federation), "committed"),
        events(federation.sites["site-1"]),
    )
    assert not list(site_violations("site-1", entries, commits))
    assert "counted twice" in next(site_violations("site-1", entries, commits * 2))
    for kind, part, change, words in [
        ("Uploaded", "asked", {"round": 2}, "one update to two rounds"),
        ("Uploaded", "content", {"ciphertext": {"hash": "other"}}, "two uploads"),
        ("Endorsed", "asked", {"uploads": {"site-1": "alone"}}, "a second set"),
        ("Trained", "content", {"epsilon": 1}, "falling"),
    ]:
        forged = copy.deepcopy(next(entry for entry in entries if entry.get("kind") == kind))
        forged[part] |= change
        assert words in next(site_violations("site-1", [*entries, forged], commits))
