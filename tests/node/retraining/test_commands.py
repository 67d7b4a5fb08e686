import json
import re
import subprocess
from datetime import date, timedelta
from pathlib import Path

import openpyxl
import pytest

from node.models.registry import ModelRegistry
from pipeline.inference.bundle import SHIPPED_BUNDLE
from pipeline.synthetic.phantom import LEFT_RIB
from tests.labelled import make_case_dataset, make_phantom_case, write_dicom_cases, write_image_set
from tests.network_trace import NetworkTrace
from tests.running_node import NODE_COMMAND, format_toml
from tests.servers import LOOPBACK, Orthanc
from training.data.cases import select_held_out_patients
from training.evaluation.safety import SCENARIOS


def run_node(directory, *arguments, prefix=(), env=None):
    (directory / "config.toml").touch()
    command = [*prefix, *NODE_COMMAND, *map(str, arguments), "--config", "config.toml"]
    return subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)


def read_report(process):
    assert process.returncode == 0, process.stderr
    return Path(re.search(r"^report: (.+)$", process.stdout, re.MULTILINE)[1]).read_text()


def read_json(process):
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_site_validates_ticks_normals_and_trains_on_its_archive(tmp_path):
    normals = [make_phantom_case(n, ()) for n in range(6)]
    first, second, *_ = [case.patient for case in normals[1:] if case.patient not in select_held_out_patients(normals)]
    # Two of the normals contain a lesion, and one is mislabelled.
    odd, excluded = (make_phantom_case(n, [LEFT_RIB], patient=first, name=f"<b>{n}") for n in (10, 11))
    mislabelled = make_phantom_case(12, SCENARIOS[-1].lesions)
    ticked = [*normals, odd, excluded, mislabelled]
    (tmp_path / "labelled.csv").write_text("Accession;ER status;Bone mets\nA20;negative;1\nA0;positive;0\n")
    write_dicom_cases(
        tmp_path / "unsorted", [make_phantom_case(30, (), patient=second), make_phantom_case(31, patient=second)]
    )
    write_dicom_cases(tmp_path / "positives", [make_phantom_case(40, patient=second)])
    trace = NetworkTrace(tmp_path)
    with Orthanc(tmp_path / "orthanc", move_destinations={"BONESCAN": 1}) as archive:
        archive.store(*map(make_case_dataset, (*ticked, make_phantom_case(20))))
        (tmp_path / "config.toml").write_text(f"archive = {format_toml(archive.peer | {'studies_per_minute': 6000})}")
        validation = run_node(
            tmp_path, "evaluate", "--studies", "labelled.csv", "--label-column", "Bone mets", "--json"
        )
        listing = run_node(tmp_path, "find-normals", "normals.xlsx", "--since", date.today() - timedelta(days=1))
        assert listing.returncode == 0, listing.stderr
        workbook = openpyxl.load_workbook(tmp_path / "normals.xlsx")
        rows = {row[0].value: row for row in workbook.active.iter_rows(min_row=2)}
        for case in ticked:
            rows[case.name][5].value = "x"
        workbook.active.append(["ABSENT", None, None, None, None, "x"])
        workbook.save(tmp_path / "normals.xlsx")
        options = "--normals", "normals.xlsx", "--positives", "positives", "--unlabelled", "unsorted", "--steps", 2
        training = run_node(
            tmp_path, "train", *options, "--exclude", "<b>11", prefix=trace.prefix, env=trace.environment
        )

    figures = read_json(validation)["figures"]
    assert figures["Patient sensitivity"]["value"] == figures["Patient specificity"]["value"] == 1
    assert figures["Lesion sensitivity"] is None
    assert "label column 'Bone mets': 1 positive and 1 negative" in validation.stderr
    assert "node evaluate --release" in validation.stderr
    assert len(rows) == 10 and rows["A20"][3].value > rows["A0"][3].value

    report = read_report(training)
    assert "label column 'Normal': 0 positive and 10 negative studies; skipped 1 rows" in training.stderr
    assert int(re.search(r"^mined (\d+) negatives$", training.stdout, re.MULTILINE)[1]) > 0
    assert "took 1 pseudo-negatives from 2 unlabelled scans" in training.stdout
    assert "trained on 1 positive scans without boxes" in training.stdout
    assert "left out A12, listed as normal" in training.stdout
    assert re.search(r'listed as normal" src="data:image/jpeg[^>]+>\s*<figcaption><strong>A12<', report)
    assert "2 of the scans are from the validation list" in report
    assert "Real sensitivity was not measured" not in report + training.stdout
    assert "&lt;b&gt;10" in report and "<b>" not in report and "&lt;b&gt;11" not in report
    assert "Could not get ABSENT" in report
    assert "Left out 1 scans of patients on whom this site validates" in report
    assert trace.get_addresses() == {(LOOPBACK, archive.port)}
    assert [entry.active for entry in ModelRegistry(tmp_path / "data").list_entries()] == [True, False]
    assert not list((tmp_path / "data" / "training").iterdir())


