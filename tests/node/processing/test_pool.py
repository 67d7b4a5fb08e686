import os
import signal

import psutil
import pytest

from node.processing.pool import WorkerError, WorkerPool, WorkerUnavailableError
from tests.servers import TIMEOUT_SECONDS, wait_until


def test_run_survives_crashed_and_killed_workers():
    with WorkerPool(1, TIMEOUT_SECONDS) as pool:
        with pytest.raises(WorkerError, match=r"crashed \(exit status 1\)"):
            pool.run(os._exit, 1)
        idle_worker = psutil.Process(pool.run(os.getpid))
        idle_worker.send_signal(signal.SIGKILL)
        wait_until(lambda: not pool.is_ready)
        assert list(pool.map(lambda number: pool.run(abs, number), range(0, -20, -1))) == list(range(20))
        assert pool.is_ready
    with pytest.raises(WorkerUnavailableError):
        pool.run(os.getpid)


def test_run_times_out_a_hung_task():
    with WorkerPool(1, 0.2) as pool, pytest.raises(WorkerError, match=r"longer than 0\.2 s"):
        pool.run(signal.pause)
