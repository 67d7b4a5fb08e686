"""Read a labelled set in the layout of BS-80K: `views.csv`, `boxes.json` and one image file per view."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from pipeline.analysis import Label, RefusalError, Status
from pipeline.preprocessing.transform import CANVAS_MM
from pipeline.scan import Scan, View, ViewPosition
from training.data import coco
from training.data.cases import Case, TrainingError
from training.data.tables import Row, read_table

TABLE_NAME = "views.csv"
POSITIONS = {position.value: position for position in ViewPosition}
BOOLEANS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}
_SPLITS = {name: name for name in ("train", "validation", "unlabelled", "")}

Value = TypeVar("Value")


def read_cases(directory: Path) -> list[Case]:
    """Read one case per patient. Raises `TrainingError` or `TableError`."""
    boxes = {image.path: labels for image, labels in coco.read_boxes(directory / coco.FILE_NAME).items()}
    rows_by_patient = read_rows_by_patient(directory, "has_boxes")
    return [_make_case(directory, patient, rows, boxes) for patient, rows in rows_by_patient.items()]


def read_right_ribs(directory: Path) -> dict[str, dict[ViewPosition, bool]]:
    """Read, for each view of each patient, whether the right rib cage is labelled abnormal."""
    column = "right_ribs_abnormal"
    return {
        patient: {
            parse_cell(row, "view", POSITIONS): parse_cell(row, column, BOOLEANS) for row in rows if row.cells[column]
        }
        for patient, rows in read_rows_by_patient(directory, column).items()
    }


def read_rows_by_patient(directory: Path, label_column: str) -> dict[str, list[Row]]:
    """Group the rows of `views.csv` by patient. The table must have `label_column`."""
    rows_by_patient = defaultdict(list)
    for row in read_table(directory / TABLE_NAME, ("patient", "view", "file", label_column)):
        if not row.cells["patient"]:
            raise TrainingError(f"{TABLE_NAME}, line {row.line}: the patient is missing")
        rows_by_patient[row.cells["patient"]].append(row)
    return rows_by_patient


def parse_cell(row: Row, column: str, values: Mapping[str, Value]) -> Value:
    """Look up the cell's text in `values`, ignoring case."""
    text = row.cells.get(column, "")
    if text.casefold() not in values:
        raise TrainingError(f"{TABLE_NAME}, line {row.line}: {column} is {text!r}, not one of {', '.join(values)}")
    return values[text.casefold()]


def read_image_scan(patient: str, paths: Mapping[ViewPosition, Path], spacing_mm: float) -> Scan:
    """Read a scan from one image file of counts per view."""
    views = []
    for position, path in sorted(paths.items()):
        pixels = cv2.imread(str(path), cv2.IMREAD_ANYDEPTH) if path.is_file() else None
        if pixels is None:
            raise RefusalError(Status.FAILED, f"{path.name} is missing, or is not an image file")
        views.append(View(aspect=position, counts=pixels.astype(np.float32), spacing_mm=(spacing_mm, spacing_mm)))
    return Scan(study_uid=patient, views=tuple(views))


def _make_case(directory: Path, patient: str, rows: list[Row], boxes: Mapping[Path, tuple[Label, ...]]) -> Case:
    paths, labels = {}, {}
    split = parse_cell(rows[0], "split", _SPLITS)
    for row in rows:
        position, path = parse_cell(row, "view", POSITIONS), coco.parse_relative_path(row.cells["file"])
        if position in paths or parse_cell(row, "split", _SPLITS) != split:
            raise TrainingError(f"{TABLE_NAME}, line {row.line}: patient {patient} has this view twice, or two splits")
        paths[position] = directory.resolve() / path
        if parse_cell(row, "has_boxes", BOOLEANS):
            # Treating a misspelt file name as a view without boxes would turn its lesions into negatives.
            if path not in boxes:
                raise TrainingError(
                    f"{TABLE_NAME}, line {row.line}: {path} has boxes, but {coco.FILE_NAME} does not list it"
                )
            labels[position] = boxes[path]
    read = partial(read_image_scan, patient, paths, CANVAS_MM)
    return Case(name=patient, patient=patient, read=read, labels=labels, split=split, paths=tuple(paths.values()))
