"""DCMTK as camera and PACS, the programs under test, and memory measurement."""

import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from node.config import MEGABYTE
from tests.running_node import RunningNode
from tests.servers import LOOPBACK, TIMEOUT_SECONDS, Server, StoreScp, find_program, wait_until

_OBJECTS_PER_SCAN = 3
_POLL_SECONDS = 0.2
"""Long enough that polling takes little processor time from what is measured."""


def send_files(files: Sequence[Path], port: int, ae_title: str = "BONESCAN") -> float:
    """Send `files` on one association, and return the seconds that storescu ran."""
    command = [find_program("storescu"), "--required", "-aet", "XELERIS", "-aec", ae_title, LOOPBACK, str(port), *files]
    start = time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - start


class Pacs(StoreScp):
    """storescp with no command run after each instance, so that a file's modification time is when it was stored."""

    def build_command(self) -> list[object]:
        return [find_program("storescp"), "--output-directory", self.directory / "received", *self.options, self.port]

    def collect_results(self, scan_count: int) -> float:
        """Wait for the objects of `scan_count` scans, delete them, and return the time when the last was written."""
        deadline = time.monotonic() + TIMEOUT_SECONDS + 2 * scan_count
        while (count := len(list((self.directory / "received").iterdir()))) < _OBJECTS_PER_SCAN * scan_count:
            assert time.monotonic() < deadline, f"only {count} objects arrived for {scan_count} scans"
            time.sleep(_POLL_SECONDS)
        # The last file may still be open.
        time.sleep(_POLL_SECONDS)
        files = self.list_files()
        last_write_time: float = files[-1].stat().st_mtime
        for file in files:
            file.unlink()
        return last_write_time


class BaselineServer(Server):
    def __init__(self, directory: Path, pacs: Pacs) -> None:
        super().__init__(directory, ae_title="BONESCAN")
        self._pacs_port = pacs.port

    def build_command(self) -> list[object]:
        return [sys.executable, "-m", "benchmarks.speed.baseline", self.port, self._pacs_port]


def make_default_node(directory: Path, pacs: Pacs | None = None, **settings: object) -> RunningNode:
    """Configure a node with the default number of workers."""
    node = RunningNode(directory / "node", destinations=[{"name": "pacs", **pacs.peer}] if pacs else [])
    del node.sections["node"]["workers"]
    node.configure(node=settings)
    return node


def warm_up_node(node: RunningNode, files: Sequence[Path]) -> None:
    """Have `node` process `files`, and wait until its workers have finished starting."""
    send_files(files, node.port)
    node.wait_until_processed()

    def get_cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in list_process_tree(node.process.pid))

    def is_idle() -> bool:
        start_seconds = get_cpu_seconds()
        time.sleep(_POLL_SECONDS)
        return get_cpu_seconds() - start_seconds < _POLL_SECONDS / 8

    wait_until(is_idle)


def list_process_tree(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def get_resident_megabytes(pid: int) -> float:
    """Sum the resident memory of a process tree. A shared library counts once for each process."""
    return sum(process.memory_info().rss for process in list_process_tree(pid)) / MEGABYTE


class PeakMemory:
    """Samples `get_resident_megabytes` during a `with` block, and keeps the maximum."""

    def __init__(self, pid: int) -> None:
        self.megabytes = 0.0
        self._pid = pid
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample_memory)

    def _sample_memory(self) -> None:
        while not self._done.wait(_POLL_SECONDS):
            with suppress(psutil.NoSuchProcess):
                self.megabytes = max(self.megabytes, get_resident_megabytes(self._pid))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
