"""Results in the real OHIF viewer, served by a real Orthanc."""

import re
from dataclasses import replace

import pytest
from pydicom import dcmread

from pipeline.analysis import Label, LesionClass
from pipeline.scan import ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import LEFT_RIB, LUMBAR_SPINE, RIGHT_PELVIS, make_phantom
from sr_templates.result import ResultSettings
from tests.reports import build_result, make_box, make_review
from tests.sr_templates.ohif import run_ohif

STUDY = {"StudyInstanceUID": "2.25.15", "PatientID": "7"}
UNSIGNED_REVIEW = make_review((LesionClass.METASTASIS, LEFT_RIB), (LesionClass.EQUIVOCAL, RIGHT_PELVIS), signature=None)
POSTERIOR_ONLY = Label(LesionClass.METASTASIS, make_box(LUMBAR_SPINE, ViewPosition.POSTERIOR))
SIGNED_REVIEW = make_review((LesionClass.METASTASIS, LEFT_RIB))
SIGNED_REVIEW.boxes[ViewPosition.POSTERIOR].append(POSTERIOR_ONLY)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Five results in one study, so that OHIF loads once. Each follows the last, which makes its description unique."""
    directory, scan = tmp_path_factory.mktemp("results"), make_phantom()
    source = make_nm_dataset(scan, **STUDY)
    for detector in source.DetectorInformationSequence:
        detector.ImagePositionPatient = [-290, 0, 1150]
    cases = [
        ([source], {"review": UNSIGNED_REVIEW}),
        ([source], {"review": SIGNED_REVIEW, "settings": ResultSettings(segmentation=True)}),
        (make_view_datasets(scan, **STUDY), {"review": replace(SIGNED_REVIEW, signature=None)}),
        ([make_nm_dataset(scan, **STUDY)], {"review": make_review(signature=None)}),
        ([make_nm_dataset(make_phantom(counts=5e4), **STUDY)], {}),
    ]
    results = []
    for datasets, options in cases:
        predecessor = results[-1].files["sr"][0] if results else None
        results.append(build_result(directory, datasets, predecessor=predecessor, **options))
    return results


@pytest.fixture(scope="module")
def viewer(results, tmp_path_factory):
    with run_ohif(tmp_path_factory.mktemp("orthanc")) as viewer:
        viewer.archive.store(*(dcmread(file) for result in results for file in result.sources + result.all_files))
        viewer.open_study(STUDY["StudyInstanceUID"])
        yield viewer


def get_mark_labels(viewer, frame_index):
    """Return the text before the colon of each mark's single line, after checking that each has its outline."""
    viewer.show_frame(frame_index)
    labels = viewer.get_drawn_labels()
    assert viewer.count_drawn_outlines() == len(labels)
    return sorted(line.partition(":")[0] for [line] in (lines for lines in labels if lines[0][0].isdigit()))


@pytest.mark.parametrize(
    ("description", "caption", "anterior", "posterior"),
    [
        ("unverified report 1", "UNVERIFIED", ["1 suspicious", "2 equivocal"], ["1 suspicious", "2 equivocal"]),
        ("verified report 2", "Verified.", ["1 suspicious"], ["1 suspicious", "2 suspicious"]),
        ("unverified report 3", "UNVERIFIED", ["1 suspicious"], ["1 suspicious", "2 suspicious"]),
        ("unverified report 4", "No suspicious hot spot was marked", [], []),
    ],
    ids=["unsigned", "signed", "an instance for each view", "nothing marked"],
)
def test_ohif_draws_each_mark_on_its_own_frame(viewer, description, caption, anterior, posterior):
    viewer.open_report(description, caption)
    # The anterior comes last: it has the caption, and OHIF opens the same source's next report on the current frame.
    assert [get_mark_labels(viewer, index) for index in (1, 0)] == [posterior, anterior]


def test_ohif_states_that_a_scan_is_not_assessable(viewer):
    viewer.open_report("NOT ASSESSABLE", "NOT ASSESSABLE")
    assert viewer.count_drawn_outlines() == 1


def test_ohif_lists_later_results_first(viewer):
    descriptions = "\n".join(viewer.get_series_descriptions())
    assert re.findall(r"summary (\d)", descriptions) == list("4321")
    assert re.findall(r"report (\d)", descriptions) == list("54321")


def test_ohif_overlays_each_mask_on_its_own_frame(viewer, results):
    viewer.open_segmentation("verified outlines 2")
    masks = results[1].read("seg")
    for mask, groups in zip(masks.pixel_array, masks.PerFrameFunctionalGroupsSequence, strict=True):
        frame_number = groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber
        viewer.wait_for_mask(frame_number - 1, mask.ravel().nonzero()[0].tolist())
