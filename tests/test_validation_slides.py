"""Synthetic validation slides, from approval through their release to the model's threshold."""

import numpy as np
import pytest

import oncofed
from oncofed.simulation import provisioning
from oncofed.simulation.phantoms.tissue import tissue
from oncofed.simulation.provisioning import provision
from oncofed_client.manifest import read_manifest
from oncofed_client.pathology.streaming import survey_slide
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import prepare_cases
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.privacy import releases
from oncofed_client.site.closing import close_site
from oncofed_client.site.withdrawal import withdraw_patient
from oncofed_client.tile_store import TileStore
from oncofed_common import messages
from oncofed_common.calibration import Calibration
from oncofed_common.errors import ProtocolError
from oncofed_common.models.folder import load_description
from oncofed_common.models.pretrained import initial_model
from oncofed_common.slide_calibration import SlideCalibration
from oncofed_common.slide_calibration_fit import SlideScoreModel
from oncofed_common.tasks import TASKS, resolve_settings
from parties import events, of_kind
from slides import square, write_geojson, write_mosaic
from studies import Rehearsal, run_study

TASK = TASKS["lymph-node"]
SMALL_SETTINGS = {
    "pretrained": "random",
    "input_size": (32, 32),
    "microns_per_pixel": 2.91,
    "patches_per_slide": 16,
    "orientations": 1,
    "stages": 2,
    "rounds": 2,
}
# Each slide's site, label and split. Only site-1 has validation slides.
SLIDES = [
    ("site-1", 1, "train"),
    ("site-2", 1, "train"),
    ("site-1", 0, "validation"),
    ("site-1", 1, "validation"),
]


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    generator = np.random.default_rng(0)
    patches = [tissue(generator, int(index >= 6), np.full(3, 0.5)) for index in range(12)]
    lines = ["image,patient_id,label,annotation,split"]
    for index, (_, label, split) in enumerate(SLIDES):
        layout = np.pad(generator.integers(6, size=(10, 10)), 1, constant_values=-1)
        layout[3:6, 3:6] += 6 * label
        write_mosaic(directory / f"{index}.tif", patches, layout)
        write_geojson(directory / f"{index}.json", *[("Tumor", square(288, 288, 288))] * label)
        lines.append(f"{index}.tif,p{index},{label},{index}.json,{split}")
    (directory / "slides.csv").write_text("\n".join(lines))
    (directory / "validation.csv").write_text("image\n2.tif\n3.tif\n")
    recipe = Recipe.of(TASK, resolve_settings("lymph-node", None, SMALL_SETTINGS).architecture)
    cases = read_manifest(directory / "slides.csv", TASK)
    return directory, recipe, prepare_cases(cases, recipe, VolumeCache(directory / "cache"))


def provision_study(root, cohort, **changes):
    directory, _, prepared = cohort
    settings = resolve_settings("lymph-node", None, SMALL_SETTINGS | changes)
    by_site = {}
    for (site, _, _), case in zip(SLIDES, prepared, strict=True):
        by_site.setdefault(site, []).append(case)
    cache = VolumeCache(directory / "cache")
    return provision(root, "lymph-node", settings, initial_model(settings, 0), by_site, cache)


def list_stored_slides(site):
    return {path.stem for path in (site / "cache").glob("*.tiles")}


def build_request(rehearsal):
    prior = SlideScoreModel.from_patches((), Calibration())
    return messages.EvaluateSlides(
        model=rehearsal.target(),
        calibration=Calibration(),
        slide_calibration=prior.fit_calibration(),
        edges=prior.edges,
    )


def test_sites_score_their_validation_slides_as_predict_does(cohort, tmp_path, monkeypatch, run):
    directory, _, _ = cohort
    scores = []
    compute_score = SlideCalibration.compute_score

    def record_score(calibration, logits):
        scores.append(compute_score(calibration, logits))
        return scores[-1]

    monkeypatch.setattr(SlideCalibration, "compute_score", record_score)
    federation = provision_study(tmp_path, cohort, privacy=False, learning_rate=0.3)
    run_study(federation)
    model = federation.server / "model"
    normal, tumor = oncofed.predict(model, directory / "validation.csv")

    assert len(scores) == 4
    assert scores[:2] == pytest.approx(scores[2:], abs=1e-4)
    description = load_description(model)
    assert normal.probability < description.slide_threshold < tumor.probability
    assert description.slide_threshold == description.slide_calibration.threshold
    for site, slide_count in zip(federation.sites.values(), (1, 0), strict=True):
        assert load_description(site / "model") == description
        sent = of_kind(events(site), "sent")
        (entry,) = (own for own in sent if own["asked"]["kind"] == "EvaluateSlides")
        counts = np.reshape(entry["content"]["histogram"]["values"], (2, -1))
        assert counts.sum(axis=1).tolist() == [slide_count, slide_count]
    options = ["--manifest", directory / "validation.csv", "--out", tmp_path / "scores.csv"]
    printed = run("predict", "--model", model, *options).output
    assert f"{description.slide_threshold:.3g} for slides" in printed


