"""A restart with a long outbox, and a soak test."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, func, inspect, select

from benchmarks.speed.harness import Pacs, get_resident_megabytes, list_process_tree, make_default_node, send_files
from benchmarks.speed.measurement import Measurement
from benchmarks.speed.scans import ScanSource
from node.storage.database import Database
from node.storage.database.scans import DeliveryRow, DeliveryState, ResultRow
from tests.servers import TIMEOUT_SECONDS

_SOAK_BURSTS = 20


def measure_restart(source: ScanSource, directory: Path, size: int) -> Iterator[Measurement]:
    """Start a node with results queued for a PACS that was down, and send it a new scan at once."""
    for queued_count in sorted({max(1, size // 10), size}):
        old, new = source.write_files(directory, 2)
        pacs = Pacs(directory / f"pacs-{queued_count}", "--ignore")
        node = make_default_node(directory / str(queued_count), pacs)
        with node:
            send_files([old], node.port)
            node.wait_until_processed()
        _duplicate_result(node.database, queued_count - 1)
        with pacs:
            start = time.perf_counter()
            with node:
                listening = time.perf_counter()
                yield Measurement(f"Restart with {queued_count:,} results queued: listening", "s", listening - start)
                send_files([new], node.port)
                _wait_until_sent(node.database, ResultRow.scan_id > queued_count, poll_seconds=0.05)
                yield Measurement("... a scan sent at that moment is at the PACS", "s", time.perf_counter() - listening)
                _wait_until_sent(node.database, ResultRow.scan_id <= queued_count, poll_seconds=0.5)
                yield Measurement(
                    "... the backlog drains at", "results/s", queued_count / (time.perf_counter() - start)
                )


def measure_soak(source: ScanSource, directory: Path, size: int) -> Iterator[Measurement]:
    """Track memory, open files and throughput over `size` scans. Each needs 4.5 MB of disk."""
    burst_size = max(1, size // _SOAK_BURSTS)
    with Pacs(directory / "pacs") as pacs, make_default_node(directory, pacs) as node:
        for burst_number, scan_count in enumerate(range(burst_size, size + 1, burst_size), 1):
            files = source.write_files(directory / "scans", burst_size)
            start = time.time()
            send_files(files, node.port)
            rate = burst_size / (pacs.collect_results(burst_size) - start)
            if burst_number in (1, _SOAK_BURSTS // 2) or scan_count + burst_size > size:
                pid = node.process.pid
                yield Measurement(f"Soak, after {scan_count:,} scans", "MB", get_resident_megabytes(pid))
                yield Measurement("... open", "files", sum(process.num_fds() for process in list_process_tree(pid)))
                yield Measurement(f"... the last {burst_size}", "scans/s", rate)


def _duplicate_result(database: Database, copy_count: int) -> None:
    """Add copies of the only scan's rows, with pending deliveries that share its result files."""
    with database.write() as session:
        result = session.scalars(select(ResultRow)).one()
        for index in range(copy_count):
            objects = [_copy_row(row, deliveries=list(map(_copy_row, row.deliveries))) for row in result.objects]
            session.add(
                _copy_row(result.scan, study_uid=f"2.25.{index + 1}", results=[_copy_row(result, objects=objects)])
            )


def _copy_row(row: Any, **changes: object) -> Any:
    keys = [attribute.key for attribute in inspect(type(row)).column_attrs if attribute.key != "id"]
    return type(row)(**{key: getattr(row, key) for key in keys} | changes)


def _wait_until_sent(database: Database, condition: ColumnElement[bool], poll_seconds: float) -> None:
    """Wait until results that meet `condition` exist and have all been sent, for as long as there is progress."""
    query = select(DeliveryRow.state, func.count()).join(DeliveryRow.object).join(ResultRow).where(condition)
    counts, deadline = {}, time.monotonic() + TIMEOUT_SECONDS
    while set(counts) != {DeliveryState.SENT}:
        time.sleep(poll_seconds)
        with database.read() as session:
            previous_counts, counts = counts, dict(session.execute(query.group_by(DeliveryRow.state)).all())
        if counts != previous_counts:
            deadline = time.monotonic() + TIMEOUT_SECONDS
        assert time.monotonic() < deadline, f"delivery has stalled at {counts}"
