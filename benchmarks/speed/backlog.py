"""The camera-to-PACS latency of a new scan while the node has other work."""

import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from pydicom import dcmread

from benchmarks.speed.harness import Pacs, make_default_node, send_files, warm_up_node
from benchmarks.speed.measurement import Measurement
from benchmarks.speed.scans import ScanSource
from node.storage.database.scans import DeliveryState
from tests.running_node import NODE_COMMAND, RunningNode
from tests.servers import wait_until

_NEW_SCAN_COUNT = 5
_TRAINING_START_SECONDS = 30


def measure_latency_under_backlog(source: ScanSource, directory: Path, size: int) -> Iterator[Measurement]:
    """Time new scans before, while and after a backlog of `size` scans arrives on one association."""
    backlog = source.write_files(directory / "backlog", size)
    before, during, after = (source.write_files(directory / str(index), _NEW_SCAN_COUNT) for index in range(3))
    with Pacs(directory / "pacs", "--ignore") as pacs, make_default_node(directory, pacs) as node:
        warm_up_node(node, source.write_files(directory / "warm-up", 1))
        yield _measure_latency("A new scan, on an idle node", node, before)
        with ThreadPoolExecutor(1) as sender:
            stream = sender.submit(send_files, backlog, node.port)
            time.sleep(0.5)
            yield _measure_latency(f"... while {size:,} scans arrive", node, during)
            stream.result()
        yield _measure_latency("... once they have arrived", node, after)


def measure_latency_during_training(source: ScanSource, directory: Path, size: int) -> Iterator[Measurement]:
    """Time `size` new scans while `node train` runs. It measures nothing without real scans to train on."""
    if not source.data_directory:
        return
    files = source.write_files(directory / "scans", size)
    with Pacs(directory / "pacs", "--ignore") as pacs, make_default_node(directory, pacs) as node:
        command = [*NODE_COMMAND, "train", "--data", source.data_directory, "--config", node.config_path]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as training:
            try:
                time.sleep(_TRAINING_START_SECONDS)
                yield _measure_latency("A new scan, during a training run", node, files)
                assert training.poll() is None, "the training run ended before the measurement"
            finally:
                training.terminate()


def _measure_latency(label: str, node: RunningNode, files: Sequence[Path]) -> Measurement:
    times_ms = [1000 * _time_delivery(node, file) for file in files]
    return Measurement(f"{label}, median of {len(files)} (slowest: {max(times_ms):,.0f} ms)", "ms", median(times_ms))


def _time_delivery(node: RunningNode, file: Path) -> float:
    """Return the seconds from sending `file` until the node records the PACS's last response."""
    dataset, start = dcmread(file, stop_before_pixels=True), time.time()
    send_files([file], node.port)

    def get_sent_times() -> list[float]:
        time.sleep(0.2)
        deliveries = [delivery for scan in node.get_scans(dataset) for delivery in scan.deliveries]
        all_sent = all(delivery.state is DeliveryState.SENT for delivery in deliveries)
        return [delivery.sent_at.timestamp() for delivery in deliveries] if all_sent else []

    return max(wait_until(get_sent_times)) - start
