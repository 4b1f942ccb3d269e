"""The training script that NVFlare runs at each site, through its Client API."""

import sys
from pathlib import Path

import nvflare.client as flare

from peers.job import Job, record_version
from peers.opacus_site import local_round

job = Job.load(folder := Path(sys.argv[1]))
flare.init()
site = int(flare.get_site_name().removeprefix("site-")) - 1
while flare.is_running():
    received = flare.receive()
    done = received.current_round
    if site == 0:  # the server never sees the model in the clear
        record_version(folder, done, received.params)
    state, weight = local_round(job, site, min(done, job.rounds - 1), received.params)
    flare.send(flare.FLModel(params=state, meta={"NUM_STEPS_CURRENT_ROUND": weight}))
