"""A whole-body acquisition, as read from its DICOM objects."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.float32]


class ViewPosition(StrEnum):
    """The side of the body that a detector faced."""

    ANTERIOR = "anterior"
    POSTERIOR = "posterior"


class Box(NamedTuple):
    """A rectangle in DICOM pixel coordinates: 0,0 is the outer corner of the first pixel."""

    x0: float
    y0: float
    x1: float
    y1: float

    @classmethod
    def from_centre(cls, x: float, y: float, width: float, height: float) -> "Box":
        return cls(x - width / 2, y - height / 2, x + width / 2, y + height / 2)

    @property
    def centre(self) -> tuple[float, float]:
        return (self.x0 + self.x1) / 2, (self.y0 + self.y1) / 2

    @property
    def width(self) -> float:
        return self.x1 - self.x0

    @property
    def height(self) -> float:
        return self.y1 - self.y0


@dataclass(frozen=True, eq=False, kw_only=True)
class View:
    """One image of the whole body, and where it is stored."""

    aspect: ViewPosition
    counts: Image
    """The pixels in stored order, never negative."""
    spacing_mm: tuple[float, float]
    """Between rows, then between columns, as in PixelSpacing."""
    sop_instance_uid: str = ""
    frame: int = 1
    first_column: int = 0
    """Where `counts` starts in a frame that holds two views side by side."""
    mirrored: bool = False
    """Stored as the mirror image of what its detector saw."""

    def contains(self, box: Box) -> bool:
        """Tell whether the centre of a box, in the stored pixels of the frame, lies on this view."""
        (x, y), (rows, columns) = box.centre, self.counts.shape
        return bool(0 <= x - self.first_column < columns and 0 <= y < rows)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan:
    """One or two views of one acquisition, the anterior first."""

    study_uid: str
    views: tuple[View, ...]
    sides_known: bool = True
    """False when neither tags nor pixels settle which side is the patient's left."""
    warnings: tuple[str, ...] = ()
