"""Values as NumPy, pandas and torch hold them give the plain array's result, or a refusal."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import hcnb

LOSSES = np.random.default_rng(0).integers(5, size=(6, 40)) / 4
P = np.array([0.5, 0.2, 0.1, 0.1, 0.05, 0.05])
PLAN = hcnb.plan_audit(np.arange(5000), 200, seed=0)
ERRORS = np.arange(200) < 20  # all in the doubtful stratum


bounds_of = partial(hcnb.risk_bounds, loss_range=(0, 1))


def masked(values):
    return np.ma.array(values, mask=np.arange(np.size(values)).reshape(np.shape(values)) == 1)


@pytest.mark.parametrize(
    "losses",
    [
        torch.tensor(LOSSES, requires_grad=True),
        torch.tensor(LOSSES, dtype=torch.bfloat16),
        list(torch.tensor(LOSSES, requires_grad=True)),
        np.ma.array(LOSSES),
        pd.DataFrame(LOSSES).convert_dtypes(),
    ],
)
def test_losses_in_any_container_give_the_same_bound(losses):
    assert bounds_of(losses, 5).direct == bounds_of(LOSSES, 5).direct


@pytest.mark.parametrize(
    "call, name",
    [
        (lambda: hcnb.risk_bounds(masked(LOSSES), 5), "losses"),
        (lambda: hcnb.frank_wolfe(list(masked(LOSSES)), 5), "losses"),
        (lambda: bounds_of(LOSSES, 5, masked(P)), "p"),
        (lambda: hcnb.plan_audit(masked(P), 2), "confidence"),
        (lambda: hcnb.plan_audit(P, 2, masked([0, 1])), "labelled"),
        (lambda: PLAN.bound(masked(ERRORS)), "errors"),
    ],
)
def test_a_mask_is_refused(call, name):
    with pytest.raises(ValueError, match=f"{name} has masked entries"):
        call()


@pytest.mark.parametrize("hold", [list, lambda values: pd.Series(values, dtype="boolean")])
def test_a_missing_error_is_refused(hold):
    with pytest.raises(ValueError, match="errors has missing values"):
        PLAN.bound(hold([pd.NA, *ERRORS[1:]]))


def test_errors_indexed_by_item_are_aligned():
    shuffled = pd.Series(ERRORS, PLAN.indices).sample(frac=1, random_state=0)
    assert PLAN.bound(shuffled) == PLAN.bound(shuffled.to_frame()) == PLAN.bound(ERRORS)
    assert PLAN.bound(shuffled.to_numpy()) != PLAN.bound(ERRORS)
    assert PLAN.bound(pd.Series(ERRORS, dtype="boolean")) == PLAN.bound(ERRORS)
    with pytest.raises(ValueError, match="does not name exactly the items"):
        PLAN.bound(pd.Series(ERRORS, [f"image {n}" for n in range(200)]))


def test_a_shuffled_index_is_never_read_by_position():
    backwards = pd.Series(P)[::-1]
    for p in backwards, [backwards, backwards], backwards.to_frame().T:
        with pytest.raises(ValueError, match="losses and p have different indexes"):
            bounds_of(pd.DataFrame(LOSSES), 5, p)
        with pytest.raises(ValueError, match=r"p.to_numpy\(\).* p.sort_index\(\)"):
            bounds_of(LOSSES, 5, p)
    with pytest.raises(ValueError, match="labelled has an index of its own"):
        hcnb.plan_audit(P, 2, backwards > 0.3)


def test_json_text_may_start_with_a_byte_order_mark():
    assert hcnb.load("\ufeff" + PLAN.to_json()).to_json() == PLAN.to_json()
