"""A real `node serve` process, with its own data directory and free ports.

with RunningNode(tmp_path, destinations=[{"name": "pacs", **pacs.peer}], node={"pair_wait_seconds": 0}) as node:
    node.send(dataset)
    [scan] = node.wait_until_processed()
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from sqlalchemy import select
from sqlalchemy.orm import selectinload

from node.config import Config
from node.storage.database import Database
from node.storage.database.scans import (
    UNFINISHED_STATES,
    DeliveryRow,
    DeliveryState,
    ResultObjectRow,
    ResultRow,
    ScanRow,
)
from node.storage.overview import count_scans_by_state, count_unassigned_instances
from tests.servers import LOOPBACK, TIMEOUT_SECONDS, find_free_port, find_program, is_listening, wait_until

NODE_COMMAND = [sys.executable, "-m", "node"]


def format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {format_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_toml, value)) + "]"
    return json.dumps(value, default=str)


class RunningNode:
    """Keyword arguments are the sections of its configuration. `prefix` is a command that it runs under."""

    def __init__(self, directory, *, environment=None, prefix=(), **sections):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.port, self.web_port = find_free_port(), find_free_port()
        self.config_path = directory / "config.toml"
        self.log_path = directory / "node.log"
        self.environment = environment
        self.prefix = prefix
        self.process = None
        self._database = None
        self.sections = {
            "node": {"port": self.port, "allowed_callers": ["XELERIS", "PACS"], "workers": 1},
            "web": {"port": self.web_port},
        }
        self.configure(**sections)

    def configure(self, **sections):
        """Update configuration keys, which take effect at the next start."""
        for name, value in sections.items():
            self.sections[name] = self.sections.get(name, {}) | value if isinstance(value, dict) else value
        self.config_path.write_text(
            "".join(f"{name} = {format_toml(value)}\n" for name, value in self.sections.items())
        )
        self.config = Config.load(self.config_path)

    @property
    def database(self):
        self._database = self._database or Database.open(self.config)
        return self._database

    @property
    def log(self):
        return self.log_path.read_text()

    def start(self):
        command = [*self.prefix, *NODE_COMMAND, "serve", "--config", self.config_path]
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.environment)
        wait_until(lambda: self.process.poll() is not None or is_listening(self.port))
        assert self.process.poll() is None, self.log
        return self

    def stop(self, signal_number=signal.SIGTERM):
        """Signal the process and return its exit status."""
        self.process.send_signal(signal_number)
        try:
            return self.process.wait(TIMEOUT_SECONDS)
        finally:
            self.process.kill()

    def list_workers(self):
        children = psutil.Process(self.process.pid).children()
        # The other child is the resource tracker of multiprocessing.
        with contextlib.suppress(psutil.NoSuchProcess):
            return [child for child in children if "--multiprocessing-fork" in child.cmdline()]
        return []

    def run_storescu(self, *datasets, caller="XELERIS", options=()):
        """Send datasets or files on one association with DCMTK's storescu, and return the completed process."""
        with tempfile.TemporaryDirectory(dir=self.directory) as name:
            files = [
                item if isinstance(item, os.PathLike) else Path(name) / f"{index}"
                for index, item in enumerate(datasets)
            ]
            for dataset, file in zip(datasets, files, strict=True):
                if dataset is not file:
                    dataset.save_as(file, enforce_file_format=True)
            titles = ["--aetitle", caller, "--call", self.config.node.ae_title]
            command = [
                find_program("storescu"),
                "--verbose",
                "--required",
                *titles,
                *options,
                LOOPBACK,
                str(self.port),
                *files,
            ]
            return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS)

    def send(self, *datasets, **options):
        process = self.run_storescu(*datasets, **options)
        assert (process.stdout + process.stderr).count("Response (Success)") == len(datasets), process.stderr + self.log

    def run_command(self, *arguments, **options):
        """Run `node ARGUMENTS --config ...` and return the completed process."""
        command = [*NODE_COMMAND, *map(str, arguments), "--config", self.config_path]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)

    def get_scans(self, *datasets):
        """Load all scans, or those of the studies of `datasets`, with their instances, results and deliveries."""
        deliveries = (
            selectinload(ScanRow.results).selectinload(ResultRow.objects).selectinload(ResultObjectRow.deliveries)
        )
        query = select(ScanRow).options(selectinload(ScanRow.instances), deliveries).order_by(ScanRow.id)
        if datasets:
            query = query.where(ScanRow.study_uid.in_(str(dataset.StudyInstanceUID) for dataset in datasets))
        with self.database.read() as session:
            return session.scalars(query).all()

    def wait_until_assigned(self, *datasets):
        """Wait until every acknowledged instance belongs to a scan, and return the scans."""
        self._wait_for_database(lambda session: not count_unassigned_instances(session))
        return self.get_scans(*datasets)

    def wait_until_processed(self, *datasets):
        """Wait until no scan is waiting or queued, and return the scans."""
        self._wait_for_database(
            lambda session: (
                not count_unassigned_instances(session)
                and not any(map(count_scans_by_state(session).get, UNFINISHED_STATES))
            )
        )
        return self.get_scans(*datasets)

    def wait_until_delivered(self, *datasets):
        """Wait until every scan is processed and the outbox is empty, and return the scans."""
        self.wait_until_processed()
        self._wait_for_database(
            lambda session: not session.scalar(select(DeliveryRow.id).filter_by(state=DeliveryState.PENDING))
        )
        return self.get_scans(*datasets)

    def _wait_for_database(self, condition):
        def check_condition():
            assert self.process.poll() is None, self.log
            with self.database.read() as session:
                return condition(session)

        wait_until(check_condition)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        if self._database:
            self._database.close()
