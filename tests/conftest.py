import signal
import sys
from collections import namedtuple

import hypothesis
import pytest
import torch

from oncofed.__main__ import main
from oncofed_client.site.participant import Participant
from parties import make_federation
from studies import Rehearsal

Result = namedtuple("Result", "code error output")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    torch.set_num_threads(1)  # several sites share the test process


@pytest.fixture
def rehearsal(tmp_path):
    """Five approved sites that have joined, driven by hand in place of a server."""
    with Rehearsal(make_federation(tmp_path)) as opened:
        opened.join()
        yield opened


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this machine has no CUDA device")
    return torch.device(request.param)


@pytest.fixture
def run(monkeypatch, capsys):
    """The command in this process."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["oncofed", *map(str, arguments)])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as ending:
            main()
        printed = capsys.readouterr()
        return Result(ending.value.code, printed.err, printed.out)

    return call


@pytest.fixture
def intercept(monkeypatch):
    """Route every site's handling through `hook(site, request, handle)`."""
    handle = Participant.handle

    def install(hook):
        def patched(self, request):
            return hook(self.folder.site_file.parent.name, request, lambda: handle(self, request))

        monkeypatch.setattr(Participant, "handle", patched)

    return install
