"""A row of the results table."""

from dataclasses import dataclass

TABLE_HEADER = "| Measure | The node | Reference | Times better |\n|---|---|---|---|"


@dataclass(frozen=True)
class Measurement:
    label: str
    unit: str
    value: float
    reference: float | None = None
    """The value of the baseline script or of Orthanc, in the same run."""

    def __str__(self) -> str:
        if self.reference is None:
            return f"| {self.label} | {self._format_value(self.value)} | | |"
        # Higher is better only for a rate.
        ratio = self.value / self.reference if self.unit.endswith("/s") else self.reference / self.value
        return (
            f"| {self.label} | {self._format_value(self.value)} | {self._format_value(self.reference)} | {ratio:.2f} |"
        )

    def _format_value(self, value: float) -> str:
        return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"
