"""Takes a consistent backup of a node, which may be running."""

import shutil
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL, Connection, NullPool, create_engine, inspect, text
from sqlalchemy.exc import DBAPIError

from node.config import Config
from node.errors import NodeError
from node.logs import describe_error
from node.storage.backup.manifest import (
    BACKUP_ENTRIES,
    MANIFEST_FILE_NAME,
    STANDALONE_ENTRIES,
    Manifest,
    compute_checksum,
    copy_file,
    list_entry_paths,
)
from node.storage.database import Database
from node.storage.database.base import utc_now
from node.storage.database.engine import SQLITE_FILE_NAME, get_sqlite_path
from node.storage.database.migrate import upgrade_schema
from node.storage.database.transfer import copy_rows

# Plain SQL, so that a database of an earlier release can be backed up before it is migrated.
_NAMED_FILES = text("SELECT file FROM objects UNION SELECT file FROM result_objects")
_REVISION = text("SELECT version_num FROM alembic_version")
_UNLOCKED_PASSES = 2
"""The second copies what arrived during the first, which leaves little to copy while writers wait."""


@dataclass(frozen=True)
class BackupSummary:
    file_count: int
    missing_files: list[str]
    """Named by the database, but absent from the data directory."""


def create_backup(config: Config, backup_directory: Path) -> BackupSummary:
    """Write a backup into `backup_directory`, which must be empty or absent. A failed backup is removed."""
    data_directory = config.node.data_dir
    if backup_directory.resolve().is_relative_to(data_directory.resolve()):
        raise NodeError(f"{backup_directory} is inside node.data_dir; a backup belongs on another disk")
    try:
        with closing(Database.open(config, upgrade=False)) as database:
            sqlite_path = get_sqlite_path(database.engine)
            if (sqlite_path and not sqlite_path.exists()) or not inspect(database.engine).has_table("alembic_version"):
                raise NodeError(f"there is no database to back up for {data_directory}")
            backup_directory.mkdir(parents=True, exist_ok=True)
            # The root of a mounted file system has lost+found.
            if any(path.name != "lost+found" for path in backup_directory.iterdir()):
                raise NodeError(f"{backup_directory} is not empty; give each backup a new directory")
            try:
                return _write_backup(database, backup_directory)
            except BaseException:
                _remove_partial_backup(backup_directory)
                raise
    except (OSError, DBAPIError) as error:
        raise NodeError(f"cannot back up to {backup_directory}: {describe_error(error)}") from error


def _write_backup(database: Database, backup_directory: Path) -> BackupSummary:
    data_directory, checksums = database.directory.path, dict[str, str]()

    def copy_new_files(names: Iterable[str]) -> None:
        for name in sorted(set(names) - checksums.keys()):
            with suppress(FileNotFoundError):
                checksums[name] = copy_file(data_directory, backup_directory, name)

    for _ in range(_UNLOCKED_PASSES):
        with database.read() as session:
            named_files = set(session.scalars(_NAMED_FILES))
        copy_new_files(named_files)
    with database.engine.connect() as snapshot:
        # A file is deleted only after the commit that removes its row, so none of the snapshot's goes under the lock.
        with database.write():
            _begin_snapshot(snapshot)
            created_at, named_files = utc_now(), set(snapshot.scalars(_NAMED_FILES))
            copy_new_files(named_files)
        _write_database(snapshot, backup_directory / SQLITE_FILE_NAME)
    for name in checksums.keys() - named_files:
        (backup_directory / name).unlink()
        del checksums[name]
    copy_new_files(_list_standalone_files(data_directory))
    checksums[SQLITE_FILE_NAME] = compute_checksum(backup_directory / SQLITE_FILE_NAME)
    Manifest(created_at=created_at, sha256=checksums).write(backup_directory)
    return BackupSummary(len(checksums), sorted(named_files - checksums.keys()))


def _begin_snapshot(connection: Connection) -> None:
    """Begin a transaction whose queries all see the database as its first query does."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN")
    else:
        connection.execution_options(isolation_level="REPEATABLE READ")


def _write_database(snapshot: Connection, path: Path) -> None:
    # SQLite's default journal, because a write-ahead log does not work on a network file system.
    engine = create_engine(URL.create("sqlite", database=str(path)), poolclass=NullPool, hide_parameters=True)
    upgrade_schema(engine, snapshot.execute(_REVISION).scalar_one())
    with engine.begin() as target:
        copy_rows(snapshot, target)


def _list_standalone_files(data_directory: Path) -> list[str]:
    """List the files of `STANDALONE_ENTRIES`, without the hidden ones, which are still being written."""
    paths = list_entry_paths(data_directory, STANDALONE_ENTRIES)
    names = [str(path.relative_to(data_directory)) for path in paths if path.is_file()]
    return [name for name in names if "/." not in name]


def _remove_partial_backup(backup_directory: Path) -> None:
    for path in (backup_directory / name for name in (MANIFEST_FILE_NAME, *BACKUP_ENTRIES)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
