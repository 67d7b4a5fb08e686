"""Score cases with the models that a command names, on all cores."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from node.config import Config
from node.errors import NodeError
from node.models.registry import ModelRegistry
from node.processing.pool import WorkerError, WorkerPool, count_usable_cores
from node.processing.tasks import ModelSpec
from pipeline.analyse import analyse_scan
from pipeline.analysis import RefusalError, Status
from training.data.cases import Case
from training.evaluation.figures import Evaluation
from training.evaluation.images import render_scan
from training.evaluation.scoring import ScanOutcome, score_analysis
from training.progress import ProgressReporter, process_items
from training.recipes.chest import score_chest


def find_model_directory(config: Config, name: str | None = None) -> Path:
    """Find the bundle that `name` identifies by ID or by path; the active bundle if None."""
    registry = ModelRegistry(config.node.data_dir)
    if name is None:
        return registry.get_active_directory()
    return Path(name).absolute() if Path(name).is_dir() else registry.find(name).directory


def evaluate_models(
    config: Config,
    directories: Sequence[Path],
    cases: Sequence[Case],
    reporter: ProgressReporter,
    *,
    with_images: bool = False,
) -> list[Evaluation]:
    """Evaluate each bundle on the same scans, at the site's threshold. A scan that fails is an omission."""
    specs = [ModelSpec(directory, config.model.threshold) for directory in directories]
    models = [spec.load() for spec in specs]
    with WorkerPool(
        max(1, min(count_usable_cores(), len(cases))), config.node.analysis_timeout_seconds * len(specs)
    ) as pool:

        def score_in_worker(case: Case) -> list[ScanOutcome] | RefusalError:
            try:
                return pool.run(_score_case, case, specs, with_images)
            except WorkerError as error:
                return RefusalError(Status.FAILED, str(error))

        responses = pool.map(score_in_worker, cases)

        def get_next_result(_: Case) -> list[ScanOutcome]:
            if isinstance(response := next(responses), RefusalError):
                raise response
            return response

        results = process_items("Scoring", cases, get_next_result, reporter)
    if not results:
        raise NodeError(f"none of {len(cases)} scans could be analysed" if cases else "there is no scan to analyse")
    return [Evaluation.from_model(model, [result[index] for result in results]) for index, model in enumerate(models)]


def _score_case(case: Case, specs: Sequence[ModelSpec], with_images: bool) -> list[ScanOutcome] | RefusalError:
    """Score one case with each model. If one of them reads only the chest, all are scored on the chest."""
    models = [spec.load() for spec in specs]
    try:
        scan = case.read()
        if any(model.card.recipe == "paper" for model in models):
            image = render_scan(scan) if with_images else b""
            return [replace(score_chest(case, scan, model), image=image) for model in models]
        analyses = [analyse_scan(scan, model) for model in models]
    except RefusalError as error:
        return error
    return [
        replace(score_analysis(case, analysis), image=render_scan(scan, analysis) if with_images else b"")
        for analysis in analyses
    ]
