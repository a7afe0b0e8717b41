"""Records: a loss matrix with all that is needed to say where it came from. See docs/formats.md."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hcnb._files import Arrays, read_arrays, write_arrays
from hcnb._maths.matrix import LossMatrix

FORMAT, VERSION = "hcnb-record", 1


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

    @property
    def file_name(self) -> str:
        return (
            f"{self.dataset}_{self.data_digest[:8]}_labels{self.labels}_epochs{self.epochs}"
            f"_sigma{self.sigma!r}_draws{self.draws}_seed{self.seed}.npz"
        )


@dataclass(frozen=True, eq=False)
class Record:
    settings: Settings
    matrix: LossMatrix
    network: dict[str, float]  # errors and curvature of the trained, unperturbed network
    environment: dict[str, str]


def write_record(path: Path, record: Record) -> None:
    matrix = record.matrix
    header = {
        "format": FORMAT,
        "version": VERSION,
        "settings": asdict(record.settings),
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
    write_arrays(path, arrays, compress=True)


def read_record(path: Path) -> Record:
    arrays = read_arrays(path)
    try:
        header = json.loads(arrays["header"].item())
        if (header["format"], header["version"]) == (FORMAT, VERSION):
            settings = Settings(**header["settings"])
            matrix = _matrix(arrays, header, settings.draws)
            return Record(settings, matrix, header["network"], header["environment"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not an hcnb record ({error})") from None
    raise ValueError(
        f"{path} is {header['format']} version {header['version']}, and this release reads "
        f"{FORMAT} up to version {VERSION}: upgrade hcnb"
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
