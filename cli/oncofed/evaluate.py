"""`oncofed evaluate`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from oncofed.outputs import require_writable
from oncofed.prepare import existing_cache, prepare_with_progress, report
from oncofed.scored_images import ScoredImages
from oncofed.subgroups import subgroups
from oncofed.terminal import plain_console, show_results
from oncofed_client.manifest import read_manifest
from oncofed_client.prediction import Predictor
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.table import column_name
from oncofed_common.errors import InputError
from oncofed_common.evidence.report import Headcount, Report, Row, Section
from oncofed_common.evidence.report_files import write_report
from oncofed_common.storage import require_unused
from oncofed_common.tasks import find_task


def evaluate(
    model: Path,
    manifest: Path,
    out: Path,
    *,
    by: Sequence[str],
    tests_only: bool,
    prepared: Path | None,
    nnunet: Path | None,
) -> None:
    require_unused(out)
    require_writable(out)
    console, predictor = plain_console(), Predictor(model)
    description, columns = predictor.description, list(dict.fromkeys(map(column_name, by)))
    cases = read_manifest(manifest, find_task(description.task), columns)
    if tests_only and not (cases := [case for case in cases if case.split == "test"]):
        raise InputError(f"No row of {manifest} has the split 'test'. Drop --test-only.")
    groups = {column: subgroups(column, cases) for column in columns}
    recipe = Recipe.of_model(description, nnunet)
    with tempfile.TemporaryDirectory() as scratch:
        cache = existing_cache(prepared) if prepared else VolumeCache(Path(scratch))
        cohort = prepare_with_progress(console, cases, recipe, cache, None)
        scored = ScoredImages.of(console, predictor, cohort, cache)
        if not scored.cases:
            raise InputError(
                f"No case in {manifest} can be used. The first, '{cases[0].name}': "
                f"{cohort[0].reason}. Image paths are relative to the manifest."
            )
        out.mkdir(mode=0o700, parents=True, exist_ok=True)
        report(console, out, description.task, cohort, cache)
    scored.write(out / "predictions.csv")
    scores = scored.scores(description.threshold)
    left_out = len(cases) - len({case.row.number for case in scored.cases})
    marked = sum(case.split in ("train", "validation") for case in cases)
    notes = {
        f"Quality control left out {left_out} of {len(cases)} cases. See qc.html.": left_out,
        f"The manifest marks {marked} of these cases for training or validation. A model that has "
        "seen them looks better than it is: --test-only leaves them out.": marked,
        "A slide counts as the patches sampled from it.": any(own.patch_labels for own in cohort),
    }
    share, patients = float(scores.labels.mean()), int(scores.patients.max()) + 1
    headcount = Headcount(patients=patients, images=len(scores.labels), positive_share=share)
    evaluation = Report(
        title=f"A model of {description.task} on {manifest.name}",
        task=description.task,
        positive_label=description.positive_label,
        synthetic=any(case.is_synthetic for case in cases),
        may_leave_hospital=all(case.is_synthetic for case in cases),
        notes=tuple(note for note, applies in notes.items() if applies),
        cohort={manifest.name: {"test": headcount}},
        sections=(
            Section(title="All patients", rows=(Row.of("The model", scores),), is_drawn=True),
            *(
                Section.by_group(
                    f"By {column}", {n: scores[scored.among(r)] for n, r in own.items()}
                )
                for column, own in groups.items()
            ),
        ),
        model=description,
    )
    show_results(console, evaluation, write_report(evaluation, out))
