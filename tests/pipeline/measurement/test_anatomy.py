from dataclasses import replace

import numpy as np
import pytest

from pipeline.analyse import analyse_reviewed_scan, analyse_scan
from pipeline.analysis import Side, Site, Subsite
from pipeline.inference.skeleton import LABEL
from pipeline.measurement.anatomy.midline import find_midline
from pipeline.scan import ViewPosition
from pipeline.synthetic.phantom import LEFT_FEMUR, LEFT_RIB, LUMBAR_SPINE, RIGHT_PELVIS, RIGHT_TIBIA, make_phantom
from tests.altered_scans import move_patient
from tests.scans import mirror_view, replace_views
from tests.spots import analyse_signed_phantom, get_locations, get_suspicious_lesions, make_labels, make_lesion

HEAD_TO_FOOT = [
    make_lesion(148, 85, Site.SKULL, Side.LEFT),
    make_lesion(45, 250, Site.HUMERUS, Side.RIGHT),
    LEFT_RIB,
    LUMBAR_SPINE,
    make_lesion(222, 370, Site.FOREARM_OR_HAND, Side.LEFT),
    RIGHT_PELVIS,
    make_lesion(32, 450, Site.FOREARM_OR_HAND, Side.RIGHT),
    LEFT_FEMUR,
    make_lesion(88, 592, Site.FEMUR, Side.RIGHT),
    RIGHT_TIBIA,
    make_lesion(170, 805, Site.LOWER_LEG_OR_FOOT, Side.LEFT),
]


@pytest.mark.parametrize("aspects", [tuple(ViewPosition), (ViewPosition.ANTERIOR,), (ViewPosition.POSTERIOR,)])
def test_anatomy_gives_each_lesion_its_site_and_side(model, aspects):
    scan = make_phantom(lesions=HEAD_TO_FOOT)
    scan = replace_views(scan, *(view for view in scan.views if view.aspect in aspects))

    assert get_locations(
        analyse_reviewed_scan(scan, model, make_labels(HEAD_TO_FOOT, aspects=aspects)).lesions
    ) == get_locations(HEAD_TO_FOOT)


@pytest.mark.parametrize(("shift_x", "degrees"), [(55, 0), (-40, 8), (40, -8)])
def test_side_is_right_for_a_tilted_or_off_centre_patient(model, shift_x, degrees):
    spots = [LEFT_RIB, RIGHT_PELVIS, RIGHT_TIBIA]
    scan = move_patient(make_phantom(lesions=spots), shift_x=shift_x, shift_y=20, degrees=degrees)

    assert get_locations(get_suspicious_lesions(analyse_scan(scan, model))) == get_locations(spots)


def test_side_is_the_same_for_a_mirrored_posterior(model):
    scan = make_phantom(lesions=[LEFT_RIB])
    scan = replace_views(scan, scan.views[0], replace(mirror_view(scan.views[1]), mirrored=True))
    as_stored = make_labels([LEFT_RIB])[ViewPosition.ANTERIOR]

    assert get_locations(analyse_reviewed_scan(scan, model, {ViewPosition.POSTERIOR: as_stored}).lesions) == [
        (Site.RIB, Side.LEFT)
    ]


def test_side_is_none_when_the_sides_are_unknown(model):
    analysis = analyse_scan(replace(make_phantom(), sides_known=False), model)

    assert {finding.side for view in analysis.views for finding in view.findings + view.faint} == {None}
    assert "lesions: middle lumbar spine, middle rib, ilium." in analysis.impression


@pytest.mark.parametrize(("anterior", "posterior", "site"), [(120, 30, Site.STERNUM), (30, 120, Site.THORACIC_SPINE)])
def test_site_of_overlapping_bones_follows_the_brighter_view(model, anterior, posterior, site):
    analysis = analyse_signed_phantom(model, [make_lesion(128, 230, anterior=anterior, posterior=posterior)])

    assert get_locations(analysis.lesions) == [(site, None)]
    assert [finding.site for view in analysis.views for finding in view.findings] == [site, site]


def test_find_midline_follows_two_legs_but_not_one():
    labels = np.zeros((200, 100), np.uint8)
    labels[:80, 46:54] = LABEL[Site.LUMBAR_SPINE]
    labels[120:, 80:90] = LABEL[Site.LOWER_LEG_OR_FOOT]
    assert find_midline(labels)[190] == 50

    labels[120:, 55:65] = LABEL[Site.LOWER_LEG_OR_FOOT]
    assert find_midline(labels)[190] == 72.5


SUBSITE_POSITIONS = {
    Subsite.FACE: (128, 125),
    Subsite.UPPER_RIBS: (104, 210),
    Subsite.LOWER_RIBS: (168, 290),
    Subsite.LOWER_LUMBAR_SPINE: (128, 362),
    Subsite.ILIUM: (85, 385),
    Subsite.ACETABULUM: (160, 428),
    Subsite.PUBIS: (137, 447),
    Subsite.ELBOW: (38, 305),
    Subsite.FOREARM: (222, 370),
    Subsite.HAND: (32, 455),
    Subsite.KNEE: (88, 605),
    Subsite.TIBIA: (91, 690),
    Subsite.FOOT: (170, 805),
}


def test_lesions_are_named_by_subsite(model):
    lesions = [make_lesion(*position, posterior=20) for position in SUBSITE_POSITIONS.values()]
    analysis = analyse_reviewed_scan(
        make_phantom(lesions=lesions), model, make_labels(lesions, aspects=[ViewPosition.ANTERIOR])
    )

    assert {lesion.subsite for lesion in analysis.lesions} == set(SUBSITE_POSITIONS)
