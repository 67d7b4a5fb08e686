"""Random numbers and image operations on batches of shape (patients, 2 views, rows, columns)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class RandomTensors:
    """Draws from one seeded generator, on its device."""

    generator: torch.Generator

    def draw_uniform(self, low: float | Tensor, high: float | Tensor, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self.generator, device=self.generator.device)

    def draw_log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.draw_uniform(math.log(low), math.log(high), *shape).exp()

    def draw_normal(self, sigma: float, *shape: int) -> Tensor:
        return sigma * torch.randn(shape, generator=self.generator, device=self.generator.device)

    def draw_flags(self, probability: float | Tensor, *shape: int) -> Tensor:
        return self.draw_uniform(0, 1, *shape) < probability

    def draw_field(self, like: Tensor, spacing: int) -> Tensor:
        """Draw smooth noise of about unit variance that varies over `spacing` pixels, the same in both views."""
        count, _, rows, columns = like.shape
        coarse = self.draw_normal(1.15, count, 1, rows // spacing + 2, columns // spacing + 2)
        return functional.interpolate(coarse, (rows, columns), mode="bicubic")


def blur_images(images: Tensor, sigma: float) -> Tensor:
    radius, groups = int(2.5 * sigma + 0.5), images.shape[1]
    kernel = torch.exp(-0.5 * (torch.arange(-radius, radius + 1, device=images.device) / sigma) ** 2)
    kernel = (kernel / kernel.sum()).expand(groups, 1, 1, -1)
    images = functional.conv2d(images, kernel, padding=(0, radius), groups=groups)
    return functional.conv2d(images, kernel.transpose(2, 3), padding=(radius, 0), groups=groups)


def resize_images(images: Tensor, like: Tensor) -> Tensor:
    resized: Tensor = functional.interpolate(images, like.shape[2:], mode="bilinear")
    return resized


def dilate_images(images: Tensor, radius: int) -> Tensor:
    images = functional.max_pool2d(images, (1, 2 * radius + 1), 1, (0, radius))
    return functional.max_pool2d(images, (2 * radius + 1, 1), 1, (radius, 0))


def make_pixel_centres(like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the x of each column and the y of each row."""
    rows, columns = like.shape[-2:]
    return torch.arange(columns, device=like.device) + 0.5, torch.arange(rows, device=like.device) + 0.5


@dataclass(frozen=True)
class Blobs:
    """Separable generalised Gaussians, exp(-|x / sigma| ** power / 2) along each axis, with a peak of 1."""

    along_x: Tensor
    along_y: Tensor

    @classmethod
    def from_centres(cls, centres: Tensor, sigmas: Tensor, power: float | Tensor, like: Tensor) -> "Blobs":
        """`centres` and `sigmas` have the shape (patients, views, blobs, 2)."""
        distances = (
            (positions - centres[..., axis, None]).abs() / sigmas[..., axis, None]
            for axis, positions in enumerate(make_pixel_centres(like))
        )
        # The cap avoids denormal numbers, which are very slow on a CPU.
        return cls(*((-0.5 * (distance**power).clamp(max=40)).exp() for distance in distances))

    def render_sum(self, amplitudes: Tensor) -> Tensor:
        return (self.along_y * amplitudes[..., None]).transpose(2, 3) @ self.along_x
