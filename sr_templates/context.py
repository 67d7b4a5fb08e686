"""The inputs that all objects of one result are built from."""

from dataclasses import dataclass
from functools import cached_property
from uuid import NAMESPACE_OID, uuid5

from pydicom import Dataset

from pipeline.analysis import Analysis, Change, Finding, Lesion, LesionClass, ViewAnalysis
from pipeline.scan import ViewPosition
from sr_templates.rendering.style import CLASS_NAMES
from sr_templates.result import ResultSettings, Signature


@dataclass(frozen=True, eq=False)
class Mark:
    """A lesion's finding on one view."""

    lesion: Lesion
    finding: Finding
    view: ViewAnalysis

    @property
    def tracking_id(self) -> str:
        return f"Lesion {self.lesion.number}"

    @property
    def tracking_uid(self) -> str:
        """The lesion's UID on the anterior view, and one derived from it on the posterior.

        OHIF merges measurement groups that share a tracking UID, and draws only the first.
        """
        if self.view.aspect is ViewPosition.ANTERIOR:
            return self.lesion.tracking_uid
        return f"2.25.{uuid5(NAMESPACE_OID, self.lesion.tracking_uid).int}"

    @property
    def label(self) -> str:
        """For example "3 suspicious, new". It spells out the class, because most viewers draw in one colour."""
        suffix = ", new" if self.lesion.change is Change.NEW else ""
        return f"{self.lesion.number} {CLASS_NAMES[self.finding.kind]}{suffix}"


@dataclass(frozen=True, kw_only=True)
class ResultContext:
    """An analysis, the instances that it was made from, and the state of its result."""

    analysis: Analysis
    sources: dict[str, Dataset]
    """By SOP Instance UID. The first supplies the patient and the study."""
    settings: ResultSettings
    signature: Signature | None
    predecessor: Dataset | None
    """The SR of the result that this one supersedes."""

    @property
    def first_source(self) -> Dataset:
        return next(iter(self.sources.values()))

    @cached_property
    def marks(self) -> list[Mark]:
        """The marks that the objects show, by lesion number. A benign mark needs the setting or a reader's comment."""
        lesions = {lesion.number: lesion for lesion in self.analysis.lesions}
        marks = [
            Mark(lesions[finding.lesion], finding, view)
            for view in self.analysis.views
            for finding in view.findings
            if finding.lesion is not None
        ]
        return sorted(filter(self._is_shown, marks), key=lambda mark: mark.lesion.number)

    def _is_shown(self, mark: Mark) -> bool:
        has_benign_comment = mark.lesion.kind is LesionClass.BENIGN and bool(mark.lesion.comment)
        return mark.finding.kind is not LesionClass.BENIGN or self.settings.benign_marks or has_benign_comment
