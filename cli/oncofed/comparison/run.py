"""The course of a comparison."""

from dataclasses import replace

from oncofed.comparison.folds import make_folds
from oncofed.comparison.methods import methods
from oncofed.comparison.plan import Design, Plan, runs_folder
from oncofed.comparison.report import Result, comparison_report
from oncofed.comparison.runs import Runner
from oncofed.simulation.cases import cache_of, read_cases
from oncofed.simulation.options import Options
from oncofed.terminal import plain_console, progress_bar, show_results
from oncofed_client.manifest import Case
from oncofed_client.training.network import Network
from oncofed_common.errors import InputError
from oncofed_common.evidence.report_files import write_report
from oncofed_common.hashing import content_hash, file_hash
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.models.pretrained import initial_model
from oncofed_common.storage import exclusive_use, write_atomically


def compare(options: Options, design: Design) -> None:
    console, out, cache = plain_console(), options.out, cache_of(options)
    if options.settings.sites_per_round:
        raise InputError("A comparison invites every site to each round. Remove sites_per_round.")
    runs_folder(out).mkdir(mode=0o700, parents=True, exist_ok=True)
    with exclusive_use(out):
        initial, initial_file = (
            initial_model(options.settings, options.seed),
            out / "initial.safetensors",
        )
        (plan := _plan(options, design, initial)).require_same_as(out / "plan.json")
        folds, prepared = make_folds(console, options, design, _load_cases(options), cache)
        plan.save(out / "plan.json")
        write_atomically(initial_file, initial)
        model, results = GlobalModel(plan, initial_file), []
        runner = Runner(runs_folder(out), Network(options.settings, model, cache.load), model)
        rows = methods(options.settings, folds[0].cohorts, design.parts)
        for place, method in enumerate(rows, start=1):
            tried, candidates = [], method.candidates(design.rates)
            title = f"Row {place} of {len(rows)}: {method.part or 'the study'}"
            with progress_bar(console, title) as advance:
                for candidate in candidates:
                    tried.append(Result(candidate, []))
                    for fold in folds:
                        tried[-1].runs.append(runner.run(candidate, fold))
                        advance(1, len(candidates) * len(folds))
            results.append(max(tried, key=lambda result: result.validation_auc))
            console.print(f"{title} is done")
        report = comparison_report(options, folds, results, prepared)
        show_results(console, report, write_report(report, out))


def _load_cases(options: Options) -> list[Case]:
    """Reuse a resumed comparison's phantoms, which another release would generate differently."""
    data = options.data
    manifest = options.out / "phantoms/manifest.csv"
    if data.manifest is None and manifest.is_file() and (options.out / "plan.json").exists():
        data = replace(data, manifest=manifest, phantoms=None, split_by=data.site_column)
        options = replace(options, data=data)
    return read_cases(options)


def _plan(options: Options, design: Design, initial: bytes) -> Plan:
    data = options.data
    making = (
        data.sites,
        data.site_column,
        data.deal,
        data.phantoms,
        data.small_site,
        data.degrade_site,
    )
    return Plan(
        task=options.task,
        settings=options.settings,
        seed=options.seed,
        folds=design.folds,
        flipped_share=design.flipped_share,
        sites=" ".join(map(str, making)),
        manifest=file_hash(data.manifest) if data.manifest and data.manifest.is_file() else "",
        initial_model=content_hash(initial),
    )
