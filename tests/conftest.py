import tempfile
from pathlib import Path

import pytest

from node.config import Config
from node.storage.database import Database
from pipeline.inference.model import Model
from tests.postgresql import PostgresqlServer


@pytest.fixture
def config(tmp_path):
    """The default configuration, with a data directory for this test."""
    return Config.model_validate({}, context=tmp_path)


@pytest.fixture
def database(config):
    database = Database.open(config)
    yield database
    database.close()


@pytest.fixture(scope="session")
def model():
    """The shipped model."""
    return Model()


@pytest.fixture(scope="session")
def postgresql():
    """A running server. Call its `create_database` for a URL."""
    with tempfile.TemporaryDirectory() as name:
        server = PostgresqlServer(Path(name))
        server.start()
        yield server
        server.stop()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_settings(request):
    """The keys of the `node` table that select an empty database of each kind in turn."""
    if request.param == "sqlite":
        return {}
    return {"database_url": request.getfixturevalue("postgresql").create_database()}
