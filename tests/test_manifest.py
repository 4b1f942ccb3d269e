import csv

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oncofed.simulation.partition import partition_cases
from oncofed_client import table
from oncofed_client.manifest import read_entries, read_manifest, require_files
from oncofed_client.table import read_table
from oncofed_common.csv_files import write_table
from oncofed_common.errors import InputError
from oncofed_common.tasks import TASKS
from parties import tiny_settings

NODULES = TASKS["lung-nodule"]
CLEAN = "image,patient_id,label\nscans/a.nii,007,1\nscans/é.nii,7,0\n"
EXPECTED = [("a.nii", "007", 1), ("é.nii", "7", 0)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "scans").mkdir()
    for name in ("a.nii", "é.nii"):
        (tmp_path / "scans" / name).touch()
    return tmp_path


def cases_of(folder, content, **columns):
    path = folder / "manifest.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    cases = read_manifest(path, NODULES, **columns)
    require_files(path, cases)
    return cases


def essentials(cases):
    return [(case.source.images["image"].path.name, case.patient, case.label) for case in cases]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(";1\n", ";1,0\n"),
        "Nodules, 2026\n,,\n\n" + CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace("image,patient_id,label", " Image , Patient ID ,LABEL"),
        CLEAN.replace(",1\n", ", Malignant\n").replace(",0\n", ",no\n"),
        CLEAN.replace(",1\n", ",1.00E+00\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("007", "007\0\0"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("1\n", "1\nimage,patient_id,label\n"),
        'note,label,image,patient_id\n"a, b; c",1,scans/a.nii,"007"\n"two\nlines",0,scans/é.nii,7',
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(folder, saved):
    assert essentials(cases_of(folder, saved)) == EXPECTED


def test_xlsx_with_a_cover_sheet_and_formatted_ids(folder):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("cases")
    for row in (["Cohort"], [], ["Image", "Patient ID", "Label"], ["scans/a.nii", 7, True]):
        sheet.append(row)
    sheet.append(["scans/é.nii", 7, 0.0, None, "a note beside the table"])
    sheet["B4"].number_format = "000"
    book.save(folder / "cases.xlsx")
    assert essentials(read_manifest(folder / "cases.xlsx", NODULES)) == EXPECTED
    book.copy_worksheet(sheet)
    book.save(folder / "cases.xlsx")
    with pytest.raises(InputError, match="each of the sheets"):
        read_manifest(folder / "cases.xlsx", NODULES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no 'image' column"),
        ("image,patient_id,label\n\n", "no rows"),
        (
            CLEAN.replace("patient_id", "who"),
            "no 'patient_id' column .row 1 has: image, who, label",
        ),
        (CLEAN.replace("label", "label,Label"), "two columns named 'label'"),
        (CLEAN.replace("a.nii", "b.nii"), "row 2: the image 'scans/b.nii' does not exist"),
        (CLEAN.replace("a.nii", "b" * 999), "row 2: the image"),
        (CLEAN.replace("a.nii", "a\0b"), "row 2: the image"),
        (CLEAN.replace(",0\n", ",maybe\n"), "row 3: unknown label 'maybe'"),
        (CLEAN.replace(",0\n", ",10\n"), "row 3: unknown label '10'"),
        (CLEAN.replace(",0\n", ",0,5\n"), "row 3 has more cells"),
        (CLEAN.replace(",0\n", "\n"), "row 3: unknown label ''"),
        (CLEAN.replace("007", "N/A"), "row 2: patient_id is 'N/A'"),
        (CLEAN.replace("007", "1.23457E+11"), "row 2: a spreadsheet has rounded patient_id"),
        (CLEAN.replace("é", "a"), "rows 2 and 3 give the image"),
        ("image,patient_id,label,split\nscans/a.nii,p,1,later", "row 2: unknown split 'later'"),
        (
            "image,patient_id,label,split\nscans/a.nii,p1,1,train\nscans/é.nii,P1,0,Test",
            r"'P1' is in two splits, train \(row 2\) and test \(row 3\)",
        ),
        (
            'image,patient_id,label,note\nscans/a.nii,1,1,"open\nscans/é.nii,2,0,\n',
            "Check its quotes",
        ),
    ],
)
def test_a_wrong_file_gets_a_message_that_names_the_cause(folder, content, message):
    with pytest.raises(InputError, match=message):
        cases_of(folder, content)


