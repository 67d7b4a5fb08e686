import random
from dataclasses import replace
from datetime import date, datetime, timedelta

import pytest

from pipeline.dicom.header import Header, Processing
from pipeline.dicom.pairing import pair_instances
from pipeline.scan import ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import make_phantom

TWO_VIEW_HEADER = Header.from_dataset(make_nm_dataset(make_phantom()))
VIEWS = {"a": (ViewPosition.ANTERIOR,), "p": (ViewPosition.POSTERIOR,), "x": (None,), "b": tuple(ViewPosition)}


def make_header(name, minute=0, **fields):
    """Make a header. The first letter of `name` is its view: anterior, posterior, x for untagged, or both."""
    acquired = None if minute is None else datetime(2024, 5, 6, 9) + timedelta(minutes=minute)
    return replace(TWO_VIEW_HEADER, sop_instance_uid=name, views=VIEWS[name[0]], acquired=acquired, **fields)


def get_acquisitions(*headers):
    """Map the instance names of each acquisition to whether it is complete."""
    return {
        " ".join(sorted(header.sop_instance_uid for header in entry.headers)): entry.complete
        for entry in pair_instances(headers).acquisitions
    }


def test_pair_instances_completes_two_views_but_not_one():
    assert get_acquisitions(make_header("b"), make_header("a")) == {"b": True, "a": False}


@pytest.mark.parametrize("names", ["a p", "a x", "x1 x2"])
@pytest.mark.parametrize("minute", [0, None])
def test_pair_instances_pairs_across_series(names, minute):
    first, second = names.split()
    assert get_acquisitions(make_header(first), make_header(second, minute, series_uid="1.2")) == {names: True}


def test_pair_instances_prefers_a_simultaneous_partner():
    assert get_acquisitions(make_header("a"), make_header("p", 22)) == {"a p": False}
    assert get_acquisitions(make_header("a"), make_header("p", 22), make_header("a2", 22)) == {"a": False, "a2 p": True}


@pytest.mark.parametrize(
    "other",
    [
        make_header("a2"),
        make_header("p", 180),
        make_header("p", study_uid="1.2"),
        make_header("p", patient=replace(TWO_VIEW_HEADER.patient, id="another")),
        make_header("p", patient=replace(TWO_VIEW_HEADER.patient, name="Another")),
        make_header("p", patient=replace(TWO_VIEW_HEADER.patient, birth_date=date(1970, 1, 1))),
        make_header("p", rows=512),
        make_header("p", spacing_mm=(2.0, 2.0)),
    ],
)
def test_pair_instances_separates_conflicting_views(other):
    assert get_acquisitions(make_header("a"), other) == {"a": False, other.sop_instance_uid: False}


@pytest.mark.parametrize("second", [{"minute": 20}, {"minute": 2}, {"series_uid": "1.2"}, {"repeat": 2}])
def test_pair_instances_keeps_repeats_apart(second):
    headers = make_header("a1"), make_header("p2", **second), make_header("a2", **second), make_header("p1")
    assert get_acquisitions(*headers) == {"a1 p1": True, "a2 p2": True}


def test_header_reads_the_repeat_number_from_names():
    anterior, posterior = make_view_datasets(make_phantom())
    anterior.SeriesDescription, posterior.ImageID = "ANTERIOR001", "POSTERIOR002"
    assert [Header.from_dataset(entry).repeat for entry in (anterior, posterior)] == [1, 2]


@pytest.mark.parametrize("minutes", [(0, 0, 0), (0, 20, 35)])
def test_pair_instances_leaves_a_tie_unpaired(minutes):
    assert set(get_acquisitions(*map(make_header, ("a1", "p", "a2"), minutes))) == {"a1", "a2", "p"}


@pytest.mark.parametrize("processing", [Processing.DERIVED, Processing.ENHANCED])
@pytest.mark.parametrize("raw", [["b"], ["a", "p"]])
@pytest.mark.parametrize("processed", [["b+"], ["a+", "p+"]])
def test_pair_instances_skips_a_processed_copy_once_the_original_arrives(processing, raw, processed):
    copies = [make_header(name, processing=processing) for name in processed]
    assert get_acquisitions(*copies) == {" ".join(processed): False}
    pairing = pair_instances([*copies, *map(make_header, raw)])
    (acquisition,) = pairing.acquisitions
    assert [header.sop_instance_uid for header in acquisition.headers] == raw
    assert set(acquisition.copies) == {entry.header for entry in pairing.skipped} == set(copies)


def test_pair_instances_needs_a_source_reference_for_a_later_copy():
    later = make_header("b+", 180, processing=Processing.ENHANCED)
    assert set(get_acquisitions(make_header("b"), later)) == {"b", "b+"}
    assert set(get_acquisitions(make_header("b"), replace(later, source_uids=("b",)))) == {"b"}


def test_pair_instances_pairs_a_derived_view_with_a_raw_one():
    assert set(get_acquisitions(make_header("a"), make_header("p", processing=Processing.DERIVED))) == {"a p"}


def test_pair_instances_applies_skip_descriptions():
    pairing = pair_instances(
        [make_header("b1", description="WB Blood Pool (early)"), make_header("b2")], skip_descriptions=["pool (", ""]
    )
    (skipped,) = pairing.skipped
    assert skipped.header.sop_instance_uid == "b1"
    assert "pool (" in skipped.reason


@pytest.mark.parametrize("seed", range(40))
def test_pair_instances_assigns_each_instance_once_in_any_order(seed):
    choose = random.Random(seed).choice
    headers = [
        make_header(
            choose("apxb") + str(number),
            choose([0, 0, 20, 200, None]),
            study_uid=choose("112"),
            series_uid=choose("12"),
            processing=choose([Processing.RAW, *Processing]),
            skip_reason=choose([None] * 5 + ["no"]),
        )
        for number in range(9)
    ]
    pairing = pair_instances(headers)
    assigned = [header for entry in pairing.acquisitions for header in entry.headers]
    assert sorted([*assigned, *(entry.header for entry in pairing.skipped)], key=headers.index) == headers
    assert all(len({header.study_uid for header in entry.headers}) == 1 for entry in pairing.acquisitions)
    assert get_acquisitions(*headers) == get_acquisitions(*headers[::-1], *headers)


@pytest.mark.parametrize(
    "changes", [{"issuer": "PACS"}, {"name": "PHANTOM^BONE^A"}, {"birth_date": None}, {"sex": "F"}]
)
def test_pair_instances_pairs_views_whose_identity_an_archive_completed(changes):
    posterior = make_header("p", patient=replace(TWO_VIEW_HEADER.patient, **changes))
    assert get_acquisitions(make_header("a"), posterior) == {"a p": True}


def test_pair_instances_never_links_two_patients_through_a_third_header():
    unstated, first, second = (replace(TWO_VIEW_HEADER.patient, issuer=issuer) for issuer in ("", "A", "B"))
    headers = make_header("a", patient=unstated), make_header("p1", patient=first), make_header("p2", patient=second)
    assert set(get_acquisitions(*headers)) == {"a", "p1", "p2"}


@pytest.mark.parametrize("fields", [{"rows": 256}, {"patient": replace(TWO_VIEW_HEADER.patient, name="Other")}])
def test_pair_instances_takes_no_spot_view_or_other_patient_for_an_original(fields):
    processed = make_header("b+", processing=Processing.DERIVED)
    assert set(get_acquisitions(make_header("b", **fields), processed)) == {"b", "b+"}
