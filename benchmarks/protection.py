"""One round's protection: select, quantise, encrypt, add and decrypt, beside CKKS and SecAgg+.

python benchmarks/protection.py [--whole]
"""

import argparse
import tempfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from oncofed_common.tasks import WHOLE_NETWORK
from side_by_side import in_own_process, print_comparison, require_agreement

SITES, MANY_SITES = 5, 50
CKKS, SECAGG = "TenSEAL CKKS as NVFlare sets it", "Flower SecAgg+"
# In units of an update's RMS: half of our 8-bit step, and SecAgg+'s whole step of 16 / 2^22.
TOLERANCES = {"oncofed": 0.063, CKKS: 0.001, SECAGG: 0.004}
# A head with as many values as the whole network's mask keeps, of which all are sent.
SPARSE_SIZED = WHOLE_NETWORK | {
    "trainable": "head",
    "stages": 1,
    "head_widths": (2048, 2129),
    "keep_fraction": 1,
}


def call(module, function, *arguments):
    """Imported only here, so that no side's memory holds another's libraries."""
    return getattr(import_module(module), function)(*arguments)


def run_ours(sites, settings, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        federation, sizes = in_own_process(
            call, "protection_ours", "prepare", Path(scratch), sites, settings
        )
        return in_own_process(call, "protection_ours", "measure", rounds, *federation), sizes


def run_peer(module, sizes):
    return in_own_process(call, module, "measure", SITES, sizes)


def scaled(costs, factor):
    names = ("site_seconds", "server_seconds", "bytes_up", "bytes_down")
    return replace(costs, peak_bytes=None, **{n: getattr(costs, n) * factor for n in names})


def report(work, sides):
    seconds = {name: (costs.seconds(SITES), costs.peak_bytes) for name, costs in sides.items()}
    print_comparison(f"{work}: CPU of {SITES} sites and the server, in one process", seconds)
    for name, costs in sides.items():
        require_agreement(f"{name}, largest error over RMS", costs.error, TOLERANCES[name])
    uploads = {name: (costs.bytes_up / 1e6, None) for name, costs in sides.items()}
    print_comparison(f"{work}: a site's upload", uploads, "MB")
    both = {name: ((c.bytes_up + c.bytes_down) / 1e6, None) for name, c in sides.items()}
    print_comparison(f"{work}: a site's upload and download, without transport", both, "MB")


def report_breadth(few, many):
    print(
        f"\nThe secure sum with {SITES} and {MANY_SITES} sites, in a first round with memory traced"
    )
    for title, name, unit in [
        ("A site's CPU seconds", "site_seconds", 1),
        ("A site's working memory, MB", "site_allocated", 1e6),
        ("A site's upload, MB", "bytes_up", 1e6),
        ("The server's CPU seconds", "server_seconds", 1),
        ("The server's working memory, MB", "server_allocated", 1e6),
    ]:
        small, large = getattr(few, name) / unit, getattr(many, name) / unit
        print(f"  {title:<52}{small:10.2f}{large:10.2f}{large / small:8.1f}x")
    require_agreement("largest error over RMS", many.error, TOLERANCES["oncofed"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole", action="store_true", help="run dense CKKS in full, not scaled")
    is_whole = parser.parse_args().whole

    (few, ours), sizes = run_ours(SITES, SPARSE_SIZED, rounds=2)
    sparse = [sum(sizes)]
    ckks, secagg = run_peer("protection_ckks", sparse), run_peer("protection_secagg", sparse)
    report(f"{sparse[0]:,} values, all sent", {"oncofed": ours, CKKS: ckks, SECAGG: secagg})

    (_, ours), dense = run_ours(SITES, WHOLE_NETWORK, rounds=2)
    if is_whole:
        ckks = run_peer("protection_ckks", dense)
        print("\nDense CKKS ran one tensor at a time, which understates its memory.")
    else:
        ran, needed = (call("protection_ckks", "ciphertexts", s) for s in (sparse, dense))
        ckks = scaled(ckks, needed / ran)
        print(f"\nDense CKKS is scaled from the {ran:,} ciphertexts above to {needed:,}.")
        print("--whole runs them all.")
    sides = {"oncofed": ours, CKKS: ckks, SECAGG: run_peer("protection_secagg", dense)}
    report(f"The paper's network, {sum(dense):,} values", sides)

    (many,), _ = run_ours(MANY_SITES, SPARSE_SIZED, rounds=1)
    report_breadth(few, many)


if __name__ == "__main__":
    main()
