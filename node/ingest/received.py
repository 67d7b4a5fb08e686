"""An acknowledged instance, read without decoding its pixels."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from node.ingest.rejection_notes import RejectionNote
from node.storage.database.scans import InstanceRow
from node.storage.directory import DataDirectory
from pipeline.analysis import RefusalError
from pipeline.dicom.header import Header
from pipeline.dicom.objects import read_instance


@dataclass(frozen=True, kw_only=True)
class ReceivedInstance:
    id: int
    path: Path
    header: Header | None = None
    is_complete: bool = False
    """Whether the file parses to its end."""
    rejection_note: RejectionNote | None = None

    @classmethod
    def from_row(cls, row: InstanceRow, directory: DataDirectory) -> Self:
        """Read as much of the file of `row` as is legible."""
        path = directory / row.file
        for with_pixels in (True, False):
            with suppress(RefusalError):
                dataset = read_instance(path, pixels=with_pixels)
                header, note = Header.from_dataset(dataset), RejectionNote.from_dataset(dataset)
                return cls(id=row.id, path=path, header=header, is_complete=with_pixels, rejection_note=note)
        return cls(id=row.id, path=path)
