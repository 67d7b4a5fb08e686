"""The work directory, the lock and the CPU priority of a training run."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from node.errors import NodeError
from training.data.cases import Case, TrainingError
from training.progress import ProgressReporter


def configure_training_process() -> None:
    """Lower this process's priority and leave one core free, for a node on the same machine."""
    if not all(map(find_spec, ("torch", "ultralytics", "sklearn"))):
        raise NodeError("training needs the train extra: pip install '.[train]'")
    os.nice(19)
    from training.recipes.trainer import limit_threads

    limit_threads()


@contextmanager
def open_work_directory(data_directory: Path, *run_identity: object) -> Iterator[Path]:
    """Lock and yield the directory of the run that `run_identity` names, and remove those of other runs.

    The directory is kept only if the run is interrupted, so that the same command can resume it.
    """
    parent = data_directory / "training"
    parent.mkdir(mode=0o700, exist_ok=True)
    with (data_directory / "training.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NodeError(f"another training run is using {data_directory}") from None
        directory = parent / hashlib.sha256(repr(run_identity).encode()).hexdigest()[:16]
        for other in set(parent.iterdir()) - {directory}:
            shutil.rmtree(other)
        directory.mkdir(exist_ok=True)
        try:
            yield directory
        except TrainingError:
            shutil.rmtree(directory)
            raise
        shutil.rmtree(directory)


def select_run_cases(directory: Path, cases: Sequence[Case], reporter: ProgressReporter) -> list[Case]:
    """Return the cases that an interrupted run in `directory` began with, or else start a run with all of `cases`.

    Each attempt retrieves more from the archive, which would otherwise prevent resuming. If one of the original cases
    is gone or has changed, what was learned from it is invalid, and the run restarts.
    """
    record_path, keys = directory / "cases.txt", {case.cache_key for case in cases}
    original_keys = set(record_path.read_text().split()) if record_path.exists() else set()
    if not original_keys or not original_keys <= keys:
        shutil.rmtree(directory)
        directory.mkdir()
        record_path.write_text("\n".join(keys))
        return list(cases)
    reporter.show_message("Resuming the interrupted run.")
    if later_keys := keys - original_keys:
        reporter.omissions.append(f"Left out {len(later_keys)} scans that came after the interrupted run began.")
    return [case for case in cases if case.cache_key in original_keys]
