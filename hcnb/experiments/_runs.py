"""Sweeps and studies as DataFrames, with their bounds."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from hcnb._bounds.bounds import GUARANTEES, Bounds, risk_bounds
from hcnb._bounds.certificate import rounded
from hcnb._bounds.matrix import LossMatrix
from hcnb._checks import one_of, refuse
from hcnb._files import array_digest
from hcnb._labels.strata import Stratum, max_errors
from hcnb.experiments import _data, _records, _results
from hcnb.experiments._lookup import digest_of, find, find_or_compute, study_digest
from hcnb.experiments._parameters import (
    PLAIN_NAME,
    AblationParameters,
    ExperimentParameters,
    OwnParameters,
    RunParameters,
    check_checkpoint,
    own_values,
)
from hcnb.experiments._records import Measurements, Record
from hcnb.experiments._settings import (
    PAPER_CHECKPOINTS,
    PRETRAINED_DIGESTS,
    STUDIES,
    Run,
    Settings,
    own_runs,
    paper_settings,
)

Row = dict[str, Any]
_RISK_NAMES = {
    "eer": "EER",
    "first_term": "first term",
    "bound_1": "bound I",
    "bound_2": "bound II",
    "split": "split",
    "direct": "direct",
}
_known_bounds: dict[tuple, Bounds] = {}  # a notebook's sweep, figures and claims share matrices
_max_errors = cache(max_errors)


def sweep(
    params: ExperimentParameters | OwnParameters,
    control: bool = False,
    *,
    data: Any = None,
    model: Callable[[], Any] | None = None,
    train: Callable[..., Any] | None = None,
) -> pd.DataFrame:
    """The checkpoints that the parameters ask for, with their bounds. It saves their results.

    Parameters
    ----------
    params : from `parameters`, of the MNIST or CIFAR-100 notebook, or of your own
    control : bool
        Give the same checkpoints trained on their labels alone, with no noise.
    data : optional
        With `model` and `train`, an experiment of your own: ((x_train, y_train), (x_test, y_test)),
        a dict or .npz file with those four names, or the result of `load_data`.
    model : callable, optional
        `model()` builds a new classifier. The global random seeds are set just before.
    train : callable, optional
        `train(model, inputs, labels)` trains it in place, on a checkpoint's labelled tensors.
        A change to the data, to either function or to anything they refer to is noticed.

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
    if isinstance(params, ExperimentParameters) and data is model is train is None:
        data = _data.on_disk(params.dataset, params.data_dir)
        runs = params.runs(digest_of(data, params), control)
        return _swept(find_or_compute(runs, data, params), params, control)
    if control or any(part is None for part in (data, model, train)):
        raise ValueError("a sweep of your own takes all of data, model and train, and no control")
    from hcnb.experiments._own import OwnExperiment  # torch, which our records do not need

    own = OwnExperiment.checked(data, model, train, params)
    checkpoints = params.checkpoints or (own.training_points,)
    check_checkpoint(max(checkpoints), own.training_points)
    grid = own_runs(
        _own_name(params), own.digest, checkpoints, params.seed, params.sigma, params.draws
    )
    return _swept(find_or_compute(grid, own, params), params, control=False)


def _swept(
    found: Iterable[tuple[Record, str]], params: RunParameters, control: bool
) -> pd.DataFrame:
    table = _checkpoints(found, params, save=not control, own=own_values(params))
    table = _results.with_own_parameters(table, params)
    _results.add_rows(
        table.assign(control=control) if hasattr(params, "control") else table, params
    )
    return table


def _own_name(params: RunParameters) -> str:
    return params.dataset if isinstance(params, OwnParameters) else "own"


def paper_scale(dataset: str, params: RunParameters, control: bool = False) -> pd.DataFrame:
    """The paper's four checkpoints from their records, with the bounds computed afresh.

    Parameters
    ----------
    dataset : "mnist", "cifar100" or "pretrained"
        The last is CIFAR-100 with a trained head on DINOv2's features. It has no control.
    params : from `parameters`
        Only its `delta` and `output_dir` count.
    control : bool
        As for `sweep`, whose columns it shares.

    Examples
    --------
    >>> paper_scale("mnist", params)["direct"].tolist()
    [0.1097, 0.0507, 0.0282, 0.0128]
    """
    if dataset == "pretrained" and not control:
        runs = _pretrained_runs(dataset, sigma=1e-4, draws=7000)
        return _checkpoints(find(runs, params), params, save=True)
    digest = _data.official_digest(one_of("dataset", dataset, PAPER_CHECKPOINTS))
    runs = [Run(s.control() if control else s) for s in paper_settings(dataset, digest)]
    return _checkpoints(find(runs, params), params, save=not control)


def _pretrained_runs(name: str, **settings: Any) -> list[Run]:
    return own_runs(
        "pretrained", PRETRAINED_DIGESTS[name], PAPER_CHECKPOINTS["cifar100"], **settings
    )


