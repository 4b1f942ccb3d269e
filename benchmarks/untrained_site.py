"""`oncofed site run` with a fixed update in place of its training, for a round with none in it."""

import sys
from pathlib import Path
from unittest import mock

from oncofed.__main__ import main
from oncofed_client.training import dp_sgd
from peers.job import fixed_update


def _fixed(network, *_, **__):
    site = int(Path(sys.argv[3]).name.removeprefix("site-")) - 1
    return fixed_update(site, len(network.weights)), {}


with mock.patch.object(dp_sgd, "train", _fixed):
    main()
