"""Dates and placeholder ids in label sheets, workbook styles, and the paths that index writes."""

import zipfile
from datetime import date

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.utils.datetime import to_excel

from oncofed_client.export.dates import parse_date
from oncofed_client.export.label_sheet import LabelSheet, read_label_sheet
from oncofed_client.export.studies import ImagingStudy
from oncofed_client.manifest import read_entries, read_manifest
from oncofed_client.radiology.reading import find_scan
from oncofed_client.table import read_table
from oncofed_common.errors import InputError
from oncofed_common.tasks import TASKS
from scans import save, slices
from studies import rows

STUDIES = [
    ImagingStudy("p1", "1.1", "A1", "20190304", []),
    ImagingStudy("p1", "1.2", "A2", "20190403", []),
    ImagingStudy("p2", "1.3", "A3", "20230815", []),
    ImagingStudy("p3", "1.4", "A4", "19000101", []),
]
DATES = st.dates(date(1975, 1, 1), date(2060, 1, 1))


@given(
    DATES,
    st.sampled_from(
        [
            "%Y-%m-%d",
            "%Y%m%d",
            "%Y/%m/%d 14:05",
            "%Y-%m-%dT08:00:00+01:00",
            "%Y年%m月%d日",
            "%d-%b-%y",
            "%B %d, %Y",
            "%A, %d %B %Y",
            "%d%b%Y",
            "%Y-%b-%d",
            "%Y%m%d.0",
            "%b %dth %Y 2:30 PM",
        ]
    ),
)
def test_unambiguous_date_has_one_reading(expected, date_format):
    assert set(parse_date(expected.strftime(date_format)).values()) == {expected}
    assert set(parse_date(str(to_excel(expected))).values()) == {expected}


@given(DATES, st.sampled_from(["dmy %d.%m.%Y", "mdy %m/%d/%y", "dmy %d%m%Y", "ymd %y-%m-%d"]))
def test_numeric_date_is_read_in_the_given_order(expected, order_and_format):
    order, date_format = order_and_format.split()
    assert parse_date(expected.strftime(date_format), [order]) == {order: expected}


@given(st.text(max_size=24) | st.text("0123456789-/.: mar", max_size=14))
def test_arbitrary_text_raises_no_exception(text):
    assert all(isinstance(value, date) for value in parse_date(text).values())


@pytest.mark.parametrize(
    ("lines", "options", "expected"),
    [
        ("p1;;2019-03-04", {}, "A1"),
        ("p1;;3. April 2019", {}, "A2"),
        ("p1;;4 März 2019", {}, "A1"),
        ("p1;;", {}, "A1 A2"),
        ("p1;;03/04/2019", {}, "is ambiguous (2019-03-04 or 2019-04-03); give --date-order"),
        ("p1;;03/04/2019", {"date_order": "mdy"}, "A1"),
        ("p1;;03/04/2019;1\np2;;15/08/2023", {}, "A2"),
        ("p1;;03/04/2019;1\np2;;8/15/2023", {}, "A1"),
        (";A1;03/04/2019", {}, "A1"),
        (";A3;2019-03-04", {}, "differs from the study date (2023-08-15)"),
        ("p2;;2019-03-04", {}, "differs from the study date (2023-08-15)"),
        ("p2;;2019-03-04", {"date_column": "none"}, "A3"),
        ("p2;;Aug 2023", {}, "not a complete, valid date"),
        ("p3;;2019-03-04", {}, "A4"),
    ],
)
def test_sheet_date_must_agree_with_study_date(tmp_path, lines, options, expected):
    path = tmp_path / "labels.csv"
    path.write_text(f"MRN;Accession;Exam Date;label\n{lines};1")
    row = read_label_sheet(LabelSheet(path, **options), STUDIES)[0]
    if row.problem:
        assert (expected in row.problem, row.studies) == (True, [])
    else:
        assert " ".join(study.accession for study in row.studies) == expected


