"""The experiments: for each checkpoint, a record (found or computed) and its bounds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hcnb._maths.bounds import Bounds, risk_bounds
from hcnb._suite import cifar, digits, paths
from hcnb._suite.images import Images
from hcnb._suite.parameters import AUDITED_LABELS, PAPER_CHECKPOINTS, ExperimentParameters
from hcnb._suite.profiles import PROFILES
from hcnb._suite.records import Pool, Record, Settings, read_record, write_record

_SOURCES = {"mnist": digits, "cifar100": cifar}
_PAPER_RECIPES = {"mnist": None, "cifar100": PROFILES["cpu"]}
_MNIST_EPOCHS = 120
# Section IV-E gives these for MNIST in its text, by number of labels.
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


def sweep(params: ExperimentParameters, control: bool = False) -> list[Checkpoint]:
    """The checkpoints that the parameters ask for, or their supervised-only controls."""
    source = _SOURCES.get(params.dataset, digits)
    data = digits.embedded() if params.dataset == "mnist-5k" else source.on_disk(params.data_dir)
    shared = params.epochs, params.sigma, params.draws, params.seed, params.recipe
    checkpoints = []
    for labels in params.checkpoints:
        digest = data.digest if data else source.OFFICIAL_DIGEST
        settings = Settings(params.dataset, digest, labels, *shared)
        settings = _control(settings) if control else settings
        record = None if params.recompute else next(_records(settings, params.output_dir), None)
        if record:
            checkpoints.append(_bounded(record, "recorded", params.delta))
        else:
            data = data or source.download(params.data_dir)
            checkpoints.append(_compute(data, replace(settings, data_digest=data.digest), params))
    return checkpoints


def paper_settings(dataset: str) -> list[Settings]:
    digest, recipe = _SOURCES[dataset].OFFICIAL_DIGEST, _PAPER_RECIPES[dataset]
    epochs = recipe.epochs if recipe else _MNIST_EPOCHS
    return [
        Settings(dataset, digest, labels, epochs, sigma=1e-4, draws=7000, seed=0, recipe=recipe)
        for labels in PAPER_CHECKPOINTS[dataset]
    ]


def paper_scale(
    params: ExperimentParameters, dataset: str, control: bool = False
) -> list[Checkpoint]:
    """The paper's four checkpoints from their records, with the bounds computed afresh."""
    checkpoints = []
    for settings in paper_settings(dataset):
        settings = _control(settings) if control else settings
        record = next(_records(settings, params.output_dir), None)
        if record is None:
            raise _missing(settings)
        checkpoints.append(_bounded(record, "recorded", params.delta))
    return checkpoints


def paper_pool(params: ExperimentParameters, dataset: str) -> Pool:
    settings = next(
        settings for settings in paper_settings(dataset) if settings.labels == AUDITED_LABELS
    )
    for record in _records(settings, params.output_dir):
        if record.pool:  # a user's own record may be of version 1
            return record.pool
    raise _missing(settings)


def _missing(settings: Settings) -> OSError:
    return OSError(f"the record {settings.file_name} is missing: `hcnb run paper` makes it")


def _control(settings: Settings) -> Settings:
    """Only a control's error is compared, so its one draw has no noise."""
    recipe = settings.recipe and settings.recipe.supervised()
    return replace(settings, sigma=0.0, draws=1, recipe=recipe)


def _records(settings: Settings, output_dir: Path) -> Iterator[Record]:
    """The output folder's, then the shipped one."""
    for path in (output_dir / "records" / settings.file_name, paths.RECORDS / settings.file_name):
        if path.exists():
            record = read_record(path)
            if record.settings != settings:
                raise ValueError(f"{path} was made with other settings: {record.settings}")
            yield record


def _compute(data: Images, settings: Settings, params: ExperimentParameters) -> Checkpoint:
    from hcnb._suite.stages import compute_record  # loads torch, which records do not need

    record, source = compute_record(data, settings, params)
    if settings.dataset in _SOURCES:  # the embedded digits are always computed live
        write_record(params.output_dir / "records" / settings.file_name, record)
    return _bounded(record, source, params.delta)


def _bounded(record: Record, source: str, delta: float) -> Checkpoint:
    bounds = risk_bounds(record.matrix, m=record.settings.labels, delta=delta)
    return Checkpoint(record, source, delta, bounds)
