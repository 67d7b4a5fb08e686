"""The data directory: durable private files, the service's lock and its wake-up FIFO."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from node.errors import NodeError

OBJECTS, RESULTS, RETRIEVED = "objects", "results", "retrieved"
"""The subdirectories for received instances, result objects, and the cache of the archive's studies."""
_WAKEUP_FIFO = "wake"


@dataclass(frozen=True)
class DataDirectory:
    """`directory / name` is the path of a file that the database names."""

    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def create(self) -> None:
        """Create the directory if it is absent, and set a umask that makes this process's new files private."""
        os.umask(0o077)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # A directory that has other content, or another owner, keeps its mode.
            if not any(self.path.iterdir()):
                with contextlib.suppress(PermissionError):
                    self.path.chmod(0o700)
            for subdirectory in (OBJECTS, RESULTS):
                (self / subdirectory).mkdir(exist_ok=True)
        except OSError as error:
            raise NodeError(f"node.data_dir: cannot use {self.path}: {error.strerror}") from error

    def write_files(self, subdirectory: str, *contents: Iterable[bytes]) -> list[str]:
        """Write each of `contents` durably under a random name, all or none, and return the relative names."""
        names = [f"{subdirectory}/{secrets.token_hex(16)}.dcm" for _ in contents]
        try:
            for name, chunks in zip(names, contents, strict=True):
                with (self / name).open("xb") as file:
                    file.writelines(chunks)
            # Syncing after all the writes lets one commit of the file system's journal cover them.
            for name in (*names, subdirectory):
                sync_path(self / name)
        except BaseException:
            self.remove_files(names)
            raise
        return names

    def remove_files(self, names: Iterable[str]) -> None:
        for name in names:
            (self / name).unlink(missing_ok=True)

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    @contextlib.contextmanager
    def lock(self, refusal: str = "another node is already running on") -> Iterator[None]:
        """Hold the service's exclusive lock, which the kernel releases however the process ends."""
        with (self / "serve.lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise NodeError(f"{refusal} {self.path}") from None
            yield

    @contextlib.contextmanager
    def open_wakeup_fifo(self) -> Iterator[int]:
        """Yield a file descriptor that becomes readable when any process calls `wake_service`."""
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self / _WAKEUP_FIFO)
        # Without a writer of its own, the FIFO would report end-of-file continuously.
        descriptor = os.open(self / _WAKEUP_FIFO, os.O_RDWR | os.O_NONBLOCK)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def wake_service(self) -> bool:
        """Make the service check the database for new work, and return whether a service is running."""
        try:
            descriptor = os.open(self / _WAKEUP_FIFO, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(descriptor, b"\n")
        os.close(descriptor)
        return True


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
