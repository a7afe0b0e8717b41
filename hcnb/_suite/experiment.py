"""The MNIST experiment: for each checkpoint, a record (found or computed) and its bounds."""

from dataclasses import dataclass
from pathlib import Path

from hcnb._maths.bounds import Bounds, risk_bounds
from hcnb._suite import digits, paths
from hcnb._suite.parameters import PAPER_CHECKPOINTS, MnistParameters
from hcnb._suite.records import Record, Settings, read_record, write_record

PAPER_SETTINGS = tuple(
    Settings("mnist", digits.OFFICIAL_DIGEST, labels, epochs=120, sigma=1e-4, draws=7000, seed=0)
    for labels in PAPER_CHECKPOINTS
)
# Section IV-E gives these in its text, by number of labels.
PAPER_REPORTS = {
    "eer": {500: 0.49},
    "bound_1": {500: 0.51, 30000: 0.145},
    "bound_2": {500: 0.56, 30000: 0.154},
}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    record: Record
    source: str  # of the loss matrix: "recorded", "cached" or "computed"
    delta: float
    bounds: Bounds

    @property
    def labels(self) -> int:
        return self.record.settings.labels


def sweep(params: MnistParameters) -> list[Checkpoint]:
    """The checkpoints that the parameters ask for."""
    data = digits.embedded() if params.dataset == "mnist-5k" else digits.on_disk(params.data_dir)
    checkpoints = []
    for labels in params.checkpoints:
        digest = data.digest if data else digits.OFFICIAL_DIGEST
        settings = Settings(
            params.dataset, digest, labels, params.epochs, params.sigma, params.draws, params.seed
        )
        record = None if params.recompute else _find_record(settings, params.output_dir)
        if record:
            checkpoints.append(_bounded(record, "recorded", params.delta))
        else:
            data = data or digits.download(params.data_dir)
            checkpoints.append(_compute(data, settings, params))
    return checkpoints


def paper_scale(params: MnistParameters) -> list[Checkpoint]:
    """The paper's four checkpoints from their records, with the bounds computed afresh."""
    checkpoints = []
    for settings in PAPER_SETTINGS:
        record = _find_record(settings, params.output_dir)
        if record is None:
            raise OSError(f"the record {settings.file_name} is missing: `hcnb run paper` makes it")
        checkpoints.append(_bounded(record, "recorded", params.delta))
    return checkpoints


def _find_record(settings: Settings, output_dir: Path) -> Record | None:
    for path in (output_dir / "records" / settings.file_name, paths.RECORDS / settings.file_name):
        if path.exists():
            record = read_record(path)
            if record.settings != settings:
                raise ValueError(f"{path} was made with other settings: {record.settings}")
            return record
    return None


def _compute(data: digits.Digits, settings: Settings, params: MnistParameters) -> Checkpoint:
    from hcnb._suite.stages import compute_record  # loads torch, which records do not need

    record, source = compute_record(data, settings, params)
    if settings.dataset == "mnist":  # the embedded digits are always computed live
        write_record(params.output_dir / "records" / settings.file_name, record)
    return _bounded(record, source, params.delta)


def _bounded(record: Record, source: str, delta: float) -> Checkpoint:
    bounds = risk_bounds(record.matrix, m=record.settings.labels, delta=delta)
    return Checkpoint(record, source, delta, bounds)
