"""The service process: starts its components in order, and stops them in reverse."""

import gc
import logging
import os
import select
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Protocol

from node.background import BackgroundTask
from node.config import Config
from node.console import ConsoleServer
from node.delivery.notes import queue_rejection_notes
from node.delivery.outbox import Outbox
from node.dicom.rejections import RejectionLog
from node.dicom.scp.server import StorageScp
from node.errors import NodeError
from node.ingest.service import IngestService
from node.logs import configure_logging
from node.models.registry import open_verified_bundle
from node.processing.pool import WorkerPool, count_usable_cores
from node.processing.queue import ScanQueue
from node.processing.results import get_active_model
from node.processing.tasks import ModelSpec, warm_up
from node.storage.database import Database
from node.storage.directory import DataDirectory
from node.storage.retention import apply_retention, log_orphaned_files

log = logging.getLogger(__name__)

_MAX_DEFAULT_WORKERS = 4
_RETENTION_INTERVAL_SECONDS = 60
_POOL_CHECK_INTERVAL_SECONDS = 5


class _Component(Protocol):
    def start(self) -> None: ...

    def stop(self) -> None: ...


def run_service(config: Config) -> None:
    """Run the node until SIGTERM or SIGINT."""
    configure_logging()
    directory = DataDirectory(config.node.data_dir)
    directory.create()
    with ExitStack() as stack:
        stack.enter_context(directory.lock())
        wakeup_fifo = stack.enter_context(directory.open_wakeup_fifo())
        received_signals = _install_signal_handlers(wakeup_fifo)
        stack.callback(signal.set_wakeup_fd, -1)
        database = stack.enter_context(closing(Database.open(config, monitored=True)))
        model = _verify_active_model(config)
        log_orphaned_files(database)

        worker_count = config.node.workers or min(count_usable_cores(), _MAX_DEFAULT_WORKERS)
        workers = WorkerPool(worker_count, config.node.analysis_timeout_seconds, partial(warm_up, model))
        pool_monitor = BackgroundTask(
            "worker pool", workers.ensure_ready, interval_seconds=_POOL_CHECK_INTERVAL_SECONDS
        )
        notes = BackgroundTask("rejection notes", partial(queue_rejection_notes, config, database, workers.run))
        outbox = Outbox(config, database, on_sent=notes.wake)
        queue = ScanQueue(config, database, workers.run, worker_count, on_result=outbox.wake)
        ingest = IngestService(config, database, workers.run, on_queued=queue.wake)
        retention = BackgroundTask(
            "retention",
            partial(apply_retention, config.retention, database),
            interval_seconds=_RETENTION_INTERVAL_SECONDS,
        )
        # The port is bound now, so that an error there stops the node before anything is sent.
        rejections = RejectionLog()
        scp = stack.enter_context(StorageScp(config.node, ingest.store_instance, rejections))
        console = ConsoleServer(config, database, workers, rejections)

        stack.callback(workers.close)
        pool_monitor.start()
        stack.callback(pool_monitor.stop, 0)
        components: Sequence[_Component] = (console, outbox, queue, ingest.task, notes, retention, scp)
        for component in components:
            component.start()
            stack.callback(component.stop)
        # These objects live as long as the process, and a collection that traversed them would delay a store.
        gc.freeze()

        _log_startup(config, model)
        _forward_wakeups(wakeup_fifo, received_signals, (ingest.task.wake, queue.wake, notes.wake, outbox.wake))
        log.info("stopping")


def _install_signal_handlers(wakeup_fifo: int) -> list[int]:
    """Return a list to which SIGTERM and SIGINT append themselves. They also make `wakeup_fifo` readable."""
    received_signals: list[int] = []
    signal.set_wakeup_fd(wakeup_fifo, warn_on_full_buffer=False)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda number, _frame: received_signals.append(number))
    return received_signals


def _forward_wakeups(wakeup_fifo: int, received_signals: list[int], callbacks: Sequence[Callable[[], None]]) -> None:
    """Call `callbacks` whenever `wakeup_fifo` is written to, until a signal arrives."""
    while not received_signals:
        select.select([wakeup_fifo], [], [])
        os.read(wakeup_fifo, 65_536)
        for callback in callbacks:
            callback()


def _verify_active_model(config: Config) -> ModelSpec:
    model = get_active_model(config)
    try:
        open_verified_bundle(model.directory)
    except NodeError as error:
        raise NodeError(f"{error}; use `node models rollback` or `node models promote`") from error
    return model


def _log_startup(config: Config, model: ModelSpec) -> None:
    node = config.node
    address = f"{node.host}:{node.port}{' with TLS' if node.tls else ''}"
    log.info("%s is listening on %s, with model %s", node.ae_title, address, model.directory.name)
    if not node.allowed_callers:
        log.warning("node.allowed_callers is empty, so every sender will be refused")
    if not config.destinations:
        log.info("shadow mode: there is no destination, so nothing will be sent")
