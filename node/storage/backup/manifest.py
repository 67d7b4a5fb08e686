"""The list of a backup's files with their checksums. It is written last, so a backup without it is incomplete."""

import hashlib
import shutil
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Literal, Self

from pydantic import BaseModel, ValidationError, field_validator

from node.errors import NodeError
from node.storage.database.engine import SQLITE_FILE_NAME
from node.storage.device import DEVICE_UID_FILE
from node.storage.directory import OBJECTS, RESULTS, sync_path

MANIFEST_FILE_NAME = "backup.json"
STANDALONE_ENTRIES = ("models", DEVICE_UID_FILE, "kept-out-of-training.txt", "validation-studies.json")
"""What a backup takes from the data directory besides the database and the files that it names."""
BACKUP_ENTRIES = (SQLITE_FILE_NAME, OBJECTS, RESULTS, *STANDALONE_ENTRIES)


class Manifest(BaseModel, frozen=True):
    format: Literal[1] = 1
    created_at: datetime
    sha256: dict[str, str]
    """By path relative to the backup."""

    @field_validator("sha256")
    @classmethod
    def _validate_paths(cls, checksums: dict[str, str]) -> dict[str, str]:
        for parts in (PurePosixPath(name).parts for name in checksums):
            if not parts or parts[0] not in BACKUP_ENTRIES or ".." in parts:
                raise ValueError("a path is outside the backup")
        if SQLITE_FILE_NAME not in checksums:
            raise ValueError("the database is not listed")
        return checksums

    @classmethod
    def read(cls, backup_directory: Path) -> Self:
        path = backup_directory / MANIFEST_FILE_NAME
        try:
            return cls.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise NodeError(f"{backup_directory} is not a complete backup: it has no {MANIFEST_FILE_NAME}") from None
        except ValidationError as error:
            raise NodeError(f"{path} is damaged, or from a later release: {error.errors()[0]['msg']}") from error

    def write(self, backup_directory: Path) -> None:
        """Flush the listed files to disk, then write the manifest."""
        sync_tree(backup_directory)
        (path := backup_directory / MANIFEST_FILE_NAME).write_text(self.model_dump_json(indent=1))
        for written in (path, backup_directory, backup_directory.parent):
            sync_path(written)


def copy_file(source_directory: Path, target_directory: Path, name: str) -> str:
    """Copy the file at the relative path `name`, and return the copy's checksum."""
    source, target = source_directory / name, target_directory / name
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    return compute_checksum(target)


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_entry_paths(directory: Path, names: Iterable[str]) -> list[Path]:
    """List those of `names` that exist in `directory`, and everything below them."""
    entries = [directory / name for name in names]
    return [path for entry in entries if entry.exists() for path in (entry, *entry.rglob("*"))]


def sync_tree(directory: Path) -> None:
    for path in (*list_entry_paths(directory, BACKUP_ENTRIES), directory):
        sync_path(path)
