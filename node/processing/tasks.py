"""The tasks that workers run: from a scan's files to its analysis and its result objects.

The service imports this module for its types, and must load neither the networks nor highdicom. The functions
therefore import those.
"""

import functools
import gc
import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import TypeAdapter
from pydicom import Dataset

from node.logs import describe_error
from node.storage.directory import RESULTS, DataDirectory
from pipeline.analysis import Analysis, Labels, RefusalError, Status, make_refusal
from pipeline.dicom.attributes import get_text
from pipeline.dicom.header import Header
from pipeline.dicom.identity import find_identity_conflict
from pipeline.dicom.layout import get_frame_count
from pipeline.dicom.objects import read_instance
from pipeline.dicom.pixels import decode_frames
from sr_templates.result import BurdenPoint, ObjectType, ResultObject, ResultSettings, Signature

if TYPE_CHECKING:
    from pipeline.analyse import Prior
    from pipeline.inference.model import Model

log = logging.getLogger(__name__)

Value = TypeVar("Value")

_DEFAULT_SETTINGS = ResultSettings()


@dataclass(frozen=True)
class ModelSpec:
    """Identifies the model for a task, so that a promotion needs no restart of the workers."""

    directory: Path
    threshold: float | None = None
    cores: int = 1

    def load(self) -> "Model":
        """Return the model, from this process's cache if it was used recently."""
        return _load_model(self)


@dataclass(frozen=True, kw_only=True)
class PriorFiles:
    """An earlier scan of the same patient."""

    paths: tuple[Path, ...]
    boxes: Labels | None = None
    """The labels that a reader signed."""
    reported: Analysis | None = None
    """Its result, whose tracking UIDs are carried over."""
    history: tuple[BurdenPoint, ...] = ()
    """The burdens reported for the patient's scans before it."""


