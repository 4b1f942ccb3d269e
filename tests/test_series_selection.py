"""Which MR series `oncofed index` selects, on synthetic studies named as vendors name them."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oncofed_client.dicom.folder import list_series
from oncofed_client.export.descriptions import parse_description
from oncofed_client.export.rule import Rule
from oncofed_client.export.studies import ImagingStudy
from oncofed_common.tasks import TASKS
from scans import save, slices

BRAIN = replace(TASKS["brain-mri"], anchors=TASKS["brain-mri"].sequences)
BREAST = TASKS["breast-mri"]
AMBIGUOUS = "ambiguous"
AGENT = {"ContrastBolusAgent": "gadobutrol"}
DERIVED = {"ImageType": ["DERIVED", "SECONDARY"]}
OTHER_GRID = {"PixelSpacing": [3, 3]}


def make_timing(sequence, repetition_ms, echo_ms, inversion_ms=None):
    return {
        "ScanningSequence": sequence.split(),
        "RepetitionTime": repetition_ms,
        "EchoTime": echo_ms,
        "InversionTime": inversion_ms,
    }


def make_phases(description, count, **tags):
    return [(description, {"SeriesInstanceUID": "1.9", "SeriesNumber": 9} | tags)] * count


def select_indices(directory, task, volumes, *patterns):
    """Return the index in `volumes` of each sequence. They are acquired 2 minutes apart."""
    index_by_path = {}
    for index, volume in enumerate(volumes):
        description, tags = (volume, {}) if isinstance(volume, str) else volume
        defaults = {
            "Modality": "MR",
            "SeriesDescription": description,
            "SeriesNumber": 50 - index,
            "AcquisitionTime": f"10{2 * index:02}00",
        }
        paths = save(directory, slices([(0, 0, 0), (0, 0, 2)], **defaults | tags))
        index_by_path |= dict.fromkeys(map(str, paths), index)
    study = ImagingStudy("p", "", "", "", list_series(directory).series)
    selections = Rule.of(task, patterns, []).candidates(study)
    if any(selection.is_ambiguous for selection in selections.values()):
        return AMBIGUOUS
    return {
        name: index_by_path[selection.candidates[0].frames[0].path]
        for name, selection in selections.items()
    }


@pytest.mark.parametrize(
    ("expected", "descriptions"),
    [
        (
            "t1",
            "t1_mprage ohne KM|AX T1 no contrast|AX T1 posterior fossa|t1_se_tra_vor_KM|AX T1 C-|"
            "SAG T1 sem contraste|AX T1 POSTOP|T1 post-op|T1 PRE GAD|Ax T1 FLAIR|T1 senza mdc|"
            "3D T1 sans gado|T1 W/O|T1 2nd attempt|T1_precontrast|AX T1 NO FS|T1 non-contrast|"
            "t1 prä KM|T1 SIN CTE|T1 avant injection|Sag BRAVO|T1 post fossa",
        ),
        (
            "t1ce",
            "AX T1 POST NO FS|Ax T1 +C w/o FS|T1W_3D_TFE MDC|t1_mprage_KM|T1 C+|T1CE|T1Gd|T1-C|"
            "T1 com contraste|3D T1 GADO|T1 pre-op +C|AxT1PostGd|T1 POSTOP GAD|T1 KM ohne FS|"
            "T1 Dotarem|sT1W_3D_TFE+C|T1 w/ contrast",
        ),
        ("t2", "t2_tse_tra|Ax T2 PROPELLER|T2W_TSE|AX T2 FSE +C|t2_spc_sag"),
        ("flair", "t2_tirm_dark-fluid|Ax T2 FLAIR|3D_Brain_VIEW_FLAIR|t2_spc_da-fl_sag"),
        (
            None,
            "t2_fl2d_tra_hemo|T2* GRE|T2W_FFE|Ax T2 GRE|t2_swi3d_tra|T1 post sub|T1 map|DWI|"
            "t2_ci3d_tra|T2 STIR|ep2d_diff_T2|t1_vibe_dixon_tra_F|3D TOF",
        ),
    ],
)
def test_brain_sequence_is_read_from_description(tmp_path, expected, descriptions):
    for index, description in enumerate(descriptions.split("|")):
        actual = select_indices(tmp_path / str(index), BRAIN, [description])
        assert actual == ({expected: 0} if expected else {}), description


@pytest.mark.parametrize(
    ("volumes", "expected"),
    [
        ([("t1_mprage", AGENT)], {"t1ce": 0}),
        ([("t1_mprage", {"ContrastBolusAgent": "None"})], {"t1": 0}),
        ([("t1_mprage", {"ContrastBolusAgent": "non-ionic gadolinium"})], {"t1ce": 0}),
        (["t1_mprage", ("t1_mprage", AGENT)], {"t1": 0, "t1ce": 1}),
        ([("T1 pre", AGENT)], AMBIGUOUS),
        ([("T1 pre", AGENT), ("T1 post", AGENT)], {"t1": 0, "t1ce": 1}),
        ([("T1", AGENT | {"ContrastBolusStartTime": "100100"})] * 2, {"t1": 0, "t1ce": 1}),
        (["AX T1 +C", "SAG T1"], AMBIGUOUS),
        ([("AX T2", make_timing("GR", 600, 20))], {}),
        ([("AX T2", make_timing("SE IR", 9000, 120, 2500))], {"flair": 0}),
        ([("FLAIR", make_timing("SE", 9000, 120))], {"flair": 0}),
        ([("FLAIR", make_timing("SE IR", 2000, 20, 860))], {"t1": 0}),
        ([("t2_tirm", make_timing("SE IR", 4000, 70, 170))], {}),
        ([("AX T2", make_timing("EP SE", 4000, 90))], {}),
        (
            [("AX", make_timing("SE", 500, 12)), ("AX", make_timing("SE", 4000, 100))],
            {"t1": 0, "t2": 1},
        ),
        ([("PD+T2", make_timing("SE", 3000, echo)) for echo in (15, 100)], {"t2": 1}),
        ([("aux", make_timing("GR", 4, 1)), ("MPRAGE", make_timing("GR", 2300, 3))], {"t1": 1}),
        (["T1", *make_phases("T1 DCE", 3, **AGENT), ("T1 +C", AGENT)], {"t1": 0, "t1ce": 4}),
    ],
)
def test_brain_tags_take_precedence_over_description(tmp_path, volumes, expected):
    assert select_indices(tmp_path, BRAIN, volumes) == expected


SIEMENS = ["t2_tirm_tra", *["t1_fl3d_tra_dynaVIEWS_1+3"] * 4, "t1_fl3d_tra_dynaVIEWS_1+3_SUB"]
GE = ["ax t1 pre", "ax 3d dyn", "Ph1/ax 3d dyn", "Ph2/ax 3d dyn"]
DIFFUSION = [
    ("tra", {"SeriesInstanceUID": "1.8", "SeriesNumber": 8, "DiffusionBValue": b}) for b in (0, 800)
]
DIXON = [
    ("mDIXON dyn", {"ImageType": ["DERIVED", "PRIMARY", component], "AcquisitionTime": time})
    for time in ("1000", "1002")
    for component in ("F", "IP", "W")
]


@pytest.mark.parametrize(
    ("volumes", "expected"),
    [
        (SIEMENS, (1, 2)),
        (["dyn_2+2"] * 4, (1, 2)),
        (["dyn_1+2"] * 4, AMBIGUOUS),
        (GE, (1, 2)),
        ([(text, AGENT | {"AcquisitionTime": "1000"}) for text in GE[:0:-1]], (2, 1)),
        ([("dyn", {"AcquisitionTime": time}) for time in ("000130", "2358", "235930")], (1, 2)),
        ([("dyn", {"AcquisitionTime": None})] * 3, AMBIGUOUS),
        (["ax 3d pre", "1st ax dyn", "2nd ax dyn", "ax t1 tse +c"], (0, 1)),
        (["ax dyn pre", "ax dyn 1st pass", "ax dyn 2nd pass", "ax t1 tse +c"], (0, 1)),
        (["ax dyn pre", "ax dyn 2nd pass"], AMBIGUOUS),
        (["ax 3d pre", "ax 3d fs", "ax t1 tse +c"], AMBIGUOUS),
        ([("ax t1 pre", OTHER_GRID), "Ph1/dyn", "Ph2/dyn"], AMBIGUOUS),
        (["Ph1/dyn", "Ph2/dyn"], AMBIGUOUS),
        (["eTHRIVE pre", "eTHRIVE post", ("eTHRIVE post", DERIVED)], (0, 1)),
        (["T1 FS pre", "T1 FS post 1", "T1 FS post 2"], (0, 1)),
        (["t1 vibe", "t1 vibe", ("t1 vibe", AGENT), ("t1 vibe", AGENT)], (1, 2)),
        (["ax t1", "ax t1"], AMBIGUOUS),
        (["T1W_TSE", *make_phases("dyn_eTHRIVE", 3, **AGENT)], (1, 2)),
        (make_phases("VIBRANT +C", 3), AMBIGUOUS),
        (["VIBRANT pre", *make_phases("VIBRANT MultiPhase", 3)], AMBIGUOUS),
        (["ax 3d pre", *make_phases("dyn", 3)], AMBIGUOUS),
        (["dyn", *make_phases("dyn", 3)], AMBIGUOUS),
        (make_phases("dyn", 4, ContrastBolusStartTime="100300"), (1, 2)),
        (DIXON, (2, 5)),
        ([*DIFFUSION, "dyn", "dyn"], (2, 3)),
        (DIFFUSION, ()),
        (make_phases("tra", 2, ScanningSequence="EP"), ()),
        (["ax t1 tse +c"], (None, 0)),
    ],
)
def test_pre_and_first_post_are_selected(tmp_path, volumes, expected):
    if expected != AMBIGUOUS:
        pairs = zip(BREAST.sequences, expected, strict=False)
        expected = {name: index for name, index in pairs if index is not None}
    assert select_indices(tmp_path, BREAST, volumes) == expected


@pytest.mark.parametrize(
    ("volumes", "patterns", "expected"),
    [
        (GE, ["pre=ax 3d dyn", "post=Ph2/"], {"pre": 1, "post": 3}),
        (GE, ["pre=ax 3d dyn", "post=ax 3d dyn"], {"pre": 1, "post": 2}),
        (GE, ["pre=^ax t1 pre$", "post=^3d"], {"pre": 0}),
        (SIEMENS, ["pre=dyna", "post=dyna"], {"pre": 1, "post": 2}),
        (SIEMENS, ["post=dyna[phase 3]"], {"pre": 1, "post": 3}),
        (make_phases("dyn", 11), ["pre=[phase 1", "post=[phase 10 of"], {"pre": 0, "post": 9}),
        (["dyn pre", *make_phases("dyn post", 3)], ["post=[phase 1]"], {"pre": 0, "post": 1}),
        (["a", "a b"], ["pre=a", "post=b"], {"pre": 0, "post": 1}),
        (["dyn"], ["pre=dyn", "post=dyn"], AMBIGUOUS),
        (DIFFUSION, ["pre=part 1", "post=part 2"], {}),
    ],
)
def test_series_option_matches_exactly_and_selects_phase(tmp_path, volumes, patterns, expected):
    assert select_indices(tmp_path, BREAST, volumes, *patterns) == expected


def test_series_option_resolves_conflicting_contrast_evidence(tmp_path):
    volumes = ["AX T1", ("COR T1 pre", AGENT)]
    assert select_indices(tmp_path, BRAIN, volumes, "t1ce=COR") == {"t1": 0, "t1ce": 1}


@given(st.text(max_size=40))
def test_explicit_contrast_marker_is_never_read_as_unenhanced(text):
    assert parse_description(f"T1 +C {text}").is_enhanced is not False
