"""The node's components in this process, stepped by the test, with a stub in place of the image analysis.

The database, ingest, queue, review, outbox and DICOM transfers are real. The stub is a pure function of a job's inputs,
as the pipeline is, and takes a millisecond.
"""

import copy
import functools
import hashlib
import json
import shutil
from dataclasses import replace

from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, KeyObjectSelectionDocumentStorage, generate_uid
from sqlalchemy import select

from node.accounts.audit import Actor
from node.config import Config
from node.delivery.notes import queue_rejection_notes
from node.delivery.outbox import Outbox
from node.delivery.retraction import retract_scan
from node.delivery.retry import retry_deliveries
from node.dicom.scp.storage import StoreRequest
from node.dicom.verification import SOP_CLASSES
from node.ingest.service import IngestService
from node.models.registry import ModelRegistry
from node.processing import tasks
from node.processing.pool import WorkerError
from node.processing.queue import ScanQueue
from node.review.record import ReviewUpdate, load_snapshot, save_update
from node.review.signing import preview_review, sign_review
from node.storage.database import Database
from node.storage.database.accounts import AuditRow
from node.storage.database.scans import ScanRow
from node.storage.directory import RESULTS
from pipeline.analysis import (
    Analysis,
    Burden,
    Comparison,
    Finding,
    Label,
    LesionClass,
    Status,
    ViewAnalysis,
    make_refusal,
)
from pipeline.dicom.header import Header
from pipeline.dicom.objects import read_instance
from pipeline.inference.bundle import Bundle
from pipeline.scan import Box, ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import make_phantom
from sr_templates.result import ObjectType
from tests.scans import encode_dataset, make_item, map_counts

READER, ADMINISTRATOR = Actor("ada"), Actor("root")
DRAWN = Label(LesionClass.METASTASIS, Box(40, 200, 44, 204))


@functools.cache
def make_small_scan():
    """Return a downsampled phantom without a study UID, so that each dataset made of it starts a study."""
    return map_counts(replace(make_phantom(), study_uid=""), lambda counts: counts[::4, ::4], spacing_mm=(9.0, 9.0))


def make_visit(year, patient_id="P1", *, separate_views=False, **attributes):
    """Return one dataset with both views, or a dataset for each view."""
    dates = {"StudyDate": f"{year}0301", "AcquisitionDate": f"{year}0301"}
    make = make_view_datasets if separate_views else make_nm_dataset
    return make(make_small_scan(), PatientID=patient_id, **dates, **attributes)


def copy_dataset(dataset, **attributes):
    dataset = copy.deepcopy(dataset)
    dataset.update(attributes)
    return dataset


def make_result_dataset(object_type, source, **attributes):
    """Return a minimal instance of `object_type` in the study of `source`."""
    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = SOP_CLASSES[object_type], generate_uid()
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = source.StudyInstanceUID, generate_uid()
    dataset.PatientID, dataset.PatientName = source.PatientID, source.PatientName
    dataset.update(attributes)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.preamble = bytes(128)
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    dataset.file_meta.FileMetaInformationGroupLength = 0
    return dataset


def make_rejection_note(code, *rejected):
    references = [
        make_item(ReferencedSOPSequence=[make_item(ReferencedSOPInstanceUID=item.SOPInstanceUID)]) for item in rejected
    ]
    title = make_item(CodeValue=code, CodingSchemeDesignator="DCM")
    note = make_result_dataset(ObjectType.REJECTION, rejected[0], Modality="KO", ContentSequence=references)
    note.ConceptNameCodeSequence = [title]
    assert note.SOPClassUID == KeyObjectSelectionDocumentStorage
    return note


def analyse_with_stub(job, datasets):
    """Mark one box on each view, whose position depends on the model. The impression lists every input."""
    offset = int(job.model_id, 16) % 30
    proposal = [Label(LesionClass.METASTASIS, Box(offset, 10, offset + 4, 14))]
    views = []
    for dataset in datasets:
        for frame, position in enumerate(Header.from_dataset(dataset).views, 1):
            labels = job.review.boxes.get(position, ()) if job.review else proposal
            findings = tuple(Finding(kind=label.kind, score=1, certainty=1, box=label.box) for label in labels)
            uid = dataset.SOPInstanceUID
            views.append(ViewAnalysis(aspect=position, sop_instance_uid=uid, frame=frame, score=1, findings=findings))
    comparison, inputs = None, [hashlib.sha256(dataset.PixelData).hexdigest() for dataset in datasets]
    if job.prior:
        prior = read_instance(job.prior.paths[0])
        comparison = Comparison(
            prior_study_uid=prior.StudyInstanceUID, prior_date=None, involvement_change_percent=0, no_longer_seen=()
        )
        reported_views = job.prior.reported.views if job.prior.reported else ()
        inputs += [len(job.prior.paths), [(item.kind, item.box) for view in reported_views for item in view.findings]]
    return Analysis(
        study_uid=datasets[0].StudyInstanceUID,
        status=Status.ANALYSED,
        model=job.model_id,
        score=1,
        suspicious=True,
        superscan=bool(job.review and job.review.superscan),
        warnings=job.warnings,
        views=tuple(views),
        burden=Burden(lesions_by_site={}, involvement_percent=1, extent_grade=1, high_volume=False),
        comparison=comparison,
        impression=json.dumps(inputs),
    )


def _store_dataset(directory, object_type, dataset):
    [file] = directory.write_files(RESULTS, [encode_dataset(dataset)])
    return tasks.StoredObject(object_type, dataset.SOPClassUID, dataset.SOPInstanceUID, file)


