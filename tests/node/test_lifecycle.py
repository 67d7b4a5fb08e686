"""The invariants of the result lifecycle, under generated sequences of events.

1. No superseded or retracted result is ever sent.
2. No reader's box is lost while its pixels are in use.
3. Every signed report equals what its page displayed.
4. Every acknowledged instance ends in a scan with a final state.

Set LIFECYCLE_EXAMPLES for a longer search.
"""

import functools
import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from sqlalchemy import select

from node.delivery.retry import resend_result, retry_scan
from node.errors import NodeError
from node.processing.pool import WorkerError
from node.review.record import ConflictError
from node.storage.database.scans import UNFINISHED_STATES, InstanceRow, ResultObjectRow, ScanRow, ScanState
from pipeline.analysis import Analysis, Label, LesionClass
from pipeline.dicom.objects import read_instance
from pipeline.scan import Box, ViewPosition
from tests.faulty_peers import ABORT, FaultyPacs
from tests.node.in_process import InProcessNode, copy_dataset, make_visit

YEARS = (2023, 2024, 2025)
years, view_indices, scan_indices = st.sampled_from(YEARS), st.sampled_from((0, 1)), st.integers(0, 5)


def get_content_key(dataset):
    return dataset.SOPInstanceUID, hash(dataset.PixelData), dataset.PatientID


@functools.cache
def read_content_key(path):
    return get_content_key(read_instance(path))


class LifecycleMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.pacs = self.stack.enter_context(FaultyPacs(self.answer_store).serve())
        destination = {"name": "pacs", **self.pacs.peer, "objects": ["sr", "rejection", "supersession"]}
        directory = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.node = InProcessNode(directory, node={"pair_wait_seconds": 0}, destinations=[destination])
        self.stack.callback(self.node.close)
        self.views = {year: make_visit(year, separate_views=True, PatientName="DOE^JOHN") for year in YEARS}
        self.acknowledged, self.boxes, self.pages = set(), [], {}
        self.pacs_response, self.obsolete_sends = 0, []

    def answer_store(self, dataset):
        """Judge each object as it arrives, without using the stored state of its result."""
        with self.node.database.read() as session:
            row = session.scalars(select(ResultObjectRow).filter_by(sop_instance_uid=dataset.SOPInstanceUID)).one()
            result, scan = row.result, row.result.scan
            retracted = session.scalars(select(ScanRow).filter_by(state=ScanState.RETRACTED))
            studies = {other.study_uid for other in retracted if other.patient_id == dataset.PatientID}
            prior_uid = (result.analysis["comparison"] or {}).get("prior_study_uid")
            is_superseded = any(later.signed or not result.signed for later in scan.results[result.number :])
            if not row.is_note and (is_superseded or studies & {scan.study_uid, prior_uid}):
                self.obsolete_sends.append((scan.id, result.number))
        return self.pacs_response

    def pick_scan(self, index, *states):
        scans = self.node.map_scans(lambda scan: (scan.id, scan.state))
        scan_ids = [scan_id for scan_id, state in scans if state in (states or (ScanState.ANALYSED,))]
        return scan_ids[index % len(scan_ids)] if scan_ids else None

    def get_pixel_keys(self, scan_id):
        inputs = self.node.inspect_scan(scan_id, lambda scan: [(row.header, row.file) for row in scan.inputs])
        directory = self.node.database.directory
        return {ViewPosition(header["views"][0]): read_content_key(directory / file)[:2] for header, file in inputs}

    @initialize(should_sign=st.booleans())
    def start_with_a_reviewed_follow_up(self, should_sign):
        """Both scans lack a view, and the study between them has yet to arrive."""
        for year in (YEARS[-1], YEARS[0]):
            self.send(year, 0, "DOE^JOHN", should_process=True)
        self.draw_box(0, LesionClass.METASTASIS)
        self.open_page(0, should_sign, should_promote=True)

    @rule(year=years, view=view_indices, name=st.sampled_from(["DOE^JOHN", "Doe^John^A"]), should_process=st.booleans())
    def send(self, year, view, name, should_process):
        """Depending on the history, this is a first send, a resend, a late view or a late prior."""
        dataset = copy_dataset(self.views[year][view], PatientName=name)
        self.node.store(dataset)
        self.acknowledged.add(get_content_key(dataset))
        if should_process:
            self.node.process()

    @rule(year=years, view=view_indices)
    def send_other_pixels(self, year, view):
        dataset = self.views[year][view]
        dataset.PixelData = dataset.PixelData[2:] + dataset.PixelData[:2]
        self.send(year, view, "DOE^JOHN", should_process=True)

    @rule(year=years, view=view_indices)
    def send_correction(self, year, view):
        for dataset in self.views[year]:
            dataset.PatientID = "P2"
        self.send(year, view, "DOE^JOHN", should_process=True)

    @rule(year=years, view=view_indices, index=scan_indices, should_retract=st.booleans())
    def change_inputs_during_an_analysis(self, year, view, index, should_retract):
        def interfere():
            self.send(year, view, "DOE^JOHN", should_process=False)
            self.node.receive()
            if should_retract:
                self.retract(index)

        self.node.receive()
        self.node.before_task = interfere
        self.node.queue.process_next()
        self.node.before_task = lambda: None

    @rule(index=scan_indices, kind=st.sampled_from(LesionClass))
    def draw_box(self, index, kind):
        if scan_id := self.pick_scan(index):
            view, pixel_key = min(self.get_pixel_keys(scan_id).items())
            label = Label(kind, Box(40, 20 + 5 * len(self.boxes), 44, 24 + 5 * len(self.boxes)))
            self.node.draw(scan_id, label, view)
            self.boxes.append((pixel_key, label))

    @rule(index=scan_indices, should_sign=st.booleans(), should_promote=st.booleans())
    def open_page(self, index, should_sign, should_promote):
        if should_promote:
            self.node.promote_new_model()
        if scan_id := self.pick_scan(index):
            with suppress(WorkerError):
                snapshot = self.node.load_snapshot(scan_id)
                self.pages[scan_id] = snapshot, self.node.preview(scan_id, snapshot)
                shown = self.node.inspect_scan(scan_id, lambda scan: Analysis.from_dict(scan.results[-1].analysis))
                preview = self.pages[scan_id][1]
                assert (preview.model, preview.impression) == (shown.model, shown.impression)
                if should_sign:
                    self.sign_pages()

    @precondition(lambda self: self.pages)
    @rule()
    def sign_pages(self):
        while self.pages:
            scan_id, (snapshot, displayed) = self.pages.popitem()
            with suppress(ConflictError, WorkerError):
                self.node.sign(scan_id, snapshot)
                result = self.node.inspect_scan(scan_id, lambda scan: scan.current_result)
                assert result.signed and Analysis.from_dict(result.analysis) == displayed

    @rule(index=scan_indices)
    def retract(self, index):
        if scan_id := self.pick_scan(-1 - index):
            self.node.retract(scan_id)

    @rule(index=scan_indices)
    def resend_and_retry(self, index):
        if scan_id := self.pick_scan(index, *ScanState):
            with suppress(NodeError):
                self.node.change_scan(scan_id, lambda session, scan: resend_result(session, self.node.config, scan))
        if scan_id := self.pick_scan(index, ScanState.FAILED):
            self.node.change_scan(scan_id, retry_scan)
        self.node.process()

    @rule(response=st.sampled_from([0, 0xA700, ABORT]))
    def deliver(self, response):
        self.pacs_response = response
        self.node.deliver()

    @rule(crash_count=st.integers(0, 2), year=years, view=view_indices)
    def restart_and_crash_workers(self, crash_count, year, view):
        self.send(year, view, "DOE^JOHN", should_process=False)
        self.node.restart()
        self.node.crash_count = crash_count
        self.node.process()

    @invariant()
    def no_obsolete_result_is_sent(self):
        assert self.obsolete_sends == []

    @invariant()
    def no_box_is_lost(self):
        for scan_id, state in self.node.map_scans(lambda scan: (scan.id, scan.state)):
            if state is ScanState.ANALYSED:
                views = {key: view for view, key in self.get_pixel_keys(scan_id).items()}
                shown = {(mark.aspect, mark.label) for mark in self.node.load_snapshot(scan_id).marks if mark.reader}
                assert {(views[key], label) for key, label in self.boxes if key in views} <= shown

    def teardown(self):
        with self.stack:
            self.node.crash_count = 0
            assert not set(self.node.process()) & set(UNFINISHED_STATES)
            self.deliver(0)
            self.no_obsolete_result_is_sent()
            self.no_box_is_lost()
            with self.node.database.read() as session:
                instances = session.scalars(select(InstanceRow)).all()
                assert all(row.scan.state is ScanState.ANALYSED or row.scan.reason for row in instances)
                stored = {read_content_key(self.node.database.directory / row.file) for row in instances}
                assert stored == self.acknowledged
                for scan in session.scalars(select(ScanRow).filter_by(state=ScanState.ANALYSED)):
                    assert {row.object.sop_instance_uid for row in scan.current_result.deliveries} <= set(
                        self.pacs.stored_uids
                    )


TestLifecycle = seed(0)(LifecycleMachine).TestCase
TestLifecycle.settings = settings(
    max_examples=int(os.environ.get("LIFECYCLE_EXAMPLES", 8)),
    stateful_step_count=20,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
