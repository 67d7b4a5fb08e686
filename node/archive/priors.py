"""Fetches a patient's latest earlier whole-body scan from the archive."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path

from node.archive.cache import IneligibleStudyError, StudyCache, read_headers
from node.archive.client import MODALITIES, ArchiveClient, StudyRecord
from node.config import Config
from node.dicom.scu.association import RequestFailedError
from node.storage.database import Database
from node.storage.database.scans import ArchivePriorRow, ScanRow
from node.storage.directory import OBJECTS
from node.storage.identity import get_scan_header
from pipeline.dicom.header import Header
from pipeline.dicom.identity import is_same_patient
from pipeline.dicom.pairing import pair_instances

TIMEOUT_SECONDS = 20
"""For all the queries and transfers of one prior."""
_ONE_DAY = timedelta(days=1)


def store_archive_prior(config: Config, database: Database, scan_id: int) -> None:
    """Fetch the prior of a scan, and keep a copy with the scan. Raise `NodeError` if the archive fails."""
    with database.read() as session:
        header = get_scan_header(session.get_one(ScanRow, scan_id))
    if not (header and (instances := fetch_prior(config, database, header))):
        return
    files = database.directory.write_files(OBJECTS, *([path.read_bytes()] for path in instances))
    with database.write_with_files(files) as session:
        scan = session.get_one(ScanRow, scan_id)
        study_uids = {prior_header.study_uid for prior_header in instances.values()}
        replaced = [row for row in scan.archive_priors if row.header["study_uid"] in study_uids]
        for row in replaced:
            session.delete(row)
        for file, prior_header in zip(files, instances.values(), strict=True):
            scan.archive_priors.append(ArchivePriorRow(file=file, header=prior_header.to_dict()))
    database.directory.remove_files(row.file for row in replaced)


def fetch_prior(config: Config, database: Database, header: Header) -> dict[Path, Header]:
    """Return the cached files of the patient's latest scan from a day before `header`'s, with their headers.

    They include the latest scan that was passed over for an identity conflict, so that the result can warn of it.
    """
    # A wildcard in the ID would match other patients' studies.
    if not (config.archive and header.study_date and header.patient.id) or set(header.patient.id) & set("*?\\"):
        return {}
    conflicting: dict[Path, Header] = {}
    with ArchiveClient(config.node, config.archive, time.monotonic() + TIMEOUT_SECONDS) as client:
        cache = StudyCache(config, database, client)
        for study in _iterate_studies(client, header.patient.id, last_day=header.study_date - _ONE_DAY):
            if study.uid == header.study_uid:
                continue
            with suppress(IneligibleStudyError):
                # Few archives return the issuer, so the identity is read from the files.
                headers = read_headers(cache.fetch_study(study))
                matching = {
                    path: item for path, item in headers.items() if is_same_patient(item.patient, header.patient)
                }
                if instances := _select_scan(matching):
                    return conflicting | instances
                conflicting = conflicting or _select_scan(headers)
    return conflicting


def _iterate_studies(client: ArchiveClient, patient_id: str, *, last_day: date) -> Iterator[StudyRecord]:
    """Yield the patient's studies up to `last_day`, latest first.

    Many archives cap their matches, some without saying so. A day therefore counts as the latest only once a query
    for the days after it has succeeded without a match.
    """
    while matches := _find_studies(client, patient_id, date.min, last_day):
        day = max(matches.values())
        while day < last_day and (later := _find_studies(client, patient_id, day + _ONE_DAY, last_day)):
            day = max(later.values())
        same_day = _find_studies(client, patient_id, day, day)
        yield from sorted(same_day, key=lambda study: study.time, reverse=True)
        last_day = day - _ONE_DAY


def _find_studies(client: ArchiveClient, patient_id: str, first_day: date, last_day: date) -> dict[StudyRecord, date]:
    """Return matching studies with their dates. Raise if the response is incomplete and cannot be narrowed."""
    period = f"{'' if first_day == date.min else f'{first_day:%Y%m%d}'}-{last_day:%Y%m%d}"
    studies = {}
    for modality in MODALITIES:
        matches, is_truncated = client.find_studies(PatientID=patient_id, StudyDate=period, ModalitiesInStudy=modality)
        for study in matches:
            with suppress(ValueError):
                day = date.fromisoformat(study.date.replace(".", ""))
                if study.patient_id == patient_id and first_day <= day <= last_day:
                    studies[study] = day
        if is_truncated and (first_day == last_day or not studies):
            raise RequestFailedError("the archive did not list all of the patient's studies")
    return studies


def _select_scan(instances: dict[Path, Header]) -> dict[Path, Header]:
    """Select one scan among a study's `instances`."""
    paths = {header: path for path, header in instances.items()}
    # Prefer two views to one, and then the last acquisition, because a blood-pool phase comes first.
    headers = max(
        (acquisition.headers for acquisition in pair_instances(paths).acquisitions),
        key=lambda scan: (sum(len(header.views) for header in scan), str(scan[0].acquired or "")),
        default=(),
    )
    return {paths[header]: header for header in headers}
