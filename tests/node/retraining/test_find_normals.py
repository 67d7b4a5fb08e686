import io

import openpyxl

from node.retraining.find_normals import encode_csv, encode_workbook

ROWS = [["=1+1", "2026-01-05", "007", 0.25, 0, "", "1.2.3"]]


def test_encode_workbook_stores_identifiers_as_text():
    _, row = openpyxl.load_workbook(io.BytesIO(encode_workbook(ROWS))).active.rows
    assert [(cell.value, cell.data_type) for cell in row[:4]] == [
        ("=1+1", "s"),
        ("2026-01-05", "s"),
        ("007", "s"),
        (0.25, "n"),
    ]


def test_encode_csv_escapes_formula():
    assert encode_csv(ROWS).splitlines()[1] == b"'=1+1,2026-01-05,007,0.25,0,,1.2.3"
