"""The result lifecycle: builds the job for a scan's next result, and records that result with its deliveries.

A result is a function of the scan's views, its prior, the model and the review. A new result supersedes the current
one, except that only a signature supersedes a signed result: until then the new one is a draft for the reader.
"""

from dataclasses import dataclass, replace

from sqlalchemy.orm import Session

from node.config import Config
from node.models.registry import ModelRegistry, is_intact
from node.processing.pool import count_usable_cores
from node.processing.priors import (
    PriorReference,
    get_used_prior,
    load_prior_files,
    requeue_later_scans,
    select_prior,
)
from node.processing.settings import load_result_settings
from node.processing.tasks import ModelSpec, Review, ScanJob, StoredObject, StoredResult
from node.review.reopening import reopen_review
from node.storage.database.scans import (
    DeliveryRow,
    DeliveryState,
    ResultObjectRow,
    ResultRow,
    ResultState,
    ScanRow,
    ScanState,
)
from node.storage.directory import DataDirectory
from node.storage.overview import list_destination_names
from pipeline.analysis import Analysis, Status
from sr_templates.result import ObjectType

_VIEWS_PER_SCAN = 2


@dataclass(frozen=True, kw_only=True)
class ResultPlan:
    """A job, and the stored state that it was built from."""

    job: ScanJob
    input_version: int
    prior: PriorReference | None


def get_active_model(config: Config) -> ModelSpec:
    directory = ModelRegistry(config.node.data_dir).get_active_directory()
    return ModelSpec(directory, config.model.threshold, cores=min(count_usable_cores(), _VIEWS_PER_SCAN))


def get_result_model(config: Config, result: ResultRow) -> ModelSpec:
    """Return the model and the threshold that made `result`, whatever has been promoted since."""
    active = get_active_model(config)
    return replace(
        active, directory=active.directory.with_name(result.model_id), threshold=result.analysis["threshold"]
    )


def plan_next_result(session: Session, config: Config, scan: ScanRow) -> ResultPlan:
    """Plan the result of a queued scan. It keeps the signed review and its model if the views are unchanged."""
    model, review = get_active_model(config), None
    previous = next((result for result in reversed(scan.results) if result.analysis["views"]), None)
    if previous and previous.review and previous.instance_ids == scan.input_ids:
        reviewed_model = get_result_model(config, previous)
        if is_intact(reviewed_model.directory):
            model, review = reviewed_model, Review.from_dict(previous.review)
    prior, warnings = select_prior(session, scan)
    plan = _make_plan(session, config, scan, model, review, prior, warnings)
    return replace(plan, job=replace(plan.job, with_objects=not scan.has_current_signature))


def plan_reviewed_result(session: Session, config: Config, scan: ScanRow, review: Review) -> ResultPlan:
    """Plan the result of `review`, with the model and the prior of the result that the reader sees."""
    shown = scan.results[-1]
    model, prior = get_result_model(config, shown), get_used_prior(shown)
    return _make_plan(session, config, scan, model, review, prior, tuple(shown.prior_warnings))


def finish_scan(session: Session, config: Config, scan: ScanRow, plan: ResultPlan, stored: StoredResult) -> bool:
    """Take a queued scan out of the queue, and return whether `stored` became its next result."""
    analysis = stored.analysis
    if analysis.status is Status.SKIPPED:
        skip_scan(session, scan, analysis.reason)
        return False
    scan.set_state(ScanState(analysis.status), analysis.reason)
    if not plan.job.review or scan.score is None:
        scan.score, scan.suspicious = analysis.score, analysis.suspicious
    if _equals_latest_result(scan, analysis):
        _record_prior(session, scan.results[-1], plan)
        requeue_later_scans(session, scan)
        return False
    record_result(session, config, scan, plan, stored)
    reopen_review(session, scan)
    return True


def skip_scan(session: Session, scan: ScanRow, reason: str | None) -> None:
    """Mark `scan` as skipped. An unsigned result that it had is no longer sent."""
    scan.set_state(ScanState.SKIPPED, reason)
    if scan.current_result and not scan.has_current_signature:
        scan.current_result.supersede()
    requeue_later_scans(session, scan)


