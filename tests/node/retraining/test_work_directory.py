from dataclasses import replace

import pytest

from node.retraining.work_directory import open_work_directory, select_run_cases
from tests.labelled import make_phantom_case
from training.data.cases import NEGATIVE_LABELS
from training.progress import ProgressReporter

CASES = [make_phantom_case(number) for number in range(4)]


@pytest.fixture
def interrupted_data_directory(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_work_directory(tmp_path, "command") as directory:
        select_run_cases(directory, CASES[:2], ProgressReporter())
        (directory / "checkpoint").touch()
        raise KeyboardInterrupt
    return tmp_path


def test_select_run_cases_resumes_with_original_cases(interrupted_data_directory):
    reporter = ProgressReporter()
    with open_work_directory(interrupted_data_directory, "command") as directory:
        assert select_run_cases(directory, CASES, reporter) == CASES[:2]
        assert (directory / "checkpoint").exists()
    assert reporter.omissions == ["Left out 2 scans that came after the interrupted run began."]


@pytest.mark.parametrize(
    ("command", "cases"),
    [("another", CASES), ("command", CASES[1:]), ("command", [replace(CASES[0], labels=NEGATIVE_LABELS), CASES[1]])],
)
def test_select_run_cases_restarts_if_command_or_case_changed(interrupted_data_directory, command, cases):
    with open_work_directory(interrupted_data_directory, command) as directory:
        assert select_run_cases(directory, cases, ProgressReporter()) == cases
        assert not (directory / "checkpoint").exists()
