"""The search for a patient's latest study in an archive that caps its matches."""

from datetime import date

import pytest

from node.archive.client import StudyRecord
from node.archive.priors import _iterate_studies
from node.dicom.scu.association import RequestFailedError


class CappedArchive:
    """Answers with the oldest `limit` matches. It reports the truncation only if `reports_truncation`."""

    def __init__(self, days, limit, *, reports_truncation):
        fields = {"accession": "", "patient_id": "P1", "time": "", "instances": ""}
        self.studies = [StudyRecord(uid=f"1.{index}", date=day, **fields) for index, day in enumerate(days)]
        self.limit, self.reports_truncation = limit, reports_truncation

    def find_studies(self, *, StudyDate, **_):
        first, last = StudyDate.split("-")
        matches = [study for study in self.studies if first <= study.date <= last]
        return matches[: self.limit], self.reports_truncation and len(matches) > self.limit


def list_days(archive):
    return [study.date for study in _iterate_studies(archive, "P1", last_day=date(2025, 12, 31))]


@pytest.mark.parametrize("reports_truncation", [False, True])
def test_iterate_studies_finds_the_latest_despite_a_cap(reports_truncation):
    days = [f"{year}0301" for year in range(2018, 2026)]
    assert list_days(CappedArchive(days, 2, reports_truncation=reports_truncation)) == days[::-1]


@pytest.mark.parametrize("limit", [0, 2])
def test_iterate_studies_raises_if_a_truncated_response_cannot_be_narrowed(limit):
    with pytest.raises(RequestFailedError, match="did not list all"):
        list_days(CappedArchive(["20250301"] * 3, limit, reports_truncation=True))
