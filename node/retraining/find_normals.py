"""`node find-normals`: list the archive's bone scans as a spreadsheet, in which a reader ticks the normal ones."""

import csv
import io
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from openpyxl import Workbook
from openpyxl.utils import get_column_letter

from node.cli.terminal import sanitize_text
from node.config import Config
from node.errors import NodeError
from node.retraining.progress import open_reporter
from node.retraining.scoring import evaluate_models, find_model_directory
from node.retraining.sources import CaseSources

_COLUMN_WIDTHS = {
    "Accession number": 20,
    "Study date": 12,
    "Patient ID": 18,
    "Score": 8,
    "Lesions marked": 16,
    "Normal": 10,
    "Study UID": 66,
}

Cell = str | float


def run_normal_search(config: Config, first: date, last: date, output_path: Path) -> None:
    """Write one row per study from `first` to `last` inclusive, as .xlsx or CSV by the suffix of `output_path`."""
    with open_reporter() as reporter:
        directory = find_model_directory(config)
        cases = CaseSources(config, directory, reporter).retrieve_period(first, last)
        if not cases:
            raise NodeError(f"the archive gave no whole-body bone scan from {first} to {last}")
        studies = {case.study_uid: case for case in cases}
        # An outcome identifies its case by the patient field, so that field carries the study UID here.
        (evaluation,) = evaluate_models(config, [directory], [replace(c, patient=c.study_uid) for c in cases], reporter)
        # Of a study with several scans, the one with the highest score comes last and is kept.
        outcomes = {outcome.patient: outcome for outcome in sorted(evaluation.outcomes, key=lambda item: item.score)}
        rows: list[list[Cell]] = []
        for uid in sorted(outcomes, key=lambda uid: (studies[uid].study_date or date.min, uid)):
            case, outcome = studies[uid], outcomes[uid]
            accession, patient_id = ("" if text == uid else sanitize_text(text) for text in (case.name, case.patient))
            score = round(outcome.score, 3)
            rows.append([accession, str(case.study_date or ""), patient_id, score, outcome.metastasis_count, "", uid])
        with output_path.open("xb") as file:
            file.write(encode_workbook(rows) if output_path.suffix.lower() == ".xlsx" else encode_csv(rows))
    print(
        f"Listed {len(rows)} studies in {output_path}. Put an x under Normal for each study whose report excludes "
        "metastases, also where its score is high: those teach the most. Then run:\n"
        f"node train --normals {output_path}"
    )


def encode_workbook(rows: Sequence[Sequence[Cell]]) -> bytes:
    """Encode the header and `rows` as .xlsx, with every string stored as text and never as a formula."""
    workbook = Workbook()
    sheet = workbook.worksheets[0]
    for row_number, row in enumerate([list(_COLUMN_WIDTHS), *rows], 1):
        for column_number, value in enumerate(row, 1):
            cell = sheet.cell(row_number, column_number, None if value == "" else value)
            if value and isinstance(value, str):
                cell.data_type, cell.number_format = "s", "@"
    for column_number, width in enumerate(_COLUMN_WIDTHS.values(), 1):
        sheet.column_dimensions[get_column_letter(column_number)].width = width
    sheet.freeze_panes = "A2"
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def encode_csv(rows: Sequence[Sequence[Cell]]) -> bytes:
    """Encode the header and `rows` as CSV, with an apostrophe before text that a spreadsheet would evaluate."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell for cell in row]
        for row in [list(_COLUMN_WIDTHS), *rows]
    )
    return buffer.getvalue().encode("utf-8-sig")
