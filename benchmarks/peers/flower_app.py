"""Stock Flower's FedAvg, with no encryption, on its quickest runtime.

That is `run_simulation`: no network, no TLS, warm Ray workers and a poll of 0.1 s. `flwr run` polls
every 3 s, and a deployed SuperNode also starts a process for each message.
"""

import os
import sys
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from peers.job import Job, record_version
from peers.opacus_site import initial_head, local_round

client, server = ClientApp(), ServerApp()


@client.train()
def train(message, context):
    config = message.content["config"]
    state, weight = local_round(
        Job.load(Path(config["folder"])),
        context.node_config["partition-id"],
        config["server-round"] - 1,
        message.content["arrays"].to_torch_state_dict(),
    )
    content = {"arrays": ArrayRecord(state), "metrics": MetricRecord({"num-examples": weight})}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid, context):
    job = Job.load(folder := Path(sys.argv[1]))
    FedAvg(fraction_evaluate=0, min_train_nodes=job.sites, min_available_nodes=job.sites).start(
        grid=grid,
        initial_arrays=ArrayRecord(initial_head(job).state_dict()),
        num_rounds=job.rounds,
        train_config=ConfigRecord({"folder": str(folder)}),
        evaluate_fn=lambda n, arrays: record_version(folder, n, arrays.to_torch_state_dict()),
    )


if __name__ == "__main__":
    sites, cores = Job.load(Path(sys.argv[1])).sites, len(os.sched_getaffinity(0))
    workers = {"init_args": {"num_cpus": min(sites, cores)}}
    one_core_each = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, client, sites, backend_config=workers | one_core_each)