def study(
    name: str,
    params: RunParameters,
    recorded: bool = False,
    *,
    measure: Callable[[Settings], Any] | None = None,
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
        The loop of the `unseen` study, or of your own. For each checkpoint and seed, `measure(run)`
        reads `run.labels` and `run.seed`, and returns a list of dicts, which is recorded.

    Returns
    -------
    DataFrame
        A row for each network. docs/experiments.md lists the columns.

    Examples
    --------
    >>> study("seeds", params, recorded=True)["seed"].tolist()
    [0, 0, 0, 1, 1, 1, 2, 2, 2]
    """
    code = study_digest(measure, params)  # once, since a run may change what it refers to
    is_ours = (
        measure is None or recorded or (name == "unseen" and isinstance(params, AblationParameters))
    )
    if is_ours and name in STUDIES:
        design = params.designs.get(name) if isinstance(params, AblationParameters) else None
        if recorded or design is None:
            found = find(STUDIES[name].runs("mnist", _data.official_digest("mnist")), params)
        else:
            data = _data.on_disk(params.dataset, params.data_dir)
            runs = design.runs(params.dataset, digest_of(data, params))
            found = find_or_compute(runs, data, params, measure, code)
    elif is_ours:
        one_of("name", name, (*STUDIES, "pretrained-labels"))
        found = find(_pretrained_runs(name, study=name), params)
    else:
        if not PLAIN_NAME.fullmatch(name):
            raise refuse("name", name, "up to 60 letters, digits, spaces and dashes")
        if not (params.checkpoints and params.seed):
            raise ValueError("a study of your own needs the parameters `checkpoints` and `seed`")
        sizes = params.checkpoints, params.seed
        grid = own_runs(_own_name(params), code, *sizes, study=name)
        found = find_or_compute(grid, None, params, measure, code)
    rows: list[Row] = []
    for stored, source in found:
        if isinstance(stored, Record):
            rows.append(_row(stored, source))
        elif "rows" in stored.values:
            shared = {"labels": stored.settings.labels, "seed": stored.settings.seed}
            rows += [shared | row | {"source": source} for row in stored.values["rows"]]
        elif stored.study == "baseline":  # it follows the record of the same network
            rows[-1] |= stored.values | {"baseline_source": source}
        elif stored.study == "budgets":
            shared = _settings_of(stored) | {"delta": stored.values["delta"], "source": source}
            for rule, own in stored.values["rules"].items():
                rows += [shared | {"rule": rule, **r, "bound": _round_up(r["bound"])} for r in own]
        else:
            rows += [row | {"source": source} for row in _rounds(stored, params.delta)]
    table = pd.DataFrame(rows)
    if not recorded and (not is_ours or _is_asked_for(name, params)):
        _add_study_rows(name, table, params)
    return table


def _is_asked_for(name: str, params: RunParameters) -> bool:
    """With their default parameters, the ablations only redraw the committed records."""
    if not isinstance(params, AblationParameters) or name not in params.designs:
        return False
    return params.recompute or params.designs != STUDIES


def _add_study_rows(name: str, table: pd.DataFrame, params: RunParameters) -> None:
    """A network with no noise has only an error, and the others get the bounds of `sweep`."""
    if "matrix" in table and (table.draws > 1).all():
        table = add_bounds(table, params.delta)
    _results.add_rows(_results.with_own_parameters(table, params), params, study=name)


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
    values |= {name: _round_up(values[name]) for name in GUARANTEES}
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
    each = [_bounds(matrix, m, delta) for matrix, m in zip(runs.matrix, runs.labels, strict=True)]
    columns = pd.DataFrame(map(risks, each), runs.index)
    return runs.assign(**columns, delta=delta, coreset=[b.coreset.size for b in each], bounds=each)


def _checkpoints(
    found: Iterable[tuple[Record, str]], params: RunParameters, save: bool, own: Row | None = None
) -> pd.DataFrame:
    records, sources = zip(*found, strict=True)
    table = add_bounds(pd.DataFrame(map(_row, records, sources)), params.delta)
    for record, bounds in zip(records, table.bounds, strict=True) if save else ():
        _records.write_result(record, bounds, params.delta, params.output_dir, own)
    return table


def _row(record: Record, source: str) -> Row:
    settings, matrix = asdict(record.settings), record.matrix
    shape = {k: v for k, v in (settings.pop("variant") or {}).items() if k != "points"}
    counts = {"points": matrix.shape[0], "varying": len(matrix._varying)}
    counts["misses"] = int(matrix.misses.sum())
    return settings | shape | counts | record.network | {"source": source, "matrix": matrix}


def _settings_of(run: Measurements) -> Row:
    given = {name: value for name, value in asdict(run.settings).items() if value is not None}
    return given | {"points": run.values["points"]}


def _rounds(run: Measurements, delta: float) -> Iterator[Row]:
    """Those of active learning, each with its audit's bound."""
    points = run.values["points"]
    for strategy, rounds in run.values["rounds"].items():
        for found in rounds:
            strata = tuple(Stratum(**stratum) for stratum in found["strata"])
            yield {
                **_settings_of(run),
                "strategy": strategy,
                **{name: found[name] for name in ("labels", "error", "test_error")},
                "audit_labels": sum(stratum.labels for stratum in strata),
                "bound": _round_up((found["known_errors"] + _max_errors(strata, delta)) / points),
                **dict.fromkeys(("picked", "pseudo_risk", "disputed"), math.nan),
                **found.get("selection", {}),
            }


def _bounds(matrix: LossMatrix, m: int, delta: float) -> Bounds:
    if not isinstance(matrix, LossMatrix):
        return risk_bounds(matrix, m, delta=delta)
    key = array_digest(*map(np.asarray, vars(matrix).values())), m, delta
    if key not in _known_bounds:
        _known_bounds[key] = risk_bounds(matrix, m, delta=delta)
    return _known_bounds[key]


def _round_up(bound: float) -> float:
    return float(rounded(bound))
