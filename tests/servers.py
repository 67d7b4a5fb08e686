"""Real DICOM servers on free ports, for the node to talk to.

with StoreScp(tmp_path / "pacs") as pacs:
    ...  # configure a destination with pacs.peer
    report, presentation_state, summary_image = pacs.wait_for_instances(3)
"""

import io
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pydicom
import pytest

LOOPBACK = "127.0.0.1"
TIMEOUT_SECONDS = 120


def find_program(name):
    """Return the path of a system program, not pynetdicom's script of the same name. Skip the test if it is missing."""
    directories = [*os.get_exec_path(), "/usr/sbin"]
    search_path = os.pathsep.join(
        path for path in directories if Path(path).resolve() != Path(sys.executable).parent.resolve()
    )
    return shutil.which(name, path=search_path) or pytest.skip(f"{name} is not installed")


def find_free_port():
    """Return an unused port below the ephemeral range, so that it stays free while a server is stopped."""
    while True:
        port = 15000 + secrets.randbelow(15000)
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        return port


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `condition()` and return its first true value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout_seconds} s"
        time.sleep(0.05)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


class Server:
    """A server subprocess that keeps its port and its instances across restarts."""

    def __init__(self, directory, *, ae_title="PACS", port=None):
        self.directory = directory
        self.ae_title = ae_title
        self.port = port or find_free_port()
        self.process = None
        self.log_path = directory / "log.txt"
        directory.mkdir(parents=True, exist_ok=True)

    @property
    def peer(self):
        """The keys that name this server in a configuration."""
        return {"ae_title": self.ae_title, "host": LOOPBACK, "port": self.port}

    def start(self):
        command = [str(part) for part in self.build_command()]
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(lambda: self.process.poll() is not None or self.is_ready())
        assert self.process.poll() is None, self.log_path.read_text()
        return self

    def is_ready(self):
        return is_listening(self.port)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def count_instances(self):
        return len(self.list_files())

    def read_instances(self):
        return [pydicom.dcmread(file) for file in self.list_files()]

    def wait_for_instances(self, count):
        """Wait until at least `count` instances have arrived, and return all of them."""
        wait_until(lambda: self.count_instances() >= count)
        return self.read_instances()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class StoreScp(Server):
    """DCMTK's storescp, with any of its options. An instance sent twice is stored twice."""

    def __init__(self, directory, *options, **address):
        super().__init__(directory, **address)
        self.options = options
        for name in ("incoming", "received"):
            (directory / name).mkdir(exist_ok=True)

    def build_command(self):
        # A file is moved once complete, so that a test never reads a partial one.
        on_reception = ["--exec-on-reception", f"mv '#p/#f' '{self.directory / 'received'}'", "--exec-sync"]
        output = ["--unique-filenames", "--output-directory", self.directory / "incoming", *on_reception]
        return [find_program("storescp"), "--verbose", "--aetitle", self.ae_title, *output, *self.options, self.port]

    def list_files(self):
        """Return the received files in order of arrival."""
        return sorted((self.directory / "received").iterdir(), key=lambda file: (file.stat().st_mtime_ns, file.name))


class DcmQrScp(Server):
    """DCMTK's archive. `move_destinations` maps each C-MOVE destination's AE title to its port."""

    def __init__(self, directory, *options, move_destinations=None, **address):
        super().__init__(directory, **address)
        self.options = options
        self.move_destinations = move_destinations or {}
        self.storage = directory / "storage"
        self.storage.mkdir(exist_ok=True)

    def build_command(self):
        hosts = "".join(f"{title} = ({title}, {LOOPBACK}, {port})\n" for title, port in self.move_destinations.items())
        config = self.directory / "dcmqrscp.cfg"
        config.write_text(
            f"NetworkTCPPort = {self.port}\nMaxPDUSize = 131072\nMaxAssociations = 16\n"
            f"HostTable BEGIN\n{hosts}HostTable END\nVendorTable BEGIN\nVendorTable END\n"
            f"AETable BEGIN\n{self.ae_title} {self.storage} RW (500, 1024mb) ANY\nAETable END\n"
        )
        return [find_program("dcmqrscp"), "--config", config, *self.options]

    def list_files(self):
        return sorted(self.storage.glob("*.dcm"))

    def store(self, *datasets):
        paths = [self.storage / f"{dataset.SOPInstanceUID}.dcm" for dataset in datasets]
        for dataset, path in zip(datasets, paths, strict=True):
            dataset.save_as(path, enforce_file_format=True)
        subprocess.run([find_program("dcmqridx"), self.storage, *paths], check=True)


class Orthanc(Server):
    """Orthanc, open to any caller. `move_destinations` is as for DcmQrScp; `settings` are Orthanc's own."""

    def __init__(self, directory, *, move_destinations=None, settings=None, **address):
        super().__init__(directory, **address)
        self.http_port = find_free_port()
        self.settings = {
            "StorageDirectory": str(directory / "storage"),
            "IndexDirectory": str(directory / "storage"),
            "SyncStorageArea": False,
            "HttpPort": self.http_port,
            "HttpThreadsCount": 2,
            "RemoteAccessAllowed": False,
            "DicomAet": self.ae_title,
            "DicomPort": self.port,
            "DicomModalities": {title: [title, LOOPBACK, port] for title, port in (move_destinations or {}).items()},
            **{f"DicomAlwaysAllow{service}": True for service in ("Echo", "Store", "Find", "Get", "Move")},
            **(settings or {}),
        }

    def build_command(self):
        config = self.directory / "orthanc.json"
        config.write_text(json.dumps(self.settings))
        return [find_program("Orthanc"), config]

    def is_ready(self):
        return is_listening(self.http_port) and is_listening(self.port)

    def call_rest_api(self, path, body=None):
        """Send a GET request, or a POST if there is a `body`, and return the response body."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{LOOPBACK}:{self.http_port}{path}", body, timeout=TIMEOUT_SECONDS) as response:
            return response.read()

    def count_instances(self):
        return json.loads(self.call_rest_api("/statistics"))["CountInstances"]

    def list_files(self):
        instance_ids = json.loads(self.call_rest_api("/instances"))
        return [io.BytesIO(self.call_rest_api(f"/instances/{instance_id}/file")) for instance_id in instance_ids]

    def store(self, *datasets):
        for dataset in datasets:
            file = io.BytesIO()
            dataset.save_as(file, enforce_file_format=True)
            self.call_rest_api("/instances", file.getvalue())
