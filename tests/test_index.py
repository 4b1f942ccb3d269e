"""`oncofed index`, from an export and a label sheet to a manifest that `prepare` can read."""

import os

import pytest

from oncofed_client.manifest import read_manifest
from oncofed_client.radiology.reading import find_scan
from oncofed_common.tasks import TASKS
from scans import dose_report, save, slices
from studies import rows

THICK = [(0, 0, 5 * k) for k in range(3)]


def visit(patient, number, date="20260101"):
    uid = f"1.2.{number}"
    return {"PatientID": patient, "AccessionNumber": f"A{number}", "StudyInstanceUID": uid} | {
        "StudyDate": date
    }


@pytest.fixture
def export(tmp_path):
    folder = tmp_path / "export"
    first, second = visit("007", 1), visit("=p2", 2)
    save(folder / "one", slices(SeriesDescription="Lung", **first))
    save(folder / "one", slices(SeriesDescription="Topogram", **first))
    save(folder / "one", slices(SeriesDescription="Cor", ImageType=["DERIVED", "X"], **first))
    save(folder / "one", [dose_report(**first)])
    save(folder / "two/a", slices(SeriesDescription="=Lung 2mm", **second))
    save(folder / "two/b", slices(THICK, SeriesDescription="Soft 5mm", **second))
    save(folder / "three", slices(SeriesDescription="Lung old", **visit("p3", 3, "20200101")))
    save(folder / "three", slices(SeriesDescription="Lung new", **visit("p3", 4)))
    save(folder / "four", slices(Modality="MR", **visit("p4", 5)))
    (folder / "four/broken.dcm").write_text("?")
    return folder


@pytest.fixture
def index(run, export, tmp_path):
    def call(sheet, *options, task="lung-ct"):
        (tmp_path / "labels.csv").write_text(sheet)
        out = tmp_path / "out/manifest.csv"
        command = ["index", export, "--task", task, "--labels", tmp_path / "labels.csv"]
        code, error, _ = run(*command, "--out", out, "--overwrite", *options)
        if code:
            return error
        found = [
            (case.patient, case.label, *map(description, case.source.images.values()))
            for case in read_manifest(out, TASKS[task])
        ]
        return found, {
            row["what"]: row["reason"] for row in rows(out.with_suffix(".unmatched.csv"))
        }

    return call


def description(location):
    return find_scan(location, None).content.description


@pytest.mark.parametrize(
    "sheet",
    [
        "accession_number,label\nA1,1\nA4,0",
        "Cohort 2026\n\nAccession No.;Diagnosis\na1;Malignant\n;\nA4;benign",
        "StudyInstanceUID,label\n1.2.1,yes\n1.2.4,no",
        "PatientID,Accession,label\n007,,1\np3,A4,0\np3,A4,0",
    ],
)
def test_the_sheet_joins_on_any_key(index, sheet):
    found, unmatched = index(sheet)
    assert found == [("007", 1, "Lung"), ("p3", 0, "Lung new")]
    assert unmatched["patient '=p2', study A2 of 20260101"] == "it has no label"
    assert "the file is damaged" in unmatched.values()


def test_it_asks_until_one_rule_decides(index, tmp_path):
    sheet = "patient_id,label\n007,1\n=p2,0\np3,1"
    found, unmatched = index(sheet)
    assert found == [("007", 1, "Lung")]
    assert "2 studies could be meant" in unmatched["label row 4 (patient id 'p3')"]
    assert "'Soft 5mm', 3 slices" in unmatched["patient '=p2', study A2 of 20260101"]
    assert index(sheet, "--prefer", "thinnest", "--prefer", "earliest")[0] == [
        ("007", 1, "Lung"),
        ("=p2", 0, "=Lung 2mm"),
        ("p3", 1, "Lung old"),
    ]
    for table in (tmp_path / "out").iterdir():
        assert not any(cell.startswith("=") for row in rows(table) for cell in row.values())
    assert [case[2] for case in index(sheet, "--series", "SOFT", "--series", "l*new")[0]] == [
        "Soft 5mm",
        "Lung new",
    ]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("7,,1", "has the patient id '007'"),
        ("p3,A1,1", "has the patient id '007'"),
        ("p9,,1", "no study in the export"),
        ("007,,unsure", "its label 'unsure'"),
        ("007,,1\n,A1,0", "label rows 3, 4 disagree"),
        ("p4,,1", "no series fits the rule"),
    ],
)
def test_what_does_not_match_is_listed_and_never_guessed(index, row, reason):
    found, unmatched = index(f"patient_id,accession,label\np3,A3,0\n{row}")
    assert found == [("p3", 0, "Lung old")]
    assert any(reason in text for text in unmatched.values())


def test_mri_sequences_are_told_by_their_descriptions(index, export):
    names = ["T1_MPRAGE_sag", "Ax T1 SPGR +C", "t2_tse_tra", "t2_tirm_dark-fluid", "DWI", "T2* GRE"]
    for name in names:
        save(export / "brain", slices(Modality="MR", SeriesDescription=name, **visit("b", 6)))
    for phase in (1, 2, 3):
        tags = {"SeriesInstanceUID": "1.9", "AcquisitionNumber": phase} | visit("c", 7)
        save(export / "breast", slices(Modality="MR", SeriesDescription="dyn", **tags))
    assert index("mrn,label\nb,1", task="brain-mri")[0] == [("b", 1, *names[:4])]
    phases = [f"dyn [phase {number} of 3]" for number in (1, 2, 3)]
    assert index("mrn,label\nc,1", task="breast-mri")[0] == [("c", 1, *phases[:2])]
    late = index("mrn,label\nc,1", "--series", "post=[phase 3", task="breast-mri")
    assert late[0] == [("c", 1, phases[0], phases[2])]


def test_an_accession_number_never_labels_another_study(index, export):
    save(export / "outside", slices(**visit("007", 8, "20270101") | {"AccessionNumber": ""}))
    sheet = "accession,patient,mrn,label\nA1,Jo Doe,007,0\nA9,Jo Doe,007,1"
    found, unmatched = index(sheet, "--prefer", "latest")
    assert found == [("007", 0, "Lung")]
    assert "no study in the export has it" in unmatched.values()


def test_a_folder_named_in_another_encoding_still_works(index, export):
    (export / "one").rename(export / os.fsdecode(b"M\xfcller"))
    assert index("mrn,label\n007,1")[0] == [("007", 1, "Lung")]


def test_bad_input_is_one_message(index, run, export, tmp_path):
    assert "no 'label' or 'diagnosis' column" in index("mrn,result\n007,1")
    assert index("mrn,result\n007,1", "--label-column", "Result")[0] == [("007", 1, "Lung")]
    assert "write t1|t1ce|t2|flair=TEXT" in index("", "--series", "x", task="brain-mri")
    assert "No case could be drafted" in index("mrn,label\nnobody,1")
    assert "already exists" in run("index", export, "--out", tmp_path / "out/manifest.csv")[1]
    assert "no readable DICOM" in run("index", tmp_path / "out", "--out", tmp_path / "m.csv")[1]
