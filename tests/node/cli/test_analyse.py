"""`node analyse` and `node demo`, run as a user runs them."""

import json
import os
import pty
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import cv2
import pytest
from pydicom import dcmread

from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import DEFAULT_LESIONS, LEFT_FEMUR, make_phantom
from tests.reports import assert_same_boxes
from tests.running_node import NODE_COMMAND
from tests.servers import TIMEOUT_SECONDS
from tests.spots import make_lesion


def run_node(*arguments, **options):
    command = [*NODE_COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)


def parse_records(process):
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.fixture(scope="module")
def scan_directory(tmp_path_factory):
    """Two scans whose files have one name, and files that are no scan."""
    root = tmp_path_factory.mktemp("scans")
    for name in ("a", "b"):
        (root / name).mkdir()
    make_nm_dataset(make_phantom(), PatientID="7").save_as(root / "a/IM1")
    for number, view in enumerate(make_view_datasets(make_phantom(seed=1)), 1):
        view.save_as(root / f"b/IM{number}")
    make_nm_dataset(make_phantom(counts=15_000)).save_as(root / "faint.dcm")
    make_nm_dataset(make_phantom()).save_as(root / "truncated.dcm")
    os.truncate(root / "truncated.dcm", 9000)
    shutil.copy(root / "b/IM2", root / "copy.dcm")
    (root / "[red]notes\x1b.txt").write_text("not DICOM")
    os.mkfifo(root / "pipe")
    return root


def test_directory_gives_a_line_for_each_scan_and_a_damaged_file_fails_alone(scan_directory, tmp_path):
    process = run_node("analyse", scan_directory, scan_directory / "a/IM1", "--json", "--out", tmp_path)
    assert (process.returncode, process.stderr) == (1, "")
    lines = parse_records(process)
    assert sorted((line["status"], len(line["files"]), len(line["written"])) for line in lines) == [
        ("analysed", 1, 4),
        ("analysed", 2, 4),
        ("failed", 1, 1),
        ("not_assessable", 1, 1),
        ("skipped", 1, 0),
        ("skipped", 1, 0),
    ]
    assert len(list(tmp_path.iterdir())) == 10
    for line in lines:
        assert line["model"]
        if line["status"] != "analysed":
            assert line["reason"]
            assert (line["score"], line["suspicious"], line["views"]) == (None, None, [])
            continue
        assert (line["reason"], line["suspicious"]) == (None, True)
        assert [set(view) for view in line["views"]] == [{"view", "sop_instance_uid", "frame", "score", "findings"}] * 2
        assert set(line["views"][0]["findings"][0]) >= {"lesion", "class", "score", "box", "site", "side"}
        _, overlay, capture, image_path = line["written"]
        assert_same_boxes(dcmread(overlay), line)
        assert (cv2.imread(image_path, cv2.IMREAD_COLOR_RGB) == dcmread(capture).pixel_array).all()


def test_out_names_results_after_their_source_and_replaces_only_the_same_scan(scan_directory, tmp_path):
    def list_images(*sources):
        records = parse_records(run_node("analyse", *sources, "--json", "--out", tmp_path, cwd=scan_directory))
        return [Path(record["written"][-1]).name for record in records]

    assert list_images("a") == ["IM1.png"]
    assert list_images("b", "a") == ["IM1-2.png", "IM1.png"]
    assert dcmread(tmp_path / "IM1.sr.dcm").PatientID == "7"


RIBS = [(column, row) for row in (210, 235, 260, 285) for column in (85, 105)]


def test_all_adds_faint_candidates_and_prior_compares_the_same_patient(scan_directory, tmp_path):
    later = tmp_path / "later.dcm"
    # Graded, so that one is a faint candidate whatever the model's exact scores.
    faint_spots = [make_lesion(column, row, anterior=peak, posterior=0) for peak, (column, row) in enumerate(RIBS, 4)]
    make_nm_dataset(
        make_phantom(lesions=(*DEFAULT_LESIONS, LEFT_FEMUR, *faint_spots), seed=2), PatientID="7", StudyDate="20990101"
    ).save_as(later)
    process = run_node("analyse", later, "--json", "--all", "--prior", scan_directory)
    assert process.returncode == 0
    [line] = parse_records(process)
    assert line["comparison"]["prior_study_uid"] == dcmread(scan_directory / "a/IM1").StudyInstanceUID
    assert ("femur", "left") in [(item["site"], item["side"]) for item in line["lesions"] if item["change"] == "new"]
    faint = [item["score"] for view in line["views"] for item in view["findings"] if item["lesion"] is None]
    assert min(faint) >= 0.01


def test_terminal_shows_a_progress_bar_and_a_table_without_markup_from_names(scan_directory):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    output = b""
    with subprocess.Popen(
        [*NODE_COMMAND, "analyse", scan_directory], stdout=terminal, stderr=terminal, env=environment
    ):
        os.close(terminal)
        with suppress(OSError), open(screen, "rb", buffering=0) as file:  # noqa: PTH123
            while chunk := file.read(65536):
                output += chunk
    for text in ("Analysing", "left rib", "[red]notes?.txt", "2 analysed, 2 skipped, 1 not assessable, 1 failed"):
        assert text.encode() in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.dcm"], "there is no file or directory missing.dcm"),
        (["a", "--out", "faint.dcm"], "faint.dcm"),
        (["a", "--prior", "[red]notes\x1b.txt"], "--prior holds no whole-body scan: not a DICOM file"),
    ],
)
def test_invalid_argument_gives_a_one_line_error(arguments, message, scan_directory):
    process = run_node("analyse", *arguments, cwd=scan_directory)
    assert (process.returncode, process.stdout) == (1, "")
    [line] = process.stderr.splitlines()
    assert message in line


def test_demo_prints_the_lesions_and_the_image_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    process = run_node("demo", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert process.returncode == 0, process.stderr
    assert "left rib" in process.stdout.partition("Lesion")[2]
    image_path = Path(process.stdout.splitlines()[-1].removeprefix("Picture: "))
    assert cv2.imread(image_path).shape[2] == 3
    assert [dcmread(file).Modality for file in sorted(image_path.parent.glob("*.dcm"))] == ["PR", "SR", "OT"]
