"""Find a run among the records, or else compute it and record it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hcnb.experiments import _data, _records
from hcnb.experiments._fingerprint import Findings, Named, fingerprint, first_fingerprint
from hcnb.experiments._parameters import RunParameters
from hcnb.experiments._records import Measurements, Record
from hcnb.experiments._settings import PAPER_CHECKPOINTS, Run, Settings

if TYPE_CHECKING:
    from hcnb.experiments._pipeline import Source


def digest_of(data: _data.Images | None, params: RunParameters) -> str:
    return data.digest if data else _data.official_digest(params.dataset)


def study_digest(measure: Callable[[Settings], Any] | None, params: RunParameters) -> str:
    """Names a study's records. One that has records by the first rules keeps their name."""
    first = first_fingerprint(measure)
    findings = Findings()
    present = fingerprint(Named("measure", measure), findings=findings)
    findings.warn()
    if not findings.is_beyond_first_rules and _records.has_records(first, params.output_dir):
        return first
    return present


def find(runs: Iterable[Run], params: RunParameters) -> Iterator[tuple[Any, str]]:
    for run in runs:
        if not (stored := next(_records.read_stored(run, params.output_dir), None)):
            raise missing_record(run)
        yield stored, "recorded"


def missing_record(run: Run) -> OSError:
    command = "pretrained" if run.settings.dataset == "pretrained" else "paper"
    return OSError(f"the record {run.file_name} is missing: `hcnb run {command}` makes it")


def find_or_compute(
    runs: Iterable[Run],
    data: "Source | None",
    params: RunParameters,
    measure: Callable[[Settings], Any] | None = None,
    code: str = "",
) -> Iterator[tuple[Any, str]]:
    """Each result, and whether it was "recorded", "cached" or "computed".

    `code` is the fingerprint of `measure`.
    """
    stored: Record | Measurements | None
    for run in runs:
        found = () if params.recompute else _records.read_stored(run, params.output_dir)
        if stored := next(iter(found), None):
            yield stored, "recorded"
            continue
        from hcnb.experiments import _long_runs, _pipeline  # torch, which records do not need

        if run.study == "unseen" and not measure:
            raise ValueError("the unseen study has no record of these settings: pass measure=")
        if data is None and run.settings.dataset == params.dataset in PAPER_CHECKPOINTS:
            data = _data.download(params.dataset, params.data_dir)
        if data is not None:
            run = Run(replace(run.settings, data_digest=data.digest), run.study)
        if measure:
            stored, is_new = _long_runs.measure_with(measure, code, run, params)
        elif run.study:
            assert isinstance(data, _data.Images)
            stored, is_new = _long_runs.measure(run.study, data, run.settings, params)
        else:
            assert data is not None
            stored, is_new = _pipeline.compute_record(data, run.settings, params)
        if run.settings.dataset != "mnist-5k":  # the embedded digits are always computed live
            stored.write(params.output_dir / "records" / run.file_name)
        yield stored, "computed" if is_new else "cached"