@given(
    st.floats(-2000, 2000),
    st.sampled_from(["{}", "{:.3f}", "{:.6E}", "{:,.3f}", "{:+.3f} mm"]),
    st.booleans(),
)
def test_coordinates_in_any_spelling(tmp_path_factory, value, spelling, has_comma):
    cell = spelling.format(round(value, 3)).translate(
        str.maketrans(".,", ",." if has_comma else ".,")
    )
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_text(f"Image;X (mm);y_mm;Z mm\na;{cell};\N{MINUS SIGN}1;1,00")
    (entry,) = read_entries(path, NODULES)
    assert entry.source.point_mm == pytest.approx((value, -1, 1), abs=1e-3)


@pytest.mark.parametrize("cells", ["1;2;", "1;2;1,234,5", "1;2;inf"])
def test_an_incomplete_or_ambiguous_point_is_refused(tmp_path, cells):
    (tmp_path / "m.csv").write_text(f"image;x_mm;y_mm;z_mm\na;{cells}")
    with pytest.raises(InputError, match="row 2: z_mm is"):
        read_entries(tmp_path / "m.csv", NODULES)


def test_sequences_have_a_column_each(tmp_path):
    (tmp_path / "m.csv").write_text("T1,T1-CE,Flair\na,b,n/a\n,c,d")
    entries = read_entries(tmp_path / "m.csv", TASKS["brain-mri"])
    assert [(e.name, *e.source.images) for e in entries] == [
        ("a", "t1", "t1ce"),
        ("c", "t1ce", "flair"),
    ]


@given(st.text("a;=+-@\r\n\t ,", max_size=8))
def test_written_text_starts_no_formula_and_reads_back(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    write_table(path, ["id", "text"], [["x", f"{text}a"]])
    for separator in ",;":
        with path.open(newline="") as file:
            (row,) = list(csv.reader(file, delimiter=separator))[1:]
        assert not any(cell.strip().startswith(tuple("=+-@")) for cell in row)
    assert read_table(path, ["id", "text"])[0].cells["text"].split() == f"{text}a".split()


def test_limits(folder, monkeypatch):
    for limit, message in (("MAX_ROWS", "more than 2 rows"), ("MAX_BYTES", "more than 0 MB")):
        monkeypatch.setattr(table, limit, 2)
        with pytest.raises(InputError, match=message):
            cases_of(folder, CLEAN)


cells = st.text(st.characters(categories=["L", "N", "P"], include_characters=' \n",;|'), min_size=1)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_cells_survive_any_separator(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    rows = [(f"x{first}x", f"y{second}y") for first, second in rows]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("image", "label"), *rows])
    assert [tuple(row.cells.values()) for row in read_table(path, ("image", "label"))] == rows


@given(st.binary(max_size=100), st.sampled_from([b"", b"PK\3\4", b"\xd0\xcf\x11\xe0"]))
def test_arbitrary_bytes_are_an_input_error(tmp_path_factory, content, start):
    with pytest.raises(InputError):
        cases_of(tmp_path_factory.mktemp("bytes"), start + content)


def test_partitions_keep_patients_whole_and_respect_given_splits(folder):
    lines = ["image,patient_id,label,split,vendor"]
    for number in range(400):
        (folder / f"{number}.nii").touch()
        split, vendor = ("test", "Müller & Co") if number < 100 else ("train", "GE")
        lines.append(f"{number}.nii,{number // 2},{number % 2},{split},{vendor}")
    cases = cases_of(folder, "\n".join(lines), required=["vendor"])
    even = partition_cases(cases, tiny_settings(), 0, 5)
    assert [len({case.patient for case in site}) for site in even.values()] == [40] * 5
    assert even == partition_cases(cases, tiny_settings(), 0, 5)
    assert even != partition_cases(cases, tiny_settings(), 1, 5)
    by_vendor = partition_cases(cases, tiny_settings(), 0, "vendor")
    assert {case.split for case in by_vendor["muller-co"]} == {"test"}
    assert {case.split for case in by_vendor["ge"]} == {"train", "validation"}
    with pytest.raises(InputError, match=r"Patient '0' has two values of 'label' .rows 2 and 3"):
        partition_cases(cases, tiny_settings(), 0, "label")
