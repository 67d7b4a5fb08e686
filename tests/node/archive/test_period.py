from datetime import date, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from node.archive.client import StudyRecord
from node.archive.period import PeriodSearch, split_date_range
from node.dicom.scu.association import RequestFailedError

FIRST, LAST = date(2026, 1, 1), date(2026, 2, 20)


def make_study(number, seconds):
    timestamp = datetime(2026, 1, 1) + timedelta(seconds=seconds or 0)
    time = "" if seconds is None else f"{timestamp:%H%M%S}.5"
    return StudyRecord(
        uid=str(number), accession="", patient_id="", date=f"{timestamp:%Y%m%d}", time=time, instances=""
    )


def is_in_range(value, key):
    return key.split("-")[0] <= value <= key.split("-")[-1]


def search_archive(offsets, cap, cap_behaviour, *, matches_times=True):
    """Search an archive with a study at each offset. Return the UIDs, the incomplete days and the query count."""
    studies = [make_study(*item) for item in enumerate(offsets)]
    queries = []

    def find_studies(keys):
        queries.append(keys)
        matches = [
            item for item in studies if keys["ModalitiesInStudy"] == "NM" and is_in_range(item.date, keys["StudyDate"])
        ]
        if matches_times and "StudyTime" in keys:
            matches = [item for item in matches if is_in_range(item.time, keys["StudyTime"])]
        if len(matches) > cap and cap_behaviour == "refuses":
            raise RequestFailedError("too many")
        return matches[:cap], len(matches) > cap and cap_behaviour == "says so"

    searcher = PeriodSearch(find_studies)
    results = [searcher.find_studies(period) for period in split_date_range(FIRST, LAST)]
    uids = sorted(int(item.uid) for matches, _ in results for item in matches)
    return uids, [str(item) for _, incomplete in results for item in incomplete], len(queries)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.integers(0, 51 * 86_400 - 1), unique=True, max_size=40),
    st.integers(2, 50),
    st.sampled_from(["says so", "silent", "refuses"]),
)
def test_period_search_finds_every_study_once_under_any_cap(offsets, cap, cap_behaviour):
    assert search_archive(offsets, cap, cap_behaviour)[:2] == (list(range(len(offsets))), [])


def test_period_search_without_a_cap_needs_few_queries():
    uids, _, queries = search_archive(range(0, 51 * 86_400, 10_000), 10_000, "silent")
    assert len(uids) == 441
    assert queries <= 8


@pytest.mark.parametrize("cap_behaviour", ["says so", "silent"])
@pytest.mark.parametrize(("offsets", "matches_times"), [([5] * 15, True), ([None] * 15, True), (range(15), False)])
def test_period_search_reports_a_day_that_cannot_be_bisected(offsets, matches_times, cap_behaviour):
    uids, incomplete, queries = search_archive(offsets, 10, cap_behaviour, matches_times=matches_times)
    assert (len(uids), incomplete) == (10, ["studies of 2026-01-01"])
    assert queries < 60


def test_period_search_raises_if_every_query_is_refused():
    with pytest.raises(RequestFailedError):
        search_archive([], -1, "refuses")
