"""The patients that quality control uses, and the outlined tumor that the brain mask keeps.

python benchmarks/brain_masks.py MANIFEST

MANIFEST is one for the brain-mri task, with the further columns `site` and `tumour_outline`.
Cases run on one thread, with default settings.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import SimpleITK as sitk  # noqa: N813
from threadpoolctl import threadpool_limits

from oncofed_client.findings import UnusableImageError
from oncofed_client.manifest import read_manifest
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.radiology.resampling import resample_mask
from oncofed_client.radiology.volume_files import read_volume_file
from oncofed_common.tasks import TASKS, resolve_settings


def measure_kept_fraction(mask, outline):
    """Return the fraction of the voxels of `outline` that lie inside `mask`."""
    outline = outline.turned()
    return resample_mask(mask, outline.grid).voxels[outline.voxels > 0].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    manifest = parser.parse_args().manifest
    threadpool_limits(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    task = TASKS["brain-mri"]
    recipe = Recipe.of(task, resolve_settings("brain-mri", None, {}))
    used_by_site = defaultdict(list)
    kept_fractions = []
    cpu_seconds = []
    for case in read_manifest(manifest, task, required=("site", "tumour_outline")):
        site_results = used_by_site[case.row.cells["site"]]
        start_time = time.process_time()
        try:
            found = recipe.find(case.source)
            processed, _ = found.process()
        except UnusableImageError as error:
            site_results.append(False)
            print(f"{case.patient}: rejected: {error}", flush=True)
            continue
        cpu_seconds.append(time.process_time() - start_time)
        reasons = [str(f) for f in (*processed.findings, *found.findings()) if f.holds]
        site_results.append(not reasons)
        outline = read_volume_file(manifest.parent / case.row.cells["tumour_outline"])
        kept = ""
        if outline.voxels.any():
            fraction = measure_kept_fraction(processed.mask, outline)
            kept = f", {fraction:.1%} of the tumor inside"
            if not reasons:
                kept_fractions.append(fraction)
        status = "; ".join(reasons) or "used"
        print(f"{case.patient}: {status}{kept}, {cpu_seconds[-1]:.1f} CPU s", flush=True)
    used_by_site["all sites"] = [used for results in used_by_site.values() for used in results]
    for site, results in used_by_site.items():
        print(f"{site}: {sum(results)} of {len(results)} used ({np.mean(results):.0%})")
    print(
        f"At least 95% of the tumor is inside the mask in {sum(f >= 0.95 for f in kept_fractions)} "
        f"of {len(kept_fractions)} used cases; the least is {min(kept_fractions):.1%}."
    )
    print(f"CPU s per case: median {np.median(cpu_seconds):.1f}, maximum {max(cpu_seconds):.1f}")


if __name__ == "__main__":
    main()
