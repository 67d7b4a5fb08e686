"""A real node under crashes, signals, outages and a full disk."""

import contextlib
import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

import psutil
import pytest

from node.storage.database.scans import ScanRow, ScanState
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import make_phantom
from tests.faulty_peers import HANG, FaultyPacs
from tests.running_node import RunningNode
from tests.servers import StoreScp, find_program, wait_until


@pytest.fixture
def pacs(tmp_path):
    with StoreScp(tmp_path / "pacs") as pacs:
        yield pacs


def make_node(pacs, tmp_path, **sections):
    return RunningNode(tmp_path / "node", destinations=[{"name": "pacs", **pacs.peer}], **sections)


def count_objects_by_study(pacs):
    return Counter(item.StudyInstanceUID for item in pacs.read_instances())


@contextlib.contextmanager
def block_analysis(node):
    """Block a worker on a scan whose file is temporarily a FIFO, and yield that scan's dataset."""
    source = make_view_datasets(make_phantom())[0]
    node.send(source)
    [scan] = node.wait_until_assigned(source)
    file = node.database.directory / scan.instances[0].file
    moved_file = file.rename(node.directory / "aside")
    os.mkfifo(file)
    with node.database.write() as session:
        session.get_one(ScanRow, scan.id).enqueue()
    node.database.directory.wake_service()

    def open_fifo():
        with contextlib.suppress(OSError):
            return os.open(file, os.O_WRONLY | os.O_NONBLOCK)

    with os.fdopen(wait_until(open_fifo), "wb"):
        moved_file.replace(file)
        yield source


def test_worker_crash_or_timeout_fails_one_scan_and_retry_recovers_it(pacs, tmp_path):
    with make_node(pacs, tmp_path, node={"analysis_timeout_seconds": 15}) as node:
        with block_analysis(node) as crashed:
            node.list_workers()[0].kill()
        with block_analysis(node) as hung:
            node.send(unaffected := make_nm_dataset(make_phantom()))
            scans = node.wait_until_delivered()
        assert [(scan.state, scan.reason) for scan in scans] == [
            (ScanState.FAILED, "the analysis crashed (exit status -9)"),
            (ScanState.FAILED, "the analysis took longer than 15 s"),
            (ScanState.ANALYSED, None),
        ]
        node.run_command("retry", check=True)
        assert {scan.state for scan in node.wait_until_delivered()} == {ScanState.ANALYSED}
        pacs.wait_for_instances(11)
    assert count_objects_by_study(pacs) == {
        crashed.StudyInstanceUID: 4,
        hung.StudyInstanceUID: 4,
        unaffected.StudyInstanceUID: 3,
    }


def test_worker_crash_does_not_affect_a_concurrent_analysis(pacs, tmp_path):
    with make_node(pacs, tmp_path, node={"workers": 2, "analysis_timeout_seconds": 600}) as node:
        with block_analysis(node):
            [crashing] = wait_until(lambda: find_blocked_workers(node))
            node.send(make_nm_dataset(make_phantom()))
            crashing.kill()
        assert [(scan.state, scan.reason) for scan in node.wait_until_processed()] == [
            (ScanState.FAILED, "the analysis crashed (exit status -9)"),
            (ScanState.ANALYSED, None),
        ]
        wait_until(lambda: len(node.list_workers()) == 2)


def find_blocked_workers(node):
    """Return the workers that have an instance's file open that was replaced by a FIFO."""
    directory = str(node.database.directory / "objects")
    with contextlib.suppress(OSError):
        descriptors = {worker: Path(f"/proc/{worker.pid}/fd").iterdir() for worker in node.list_workers()}
        return [
            worker for worker, paths in descriptors.items() if any(directory in str(path.readlink()) for path in paths)
        ]


def test_new_scan_passes_a_blocked_one_and_sigterm_leaves_that_queued(pacs, tmp_path):
    with make_node(pacs, tmp_path, node={"workers": 2, "analysis_timeout_seconds": 600}) as node:
        wait_until(lambda: "ready" in node.log)
        with block_analysis(node):
            node.send(make_nm_dataset(make_phantom()))
            pacs.wait_for_instances(3)
            workers = node.list_workers()
            assert len(workers) == 2
            assert node.stop() == 0
        assert not any(worker.is_running() for worker in workers)
        assert [scan.state for scan in node.get_scans()] == [ScanState.QUEUED, ScanState.ANALYSED]
        assert "ERROR" not in node.log