def test_stored_tiles_are_lossless_and_removed_with_their_patient(cohort, tmp_path):
    directory, recipe, prepared = cohort
    site, other_site = provision_study(tmp_path, cohort, privacy=False).sites.values()
    assert list_stored_slides(site) == {prepared[2].key, prepared[3].key}
    assert not list_stored_slides(other_site)
    expected_blocks = list(survey_slide(directory / "3.tif", None, recipe.tiling).blocks())
    with TileStore(site / "cache").open_slide(prepared[3].key) as slide:
        assert slide.grid_shape == (12, 12)
        np.testing.assert_equal(list(slide.blocks), expected_blocks)

    withdraw_patient(site, "p3")
    assert list_stored_slides(site) == {prepared[2].key}
    close_site(site, lambda: True)
    assert not list((site / "cache").iterdir())


def test_the_release_is_charged_once_and_a_damaged_slide_adds_zero(cohort, tmp_path, monkeypatch):
    federation = provision_study(tmp_path, cohort)
    damaged = federation.sites["site-1"] / f"cache/{cohort[2][3].key}.tiles"
    damaged.write_bytes(damaged.read_bytes()[:-100])
    exact_totals = []
    add_noise = releases.add_noise

    def record_total(total, noise_std):
        exact_totals.append(total.reshape(2, -1).sum(dim=1).tolist())
        add_noise(total, noise_std)

    with Rehearsal(federation) as rehearsal:
        joined = rehearsal.join()["site-1"]
        monkeypatch.setattr(releases, "add_noise", record_total)
        request = build_request(rehearsal)
        first, second = (site.handle(request) for site in rehearsal.sites.values())
        rehearsal.restart("site-1")
        repeated = rehearsal.sites["site-1"].handle(request.model_copy(update={"edges": (9.0,)}))

    assert exact_totals == [[1, 0], [0, 0]]
    assert repeated == first
    assert first.histogram.noise_std == second.histogram.noise_std > 1
    assert len(first.histogram.values) == len(second.histogram.values)
    assert first.epsilon == second.epsilon > joined.epsilon


def test_a_format_1_study_stores_and_releases_no_slide(cohort, tmp_path):
    format_1 = {"preprocessing_version": 1, "measurement_count": 0}
    federation = provision_study(tmp_path, cohort, privacy=False, **format_1)
    assert not list_stored_slides(federation.sites["site-1"])
    with Rehearsal(federation) as rehearsal:
        rehearsal.join()
        with pytest.raises(ProtocolError, match="no slide calibration"):
            rehearsal.sites["site-1"].handle(build_request(rehearsal))


def test_a_repeated_approval_deletes_the_images_of_an_interrupted_one(
    cohort, tmp_path, monkeypatch
):
    approve_study = provisioning.approve_study
    dropped = next(case for case in cohort[2] if case.case.patient == "p2")

    def interrupt(*_):
        raise KeyboardInterrupt

    def approve_twice(root, invitation, prepared, cache, **options):
        if any(case.key == dropped.key for case in prepared):
            with pytest.raises(KeyboardInterrupt):
                approve_study(root, invitation, prepared, cache, **options, advance=interrupt)
            assert list(root.glob(f"cache/{dropped.key}*"))
        remaining = [case for case in prepared if case.key != dropped.key]
        approve_study(root, invitation, remaining, cache, **options)

    monkeypatch.setattr(provisioning, "approve_study", approve_twice)
    federation = provision_study(tmp_path, cohort)
    assert not [p for site in federation.sites.values() for p in site.glob(f"cache/{dropped.key}*")]
