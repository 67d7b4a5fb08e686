"""Checks that the service's database is intact, and remains the one that it opened.

SQLite commits to a file that has been deleted or replaced without any error, and the commit is then lost.
"""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import Connection, Engine, event, text
from sqlalchemy.engine import ExceptionContext

from node.errors import NodeError
from node.storage.database.engine import CorruptDatabaseError, get_sqlite_path

log = logging.getLogger(__name__)

_POSTGRESQL_IDENTITY = text(
    "SELECT oid, to_regclass('alembic_version')::oid FROM pg_database WHERE datname = current_database()"
)
_IS_TLS_UNUSED = text(
    "SELECT current_setting('ssl') = 'on' AND inet_client_addr() IS NOT NULL AND NOT ssl"
    " FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
)


class ReplacedDatabaseError(NodeError):
    def __init__(self) -> None:
        super().__init__("the database was deleted or replaced while the node was running; restore it and restart")


def verify_sqlite_file(path: Path) -> None:
    """Read every page and index of the database at `path`, and raise `CorruptDatabaseError` on any inconsistency."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as connection:
            (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.OperationalError as error:
        raise NodeError(f"cannot open the database: {error}") from error
    except sqlite3.DatabaseError as error:
        verdict = str(error)
    if verdict != "ok":
        raise CorruptDatabaseError(path, verdict.splitlines()[-1])


class SqliteMonitor:
    """Fails every use of the database once its file or write-ahead log is deleted, replaced or found corrupt."""

    def __init__(self, engine: Engine, path: Path) -> None:
        self._path = path
        self._corruption: str | None = None
        # SQLite deletes the write-ahead log when its last connection closes.
        self._open_connection = engine.connect()
        self._open_connection.exec_driver_sql("PRAGMA schema_version").all()
        self._inodes = self._get_inodes()
        self._modified_ns = path.stat().st_mtime_ns
        # Before connecting too, since that would create an empty file in place of a deleted one.
        for event_name in ("do_connect", "checkout"):
            event.listen(engine, event_name, self._verify_identity)
        event.listen(engine, "handle_error", self._record_corruption)

    @contextmanager
    def check_write(self, _connection: Connection) -> Iterator[None]:
        """Check the database around a write transaction and its commit."""
        # Copying over the file keeps its inode. The only legitimate cause is another process's checkpoint.
        if (modified_ns := self._path.stat().st_mtime_ns) != self._modified_ns:
            try:
                verify_sqlite_file(self._path)
            except CorruptDatabaseError:
                self._corruption = "another program overwrote it"
            self._modified_ns = modified_ns
        self._verify_identity()
        yield
        self._verify_identity()
        self._modified_ns = self._path.stat().st_mtime_ns

    def close(self) -> None:
        self._open_connection.close()

    def _verify_identity(self, *_: object) -> None:
        if self._get_inodes() != self._inodes:
            raise ReplacedDatabaseError
        if self._corruption:
            raise CorruptDatabaseError(self._path, self._corruption)

    def _get_inodes(self) -> list[int]:
        try:
            return [Path(f"{self._path}{suffix}").stat().st_ino for suffix in ("", "-wal")]
        except FileNotFoundError:
            return []

    def _record_corruption(self, context: ExceptionContext) -> None:
        if isinstance(context.chained_exception, CorruptDatabaseError):
            self._corruption = str(context.original_exception)


class PostgresqlMonitor:
    """Fails every write once the database or its tables have been dropped or created anew."""

    def __init__(self, engine: Engine) -> None:
        with engine.connect() as connection:
            self._identity = connection.execute(_POSTGRESQL_IDENTITY).one()
            if "sslmode" not in engine.url.query and connection.scalar(_IS_TLS_UNUSED):
                log.warning(
                    "PostgreSQL offers TLS, but the connection is unencrypted: check that the service can read its "
                    "HOME, and add ?sslmode=verify-full to node.database_url"
                )

    @contextmanager
    def check_write(self, connection: Connection) -> Iterator[None]:
        """Check the database at the start of a write transaction."""
        if connection.execute(_POSTGRESQL_IDENTITY).one() != self._identity:
            raise ReplacedDatabaseError
        yield

    def close(self) -> None:
        pass


def start_monitor(engine: Engine) -> SqliteMonitor | PostgresqlMonitor:
    path = get_sqlite_path(engine)
    return SqliteMonitor(engine, path) if path else PostgresqlMonitor(engine)
