"""The installation's identity in its results: a Device Observer UID, stored in the data directory."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from uuid import uuid4

DEVICE_UID_FILE = "device.uid"


def load_device_uid(data_directory: Path) -> str:
    """Return the UID stored in `data_directory`, generating it on first use."""
    path = data_directory / DEVICE_UID_FILE
    if not path.exists():
        # A hard link publishes the complete file, and fails if another process has published its own.
        with NamedTemporaryFile("w", dir=data_directory) as file, suppress(FileExistsError):
            print(f"2.25.{uuid4().int}", file=file, flush=True)
            os.fsync(file.fileno())
            path.hardlink_to(file.name)
    return path.read_text().strip()
