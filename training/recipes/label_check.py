"""Keep out of training the scans that are listed as normal but that the active model finds grossly abnormal."""

import random
from collections.abc import Sequence

from pipeline.analyse import analyse_scan
from pipeline.analysis import Analysis, LesionClass, RefusalError, Status
from training.data.cases import Case
from training.evaluation.images import render_scan
from training.evaluation.report import CaptionedImage
from training.recipes.context import TrainingContext

MAX_LESIONS_IN_NORMAL = 5
"""More is grade 2 of Soloway's extent of disease."""
MAX_INVOLVEMENT_IN_NORMAL_PERCENT = 0.7


def check_normals(context: TrainingContext, cases: Sequence[Case]) -> tuple[list[Case], list[CaptionedImage]]:
    """Return `cases` without the grossly abnormal normals, and an image of each of those.

    Only scan-level labels are checked. Boxed and signed scans were read on their pixels, and a validation scan is not
    trained on. A normal that there was no time to check is dropped too.
    """
    rejected = []

    def needs_check(case: Case) -> bool:
        is_exempt = case.name in context.kept_normals or case.study_uid in context.kept_normals
        return case.positive is False and case.split != "validation" and not is_exempt

    def check_case(case: Case) -> str:
        scan = case.read()
        analysis = analyse_scan(scan, context.parent_model)
        if reason := describe_gross_abnormality(analysis):
            rejected.append(CaptionedImage(case.name, reason, render_scan(scan, analysis)))
            raise RefusalError(Status.SKIPPED, f"it is listed as normal, but {reason}")
        return case.cache_key

    normals = list(filter(needs_check, cases))
    # `cases` has the held-out patients first, so a time limit in that order could leave none to train on.
    random.Random(context.seed).shuffle(normals)
    accepted_keys = set(context.process_items("Checking the normals", normals, check_case, time_fraction=0.15))
    return [case for case in cases if not needs_check(case) or case.cache_key in accepted_keys], sorted(rejected)


def describe_gross_abnormality(analysis: Analysis) -> str | None:
    """Describe what makes the scan too abnormal to be a normal with false positives; None if nothing does."""
    lesion_count = sum(lesion.kind is LesionClass.METASTASIS for lesion in analysis.lesions)
    involvement = analysis.burden.involvement_percent if analysis.burden else 0
    if analysis.superscan:
        return "the active model finds a superscan"
    if lesion_count > MAX_LESIONS_IN_NORMAL or involvement > MAX_INVOLVEMENT_IN_NORMAL_PERCENT:
        return f"the active model finds {lesion_count} lesions, in {involvement:.1f}% of the skeleton"
    return None
