from contextlib import closing

import pytest

from tests.faulty_peers import FaultyPacs
from tests.node.in_process import InProcessNode


@pytest.fixture
def stub_pacs():
    with FaultyPacs().serve() as pacs:
        yield pacs


@pytest.fixture
def stub_node(tmp_path, stub_pacs):
    """An `InProcessNode` that reports a lone view at once, and sends results and both kinds of note to `stub_pacs`."""
    destination = {"name": "pacs", **stub_pacs.peer, "objects": ["sr", "gsps", "rejection", "supersession"]}
    with closing(InProcessNode(tmp_path, node={"pair_wait_seconds": 0}, destinations=[destination])) as node:
        yield node
