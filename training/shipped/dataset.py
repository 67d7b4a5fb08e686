"""Packs the public scans into one ZIP file, from which each step of the rebuild loads them in seconds."""

from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

import cv2
import numpy as np
from pydantic import BaseModel

from pipeline.inference.model import Model
from pipeline.measurement.anatomy import map_anatomy
from pipeline.preprocessing.canvas import prepare_views
from pipeline.preprocessing.transform import make_translation
from pipeline.scan import ViewPosition
from training.data import bs80k, paraguay
from training.detector.samples import WIDTH, Sample, Spot, label_sample, make_sample, make_unlabelled_sample

_JPEG_OPTIONS = [cv2.IMWRITE_JPEG_QUALITY, 88, cv2.IMWRITE_JPEG_OPTIMIZE, 1]


class Record(BaseModel, frozen=True):
    name: str
    split: str
    """BS-80K's `train`, `validation` or `unlabelled`; or `paraguay`."""
    top: float
    bottom: float
    spots: dict[ViewPosition, list[Spot]]
    """The published boxes, on a canvas of `WIDTH` columns. Paraguay's diagnoses are not packed."""
    right_ribs: dict[ViewPosition, bool]


def pack_scans(bs80k_directory: Path, paraguay_directory: Path, path: Path) -> None:
    model, right_ribs = Model(), bs80k.read_right_ribs(bs80k_directory)
    with ZipFile(path, "w") as archive:
        for case in [*bs80k.read_cases(bs80k_directory), *paraguay.read_cases(paraguay_directory)]:
            views = prepare_views(case.read())
            sample = make_sample(map_anatomy(views, model))
            spots = {}
            for view in (view for view in views if case.split and view.view.aspect in case.labels):
                transform = view.transform.compose(make_translation((WIDTH - view.counts.shape[1]) / 2, 0), (0, 0))
                labels = case.labels[view.view.aspect]
                spots[view.view.aspect] = [
                    Spot.from_class(label.kind, transform.map_box(label.box)) for label in labels
                ]
            record = Record(
                name=case.name,
                split=case.split or "paraguay",
                top=views[0].top,
                bottom=views[0].bottom,
                spots=spots,
                right_ribs=right_ribs.get(case.name, {}),
            )
            intensity = cv2.imencode(".jpg", np.concatenate(sample.intensity), _JPEG_OPTIONS)[1]
            bones = cv2.imencode(".png", np.concatenate(sample.bones), [cv2.IMWRITE_PNG_COMPRESSION, 9])[1]
            archive.writestr(f"{case.name}.json", record.model_dump_json())
            archive.writestr(f"{case.name}.jpg", intensity.tobytes())
            archive.writestr(f"{case.name}.png", bones.tobytes())


def read_pack(path: Path) -> Iterator[tuple[Record, Sample]]:
    """Read each scan, labelled with its published boxes and rib labels."""
    with ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".json")):
            record = Record.model_validate_json(archive.read(name))
            intensity, bones = (_read_views(archive, f"{record.name}.{suffix}") for suffix in ("jpg", "png"))
            sample = make_unlabelled_sample(intensity, bones, np.array([record.top, record.bottom, WIDTH]))
            sample.ribs[:] = [record.right_ribs.get(aspect, -1) for aspect in ViewPosition]
            yield record, label_sample(sample, record.spots)


def _read_views(archive: ZipFile, name: str) -> np.ndarray:
    image = np.asarray(cv2.imdecode(np.frombuffer(archive.read(name), np.uint8), cv2.IMREAD_GRAYSCALE))
    return image.reshape(2, -1, image.shape[1])
