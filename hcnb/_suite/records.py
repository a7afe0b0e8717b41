"""Records: a loss matrix with all that is needed to say where it came from. See docs/formats.md."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hcnb._files import Arrays, array_digest, read_arrays, write_arrays
from hcnb._maths.matrix import LossMatrix
from hcnb._nets.recipe import Recipe

FORMAT, VERSION = "hcnb-record", 4
_SCORES, _FLAGS = ("confidence", "second_opinion"), ("wrong", "labelled")


@dataclass(frozen=True)
class Variant:
    """How an ablation departs from the paper's MNIST experiment. Its record has no pool."""

    depth: int = 3
    width: int = 600
    batch: int = 100
    points: str = "all"  # of the full sample, or only its "test" split


@dataclass(frozen=True)
class Settings:
    """Everything that decides a record's content."""

    dataset: str
    data_digest: str
    labels: int
    epochs: int
    sigma: float
    draws: int
    seed: int
    recipe: Recipe | None = None  # None stands for the paper's MNIST training
    variant: Variant | None = None

    def as_dict(self) -> dict[str, Any]:
        content = asdict(self)
        if self.variant is None:
            del content["variant"]
        return content

    @property
    def file_name(self) -> str:
        return f"{self.stem}.npz"

    @property
    def stem(self) -> str:
        name = f"{self.dataset}_{self.data_digest[:8]}"
        if self.recipe:
            kind = "supervised" if self.recipe.is_supervised else "muscle"
            digest = hashlib.sha256(json.dumps(asdict(self.recipe)).encode()).hexdigest()
            name += f"_{kind}-{digest[:8]}"
        if variant := self.variant:
            name += f"_{variant.depth}x{variant.width}-batch{variant.batch}-{variant.points}"
        return (
            f"{name}_labels{self.labels}_epochs{self.epochs}"
            f"_sigma{self.sigma!r}_draws{self.draws}_seed{self.seed}"
        )


@dataclass(frozen=True, eq=False)
class Pool:
    """The unperturbed network on each point: what it takes to replay an audit of its labels."""

    confidence: np.ndarray  # the log-odds of its predicted class; they read no label
    wrong: np.ndarray
    labelled: np.ndarray  # whether the point's label was used in training
    second_opinion: np.ndarray | None = None  # another network's log-odds of that same class


@dataclass(frozen=True, eq=False)
class Record:
    settings: Settings
    matrix: LossMatrix
    network: dict[str, float]  # errors and curvature of the trained, unperturbed network
    environment: dict[str, str]
    pool: Pool | None = None  # version 1 and variants have none


def write_record(path: Path, record: Record) -> None:
    matrix = record.matrix
    header = {
        "format": FORMAT,
        "version": VERSION,
        "settings": record.settings.as_dict(),
        "points": matrix.shape[0],
        "audit_size": matrix.audit_size,
        "network": record.network,
        "environment": record.environment,
    }
    arrays = {
        "header": np.array(json.dumps(header)),
        "always_wrong": np.packbits(matrix._always_wrong),
        "varying": matrix._varying,
        "bits": matrix._bits,
        "misses": matrix.misses,
    }
    if pool := record.pool:
        arrays |= {name: score for name in _SCORES if (score := getattr(pool, name)) is not None}
        arrays |= {name: np.packbits(getattr(pool, name)) for name in _FLAGS}
    write_arrays(path, arrays | {"checksum": np.array(_checksum(arrays))}, compress=True)


def _checksum(arrays: Arrays) -> str:
    names = sorted(arrays.keys() - {"checksum"})
    return array_digest(np.array(names), *(arrays[name] for name in names))


def read_record(path: Path) -> Record:
    arrays = read_arrays(path)
    try:
        header = json.loads(arrays["header"].item())
        if header["format"] == FORMAT and header["version"] in range(1, VERSION + 1):
            has_checksum = header["version"] >= 4 or "checksum" in arrays
            if has_checksum and arrays["checksum"].item() != _checksum(arrays):
                raise ValueError("its checksum differs: it was edited after it was saved")
            settings = _settings(**header["settings"])
            matrix, pool = _matrix(arrays, header, settings.draws), _pool(arrays, header["points"])
            return Record(settings, matrix, header["network"], header["environment"], pool)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not an hcnb record ({error})") from None
    raise ValueError(
        f"{path} is {header['format']} version {header['version']}, and this release reads "
        f"{FORMAT} up to version {VERSION}: upgrade hcnb"
    )


def _settings(recipe: Any = None, variant: Any = None, **others: Any) -> Settings:
    return Settings(
        **others, recipe=recipe and Recipe(**recipe), variant=variant and Variant(**variant)
    )


def _matrix(arrays: Arrays, header: dict[str, Any], draws: int) -> LossMatrix:
    points, audit_size = header["points"], header["audit_size"]
    flags, varying, bits = arrays["always_wrong"], arrays["varying"], arrays["bits"]
    misses = arrays["misses"]
    if not (
        flags.shape == ((points + 7) // 8,)
        and (bits.dtype, bits.shape) == (np.uint8, (len(varying), (draws + 7) // 8))
        and ((varying >= 0) & (varying < points)).all()
        and misses.shape == (draws,)
        and ((misses >= 0) & (misses <= audit_size)).all()
    ):
        raise ValueError("its arrays do not fit its header")
    always_wrong = np.unpackbits(flags, count=points).astype(bool)
    return LossMatrix(always_wrong, varying, bits, audit_size, misses)


def _pool(arrays: Arrays, points: int) -> Pool | None:
    if "confidence" not in arrays:
        return None
    scores = {name: arrays[name] for name in _SCORES if name in arrays}
    flags = {name: np.unpackbits(arrays[name])[:points].astype(bool) for name in _FLAGS}
    if {array.shape for array in (scores | flags).values()} != {(points,)}:
        raise ValueError("its arrays do not fit its header")
    return Pool(**scores, **flags)