def test_acknowledged_scans_are_reported_once_after_sigkill_with_the_pacs_down(pacs, tmp_path):
    """benchmarks/kills.py does this 100 times, at random moments."""
    pacs.stop()
    sources = [make_nm_dataset(make_phantom(seed=seed)) for seed in range(6)]
    with make_node(pacs, tmp_path) as node:
        node.send(*sources[:2])
        node.stop(signal.SIGKILL)
        node.start().send(*sources[1:])
        wait_until(lambda: any(scan.results for scan in node.get_scans()))
        [worker] = node.list_workers()
        node.stop(signal.SIGKILL)
        wait_until(lambda: has_exited(worker))
        node.start()
        pacs.start()
        node.wait_until_delivered()
        pacs.wait_for_instances(3 * len(sources))
    assert count_objects_by_study(pacs) == {source.StudyInstanceUID: 3 for source in sources}


@pytest.mark.parametrize("after_an_outage", [False, True])
def test_retract_lists_an_object_whose_transfer_sigkill_interrupted(after_an_outage, tmp_path):
    pacs = FaultyPacs(lambda dataset: HANG)
    node = make_node(pacs, tmp_path)

    def list_scans_with_failed_deliveries():
        return [
            scan for scan in node.get_scans() if scan.deliveries and all(item.last_error for item in scan.deliveries)
        ]

    with node:
        if after_an_outage:
            node.send(make_nm_dataset(make_phantom()))
            wait_until(list_scans_with_failed_deliveries)
        with pacs.serve():
            if not after_an_outage:
                node.send(make_nm_dataset(make_phantom()))
            [interrupted_uid] = wait_until(lambda: pacs.received_uids)
            node.stop(signal.SIGKILL)
        node.start()
        [scan] = wait_until(list_scans_with_failed_deliveries)
        assert interrupted_uid in node.run_command("retract", scan.id, check=True).stdout


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_full_disk_refuses_the_store_and_the_node_recovers(pacs, tmp_path):
    """The data directory is a small file system that only the node's process sees."""
    private = [find_program("unshare"), "--user", "--map-root-user", "--mount"]
    (data := tmp_path / "data").mkdir()
    mount = ["sh", "-c", 'mount -t tmpfs -o size=64m tmpfs "$0" && exec "$@"', data]
    if subprocess.run([*private, *mount, "true"]).returncode:
        pytest.skip("no file system can be mounted here")
    accepted, refused = make_nm_dataset(make_phantom()), make_nm_dataset(make_phantom())
    with make_node(pacs, tmp_path, prefix=[*private, *mount], node={"data_dir": data}) as node:
        [worker] = wait_until(node.list_workers)
        worker.suspend()
        node.send(accepted)
        filler = Path(f"/proc/{node.process.pid}/root{data}/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(64 * 2**20))
        worker.resume()
        assert "Refused: OutOfResources" in node.run_storescu(refused).stderr
        wait_until(lambda: "tries again" in node.log)
        filler.unlink()
        node.send(refused)
        pacs.wait_for_instances(6)
    assert count_objects_by_study(pacs) == {accepted.StudyInstanceUID: 3, refused.StudyInstanceUID: 3}


def test_destination_added_after_shadow_mode_gets_no_backlog(pacs, tmp_path):
    old, new = make_nm_dataset(make_phantom()), make_nm_dataset(make_phantom())
    with RunningNode(tmp_path / "node", model={"threshold": 0.999999}) as node:
        node.send(old)
        [scan] = node.wait_until_processed()
        assert (scan.state, scan.suspicious) == (ScanState.ANALYSED, False)
        assert scan.results[0].analysis["threshold"] == 0.999999
        assert node.stop(signal.SIGINT) == 0
        node.configure(destinations=[{"name": "pacs", **pacs.peer}])
        node.start().send(new)
        node.wait_until_delivered()
        pacs.wait_for_instances(3)
    assert count_objects_by_study(pacs) == {new.StudyInstanceUID: 3}