@dataclass(frozen=True, kw_only=True)
class Review:
    """A reader's labels, which replace the detector's marks."""

    boxes: Labels
    superscan: bool | None = None
    """None keeps the measured flag."""
    signature: Signature | None = None

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON types, without the signature."""
        record: dict[str, Any] = _REVIEW_ADAPTER.dump_python(self, mode="json", exclude={"signature"})
        return record

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "Review":
        return _REVIEW_ADAPTER.validate_python(record)


_REVIEW_ADAPTER = TypeAdapter(Review)


@dataclass(frozen=True, kw_only=True)
class ScanJob:
    """All the inputs of one result. The other fields are the arguments of `process_scan`."""

    paths: tuple[Path, ...]
    model: ModelSpec
    model_id: str
    settings: ResultSettings
    prior: PriorFiles | None = None
    review: Review | None = None
    predecessor: Path | None = None
    warnings: tuple[str, ...] = ()
    with_objects: bool = True


@dataclass(frozen=True)
class ProcessingResult:
    analysis: Analysis
    objects: tuple[ResultObject, ...] = ()
    """Only an SR if the scan is not assessable or failed, and none if it is skipped."""


@dataclass(frozen=True)
class StoredObject:
    type: ObjectType
    sop_class_uid: str
    sop_instance_uid: str
    file: str


@dataclass(frozen=True)
class StoredResult:
    """A `ProcessingResult` whose objects are in the data directory."""

    analysis: Analysis
    objects: tuple[StoredObject, ...] = ()

    @property
    def files(self) -> list[str]:
        return [stored.file for stored in self.objects]


def process_scan(
    paths: Sequence[Path],
    model: "Model",
    *,
    prior: PriorFiles | None = None,
    review: Review | None = None,
    predecessor: Path | None = None,
    warnings: tuple[str, ...] = (),
    with_objects: bool = True,
    settings: ResultSettings = _DEFAULT_SETTINGS,
) -> ProcessingResult:
    """Analyse the scan in `paths` and build its result objects. Any fault is returned as the analysis' status.

    `predecessor` is the SR of the previous result, and `warnings` are added to the scan's own.
    """
    from pipeline.analyse import analyse_reviewed_scan, analyse_scan
    from pipeline.dicom.reading import read_scan
    from pipeline.impression import format_impression

    try:
        datasets = [read_instance(path) for path in paths]
        scan = read_scan(datasets, model)
        prior_scan, prior_warnings = _read_prior(prior, datasets, model) if prior else (None, ())
        scan = replace(scan, warnings=(*scan.warnings, *warnings, *prior_warnings))
        if review:
            analysis = analyse_reviewed_scan(scan, model, review.boxes, prior=prior_scan, superscan=review.superscan)
        else:
            analysis = analyse_scan(scan, model, prior=prior_scan)
        if not settings.prostate_criteria or any(get_text(item, "PatientSex").upper() == "F" for item in datasets):
            analysis = replace(analysis, impression=format_impression(analysis, prostate_criteria=False))
        if not with_objects:
            return ProcessingResult(analysis)
        from sr_templates.objects import build_result_objects

        objects = build_result_objects(
            analysis,
            scan,
            datasets,
            settings,
            prior=prior_scan,
            history=prior.history if prior else (),
            signature=review.signature if review else None,
            predecessor=_read_predecessor(predecessor),
        )
        return ProcessingResult(analysis, objects)
    except RefusalError as error:
        refusal = error
    except Exception as error:
        log.exception("an analysis failed")
        refusal = RefusalError(Status.FAILED, f"internal error: {describe_error(error)}")
    return refuse_scan(paths, refusal, model.id, predecessor=predecessor, with_objects=with_objects, settings=settings)


def refuse_scan(
    paths: Sequence[Path],
    refusal: RefusalError,
    model_id: str,
    *,
    predecessor: Path | None = None,
    with_objects: bool = True,
    settings: ResultSettings = _DEFAULT_SETTINGS,
) -> ProcessingResult:
    """Report `refusal` without decoding any pixel. There is no SR if no instance names its study."""
    sources = list(_read_headers(paths).values())
    analysis = make_refusal(get_text(sources[0], "StudyInstanceUID") if sources else "", refusal, model_id)
    if refusal.status is Status.SKIPPED or not (sources and with_objects):
        return ProcessingResult(analysis)
    from sr_templates.objects import build_refusal_report

    try:
        return ProcessingResult(
            analysis, (build_refusal_report(analysis, sources, settings, _read_predecessor(predecessor)),)
        )
    except Exception:
        log.exception("the report of a refusal could not be built")
        return ProcessingResult(analysis)


def process_job(job: ScanJob, refusal: RefusalError | None = None) -> ProcessingResult:
    """Run `job`, or only report `refusal` for it."""
    options: dict[str, Any] = {"predecessor": job.predecessor, "with_objects": job.with_objects}
    if refusal is None:
        try:
            model = job.model.load()
        except Exception as error:
            refusal = RefusalError(Status.FAILED, f"the model cannot be loaded: {describe_error(error)}")
        else:
            options |= {"prior": job.prior, "review": job.review, "warnings": job.warnings}
            return process_scan(job.paths, model, settings=job.settings, **options)
    return refuse_scan(job.paths, refusal, job.model_id, settings=job.settings, **options)


def process_and_store_job(directory: DataDirectory, job: ScanJob, refusal: RefusalError | None = None) -> StoredResult:
    """Call `process_job`, and write its objects to `directory`."""
    result = process_job(job, refusal)
    # The faint candidates are most of an analysis' size, and no part of a result.
    views = tuple(replace(view, faint=()) for view in result.analysis.views)
    return StoredResult(replace(result.analysis, views=views), _store_objects(directory, result.objects))


def store_rejection_note(
    directory: DataDirectory, files: Sequence[str], note_type: ObjectType
) -> tuple[StoredObject | None, list[str]]:
    """Write a note that rejects the result objects in `files`. Return it, and the files that could not be read."""
    from sr_templates.rejection_note import build_rejection_note

    headers = _read_headers([directory / file for file in files])
    unreadable = [file for file in files if directory / file not in headers]
    if not headers:
        return None, unreadable
    return _store_objects(directory, [build_rejection_note(list(headers.values()), note_type)])[0], unreadable


def compute_pixel_digest(path: Path) -> str | None:
    """Return a digest that is equal for all lossless encodings of an image, or None if it does not decode."""
    try:
        dataset = read_instance(path)
        frames = decode_frames(dataset, range(1, get_frame_count(dataset) + 1))
    except RefusalError:
        return None
    return hashlib.sha256(b"".join(frame.tobytes() for frame in frames)).hexdigest()


def call_with_model(model: ModelSpec, function: Callable[..., Value], *arguments: Any) -> Value:
    """Return `function(loaded model, *arguments)`."""
    return function(model.load(), *arguments)


def warm_up(model_spec: ModelSpec) -> None:
    """Process the phantom, so that the first scan does not wait for libraries and networks to load."""
    from pipeline.analyse import analyse_scan
    from pipeline.dicom.reading import read_scan
    from pipeline.synthetic.datasets import make_nm_dataset
    from pipeline.synthetic.phantom import make_phantom
    from sr_templates.objects import build_result_objects

    model = model_spec.load()
    # A site's own model may refuse the phantom.
    with suppress(RefusalError):
        datasets = [make_nm_dataset(make_phantom())]
        scan = read_scan(datasets, model)
        build_result_objects(analyse_scan(scan, model), scan, datasets, _DEFAULT_SETTINGS)
    # What is loaded by now lives as long as the process, so later collections need not traverse it.
    gc.collect()
    gc.freeze()


@functools.lru_cache(maxsize=2)
def _load_model(spec: ModelSpec) -> "Model":
    """The cache holds the active model and the one of the result that is being reviewed."""
    from pipeline.inference.model import Model

    return Model(spec.directory, threshold=spec.threshold, cores=spec.cores)


def _store_objects(directory: DataDirectory, objects: Sequence[ResultObject]) -> tuple[StoredObject, ...]:
    files = directory.write_files(RESULTS, *([item.content] for item in objects)) if objects else []
    return tuple(
        StoredObject(item.type, str(item.sop_class_uid), str(item.sop_instance_uid), file)
        for item, file in zip(objects, files, strict=True)
    )


def _read_prior(
    files: PriorFiles, current: Sequence[Dataset], model: "Model"
) -> "tuple[Prior | None, tuple[str, ...]]":
    """Return the prior of the scan in `current`, or a warning that says why it cannot be used."""
    from pipeline.analyse import Prior
    from pipeline.dicom.reading import read_scan

    try:
        datasets = [read_instance(path) for path in files.paths]
        headers, prior_headers = (list(map(Header.from_dataset, scan)) for scan in (current, datasets))
        date, prior_date = headers[0].study_date, prior_headers[0].study_date
        if conflict := find_scan_conflict(headers, prior_headers):
            reason = f"its header does not show the same patient ({conflict})"
        elif date and prior_date and prior_date > date:
            reason = "it is later than this scan"
        else:
            return Prior(read_scan(datasets, model), prior_date, files.boxes, files.reported), ()
    except RefusalError as error:
        reason = error.reason
    return None, (f"The prior scan was not compared: {reason}.",)


def find_scan_conflict(first: Sequence[Header], second: Sequence[Header]) -> str | None:
    """Return why the headers of two studies' scans do not all name the same patient, or None if they do."""
    conflicts = (find_identity_conflict(one.patient, other.patient) for one in first for other in second)
    return next(filter(None, conflicts), None)


def _read_headers(paths: Sequence[Path]) -> dict[Path, Dataset]:
    """Read, without pixels, those files that have the UIDs needed to reference them."""
    datasets = {}
    for path in paths:
        with suppress(RefusalError):
            dataset = read_instance(path, pixels=False)
            if all(get_text(dataset, keyword) for keyword in ("SOPClassUID", "SOPInstanceUID", "StudyInstanceUID")):
                datasets[path] = dataset
    return datasets


def _read_predecessor(path: Path | None) -> Dataset | None:
    """Return None for a missing file, which is no reason to withhold the next result."""
    return _read_headers([path]).get(path) if path else None
