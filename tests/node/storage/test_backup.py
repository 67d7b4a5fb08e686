import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import delete, insert, inspect, select, text
from typer.testing import CliRunner

from node.cli import app
from node.config import Config
from node.errors import NodeError
from node.retraining.validation_set import PATIENTS_FILE_NAME, STUDIES_FILE_NAME
from node.storage.backup import create
from node.storage.backup.create import create_backup
from node.storage.backup.manifest import BACKUP_ENTRIES, MANIFEST_FILE_NAME
from node.storage.backup.restore import restore_backup
from node.storage.database import Database
from node.storage.database.base import Base
from node.storage.database.scans import DeliveryState, InstanceRow, ScanRow, ScanState
from node.storage.directory import OBJECTS
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests.node.storage.test_migrations import extract_released_data
from tests.running_node import RunningNode
from tests.servers import StoreScp, wait_until

TRANSIENT_ENTRIES = {"node.db-wal", "node.db-shm", "serve.lock", "wake"}


def make_config(directory, **settings):
    return Config.model_validate({"node": settings}, context=directory)


def add_instance(database):
    files = database.directory.write_files(OBJECTS, [b"content"])
    with database.write_with_files(files) as session:
        session.add(InstanceRow(file=files[0], caller="XELERIS"))
    return files[0]


def read_state(config):
    """Return every row but those that a restore changes, and the content of every file that a backup takes."""
    changed = {"deliveries": ("state", "unconfirmed"), "objects": ("held",)}
    with closing(Database.open(config)) as database, database.read() as session:
        state = {}
        for name, table in Base.metadata.tables.items():
            columns = [column for column in table.columns if column.name not in changed.get(name, ())]
            query = select(*columns, *(column.is_(None) for column in columns)).order_by(*table.primary_key)
            state[name] = [tuple(row) for row in session.execute(query) if "restored" not in row]
    root = config.node.data_dir
    paths = [path for name in BACKUP_ENTRIES[1:] for path in (root / name, *(root / name).rglob("*"))]
    return state | {path.relative_to(root): path.read_bytes() for path in paths if path.is_file()}


def test_backup_under_load_restores_after_a_kill_and_holds_deliveries_until_released(tmp_path, database_settings):
    phantom, acknowledged, stopping = make_phantom(), [], threading.Event()
    pacs = StoreScp(tmp_path / "pacs")
    destinations = [{"name": "pacs", **pacs.peer, "objects": ["sr"]}]
    node = RunningNode(tmp_path / "node", node=database_settings, destinations=destinations)

    def run_command(*arguments):
        return CliRunner().invoke(app, [*map(str, arguments), "--config", node.config_path], catch_exceptions=False)

    def send_scan():
        node.send(dataset := make_nm_dataset(phantom, StudyInstanceUID=f"2.25.{len(acknowledged) + 1}"))
        acknowledged.append(dataset)

    def send_scans():
        """Send two new scans, then duplicates, whose files the node deletes during the backup."""
        send_scan(), send_scan()
        while not stopping.is_set():
            node.send(acknowledged[0])

    with node, ThreadPoolExecutor(1) as sender:
        send_scan()
        node.wait_until_processed()
        stream = sender.submit(send_scans)
        wait_until(lambda: len(acknowledged) == 3 or stream.done())
        backup = run_command("backup", tmp_path / "backup")
        stopping.set()
        stream.result()
        assert (backup.exit_code, backup.stderr) == (0, "")
        with pytest.raises(NodeError, match="stop the node"):
            run_command("restore", tmp_path / "backup")
        assert {path.name for path in node.config.node.data_dir.iterdir()} <= {*BACKUP_ENTRIES, *TRANSIENT_ENTRIES}
        send_scan()
        node.stop(signal.SIGKILL)

    assert "node release" in run_command("restore", tmp_path / "backup").stdout
    with pacs, node:
        send_scan()
        pacs.wait_for_instances(1)
        *restored, new = node.wait_until_delivered()
        assert [scan.study_uid for scan in (*restored, new)] == ["2.25.1", "2.25.2", "2.25.3", "2.25.5"]
        assert {delivery.state for scan in restored for delivery in scan.deliveries} == {DeliveryState.HELD}
        run_command("retract", restored[0].id)
        assert "released: 2" in run_command("release").stdout
        node.wait_until_delivered()
        assert sorted(item.StudyInstanceUID for item in pacs.wait_for_instances(3)) == ["2.25.2", "2.25.3", "2.25.5"]


