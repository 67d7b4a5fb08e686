"""Classifies an instance whose SOP Instance UID the node already holds."""

import filecmp
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from sqlalchemy import select

from node.ingest.received import ReceivedInstance
from node.processing.pool import TaskRunner, WorkerError
from node.processing.tasks import compute_pixel_digest
from node.storage.database import Database
from node.storage.database.scans import InstanceRow
from node.storage.identity import MAX_TEXT_LENGTH, is_same_study_identity
from pipeline.analysis import RefusalError
from pipeline.dicom.header import Header
from pipeline.dicom.objects import read_instance

_MAX_VERSIONS = 10


class DuplicateKind(Enum):
    """In order of precedence, for a UID that has several stored versions."""

    IDENTICAL = auto()
    """The same image and identity, in any lossless encoding."""
    CHANGED = auto()
    """The same identity, with other pixels or a header that is read differently."""
    CORRECTED = auto()
    """The same pixels under another identity."""
    DAMAGED = auto()
    """It cannot be decoded, so it replaces nothing."""


@dataclass(frozen=True)
class Duplicate:
    kind: DuplicateKind
    stored: InstanceRow
    """The version that the node holds, detached from its session."""
    has_same_pixels: bool = False


def classify_duplicate(received: ReceivedInstance, database: Database, run: TaskRunner) -> Duplicate | None:
    """Return None for a new instance, which includes another identity's other image under a known UID.

    Raise `WorkerError` if decoding keeps crashing, which does not show that `received` is damaged.
    """
    header = received.header
    if not (header and header.sop_instance_uid):
        return None
    same_uid = select(InstanceRow).filter_by(sop_instance_uid=header.sop_instance_uid[:MAX_TEXT_LENGTH], assigned=True)
    # A copy that was set aside as damaged must not hide its own resend.
    usable = same_uid.where(~(InstanceRow.damaged & InstanceRow.superseded)).order_by(InstanceRow.id.desc())
    with database.read() as session:
        rows = session.scalars(usable.limit(_MAX_VERSIONS))
        versions = {row: Header.from_dict(row.header) for row in rows if row.header}
    for row in versions:
        path = database.directory / row.file
        if path.exists() and filecmp.cmp(received.path, path, shallow=False):
            return Duplicate(DuplicateKind.IDENTICAL, row)
    images = {row: stored for row, stored in versions.items() if not stored.skip_reason}
    if not images:
        equivalent = (row for row, stored in versions.items() if _is_equivalent(header, stored))
        return next((Duplicate(DuplicateKind.IDENTICAL, row) for row in equivalent), None)

    # Most corrections change only the header, and are recognised without a decoder, which may fail or crash.
    if not any(is_same_study_identity(header, stored) for stored in images.values()):
        for row in images:
            if not row.superseded and _has_same_pixel_data(received.path, database.directory / row.file):
                return Duplicate(DuplicateKind.CORRECTED, row, has_same_pixels=True)
    digest = _compute_digest(run, received.path)
    if digest is None:
        return Duplicate(DuplicateKind.DAMAGED, next(iter(images)))
    duplicates = []
    for row, stored in images.items():
        has_same_pixels = digest == _compute_digest(run, database.directory / row.file)
        kind = _classify_version(header, stored, has_same_pixels=has_same_pixels)
        # An archive may forward a version that has since been replaced, which must not undo the replacement.
        if kind is DuplicateKind.IDENTICAL or (kind and not row.superseded):
            duplicates.append(Duplicate(kind, row, has_same_pixels))
    return min(duplicates, key=lambda duplicate: duplicate.kind.value, default=None)


def _has_same_pixel_data(first: Path, second: Path) -> bool:
    """Return whether both files have Pixel Data, with equal encoded bytes."""
    try:
        first_data, second_data = (read_instance(path).get("PixelData") for path in (first, second))
    except RefusalError:
        return False
    return bool(first_data) and first_data == second_data


def _compute_digest(run: TaskRunner, path: Path) -> str | None:
    try:
        return run(compute_pixel_digest, path)
    except WorkerError:
        # The worker may have been killed for another reason, such as memory pressure.
        return run(compute_pixel_digest, path)


def _classify_version(header: Header, stored: Header, *, has_same_pixels: bool) -> DuplicateKind | None:
    if not is_same_study_identity(header, stored):
        return DuplicateKind.CORRECTED if has_same_pixels else None
    return DuplicateKind.IDENTICAL if has_same_pixels and _is_equivalent(header, stored) else DuplicateKind.CHANGED


def _is_equivalent(header: Header, stored: Header) -> bool:
    """Return whether both headers have the same identity and make the pipeline read their pixels alike."""
    reads_alike = all(getattr(header, name) == getattr(stored, name) for name in ("views", "spacing_mm", "skip_reason"))
    return reads_alike and is_same_study_identity(header, stored)
