"""Retrieves studies for training or evaluation, by a physicist's list or by a date range."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from pathlib import Path
from typing import TypeVar

from node.archive.cache import IneligibleStudyError, StudyCache
from node.archive.client import ArchiveClient, ArchiveUnavailableError, StudyRecord
from node.archive.period import PeriodSearch, split_date_range
from node.config import Config
from node.dicom.scu.association import DEADLINE_EXCEEDED, AssociationError, RequestFailedError
from node.errors import NodeError
from node.storage.database import Database
from training.data.study_list import StudyReference

MAX_CONSECUTIVE_FAILURES = 10
"""After this many, the fault is taken to be the archive's, and the remaining studies are not requested."""

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class RetrievedStudy:
    uid: str
    accession: str
    patient_id: str
    directory: Path
    """Holds the instances of its whole-body scans. Only their pixels can tell whether these are of bone."""
    reference: StudyReference | None = None


@dataclass(frozen=True)
class MissingStudy:
    name: str
    reason: str


@dataclass(frozen=True)
class RetrievalResult:
    studies: list[RetrievedStudy] = field(default_factory=list)
    missing: list[MissingStudy] = field(default_factory=list)


class StudyRetriever:
    """Skips studies that are cached already, and reports the archive's failures in `RetrievalResult.missing`."""

    def __init__(
        self,
        config: Config,
        *,
        deadline: float = math.inf,
        progress: Callable[[RetrievalResult], None] = lambda _: None,
    ) -> None:
        """`deadline` is a value of `time.monotonic`. `progress` receives the partial result after each study."""
        if not config.archive:
            raise NodeError("archive: studies can be fetched only when the configuration has this section")
        self._config = config
        self._client = ArchiveClient(config.node, config.archive, deadline)
        self._deadline = deadline
        self._progress = progress
        self._interval_seconds = 60 / config.archive.studies_per_minute
        self._next_transfer_time = 0.0
        self._failure_count = 0

    def retrieve_listed(self, references: Sequence[StudyReference]) -> RetrievalResult:
        """Retrieve the studies that `references` name by UID or accession number."""
        result = RetrievalResult()
        with self._open_cache() as cache:
            for index, reference in enumerate(references):
                try:
                    with self._record_failure(result, reference.name):
                        result.studies.extend(self._retrieve_reference(reference, cache))
                except ArchiveUnavailableError as error:
                    result.missing.extend(MissingStudy(skipped.name, str(error)) for skipped in references[index:])
                    break
        return result

    def retrieve_period(self, first: date, last: date) -> RetrievalResult:
        """Retrieve every whole-body scan from `first` to `last` inclusive, latest first."""
        if first > last:
            raise NodeError(f"the period starts on {first}, after its end on {last}")
        result, last_unfinished = RetrievalResult(), last
        search = PeriodSearch(lambda keys: _retry_once(partial(self._client.find_studies, **keys)))
        with self._open_cache() as cache:
            try:
                for period in split_date_range(first, last):
                    last_unfinished = period.last_second.date()
                    records, incomplete = search.find_studies(period)
                    result.missing.extend(MissingStudy(str(day), "the archive will not list all") for day in incomplete)
                    for record in records:
                        # Most of a department's studies are of other kinds, and those are not missing.
                        with (
                            self._record_failure(result, record.accession or record.uid),
                            suppress(IneligibleStudyError),
                        ):
                            result.studies.append(self._retrieve_study(record, cache))
            except (AssociationError, RequestFailedError) as error:
                result.missing.append(MissingStudy(f"other studies from {first} to {last_unfinished}", str(error)))
        return result

    @contextmanager
    def _open_cache(self) -> Iterator[StudyCache]:
        self._failure_count = 0
        with closing(Database.open(self._config)) as database, self._client:
            yield StudyCache(self._config, database, self._client)

    @contextmanager
    def _record_failure(self, result: RetrievalResult, name: str) -> Iterator[None]:
        """Add a failure that may concern only the study `name` to `result.missing`, and raise any other."""
        if time.monotonic() >= self._deadline:
            raise ArchiveUnavailableError(DEADLINE_EXCEEDED)
        if self._failure_count >= MAX_CONSECUTIVE_FAILURES:
            raise ArchiveUnavailableError(f"not asked for, after {MAX_CONSECUTIVE_FAILURES} failures in a row")
        try:
            yield
            self._failure_count = 0
        except ArchiveUnavailableError:
            raise
        except (AssociationError, RequestFailedError, IneligibleStudyError) as error:
            self._failure_count = 0 if isinstance(error, IneligibleStudyError) else self._failure_count + 1
            result.missing.append(MissingStudy(name, str(error)))
        self._progress(result)

    def _retrieve_reference(self, reference: StudyReference, cache: StudyCache) -> list[RetrievedStudy]:
        """Retrieve each eligible match. One accession number may cover a bone scan and its SPECT/CT."""
        studies, errors = [], []
        for record in _retry_once(partial(self._find_reference, reference)):
            try:
                studies.append(self._retrieve_study(record, cache, reference))
            except IneligibleStudyError as error:
                errors.append(error)
        if not studies:
            raise errors[0]
        return studies

    def _find_reference(self, reference: StudyReference) -> list[StudyRecord]:
        key = "StudyInstanceUID" if reference.study_uid else "AccessionNumber"
        matches, _ = self._client.find_studies(**{key: reference.name})
        # Some archives match by prefix, or ignore a key.
        records = [match for match in matches if reference.name.casefold() in (match.uid, match.accession.casefold())]
        if len({record.patient_id for record in records}) > 1:
            raise IneligibleStudyError("several patients have this accession number; list the study by its UID")
        if not records:
            hint = "; if it starts with zeros, the spreadsheet may have dropped them"
            raise IneligibleStudyError("the archive has no such study" + (hint if reference.name.isdigit() else ""))
        return records

    def _retrieve_study(
        self, record: StudyRecord, cache: StudyCache, reference: StudyReference | None = None
    ) -> RetrievedStudy:
        return RetrievedStudy(
            uid=record.uid,
            accession=record.accession,
            patient_id=record.patient_id,
            directory=_retry_once(partial(cache.fetch_study, record, before_transfer=self._throttle)),
            reference=reference,
        )

    def _throttle(self) -> None:
        if self._next_transfer_time >= self._deadline:
            raise ArchiveUnavailableError(DEADLINE_EXCEEDED)
        time.sleep(max(self._next_transfer_time - time.monotonic(), 0))
        self._next_transfer_time = time.monotonic() + self._interval_seconds


def _retry_once(request: Callable[[], T]) -> T:
    """Call `request`, and once more on a new association if it stalls or is aborted."""
    try:
        return request()
    except AssociationError:
        return request()
