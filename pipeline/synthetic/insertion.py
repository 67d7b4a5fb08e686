"""Adds a synthetic hot spot to an image of counts, for training and for tests."""

from dataclasses import dataclass

import numpy as np

from pipeline.scan import Box, Image

_RADIUS_SIGMAS = 4
"""Standard deviations beyond which a spot is negligible."""


@dataclass(frozen=True, kw_only=True)
class HotSpot:
    """A Gaussian, in the pixels of the image to which it is added."""

    centre: tuple[float, float]
    """x, y, from the first pixel's outer corner."""
    peak: float
    """The counts added to a pixel at the centre."""
    sigma: tuple[float, float] = (2.5, 2.5)
    """Along x, then y."""

    @property
    def box(self) -> Box:
        """The centre plus and minus two standard deviations, about where a reader would draw it."""
        (x, y), (sigma_x, sigma_y) = self.centre, self.sigma
        return Box(x - 2 * sigma_x, y - 2 * sigma_y, x + 2 * sigma_x, y + 2 * sigma_y)

    def add_to(self, counts: Image, rng: np.random.Generator | None = None) -> Image:
        """Return a copy of `counts` with the spot. With `rng`, the added counts are a Poisson draw."""
        windows, profiles = [], []
        for centre, sigma, size in zip(self.centre[::-1], self.sigma[::-1], counts.shape, strict=True):
            start, stop = np.clip(
                [centre - _RADIUS_SIGMAS * sigma, centre + _RADIUS_SIGMAS * sigma + 1], 0, size
            ).astype(int)
            windows.append(slice(start, stop))
            profiles.append(np.exp(-0.5 * ((np.arange(start, stop) + 0.5 - centre) / sigma) ** 2))
        expected = self.peak * np.outer(*profiles)
        result = counts.astype(np.float32)
        result[tuple(windows)] += expected if rng is None else rng.poisson(expected)
        return result