def test_placeholder_patient_id_is_replaced_from_the_sheet(run, tmp_path):
    headers = [{"PatientID": text} for text in ("Anonymous", "ANON", "000000", "ANON7")]
    headers += [{"PatientID": "shared", "PatientSex": sex} for sex in "FM"]
    lines = ["accession,patient_id,label"]
    for index, tags in enumerate(headers):
        study = {"AccessionNumber": f"A{index}", "StudyInstanceUID": f"1.{index}"}
        save(tmp_path / "export" / str(index), slices(**tags | study)[:2])
        lines.append(f"A{index},{'' if index == 3 else f'p{index}'},1")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    output_path = tmp_path / "draft.csv"
    run("index", tmp_path / "export", "--labels", tmp_path / "labels.csv", "--out", output_path)
    actual = {row["accession_number"]: row["patient_id"] for row in rows(output_path)}
    assert actual == {"A0": "p0", "A1": "p1", "A2": "p2", "A3": "ANON7", "A4": "p4", "A5": "p5"}


def test_manifest_rejects_placeholder_patient_id(tmp_path):
    (tmp_path / "m.csv").write_text("image,patient_id,label\na,0,1\nb,Anonymized,0")
    with pytest.raises(InputError, match="row 3: patient_id is 'Anonymized'"):
        read_manifest(tmp_path / "m.csv", TASKS["lung-ct"])


def test_index_writes_paths_that_the_manifest_reader_resolves(run, tmp_path):
    names = [
        "a ",
        "a",
        " a",
        "b\\c",
        "b/c",
        "d\\ ",
        "none",
        "e#1",
        "=f",
        "g;'=h",
        "i\tj",
        "DICOMDIR",
    ]
    for index, name in enumerate(names):
        save(tmp_path / name, slices(PatientID=f"p{index}")[:2])
    assert run("index", tmp_path, "--out", tmp_path / "m.csv")[0] == 0
    entries = read_entries(tmp_path / "m.csv", TASKS["lung-ct"], ["patient_id"])
    assert len(entries) == len(names)
    for entry in entries:
        actual = find_scan(entry.source.images["image"], "CT").patient_id
        assert actual == entry.row.cells["patient_id"]


def test_missing_sequence_is_reported_and_segmentation_is_not_selected(run, tmp_path):
    save(tmp_path / "in", slices(Modality="MR", SeriesDescription="T1"))
    save(tmp_path / "in", slices(Modality="SEG", SeriesDescription="T2 FLAIR tumor"))
    _, _, output = run("index", tmp_path / "in", "--task", "brain-mri", "--out", tmp_path / "m.csv")
    assert "no series found for t1ce, t2, flair" in output
    assert rows(tmp_path / "m.csv")[0]["warning"] == "no series found for t1ce, t2, flair"
    assert {row["not_a_volume"] for row in rows(tmp_path / "m.series.csv")} == {
        "",
        "a segmentation",
    }


def write_workbook(path, old=b"", new=b""):
    """Write two rows and a styled last row, replacing `old` with `new` in each member."""
    book = openpyxl.Workbook()
    book.active.append(["id", "date"])
    book.active.append([7, date(2019, 3, 4)])
    book.active["A2"].number_format = "000"
    book.active["A1048576"].number_format = "0.0"
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in members.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"), [(b"</fills>", b"<fill/></fills>"), (b'family val="2"', b'family val="34"')]
)
def test_workbook_styles_do_not_affect_values(tmp_path, old, new):
    write_workbook(tmp_path / "a.xlsx", old, new)
    (row,) = read_table(tmp_path / "a.xlsx", ["id", "date"])
    assert row.cells == {"id": "007", "date": "2019-03-04 00:00:00"}


def test_unreadable_workbook_error_names_the_cause(tmp_path):
    path = tmp_path / "a.xlsx"
    write_workbook(path, b"spreadsheetml.sheet.main", b"wordprocessingml.document.main")
    with pytest.raises(InputError, match=r"a\.xlsx is not a readable xlsx.*no valid workbook"):
        read_table(path, ["id"])
    write_workbook(path)
    content = bytearray(path.read_bytes())
    name = b"xl/worksheets/sheet1.xml"
    content[content.index(name) + len(name)] = 0xFF  # an invalid deflate block type
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"a\.xlsx is not a readable xlsx.*decompressing"):
        read_table(path, ["id"])
