"""The database, which is also the queue. Each module beside this one holds related tables."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Self

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from node.config import Config
from node.errors import NodeError
from node.storage.database import accounts, reviews, scans
from node.storage.database.engine import CorruptDatabaseError, create_database_engine, get_sqlite_path
from node.storage.database.integrity import PostgresqlMonitor, SqliteMonitor, start_monitor, verify_sqlite_file
from node.storage.database.migrate import acquire_write_lock, upgrade_schema
from node.storage.directory import OBJECTS, DataDirectory

__all__ = ["Database", "accounts", "reviews", "scans"]

RESTORE_MARKER = "restore-incomplete"
"""A file that exists while `node restore` is replacing the data."""
_WRITE_LOCK_TIMEOUT_SECONDS = 15


class Database:
    def __init__(self, engine: Engine, directory: DataDirectory) -> None:
        self.engine = engine
        self.directory = directory
        # A second SQLite writer would poll for the lock; a thread that waits here resumes immediately.
        self._write_lock = threading.Lock()
        self._monitor: SqliteMonitor | PostgresqlMonitor | None = None

    @classmethod
    def open(cls, config: Config, *, monitored: bool = False, upgrade: bool = True) -> Self:
        """Create the data directory and the tables, or bring them up to date.

        The service sets `monitored`, which verifies the database now and checks it around every write.
        """
        directory = DataDirectory(config.node.data_dir)
        directory.create()
        if (directory / RESTORE_MARKER).exists():
            raise NodeError(f"a restore into {directory.path} has not finished; if it was interrupted, run it again")
        database = cls(create_database_engine(config.node.database_url, directory.path), directory)
        try:
            database._verify_file(thoroughly=monitored)
            if upgrade:
                upgrade_schema(database.engine)
            database._monitor = start_monitor(database.engine) if monitored else None
        except DBAPIError as error:
            raise NodeError(f"cannot open the database: {str(error.orig).splitlines()[0]}") from error
        return database

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Yield a session for queries, which does not wait for writers."""
        with Session(self.engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Yield a transaction that is durable when the block ends. It excludes all other writers, so keep it short."""
        if not self._write_lock.acquire(timeout=_WRITE_LOCK_TIMEOUT_SECONDS):
            raise NodeError(f"the database has been locked for {_WRITE_LOCK_TIMEOUT_SECONDS} s")
        try:
            with self.engine.connect() as connection:
                acquire_write_lock(connection)
                with self._monitor.check_write(connection) if self._monitor else nullcontext():
                    with Session(connection, expire_on_commit=False) as session:
                        yield session
                        session.flush()
                    connection.commit()
        finally:
            self._write_lock.release()

    @contextmanager
    def write_with_files(self, files: list[str]) -> Iterator[Session]:
        """Yield a `write` transaction for rows that name the new `files`, which are removed if it rolls back."""
        try:
            with self.write() as session:
                yield session
        except Exception as error:
            # A connection lost during the commit leaves it unknown whether the commit succeeded.
            if not (isinstance(error, DBAPIError) and error.connection_invalidated):
                self.directory.remove_files(files)
            raise

    def close(self) -> None:
        if self._monitor:
            self._monitor.close()
        self.engine.dispose()

    def _verify_file(self, *, thoroughly: bool) -> None:
        if not ((path := get_sqlite_path(self.engine)) and path.exists()):
            return
        # SQLite takes an empty file for a new database.
        if not path.stat().st_size and any((self.directory / OBJECTS).iterdir()):
            raise CorruptDatabaseError(path, "the file is empty")
        if thoroughly:
            verify_sqlite_file(path)