@pytest.mark.parametrize("source_backend", ["sqlite", "postgresql"])
def test_backup_of_the_first_release_restores_whole_on_either_backend(
    tmp_path, request, source_backend, database_settings
):
    server = request.getfixturevalue("postgresql") if source_backend == "postgresql" else None
    source = make_config(tmp_path, **extract_released_data(tmp_path, source_backend, server))
    for name in (PATIENTS_FILE_NAME, STUDIES_FILE_NAME):
        (source.node.data_dir / name).write_text("[]")
    assert not create_backup(source, tmp_path / "backup").missing_files
    with closing(Database.open(source, upgrade=False)) as database, database.read() as session:
        assert session.scalar(text("SELECT version_num FROM alembic_version")) == "0002"

    target = make_config(tmp_path, **database_settings)
    summary = restore_backup(target, tmp_path / "backup")
    assert summary.held_count and not summary.previous_directory and not summary.previous_schema
    assert read_state(target) == read_state(source)
    assert (target.node.data_dir / PATIENTS_FILE_NAME).exists() and (target.node.data_dir / STUDIES_FILE_NAME).exists()
    with closing(Database.open(target)) as database:
        add_instance(database)


def test_restore_keeps_the_previous_data_and_never_reuses_a_deleted_scans_number(tmp_path, database_settings):
    config = make_config(tmp_path, **database_settings)
    add_scan = insert(ScanRow).values(state=ScanState.SKIPPED, study_uid="1").returning(ScanRow.id)
    with closing(Database.open(config)) as database:
        with database.write() as session:
            deleted_id = session.scalar(add_scan)
            session.execute(delete(ScanRow))
        create_backup(config, tmp_path / "backup")
        later_file = add_instance(database)
    summary = restore_backup(config, tmp_path / "backup")
    assert (summary.previous_directory / later_file).exists() and not (config.node.data_dir / later_file).exists()
    with closing(Database.open(config)) as database, database.write() as session:
        assert session.scalar(add_scan) == deleted_id + 1
        if database_settings:
            assert session.scalar(text(f"SELECT file FROM {summary.previous_schema}.objects")) == later_file
            assert "scans" in inspect(session.connection()).get_table_names(summary.previous_schema)
        else:
            assert (summary.previous_directory / "node.db").exists()


def test_backup_omits_a_file_deleted_meanwhile_and_reports_a_lost_one(tmp_path, config, database, monkeypatch):
    deleted, lost = add_instance(database), add_instance(database)
    (database.directory / lost).unlink()
    copy_file, added = create.copy_file, []

    def copy_then_change(*arguments):
        checksum = copy_file(*arguments)
        if not added:
            added.append(add_instance(database))
            with database.write() as session:
                session.execute(delete(InstanceRow).filter_by(file=deleted))
        return checksum

    monkeypatch.setattr(create, "copy_file", copy_then_change)
    assert create_backup(config, tmp_path / "backup").missing_files == [lost]
    assert [f"{OBJECTS}/{path.name}" for path in (tmp_path / "backup" / OBJECTS).iterdir()] == added


def test_backup_refuses_a_used_or_inner_directory_and_an_absent_database(tmp_path, config):
    with pytest.raises(NodeError, match="no database"):
        create_backup(config, tmp_path / "backup")
    Database.open(config).close()
    with pytest.raises(NodeError, match="not empty"):
        create_backup(config, tmp_path)
    with pytest.raises(NodeError, match=r"inside node\.data_dir"):
        create_backup(config, config.node.data_dir / "backup")


def add_outside_path(backup):
    manifest = json.loads((backup / MANIFEST_FILE_NAME).read_text())
    manifest["sha256"]["objects/../../outside"] = ""
    (backup / MANIFEST_FILE_NAME).write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda backup: (backup / MANIFEST_FILE_NAME).unlink(), "not a complete backup"),
        (lambda backup: next((backup / OBJECTS).iterdir()).write_bytes(b"changed"), "checksum"),
        (lambda backup: (backup / "node.db").unlink(), "No such file"),
        (add_outside_path, "outside the backup"),
    ],
)
def test_restore_refuses_a_damaged_backup_and_changes_nothing(tmp_path, config, database, damage, message):
    add_instance(database)
    create_backup(config, tmp_path / "backup")
    add_instance(database)
    damage(tmp_path / "backup")
    expected = read_state(config)
    with pytest.raises(NodeError, match=message):
        restore_backup(config, tmp_path / "backup")
    assert read_state(config) == expected


def test_interrupted_restore_over_a_corrupt_database_blocks_the_node_until_repeated(
    tmp_path, config, database, monkeypatch
):
    add_instance(database)
    create_backup(config, tmp_path / "backup")
    expected = read_state(config)
    database.close()
    (config.node.data_dir / "node.db").write_bytes(b"corrupt" * 1000)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda *_: 1 / 0)
        restore_backup(config, tmp_path / "backup")
    with pytest.raises(NodeError, match="has not finished"):
        Database.open(config)
    restore_backup(config, tmp_path / "backup")
    assert read_state(config) == expected
