"""The rate at which instances are acknowledged, beside Orthanc."""

import os
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.speed.harness import make_default_node, send_files, warm_up_node
from benchmarks.speed.measurement import Measurement
from benchmarks.speed.scans import ScanSource
from tests.servers import Orthanc

_ROUNDS = 3


def measure_ingest(source: ScanSource, directory: Path, size: int) -> Iterator[Measurement]:
    """Alternate the servers, each time in an empty directory, since a disk's speed drifts.

    Orthanc syncs each file, as the node does. Nagle's algorithm is off in storescu and in Orthanc.
    """
    files, storage = source.write_files(directory / "scans", size + 1), directory / "storage"
    timers = (_time_orthanc, partial(_time_node, skip_descriptions=["bone scan"]), _time_node)
    rates: dict[object, list[float]] = {timer: [] for timer in timers}
    with mock.patch.dict(os.environ, TCP_NODELAY="1"):
        for timer in timers * _ROUNDS:
            rates[timer].append(size / timer(storage, files))
            shutil.rmtree(storage)
            os.sync()
    orthanc, storing, analysing = map(median, rates.values())
    yield Measurement(f"Ingest of {size:,}, storing only, median of {_ROUNDS}; Orthanc", "objects/s", storing, orthanc)
    yield Measurement("... analysing meanwhile", "objects/s", analysing, orthanc)


def _time_orthanc(directory: Path, files: Sequence[Path]) -> float:
    with Orthanc(directory, settings={"SyncStorageArea": True}) as orthanc:
        send_files(files[:1], orthanc.port, orthanc.ae_title)
        return send_files(files[1:], orthanc.port, orthanc.ae_title)


def _time_node(directory: Path, files: Sequence[Path], **settings: object) -> float:
    with make_default_node(directory, **settings) as node:
        warm_up_node(node, files[:1])
        return send_files(files[1:], node.port)
