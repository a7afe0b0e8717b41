"""Sweeps and studies as DataFrames, with their bounds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from hcnb.bounds import GUARANTEES, Bounds, risk_bounds
from hcnb.experiments import records, results, selection
from hcnb.experiments.lookup import find, find_or_compute, with_recorded_seeds
from hcnb.experiments.namespace import check_current, own_values
from hcnb.experiments.readers import Parameters, check_checkpoint
from hcnb.experiments.rows import Found, round_up, table_rows
from hcnb.experiments.settings import RecordKey, Settings
from hcnb.experiments.studies import PAPER_SCALE, STUDIES
from hcnb.matrix import LossMatrix
from hcnb.plumbing.checks import one_of
from hcnb.plumbing.files import array_digest

_RISK_NAMES = {
    "eer": "EER",
    "first_term": "first term",
    "bound_1": "bound I",
    "bound_2": "bound II",
    "split": "split",
    "direct": "direct",
}
_known_bounds: dict[tuple, Bounds] = {}  # a notebook's sweep, figures and claims share matrices


def sweep(
    params: Parameters,
    control: bool = False,
    *,
    data: Any = None,
    model: Callable[[], Any] | None = None,
    train: Callable[..., Any] | None = None,
    key: str | None = None,
) -> pd.DataFrame:
    """The checkpoints that the parameters ask for, with their bounds. It saves their results.

    Parameters
    ----------
    params : from `parameters`, of the MNIST or CIFAR-100 notebook, or of your own
    control : bool
        Train the same checkpoints on their labels alone, and add no noise.
    data : optional
        With `model` and `train`, an experiment of your own: ((x_train, y_train), (x_test, y_test)),
        a dict or .npz file with those four names, or the result of `load_data`.
    model : callable, optional
        `model()` builds a new classifier. The global random seeds are set just before.
    train : callable, optional
        `train(model, inputs, labels)` trains it in place, on a checkpoint's labelled tensors.
    key : str, optional
        With no key, `train` runs every time. With a key, such as "v1", a result is reused while
        the key, the data, the settings and your own parameters stay the same. Change the key when
        you change your code.

    Returns
    -------
    DataFrame
        A row for each seed and checkpoint. docs/experiments.md lists the columns.

    Examples
    --------
    >>> sweep(params)[["labels", "draws"]]
       labels  draws
    0      50      5
    """
    check_current(params)
    missing = [part is None for part in (data, model, train)]
    if all(missing) and key is None and selection.has_our_sweep(params):
        asked = selection.our_sweep(params)
        found = find_or_compute(asked.control() if control else asked, params)
    elif any(missing) or control:
        raise ValueError("a sweep of your own takes all of data, model and train, and no control")
    else:
        from hcnb.experiments.own import OwnExperiment  # torch, which our records do not need

        own = OwnExperiment(data, model, train, params, key)
        asked = selection.own_sweep(params, own.call, own.training_points)
        check_checkpoint(max(asked.checkpoints), own.training_points)
        found = find_or_compute(asked, params, own)

    for record, source in found:
        if source == "recorded":
            records.keep_copy(RecordKey(record.settings), params.output_dir)
    table = add_bounds(pd.DataFrame(table_rows(found, params.delta)), params.delta)
    if not control:
        _save_results(found, table, params, own_values(params))
    table = results.with_own_parameters(table, own_values(params))
    if hasattr(params, "control"):  # the parameter asks for both sweeps, and this is one of them
        results.add_rows(table.assign(control=control), params)
    else:
        results.add_rows(table, params)
    return table


def paper_scale(
    dataset: str, params: Parameters, control: bool = False, *, all_seeds: bool = False
) -> pd.DataFrame:
    """The paper's four checkpoints from their records, with the bounds computed afresh.

    Parameters
    ----------
    dataset : "mnist", "cifar100" or "pretrained"
        The last is CIFAR-100 with a trained head on DINOv2's features. It has no control.
    params : from `parameters`
        Only its `delta` and `output_dir` count.
    control : bool
        As for `sweep`, whose columns it shares.
    all_seeds : bool
        Give seed 0, and each of the seeds 1 and 2 that has records at all four checkpoints.

    Examples
    --------
    >>> paper_scale("mnist", params)["direct"].tolist()
    [0.1097, 0.0507, 0.0282, 0.0128]
    """
    # A notebook's own training has no control.
    choices = [name for name, entry in PAPER_SCALE.items() if not (control and entry.digest)]
    asked = PAPER_SCALE[one_of("dataset", dataset, choices)]
    if control:
        asked = asked.control()
    found = find(with_recorded_seeds(asked, params) if all_seeds else asked.first_seed(), params)
    table = add_bounds(pd.DataFrame(table_rows(found, params.delta)), params.delta)
    if not control:
        _save_results(found, table, params, own={})
    return table


def _save_results(
    found: list[Found], table: pd.DataFrame, params: Parameters, own: dict[str, Any]
) -> None:
    for (record, _), bounds in zip(found, table.bounds, strict=True):
        records.write_result(record, bounds, params.delta, params.output_dir, own)


def study(
    name: str,
    params: Parameters,
    recorded: bool = False,
    *,
    measure: Callable[[Settings], Any] | None = None,
    key: str | None = None,
) -> pd.DataFrame:
    """One ablation's runs. `add_bounds` gives those with a loss matrix their bounds.

    Parameters
    ----------
    name : str
        One of the studies in docs/ablations.md, or a name for one of your own.
    params : from `parameters`
        If the ablations' `study` names this one, its overrides and `recompute` apply.
    recorded : bool
        Take the study at its own sizes from the records, whatever the parameters say.
    measure : callable, optional
        The loop of a study that a notebook defines. For each checkpoint and seed, `measure(run)`
        reads `run.labels` and `run.seed`, and returns a list of dicts, which is recorded.
    key : str, optional
        With no key, `measure` runs every time. With a key, such as "v1", its records are reused
        while the key and the parameters stay the same. Change the key when you change your code,
        or the data that it reads.

    Returns
    -------
    DataFrame
        A row for each network. docs/experiments.md lists the columns.

    Examples
    --------
    >>> study("seeds", params, recorded=True)["seed"].tolist()
    [0, 0, 0, 1, 1, 1, 2, 2, 2]
    """
    asked = None
    if not recorded:
        check_current(params)
        asked = selection.named(name, params, measure, key)
    if asked is None:
        committed = STUDIES[one_of("name", name, STUDIES)]
        return pd.DataFrame(table_rows(find(committed, params), params.delta))

    found = find_or_compute(asked, params)
    table = pd.DataFrame(table_rows(found, params.delta))
    if not selection.only_redraws(asked, params):
        # A network with no noise has only an error, and the others get the bounds of `sweep`.
        has_bounds = "matrix" in table and (table.draws > 1).all()
        rows = add_bounds(table, params.delta) if has_bounds else table
        rows = results.with_own_parameters(rows, own_values(params))
        results.add_rows(rows, params, study=name)
    return table


def risks(bounds: Bounds) -> pd.Series:
    """The EER, the first term and the four bounds, which are rounded up to hold as printed.

    Parameters
    ----------
    bounds : from `hcnb.risk_bounds`

    Examples
    --------
    >>> float(risks(risk_bounds(np.zeros((2, 1000)), m=1))["direct"])
    0.0037
    """
    values = {name: getattr(bounds, name) for name in _RISK_NAMES}
    values |= {name: round_up(values[name]) for name in GUARANTEES}
    return pd.Series(values).rename(_RISK_NAMES)


def add_bounds(runs: pd.DataFrame, delta: float) -> pd.DataFrame:
    """Add `hcnb.risk_bounds(matrix, m=labels, delta=delta)` to each row.

    Parameters
    ----------
    runs : DataFrame
        With the columns `matrix` and `labels`.
    delta : float

    Returns
    -------
    DataFrame
        With the columns of `risks`, `delta`, the `coreset`'s size, and the unrounded `bounds`.

    Examples
    --------
    >>> add_bounds(study("m", params, recorded=True), delta=0.01)["direct"].tolist()
    [0.1101]
    """
    pairs = zip(runs.matrix, runs.labels, strict=True)
    bounds = [_bounds(losses, labels, delta) for losses, labels in pairs]
    columns = pd.DataFrame(map(risks, bounds), runs.index)
    sizes = [each.coreset.size for each in bounds]
    return runs.assign(**columns, delta=delta, coreset=sizes, bounds=bounds)


def _bounds(losses: LossMatrix, m: int, delta: float) -> Bounds:
    if not isinstance(losses, LossMatrix):
        return risk_bounds(losses, m, delta=delta)
    contents = array_digest(*map(np.asarray, vars(losses).values()))
    key = contents, m, delta
    if key not in _known_bounds:
        _known_bounds[key] = risk_bounds(losses, m, delta=delta)
    return _known_bounds[key]
