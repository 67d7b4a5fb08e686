"""The pool of worker processes. A task that crashes or hangs its process fails alone."""

import logging
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Protocol, Self, TypeVar

from pebble import ProcessExpired, ProcessPool

from node.errors import NodeError
from node.logs import configure_logging, describe_error

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Value = TypeVar("Value")

_START_TIMEOUT_SECONDS = 120
_TASKS_AHEAD_PER_WORKER = 4
"""Keeps the workers of `map` busy, and bounds its memory."""
_WORKER_NICENESS = 5
"""A sender waits for the service's response, so the service has priority over analysis."""
_SINGLE_THREAD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}


class WorkerError(NodeError):
    """The task crashed its worker or exceeded the timeout."""


class WorkerUnavailableError(NodeError):
    """The task was not completed, through no fault of its own."""


class TaskRunner(Protocol):
    """Calls a module-level function: `WorkerPool.run` in a worker, or `operator.call` in this process."""

    def __call__(self, function: Callable[..., Value], /, *arguments: Any) -> Value: ...


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerPool:
    """`size` processes that each run one task at a time, and call `warm_up` when they start."""

    def __init__(self, size: int, timeout_seconds: float, warm_up: Callable[[], None] | None = None) -> None:
        self.size = size
        self._timeout_seconds = timeout_seconds
        self._warm_up = warm_up
        self._lock = threading.Lock()
        self._pool: ProcessPool | None = None
        self._futures: set[Future[Any]] = set()
        self._has_responded = self._is_closed = False

    @property
    def is_ready(self) -> bool:
        """Whether the pool is running and a worker has completed a task."""
        return self._has_responded and self._pool is not None and self._pool.active

    def ensure_ready(self) -> None:
        """Start the workers unless they are running, and wait for the first."""
        if not self.is_ready:
            self.run(os.getpid)

    def run(self, function: Callable[..., Value], /, *arguments: Any) -> Value:
        """Call `function` in a worker. Raise what it raises, `WorkerError` or `WorkerUnavailableError`."""
        for _attempt in range(2):
            future = self._submit(function, arguments)
            try:
                value: Value = future.result(_START_TIMEOUT_SECONDS + 2 * self._timeout_seconds)
            except ProcessExpired as error:
                # A shutdown may send SIGTERM to every process, and Pebble's workers then exit with that number.
                if error.exitcode != signal.SIGTERM:
                    raise WorkerError(f"the analysis crashed (exit status {error.exitcode})") from None
            except BrokenProcessPool:
                # Pebble gives up when an idle worker dies. The next attempt replaces the pool.
                continue
            except (TimeoutError, CancelledError):
                if future.cancel():
                    break
                raise WorkerError(f"the analysis took longer than {self._timeout_seconds:g} s") from None
            else:
                self._has_responded = True
                return value
            finally:
                self._futures.discard(future)
        raise WorkerUnavailableError("no analysis worker is available")

    def map(self, function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
        """Yield `function(item)` in order. `function` runs on a thread, and passes its heavy work to `run`."""
        threads = ThreadPoolExecutor(self.size)
        try:
            pending: deque[Future[Value]] = deque()
            for item in items:
                pending.append(threads.submit(function, item))
                if len(pending) >= _TASKS_AHEAD_PER_WORKER * self.size:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        """Terminate the workers. Unfinished and later tasks raise `WorkerUnavailableError`."""
        with self._lock:
            self._is_closed = True
            self._terminate_pool()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Future[Any]:
        with self._lock:
            if self._is_closed:
                raise WorkerUnavailableError("the analysis workers have been stopped")
            if not (self._pool and self._pool.active):
                self._terminate_pool()
                # The workers inherit the environment, which these libraries read when they are imported.
                os.environ.update(_SINGLE_THREAD_ENVIRONMENT)
                # A forked child would inherit the locks and sockets of the service's threads.
                context = multiprocessing.get_context("spawn")
                self._pool = ProcessPool(self.size, 0, _initialize_worker, (self._warm_up,), context)
            future = self._pool.schedule(_run_task, (function, arguments), timeout=self._timeout_seconds)
            self._futures.add(future)
            return future

    def _terminate_pool(self) -> None:
        if self._pool:
            self._pool.stop()  # type: ignore[no-untyped-call]
            self._pool.join()
        self._pool, self._has_responded = None, False
        for future in list(self._futures):
            future.cancel()


def _initialize_worker(warm_up: Callable[[], None] | None) -> None:
    configure_logging()
    os.nice(_WORKER_NICENESS)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if warm_up:
        try:
            warm_up()
        except Exception as error:
            # The worker still takes tasks, so that each scan fails with the cause and none waits indefinitely.
            log.error("a worker could not run the active model: %s", describe_error(error))
        log.info("a worker is ready")


def _exit_with_parent() -> None:
    """End a hung task whose timeout nobody enforces because the parent process was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _run_task(function: Callable[..., Value], arguments: tuple[Any, ...]) -> Value:
    try:
        return function(*arguments)
    except (OSError, NodeError):
        raise
    except Exception:
        # The caller's log would lack this traceback.
        log.exception("a task failed in a worker")
        raise
