"""The structured report, read back by highdicom and by DCMTK."""

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.sr.codedict import codes as standard

from node.processing.tasks import PriorFiles
from pipeline.analysis import Change, LesionClass, Side, Site, Subsite
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import LEFT_FEMUR, LEFT_RIB, LUMBAR_SPINE, RIGHT_PELVIS, make_phantom
from sr_templates import codes
from sr_templates.result import ResultSettings
from tests.reports import build_result, find_items, get_dciodvfy_errors, make_review, read_gsps_marks, run_program


def get_scan_group(report):
    return report.content.get_image_measurement_groups()[0]


def get_measurements(group):
    return {item.name.meaning: (item.value, item.unit.value) for item in group.get_measurements()}


def get_evaluations(group):
    return {item.name.meaning: item.value.meaning for item in group.get_qualitative_evaluations()}


def get_values(group, name):
    return [item.value for item in find_items(group, name)]


def test_structured_report_has_the_conclusion_the_burden_and_each_mark(tmp_path):
    settings = ResultSettings(device_uid="1.2.3.4")
    result = build_result(tmp_path, [make_nm_dataset(make_phantom())], settings=settings)
    analysis, report = result.analysis, result.read("sr")
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert (report.VerificationFlag, report.PreliminaryFlag) == ("UNVERIFIED", "PRELIMINARY")
    assert report.CodingSchemeIdentificationSequence[0].CodingSchemeDesignator == codes.PRIVATE_SCHEME
    assert get_values(report.content, standard.DCM.DeviceObserverUID) == ["1.2.3.4"]
    assert [code.value for code in get_values(report.content, standard.DCM.ProcedureReported)] == ["39818-0"]
    dump = run_program("dsrdump", *result.files["sr"])
    assert dump.returncode == 0
    assert "E:" not in dump.stderr

    scan = get_scan_group(report)
    assert scan.finding_type == codes.SUSPICIOUS
    assert get_values(scan, standard.DCM.Impression) == [analysis.impression]
    assert get_values(scan, standard.DCM.AlgorithmVersion) == [analysis.model]
    assert get_values(scan, standard.DCM.AlgorithmParameters) == [f"threshold {analysis.threshold:g}"]
    expected_involvement = pytest.approx(analysis.burden.involvement_percent, abs=0.006)
    assert get_measurements(scan)["Skeletal involvement"] == (expected_involvement, "%")
    assert get_measurements(scan)["Extent of disease grade (Soloway)"] == (1, "{0:4}")
    counts = {item.finding_sites[0].value.meaning: item.value for item in scan.get_measurements(name=codes.SITE_COUNT)}
    assert counts == {codes.SITES[site].meaning: count for site, count in analysis.burden.lesions_by_site.items()}
    [border] = [item.value for item in find_items(scan, standard.DCM.SourceOfMeasurement) if "GraphicData" in item]
    assert (*border.min(0), *border.max(0)) == (0, 0, 256, 1024)

    groups = report.content.get_planar_roi_measurement_groups()
    marks = [
        (lesion, view, finding)
        for lesion in analysis.lesions
        for view in analysis.views
        for finding in view.findings
        if finding.lesion == lesion.number and finding.kind is not LesionClass.BENIGN
    ]
    assert len({group.tracking_uid for group in (scan, *groups)}) == len(marks) + 1
    for group, (lesion, view, finding) in zip(groups, marks, strict=True):
        assert group.tracking_identifier == f"Lesion {lesion.number}"
        assert lesion.tracking_uid in (group.tracking_uid, *get_values(group, codes.LESION_UID))
        assert group.finding_type == codes.LESION_CLASSES[finding.kind]
        [image] = group.roi.ContentSequence
        assert (image.name.value, image.referenced_frame_numbers) == ("111040", [view.frame])
        start = np.argmax(finding.outline, axis=0)[0]
        np.testing.assert_allclose(group.roi.value, finding.outline[start:] + finding.outline[: start + 1], atol=1e-3)
        [(label, area)] = get_measurements(group).items()
        assert label.startswith(f"{lesion.number} ")
        assert area == (pytest.approx(lesion.area_mm2 / 100, abs=0.006), "cm2")
        for name, value, unit in (
            (standard.DCM.CertaintyOfFinding, round(100 * finding.certainty), "%"),
            (standard.SCT.Area, lesion.area_mm2, "mm2"),
            (codes.UPTAKE_RATIO, lesion.uptake_ratio, "{ratio}"),
        ):
            assert [(item.value, item.unit.value) for item in find_items(group, name)] == [(value, unit)]


