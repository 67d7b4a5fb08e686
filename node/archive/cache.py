"""The cache of retrieved studies: a directory for each under `retrieved/`, with the instances of its whole-body scans.

A directory appears by a rename once its study is complete, so an interrupted run loses at most one study.
"""

import hashlib
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from sqlalchemy import select

from node.archive.client import ArchiveClient, ArchiveUnavailableError, StudyRecord
from node.config import MEGABYTE, Config
from node.dicom.scu.association import RequestFailedError
from node.errors import NodeError
from node.storage.database import Database
from node.storage.database.scans import ScanRow, ScanState
from node.storage.directory import RETRIEVED
from pipeline.analysis import RefusalError
from pipeline.dicom.header import Header
from pipeline.dicom.objects import read_instance
from pipeline.dicom.pairing import Pairing, pair_instances

_REASON_FILE = "reason.txt"
"""The only file of a study that has no whole-body scan."""


class IneligibleStudyError(NodeError):
    """The study cannot be used, and a retry will not change that."""


class StudyCache:
    def __init__(self, config: Config, database: Database, client: ArchiveClient) -> None:
        self._config = config
        self._database = database
        self._client = client
        self._root = database.directory / RETRIEVED
        self._root.mkdir(exist_ok=True)

    def fetch_study(self, study: StudyRecord, *, before_transfer: Callable[[], None] = lambda: None) -> Path:
        """Return the directory of `study`, retrieving it unless it is cached."""
        if self._is_retracted(study):
            raise IneligibleStudyError("it was retracted on this node")
        directory = self._get_directory(study)
        if not directory.exists():
            if not (series_uids := self._client.find_series(study.uid)):
                raise IneligibleStudyError("it has no NM series")
            before_transfer()
            self._retrieve_study(study, series_uids, directory)
        # Retention uses the time of last use.
        directory.touch()
        if (reason := directory / _REASON_FILE).exists():
            raise IneligibleStudyError(f"it holds no whole-body bone scan: {reason.read_text(encoding='utf-8')}")
        return directory

    def _retrieve_study(self, study: StudyRecord, series_uids: list[str], directory: Path) -> None:
        if self._database.directory.get_free_bytes() < self._config.retention.min_free_megabytes * MEGABYTE:
            raise ArchiveUnavailableError("the data directory has less free space than retention.min_free_megabytes")
        with tempfile.TemporaryDirectory(prefix="partial-", dir=self._root, ignore_cleanup_errors=True) as name:
            staging = Path(name)
            failure = self._retrieve_series(study, series_uids, staging)
            pairing = self._discard_other_instances(study, staging)
            # A series of screen saves or curves may fail beside a complete scan.
            if failure and not any(acquisition.complete for acquisition in pairing.acquisitions):
                raise failure
            if not pairing.acquisitions:
                reason = pairing.skipped[0].reason if pairing.skipped else "its objects belong to another study"
                (staging / _REASON_FILE).write_text(reason, encoding="utf-8")
            # Another process may have fetched it meanwhile.
            if not directory.exists():
                staging.rename(directory)

    def _get_directory(self, study: StudyRecord) -> Path:
        """Return the cache path, which changes when the archive corrects the patient or gains an instance."""
        key = (study.uid, study.patient_id, study.instances, self._config.node.skip_descriptions)
        return self._root / hashlib.sha256(repr(key).encode()).hexdigest()[:32]

    def _retrieve_series(self, study: StudyRecord, series_uids: list[str], staging: Path) -> RequestFailedError | None:
        def store_file(chunks: Iterable[bytes]) -> None:
            self._database.directory.write_files(f"{RETRIEVED}/{staging.name}", chunks)

        failure = None
        for series_uid in series_uids:
            file_count = len(list(staging.iterdir()))
            try:
                self._client.retrieve_series(study.uid, series_uid, store_file)
            except RequestFailedError as error:
                failure = error
            if len(list(staging.iterdir())) == file_count:
                failure = failure or RequestFailedError("the archive reported success, but nothing arrived")
        return failure

    def _discard_other_instances(self, study: StudyRecord, staging: Path) -> Pairing:
        headers = {file: header for file, header in read_headers(staging).items() if header.study_uid == study.uid}
        files = {header.sop_instance_uid: file for file, header in headers.items()}
        pairing = pair_instances(
            [headers[file] for file in files.values()], skip_descriptions=self._config.node.skip_descriptions
        )
        scan_files = {files[header.sop_instance_uid] for scan in pairing.acquisitions for header in scan.headers}
        for file in set(staging.iterdir()) - scan_files:
            file.unlink()
        return pairing

    def _is_retracted(self, study: StudyRecord) -> bool:
        """Return whether the study was retracted for the patient that the archive still gives it."""
        query = select(ScanRow.id).filter_by(
            state=ScanState.RETRACTED, study_uid=study.uid, patient_id=study.patient_id
        )
        with self._database.read() as session:
            return session.scalar(query.limit(1)) is not None


def read_headers(directory: Path) -> dict[Path, Header]:
    try:
        return {file: Header.from_dataset(read_instance(file)) for file in sorted(directory.glob("*.dcm"))}
    except RefusalError as error:
        raise RequestFailedError(f"an object from the archive cannot be read: {error}") from error
