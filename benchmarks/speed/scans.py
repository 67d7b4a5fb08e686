"""The scans that the benchmarks send, each as a new patient's two-view NM object of 1 MB."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, cycle
from pathlib import Path

from pipeline.analysis import RefusalError
from pipeline.dicom.reading import read_scan
from pipeline.inference.model import Model
from pipeline.scan import Scan
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from training.data.bs80k import read_cases
from training.data.cases import Case


class ScanSource:
    def __init__(self, data_directory: Path | None) -> None:
        self.data_directory = data_directory
        if data_directory:
            unlabelled = [case for case in read_cases(data_directory) if case.split == "unlabelled"]
            self._scans = _cycle_accepted_scans(unlabelled)
        else:
            self._scans = (make_phantom(seed=seed) for seed in count())

    def __str__(self) -> str:
        return f"the unlabelled scans of {self.data_directory}" if self.data_directory else "phantoms"

    def write_files(self, directory: Path, file_count: int) -> list[Path]:
        directory.mkdir(parents=True, exist_ok=True)
        files = [directory / f"{index:05}.dcm" for index in range(file_count)]
        for file in files:
            make_nm_dataset(replace(next(self._scans), study_uid="")).save_as(file, enforce_file_format=True)
        return files


def _cycle_accepted_scans(cases: Sequence[Case]) -> Iterator[Scan]:
    """Cycle through `cases`, without the few that the node refuses, which cost less and give fewer objects."""
    model = Model()
    for case in cycle(cases):
        scan = case.read()
        with suppress(RefusalError):
            read_scan([make_nm_dataset(scan)], model)
            yield scan
