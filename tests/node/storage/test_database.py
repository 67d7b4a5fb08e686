import pytest
from sqlalchemy import select, text

from node.config import Config
from node.errors import NodeError
from node.storage.database import Database
from node.storage.database.scans import InstanceRow
from node.storage.directory import OBJECTS


def test_write_is_synchronous_and_enforces_foreign_keys(database):
    synchronous_full = 2
    with database.write() as session:
        assert session.scalar(text("PRAGMA synchronous")) == synchronous_full
        assert session.scalar(text("PRAGMA foreign_keys")) == 1


def test_write_with_files_rollback_removes_rows_and_files(database):
    files = database.directory.write_files(OBJECTS, [b"content"])
    with pytest.raises(ZeroDivisionError), database.write_with_files(files) as session:
        session.add(InstanceRow(file=files[0], caller="XELERIS"))
        session.flush()
        raise ZeroDivisionError
    with database.read() as session:
        assert not session.scalars(select(InstanceRow)).all()
    assert not list((database.directory / OBJECTS).iterdir())


def test_open_refuses_a_later_revision(config, database):
    with database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(NodeError, match="later release"):
        Database.open(config)


@pytest.mark.parametrize("url", ["nonsense with secret", "mysql://user:secret@localhost/node"])
def test_open_names_an_invalid_url_without_quoting_it(tmp_path, url):
    with pytest.raises(NodeError, match=r"node\.database_url") as raised:
        Database.open(Config.model_validate({"node": {"database_url": url}}, context=tmp_path))
    assert "secret" not in str(raised.value)
