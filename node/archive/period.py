"""Finds every study of a period in an archive that may cap its matches, with or without saying so."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta

from node.archive.client import MODALITIES, StudyRecord
from node.dicom.scu.association import RequestFailedError

_SECOND = timedelta(seconds=1)
_DAY = timedelta(days=1)
_MAX_QUERY_SPAN = timedelta(days=32)
"""Keeps each query cheap, and returns the first studies early."""
_MIN_PLAUSIBLE_CAP = 10
"""From this many matches, the longest response is suspected of truncation if it cannot be bisected."""

FindStudies = Callable[[dict[str, str]], tuple[list[StudyRecord], bool]]
"""Maps matching keys to the matches, and whether the archive reported that they are incomplete."""


@dataclass(frozen=True)
class Period:
    """Whole days, or a part of one day."""

    start: datetime
    length: timedelta

    @property
    def last_second(self) -> datetime:
        return self.start + (self.length - _SECOND)

    def to_matching_keys(self) -> dict[str, str]:
        if self.length >= _DAY:
            return {"StudyDate": f"{self.start:%Y%m%d}-{self.last_second:%Y%m%d}"}
        times = f"{self.start:%H%M%S}-{self.last_second:%H%M%S}.999999"
        return {"StudyDate": f"{self.start:%Y%m%d}", "StudyTime": times}

    def bisect(self) -> tuple["Period", "Period"]:
        """Return the later half, then the earlier one."""
        unit = _DAY if self.length > _DAY else _SECOND
        half = self.length // unit // 2 * unit
        return Period(self.start + half, self.length - half), Period(self.start, half)

    def __str__(self) -> str:
        if self.length > _DAY:
            return f"studies from {self.start:%Y-%m-%d} to {self.last_second:%Y-%m-%d}"
        return f"studies of {self.start:%Y-%m-%d}"


def split_date_range(first: date, last: date) -> Iterator[Period]:
    """Yield periods that cover both dates, latest first, since recent scans are most like future ones."""
    start, remaining = datetime.combine(first, time.min), last - first + _DAY
    while remaining > timedelta(0):
        length = min(remaining, _MAX_QUERY_SPAN)
        remaining -= length
        yield Period(start + remaining, length)


@dataclass(frozen=True)
class _Response:
    period: Period
    modality: str
    studies: dict[str, StudyRecord]
    is_truncated: bool
    error: RequestFailedError | None = None


class PeriodSearch:
    """Bisects a period, by date and then by time, until no response can have been truncated.

    A cap gives the same match count each time, so a response is complete if a longer one has been seen.
    """

    def __init__(self, find_studies: FindStudies) -> None:
        self._find_studies = find_studies
        # A single match counts as complete, or each study of a sparse archive would be bisected down to its second.
        self._max_match_count = 2
        self._observed_cap: int | None = None

    def find_studies(self, period: Period) -> tuple[list[StudyRecord], list[Period]]:
        """Return the studies, latest first, and the days on which the archive may hold more than it lists."""
        studies: dict[str, StudyRecord] = {}
        indivisible = [
            response for modality in MODALITIES for response in self._collect(self._query(period, modality), studies)
        ]
        incomplete = {str(response.period): response.period for response in indivisible if self._is_capped(response)}
        latest_first = sorted(studies.values(), key=lambda study: (study.date, study.time), reverse=True)
        return latest_first, list(incomplete.values())

    def _query(self, period: Period, modality: str) -> _Response:
        try:
            studies, is_truncated = self._find_studies({"ModalitiesInStudy": modality, **period.to_matching_keys()})
        except RequestFailedError as error:
            # Some archives refuse a query with too many matches.
            return _Response(period, modality, {}, is_truncated=True, error=error)
        self._max_match_count = max(self._max_match_count, len(studies))
        return _Response(period, modality, {study.uid: study for study in studies}, is_truncated)

    def _collect(self, response: _Response, studies: dict[str, StudyRecord]) -> Iterator[_Response]:
        """Add the period's studies to `studies`, and yield the possibly truncated responses that cannot be bisected."""
        studies |= response.studies
        if not response.is_truncated and len(response.studies) < self._max_match_count:
            return
        if response.period.length == _SECOND:
            if response.error:
                raise response.error
            yield response
            return
        halves = [self._query(half, response.modality) for half in response.period.bisect()]
        if response.studies and all(half.error or half.studies == response.studies for half in halves):
            yield response  # The archive refuses or ignores the key.
            return
        if response.period.length == _DAY and not all(study.time for study in response.studies.values()):
            yield response  # Neither half matches a study without a time.
        if response.studies and any(half.studies.keys() - response.studies.keys() for half in halves):
            self._observed_cap = len(response.studies)
        for half in halves:
            yield from self._collect(half, studies)

    def _is_capped(self, response: _Response) -> bool:
        count = len(response.studies)
        is_longest = count == self._max_match_count >= _MIN_PLAUSIBLE_CAP
        return response.is_truncated or count == self._observed_cap or is_longest
