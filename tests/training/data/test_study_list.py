import openpyxl
import pytest

from training.data.study_list import StudyReference, read_study_list
from training.data.tables import TableError

UID = "1.2.840.113619.2.55.3.17"
TWO_LABEL_COLUMNS = "Accession Number,ER status,Bone mets\nA2797,negative,1\nA2591,positive,0\n"


def read_csv(tmp_path, text, **options):
    (tmp_path / "list.csv").write_bytes(text.encode("cp1252"))
    return read_study_list(tmp_path / "list.csv", **options)


def make_workbook(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def read_workbook(tmp_path, workbook):
    workbook.save(tmp_path / "list.xlsx")
    return read_study_list(tmp_path / "list.xlsx")


def get_labels(study_list):
    return {reference.name: reference.positive for reference in study_list.references}


@pytest.mark.parametrize(
    "text",
    [
        "accession\n007\nA2\n",
        "007\r\n\r\nA2\r\n007\r\n",
        "accession\r007\rA2\r",
        "Normal scans of 2026\n\n007\nA2",
        "Accession numbers\nAccessionNumber\n007\nA2",
        "Normals, Dr Müller;;\n;;\nName;Accession No.;Patient ID\nMüller, A;007;1\n;;\nB; A2 ;2\n",
        'ACC #\tNote\n="007"\t\n\'A2\t"a, b"\n',
        "Auftragsnummer;Befund\n007;normal\nA2;Normal\n",
        "accession,normal\n007,yes\nA2,yes\n",
        "accession,score,Normal\n007,0.1,x\nA3,0.9,\nA2,0.2,X\n",
        "accession,ER status\n007,positive\nA2,negative\n",
    ],
)
def test_read_study_list_of_normals_in_any_saved_form(tmp_path, text):
    assert list(get_labels(read_csv(tmp_path, text, expected_label=False)).items()) == [("007", False), ("A2", False)]


@pytest.mark.parametrize(
    "text",
    [
        "accession,label\n007,positive\nA2,negative\n",
        "007;POS\nA2;neg\n",
        "1,007\n0,A2\n",
        "Accession Number;Seen;Metastases\n007;no;TRUE\nA2;yes;FALSE\n",
        "Accession Number,Reading\n007,Abnormal\nA2,Normal\n007,abnormal",
        "Accession Number,Bone mets\n007,1.0\nA2,0.0",
        "Accession Number,Bone mets\n007,1\nA2,0\nTotal,1",
        "Accession Number,No bone metastases\n007,no\nA2,yes",
    ],
)
def test_read_study_list_parses_labels_in_any_spelling(tmp_path, text):
    assert get_labels(read_csv(tmp_path, text)) == {"007": True, "A2": False}


def test_read_study_list_distinguishes_uid_from_accession_number(tmp_path):
    assert read_csv(tmp_path, f"{UID}\n26.1.5", expected_label=True).references == [
        StudyReference(study_uid=UID, positive=True, line=1),
        StudyReference(accession="26.1.5", positive=True, line=2),
    ]
    assert read_csv(tmp_path, f"Accession,Study Instance UID\nA1,{UID}\nA2,", expected_label=True).references == [
        StudyReference(study_uid=UID, positive=True, line=2),
        StudyReference(accession="A2", positive=True, line=3),
    ]


def test_read_study_list_uses_and_reports_named_label_column(tmp_path):
    study_list = read_csv(tmp_path, TWO_LABEL_COLUMNS, label_column="bone METS")
    assert get_labels(study_list) == {"A2797": True, "A2591": False}
    assert study_list.summary.endswith("label column 'Bone mets': 1 positive and 1 negative studies.")
    with pytest.raises(TableError, match="has no column 'Bone', only 'Accession Number', 'ER status', 'Bone mets'"):
        read_csv(tmp_path, TWO_LABEL_COLUMNS, label_column="Bone")


def test_read_study_list_reports_unticked_rows(tmp_path):
    summary = read_csv(tmp_path, "accession,Normal\nA1,x\nA2,\n", expected_label=False).summary
    assert summary.endswith("'Normal': 0 positive and 1 negative studies; skipped 1 rows with an empty label.")


@pytest.mark.parametrize(
    ("text", "expected_label", "message"),
    [
        ("", False, "lists no study"),
        ("accession\n", False, "lists no study"),
        ("accession\nA1\n1.23E+11\n", False, r"line 3: the spreadsheet rounded an accession number to 1.23E\+11"),
        ("accession;note\n1,23457E+11;\n", False, "line 2: the spreadsheet rounded"),
        ("accession\nA*\n", False, "line 2: 'A.' is not an accession number"),
        ("study uid\n1.2.84O.1\n", False, "line 2: '1.2.84O.1' is not a study UID"),
        ("accession,name\n,Smith\n", False, "line 2: there is no accession number"),
        ("Patient ID\n123\n", False, "cannot tell which column"),
        ("123,456\n", False, "cannot tell which column"),
        ("accession,result\nA1,negative\nA2,positive\n", False, "line 3: .* so this study is positive"),
        ("accession,normal\nA1,1\nA2,0\n", False, "line 3: .* so this study is positive"),
        ("accession,result\nA1,negative\n", True, "line 2: .* so this study is negative"),
        ("accession,result\nA1,negative\nA2,widespread\n", False, "line 3: the label in 'result' is 'widespread'"),
        ("accession,normal\nA1,\n", False, "no study is ticked"),
        ("accession\nA1\n", None, "no column labels the studies"),
        ("accession,seen\nA1,1\n", None, "no column labels the studies"),
        ("accession,HER2\nA1,positive\n", None, "no column labels the studies"),
        ("Auftrag,ER status\nA1,positive\n", None, "no column labels the studies"),
        ("accession,result\nA1,positive\nA2,unsure\n", None, "line 3: the label in 'result' is 'unsure'"),
        ("accession,result\nA1,positive\nA1,negative\n", None, "line 3: A1 has the opposite label on line 2"),
        ("accession,first,second\nA1,positive,negative\n", None, "columns 'first', 'second' could each"),
        ("accession,Margins,Skeleton\nA1,positive,0\n", None, "columns 'Margins', 'Skeleton' could each"),
        (TWO_LABEL_COLUMNS, None, "columns 'ER status', 'Bone mets' could each hold the labels; .* --label-column"),
    ],
)
def test_read_study_list_refuses_ambiguous_input(tmp_path, text, expected_label, message):
    with pytest.raises(TableError, match=message):
        read_csv(tmp_path, text, expected_label=expected_label)


def test_read_study_list_reads_workbook_cells_as_displayed(tmp_path):
    workbook = make_workbook([["Bone scans"], [], ["Accession", "Mets"], [7, True], [123456789012, 0], [" A2", "neg"]])
    workbook.active["A4"].number_format = "000"
    workbook.create_sheet("Notes", 0).append(["Read in March"])
    assert get_labels(read_workbook(tmp_path, workbook)) == {"007": True, "123456789012": False, "A2": False}


def test_read_study_list_refuses_workbook_number_beyond_its_precision(tmp_path):
    with pytest.raises(TableError, match="line 2: the spreadsheet rounded"):
        read_workbook(tmp_path, make_workbook([["Accession", "Mets"], [1234567890123450, 1]]))


def test_read_study_list_refuses_workbook_with_filtered_rows(tmp_path):
    workbook = make_workbook([["Accession", "Mets"], ["A1", 1], ["A2", 0]])
    workbook.active.row_dimensions[3].hidden = True
    with pytest.raises(TableError, match="line 3: the row is hidden"):
        read_workbook(tmp_path, workbook)


def test_read_study_list_refuses_workbook_with_two_lists(tmp_path):
    workbook = make_workbook([["Accession", "Mets"], ["A1", 1]])
    workbook.copy_worksheet(workbook.active)
    with pytest.raises(TableError, match="worksheets 'Sheet' and 'Sheet Copy' could both be meant"):
        read_workbook(tmp_path, workbook)
