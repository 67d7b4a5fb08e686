"""Puts a scan's views on one canvas: one pixel size, upright, centred on the midline, and one intensity scale."""

from dataclasses import dataclass

import cv2
import numpy as np

from pipeline.analysis import RefusalError, Status
from pipeline.preprocessing.transform import AffineTransform, Matrix, make_rotation, make_scaling, make_translation
from pipeline.scan import Image, Scan, View, ViewPosition

MAX_UPTAKE = 12.0
"""Multiples of a view's level above which the networks' input saturates: the training images were clipped near here."""
_NETWORK_STRIDE = 32
_COARSE = 4
"""Canvas pixels along the side of a coarse one, on which the geometry is solved."""
_MIN_BODY_PIXELS = 256
"""Coarse ones; an adult covers about 6,000."""
_MAX_TILT = np.radians(12)


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedView:
    """A view on the canvas, as its detector saw it.

    The views of a scan share the canvas's shape. The body's axis of symmetry runs down its middle, and mirroring one
    view lays it on the other. The patient's right is on the left in the anterior, and on the right in the posterior.
    """

    view: View
    transform: AffineTransform
    counts: Image
    level: float
    """The 75th percentile of the body's counts."""
    top: float
    bottom: float
    """The canvas rows of the crown and the soles, or of where the scan stops."""

    @property
    def intensity(self) -> Image:
        return compute_intensity(self.counts, self.level)


def compute_intensity(counts: Image, level: float) -> Image:
    """Return sqrt(smoothed counts / level): independent of dose and scan time, with about the same noise everywhere."""
    smoothed = cv2.GaussianBlur(counts, (0, 0), 0.8)
    return np.asarray(np.sqrt(np.clip(smoothed / np.float32(level), 0, MAX_UPTAKE)), np.float32)


def prepare_views(scan: Scan) -> tuple[PreparedView, ...]:
    coarse = [_make_coarse_transform(view) for view in scan.views]
    images, levels = zip(*map(_extract_body, coarse, scan.views), strict=True)
    if len(coarse) == 2:
        coarse[1] = coarse[1].compose(_register_views(images[1], onto=images[0]), coarse[0].shape)
        body = (images[0] + _extract_body(coarse[1], scan.views[1])[0]) / 2
    else:
        body = images[0]
    upright = make_scaling(_COARSE, _COARSE) @ _find_symmetry_axis(body)

    rows, columns = np.nonzero(body > 0)
    x, y = AffineTransform(upright, (0, 0)).map_points(np.c_[columns, rows] + 0.5).T
    top, bottom = np.quantile(y, [0.001, 0.999]).tolist()
    # The margin keeps the whole of a hot spot at the body's edge.
    height, width = (
        int(np.ceil((size + 8) / _NETWORK_STRIDE)) * _NETWORK_STRIDE for size in (np.ptp(y), 2 * np.abs(x).max())
    )
    first_row = (y.min() + y.max() - height) / 2

    prepared = []
    for view, transform, level in zip(scan.views, coarse, levels, strict=True):
        mirror = make_scaling(1 if view.aspect is ViewPosition.ANTERIOR else -1, 1)
        final = transform.compose(make_translation(width / 2, -first_row) @ mirror @ upright, (height, width))
        prepared.append(
            PreparedView(
                view=view,
                transform=final,
                counts=final.resample(view),
                level=level,
                top=top - first_row,
                bottom=bottom - first_row,
            )
        )
    return tuple(prepared)


def _make_coarse_transform(view: View) -> AffineTransform:
    """Make the transform to a coarse image that faces the way an anterior view does."""
    transform = AffineTransform.from_view(view)
    rows, columns = transform.shape
    matrix = make_scaling(1 / _COARSE, 1 / _COARSE)
    if view.aspect is ViewPosition.POSTERIOR:
        matrix = matrix @ make_translation(columns, 0) @ make_scaling(-1, 1)
    return transform.compose(matrix, (-(-rows // _COARSE), -(-columns // _COARSE)))


def _extract_body(coarse: AffineTransform, view: View) -> tuple[Image, float]:
    """Return the body with its hot spots clipped and zeros around it, and its level in counts a canvas pixel."""
    smoothed = np.asarray(cv2.GaussianBlur(coarse.resample(view), (0, 0), 0.7)) / _COARSE**2
    # Neither padding nor a hot bladder moves this: half of all root-counts lie in pixels brighter than it.
    roots = np.sort(np.sqrt(smoothed[smoothed > 0]))
    if roots.size < _MIN_BODY_PIXELS:
        raise RefusalError(Status.NOT_ASSESSABLE, f"the {view.aspect} view shows no body")
    cumulative = np.cumsum(roots, dtype=np.float64)
    typical = float(roots[np.searchsorted(cumulative, cumulative[-1] / 2)]) ** 2
    body = smoothed > 0.25 * typical
    level = float(np.percentile(smoothed[body], 75))
    return np.where(body, np.sqrt(np.minimum(smoothed / level, 2)), 0).astype(np.float32), level


def _register_views(image: Image, *, onto: Image) -> Matrix:
    """Return the translation at which the edges of two views correlate best."""
    rows, columns = (cv2.getOptimalDFTSize(max(sizes)) for sizes in zip(image.shape, onto.shape, strict=True))
    fixed, moving = (
        np.fft.rfft2(pixels - cv2.GaussianBlur(pixels, (0, 0), 1.5), (rows, columns)) for pixels in (onto, image)
    )
    correlation = np.fft.fftshift(np.fft.irfft2(fixed * moving.conj(), (rows, columns))).astype(np.float32)
    row, column = np.unravel_index(correlation.argmax(), correlation.shape)
    return make_translation(_find_peak(correlation[row]) - columns // 2, _find_peak(correlation[:, column]) - rows // 2)


def _find_symmetry_axis(body: Image) -> Matrix:
    """Return the matrix that maps the body's axis of symmetry to column 0.

    A row convolved with itself peaks at twice its centre of symmetry. The axis is the line with the highest sum.
    """
    band = 4
    rows, columns = body.shape
    spectra = np.fft.rfft(body[: rows // band * band] ** 2, 2 * columns) ** 2
    symmetry = np.fft.irfft(spectra.reshape(-1, band, columns + 1).sum(1)).astype(np.float32)
    middle = float(np.average(np.arange(rows) + 0.5, weights=body.sum(1)))
    heights = (np.arange(len(symmetry)) + 0.5) * band - middle
    tilts = np.linspace(-_MAX_TILT, _MAX_TILT, 25)
    sums = []
    for tilt in tilts:
        slope = 2 * np.tan(tilt)
        shear = np.array([[1, slope * band, slope * heights[0]], [0, 1, 0]])
        sheared = cv2.warpAffine(symmetry, shear, symmetry.shape[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        sums.append(sheared.sum(0))
    best = _find_peak(np.max(sums, axis=1))
    column = _find_peak(sums[round(best)]) / 2 + 0.5
    return make_rotation(float(np.interp(best, np.arange(len(tilts)), tilts))) @ make_translation(-column, -middle)


def _find_peak(curve: Image) -> float:
    """Return the index of a curve's maximum, interpolated by a parabola."""
    index = int(curve.argmax())
    if not 0 < index < len(curve) - 1:
        return index
    before, at, after = curve[index - 1 : index + 2].tolist()
    return float(index + (after - before) / (2 * (2 * at - before - after)))
