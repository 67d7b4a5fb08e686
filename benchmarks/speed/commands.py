"""The duration and memory of the interactive commands."""

import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import cv2
import numpy as np

from benchmarks.speed.harness import PeakMemory, send_files
from benchmarks.speed.measurement import Measurement
from benchmarks.speed.scans import ScanSource
from node.processing.tasks import process_scan
from pipeline.inference.model import Model
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import LEFT_RIB, PhantomLesion, make_phantom
from tests.running_node import NODE_COMMAND, RunningNode

_REPEATS = 5


def measure_startup(source: ScanSource, directory: Path, size: int) -> Iterator[Measurement]:
    files = source.write_files(directory / "scans", size)
    with RunningNode(directory / "node") as node:
        send_files(files, node.port)
        node.wait_until_processed()
        commands = {
            "node --help": ["--help"],
            "node status": ["status", "--config", node.config_path],
            "node analyse of one scan": ["analyse", files[0]],
        }
        for name, arguments in commands.items():
            yield Measurement(
                f"{name}, median of {size}", "s", median(_time_command(*arguments)[0] for _ in range(size))
            )


def measure_analyse(source: ScanSource, directory: Path, size: int) -> Iterator[Measurement]:
    files = source.write_files(directory, size)
    for count in sorted({max(1, size // 10), size}):
        seconds, megabytes = _time_command("analyse", "--json", *files[:count])
        yield Measurement(f"node analyse of {count:,} scans", "scans/s", count / seconds)
        yield Measurement("... its peak memory", "MB", megabytes)


def measure_many_lesions(_source: ScanSource, directory: Path, size: int) -> Iterator[Measurement]:
    """Measure the processor time from a phantom's file to its three objects, and the objects' fraction of it."""
    model, file = Model(), directory / "phantom.dcm"
    cv2.setNumThreads(1)
    for count in sorted({max(1, size // 10), size}):
        make_nm_dataset(make_phantom(lesions=_make_lesions(count))).save_as(file)
        marked_count = len(process_scan([file], model).analysis.lesions)
        total, analysis = (
            median(_time_processing(file, model, objects) for _ in range(_REPEATS)) for objects in (True, False)
        )
        yield Measurement(f"A phantom with {count} lesions added ({marked_count} hot spots marked)", "core-ms", total)
        yield Measurement("... of which the three objects", "core-ms", total - analysis)


def _time_command(*arguments: object) -> tuple[float, float]:
    """Run `node ARGUMENTS`, and return its seconds and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([*NODE_COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    with PeakMemory(process.pid) as peak:
        assert process.wait() == 0
        seconds = time.perf_counter() - start
    return seconds, peak.megabytes


def _time_processing(file: Path, model: Model, with_objects: bool) -> float:
    start = time.process_time()
    process_scan([file], model, with_objects=with_objects)
    return 1000 * (time.process_time() - start)


def _make_lesions(count: int) -> list[PhantomLesion]:
    """Place `count` lesions on the points of a grid where the phantom is brightest."""
    pitch = 14
    anterior, posterior = (cv2.blur(view.counts, (5, 5)) for view in make_phantom(lesions=()).views)
    grid = (anterior + posterior[:, ::-1])[::pitch, ::pitch]
    rows, columns = np.unravel_index(np.argsort(-grid, axis=None)[:count], grid.shape)
    return [
        replace(LEFT_RIB, column=pitch * column, row=pitch * row, anterior=90, posterior=90)
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True)
    ]
