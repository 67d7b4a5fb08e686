"""The impression's wording."""

import re
from dataclasses import replace
from datetime import date

from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.analysis import Analysis, Burden, Change, Comparison, Lesion, LesionClass, Side, Site, Status, Subsite
from pipeline.impression import NOT_ASSESSED, format_impression

COMPARISON = Comparison(
    prior_study_uid="1.2", prior_date=date(2026, 3, 1), involvement_change_percent=0.05, no_longer_seen=()
)


def make_lesion(site, side=None, **fields):
    defaults = {"kind": LesionClass.METASTASIS, "score": 0.9, "area_mm2": 150.0, "uptake_ratio": 4.0}
    return Lesion(number=0, tracking_uid="1.2.3", site=site, side=side, **defaults | fields)


def format_lines(*lesions, **fields):
    """Return the impression's lines before the limits."""
    lesions = tuple(replace(lesion, number=number) for number, lesion in enumerate(lesions, 1))
    analysis = Analysis(study_uid="1", status=Status.ANALYSED, model="m", suspicious=True, lesions=lesions, **fields)
    *lines, limits = format_impression(analysis).splitlines()
    assert limits == NOT_ASSESSED
    return lines


def test_impression_names_a_few_lesions_by_side_and_subsite_in_anatomical_order():
    assert format_lines(
        make_lesion(Site.PELVIS, Side.RIGHT, subsite=Subsite.ILIUM),
        make_lesion(Site.RIB, Side.LEFT, subsite=Subsite.LOWER_RIBS),
        make_lesion(Site.LUMBAR_SPINE),
    ) == ["3 suspicious lesions: lumbar spine, left lower rib, right ilium."]


def test_impression_groups_many_lesions_by_region():
    assert format_lines(
        make_lesion(Site.FEMUR, Side.RIGHT),
        *(make_lesion(Site.SKULL, side) for side in (None, Side.LEFT, None)),
        *(make_lesion(Site.RIB, side) for side in [*Side] * 2),
        make_lesion(Site.STERNUM),
        *(make_lesion(site) for site in [Site.LUMBAR_SPINE, Site.CERVICAL_SPINE] * 2),
    ) == [
        "13 suspicious lesions:",
        "- Skull (3)",
        "- Spine (4): cervical spine (2), lumbar spine (2)",
        "- Ribs and sternum (5): bilateral ribs (4), sternum",
        "- Legs (1): right femur",
    ]


def test_impression_says_once_that_none_is_new_and_gives_a_persistent_lesion_its_change():
    assert format_lines(
        make_lesion(Site.STERNUM, change=Change.PERSISTENT, prior_area_mm2=100.0, prior_uptake_ratio=5.0),
        make_lesion(Site.SACRUM, kind=LesionClass.EQUIVOCAL, change=Change.PERSISTENT),
        comparison=COMPARISON,
    ) == [
        "1 suspicious lesion: sternum.",
        "None is new since 2026-03-01.",
        "1 equivocal spot: sacrum.",
        "Change in involvement since 2026-03-01: +0.05 points.",
        "Persistent lesion 1 (sternum): area +50%, uptake -20%.",
    ]


def test_impression_gives_no_change_in_involvement_for_a_superscan():
    burden = Burden(lesions_by_site={}, involvement_percent=0.3, extent_grade=4, high_volume=True)
    lines = format_lines(superscan=True, burden=burden, comparison=replace(COMPARISON, involvement_change_percent=None))
    assert lines[0].startswith("Superscan pattern")
    assert lines[-1] == "The involvement since 2026-03-01 cannot be compared, because of the superscan pattern."


def test_impression_names_a_catheter_and_quotes_a_comment():
    assert format_lines(
        make_lesion(Site.STERNUM, comment="After\nsternotomy"),
        make_lesion(Site.OUTSIDE_SKELETON, Side.LEFT, kind=LesionClass.BENIGN, subsite=Subsite.CATHETER),
    )[1:] == ["Activity that is not counted: catheter or urine bag.", "Comment on 1 (sternum): After sternotomy"]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(Site), st.sampled_from([None, *Side])), min_size=1, max_size=50))
def test_impression_counts_every_lesion_and_invents_no_side(locations):
    heading, *regions = lines = format_lines(*(make_lesion(*location) for location in locations))
    assert heading.startswith(f"{len(locations)} suspicious lesion")
    assert len(regions) <= 7
    assert not regions or sum(int(re.search(r"\((\d+)\)", line)[1]) for line in regions) == len(locations)
    for side in set(Side) - {side for _, side in locations}:
        assert not re.search(f"{side}|both|bilateral", " ".join(lines))