def test_evaluate_names_errors_first_and_threshold_reuses_its_studies(tmp_path):
    write_dicom_cases(tmp_path / "normals", [make_phantom_case(1, ()), make_phantom_case(2, [LEFT_RIB])])
    write_dicom_cases(tmp_path / "positives", [make_phantom_case(3), make_phantom_case(4, ())])
    options = "--normals", "normals", "--positives", "positives", "--model", SHIPPED_BUNDLE, "--model", SHIPPED_BUNDLE
    evaluation = run_node(tmp_path, "evaluate", *options, "--report", tmp_path / "report.html")

    report = read_report(evaluation)
    assert re.findall(r"<tr><th>(A\d)</th>", report) == ["A4", "A2", "A3", "A1"]
    assert (report.count("data:image/jpeg"), report.count("<polyline"), report.count("<td>1 misses")) == (8, 2, 2)
    assert "not measured" not in report + evaluation.stdout
    assert "Miss: A4" in evaluation.stdout and "False alarm: A2" in evaluation.stdout

    chosen = read_json(run_node(tmp_path, "threshold", "--sensitivity", 0.5, "--json"))
    assert chosen["threshold"] > chosen["current"]["threshold"]
    assert (chosen["sensitivity"]["value"], chosen["true_negatives"] + chosen["false_positives"]) == (0.5, 2)
    assert "Released 4 patients" in run_node(tmp_path, "evaluate", "--release").stdout


@pytest.fixture
def boxed_set(tmp_path):
    splits = ["train"] * 2 + ["validation"] * 2
    cases = [make_phantom_case(n, split=split) for n, split in enumerate(splits)]
    cases += [make_phantom_case(10 + n, (), split=split) for n, split in enumerate(splits)]
    return write_image_set(tmp_path / "set", [*cases, make_phantom_case(20, labels={}, split="unlabelled")])


def test_train_paper_recipe_from_scratch_is_never_promoted(tmp_path, boxed_set):
    training = run_node(tmp_path, "train", "--data", boxed_set, "--recipe", "paper", "--steps", 4)
    assert "reads only the chest" in read_report(training)
    assert all(f"Stage {stage} of 3" in training.stderr for stage in (1, 2, 3))
    new = ModelRegistry(tmp_path / "data").list_entries()[-1]
    assert "only the chest" in run_node(tmp_path, "models", "promote", new.id, "--force").stderr


def test_evaluate_boxed_set_uses_its_validation_split(tmp_path, boxed_set):
    evaluation = run_node(tmp_path, "evaluate", "--data", boxed_set, "--report", tmp_path / "report.html")
    assert "4 scans, 2 positive, 2 negative, 12 boxed lesions" in evaluation.stdout
    assert read_report(evaluation).count("<polyline") == 2


def test_evaluate_folds_scores_each_labelled_patient_once(tmp_path, boxed_set):
    result = read_json(run_node(tmp_path, "evaluate", "--data", boxed_set, "--folds", 2, "--steps", 1, "--json"))
    assert result["scans"] == len({study["name"] for study in result["studies"]}) == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "give --normals or --data"),
        (["train", "--data", "."], "no labelled set"),
        (["evaluate"], "--data"),
        (["threshold"], "no validation studies"),
        (["threshold", "--sensitivity", "90"], "give a fraction"),
        (["find-normals", "list.txt", "--since", "2026-01-01"], "must end in .xlsx or .csv"),
    ],
)
def test_command_without_usable_input_names_remedy(tmp_path, arguments, message):
    process = run_node(tmp_path, *arguments)
    assert process.returncode == 1
    assert message in process.stderr and process.stderr.count("\n") == 1
