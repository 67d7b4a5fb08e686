"""The lines that a viewer draws beside the scan. Without them, a superscan would look like a normal scan."""

from sr_templates.codes import get_conclusion
from sr_templates.context import ResultContext


def format_caption(context: ResultContext) -> list[str]:
    """Format the conclusion, the number of warnings and the status, a line for each."""
    analysis = context.analysis
    lines = [get_conclusion(analysis).meaning + (": superscan pattern" if analysis.superscan else "")]
    if count := len(analysis.warnings):
        lines.append(f"{count} warning{'s' if count > 1 else ''} in the report")
    return [*lines, f"{'Verified' if context.signature else 'UNVERIFIED'}. For research use only"]
