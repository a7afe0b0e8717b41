"""From a notebook's parameters to the studies that they ask for."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hcnb.experiments.describe import describe
from hcnb.experiments.namespace import own_values
from hcnb.experiments.readers import TRAINING_POINTS, Parameters, check_plain_name, is_own
from hcnb.experiments.reuse import Call
from hcnb.experiments.studies import ABLATIONS, UNKNOWN_EPOCHS, Study

_EMBEDDED_SHARE = 10  # on the embedded digits, a study gets one label in this many


def of_notebook(params: Parameters) -> list[Study]:
    """All that a shipped notebook computes. A user's own studies are known only as it runs."""
    if params.NOTEBOOK == "ablations":
        return list(ablations(params).values())
    if not has_our_sweep(params):
        return []
    sweep = our_sweep(params)
    if getattr(params, "control", False):
        return [sweep, sweep.control()]
    return [sweep]


def has_our_sweep(params: Parameters) -> bool:
    return params.NOTEBOOK in ("mnist", "cifar100")


def our_sweep(params: Parameters) -> Study:
    return Study(
        "sweep",
        params.checkpoints,
        params.seed,
        epochs=(params.epochs,),
        sigmas=(params.sigma,),
        draws=params.draws,
        recipe=params.recipe,
        dataset=params.dataset,
    )


def own_sweep(params: Parameters, call: Call, training_points: int) -> Study:
    """With no checkpoints, it trains on every label."""
    return replace(
        _own("sweep", params, call),
        checkpoints=params.checkpoints or (training_points,),
        sigmas=(params.sigma,),
        draws=params.draws,
    )


def named(
    name: str, params: Parameters, measure: Callable[..., Any] | None, key: str | None
) -> Study | None:
    """What a call of `study` asks for. None means the table's entry, from its records."""
    if params.NOTEBOOK == "ablations" and name in ABLATIONS:
        # A function for a study that takes none makes it the user's own, under the same name.
        is_ours = measure is None or ABLATIONS[name].measure
        if is_ours:
            selected = ablations(params).get(name)
            return _with_call(selected, params, measure, key) if selected and measure else selected
    if measure is None:
        return None
    check_plain_name("name", name)
    if not (params.checkpoints and params.seed):
        raise ValueError("a study of your own needs the parameters `checkpoints` and `seed`")
    # A study may well read `delta` or `sigma`, so its name covers those too.
    call = Call(params, key, [measure], inputs=name, ignored=())
    return replace(_own(name, params, call).without_noise(), measure=describe(measure))


def _with_call(
    study: Study, params: Parameters, measure: Callable[..., Any], key: str | None
) -> Study:
    """One of the ablations' own loops. Any call but the table's gets records of another name."""
    if (key, describe(measure), own_values(params)) == (study.key, study.measure, {}):
        # That loop reads only its run's settings, which are in each record's name.
        return replace(study, call=Call(params, key, [measure], ignored=list(vars(params))))
    call = Call(params, key, [measure], inputs=study.name, ignored=())
    return replace(study, call=call, key=call.digest[:8])


def _own(name: str, params: Parameters, call: Call) -> Study:
    # In a copy of one of our notebooks, its records must not be named like those of our data.
    dataset = params.dataset if is_own(params.NOTEBOOK) else "own"
    runs = params.checkpoints, params.seed, UNKNOWN_EPOCHS
    return Study(name, *runs, call=call, dataset=dataset, digest=call.digest)


def ablations(params: Parameters) -> dict[str, Study]:
    """The studies that the ablations' parameters select, at the sizes that they ask for."""
    return {
        name: _resized(study, params) for name, study in ABLATIONS.items() if name in params.study
    }


def only_redraws(study: Study, params: Parameters) -> bool:
    """With their default parameters, the ablations only redraw the committed records."""
    return study.digest is None and not params.recompute and ablations(params) == ABLATIONS


def _resized(study: Study, params: Parameters) -> Study:
    """A parameter never replaces the setting that a study varies, or adds noise to one without."""
    checkpoints = study.checkpoints
    if params.dataset == "mnist-5k":
        most = TRAINING_POINTS[params.dataset]
        checkpoints = tuple(min(labels // _EMBEDDED_SHARE, most) for labels in checkpoints)
    study = replace(
        study,
        dataset=params.dataset,
        checkpoints=_in_place_of(checkpoints, params.checkpoints),
        seeds=_in_place_of(study.seeds, params.seed),
    )
    has_noise = study.sigmas != (0,)
    if params.epochs is not None and len(study.epochs) == 1:
        study = replace(study, epochs=(params.epochs,))
    if params.sigma is not None and has_noise and len(study.sigmas) == 1:
        study = replace(study, sigmas=(params.sigma,))
    if params.draws is not None and has_noise:
        study = replace(study, draws=params.draws)
    if params.draws is not None and study.matrix_draws:
        study = replace(study, matrix_draws=params.draws)
    return study


def _in_place_of(usual: tuple[int, ...], given: tuple[int, ...]) -> tuple[int, ...]:
    """A study that has only one value takes the largest that is given."""
    if not given:
        return usual
    return given if len(usual) > 1 else (max(given),)
