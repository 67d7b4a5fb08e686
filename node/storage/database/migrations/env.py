"""Alembic's entry point. `upgrade_schema` passes a connection; the `alembic` command takes `-x url=...`."""

from alembic import context
from sqlalchemy import Connection, create_engine

from node.storage.database.base import Base
from node.storage.database.migrate import change_schema


def run_migrations(connection: Connection) -> None:
    context.configure(connection=connection, target_metadata=Base.metadata, render_as_batch=True)
    with context.begin_transaction():
        context.run_migrations()


if "connection" in context.config.attributes:
    run_migrations(context.config.attributes["connection"])
else:
    with change_schema(create_engine(context.get_x_argument(as_dictionary=True)["url"])) as new_connection:
        run_migrations(new_connection)
