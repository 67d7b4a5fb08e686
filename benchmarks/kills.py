"""Kill a busy node at random moments, with the PACS down; then check that each acknowledged scan is reported once.

python -m benchmarks.kills [KILLS]
"""

import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from pydicom import dcmread
from pydicom.uid import generate_uid

from node.storage.database.scans import ScanState
from node.storage.overview import count_scans_by_state
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests.running_node import RunningNode
from tests.servers import StoreScp, wait_until

SEED = 0
MAX_RECOVERY_SECONDS = 90
SCANS_PER_ROUND = 2
LISTENING, RECEIVED, ANALYSED = "is listening", "an object from", ": analysed"
"""Fragments of log lines."""
TRIGGERS = (LISTENING, RECEIVED, RECEIVED, ANALYSED, ANALYSED)


class Camera(threading.Thread):
    """Sends scans until the node is killed. Like a real camera, it resends what was not acknowledged."""

    def __init__(self, node: RunningNode, unsent: list, acknowledged: list[str]) -> None:
        super().__init__()
        self.node, self.unsent, self.acknowledged = node, unsent, acknowledged

    def run(self) -> None:
        while self.unsent and "Response (Success)" in self.node.run_storescu(self.unsent[0]).stderr:
            self.acknowledged.append(self.unsent.pop(0).StudyInstanceUID)


def is_idle(node: RunningNode) -> bool:
    with node.database.read() as session:
        idle = not count_scans_by_state(session)[ScanState.QUEUED]
    # A connection left open would spare the next node the recovery of SQLite's write-ahead log.
    node.database.close()
    return idle


def kill_busy_node(node: RunningNode, rng: random.Random, unsent: list, acknowledged: list[str]) -> None:
    """Start the node and kill it soon after a random log line, so that it is busy on a machine of any speed."""
    start = len(node.log) if node.process else 0
    node.start()
    camera = Camera(node, unsent, acknowledged)
    camera.start()
    trigger = rng.choice(TRIGGERS)
    count = rng.randint(1, 3 * SCANS_PER_ROUND) if trigger == ANALYSED else 1
    wait_until(lambda: node.log[start:].count(trigger) >= count or (not camera.is_alive() and is_idle(node)))
    time.sleep(rng.uniform(0, 0.2))
    node.stop(signal.SIGKILL)
    camera.join()


def main(kills: int) -> int:
    rng, scan = random.Random(SEED), make_phantom()
    unsent, acknowledged = [], []
    with tempfile.TemporaryDirectory() as name:
        pacs = StoreScp(Path(name) / "pacs")
        node = RunningNode(Path(name) / "node", destinations=[{"name": "pacs", **pacs.peer}])
        for _ in range(kills):
            unsent += [
                make_nm_dataset(scan, StudyInstanceUID=generate_uid()) for _ in range(SCANS_PER_ROUND - len(unsent))
            ]
            kill_busy_node(node, rng, unsent, acknowledged)
        with node, pacs:
            restart_time = time.monotonic()
            scans = node.wait_until_delivered()
            seconds = time.monotonic() - restart_time
            wait_until(lambda: pacs.count_instances() >= sum(len(row.deliveries) for row in scans))
            received = [dcmread(file, stop_before_pixels=True) for file in pacs.list_files()]
    counts = Counter((dataset.StudyInstanceUID, dataset.SOPClassUID) for dataset in received)
    class_counts = Counter(study for study, _ in counts)
    lost = sum(class_counts[study] != 3 for study in acknowledged)
    repeated = sum(count > 1 for count in counts.values())
    print(f"{kills} kills, {len(acknowledged)} scans acknowledged: {lost} lost, {repeated} objects sent twice")
    print(f"all were in the PACS {seconds:.0f} s after it returned")
    return int(lost or repeated or seconds > MAX_RECOVERY_SECONDS)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 100))