def _process_with_stub(directory, job, refusal=None):
    datasets = [read_instance(path) for path in job.paths]
    if refusal:
        analysis = make_refusal(datasets[0].StudyInstanceUID, refusal, job.model_id)
    else:
        analysis = analyse_with_stub(job, datasets)
    object_types = (ObjectType.SR, ObjectType.GSPS)[: 1 if refusal else 2] if job.with_objects else ()
    objects = (_store_dataset(directory, item, make_result_dataset(item, datasets[0])) for item in object_types)
    return tasks.StoredResult(analysis, tuple(objects))


def _store_note_with_stub(directory, files, note_type):
    missing = [file for file in files if not (directory / file).exists()]
    rejected = [read_instance(directory / file) for file in files if file not in missing]
    code = "113037" if note_type is ObjectType.REJECTION else "113001"
    return _store_dataset(directory, note_type, make_rejection_note(code, *rejected)) if rejected else None, missing


_STUBS = {tasks.process_and_store_job: _process_with_stub, tasks.store_rejection_note: _store_note_with_stub}


class InProcessNode:
    """Keyword arguments are the sections of its configuration. The next `crash_count` tasks crash their worker."""

    def __init__(self, directory, **sections):
        self.directory, self.sections = directory, sections
        self.crash_count = 0
        self.before_task = lambda: None
        self.database = None
        self.restart()

    def restart(self, **sections):
        """Discard everything that is not on disk."""
        if self.database:
            self.close()
        self.sections |= sections
        self.config = Config.model_validate(self.sections, context=self.directory)
        self.database = Database.open(self.config)
        self.ingest = IngestService(self.config, self.database, self.run, on_queued=lambda: None)
        self.queue = ScanQueue(self.config, self.database, self.run, 0, on_result=lambda: None)
        self.senders = Outbox(self.config, self.database).senders
        for sender in self.senders:
            sender.cancel_unwanted_deliveries()

    def close(self):
        for sender in self.senders:
            sender.close()
        self.database.close()

    def run(self, function, *arguments):
        hook, self.before_task = self.before_task, lambda: None
        hook()
        if self.crash_count:
            self.crash_count -= 1
            raise WorkerError("the analysis crashed (exit status -9)")
        return _STUBS.get(function, function)(*arguments)

    def store(self, *datasets):
        """Acknowledge datasets, or raw bytes, without reading them."""
        for dataset in datasets:
            request = StoreRequest(caller="XELERIS", sop_instance_uid=getattr(dataset, "SOPInstanceUID", "1"))
            self.ingest.store_instance([dataset if isinstance(dataset, bytes) else encode_dataset(dataset)], request)

    def receive(self, *datasets):
        """Store and assign `datasets`, and return the state of every scan."""
        self.store(*datasets)
        while self.ingest.process_next() == 0:
            pass
        return self.map_scans(lambda scan: scan.state)

    def process(self, *datasets):
        """Receive `datasets`, empty the queue, and return the state of every scan."""
        self.receive(*datasets)
        while self.queue.process_next() == 0 or self.queue.fetch_next_prior() == 0:
            pass
        return self.map_scans(lambda scan: scan.state)

    def deliver(self):
        """Attempt every pending delivery, and then the rejection notes that this makes due."""
        for _ in range(2):
            queue_rejection_notes(self.config, self.database, self.run)
            with self.database.write() as session:
                retry_deliveries(session)
            for sender in self.senders:
                sender.run_round()

    def map_scans(self, function):
        with self.database.read() as session:
            return [function(scan) for scan in session.scalars(select(ScanRow).order_by(ScanRow.id))]

    def inspect_scan(self, scan_id, function):
        with self.database.read() as session:
            return function(session.get_one(ScanRow, scan_id))

    def change_scan(self, scan_id, function):
        """Return `function(session, scan)` from a write transaction."""
        with self.database.write() as session:
            return function(session, session.get_one(ScanRow, scan_id))

    def list_audit_actions(self, scan_id):
        with self.database.read() as session:
            return session.scalars(select(AuditRow.action).filter_by(scan_id=scan_id).order_by(AuditRow.id)).all()

    def retract(self, scan_id):
        self.change_scan(scan_id, lambda session, scan: retract_scan(session, scan, "wrong patient", ADMINISTRATOR))

    def load_snapshot(self, scan_id):
        with self.database.read() as session:
            return load_snapshot(session, session.get_one(ScanRow, scan_id))

    def preview(self, scan_id, snapshot):
        return preview_review(self.config, self.database, scan_id, snapshot, run=self.run)

    def draw(self, scan_id, label=DRAWN, view=ViewPosition.ANTERIOR):
        """Add a reader's box to the scan's verdicts."""
        update = make_update(self.load_snapshot(scan_id))
        update.boxes.setdefault(view, []).append(label)
        self.change_scan(scan_id, lambda session, scan: save_update(session, scan, update, READER))

    def sign(self, scan_id, snapshot=None):
        update = make_update(snapshot or self.load_snapshot(scan_id))
        return sign_review(self.config, self.database, scan_id, update, READER, run=self.run)

    def promote_new_model(self):
        """Activate a copy of the active model that has another ID, and return that ID."""
        registry = ModelRegistry(self.config.node.data_dir)
        source = shutil.copytree(registry.get_active_directory(), self.directory / "bundle", dirs_exist_ok=True)
        thresholds = Bundle.open(source).card.thresholds
        Bundle.write_card(source, thresholds=thresholds.model_copy(update={"benign": thresholds.benign + 0.001}))
        return registry.promote(registry.add(source).id).id


def make_update(snapshot):
    """Return the update that a page with `snapshot` submits."""
    verdicts = {
        view: [mark.label for mark in snapshot.marks if mark.reader and mark.aspect is view]
        for view in snapshot.aspects
    }
    return ReviewUpdate(version=snapshot.version, boxes=verdicts)
