"""One running node and one PACS, shared by all console tests. Each test sends its own scans."""

import pytest

from node.storage.database.accounts import Role
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests.console_client import ConsoleClient, create_user
from tests.running_node import RunningNode
from tests.servers import StoreScp


@pytest.fixture(scope="session")
def pacs(tmp_path_factory):
    with StoreScp(tmp_path_factory.mktemp("pacs")) as pacs:
        yield pacs


@pytest.fixture(scope="session")
def node(tmp_path_factory, pacs):
    """A node whose one destination takes signed results only."""
    sections = {
        "node": {"pair_wait_seconds": 0},
        "web": {"organization": "St Elsewhere"},
        "destinations": [{"name": "pacs", "signed_only": True, **pacs.peer}],
    }
    with RunningNode(tmp_path_factory.mktemp("console"), **sections) as node:
        create_user(node, "ada", full_name="Okafor^Ada")
        create_user(node, "ben")
        create_user(node, "root", Role.ADMINISTRATOR)
        yield node


@pytest.fixture
def send_scan(node):
    """A function that sends datasets, by default a phantom with the given attributes, and returns their scan."""

    def send(*datasets, **attributes):
        datasets = datasets or [make_nm_dataset(make_phantom(), **attributes)]
        node.send(*datasets)
        return node.wait_until_delivered(*datasets)[-1]

    return send


def _make_client_fixture(name):
    @pytest.fixture(scope="session")
    def client(node):
        with ConsoleClient(node) as client:
            assert client.sign_in(name).status_code == 303
            yield client

    return client


ada, ben, root = map(_make_client_fixture, ("ada", "ben", "root"))
