"""A temporary site on the loopback interface: a simulated camera, `node serve` and a simulated PACS."""

import queue
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydicom import Dataset

from node.config import Caller, Config, NodeSection, Peer
from node.dicom.scp.server import StorageScp
from node.dicom.scu import services
from node.dicom.scu.association import AssociationError, PeerAssociation
from node.errors import NodeError

T = TypeVar("T")

_HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 120
_CONFIG = """\
[node]
port = {node}
allowed_callers = ["CAMERA"]
workers = 1

[web]
port = {web}

[retention]
min_free_megabytes = 0

[[destinations]]
name = "pacs"
ae_title = "PACS"
host = "127.0.0.1"
port = {pacs}
"""


@dataclass(frozen=True)
class DemoSite:
    config: Config
    directory: Path
    node: subprocess.Popen[bytes]
    pacs: queue.Queue[bytes]
    """The files that the PACS has stored."""

    def send_scan(self, dataset: Dataset) -> None:
        """Store `dataset` to the node as the camera, retrying while the node starts."""
        file = self.directory / "camera.dcm"
        dataset.save_as(file, enforce_file_format=True)
        peer = Peer(ae_title=self.config.node.ae_title, host=_HOST, port=self.config.node.port)
        contexts = services.make_storage_contexts([dataset.SOPClassUID])

        def store() -> None:
            with PeerAssociation(NodeSection(ae_title="CAMERA"), peer, contexts) as association:
                services.send_store(association, file)

        self._retry("accept the scan", store)

    def receive_result(self) -> bytes:
        return self._retry("deliver its result", lambda: self.pacs.get(timeout=1))

    def _retry(self, task: str, attempt: Callable[[], T]) -> T:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.node.poll() is None and time.monotonic() < deadline:
            try:
                return attempt()
            except (AssociationError, queue.Empty):
                time.sleep(0.1)
        raise NodeError(f"the node did not {task}. Its log:\n{(self.directory / 'log.txt').read_text()}")


@contextmanager
def run_demo_site() -> Iterator[DemoSite]:
    """Start the site, and on exit stop it and delete its data."""
    # By default these signals end the process without unwinding, which would leave the node running.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _frame: sys.exit(128 + number))
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bonescan-demo-")))
        node_port, web_port, pacs_port = _find_free_ports(3)
        config_file = directory / "config.toml"
        config_file.write_text(_CONFIG.format(node=node_port, web=web_port, pacs=pacs_port))
        config = Config.load(config_file)

        stored: queue.Queue[bytes] = queue.Queue()
        pacs_settings = NodeSection(ae_title="PACS", port=pacs_port, allowed_callers=(Caller(ae_title="BONESCAN"),))
        pacs = StorageScp(pacs_settings, lambda chunks, _request: stored.put(b"".join(chunks)))
        pacs.start()
        stack.callback(pacs.stop)

        log = stack.enter_context((directory / "log.txt").open("wb"))
        command = [sys.executable, "-P", "-m", "node", "serve", "--config", str(config_file)]
        node = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(node.terminate)
        yield DemoSite(config, directory, node, stored)


def _find_free_ports(count: int) -> list[int]:
    """Return `count` distinct unused ports."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((_HOST, 0))).getsockname()[1] for _ in range(count)]
