"""Upgrades of the data that release 0.1.0 wrote.

`release_0_1_0.tar.xz` holds a data directory for each database, and the script that wrote them from phantoms. Scan 2
is signed and compared with scan 1; scan 4 is signed and compared with scan 3, which is retracted. The destination
`pacs` received every result, and `offline` none. The trained model's networks are stubs.
"""

import re
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine, func, select, text

from node.config import Config
from node.delivery.retraction import find_manual_removals
from node.errors import NodeError
from node.models.registry import ModelRegistry, is_intact
from node.processing.tasks import Review
from node.review.record import is_signed_as_shown, load_snapshot
from node.review.training_set import load_training_set
from node.storage.database import Database
from node.storage.database.accounts import UserRow
from node.storage.database.base import Base
from node.storage.database.migrate import MIGRATIONS_DIRECTORY, change_schema, upgrade_schema
from node.storage.database.scans import InstanceRow, ScanRow
from node.storage.retention import list_referenced_files
from tests.node.in_process import InProcessNode, make_visit

DRAWN_BOX = (168, 515, 178, 525)
RELEASED_ROW_COUNTS = {
    "scans": 4,
    "objects": 4,
    "results": 6,
    "result_objects": 18,
    "deliveries": 36,
    "reviews": 2,
    "users": 1,
    "audit": 10,
}


def extract_released_data(directory, backend="sqlite", postgresql=None):
    """Return the `node` section of a configuration for the released data."""
    with tarfile.open(Path(__file__).with_name("release_0_1_0.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    if not postgresql:
        return {"data_dir": directory / backend}
    import psycopg

    with psycopg.connect(url := postgresql.create_database()) as connection:
        # Lines that start with a backslash are commands of psql.
        connection.execute(re.sub(r"(?m)^\\.*", "", (directory / "postgresql.sql").read_text()))
    return {"data_dir": directory / backend, "database_url": url}


def open_database(node_section):
    return closing(Database.open(Config.model_validate({"node": node_section})))


def count_rows(database):
    with database.read() as session:
        return {name: session.scalar(select(func.count()).select_from(text(name))) for name in RELEASED_ROW_COUNTS}


def assert_schema_matches_models(database):
    with database.engine.connect() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, Base.metadata) == []
        assert context.get_current_revision() == ScriptDirectory(str(MIGRATIONS_DIRECTORY)).get_current_head()


def test_new_sqlite_schema_matches_the_models(database):
    assert_schema_matches_models(database)


def test_upgrade_from_the_first_revision_keeps_an_unassigned_instance(config):
    config.node.data_dir.mkdir()
    engine = create_engine(f"sqlite:///{config.node.data_dir / 'node.db'}")
    upgrade_schema(engine, "0001")
    with engine.begin() as connection:
        columns = "file, caller, received_at, sop_instance_uid, superseded"
        connection.execute(text(f"INSERT INTO objects ({columns}) VALUES ('a', 'PACS', '2026-01-01 09:00:00', '', 0)"))
    with closing(Database.open(config)) as database, database.read() as session:
        assert [(row.file, row.scan_id) for row in session.scalars(select(InstanceRow))] == [("a", None)]


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
def test_upgrade_keeps_all_released_data(backend, tmp_path, request):
    postgresql = request.getfixturevalue("postgresql") if backend == "postgresql" else None
    with open_database(extract_released_data(tmp_path, backend, postgresql)) as database:
        assert_schema_matches_models(database)
        assert count_rows(database) == RELEASED_ROW_COUNTS
        with database.read() as session:
            assert all((database.directory / file).is_file() for file in list_referenced_files(session))
            assert session.get_one(UserRow, "ada").full_name == "Okafor^Ada"
            scans = session.scalars(select(ScanRow).order_by(ScanRow.id)).all()
            assert [scan.state for scan in scans] == ["analysed", "analysed", "retracted", "queued"]
            states = [[result.state for result in scan.results] for scan in scans]
            assert states == [["current"], ["superseded", "current"], ["retracted"], ["retracted", "retracted"]]
            pending = [
                (scan.id, row.destination) for scan in scans for row in scan.deliveries if row.state == "pending"
            ]
            assert pending == [(1, "offline")] * 3 + [(2, "offline")] * 3
            snapshot = load_snapshot(session, scans[1])
            assert snapshot.signed_by == "ada" and DRAWN_BOX in [mark.box for mark in snapshot.marks]
            assert is_signed_as_shown(session, scans[1], snapshot)
            signed = scans[1].current_result
            assert DRAWN_BOX in [label.box for label in Review.from_dict(signed.review).boxes["anterior"]]
            assert (signed.instance_ids, signed.prior_result_id) == (scans[1].input_ids, scans[0].current_result.id)
            removals = find_manual_removals(session, Config())
            assert {scan.id: len(deliveries) for scan, deliveries in removals.items()} == {3: 3, 4: 6}
        assert [scan.scan_id for scan in load_training_set(database)] == [2]
        [trained] = [entry for entry in ModelRegistry(database.directory.path).list_entries() if entry.active]
        assert is_intact(trained.directory) and trained.card.parent == signed.model_id
        assert trained.report.read_text() == "<p>Training report</p>"


def test_upgraded_node_sends_what_was_pending_and_keeps_the_boxes(tmp_path, stub_pacs):
    sections = {"node": extract_released_data(tmp_path), "destinations": [{"name": "offline", **stub_pacs.peer}]}
    with closing(InProcessNode(tmp_path, **sections)) as node:
        node.deliver()
        assert len(stub_pacs.stored_uids) == 6
        assert node.process(make_visit(2026))[3:] == ["analysed", "analysed"]
        assert DRAWN_BOX in [mark.box for mark in node.load_snapshot(4).marks]
        assert "prior was retracted" in node.inspect_scan(4, lambda scan: scan.reopened_reason)


def test_change_schema_rebuilding_a_table_does_not_cascade(tmp_path):
    with open_database(extract_released_data(tmp_path)) as database:
        with change_schema(database.engine) as connection:
            operations = Operations(MigrationContext.configure(connection))
            with operations.batch_alter_table("scans", recreate="always") as batch:
                batch.drop_column("camera")
        assert count_rows(database) == RELEASED_ROW_COUNTS


def test_change_schema_rolls_back_a_foreign_key_violation(tmp_path):
    with open_database(extract_released_data(tmp_path)) as database:
        with pytest.raises(NodeError, match="lacks its scans"), change_schema(database.engine) as connection:
            connection.execute(text("DELETE FROM scans"))
        assert count_rows(database) == RELEASED_ROW_COUNTS
