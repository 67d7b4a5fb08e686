"""Latency, throughput and memory of `node serve`, beside the baseline script."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from benchmarks.speed.harness import (
    BaselineServer,
    Pacs,
    PeakMemory,
    list_process_tree,
    make_default_node,
    send_files,
)
from benchmarks.speed.measurement import Measurement
from benchmarks.speed.scans import ScanSource
from node.config import MEGABYTE

_WARM_UP_SCANS = 4


def measure_camera_to_pacs(source: ScanSource, directory: Path, size: int) -> Iterator[Measurement]:
    """Send both programs the same files: `size / 5` scans one at a time, then a burst of `size`."""
    warm_up = source.write_files(directory / "warm-up", min(size, _WARM_UP_SCANS))
    singles = source.write_files(directory / "singles", max(1, size // 5))
    burst = source.write_files(directory / "burst", size)
    with Pacs(directory / "pacs") as pacs:
        with BaselineServer(directory / "baseline", pacs) as script:
            references = _measure_server(script.port, script.process.pid, pacs, warm_up, singles, burst)
        with make_default_node(directory, pacs) as node:
            values = _measure_server(node.port, node.process.pid, pacs, warm_up, singles, burst)
    rows = (
        (f"Camera to PACS, median of {len(singles)}; baseline", "ms"),
        (f"A burst of {size}; baseline", "scans/s"),
        ("Peak memory of all processes in the burst; baseline", "MB"),
        ("... after it, with shared pages counted once", "MB"),
    )
    for (label, unit), value, reference in zip(rows, values, references, strict=True):
        yield Measurement(label, unit, value, reference)


def _measure_server(
    port: int, pid: int, pacs: Pacs, warm_up: Sequence[Path], singles: Sequence[Path], burst: Sequence[Path]
) -> tuple[float, float, float, float]:
    """Return the latency in ms, the scans a second, and the peak resident and final proportional memory in MB."""

    def time_delivery(files: Sequence[Path]) -> float:
        start = time.time()
        send_files(files, port)
        return pacs.collect_results(len(files)) - start

    time_delivery(warm_up)
    latency_seconds = median(time_delivery([file]) for file in singles)
    with PeakMemory(pid) as peak:
        rate = len(burst) / time_delivery(burst)
    proportional_bytes = sum(process.memory_full_info().pss for process in list_process_tree(pid))
    return 1000 * latency_seconds, rate, peak.megabytes, proportional_bytes / MEGABYTE
