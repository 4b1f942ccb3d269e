"""Flower's own SecAgg+ workflow and client mod, at their defaults, in one process."""

import copy
import time

import numpy as np

import oncofed_common.flower  # noqa: F401  (it switches Flower's telemetry off)
from protection_inputs import WATCH_SECONDS, Costs, largest_error, mean_update, update_of
from side_by_side import PeakMemory

# isort: split
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.task_identity import TaskIdentity

EXAMPLES = 1000  # the workflow's max_weight, at which it quantises most finely


class DirectGrid:
    """Hands each message straight to its node. Nothing is serialised or signed."""

    def __init__(self, updates):
        self.costs, self._updates = Costs(), updates
        self._contexts = {node: _context(node) for node in updates}

    def send_and_receive(self, messages, timeout=None):
        return [self._answer(message) for message in messages]

    def _answer(self, message):
        share = 1 / len(self._updates)
        self.costs.bytes_down += _size(message) * share
        message.content = copy.deepcopy(message.content)  # the mod alters it, and nodes share one
        started = time.process_time()
        reply = secaggplus_mod(message, self._contexts[message.metadata.dst_node_id], self._train)
        self.costs.site_seconds += (time.process_time() - started) * share
        self.costs.bytes_up += _size(reply) * share
        return reply

    def _train(self, message, context):
        parameters = ndarrays_to_parameters(self._updates[context.node_id])
        result = FitRes(Status(Code.OK, ""), parameters, EXAMPLES, {})
        return Message(compat.fitres_to_recorddict(result, keep_input=False), reply_to=message)


def measure(sites, tensor_sizes):
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    ends, nodes = np.cumsum(tensor_sizes), range(2, sites + 2)
    updates = [np.split(update_of(site, ends[-1]), ends[:-1]) for site in range(sites)]
    grid, server = DirectGrid(dict(zip(nodes, updates, strict=True))), LegacyContext(_context(1))
    for node in nodes:
        server.client_manager.register(GridClientProxy(node, grid, run_id=1))
    model = ndarrays_to_parameters([np.zeros(size, np.float32) for size in tensor_sizes])
    server.state[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(model, keep_input=False)
    server.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})

    workflow = SecAggPlusWorkflow(num_shares=sites, reconstruction_threshold=sites * 4 // 5)
    with PeakMemory(WATCH_SECONDS) as memory:
        started = time.process_time()
        workflow(grid, server)
        seconds = time.process_time() - started

    costs = grid.costs
    costs.server_seconds = seconds - costs.site_seconds * sites
    costs.peak_bytes = memory.bytes
    mean = compat.arrayrecord_to_parameters(server.state[MAIN_PARAMS_RECORD], keep_input=False)
    found = np.concatenate(parameters_to_ndarrays(mean))
    costs.error = largest_error(found, mean_update(sites, ends[-1]))
    return costs


def _context(node):
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


def _size(message):
    """Its arrays and byte strings. Flower's own count refuses what its mod sends."""
    content = message.content
    values = [value for record in content.config_records.values() for value in record.values()]
    parts = [part for value in values for part in (value if isinstance(value, list) else [value])]
    arrays = sum(record.count_bytes() for record in content.array_records.values())
    return arrays + sum(len(part) for part in parts if isinstance(part, bytes))
