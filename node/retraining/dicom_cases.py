"""Make training cases from DICOM files."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from node.processing.tasks import ModelSpec
from pipeline.analysis import Label, RefusalError, Status
from pipeline.dicom.header import Header
from pipeline.dicom.objects import read_instance
from pipeline.dicom.pairing import pair_instances
from pipeline.dicom.reading import read_scan
from pipeline.scan import Scan
from training.data import coco
from training.data.cases import Case, TrainingError
from training.progress import Deadline, ProgressReporter, process_items

_LabelsByFrame = Mapping[int | None, tuple[Label, ...]]
_READING_TIME_FRACTION = 0.15


@dataclass(frozen=True, kw_only=True)
class DicomCaseReader:
    model: ModelSpec
    """Its screening network decides which views are read. A case holds only this, so it can be sent to a worker."""
    skip_descriptions: Sequence[str]
    deadline: Deadline
    reporter: ProgressReporter

    def read_files(self, paths: Sequence[Path]) -> list[Case]:
        """Pair the files into scans as the node does. A file that is not a whole-body scan is an omission."""
        return [case for case, _ in self._pair_files(paths)]

    def read_coco_set(self, directory: Path) -> list[Case]:
        """Read the files that the COCO file lists, with its boxes. A view that it does not list is unlabelled."""
        labels_by_path: dict[Path, dict[int | None, tuple[Label, ...]]] = defaultdict(dict)
        for image, labels in coco.read_boxes(directory / coco.FILE_NAME).items():
            labels_by_path[directory / image.path][image.frame] = labels
        scans = self._pair_files(list(labels_by_path))
        labels_by_case = {
            case.paths: {uid: labels_by_path[path] for uid, path in paths.items()} for case, paths in scans
        }
        return process_items(
            "Reading boxes",
            [case for case, _ in scans],
            lambda case: _attach_labels(case, labels_by_case[case.paths]),
            self.reporter,
            self.deadline.take_fraction(_READING_TIME_FRACTION),
        )

    def make_case(self, paths: Sequence[Path], *, patient_id: str, accession: str, study_uid: str) -> Case:
        """Make the unlabelled case of one scan's files."""
        absolute_paths = tuple(path.absolute() for path in paths)
        # The ID alone identifies the patient: an archive may add an issuer that the camera did not send.
        return Case(
            name=accession or study_uid,
            patient=patient_id or study_uid,
            study_uid=study_uid,
            read=partial(_read_scan, absolute_paths, self.model),
            paths=absolute_paths,
        )

    def _pair_files(self, paths: Sequence[Path]) -> list[tuple[Case, dict[str, Path]]]:
        """Return each scan's case, with its paths by SOP instance UID."""
        instances = process_items(
            "Reading headers",
            paths,
            lambda path: (Header.from_dataset(read_instance(path)), path),
            self.reporter,
            self.deadline.take_fraction(_READING_TIME_FRACTION),
        )
        headers = {header.sop_instance_uid: header for header, _ in instances}
        paths_by_uid = {header.sop_instance_uid: path for header, path in instances}
        pairing = pair_instances(list(headers.values()), skip_descriptions=self.skip_descriptions)
        self.reporter.omissions.extend(
            f"Left out {paths_by_uid[skipped.header.sop_instance_uid].name}: {skipped.reason}."
            for skipped in pairing.skipped
            if not skipped.header.own_result
        )
        scans = []
        for acquisition in pairing.acquisitions:
            first = acquisition.headers[0]
            scan_paths = {
                header.sop_instance_uid: paths_by_uid[header.sop_instance_uid] for header in acquisition.headers
            }
            case = self.make_case(
                list(scan_paths.values()),
                patient_id=first.patient.id,
                accession=first.accession_number,
                study_uid=first.study_uid,
            )
            scans.append((replace(case, study_date=first.study_date), scan_paths))
        return scans


def _read_scan(paths: Sequence[Path], model: ModelSpec) -> Scan:
    return read_scan([read_instance(path) for path in paths], model.load())


def _attach_labels(case: Case, labels_by_instance: Mapping[str, _LabelsByFrame]) -> Case:
    views = case.read().views
    labels = {}
    for view in views:
        labels_by_frame = labels_by_instance[view.sop_instance_uid]
        frames = {other.frame for other in views if other.sop_instance_uid == view.sop_instance_uid}
        if None in labels_by_frame and len(frames) > 1:
            raise TrainingError(
                f'{coco.FILE_NAME}: the file of {case.name} has two views, so its images need a "frame"'
            )
        if (frame_labels := labels_by_frame.get(view.frame, labels_by_frame.get(None))) is not None:
            labels[view.aspect] = tuple(label for label in frame_labels if view.contains(label.box))
    box_count = sum(len(boxes) for by_frame in labels_by_instance.values() for boxes in by_frame.values())
    if outside_count := box_count - sum(map(len, labels.values())):
        raise RefusalError(Status.SKIPPED, f"{outside_count} of its boxes lie on neither view")
    return replace(case, labels=labels)
