"""Connection settings, and what happens when the database is corrupt, deleted, replaced or locked."""

import shutil
import socket
import sqlite3
from configparser import ConfigParser
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import insert, text
from sqlalchemy.exc import OperationalError

from node.config import Config
from node.errors import NodeError
from node.storage.database import Database, engine
from node.storage.database.accounts import AuditRow
from node.storage.database.engine import CorruptDatabaseError
from node.storage.database.integrity import ReplacedDatabaseError
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests.console_client import ConsoleClient
from tests.running_node import RunningNode
from tests.servers import LOOPBACK

PAGE_BYTES = 4096


def open_monitored(directory, **settings):
    return closing(Database.open(Config.model_validate({"node": settings}, context=directory), monitored=True))


def add_rows(database, count=1):
    row = {"address": "", "action": "viewed", "patient_id": "P", "detail": "x" * 200}
    with database.write() as session:
        session.execute(insert(AuditRow), [row | {"user": f"user{index * 7919 % 1000}"} for index in range(count)])


@pytest.fixture
def sqlite_path(tmp_path):
    """The file of a closed database with a few hundred kilobytes of rows."""
    with open_monitored(tmp_path) as database:
        add_rows(database, 2000)
        database.directory.write_files("objects", [b"content"])
    return tmp_path / "data" / "node.db"


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: b"not a database" * 1000,
        lambda content: content[: len(content) // 2],
        lambda content: content[: -9 * PAGE_BYTES] + bytes(PAGE_BYTES) + content[-8 * PAGE_BYTES :],
    ],
    ids=["empty", "header", "truncated", "page"],
)
def test_open_refuses_a_corrupt_file_and_names_the_remedy(tmp_path, sqlite_path, corrupt):
    sqlite_path.write_bytes(content := corrupt(sqlite_path.read_bytes()))
    with pytest.raises(CorruptDatabaseError, match="node restore"):
        open_monitored(tmp_path)
    assert sqlite_path.read_bytes() == content


def test_open_refuses_an_old_file_beside_a_newer_write_ahead_log(tmp_path, sqlite_path):
    old_content, log_path = sqlite_path.read_bytes(), Path(f"{sqlite_path}-wal")
    with open_monitored(tmp_path) as database:
        add_rows(database, 2000)
    with open_monitored(tmp_path) as database:
        add_rows(database)
        log_content = log_path.read_bytes()
    sqlite_path.write_bytes(old_content)
    log_path.write_bytes(log_content)
    with pytest.raises(CorruptDatabaseError):
        open_monitored(tmp_path)


@pytest.mark.parametrize(
    "replace",
    [
        lambda path, copy: path.unlink(),
        lambda path, copy: copy.replace(path),
        lambda path, copy: Path(f"{path}-wal").unlink(),
        lambda path, copy: path.write_bytes(copy.read_bytes()[: 40 * PAGE_BYTES]),
    ],
    ids=["deleted", "renamed over", "log deleted", "copied over"],
)
def test_write_fails_once_the_file_is_replaced(tmp_path, sqlite_path, replace):
    copy = shutil.copy(sqlite_path, tmp_path / "copy.db")
    with open_monitored(tmp_path) as database:
        add_rows(database)
        replace(sqlite_path, copy)
        for _ in range(2):
            with pytest.raises((ReplacedDatabaseError, CorruptDatabaseError)):
                add_rows(database)


def test_write_succeeds_after_another_connections_checkpoint(tmp_path, sqlite_path):
    with open_monitored(tmp_path) as database, closing(sqlite3.connect(sqlite_path)) as other:
        add_rows(database)
        assert other.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)
        add_rows(database)
        assert other.execute("SELECT count(*) FROM audit").fetchone() == (2002,)


def test_serve_refuses_stores_and_fails_its_health_check_once_the_database_is_deleted(tmp_path):
    with RunningNode(tmp_path) as node, ConsoleClient(node) as client:
        (path := node.config.node.data_dir / "node.db").unlink()
        assert "Refused: OutOfResources" in node.run_storescu(make_nm_dataset(make_phantom())).stderr
        health = client.get("/health")
        assert health.status_code == 503 and "deleted or replaced" in health.text
    assert not path.exists()


def test_write_fails_once_the_postgresql_tables_are_recreated(tmp_path, postgresql):
    url = postgresql.create_database()
    with open_monitored(tmp_path, database_url=url) as database:
        with database.engine.begin() as connection:
            connection.exec_driver_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        with open_monitored(tmp_path, database_url=url), pytest.raises(ReplacedDatabaseError):
            add_rows(database)


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_open_refuses_postgresql_without_utf8(tmp_path, postgresql, encoding):
    with pytest.raises(NodeError, match=f"encoding {encoding}.*UTF8"):
        open_monitored(tmp_path, database_url=postgresql.create_database(encoding))


def test_postgresql_commit_is_synchronous_and_a_held_lock_times_out(tmp_path, postgresql, monkeypatch):
    monkeypatch.setattr(engine, "_POSTGRESQL_LOCK_TIMEOUT_MS", 100)
    url = postgresql.create_database() + "?options=-csynchronous_commit%3Doff"
    with open_monitored(tmp_path, database_url=url) as first, open_monitored(tmp_path, database_url=url) as second:
        with first.write() as session, pytest.raises(OperationalError, match="lock timeout"):
            assert session.scalar(text("SHOW synchronous_commit")) == "on"
            add_rows(second)
        add_rows(second)


def test_open_times_out_on_a_silent_postgresql_server(tmp_path, monkeypatch):
    pytest.importorskip("psycopg")
    monkeypatch.setitem(engine._POSTGRESQL_DEFAULTS, "connect_timeout", "2")
    with socket.create_server((LOOPBACK, 0)) as silent, pytest.raises(NodeError, match="timeout"):
        open_monitored(tmp_path, database_url=f"postgresql://node@{LOOPBACK}:{silent.getsockname()[1]}/node")


def test_open_warns_if_an_unreadable_home_disables_tls(tmp_path, postgresql, monkeypatch, caplog):
    url = postgresql.create_database()
    monkeypatch.setenv("HOME", str(tmp_path))
    with open_monitored(tmp_path, database_url=url):
        assert "unencrypted" not in caplog.text
    # A symbolic link to itself is unreadable even for root.
    (tmp_path / ".postgresql").symlink_to(".postgresql")
    with open_monitored(tmp_path, database_url=url):
        assert "unencrypted" in caplog.text


def test_systemd_unit_sets_home_to_its_state_directory():
    unit = ConfigParser()
    unit.read(Path(__file__).parents[3] / "deploy" / "bonescan-node.service")
    assert unit["Service"]["Environment"] == f"HOME=/var/lib/{unit['Service']['StateDirectory']}"
