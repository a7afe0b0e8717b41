"""What the two data sets share: the full sample, its checks, and how a download fails."""

import hashlib
import http.client
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from hcnb._files import Arrays, array_digest

KEYS = ("x_train", "y_train", "x_test", "y_test")


@dataclass(frozen=True, eq=False)
class Images:
    """The full sample: the training split, then the test split."""

    images: np.ndarray  # uint8
    classes: np.ndarray  # (N,) uint8
    training_points: int
    class_names: Sequence[str]

    SHAPE: ClassVar[tuple[int, ...]] = (32, 32, 3)
    CLASSES: ClassVar[int] = 100
    RECORDED_TASK: ClassVar[str] = "4dc25bd98803e345"

    @classmethod
    def with_task(cls, digest: str) -> str:
        """Mix in the preprocessing and the label rule, unless they are those of the records."""
        pixels = np.resize(np.arange(257).astype(np.uint8), (cls.CLASSES, *cls.SHAPE))
        probe = cls(pixels, np.arange(cls.CLASSES, dtype=np.uint8), cls.CLASSES, ())
        task = array_digest(*probe.full)[:16]
        return digest if task == cls.RECORDED_TASK else array_digest(np.array([digest, task]))

    @cached_property
    def digest(self) -> str:
        content = hashlib.sha256(str(self.training_points).encode())
        content.update(self.images.data)
        content.update(self.classes.data)
        return self.with_task(content.hexdigest())

    @cached_property
    def full_digest(self) -> str:
        return array_digest(*self.full)

    @cached_property
    def standardised(self) -> tuple[np.ndarray, np.ndarray]:
        """For convolutions: (N, height, width, channels), with CIFAR-100's mean and spread out."""
        pixels = self.images.reshape(*self.images.shape[:3], -1).astype(np.float32)
        pixels -= 122
        pixels /= 68
        return pixels, self.classes.astype(np.int64)

    @property
    def full(self) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and labels of the paper's experiment."""
        return self.standardised


def joined(
    arrays: Arrays, source: Path, shape: tuple[int, ...], classes: int, noun: str
) -> tuple[np.ndarray, np.ndarray, int]:
    """Check Keras's four arrays, and return the images, their classes and the training points."""
    if missing := [key for key in KEYS if key not in arrays]:
        raise ValueError(f"{source} lacks {', '.join(missing)}: it needs {', '.join(KEYS)}")
    for split in ("train", "test"):
        x, y = arrays[f"x_{split}"], arrays[f"y_{split}"]
        if x.dtype != np.uint8 or x.shape[1:] != shape or len(x) == 0:
            raise ValueError(
                f"{source}: x_{split} is {x.dtype} of shape {x.shape}, "
                f"but must be uint8 of shape (N, {', '.join(map(str, shape))}), with N at least 1"
            )
        if y.shape not in ((len(x),), (len(x), 1)) or not np.isin(y, range(classes)).all():
            raise ValueError(f"{source}: y_{split} must be {len(x)} {noun} from 0 to {classes - 1}")
    images = np.ascontiguousarray(np.concatenate([arrays["x_train"], arrays["x_test"]]))
    labels = np.concatenate([arrays["y_train"].ravel(), arrays["y_test"].ravel()])
    return images, labels.astype(np.uint8), len(arrays["y_train"])


@contextmanager
def download_scratch(name: str, folder: Path, by_hand: str) -> Iterator[Path]:
    """A folder to fetch into, so that a failure leaves nothing to block a retry."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch:
            yield Path(scratch)
    except (RuntimeError, OSError, http.client.HTTPException) as error:
        raise OSError(
            f"{name} is not in {folder} and could not be downloaded "
            f"({' '.join(str(error).split())}). To supply it by hand, put {by_hand}, or set "
            "data_dir (--data, HCNB_DATA) to a folder with a Keras-style "
            f"{name.lower().replace('-', '')}.npz"
        ) from None
