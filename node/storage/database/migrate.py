"""Creates and upgrades the schema with Alembic."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import alembic.command
import alembic.config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import Connection, Engine

from node.errors import NodeError

MIGRATIONS_DIRECTORY = Path(__file__).parent / "migrations"
_POSTGRESQL_LOCK_KEY = 1112


def acquire_write_lock(connection: Connection) -> None:
    """Begin a transaction on `connection` that excludes the writers of all processes until it ends."""
    is_sqlite = connection.dialect.name == "sqlite"
    connection.exec_driver_sql(
        "BEGIN IMMEDIATE" if is_sqlite else f"SELECT pg_advisory_xact_lock({_POSTGRESQL_LOCK_KEY})"
    )


@contextmanager
def change_schema(engine: Engine) -> Iterator[Connection]:
    """Yield a write transaction in which a table can be rebuilt without losing the rows that reference it.

    Alembic's batch mode drops and recreates a SQLite table. With foreign keys enforced, the drop would cascade.
    """
    is_sqlite = engine.name == "sqlite"
    with engine.begin() as connection:
        if is_sqlite:
            # The pragma has no effect inside a transaction, and a detached connection never returns to the pool.
            connection.detach()
            connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
        acquire_write_lock(connection)
        yield connection
        if is_sqlite and (violation := connection.exec_driver_sql("PRAGMA foreign_key_check").first()):
            raise NodeError(f"the database was not upgraded: a row of {violation.table} lacks its {violation.parent}")


def upgrade_schema(engine: Engine, revision: str = "head") -> None:
    """Run the migrations up to `revision` in one transaction. An up-to-date database is not locked."""
    config = alembic.config.Config()
    config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    with engine.connect() as connection:
        current_revision = MigrationContext.configure(connection).get_current_revision()
    if current_revision == ScriptDirectory.from_config(config).get_current_head():
        return
    with change_schema(engine) as connection:
        config.attributes["connection"] = connection
        try:
            alembic.command.upgrade(config, revision)
        except CommandError as error:
            raise NodeError(f"the database was written by a later release: {error}") from error
