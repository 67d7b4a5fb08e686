"""Replaces a stopped node's data with a backup, and keeps what was there."""

import shutil
import tempfile
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sqlalchemy import Engine, inspect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateSchema

from node.accounts.audit import Actor
from node.config import Config
from node.delivery.hold import hold_deliveries
from node.errors import NodeError
from node.logs import describe_error
from node.storage.backup.manifest import BACKUP_ENTRIES, Manifest, copy_file, sync_tree
from node.storage.database import RESTORE_MARKER, Database
from node.storage.database.base import Base
from node.storage.database.engine import SQLITE_FILE_NAME, create_database_engine, get_sqlite_path
from node.storage.database.migrate import upgrade_schema
from node.storage.database.transfer import copy_rows
from node.storage.directory import DataDirectory, sync_path

_STAGING = "restore-staging"
_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")


@dataclass(frozen=True)
class RestoreSummary:
    backup_time: datetime
    held_count: int
    previous_directory: Path | None
    """Holds the files that were replaced, if there were any."""
    previous_schema: str | None
    """Holds the PostgreSQL tables that were replaced, if there were any."""


def restore_backup(config: Config, backup_directory: Path) -> RestoreSummary:
    """Verify and stage the whole backup, and only then swap it in. The existing database may be corrupt."""
    directory = DataDirectory(config.node.data_dir)
    staging = directory / _STAGING
    engine = create_database_engine(config.node.database_url, directory.path)
    try:
        manifest = Manifest.read(backup_directory)
        directory.create()
        with directory.lock(refusal="stop the node before a restore: it is running on"):
            try:
                held_count = _stage_backup(config, manifest, backup_directory, staging)
                previous_directory, previous_schema = _swap_data(directory, staging, engine)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except (OSError, DBAPIError) as error:
        raise NodeError(f"cannot restore {backup_directory}: {describe_error(error)}") from error
    finally:
        engine.dispose()
    return RestoreSummary(manifest.created_at, held_count, previous_directory, previous_schema)


def _stage_backup(config: Config, manifest: Manifest, backup_directory: Path, staging: Path) -> int:
    """Make `staging` a verified and migrated data directory, and return the number of deliveries that are held."""
    shutil.rmtree(staging, ignore_errors=True)
    for name, checksum in manifest.sha256.items():
        if copy_file(backup_directory, staging, name) != checksum:
            raise NodeError(f"the backup is damaged: {backup_directory / name} does not match its checksum")
    node = config.node.model_copy(update={"data_dir": staging, "database_url": None})
    with closing(Database.open(config.model_copy(update={"node": node}))) as database, database.write() as session:
        held_count = hold_deliveries(session)
        detail = f"the backup of {manifest.created_at:%Y-%m-%d %H:%M:%S %Z}"
        Actor.from_command_line().log(session, "restored", detail)
    sync_tree(staging)
    return held_count


def _swap_data(directory: DataDirectory, staging: Path, engine: Engine) -> tuple[Path | None, str | None]:
    """Move the existing data aside and the staged data in. Return the directory and the schema that hold the former."""
    sqlite_path = get_sqlite_path(engine)
    existing_tables = set() if sqlite_path else set(inspect(engine).get_table_names())
    node_tables = existing_tables & {*Base.metadata.tables, "alembic_version"}
    previous = Path(tempfile.mkdtemp(prefix=f"before_restore_{datetime.now():%Y%m%d_%H%M%S}_", dir=directory.path))
    if node_tables:
        with engine.begin() as connection:
            connection.execute(CreateSchema(previous.name))
    (directory / RESTORE_MARKER).touch()
    sync_path(directory.path)
    database_files = [Path(f"{sqlite_path}{suffix}") for suffix in _SQLITE_SUFFIXES if sqlite_path]
    file_entries = [name for name in BACKUP_ENTRIES if name != SQLITE_FILE_NAME]
    _move_tables(engine, node_tables, previous.name)
    for path in (*database_files, *(directory / name for name in file_entries)):
        if path.is_file() or any(path.glob("*")):
            shutil.move(path, previous / path.name)
    for name in file_entries:
        if (staging / name).exists():
            (staging / name).replace(directory / name)
    if sqlite_path:
        shutil.move(staging / SQLITE_FILE_NAME, sqlite_path)
        sync_path(sqlite_path)
    else:
        _load_postgresql(staging, engine)
    sync_path(directory.path)
    (directory / RESTORE_MARKER).unlink()
    if not any(previous.iterdir()):
        previous.rmdir()
    return previous if previous.exists() else None, previous.name if node_tables else None


def _move_tables(engine: Engine, table_names: set[str], schema: str) -> None:
    if table_names:
        with engine.begin() as connection:
            for name in table_names:
                connection.exec_driver_sql(f'ALTER TABLE "{name}" SET SCHEMA "{schema}"')


def _load_postgresql(staging: Path, engine: Engine) -> None:
    upgrade_schema(engine)
    staged = create_database_engine(None, staging)
    with staged.connect() as source, engine.begin() as target:
        copy_rows(source, target)
    staged.dispose()
