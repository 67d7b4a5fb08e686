"""Analyses the scans in a set of files for `node analyse`, and writes their results to a directory."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from node.errors import NodeError
from node.processing.pool import WorkerError, WorkerPool
from node.processing.tasks import (
    PriorFiles,
    ScanJob,
    find_scan_conflict,
    process_job,
)
from pipeline.analysis import Analysis, RefusalError, Status, make_refusal
from pipeline.dicom.attributes import get_items, get_text
from pipeline.dicom.header import Header
from pipeline.dicom.identity import Patient, is_same_patient
from pipeline.dicom.objects import read_instance
from pipeline.dicom.pairing import pair_instances
from sr_templates.result import ObjectType

_MAX_NAME_BYTES = 200
_REPORT_SUFFIX = "sr.dcm"
_OUTPUT_SUFFIXES = (_REPORT_SUFFIX, "gsps.dcm", "gsps.2.dcm", "seg.dcm", "seg.2.dcm", "sc.dcm", "png")


@dataclass(frozen=True)
class FileGroup:
    """The files of one scan, or one file that is not analysed."""

    paths: tuple[Path, ...]
    headers: tuple[Header, ...] = ()
    refusal: RefusalError | None = None


@dataclass(frozen=True)
class BatchOutcome:
    files: tuple[Path, ...]
    analysis: Analysis
    written: tuple[Path, ...] = ()


def list_files(paths: Sequence[Path]) -> list[Path]:
    """Return the regular files in `paths` and their subdirectories, each once however often it is named or linked."""
    found = []
    for path in paths:
        if not path.exists():
            raise NodeError(f"there is no file or directory {path}")
        found += sorted(_walk_directory(path)) if path.is_dir() else [path]
    # Reading a pipe or a device might never end.
    files = {file.resolve(): file for file in found if file.is_file()}
    if not files:
        raise NodeError(f"there are no files in {', '.join(map(str, paths))}")
    return list(files.values())


def group_files(
    pool: WorkerPool, files: Sequence[Path], skip_descriptions: Sequence[str], on_read: Callable[[], None]
) -> list[FileGroup]:
    """Put each file in exactly one group, and return the groups in the order of their first files."""

    def read_header(path: Path) -> Header | RefusalError:
        try:
            return pool.run(_read_header, path)
        except WorkerError as error:
            return RefusalError(Status.FAILED, str(error))

    groups = []
    # Keyed by object identity, because copies of one instance have equal headers.
    ungrouped: dict[int, tuple[Path, Header]] = {}
    for path, header in zip(files, pool.map(read_header, files), strict=True):
        on_read()
        if isinstance(header, Header):
            ungrouped[id(header)] = path, header
        else:
            groups.append(FileGroup((path,), refusal=header))
    pairing = pair_instances([header for _, header in ungrouped.values()], skip_descriptions=skip_descriptions)
    for acquisition in pairing.acquisitions:
        paths = sorted(ungrouped.pop(id(header))[0] for header in acquisition.headers)
        groups.append(FileGroup(tuple(paths), acquisition.headers))
    reasons = {id(skipped.header): skipped.reason for skipped in pairing.skipped}
    for key, (path, header) in ungrouped.items():
        reason = reasons.get(key, "another of the files has the same SOP Instance UID")
        groups.append(FileGroup((path,), (header,), RefusalError(Status.SKIPPED, reason)))
    indices = {path: index for index, path in enumerate(files)}
    return sorted(groups, key=lambda group: indices[group.paths[0]])


def process_groups(
    pool: WorkerPool,
    groups: Sequence[FileGroup],
    priors: Sequence[FileGroup],
    job_template: ScanJob,
    output_directory: Path | None,
) -> Iterator[BatchOutcome]:
    """Yield an outcome for each group, in order. `job_template` gives the model and the settings."""

    def process_group(group: FileGroup) -> tuple[Analysis, dict[str, bytes]]:
        job, refusal = replace(job_template, paths=group.paths), group.refusal
        if refusal is None:
            try:
                return pool.run(_process_and_encode, replace(job, prior=_select_prior(group, priors)), None)
            except WorkerError as error:
                refusal = RefusalError(Status.FAILED, str(error))
        if refusal.status is not Status.SKIPPED:
            with suppress(WorkerError):
                return pool.run(_process_and_encode, job, refusal)
        return make_refusal(group.headers[0].study_uid if group.headers else "", refusal, job.model_id), {}

    writer = _OutputWriter(output_directory) if output_directory else None
    for group, (analysis, contents) in zip(groups, pool.map(process_group, groups), strict=True):
        written = writer.write_result(group.paths[0], contents) if writer and contents else ()
        yield BatchOutcome(group.paths, analysis, written)


@dataclass(frozen=True)
class _ReportSubject:
    """The patient and the source instances that an SR reports on."""

    patient: Patient
    source_uids: frozenset[str]

    @classmethod
    def from_file(cls, source: Path | bytes) -> "_ReportSubject | None":
        try:
            report = read_instance(source)
        except RefusalError:
            return None
        uids = frozenset(
            get_text(reference, "ReferencedSOPInstanceUID")
            for study in get_items(report, "CurrentRequestedProcedureEvidenceSequence")
            for series in get_items(study, "ReferencedSeriesSequence")
            for reference in get_items(series, "ReferencedSOPSequence")
        )
        return cls(Patient.from_dataset(report), uids)

    def matches(self, other: "_ReportSubject | None") -> bool:
        if not (other and self.source_uids & other.source_uids):
            return False
        return is_same_patient(self.patient, other.patient, same_study=True)


class _OutputWriter:
    """Names results after their first source file. Only a result of the same scan is ever replaced."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._subjects: dict[str, _ReportSubject | None] = {}

    def write_result(self, source: Path, contents: dict[str, bytes]) -> tuple[Path, ...]:
        """Write `contents`, which are keyed by suffix, and return their paths."""
        try:
            name = self._choose_name(source, _ReportSubject.from_file(contents[_REPORT_SUFFIX]))
            # An earlier run's image must not remain beside a report that has none.
            for suffix in _OUTPUT_SUFFIXES:
                self._get_path(name, suffix).unlink(missing_ok=True)
            for suffix, content in contents.items():
                self._get_path(name, suffix).write_bytes(content)
        except OSError as error:
            raise NodeError(f"cannot write to {self._directory}: {error.strerror}") from error
        return tuple(self._get_path(name, suffix) for suffix in contents)

    def _choose_name(self, source: Path, subject: _ReportSubject | None) -> str:
        """Return the first of NAME, NAME-2, NAME-3... that no other scan has. Exports reuse names such as IM0001."""
        stem = os.fsencode(source.name.removesuffix(".dcm"))[:_MAX_NAME_BYTES].decode(errors="ignore")
        for number in itertools.count(1):
            name = stem if number == 1 else f"{stem}-{number}"
            if name not in self._subjects:
                if not any(self._get_path(name, suffix).exists() for suffix in _OUTPUT_SUFFIXES):
                    break
                self._subjects[name] = _ReportSubject.from_file(self._get_path(name, _REPORT_SUFFIX))
            if subject and subject.matches(self._subjects[name]):
                break
        self._subjects[name] = subject
        return name

    def _get_path(self, name: str, suffix: str) -> Path:
        return self._directory / f"{name}.{suffix}"


