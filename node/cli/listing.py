"""Formats the outcomes of `node analyse`. Text from a file or its name is never interpreted as markup."""

import json
from collections.abc import Iterator

from rich import box
from rich.console import Group, RenderableType, group
from rich.table import Column, Table
from rich.text import Text

from node.cli.terminal import sanitize_text
from node.processing.batch import BatchOutcome
from pipeline.analysis import Analysis, Finding, LesionClass, Site, Status, ViewAnalysis
from pipeline.impression import format_location

_CLASS_STYLES = {LesionClass.METASTASIS: "bold red", LesionClass.EQUIVOCAL: "yellow", LesionClass.BENIGN: "green"}
_STATUS_STYLES = {Status.SKIPPED: "dim", Status.NOT_ASSESSABLE: "bold yellow", Status.FAILED: "bold red"}


def format_json_line(outcome: BatchOutcome, *, with_faint: bool) -> str:
    record = outcome.analysis.to_dict()
    for view in record["views"]:
        candidates = view.pop("faint")
        if with_faint:
            view["findings"] += candidates
    return json.dumps(record | {"files": list(map(str, outcome.files)), "written": list(map(str, outcome.written))})


def render_outcome(outcome: BatchOutcome, *, with_faint: bool) -> RenderableType:
    analysis = outcome.analysis
    heading = Text.assemble((", ".join(sanitize_text(str(file)) for file in outcome.files), "bold"), ": ")
    if analysis.status is Status.ANALYSED:
        heading.append(f"analysed by {analysis.made_by}, score {analysis.score:.2f}")
        parts: list[RenderableType] = [heading, render_findings(analysis, with_faint)]
    else:
        heading.append(analysis.status.replace("_", " "), _STATUS_STYLES[analysis.status])
        parts = [heading + f": {sanitize_text(analysis.reason or '')}"]
    parts += [Text(f"Wrote {sanitize_text(str(file))}", "dim") for file in outcome.written]
    return Group(*parts, *([Text()] if len(parts) > 1 else []))


@group()
def render_findings(analysis: Analysis, with_faint: bool = False) -> Iterator[RenderableType]:
    """Render a table of the marks, and the impression."""
    marks = [
        (finding, view) for view in analysis.views for finding in (*view.findings, *(view.faint if with_faint else ()))
    ]
    if marks:
        table = Table(
            Column("Lesion", justify="right"),
            *("Class", "Score", "Site", "View", "Box"),
            *(["Change"] if analysis.comparison else []),
            box=box.SIMPLE_HEAD,
            pad_edge=False,
            collapse_padding=True,
        )
        changes = {lesion.number: lesion.change for lesion in analysis.lesions}
        for finding, view in sorted(marks, key=lambda mark: (mark[0].lesion is None, mark[0].lesion)):
            change = [changes.get(finding.lesion or 0) or ""] if analysis.comparison else []
            table.add_row(*_render_cells(finding, view), *change, style=None if finding.lesion else "dim")
        yield table
    yield Text(analysis.impression)


def _render_cells(finding: Finding, view: ViewAnalysis) -> list[RenderableType]:
    return [
        str(finding.lesion or ""),
        Text(finding.kind, _CLASS_STYLES[finding.kind]) if finding.lesion else "faint",
        f"{finding.score:.2f}",
        format_location(finding.site, finding.side, finding.subsite if finding.site is Site.OUTSIDE_SKELETON else None)
        if finding.site
        else "",
        view.aspect,
        " ".join(f"{edge:.0f}" for edge in finding.box),
    ]