@pytest.mark.parametrize(
    ("review", "conclusion"),
    [
        (make_review(), codes.NOTHING_MARKED),
        (make_review((LesionClass.BENIGN, LEFT_RIB)), codes.NOTHING_MARKED),
        (make_review((LesionClass.EQUIVOCAL, LEFT_RIB)), codes.ONLY_EQUIVOCAL),
        (make_review(superscan=True), codes.SUSPICIOUS),
    ],
)
def test_structured_report_and_caption_state_the_conclusion_without_a_suspicious_mark(review, conclusion, tmp_path):
    result = build_result(tmp_path, [make_nm_dataset(make_phantom(lesions=()))], review=review)
    assert len(result.all_files) == 3
    assert get_dciodvfy_errors(*result.all_files) == []
    scan = get_scan_group(result.read("sr"))
    assert scan.finding_type == conclusion
    assert get_evaluations(scan)["Superscan pattern"] == ("Yes" if review.superscan else "No")
    headline = conclusion.meaning + (": superscan pattern" if review.superscan else "")
    assert get_values(scan, standard.DCM.Comment)[0] == headline
    assert headline in result.read("gsps").GraphicAnnotationSequence[-1].TextObjectSequence[0].UnformattedTextValue


def test_structured_report_of_a_follow_up_has_changes_and_persistent_tracking_uids(tmp_path):
    prior_lesions, lesions = (LEFT_RIB, RIGHT_PELVIS), (LEFT_RIB, LEFT_FEMUR)
    prior_review, review = (
        make_review(*((LesionClass.METASTASIS, lesion) for lesion in group)) for group in (prior_lesions, lesions)
    )
    prior_source = make_nm_dataset(make_phantom(lesions=prior_lesions, seed=1), PatientID="7", StudyDate="20200301")
    prior_result = build_result(tmp_path, [prior_source], review=prior_review)
    prior = PriorFiles(paths=tuple(prior_result.sources), boxes=prior_review.boxes, reported=prior_result.analysis)
    source = make_nm_dataset(make_phantom(lesions=lesions), PatientID="7")
    result = build_result(tmp_path, [source], prior=prior, review=review)
    assert get_dciodvfy_errors(*result.all_files) == []

    report = result.read("sr")
    scan, no_longer_seen = report.content.get_image_measurement_groups()
    groups = report.content.get_planar_roi_measurement_groups()
    changes = {
        get_values(group, standard.SCT.FindingSite)[0].meaning: get_evaluations(group)[codes.CHANGE.meaning]
        for group in (*groups, no_longer_seen)
    }
    assert changes == {"Rib": "Persistent", "Femur": "New finding", "Pelvis": "No longer seen"}
    assert no_longer_seen.finding_type is None
    assert len(get_values(no_longer_seen, standard.DCM.SourceOfMeasurement)) == 1
    assert get_measurements(scan)[codes.NEW_COUNT.meaning] == (1, "{lesions}")
    assert get_values(scan, codes.PRIOR_STUDY) == [prior_source.StudyInstanceUID]
    prior_rib = prior_result.analysis.lesions[0]
    assert get_values(groups[0], codes.PRIOR_AREA) == [prior_rib.area_mm2]
    assert get_values(groups[0], codes.PRIOR_UPTAKE_RATIO) == [prior_rib.uptake_ratio]
    prior_uids = [group.tracking_uid for group in prior_result.read("sr").content.get_planar_roi_measurement_groups()]
    assert [group.tracking_uid for group in (*groups[:2], no_longer_seen)] == prior_uids[:3]
    labels = [mark.label.partition(":")[0] for mark in read_gsps_marks(result.read("gsps"))]
    assert labels == ["1 suspicious", "2 suspicious, new"] * 2


