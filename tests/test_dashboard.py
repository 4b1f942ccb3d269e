"""Watching a study: the dashboard in a real browser, the terminal, the metrics, a site's report."""

import json
import re
import shutil
import ssl
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager

import httpx
import psutil
import pytest
from playwright.sync_api import sync_playwright
from prometheus_client.parser import text_string_to_metric_families
from sklearn.metrics import recall_score, roc_auc_score

from middleboxes import self_signed
from oncofed.simulation.provisioning import free_port
from oncofed_client.prediction import Predictor
from oncofed_client.site.process import run_site
from oncofed_server.folder import ServerFolder
from oncofed_server.process import run_server
from oncofed_server.status import Status
from parties import events, make_federation, of_kind, wait_until
from studies import CHROMIUM_FLAGS, in_thread, run_study

MARKUP = "<script>document.title = 'run'</script>"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    made = make_federation(folder, 3, 30, validate_every=1, epsilon=40, test_fraction=0.4)
    run_study(made)
    ServerFolder.at(made.server).events().notice(MARKUP)
    return made


@contextmanager
def dashboard(server, *options):
    command = ["study", "dashboard", server, "--port", str(free_port()), *options]
    with psutil.Popen([sys.executable, "-m", "oncofed", *command], stdout=subprocess.PIPE) as child:
        try:
            yield child, child.stdout.readline().decode().split()[-1]
        finally:
            child.terminate()
        assert child.wait(10) == 0


def get(url, **options):
    return httpx.get(url, trust_env=False, **options)


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_shows_the_study_and_gives_its_models(finished, tmp_path):
    commits = of_kind(events(finished.server), "committed")
    with dashboard(finished.server) as (_, url), sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        page, requested, problems = browser.new_page(), [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.goto(url)
        assert page.inner_text("#activity") == "Finished: all rounds done."
        assert MARKUP in page.inner_text("ul")
        rows = [row.split() for row in page.locator("#sites tr").all_inner_texts()[1:]]
        assert [row[:3] for row in rows] == [
            [site, "finished", f"{weight:.2f}"] for site, weight in commits[-1]["weights"].items()
        ]
        assert (
            page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth > 0)")
            == [True] * 4
        )
        assert ([r for r in requested if not r.startswith("data:")], problems) == ([url], [])
        with page.expect_download() as download:
            page.locator("#versions a").first.click()
        download.value.save_as(tmp_path / "model.zip")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        for file in (finished.server / "model").iterdir():
            assert archive.read(f"model/{file.name}") == file.read_bytes()


def test_it_needs_its_secret_and_opens_to_others_only_over_tls(finished, run, tmp_path):
    with dashboard(finished.server) as (child, url):
        assert [c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"] == [
            "127.0.0.1"
        ]
        root, secret = url.rstrip("/").rsplit("/", 1)
        for path in ("", "metrics", f"{secret[:-1]}/", f"{secret}x/metrics", "%C3%A9/models/1.zip"):
            assert get(f"{root}/{path}").status_code == 403
        for path in ("models/4.zip", "signing.key", "models/..%2Fsigning.key"):
            assert get(url + path).status_code == 404
        metrics = samples(get(url + "metrics").text)
    assert (metrics["oncofed_model_version",], metrics["oncofed_server_up",]) == (3, 0)
    assert 39 < metrics["oncofed_member_epsilon", "site-2"] <= 40
    assert (finished.server / "dashboard.key").stat().st_mode & 0o777 == 0o600

    refusal = run("study", "dashboard", finished.server, "--listen", "0.0.0.0")
    assert (refusal.code, "in the clear" in refusal.error) == (2, True)
    self_signed(pem := tmp_path / "tls.pem", "dashboard")
    with dashboard(finished.server, "--tls", pem) as (_, url):
        assert url.startswith("https:")
        assert get(url, verify=ssl.create_default_context(cafile=pem)).status_code == 200


def test_a_site_has_its_exact_report_and_its_metrics(finished):
    site, predictor = finished.sites["site-1"], Predictor(finished.server / "model")
    tested = [own for name, own in finished.used("test") if name == "site-1"]
    labels = [own.case.label for own in tested]
    scores = [predictor.probability(finished.cache.load(own.key)) for own in tested]
    report = json.loads((site / "report.json").read_text())
    called = [score >= report["model"]["threshold"] for score in scores]
    federated, alone = report["sections"][0]["rows"]
    figures = {
        name: found.get("value") for name, found in federated["evaluation"]["figures"].items()
    }
    assert [figures[name] for name in ("auc", "sensitivity", "specificity")] == pytest.approx(
        [
            roc_auc_score(labels, scores),
            recall_score(labels, called),
            recall_score(labels, called, pos_label=0),
        ]
    )
    assert (alone["name"], set(alone["tests"])) == ("This site alone", {"delong", "mcnemar"})
    assert alone["evaluation"]["roc"] != federated["evaluation"]["roc"]
    metrics = samples((site / "metrics.prom").read_text())
    assert metrics["oncofed_site_epsilon",] == report["epsilon"]
    assert (metrics["oncofed_site_model_version",], metrics["oncofed_site_finished",]) == (3, 1)
    uploads = [e["size"] for e in of_kind(events(site), "sent") if e["kind"] == "Uploaded"]
    assert metrics["oncofed_site_sent_bytes_total", "Uploaded"] == sum(uploads)


def test_with_too_few_sites_it_says_for_whom_it_waits_and_spends_nothing(tmp_path, run):
    federation = make_federation(tmp_path, sites=2, per_site=4, rounds=1, round_deadline=1)
    server, (first, second) = federation.server, federation.sites.values()
    assert "The server is not running" in run("study", "status", server).output
    running = [in_thread(run_server, server), in_thread(run_site, first)]
    wait_until(lambda: any(site.is_connected for site in Status.of(server).sites))
    time.sleep(1.5)  # past the deadline
    shown = run("study", "status", server).output
    assert "1 of the 2 sites that a round needs are here. Missing: site-2." in shown
    assert re.search(r"site-1 +connected.*\nsite-2 +not connected", shown)
    assert not of_kind(events(first), "sent")
    for future in (*running, in_thread(run_site, second)):
        future.result(timeout=120)
    assert "Finished: all rounds done." in run("study", "status", server).output
