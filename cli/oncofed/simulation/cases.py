"""A simulation's cases: read or made, dealt to the sites, and prepared."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from rich.console import Console

from oncofed.prepare import CACHE, describe, existing_cache, prepare_with_progress, report
from oncofed.simulation.medmnist import unpack_medmnist
from oncofed.simulation.options import DEFAULT_PHANTOMS, DEFAULT_SITES, Options, require_threshold
from oncofed.simulation.partition import (
    Partition,
    partition_cases,
    require_learnable,
    under_resourced,
)
from oncofed.simulation.phantoms.cohort import write_phantoms
from oncofed_client.manifest import Case, read_manifest, require_files
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import PreparedCase
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.preparation.report import badness
from oncofed_common.errors import InputError
from oncofed_common.tasks import find_task

# With more cases left out than this, the manifest or the task is probably the wrong one.
MAX_LEFT_OUT_SHARE = 0.5

SiteCases = dict[str, list[PreparedCase]]


def read_cases(options: Options) -> list[Case]:
    data, out = options.data, options.out
    if data.manifest is None:
        sites, per_site = data.sites or DEFAULT_SITES, data.phantoms or DEFAULT_PHANTOMS
        shutil.rmtree(out / "phantoms", ignore_errors=True)  # of a comparison that is resumed
        manifest = write_phantoms(out / "phantoms", options.task, sites, per_site, options.seed)
    else:
        is_npz = data.is_medmnist
        manifest = unpack_medmnist(data.manifest, out / "medmnist") if is_npz else data.manifest
    required = [data.site_column] if data.site_column else []
    cases = read_manifest(manifest, find_task(options.task), required)
    require_files(manifest, cases)
    return cases


def deal_cases(options: Options, cases: Sequence[Case]) -> Partition:
    data = options.data
    sites = data.sites or DEFAULT_SITES
    partition = partition_cases(
        cases, options.settings, options.seed, data.site_column or sites, data.deal
    )
    last = list(partition)[-1]
    partition[last] = under_resourced(
        partition[last], data.small_site or 1, data.degrade_site, options.seed
    )
    if data.evaluation_site:
        partition[last] = [replace(case, split="test") for case in partition[last]]
    if data.manifest:
        require_learnable((c for own in partition.values() for c in own), str(data.manifest))
    if data.sites not in (None, len(partition)):
        raise InputError(
            f"--sites is {sites}, but '{data.split_by}' has {len(partition)} values. Drop --sites."
        )
    require_threshold(options.settings, len(partition))
    return partition


def cache_of(options: Options) -> VolumeCache:
    prepared = options.data.prepared
    return existing_cache(prepared) if prepared else VolumeCache(options.out / CACHE)


def prepare_sites(
    console: Console, options: Options, partition: Partition, cache: VolumeCache
) -> SiteCases:
    cases = [case for own in partition.values() for case in own]
    by_row = {own.case.row.number: own for own in prepare_cohort(console, options, cases, cache)}
    return {site: [by_row[case.row.number] for case in own] for site, own in partition.items()}


def prepare_cohort(
    console: Console, options: Options, cases: Sequence[Case], cache: VolumeCache
) -> list[PreparedCase]:
    recipe = Recipe.of(find_task(options.task), options.settings.architecture, options.data.nnunet)
    cases = sorted(cases, key=lambda case: case.row.number)
    prepared = prepare_with_progress(console, cases, recipe, cache, workers=None)
    rows = _one_for_each_row(prepared)
    left_out = [own for own in rows if not own.is_used]
    if len(left_out) > MAX_LEFT_OUT_SHARE * len(rows):
        raise InputError(
            f"{len(left_out)} of {len(rows)} cases cannot be used. The first is "
            f"{describe(left_out[0])}. Run oncofed prepare for a report on each."
        )
    if left_out:
        used = (own.case for own in rows if own.is_used)
        require_learnable(used, "Without the cases left out, the manifest")
    report(console, options.out, options.task, rows, cache)
    return prepared


def _one_for_each_row(prepared: Sequence[PreparedCase]) -> list[PreparedCase]:
    """A comparison may prepare a row at several JPEG qualities. The worst verdict stands for it."""
    versions = groupby(prepared, key=lambda own: own.case.row.number)
    return [max(own, key=badness) for _, own in versions]
