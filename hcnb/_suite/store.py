"""Find what a run asks for among the records, or else compute and record it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from hcnb import _documents
from hcnb._suite import cifar, digits, journal, paths
from hcnb._suite.images import Images
from hcnb._suite.parameters import Workspace
from hcnb._suite.records import Record, Settings, read_record, write_record

SOURCES = {"mnist": digits, "cifar100": cifar}  # the embedded digits are always computed live
_STUDY_FORMAT, _STUDY_VERSION = "hcnb-study", 1


class Store:
    """Each lookup also says whether its result was "recorded", "cached" or "computed"."""

    def __init__(self, params: Workspace) -> None:
        self._params, self._source = params, SOURCES.get(params.dataset)
        self._data = self._source.on_disk(params.data_dir) if self._source else digits.embedded()

    @property
    def digest(self) -> str:
        """Of the data at hand; with none, of the data that a download would bring."""
        return self._data.digest if self._data else SOURCES[self._params.dataset].OFFICIAL_DIGEST

    def data(self) -> Images:
        self._data = self._data or SOURCES[self._params.dataset].download(self._params.data_dir)
        return self._data

    def record(self, settings: Settings) -> tuple[Record, str]:
        if not self._params.recompute:
            for record in records(settings, self._params.output_dir):
                return record, "recorded"
        from hcnb._suite.stages import compute_record  # loads torch, which records do not need

        settings = replace(settings, data_digest=self.data().digest)
        record, source = compute_record(self.data(), settings, self._params)
        if self._source:
            path = self._params.output_dir / "records" / settings.file_name
            write_record(path, record)
            journal.note(path)
        return record, source

    def measurements(self, study: str, settings: Settings) -> tuple[dict[str, Any], str]:
        """For the studies that yield no loss matrix: "baseline" and "active"."""
        if not self._params.recompute:
            for found in measurements(study, settings, self._params.output_dir):
                return found, "recorded"
        from hcnb._nets.provenance import environment
        from hcnb._suite.networks import pick_device

        settings = replace(settings, data_digest=self.data().digest)
        measure = import_module(f"hcnb._suite.{study}_study").measure
        found, is_new = measure(self.data(), settings, self._params)
        if self._source:
            content = {"study": study, "settings": settings.as_dict(), "measurements": found}
            content["environment"] = environment(pick_device(self._params.device))
            path = self._params.output_dir / "records" / _study_file(study, settings)
            _documents.dump(_STUDY_FORMAT, _STUDY_VERSION, content, path)
            journal.note(path)
        return found, "computed" if is_new else "cached"


def records(settings: Settings, output_dir: Path) -> Iterator[Record]:
    for path in _stored(settings.file_name, output_dir):
        with _remedy_on_damage():
            record = read_record(path)
        if record.settings != settings:
            raise ValueError(f"{path} was made with other settings: {record.settings}")
        yield record


def measurements(study: str, settings: Settings, output_dir: Path) -> Iterator[dict[str, Any]]:
    for path in _stored(_study_file(study, settings), output_dir):
        with _remedy_on_damage():
            content = _documents.parse(path, {_STUDY_FORMAT: _STUDY_VERSION})
        if (content["study"], content["settings"]) != (study, settings.as_dict()):
            raise ValueError(f"{path} was made with other settings: {content['settings']}")
        yield content["measurements"]


def is_recorded(settings: Settings, study: str | None, output_dir: Path) -> bool:
    return any(_stored(_study_file(study, settings) if study else settings.file_name, output_dir))


def missing(settings: Settings) -> OSError:
    return OSError(f"the record {settings.stem} is missing: `hcnb run paper` makes it")


@contextmanager
def _remedy_on_damage() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{error}. To remake it, delete it or set recompute") from None


def _study_file(study: str, settings: Settings) -> str:
    return f"{settings.stem}_{study}.json"


def _stored(name: str, output_dir: Path) -> Iterator[Path]:
    """The output folder's, then the shipped one."""
    for path in (output_dir / "records" / name, paths.RECORDS / name):
        journal.note(path)
        if path.exists():
            yield path
