"""Run `oncofed simulate` for several seeds; report accuracy, bytes, time and peak memory.

python benchmarks/simulation.py --seeds 0 1 2 -- --manifest labels.csv
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from side_by_side import run_python


def measure(arguments):
    """The wall seconds and peak bytes of one oncofed command."""
    return run_python("-m", "oncofed", *arguments)


def simulate(arguments, out):
    seconds, peak = measure(["simulate", *arguments, "--out", out])
    summary = json.loads((out / "summary.json").read_text())
    return summary | {"wall_seconds": seconds, "peak_bytes": peak}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", default=["0"])
    parser.add_argument("arguments", nargs="*", help="passed to oncofed simulate")
    options = parser.parse_args()
    aucs = []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = simulate([*options.arguments, "--seed", seed], Path(folder, "run"))
        aucs += [run["test_auc"]] if run["test_auc"] is not None else []
        print(
            f"seed {seed}: test AUC {run['test_auc']} on {run['test_cases']} "
            f"{'synthetic ' if run['synthetic'] else ''}cases, ε {run['epsilon']}, "
            f"{run['rounds']} rounds, {run['trained_parameters']:,} of {run['parameters']:,} "
            f"parameters trained, {run['upload_bytes_per_site_round'] / 1e6:.2f} MB up and "
            f"{run['download_bytes_per_site_round'] / 1e6:.2f} MB down per site and round, "
            f"{run['wall_seconds']:.0f} s, {run['peak_bytes'] / 1e9:.1f} GB",
            flush=True,
        )
    if len(aucs) > 1:
        print(f"mean test AUC {statistics.mean(aucs):.3f} over {len(aucs)} seeds")


if __name__ == "__main__":
    main()
