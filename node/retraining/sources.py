"""Gather a site's cases from directories, lists of studies, the archive, and the scans that readers signed."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from sqlalchemy import select

from node.archive.retrieval import RetrievalResult, StudyRetriever
from node.config import Config
from node.errors import NodeError
from node.processing.batch import list_files
from node.processing.tasks import ModelSpec
from node.retraining.dicom_cases import DicomCaseReader
from node.retraining.validation_set import ValidationSet
from node.review.training_set import load_training_set
from node.storage.database import Database
from node.storage.database.reviews import ReviewRow
from node.storage.database.scans import ScanRow, ScanState
from training.data import bs80k, coco
from training.data.cases import Case
from training.data.study_list import StudyReference, read_study_list
from training.progress import NO_DEADLINE, Deadline, ProgressReporter

_RETRIEVAL_TIME_FRACTION = 0.3


@dataclass(frozen=True, kw_only=True)
class LabelledStudies:
    """The options that name studies with a scan-level label."""

    mixed: Sequence[Path] = ()
    """Lists in which each study is labelled positive or negative."""
    normals: Sequence[Path] = ()
    positives: Sequence[Path] = ()
    """Like `normals`: lists or DICOM directories."""
    label_column: str | None = None

    def __bool__(self) -> bool:
        return bool(self.mixed or self.normals or self.positives)


class CaseSources:
    def __init__(
        self, config: Config, model_directory: Path, reporter: ProgressReporter, deadline: Deadline = NO_DEADLINE
    ) -> None:
        self._config, self._reporter, self._deadline = config, reporter, deadline
        self._reader = DicomCaseReader(
            model=ModelSpec(model_directory, config.model.threshold),
            skip_descriptions=config.node.skip_descriptions,
            deadline=deadline,
            reporter=reporter,
        )

    def read_boxed_set(self, directory: Path) -> list[Case]:
        """Read a labelled set of images or of DICOM files."""
        if (directory / bs80k.TABLE_NAME).exists():
            return bs80k.read_cases(directory)
        if (directory / coco.FILE_NAME).exists():
            return self._reader.read_coco_set(directory)
        raise NodeError(f"{directory} is no labelled set: it has neither {bs80k.TABLE_NAME} nor {coco.FILE_NAME}")

    def read_labelled_studies(self, studies: LabelledStudies) -> list[Case]:
        """Read each study once, with its scan-level label. Refuses a study that has both labels."""
        inputs: list[tuple[Path, bool | None]] = [(path, None) for path in studies.mixed]
        inputs += [(path, False) for path in studies.normals] + [(path, True) for path in studies.positives]
        # Every list is checked before the first retrieval, which may take long.
        lists = [
            read_study_list(path, expected_label=label, label_column=studies.label_column)
            for path, label in inputs
            if not path.is_dir()
        ]
        for study_list in lists:
            self._reporter.show_message(study_list.summary)
        groups = [self._retrieve_references(study_list.references) for study_list in lists]
        groups += [
            [case.with_scan_label(bool(label)) for case in self.read_directory(path)]
            for path, label in inputs
            if path.is_dir()
        ]
        _check_consistent_labels([(case.study_uid, case.name, case.positive) for group in groups for case in group])
        return remove_duplicate_studies(groups)

    def read_validation_set(self, validation_set: ValidationSet) -> list[Case]:
        """Read the validation studies from their recorded files, or from the archive where those are gone."""
        stored = {study.study_uid: study for study in validation_set.studies if all(map(Path.exists, study.paths))}
        cases = [
            case.with_scan_label(stored[case.study_uid].positive)
            for case in self._reader.read_files([path for study in stored.values() for path in study.paths])
            if case.study_uid in stored
        ]
        missing = [study for study in validation_set.studies if study.study_uid not in stored]
        if missing and self._config.archive:
            references = [StudyReference(study_uid=study.study_uid, positive=study.positive) for study in missing]
            cases += self._retrieve_references(references)
        else:
            self._reporter.omissions.extend(
                f"Left out the validation study {study.name}: its files in {study.paths[0].parent} are gone."
                for study in missing
            )
        return [replace(case, split="validation") for case in cases]

    def read_directory(self, directory: Path) -> list[Case]:
        """Read the DICOM files below `directory`, unlabelled."""
        return self._reader.read_files(list_files([directory]))

    def retrieve_period(self, first: date, last: date) -> list[Case]:
        """Retrieve the archive's scans from `first` to `last` inclusive, unlabelled."""
        return self._retrieve(lambda retriever: retriever.retrieve_period(first, last), expected_count=None)

    def read_signed_scans(self) -> list[Case]:
        """Read the scans that readers signed, with their boxes."""
        with closing(Database.open(self._config)) as database:
            scans = load_training_set(database)
        cases = []
        for scan in scans:
            case = self._reader.make_case(
                scan.paths, patient_id=scan.patient_id, accession=scan.accession_number, study_uid=scan.study_uid
            )
            cases.append(replace(case, labels=scan.labels))
        return cases

    def remove_withheld_studies(self, cases: Sequence[Case]) -> list[Case]:
        """Remove the studies in which a scan was retracted, excluded by a reader or signed as a superscan."""
        unfit_scan_ids = select(ReviewRow.scan_id).where(ReviewRow.excluded | ReviewRow.signed_superscan.is_(True))
        query = select(ScanRow.study_uid).where((ScanRow.state == ScanState.RETRACTED) | ScanRow.id.in_(unfit_scan_ids))
        with closing(Database.open(self._config)) as database, database.read() as session:
            withheld_uids = set(session.scalars(query)) - {""}
        self._reporter.omissions.extend(
            f"Left out {case.name}: a scan of its study was retracted, excluded by a reader or signed as a superscan."
            for case in cases
            if case.study_uid in withheld_uids
        )
        return [case for case in cases if case.study_uid not in withheld_uids]

    def _retrieve_references(self, references: Sequence[StudyReference]) -> list[Case]:
        return self._retrieve(lambda retriever: retriever.retrieve_listed(references), expected_count=len(references))

    def _retrieve(
        self, request: Callable[[StudyRetriever], RetrievalResult], *, expected_count: int | None
    ) -> list[Case]:
        deadline = self._deadline.take_fraction(_RETRIEVAL_TIME_FRACTION)

        def show_progress(result: RetrievalResult) -> None:
            done_count = len(result.studies) + len(result.missing)
            fraction = min(done_count / expected_count, 1) if expected_count else 0
            self._reporter.show_progress("Fetching from the archive", fraction)

        result = request(StudyRetriever(self._config, deadline=deadline.end, progress=show_progress))
        self._reporter.omissions.extend(f"Could not get {study.name}: {study.reason}." for study in result.missing)
        listed = [(study.uid, study.accession, study.reference.positive) for study in result.studies if study.reference]
        _check_consistent_labels(listed)
        labels = {uid: label for uid, _, label in listed if label is not None}
        paths = [path for study in result.studies for path in sorted(study.directory.glob("*.dcm"))]
        cases = self._reader.read_files(paths)
        return [case.with_scan_label(labels[case.study_uid]) if case.study_uid in labels else case for case in cases]


def remove_duplicate_studies(groups: Sequence[Sequence[Case]]) -> list[Case]:
    """Concatenate `groups`, taking a study that is in several of them from the first."""
    cases: list[Case] = []
    for group in groups:
        seen_uids = {case.study_uid for case in cases} - {""}
        cases += [case for case in group if case.study_uid not in seen_uids]
    return cases


def _check_consistent_labels(entries: Sequence[tuple[str, str, bool | None]]) -> None:
    """Refuse a study that is given with both labels. Each entry is a study's UID, name and label."""
    labels: dict[str, bool | None] = {}
    for study_uid, name, label in entries:
        if labels.setdefault(study_uid, label) != label:
            raise NodeError(f"study {name or study_uid!r} is given both as positive and as negative")