def _walk_directory(directory: Path) -> Iterator[Path]:
    def raise_error(error: OSError) -> None:
        raise NodeError(f"cannot list {error.filename}: {error.strerror}")

    return (Path(parent, name) for parent, _, names in os.walk(directory, onerror=raise_error) for name in names)


def _select_prior(scan: FileGroup, priors: Sequence[FileGroup]) -> PriorFiles | None:
    """Select the patient's latest earlier scan, or else another, so that the result says why it was not compared."""

    def rank_prior(prior: FileGroup) -> tuple[bool, bool, bool, date]:
        prior_date, scan_date = prior.headers[0].study_date or date.min, scan.headers[0].study_date or date.max
        is_same = not find_scan_conflict(scan.headers, prior.headers)
        return is_same, prior_date < scan_date, prior_date == scan_date, prior_date

    candidates = [prior for prior in priors if prior.paths != scan.paths] or priors
    return PriorFiles(paths=max(candidates, key=rank_prior).paths) if candidates else None


def _read_header(path: Path) -> Header | RefusalError:
    try:
        return Header.from_dataset(read_instance(path))
    except RefusalError as error:
        return error


def _process_and_encode(job: ScanJob, refusal: RefusalError | None) -> tuple[Analysis, dict[str, bytes]]:
    """Run `job` in a worker, and return its analysis and the contents of its output files by suffix."""
    result = process_job(job, refusal)
    contents = {}
    for item in result.objects:
        contents[f"{item.type}.2.dcm" if f"{item.type}.dcm" in contents else f"{item.type}.dcm"] = item.content
        if item.type is ObjectType.SC:
            from sr_templates.rendering.png import encode_png

            contents["png"] = encode_png(item.content)
    return result.analysis, contents
