"""Generates a bone scan of no patient: the average of hundreds, with lesions and Poisson noise added."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from pydicom.uid import generate_uid

from pipeline.analysis import Side, Site
from pipeline.preprocessing.transform import CANVAS_MM
from pipeline.scan import Image, Scan, View, ViewPosition

AVERAGE = Path(__file__).with_suffix(".png")
"""The square root of the average's counts, anterior beside posterior. `training.phantom` writes it."""

_COLUMNS = 256


@dataclass(frozen=True, kw_only=True)
class PhantomLesion:
    """A lesion to add, positioned in the anterior view's pixels."""

    site: Site
    side: Side | None
    column: float
    row: float
    anterior: float
    posterior: float
    """Its peak in each view, in counts per pixel for a view of one million counts."""
    sigma: float = 2.8

    def get_centre(self, aspect: ViewPosition) -> tuple[float, float]:
        """Return x and y in the view `aspect`."""
        return self.column if aspect is ViewPosition.ANTERIOR else _COLUMNS - self.column, self.row


LEFT_RIB = PhantomLesion(site=Site.RIB, side=Side.LEFT, column=168, row=262, anterior=35, posterior=95)
LUMBAR_SPINE = PhantomLesion(
    site=Site.LUMBAR_SPINE, side=None, column=128, row=345, anterior=45, posterior=140, sigma=3.6
)
RIGHT_PELVIS = PhantomLesion(
    site=Site.PELVIS, side=Side.RIGHT, column=92, row=405, anterior=90, posterior=50, sigma=3.2
)
LEFT_FEMUR = PhantomLesion(site=Site.FEMUR, side=Side.LEFT, column=173, row=520, anterior=80, posterior=55)
RIGHT_TIBIA = PhantomLesion(site=Site.LOWER_LEG_OR_FOOT, side=Side.RIGHT, column=91, row=690, anterior=80, posterior=45)
DEFAULT_LESIONS = (LEFT_RIB, LUMBAR_SPINE, RIGHT_PELVIS)


def make_phantom(*, lesions: Sequence[PhantomLesion] = DEFAULT_LESIONS, seed: int = 0, counts: float = 1.5e6) -> Scan:
    """Make a scan in a new study. `counts` is the mean of the two views' totals, without the lesions."""
    average = np.square(np.asarray(cv2.imread(str(AVERAGE), cv2.IMREAD_GRAYSCALE), np.float32))
    average *= 2e6 / average.sum()
    rng = np.random.default_rng(seed)
    views = []
    for aspect, image in zip(ViewPosition, np.hsplit(average, 2), strict=True):
        for lesion in lesions:
            image += _render_lesion(lesion, aspect, len(image))
        noisy = rng.poisson(image * (counts / 1e6)).astype(np.float32)
        views.append(View(aspect=aspect, counts=noisy, spacing_mm=(CANVAS_MM, CANVAS_MM)))
    return Scan(study_uid=generate_uid(prefix=None), views=tuple(views))


def _render_lesion(lesion: PhantomLesion, aspect: ViewPosition, rows: int) -> Image:
    profile_x, profile_y = (
        np.exp(-0.5 * ((np.arange(size, dtype=np.float32) + 0.5 - centre) / lesion.sigma) ** 2)
        for size, centre in zip((_COLUMNS, rows), lesion.get_centre(aspect), strict=True)
    )
    peak = lesion.anterior if aspect is ViewPosition.ANTERIOR else lesion.posterior
    return np.outer(profile_y, peak * profile_x).astype(np.float32)
