"""The analysis queue: takes each queued scan through the archive query and a worker to its result."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from sqlalchemy import ColumnElement, select, true, update

from node.archive.priors import store_archive_prior
from node.background import BackgroundTask, stop_tasks
from node.config import Config
from node.dicom.scu.association import AssociationError
from node.errors import NodeError
from node.logs import describe_error
from node.processing.pool import TaskRunner, WorkerError
from node.processing.priors import AWAITS_PRIOR, select_prior
from node.processing.results import ResultPlan, finish_scan, plan_next_result
from node.processing.tasks import StoredResult, process_and_store_job
from node.storage.database import Database
from node.storage.database.scans import ArchiveState, ScanRow, ScanState
from pipeline.analysis import RefusalError, Status, make_refusal

log = logging.getLogger(__name__)

_ARCHIVE_THREAD_COUNT = 4
_STOP_TIMEOUT_SECONDS = 3
_AWAITS_ARCHIVE = ScanRow.archive_state == ArchiveState.REQUESTED


class ScanQueue:
    """Keeps `worker_count` analyses running. Archive queries have threads of their own, and occupy no worker."""

    def __init__(
        self, config: Config, database: Database, run: TaskRunner, worker_count: int, on_result: Callable[[], None]
    ) -> None:
        self._config = config
        self._database = database
        self._run = run
        self._on_result = on_result
        self._uses_archive = bool(config.archive and config.archive.priors)
        self._lock = threading.Lock()
        self._claimed_ids: set[int] = set()
        self._analysis_orders, self._archive_orders = _alternate_orders(), _alternate_orders()
        self._tasks = [BackgroundTask("analysis", self.process_next) for _ in range(worker_count)]
        if self._uses_archive:
            self._tasks += [
                BackgroundTask("archive query", self.fetch_next_prior) for _ in range(_ARCHIVE_THREAD_COUNT)
            ]

    def start(self) -> None:
        for task in self._tasks:
            task.start()

    def wake(self) -> None:
        for task in self._tasks:
            task.wake()

    def stop(self) -> None:
        """Wait briefly for running analyses. The scans of those that do not finish stay queued."""
        stop_tasks(self._tasks, _STOP_TIMEOUT_SECONDS)

    def process_next(self) -> float | None:
        """Process one scan and return 0, or return None if none is ready. The scan stays queued if this raises."""
        with self._claim_scan(~_AWAITS_ARCHIVE if self._uses_archive else true(), self._analysis_orders) as scan_id:
            if not scan_id:
                return None
            with self._database.read() as session:
                scan = session.get_one(ScanRow, scan_id)
                plan = plan_next_result(session, self._config, scan)
            if self._uses_archive and not plan.prior and scan.archive_state is ArchiveState.NOT_REQUESTED:
                self._set_archive_state(ScanRow.id == scan_id, ArchiveState.REQUESTED)
            else:
                self._commit_result(scan_id, plan, self._run_job(plan, scan.study_uid))
        # Other threads may have passed over this scan, or a later one that awaited it.
        self.wake()
        return 0

    def fetch_next_prior(self) -> float | None:
        """Ask the archive for one scan's prior and return 0, or return None if no scan awaits that."""
        with self._claim_scan(_AWAITS_ARCHIVE, self._archive_orders) as scan_id:
            if not scan_id:
                return None
            answered, state = ScanRow.id == scan_id, ArchiveState.ANSWERED
            try:
                store_archive_prior(self._config, self._database, scan_id)
            except Exception as error:
                log.warning("scan %d: no prior from the archive: %s", scan_id, describe_error(error))
                state = ArchiveState.FAILED
                if isinstance(error, AssociationError):
                    # The scans that have waited for this timeout do not each wait for one of their own.
                    with self._lock:
                        answered |= _AWAITS_ARCHIVE & ScanRow.id.not_in(list(self._claimed_ids))
            self._set_archive_state(answered, state)
        self.wake()
        return 0

    @contextmanager
    def _claim_scan(
        self, condition: ColumnElement[bool], orders: Iterator[ColumnElement[datetime]]
    ) -> Iterator[int | None]:
        """Yield the ID of the next queued scan that meets `condition`, which no other thread gets meanwhile."""
        with self._lock, self._database.read() as session:
            queued = select(ScanRow.id, ScanRow.patient_id, AWAITS_PRIOR).order_by(next(orders)).limit(1)
            queued = queued.where(ScanRow.state == ScanState.QUEUED, ScanRow.id.not_in(self._claimed_ids), condition)
            scan_id, patient_id, awaits_prior = session.execute(queued).first() or (None, None, False)
            if awaits_prior:
                # Its prior takes its position in the queue.
                ready = queued.where(~AWAITS_PRIOR)
                scan_id = session.scalar(ready.where(ScanRow.patient_id == patient_id)) or session.scalar(ready)
            claimed_ids = {scan_id} if scan_id else set()
            self._claimed_ids |= claimed_ids
        try:
            yield scan_id
        finally:
            with self._lock:
                self._claimed_ids -= claimed_ids

    def _set_archive_state(self, condition: ColumnElement[bool], state: ArchiveState) -> None:
        with self._database.write() as session:
            session.execute(update(ScanRow).where(condition).values(archive_state=state))

    def _run_job(self, plan: ResultPlan, study_uid: str) -> StoredResult:
        """Return the result of `plan`, which is a failure if the job crashes its worker."""
        try:
            return self._run(process_and_store_job, self._database.directory, plan.job)
        except WorkerError as error:
            failure = RefusalError(Status.FAILED, str(error))
        except (OSError, NodeError):
            raise
        except Exception as error:
            failure = RefusalError(Status.FAILED, f"the analysis failed with {describe_error(error)}")
        try:
            return self._run(process_and_store_job, self._database.directory, plan.job, failure)
        except WorkerError:
            return StoredResult(make_refusal(study_uid, failure, plan.job.model_id))

    def _commit_result(self, scan_id: int, plan: ResultPlan, stored: StoredResult) -> None:
        """Record `stored`, unless an input of the scan has changed since `plan` was made."""
        is_recorded, outcome = False, "changed during its analysis"
        with self._database.write_with_files(stored.files) as session:
            unchanged = select(ScanRow).filter_by(id=scan_id, state=ScanState.QUEUED, input_version=plan.input_version)
            scan = session.scalar(unchanged.where(~AWAITS_PRIOR))
            if scan and select_prior(session, scan)[0] == plan.prior:
                is_recorded = finish_scan(session, self._config, scan, plan, stored)
                outcome = ": ".join(filter(None, [scan.state, scan.reason]))
        if is_recorded:
            self._on_result()
        else:
            self._database.directory.remove_files(stored.files)
        log.info("scan %d: %s", scan_id, outcome)


def _alternate_orders() -> Iterator[ColumnElement[datetime]]:
    """Alternate newest and oldest first, so that a live scan passes a bulk import and no old scan starves."""
    return itertools.cycle([ScanRow.received_at.desc(), ScanRow.received_at.asc()])
