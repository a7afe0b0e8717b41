"""Random views of a whole batch of images, shaped (points, height, width, channels)."""

import numpy as np
import torch
from torch import Tensor

_BRIGHTNESS, _CONTRAST = 0.4, 0.3  # the most, for pixels of unit variance


def weak_view(images: Tensor, shift: int, flip: bool, rng: np.random.Generator) -> Tensor:
    """Move each image by up to `shift` pixels, reflecting at the edges, and perhaps mirror it."""
    count, height, width, channels = images.shape

    def shifted(size: int) -> np.ndarray:
        reflected = np.pad(np.arange(size), shift, mode="reflect")
        return reflected[np.arange(size) + rng.integers(2 * shift + 1, size=(count, 1))]

    rows, columns = shifted(height), shifted(width)
    columns = np.where(flip & (rng.random((count, 1)) < 0.5), columns[:, ::-1], columns)
    first_row = height * np.arange(count)[:, None]
    pixels = torch.from_numpy(width * (first_row + rows)[:, :, None] + columns[:, None, :])
    chosen = images.reshape(-1, channels).index_select(0, pixels.flatten().to(images.device))
    return chosen.view(images.shape)


def distorted(images: Tensor, cutout: int, rng: np.random.Generator) -> Tensor:
    """Change each image's brightness and contrast, and blank a square of side `cutout`."""
    count, height, width, _ = images.shape

    def covered(size: int) -> np.ndarray:
        offset = np.arange(size) - rng.integers(size - cutout + 1, size=(count, 1))
        return (offset >= 0) & (offset < cutout)

    kept = ~(covered(height)[:, :, None, None] & covered(width)[:, None, :, None])
    scale = kept * (1 + rng.uniform(-_CONTRAST, _CONTRAST, (count, 1, 1, 1)))
    offset = kept * rng.uniform(-_BRIGHTNESS, _BRIGHTNESS, (count, 1, 1, 1))
    return torch.from_numpy(offset).to(images).addcmul(images, torch.from_numpy(scale).to(images))