def record_result(session: Session, config: Config, scan: ScanRow, plan: ResultPlan, stored: StoredResult) -> ResultRow:
    """Add `stored` as the next result of `scan`, with a delivery for each destination that is configured now."""
    review = plan.job.review
    signed = bool(review and review.signature)
    is_draft = scan.has_current_signature and not signed
    for earlier in scan.results:
        if earlier.state is ResultState.DRAFT or (earlier.state is ResultState.CURRENT and not is_draft):
            earlier.supersede(list_destination_names(config, ObjectType.SUPERSESSION))
    result = ResultRow(
        number=len(scan.results) + 1,
        state=ResultState.DRAFT if is_draft else ResultState.CURRENT,
        analysis=stored.analysis.to_dict(),
        signed=signed,
        model_id=stored.analysis.model,
        instance_ids=scan.input_ids,
        review=review.to_dict() if review else None,
        objects=[
            make_object_row(item, list_destination_names(config, item.type, signed=signed)) for item in stored.objects
        ],
    )
    if any(instance.held for instance in scan.inputs):
        for delivery in result.deliveries:
            delivery.state = DeliveryState.HELD
    _record_prior(session, result, plan)
    scan.results.append(result)
    session.flush()
    requeue_later_scans(session, scan)
    return result


def make_object_row(stored: StoredObject, destinations: list[str]) -> ResultObjectRow:
    return ResultObjectRow(**vars(stored), deliveries=[DeliveryRow(destination=name) for name in destinations])


def _make_plan(
    session: Session,
    config: Config,
    scan: ScanRow,
    model: ModelSpec,
    review: Review | None,
    prior: PriorReference | None,
    warnings: tuple[str, ...],
) -> ResultPlan:
    directory = DataDirectory(config.node.data_dir)
    prior_files = load_prior_files(session, directory, scan, prior)
    if prior and not prior_files:
        warnings = tuple(dict.fromkeys([*warnings, "The prior scan was not compared: the node no longer holds it."]))
    predecessor = _find_last_report(session, scan)
    job = ScanJob(
        paths=tuple(directory / instance.file for instance in scan.inputs),
        model=model,
        model_id=model.directory.name,
        settings=load_result_settings(config),
        prior=prior_files,
        review=review,
        predecessor=directory / predecessor if predecessor else None,
        warnings=warnings,
    )
    return ResultPlan(job=job, input_version=scan.input_version, prior=prior)


def _record_prior(session: Session, result: ResultRow, plan: ResultPlan) -> None:
    # Retention may have removed the prior while the job ran.
    prior_result = session.get(ResultRow, plan.prior.result_id) if plan.prior and plan.prior.result_id else None
    result.prior_study_uid = plan.prior.study_uid if plan.prior else None
    result.prior_result_id = prior_result.id if prior_result else None
    result.prior_scan_id = prior_result.scan_id if prior_result and result.analysis["comparison"] else None
    result.prior_warnings = list(plan.job.warnings)


def _equals_latest_result(scan: ScanRow, analysis: Analysis) -> bool:
    """Return whether the scan's latest result is still valid and says the same of the same instances."""
    if not scan.results:
        return False
    latest = scan.results[-1]
    is_valid = latest.state is ResultState.CURRENT or (latest.state is ResultState.DRAFT and scan.has_current_signature)
    return is_valid and latest.instance_ids == scan.input_ids and Analysis.from_dict(latest.analysis) == analysis


def _find_last_report(session: Session, scan: ScanRow | None) -> str | None:
    """Return the file of the last SR of `scan`, or else of the scans that it corrects."""
    while scan:
        if reports := [row.file for result in scan.results for row in result.objects if row.type is ObjectType.SR]:
            return reports[-1]
        scan = session.get(ScanRow, scan.replaces_id) if scan.replaces_id else None
    return None
