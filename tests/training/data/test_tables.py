import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from training.data import tables
from training.data.tables import Row, TableError, read_table

CELLS = st.text(st.sampled_from('ab1é ,;\t|"\n'), max_size=6).map(lambda text: f"x{text}x")


def read_content(tmp_path, content):
    (tmp_path / "views.csv").write_bytes(content)
    return read_table(tmp_path / "views.csv", ["patient", "has_boxes"])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_read_table_round_trips_any_cells(tmp_path_factory, rows, separator, encoding):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=separator).writerows(
            [["Views, 2026"], [], [" Patient", "HAS BOXES"], ["", ""], *rows]
        )
    assert [tuple(row.cells.values()) for row in read_table(path, ["patient", "has_boxes"])] == rows


def test_read_table_keeps_line_numbers_and_pads_short_rows(tmp_path):
    assert read_content(
        tmp_path, b'sep=;\r\nPatient;Has boxes;\r\n1;0;"two\r\nlines"\r\n\r\n2\r\nPatient;Has boxes;\r\n'
    ) == [
        Row(3, {"patient": "1", "has_boxes": "0", "3": "two\nlines"}),
        Row(6, {"patient": "2", "has_boxes": "", "3": ""}),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"patient,view\n1,anterior", "no header row with the columns patient, has_boxes"),
        (b"patient,has_boxes,Patient\n", "line 1: two columns are named patient"),
        (b"patient,has_boxes\n1,0,5", "line 2: there are more cells"),
        (b'patient,has_boxes\n1,"0\n2,1\n', "line 2: a quotation mark"),
        ("patient,has_boxes".encode("utf-16"), "save it from the spreadsheet as CSV UTF-8"),
        (b"PK\3\4 truncated", "cannot read .* as an .xlsx workbook"),
        (bytes(1001), "larger than"),
    ],
)
def test_read_table_names_cause_of_failure(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(tables, "MAX_BYTES", 1000)
    with pytest.raises(TableError, match=message):
        read_content(tmp_path, content)
