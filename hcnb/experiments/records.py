"""The stored formats of the experiments: records, studies and results. See docs/formats.md."""

import json
import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hcnb.bounds import RISKS, Bounds
from hcnb.experiments.settings import Recipe, RecordKey, Settings, Variant
from hcnb.matrix import LossMatrix
from hcnb.plumbing import files
from hcnb.plumbing.files import (
    Arrays,
    array_digest,
    parse_document,
    read_arrays,
    write_arrays,
    write_document,
    write_text,
)

FORMAT = "hcnb-record"
VERSION = 5
_FIRST_VERSION_WITH_CHECKSUM = 4
STUDY_FORMAT = "hcnb-study"
_STUDY_VERSION = 2
RESULT_FORMAT = "hcnb-result"
_RESULT_VERSION = 2
_RESULT_VERSION_WITH_PARAMETERS = 3
DOCUMENTS = {STUDY_FORMAT: _STUDY_VERSION, RESULT_FORMAT: _RESULT_VERSION_WITH_PARAMETERS}
_ROUNDING = 1e-9  # processors differ by less than this in the bounds of one record


@dataclass(frozen=True, eq=False)
class Pool:
    """The unperturbed network on each point: what it takes to replay an audit of its labels."""

    confidence: np.ndarray  # the log-odds of its predicted class; they read no label
    wrong: np.ndarray
    labelled: np.ndarray  # whether the point's label was used in training
    second_opinion: np.ndarray | None = None  # another network's log-odds of that same class


@dataclass(frozen=True, eq=False)
class Record:
    """One trained network's loss matrix, with its settings and what made it."""

    settings: Settings
    matrix: LossMatrix
    network: dict[str, float]  # errors and curvature of the trained, unperturbed network
    environment: dict[str, str]
    pool: Pool | None = None  # version 1 and variants have none
    key: str | None = None  # that the user passed to `sweep`
    parameters: dict[str, Any] = field(default_factory=dict)  # of the user's own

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
            "key": self.key,
            "parameters": self.parameters,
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
    key: str | None = None  # that the user passed to `study`
    parameters: dict[str, Any] = field(default_factory=dict)  # of the user's own

    def write(self, path: Path) -> None:
        content = {
            "study": self.study,
            "settings": self.settings.as_dict(),
            "measurements": self.values,
            "environment": self.environment,
            "key": self.key,
            "parameters": self.parameters,
        }
        write_document(STUDY_FORMAT, _STUDY_VERSION, content, path)


def new_file(key: RecordKey, output_dir: Path) -> Path:
    """Where a run's record is written. Nothing in runs/ is reused, or counts as progress."""
    is_always_live = key.settings.dataset == "mnist-5k"
    return output_dir / ("runs" if is_always_live else "records") / key.file_name


def stored_files(key: RecordKey, output_dir: Path, remake: bool = False) -> list[Path]:
    """The record's file in the output folder, and then the committed one, where they exist.

    A run that remakes the committed records reads only those of the pretrained network.
    """
    places = [output_dir / "records" / key.file_name]
    if key.settings.dataset == "pretrained" or not (remake or files.REMAKE in os.environ):
        places.append(files.RECORDS / key.file_name)
    return [file for file in places if file.is_file()]


def keep_copy(key: RecordKey, output_dir: Path) -> None:
    """After a sweep has used a committed record, `read_runs` needs it in the output folder."""
    file = stored_files(key, output_dir)[0]
    if file.parent != output_dir / "records":
        with files.atomic_write(output_dir / "runs" / file.name) as copy:
            copy.write(file.read_bytes())


def read_stored(file: Path, key: RecordKey) -> Record | Measurements:
    try:
        stored = read_measurements(file) if key.kind else read_record(file)
    except ValueError as error:
        raise ValueError(f"{error}. To remake it, delete it or set recompute") from None
    if RecordKey(stored.settings, getattr(stored, "study", None)) != key:
        raise ValueError(f"{file} was made with other settings: {stored.settings}")
    return stored


def write_result(
    record: Record,
    bounds: Bounds,
    delta: float,
    output_dir: Path,
    own: dict[str, Any],
) -> None:
    """`own` holds a user's own parameters. Only a result that has some needs version 3."""
    result = {
        "format": RESULT_FORMAT,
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
    file = output_dir / "results" / f"{record.settings.stem}_delta{delta!r}.json"
    with suppress(OSError, ValueError):
        if _agree(json.loads(file.read_bytes()), result):
            return  # or every other processor would rewrite the committed results
    write_text(file, json.dumps(result, indent=2) + "\n")


def _agree(old: Any, new: Any) -> bool:
    """Whether two results differ only by rounding."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_agree(old[name], new[name]) for name in new)
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
    return old == new


def read_measurements(path: Path) -> Measurements:
    return measurements_of(parse_document(path, {STUDY_FORMAT: _STUDY_VERSION}))


def measurements_of(content: dict[str, Any]) -> Measurements:
    groups = _settings(**content["settings"]), content["measurements"], content["environment"]
    return Measurements(content["study"], *groups, *_own_fields(content))


def _own_fields(content: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Records before version 5, and studies before version 2, have neither."""
    return content.get("key"), content.get("parameters", {})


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
            groups = header["network"], header["environment"]
            return Record(settings, matrix, *groups, pool, *_own_fields(header))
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
