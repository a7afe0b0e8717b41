"""The stored formats of the experiments: records, studies and results. See docs/formats.md."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hcnb import _files
from hcnb._bounds.bounds import RISKS, Bounds
from hcnb._bounds.matrix import LossMatrix
from hcnb._files import (
    Arrays,
    array_digest,
    dump_document,
    parse_document,
    read_arrays,
    write_arrays,
    write_text,
)
from hcnb.experiments._settings import PRETRAINED_DIGESTS, Recipe, RecordKey, Settings, Variant

FORMAT = "hcnb-record"
VERSION = 4
_FIRST_VERSION_WITH_CHECKSUM = 4
_STUDY_FORMAT = "hcnb-study"
_STUDY_VERSION = 1
_RESULT_FORMAT = "hcnb-result"
_RESULT_VERSION = 2
_RESULT_VERSION_WITH_PARAMETERS = 3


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

    def write(self, path: Path) -> None:
        matrix = self.matrix
        header = {
            "format": FORMAT,
            "version": VERSION,
            "settings": self.settings.as_dict(),
            "points": matrix.shape[0],
            "audit_size": matrix.audit_size,
            "network": self.network,
            "environment": self.environment,
        }
        arrays = {
            "header": np.array(json.dumps(header)),
            "always_wrong": np.packbits(matrix._always_wrong),
            "varying": matrix._varying,
            "bits": matrix._bits,
            "misses": matrix.misses,
        }
        if self.pool:
            arrays["confidence"] = self.pool.confidence
            if self.pool.second_opinion is not None:
                arrays["second_opinion"] = self.pool.second_opinion
            arrays["wrong"] = np.packbits(self.pool.wrong)
            arrays["labelled"] = np.packbits(self.pool.labelled)
        arrays["checksum"] = np.array(_checksum(arrays))
        write_arrays(path, arrays, compress=True)


@dataclass(frozen=True, eq=False)
class Measurements:
    """The record of a run that yields numbers in place of a loss matrix."""

    study: str
    settings: Settings
    values: dict[str, Any]
    environment: dict[str, str]

    def write(self, path: Path) -> None:
        content = {
            "study": self.study,
            "settings": self.settings.as_dict(),
            "measurements": self.values,
            "environment": self.environment,
        }
        dump_document(_STUDY_FORMAT, _STUDY_VERSION, content, path)


def stored_files(key: RecordKey, output_dir: Path) -> Iterator[Path]:
    """The record's file in the output folder, and then the shipped one, where they exist."""
    for folder in (output_dir / "records", _files.RECORDS):
        file = folder / key.file_name
        try:
            file.open("rb").close()  # `hcnb run` sees this attempt, and would not see `exists`
        except (FileNotFoundError, NotADirectoryError):
            continue
        yield file


def has_records(digest: str, output_dir: Path) -> bool:
    """Whether a user's experiment or study has any record under this digest."""
    if digest in PRETRAINED_DIGESTS.values():
        return True
    return any((output_dir / "records").glob(f"*_{digest[:8]}_labels*"))


def read_stored(key: RecordKey, output_dir: Path) -> Iterator[Record | Measurements]:
    for path in stored_files(key, output_dir):
        try:
            stored = _read_measurements(path) if key.kind else read_record(path)
        except ValueError as error:
            raise ValueError(f"{error}. To remake it, delete it or set recompute") from None
        if RecordKey(stored.settings, getattr(stored, "study", None)) != key:
            raise ValueError(f"{path} was made with other settings: {stored.settings}")
        yield stored


def write_result(
    record: Record,
    bounds: Bounds,
    delta: float,
    output_dir: Path,
    own: dict[str, Any],
) -> None:
    """`own` holds a user's own parameters. Only a result that has some needs version 3."""
    result = {
        "format": _RESULT_FORMAT,
        "version": _RESULT_VERSION,
        "settings": record.settings.as_dict(),
        "delta": delta,
        "m": record.settings.labels,
        **{name: getattr(bounds, name) for name in (*RISKS, "allowance", "epsilon")},
        "constants": asdict(bounds.constants),
        "coreset": {name: getattr(bounds.coreset, name) for name in ("size", "norm", "residual")},
        "network": record.network,
        "environment": record.environment,
    }
    if own:
        result |= {"version": _RESULT_VERSION_WITH_PARAMETERS, "parameters": own}
    name = f"{record.settings.stem}_delta{delta!r}.json"
    write_text(output_dir / "results" / name, json.dumps(result, indent=2) + "\n")


def _read_measurements(path: Path) -> Measurements:
    content = parse_document(path, {_STUDY_FORMAT: _STUDY_VERSION})
    settings = _settings(**content["settings"])
    return Measurements(content["study"], settings, content["measurements"], content["environment"])


def _checksum(arrays: Arrays) -> str:
    names = sorted(arrays.keys() - {"checksum"})
    return array_digest(np.array(names), *(arrays[name] for name in names))


def read_record(path: Path) -> Record:
    arrays = read_arrays(path)
    try:
        header = json.loads(arrays["header"].item())
        if header["format"] == FORMAT and header["version"] in range(1, VERSION + 1):
            has_checksum = header["version"] >= _FIRST_VERSION_WITH_CHECKSUM or "checksum" in arrays
            if has_checksum and arrays["checksum"].item() != _checksum(arrays):
                raise ValueError("its checksum differs: it was edited after it was saved")
            settings = _settings(**header["settings"])
            matrix = _matrix(arrays, header, settings.draws)
            pool = _pool(arrays, header["points"])
            return Record(settings, matrix, header["network"], header["environment"], pool)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not an hcnb record ({error})") from None
    raise ValueError(
        f"{path} is {header['format']} version {header['version']}, and this release reads "
        f"{FORMAT} up to version {VERSION}: upgrade hcnb"
    )


def _settings(recipe: Any = None, variant: Any = None, **others: Any) -> Settings:
    return Settings(
        **others,
        recipe=Recipe(**recipe) if recipe else None,
        variant=Variant(**variant) if variant else None,
    )


def _matrix(arrays: Arrays, header: dict[str, Any], draws: int) -> LossMatrix:
    points = header["points"]
    audit_size = header["audit_size"]
    flags = arrays["always_wrong"]
    varying = arrays["varying"]
    bits = arrays["bits"]
    misses = arrays["misses"]
    if not (
        flags.shape == (_packed_length(points),)
        and bits.dtype == np.uint8
        and bits.shape == (len(varying), _packed_length(draws))
        and ((varying >= 0) & (varying < points)).all()
        and misses.shape == (draws,)
        and ((misses >= 0) & (misses <= audit_size)).all()
    ):
        raise ValueError("its arrays do not fit its header")
    always_wrong = np.unpackbits(flags, count=points).astype(bool)
    return LossMatrix(always_wrong, varying, bits, audit_size, misses)


def _packed_length(bits: int) -> int:
    return (bits + 7) // 8


def _pool(arrays: Arrays, points: int) -> Pool | None:
    if "confidence" not in arrays:
        return None
    pool = Pool(
        confidence=arrays["confidence"],
        wrong=np.unpackbits(arrays["wrong"])[:points].astype(bool),
        labelled=np.unpackbits(arrays["labelled"])[:points].astype(bool),
        second_opinion=arrays.get("second_opinion"),
    )
    if any(array is not None and array.shape != (points,) for array in vars(pool).values()):
        raise ValueError("its arrays do not fit its header")
    return pool
