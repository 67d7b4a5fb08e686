"""Read the IICS-UNA set from Paraguay: `views.csv` with a patient-level label, and one image file per view."""

from functools import partial
from pathlib import Path

from training.data.bs80k import BOOLEANS, POSITIONS, parse_cell, read_image_scan, read_rows_by_patient
from training.data.cases import Case

SPACING_MM = 2.6
"""The pixel size is not published. At this one, the bodies match the recorded heights."""


def read_cases(directory: Path) -> list[Case]:
    """Read one case per patient: positive without boxes, or negative in both views."""
    cases = []
    for patient, rows in read_rows_by_patient(directory, "metastases").items():
        paths = {parse_cell(row, "view", POSITIONS): directory / row.cells["file"] for row in rows}
        name = f"paraguay-{patient}"
        case = Case(name=name, patient=name, read=partial(read_image_scan, name, paths, SPACING_MM))
        cases.append(case.with_scan_label(parse_cell(rows[0], "metastases", BOOLEANS)))
    return cases
