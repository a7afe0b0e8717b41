"""Break one formula of the package at a time, and watch a check of the theory notebook catch it."""

import math
from functools import partial

import pytest

from hcnb import bounds, uniform
from hcnb.run.notebooks import Notebook, read_notebook


def forcing(**forced):
    """A mutation that overrides these keyword arguments."""
    return lambda real, *given, **named: real(*given, **named | forced)


# By name: the check that catches it, and the function to replace, given the real one.
MUTATIONS = {
    "epsilon / 10": ("check-epsilon", bounds, "gram_error", lambda f, *given: f(*given) / 10),
    "epsilon = 0": ("check-trials", bounds, "gram_error", lambda *_: 0.0),
    "no union over pairs": ("check-union", bounds, "gram_error", lambda f, _, *rest: f(1, *rest)),
    "xi / 2": ("check-xi", bounds, "gram_error", lambda f, n, j, d, xi: f(n, j, d, xi / 2)),
    "direct at 5 delta": (
        "check-direct",
        bounds,
        "mean_upper",
        lambda f, x, d: f(x, min(5 * d, 0.9)),
    ),
    "no allowance": ("check-allowance", bounds, "_one_distribution", forcing(missed=0)),
    "no delta / K": ("check-hull", bounds, "_one_distribution", forcing(vertex_count=1)),
    "a quarter of ln N": ("check-maurey", uniform, "maurey_log_cover", lambda f, *a: f(*a) / 4),
    "a quarter of N": (
        "check-maurey",
        uniform,
        "maurey_log_cover",
        lambda f, *a: f(*a) - math.log(4),
    ),
}
# Each of its trials bounds a full-size record, and with no allowance every one of them fails.
FEWER_TRIALS = {"check-allowance": 5}


def run(check):
    cells = [cell for cell in read_notebook("theory").cells if cell.cell_type == "code"]
    names = Notebook("theory").defaults | {"trials": FEWER_TRIALS.get(check, 60)}
    imports = cells[1]
    exec(imports.source, names)
    for cell in cells:
        if {"helpers", check} & {*cell.metadata.get("tags", ())}:
            exec(cell.source, names)


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_check_passes_and_then_catches_its_mutation(name, monkeypatch):
    check, module, attribute, mutated = MUTATIONS[name]
    run(check)
    real = getattr(module, attribute)
    monkeypatch.setattr(module, attribute, partial(mutated, real))
    with pytest.raises(AssertionError):
        run(check)
