"""Peak memory of `prepare`, and of training from its cache, for synthetic chest CT cohorts."""

import argparse
import tempfile
from pathlib import Path

from oncofed.simulation.phantoms.cohort import write_phantoms
from simulation import measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", default=[100, 1000])
    for count in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            manifest = write_phantoms(folder / "phantoms", "lung-ct", 2, count // 2, seed=0)
            data, prepared = ["--task", "lung-ct", "--manifest", manifest], folder / "prepared"
            training = [
                "--prepared",
                prepared,
                "--sites",
                2,
                "--rounds",
                1,
                "--out",
                folder / "run",
            ]
            for step, arguments in (
                ("prepare", ["prepare", *data, "--out", prepared]),
                ("prepare again", ["prepare", *data, "--out", prepared]),
                ("simulate", ["simulate", *data, *training]),
            ):
                seconds, peak = measure(arguments)
                cache = sum(file.stat().st_size for file in (prepared / "cache").iterdir())
                print(
                    f"{count} cases, {step}: {seconds:.0f} s, {peak / 1e9:.2f} GB "
                    f"(the cache holds {cache / 1e9:.1f} GB)",
                    flush=True,
                )


if __name__ == "__main__":
    main()
