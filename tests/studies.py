"""Running a small study in this process, or playing its server by hand."""

import csv
import threading
from concurrent.futures import Future

from oncofed_client.site.participant import Participant
from oncofed_client.site.process import run_site
from oncofed_common import messages as m
from oncofed_common.hashing import digest
from oncofed_common.models.global_model import GlobalModel
from oncofed_server.process import run_server
from parties import events, of_kind

CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update"]


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def in_thread(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def start_sites(federation):
    return [in_thread(run_site, folder) for folder in federation.sites.values()]


def run_study(federation):
    """The real server and sites over TLS on loopback, as threads. Returns the server's events."""
    for future in [in_thread(run_server, federation.server), *start_sites(federation)]:
        future.result(timeout=300)
    return events(federation.server)


def contributors(all_events):
    return [sorted(event["weights"]) for event in of_kind(all_events, "committed")]


def notices(all_events):
    return "\n".join(event["text"] for event in of_kind(all_events, "notice"))


class Rehearsal:
    """Plays the server by hand, so that a test can ask what the real one never would."""

    def __init__(self, federation):
        self.federation = federation
        self.study = federation.study
        self.sites = {name: Participant(folder) for name, folder in federation.sites.items()}
        self.model = GlobalModel(self.study, federation.server / "initial.safetensors")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for site in self.sites.values():
            site.close()

    def restart(self, name):
        self.sites[name].close()
        self.sites[name] = Participant(self.federation.sites[name])

    def join(self):
        content = (self.federation.server / "initial.safetensors").read_bytes()
        welcome = m.Welcome(initial_model=content)
        return {name: site.handle(welcome) for name, site in self.sites.items()}

    def target(self, **changes):
        fields = {
            "version": self.model.version,
            "digest": self.model.digest(),
            "centre": tuple(self.model.centre.tolist()),
            "updates_after": self.model.version,
            "updates": (),
        }
        return m.ModelTarget(**fields | changes)

    def train(self, name):
        return self.sites[name].handle(m.Train(model=self.target(), sit_out=False))

    def upload_request(self, **changes):
        mask = self.model.blocks.full_mask()
        fields = {
            "study": self.study.digest,
            "round": 1,
            "name": "values",
            "model": self.model.digest(),
            "mask": digest(mask),
            "steps": (0.01,) * len(self.model.blocks.tensor_sizes),
            "weights": dict.fromkeys(self.sites, 1.0),
        }
        return m.Upload(terms=m.SumTerms(**fields | changes), mask=mask)

    def upload(self, **changes):
        request = self.upload_request(**changes)
        for name in self.sites:
            self.train(name)
        return request.terms, {name: site.handle(request) for name, site in self.sites.items()}

    def endorse(self, name, terms, uploads):
        dealings = {
            dealer: m.Dealing(upload_hash=digest(upload.ciphertext), box=upload.boxes[name])
            for dealer, upload in uploads.items()
        }
        return self.sites[name].handle(m.Endorse(terms=terms, dealings=dealings)).signature
