"""Copies the rows of one database into another at the same schema revision, in either direction between backends."""

from sqlalchemy import JSON, Connection, MetaData, Table, Text, cast, column, func, select, table, text
from sqlalchemy.schema import AddConstraint, DropConstraint

_BATCH_ROWS = 500
_NUMBERED_TABLE = "scans"
"""Its IDs are shown to people and stay in the audit log, so that of a deleted row must not be used again."""


def reflect_tables(connection: Connection) -> list[Table]:
    metadata = MetaData()
    metadata.reflect(connection)
    return list(metadata.tables.values())


def copy_rows(source: Connection, target: Connection) -> None:
    """Replace the rows of every table in `target` with those in `source`. SQLite must not enforce foreign keys."""
    tables = reflect_tables(target)
    is_postgresql = target.dialect.name == "postgresql"
    foreign_keys = [key for target_table in tables for key in target_table.foreign_key_constraints if is_postgresql]
    for key in foreign_keys:
        target.execute(DropConstraint(key))
    source_tables = {source_table.name: source_table for source_table in reflect_tables(source)}
    for target_table in tables:
        target.execute(target_table.delete())
        _copy_table(source, source_tables[target_table.name], target, target_table)
        if is_postgresql and target_table.autoincrement_column is not None:
            _set_last_id(target, target_table.name, target.scalar(select(func.max(target_table.autoincrement_column))))
    for key in foreign_keys:
        target.execute(AddConstraint(key))
    _set_last_id(target, _NUMBERED_TABLE, _get_last_id(source, _NUMBERED_TABLE))


def _copy_table(source: Connection, source_table: Table, target: Connection, target_table: Table) -> None:
    """Copy JSON as text, which keeps SQL's NULL apart from JSON's null."""
    query = select(*(cast(item, Text) if isinstance(item.type, JSON) else item for item in source_table.columns))
    columns = (column(item.name, None if isinstance(item.type, JSON) else item.type) for item in target_table.columns)
    insert = table(target_table.name, *columns).insert()
    for rows in source.execute(query.execution_options(yield_per=_BATCH_ROWS)).partitions():
        target.execute(insert, [dict(zip(source_table.columns.keys(), row, strict=True)) for row in rows])


def _get_last_id(connection: Connection, table_name: str) -> int | None:
    if connection.dialect.name == "sqlite":
        query = "SELECT seq FROM sqlite_sequence WHERE name = :name"
    else:
        query = "SELECT pg_sequence_last_value(pg_get_serial_sequence(:name, 'id'))"
    last_id: int | None = connection.scalar(text(query), {"name": table_name})
    return last_id


def _set_last_id(connection: Connection, table_name: str, last_id: int | None) -> None:
    if not last_id:
        return
    values = {"name": table_name, "last_id": last_id}
    if connection.dialect.name == "sqlite":
        connection.execute(text("DELETE FROM sqlite_sequence WHERE name = :name"), values)
        connection.execute(text("INSERT INTO sqlite_sequence VALUES (:name, :last_id)"), values)
    else:
        connection.execute(text("SELECT setval(pg_get_serial_sequence(:name, 'id'), :last_id)"), values)
