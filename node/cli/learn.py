"""`node train`, `node evaluate`, `node threshold` and `node find-normals`."""

import math
import time
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from node.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from node.errors import NodeError

if TYPE_CHECKING:
    from node.retraining.sources import LabelledStudies

_DEFAULT_MINUTES = 60
_START_AND_EXIT_SECONDS = 3
_DATE_FORMATS = ["%Y-%m-%d", "%Y%m%d"]

DataOption = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", exists=True, file_okay=False, help="A labelled set: boxes.json and its images."),
]
StudiesOption = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="LIST", exists=True, dir_okay=False, help="A CSV or .xlsx list of studies, each positive or negative."
    ),
]
NormalsOption = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", exists=True, help="Negative scans: a DICOM directory, or a list of studies."),
]
PositivesOption = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", exists=True, help="Positive scans: a DICOM directory, or a list of studies."),
]
LabelColumnOption = Annotated[
    str | None, typer.Option(metavar="HEADING", help="The column of the lists that holds the labels.")
]
FromScratchOption = Annotated[
    bool, typer.Option("--from-scratch", help="Train a new detector, in three stages. Needs boxes.")
]
MinutesOption = Annotated[
    float | None,
    typer.Option(metavar="N", min=0.1, help="The time limit of the whole run; 60 unless --steps is given."),
]
StepsOption = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Train for this many steps. A seed then reproduces the run.")
]
UntilOption = Annotated[
    datetime | None, typer.Option(metavar="YYYY-MM-DD", formats=_DATE_FORMATS, help="The last day; today when absent.")
]


def train(
    data: DataOption = None,
    studies: StudiesOption = None,
    normals: NormalsOption = None,
    positives: PositivesOption = None,
    label_column: LabelColumnOption = None,
    unlabelled: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", exists=True, help="A DICOM directory of unlabelled scans.")
    ] = None,
    since: Annotated[
        datetime | None,
        typer.Option(metavar="YYYY-MM-DD", formats=_DATE_FORMATS, help="Fetch unlabelled scans from this day on."),
    ] = None,
    until: UntilOption = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out the scan with this name in the report.")
    ] = None,
    keep_normal: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Train on this normal although the model finds it grossly abnormal."),
    ] = None,
    from_scratch: FromScratchOption = False,
    recipe: Annotated[
        Literal["lean", "paper"], typer.Option(help="paper: Cheng et al.'s YOLO on the chest, for comparison.")
    ] = "lean",
    minutes: MinutesOption = None,
    steps: StepsOption = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31, help="Another seed gives another run on the same data.")] = 0,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Train a model on this site's scans and report how it compares. Signed scans are always used."""
    end_time = time.monotonic() + _get_time_limit(minutes, steps) - _START_AND_EXIT_SECONDS
    if until and not since:
        raise NodeError("--until needs --since")
    from node.config import Config
    from node.retraining.train import TrainingRequest, run_training
    from training.progress import Deadline

    request = TrainingRequest(
        boxed_sets=data or [],
        studies=_make_labelled_studies(studies, normals, positives, label_column),
        unlabelled=unlabelled or [],
        since=since.date() if since else None,
        until=until.date() if until else None,
        excluded_names=exclude or [],
        kept_normals=keep_normal or [],
        from_scratch=from_scratch,
        recipe=recipe,
        max_steps=steps,
        seed=seed,
    )
    run_training(Config.load(config), request, Deadline(end_time))


