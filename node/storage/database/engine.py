"""Connections to SQLite or PostgreSQL, with durable commits and a limit on every wait."""

from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError

from node.errors import NodeError

SQLITE_FILE_NAME = "node.db"
_SQLITE_CORRUPTION_ERRORS = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_SQLITE_BUSY_TIMEOUT_MS = 10_000
_POSTGRESQL_LOCK_TIMEOUT_MS = 5000
_POSTGRESQL_DEFAULTS = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "15000"}
"""libpq parameters that the URL may override. The last two detect a server that stops answering."""


class CorruptDatabaseError(NodeError):
    def __init__(self, path: Path | None, cause: str) -> None:
        super().__init__(
            f"the database {path} is corrupt ({cause}). Stop the node and run `node restore PATH` with the latest "
            "backup, which keeps the corrupt files aside; without a backup, move the data directory away"
        )


def create_database_engine(database_url: str | None, data_directory: Path) -> Engine:
    """Create an engine for `database_url`, or for the SQLite file in `data_directory` if it is None."""
    try:
        url = make_url(database_url or URL.create("sqlite", database=str(data_directory / SQLITE_FILE_NAME)))
        if url.get_backend_name() == "sqlite":
            return _create_sqlite_engine(url)
        if url.get_backend_name() == "postgresql":
            return _create_postgresql_engine(url)
    except (ArgumentError, ValueError) as error:
        raise NodeError("node.database_url: should look like postgresql://user:password@host/database") from error
    except ImportError as error:
        raise NodeError("node.database_url: PostgreSQL needs `pip install 'bonescan-node[postgresql]'`") from error
    raise NodeError("node.database_url: should name PostgreSQL or SQLite")


def get_sqlite_path(engine: Engine) -> Path | None:
    """Return the database file, or None for PostgreSQL."""
    return Path(engine.url.database or "") if engine.name == "sqlite" else None


def _create_sqlite_engine(url: URL) -> Engine:
    # Parameters are hidden because an error would quote them in the log, patient names included.
    engine = create_engine(url, hide_parameters=True, max_overflow=-1)

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _record: object) -> None:
        # The driver would begin a transaction only at its first change, too late to guard what was read before it.
        connection.isolation_level = None
        connection.executescript(
            f"PRAGMA busy_timeout = {_SQLITE_BUSY_TIMEOUT_MS}; PRAGMA journal_mode = WAL;"
            "PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON"
        )

    @event.listens_for(engine, "handle_error", retval=True)
    def translate_corruption(context: ExceptionContext) -> Exception | None:
        if getattr(context.original_exception, "sqlite_errorname", "").startswith(_SQLITE_CORRUPTION_ERRORS):
            return CorruptDatabaseError(get_sqlite_path(engine), str(context.original_exception))
        return None

    return engine


def _create_postgresql_engine(url: URL) -> Engine:
    driver = "postgresql+psycopg" if url.drivername == "postgresql" else url.drivername
    url = url.set(drivername=driver, query={**_POSTGRESQL_DEFAULTS, **url.query, "client_encoding": "utf8"})
    engine = create_engine(url, hide_parameters=True, max_overflow=-1, pool_pre_ping=True)

    @event.listens_for(engine, "connect", insert=True)
    def configure_connection(connection: Any, _record: object) -> None:
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise NodeError(
                f"node.database_url: the database has the encoding {encoding}, and patient names need UTF8; "
                "create one with `createdb --encoding=UTF8 --template=template0 NAME`"
            )
        connection.execute(f"SET lock_timeout = {_POSTGRESQL_LOCK_TIMEOUT_MS}")
        # Every other value also waits for the local disk, and may be a stricter choice for replication.
        connection.execute(
            "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
        )
        connection.commit()

    return engine
