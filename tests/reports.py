"""Builds results as the node does, and reads their objects as a viewer would."""

import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import cv2
import highdicom
import numpy as np
from pydicom import dcmread

from node.processing.tasks import Review, process_scan
from pipeline.analysis import Analysis, Label, LesionClass
from pipeline.inference.model import Model
from pipeline.scan import Box, ViewPosition
from sr_templates.rendering.style import CLASS_COLOURS
from sr_templates.result import ResultSettings, Signature
from tests.servers import find_program

SIGNATURE = Signature(reader="curie", organization="Radium Institute", time=datetime(2026, 5, 4, 3, 2, 1, tzinfo=UTC))
DEFAULT_SETTINGS = ResultSettings()

load_shipped_model = cache(Model)


@dataclass(frozen=True)
class ResultFiles:
    """An analysis, and the files of its sources and result objects."""

    analysis: Analysis
    sources: list[Path]
    files: dict[str, list[Path]]
    """By object type."""

    def read(self, object_type):
        [file] = self.files[object_type]
        return highdicom.sr.srread(file) if object_type == "sr" else dcmread(file)

    @property
    def all_files(self):
        return [file for files in self.files.values() for file in files]


class GspsMark(NamedTuple):
    frame: tuple[str, int]
    """The SOP Instance UID and the frame number."""
    lesion_class: LesionClass
    box: Box
    label: str


def save_datasets(directory, datasets):
    paths = [directory / f"{uuid4()}.dcm" for _ in datasets]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path)
    return paths


def build_result(directory, datasets, *, settings=DEFAULT_SETTINGS, **options):
    """Process `datasets` with the shipped model and `process_scan`'s `options`, and save the result objects."""
    sources = save_datasets(directory, datasets)
    result = process_scan(sources, load_shipped_model(), settings=settings, **options)
    files = {}
    for result_object in result.objects:
        file = directory / f"{result_object.sop_instance_uid}.dcm"
        file.write_bytes(result_object.content)
        files.setdefault(result_object.type, []).append(file)
    return ResultFiles(result.analysis, sources, files)


def make_box(phantom_lesion, position):
    x, y = phantom_lesion.get_centre(position)
    return Box(x - 5, y - 5, x + 5, y + 5)


def make_review(*marks, signature=SIGNATURE, comment="", **options):
    """Make a review that boxes each pair of class and phantom lesion in both views, so that no weights decide."""
    boxes = {
        position: [Label(lesion_class, make_box(lesion, position), comment=comment) for lesion_class, lesion in marks]
        for position in ViewPosition
    }
    return Review(boxes=boxes, signature=signature, **options)


def run_program(name, *arguments):
    return subprocess.run([find_program(name), *map(str, arguments)], capture_output=True, text=True, errors="replace")


def get_dciodvfy_errors(*files):
    lines = [line for file in files for line in run_program("dciodvfy", file).stderr.splitlines()]
    assert lines, "dciodvfy prints at least the instance's class"
    return [line for line in lines if "Error" in line]


def get_referenced_frame(reference):
    return reference.ReferencedSOPInstanceUID, reference.get("ReferencedFrameNumber", 1)


def find_items(group, name):
    """Return the content items with concept `name` at any depth of a measurement group."""
    return highdicom.sr.utils.find_content_items(group[0], name=name, recursive=True)


def read_gsps_marks(presentation_state):
    marks = []
    for annotation in presentation_state.GraphicAnnotationSequence:
        [reference] = annotation.ReferencedImageSequence
        for graphic, label in zip(annotation.get("GraphicObjectSequence", []), annotation.TextObjectSequence):  # noqa: B905
            points = np.reshape(graphic.GraphicData, (-1, 2))
            box, lesion_class = Box(*points.min(0), *points.max(0)), LesionClass[annotation.GraphicLayer]
            marks.append(GspsMark(get_referenced_frame(reference), lesion_class, box, label.UnformattedTextValue))
    return marks


def assert_same_boxes(presentation_state, record):
    """Assert that the GSPS has exactly the boxes in `record`, a line of `node analyse --json`, that are not benign."""
    drawn = sorted((*mark.frame, mark.lesion_class, *mark.box) for mark in read_gsps_marks(presentation_state))
    expected = sorted(
        (view["sop_instance_uid"], view["frame"], finding["class"], *finding["box"])
        for view in record["views"]
        for finding in view["findings"]
        if finding["class"] != LesionClass.BENIGN
    )
    assert [mark[:3] for mark in drawn] == [mark[:3] for mark in expected]
    np.testing.assert_allclose([mark[3:] for mark in drawn], [mark[3:] for mark in expected], atol=1e-3)


def find_boxes_in_image(image, lesion_class):
    """Return the interiors of the closed outlines in the class's colour, from left to right."""
    mask = cv2.inRange(image, CLASS_COLOURS[lesion_class], CLASS_COLOURS[lesion_class])
    contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if hierarchy is None:
        return []
    holes = [cv2.boundingRect(contour) for contour, links in zip(contours, hierarchy[0], strict=True) if links[3] >= 0]
    return sorted(Box(x, y, x + width, y + height) for x, y, width, height in holes if width > 10 and height > 10)