def test_structured_report_when_signed_is_verified_sorts_first_and_names_its_predecessor(tmp_path):
    source = make_nm_dataset(make_phantom())
    first = build_result(tmp_path, [source])
    review = make_review((LesionClass.METASTASIS, LUMBAR_SPINE), comment="Läsion, 骨折?\x00\nSee MRI")
    signed = build_result(tmp_path, [source], review=review, predecessor=first.files["sr"][0])
    assert get_dciodvfy_errors(*signed.all_files) == []
    assert run_program("dsrdump", *signed.files["sr"]).returncode == 0
    datasets = [dcmread(file) for file in signed.all_files + first.all_files]
    assert len({dataset.SOPInstanceUID for dataset in datasets}) == 6
    assert [dataset.SeriesNumber for dataset in datasets] == [8991, 8992, 8993, 9001, 9002, 9003]
    assert [dataset.SeriesDescription.split()[0] for dataset in datasets] == ["verified"] * 3 + ["unverified"] * 3

    report = signed.read("sr")
    [observer] = report.VerifyingObserverSequence
    assert (report.VerificationFlag, report.CompletionFlag) == ("VERIFIED", "COMPLETE")
    assert (observer.VerifyingObserverName.family_name, observer.VerifyingOrganization) == ("curie", "Radium Institute")
    assert observer.VerificationDateTime == "20260504030201+0000"
    [predecessor] = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert predecessor.ReferencedSOPInstanceUID == first.read("sr").SOPInstanceUID
    for group in report.content.get_planar_roi_measurement_groups():
        assert get_values(group, standard.DCM.Comment) == ["Läsion, 骨折? See MRI"]


def test_structured_report_has_an_item_for_each_warning(tmp_path):
    source = make_nm_dataset(make_phantom(counts=3e5))
    result = build_result(tmp_path, [source], warnings=("The archive did not answer.",))
    assert len(result.analysis.warnings) > 1
    assert get_values(get_scan_group(result.read("sr")), codes.WARNING) == list(result.analysis.warnings)


@pytest.mark.parametrize(("sex", "prostate_criteria"), [("F", True), ("M", False), ("M", True)])
def test_structured_report_keeps_the_prostate_criteria_that_the_impression_omits(sex, prostate_criteria, tmp_path):
    result = build_result(
        tmp_path,
        [make_nm_dataset(make_phantom(), PatientSex=sex)],
        review=make_review((LesionClass.METASTASIS, LEFT_RIB)),
        settings=ResultSettings(prostate_criteria=prostate_criteria),
    )
    scan = get_scan_group(result.read("sr"))
    [impression] = get_values(scan, standard.DCM.Impression)
    assert ("grade" in impression) == ("high-volume" in impression) == (sex == "M" and prostate_criteria)
    assert (get_values(scan, codes.EXTENT_GRADE), get_values(scan, codes.HIGH_VOLUME)) == ([1], [standard.SCT.No])


@pytest.mark.parametrize(
    ("table", "keys"),
    [(codes.LESION_CLASSES, LesionClass), (codes.SITES, Site), (codes.SIDES, Side), (codes.CHANGES, Change)],
)
def test_code_tables_have_a_distinct_code_for_each_member(table, keys):
    assert len({table[key] for key in keys}) == len(keys)


def test_subsite_table_has_a_code_for_each_member():
    assert set(codes.SUBSITES) == set(Subsite)
