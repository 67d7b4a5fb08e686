import os
import time
from datetime import timedelta

import pytest
from sqlalchemy import select

from node.config import MEGABYTE, Retention
from node.storage.database.base import utc_now
from node.storage.database.reviews import ReviewRow
from node.storage.database.scans import (
    DeliveryRow,
    DeliveryState,
    InstanceRow,
    ResultObjectRow,
    ResultRow,
    ScanRow,
    ScanState,
)
from node.storage.directory import OBJECTS, RESULTS, RETRIEVED, DataDirectory
from node.storage.retention import apply_retention, log_orphaned_files
from sr_templates.result import ObjectType

ALWAYS_LOW_ON_SPACE = Retention(min_free_megabytes=10**12)


@pytest.fixture
def add_scan(database):
    def add_scan(name, *, days, state=ScanState.ANALYSED, delivery=DeliveryState.SENT, reviewed=False):
        [instance_file], [report_file] = (
            database.directory.write_files(OBJECTS, [b"scan"]),
            database.directory.write_files(RESULTS, [b"report"]),
        )
        deliveries = [DeliveryRow(destination="pacs", state=delivery)]
        report = ResultObjectRow(
            type=ObjectType.SR, sop_class_uid="1", sop_instance_uid="2", file=report_file, deliveries=deliveries
        )
        scan = ScanRow(
            study_uid=name,
            state=state,
            changed_at=utc_now() - timedelta(days=days),
            instances=[InstanceRow(file=instance_file, caller="XELERIS")],
            results=[ResultRow(number=1, model_id="model", analysis={}, objects=[report])],
        )
        with database.write() as session:
            session.add(scan)
            session.flush()
            if reviewed:
                author = {"changed_by": "reader", "changed_at": utc_now(), "revision": 1}
                session.add(
                    ReviewRow(scan_id=scan.id, excluded=False, amended=False, superscan=False, marks=[], **author)
                )

    return add_scan


def list_remaining_scans(database):
    """Return their study UIDs, and check that exactly their files remain."""
    with database.read() as session:
        named = {*session.scalars(select(InstanceRow.file)), *session.scalars(select(ResultObjectRow.file))}
        assert {database.directory / name for name in named} == set(database.directory.path.glob("*/*.dcm"))
        return set(session.scalars(select(ScanRow.study_uid)))


def set_file_age(path, days):
    os.utime(path, (time.time() - days * 86_400,) * 2)


@pytest.mark.parametrize("policy", [Retention(days=30, min_free_megabytes=0), ALWAYS_LOW_ON_SPACE])
def test_apply_retention_keeps_new_unfinished_undelivered_reviewed_and_retracted_scans(database, add_scan, policy):
    add_scan("old", days=40)
    add_scan("new", days=0.5)
    add_scan("queued", days=40, state=ScanState.QUEUED)
    add_scan("undelivered", days=40, delivery=DeliveryState.PENDING)
    add_scan("reviewed", days=40, reviewed=True)
    add_scan("retracted", days=40, state=ScanState.RETRACTED)
    apply_retention(policy, database)
    assert list_remaining_scans(database) == {"new", "queued", "undelivered", "reviewed", "retracted"}


def test_apply_retention_has_no_age_limit_by_default(database, add_scan):
    add_scan("old", days=4000)
    apply_retention(Retention(min_free_megabytes=0), database)
    assert list_remaining_scans(database) == {"old"}


def test_apply_retention_frees_only_the_needed_space_starting_with_cached_and_skipped(database, add_scan, monkeypatch):
    add_scan("prior", days=400)
    add_scan("skipped", days=2, state=ScanState.SKIPPED)
    (study := database.directory / RETRIEVED / "study").mkdir(parents=True)
    set_file_age(study, 2)
    monkeypatch.setattr(
        DataDirectory, "get_free_bytes", lambda self: (3 - len(list((self / OBJECTS).iterdir()))) * MEGABYTE
    )
    apply_retention(Retention(min_free_megabytes=2), database)
    assert list_remaining_scans(database) == {"prior"}
    assert not study.exists()


def test_orphaned_files_are_logged_and_never_removed(database, add_scan, caplog):
    add_scan("scan", days=400)
    [orphan] = database.directory.write_files(OBJECTS, [b"an instance of another database"])
    set_file_age(database.directory / orphan, 400)
    log_orphaned_files(database)
    apply_retention(ALWAYS_LOW_ON_SPACE, database)
    assert "does not name 1 of the 3 files" in caplog.text
    assert list(database.directory.path.glob("*/*.dcm")) == [database.directory / orphan]
