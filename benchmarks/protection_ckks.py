"""TenSEAL's CKKS, with the parameters and the steps of NVFlare 2.9.

The parameters are the defaults of `nvflare.lighter.impl.he.HEBuilder`. As in `nvflare.app_opt.he`,
sites encrypt tensor by tensor, the server adds and divides, and every site decrypts.
"""

import os
import time

import numpy as np
import tenseal

from protection_inputs import WATCH_SECONDS, Costs, largest_error, update_of
from side_by_side import PeakMemory

DEGREE = 8192
PRIME_BITS = [60, 40, 40]
SCALE_BITS = 40


def ciphertexts(tensor_sizes):
    return sum(-(-size // (DEGREE // 2)) for size in tensor_sizes)


def measure(sites, tensor_sizes):
    """One tensor at a time, so it needs less memory than NVFlare, which holds whole models."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # TenSEAL warns of every long vector
    at_site, at_server = _contexts()
    ends, costs = np.cumsum(tensor_sizes), Costs()
    updates = [np.split(update_of(site, ends[-1]), ends[:-1]) for site in range(sites)]
    with PeakMemory(WATCH_SECONDS) as memory:
        for tensors in zip(*updates, strict=True):
            started = time.process_time()
            uploads = [tenseal.ckks_vector(at_site, tensor).serialize() for tensor in tensors]
            uploaded = time.process_time()
            total = tenseal.ckks_vector_from(at_server, uploads[0])
            for upload in uploads[1:]:
                total += tenseal.ckks_vector_from(at_server, upload)
            download = (total * (1 / sites)).serialize()
            added = time.process_time()
            for _ in range(sites):
                mean = tenseal.ckks_vector_from(at_site, download).decrypt()
            costs.site_seconds += (uploaded - started + time.process_time() - added) / sites
            costs.server_seconds += added - uploaded
            costs.bytes_up += sum(map(len, uploads)) / sites
            costs.bytes_down += len(download)
            costs.error = max(costs.error, largest_error(mean, np.mean(tensors, axis=0)))
    costs.peak_bytes = memory.bytes
    return costs


def _contexts():
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS,
        poly_modulus_degree=DEGREE,
        coeff_mod_bit_sizes=PRIME_BITS,
        encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
    )
    context.generate_relin_keys()
    context.global_scale = 2**SCALE_BITS
    return (
        tenseal.context_from(context.serialize(save_secret_key=is_site, save_galois_keys=False))
        for is_site in (True, False)
    )
