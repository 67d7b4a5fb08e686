"""A thread that runs a function whenever there may be work for it."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

log = logging.getLogger(__name__)

_MIN_RETRY_SECONDS = 2
_MAX_RETRY_SECONDS = 30


class BackgroundTask:
    """Calls `step` at the start, when woken, and after the seconds that it returns, or else `interval_seconds`."""

    def __init__(self, name: str, step: Callable[[], float | None], *, interval_seconds: float | None = None) -> None:
        self._step = step
        self._interval_seconds = interval_seconds
        self._wakeup = threading.Event()
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=name, daemon=True)

    @property
    def is_stopping(self) -> bool:
        return self._stop_requested.is_set()

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wakeup.set()

    def stop(self, timeout_seconds: float = 5) -> None:
        """Wait up to `timeout_seconds` for the running step. Interrupted work remains in the database."""
        self._stop_requested.set()
        self._wakeup.set()
        if self._thread.is_alive():
            self._thread.join(timeout_seconds)

    def _run_loop(self) -> None:
        retry_seconds = _MIN_RETRY_SECONDS
        while True:
            self._wakeup.clear()
            if self.is_stopping:
                return
            try:
                delay_seconds = self._step()
            except Exception:
                # Usually a full disk, or an unreachable database server.
                if not self.is_stopping:
                    log.exception("%s failed, and tries again in %d s", self._thread.name, retry_seconds)
                self._stop_requested.wait(retry_seconds)
                retry_seconds = min(2 * retry_seconds, _MAX_RETRY_SECONDS)
            else:
                retry_seconds = _MIN_RETRY_SECONDS
                self._wakeup.wait(self._interval_seconds if delay_seconds is None else delay_seconds)


def stop_tasks(tasks: Iterable[BackgroundTask], timeout_seconds: float) -> None:
    """Stop all `tasks` at once, and wait up to `timeout_seconds` in total for their running steps."""
    tasks, deadline = list(tasks), time.monotonic() + timeout_seconds
    for task in tasks:
        task.stop(0)
    for task in tasks:
        task.stop(deadline - time.monotonic())
