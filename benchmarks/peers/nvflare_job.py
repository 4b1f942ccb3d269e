"""NVFlare's own recipe for FedAvg under TenSEAL, which needs provisioned parties over TLS."""

import sys
from pathlib import Path

from nvflare.app_opt.pt.recipes.fedavg_he import FedAvgRecipeWithHE
from nvflare.recipe import PocEnv

from peers.job import Job
from peers.opacus_site import initial_head

job = Job.load(folder := Path(sys.argv[1]))
shape = {"in_features": initial_head(job).in_features, "out_features": 1}
recipe = FedAvgRecipeWithHE(
    model={"class_path": "torch.nn.Linear", "args": shape},
    min_clients=job.sites,
    num_rounds=job.rounds + 1,  # a site sees a round's result only in the next
    train_script=str(Path(__file__).with_name("nvflare_site.py")),
    train_args=str(folder),
    server_memory_gc_rounds=0,
)
if job.poll_seconds:
    recipe.add_server_config({"server": {"task_request_interval": job.poll_seconds}})
run = recipe.execute(PocEnv(num_clients=job.sites, use_he=True, extra={"login_timeout": 120}))
run.get_result(clean_up=False)
