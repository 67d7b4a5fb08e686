"""Small labelled sets made of phantoms, so that training is tested without the real scans."""

import json
from functools import partial

import cv2
import numpy as np

from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import DEFAULT_LESIONS, make_phantom
from tests.spots import make_labels
from training.data.cases import Case
from training.evaluation.figures import Evaluation
from training.evaluation.scoring import ScanOutcome

CATEGORIES = [{"id": 1, "name": "normal"}, {"id": 2, "name": "abnormal"}]


def make_phantom_case(number, lesions=DEFAULT_LESIONS, **fields):
    labels = {aspect: tuple(view_labels) for aspect, view_labels in make_labels(lesions).items()}
    read = partial(make_phantom, lesions=lesions, seed=number)
    return Case(**{"name": f"A{number}", "patient": f"P{number}", "read": read, "labels": labels} | fields)


def make_case_dataset(case):
    return make_nm_dataset(case.read(), PatientID=case.patient, AccessionNumber=case.name)


def write_dicom_cases(directory, cases):
    directory.mkdir(parents=True, exist_ok=True)
    for case in cases:
        make_case_dataset(case).save_as(directory / f"{case.name}.dcm", enforce_file_format=True)
    return directory


def write_coco(directory, entries):
    """`entries` are pairs of a COCO image without its id, and its labels."""
    images = [{"id": number} | image for number, (image, _) in enumerate(entries)]
    annotations = [
        {"image_id": number, "category_id": 2, "bbox": [box.x0, box.y0, box.width, box.height]}
        for number, (_, labels) in enumerate(entries)
        for _, box, *_ in labels
    ]
    coco = {"images": images, "annotations": annotations, "categories": CATEGORIES}
    (directory / "boxes.json").write_text(json.dumps(coco))


def write_image_set(directory, cases):
    (directory / "images").mkdir(parents=True)
    rows, images = ["patient,view,file,split,has_boxes"], []
    for case in cases:
        for view in case.read().views:
            file = f"images/{case.patient}_{view.aspect}.png"
            cv2.imwrite(str(directory / file), np.minimum(view.counts, 255).astype(np.uint8))
            rows.append(f"{case.patient},{view.aspect},{file},{case.split},{int(view.aspect in case.labels)}")
            if view.aspect in case.labels:
                images.append(({"file_name": file}, case.labels[view.aspect]))
    (directory / "views.csv").write_text("\n".join(rows) + "\n")
    write_coco(directory, images)
    return directory


def make_listed_case(number, lesions=(), *, positive=False, **fields):
    """Make a case as a list of studies gives it: with a scan-level label and no boxes."""
    return make_phantom_case(number, lesions, **fields).with_scan_label(positive)


def make_boxed_outcome(patient, lesion_scores=(), false_positive_scores=(), **fields):
    """Make the outcome of a fully boxed scan, at a threshold of 0.5."""
    score = max([0, *lesion_scores, *false_positive_scores])
    defaults = {
        "name": f"A{patient}",
        "patient": str(patient),
        "score": score,
        "suspicious": score >= 0.5,
        "positive": bool(lesion_scores),
        "spot_scores": (*lesion_scores, *false_positive_scores),
        "view_scores": ((score, bool(lesion_scores)),),
        "lesion_scores": tuple(lesion_scores),
        "false_positive_scores": tuple(false_positive_scores),
        "labelled_fraction": 1,
    }
    return ScanOutcome(**defaults | fields)


def make_evaluation(lesion_scores, false_positive_scores):
    """Make an evaluation with one positive patient per lesion score, and one negative per false positive score."""
    outcomes = [make_boxed_outcome(f"P{index}", [score]) for index, score in enumerate(lesion_scores)]
    outcomes += [make_boxed_outcome(f"N{index}", (), [score]) for index, score in enumerate(false_positive_scores)]
    return Evaluation(model="m", threshold=0.5, outcomes=outcomes)