def evaluate(
    data: DataOption = None,
    studies: StudiesOption = None,
    normals: NormalsOption = None,
    positives: PositivesOption = None,
    label_column: LabelColumnOption = None,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="A listed model or a bundle directory. Give two to compare them."),
    ] = None,
    folds: Annotated[
        int | None, typer.Option(metavar="K", min=2, help="Cross-validate training by patient, from the model.")
    ] = None,
    from_scratch: FromScratchOption = False,
    minutes: MinutesOption = None,
    steps: StepsOption = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Also write HTML, with the curves and each study's image."),
    ] = None,
    release: Annotated[
        bool, typer.Option("--release", help="Only release the given studies' patients for training, or all patients.")
    ] = False,
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Measure the active or another model on labelled scans.

    The patients of --studies, --normals and --positives become the site's validation list, and are kept out of
    training. --from-scratch, --minutes and --steps apply to --folds.
    """
    if not (data or studies or normals or positives or release):
        raise NodeError("give the scans to measure on: --studies LIST, --normals and --positives, or --data DIR")
    if (from_scratch or steps) and not folds:
        raise NodeError("--from-scratch and --steps need --folds")
    if model and len(model) > (1 if folds else 2):
        raise NodeError(f"--model is given {len(model)} times; two can be compared, and --folds starts from one")
    if release and data:
        raise NodeError("--release does not take --data, whose patients are never kept out of training")
    _check_parent_directory("--report", report)
    from node.config import Config
    from node.retraining.evaluate import CrossValidationOptions, EvaluationRequest, release_patients, run_evaluation

    labelled_studies = _make_labelled_studies(studies, normals, positives, label_column)
    if release:
        release_patients(Config.load(config), labelled_studies)
        return
    seconds = _get_time_limit(minutes, steps)
    request = EvaluationRequest(
        models=model or [],
        boxed_sets=data or [],
        studies=labelled_studies,
        cross_validation=(
            CrossValidationOptions(fold_count=folds, seconds=seconds, max_steps=steps, from_scratch=from_scratch)
            if folds
            else None
        ),
        report=report,
        as_json=as_json,
    )
    run_evaluation(Config.load(config), request)


def threshold(
    sensitivity: Annotated[float, typer.Option(metavar="S", help="The target patient sensitivity, such as 0.9.")] = 0.9,
    studies: StudiesOption = None,
    normals: NormalsOption = None,
    positives: PositivesOption = None,
    label_column: LabelColumnOption = None,
    model: Annotated[str | None, typer.Option(metavar="ID", help="A listed model or a bundle directory.")] = None,
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Choose the threshold for a target sensitivity, on the given studies or on the site's validation list."""
    if not 0 < sensitivity <= 1:
        raise NodeError(f"--sensitivity is {sensitivity:g}; give a fraction above 0 and up to 1, such as 0.9")
    from node.config import Config
    from node.retraining.threshold import run_threshold_selection

    labelled_studies = _make_labelled_studies(studies, normals, positives, label_column)
    run_threshold_selection(
        Config.load(config), labelled_studies, sensitivity=sensitivity, model=model, as_json=as_json
    )


def find_normals(
    output: Annotated[Path, typer.Argument(metavar="FILE", help="The .xlsx or .csv file to create.")],
    since: Annotated[datetime, typer.Option(metavar="YYYY-MM-DD", formats=_DATE_FORMATS, help="The first day.")],
    until: UntilOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """List the archive's bone scans with their scores, to be ticked and given to `node train --normals`."""
    if output.suffix.lower() not in (".xlsx", ".csv"):
        raise NodeError(f"{output} must end in .xlsx or .csv")
    if output.exists():
        raise NodeError(f"{output} already exists, and may hold ticks; give another name")
    _check_parent_directory("FILE", output)
    from node.config import Config
    from node.retraining.find_normals import run_normal_search

    run_normal_search(Config.load(config), since.date(), until.date() if until else date.today(), output)


def _make_labelled_studies(
    mixed: list[Path] | None, normals: list[Path] | None, positives: list[Path] | None, label_column: str | None
) -> "LabelledStudies":
    from node.retraining.sources import LabelledStudies

    return LabelledStudies(
        mixed=mixed or [], normals=normals or [], positives=positives or [], label_column=label_column
    )


def _get_time_limit(minutes: float | None, steps: int | None) -> float:
    """Get the time limit in seconds. A step limit alone sets none, since the run would then depend on the machine."""
    return math.inf if steps and not minutes else 60 * (minutes or _DEFAULT_MINUTES)


def _check_parent_directory(option: str, path: Path | None) -> None:
    if path and not path.parent.is_dir():
        raise NodeError(f"{option}: there is no directory {path.parent}")
