import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hcnb.experiments import muscle as muscle
from hcnb.experiments.muscle import distorted, weak_view
from hcnb.experiments.settings import PROFILES
from tests.notebooks.cells import definitions

ln = math.log
LOGITS = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log() + 3
TARGETS = torch.tensor([[0.9, 0.1], [0.3, 0.7]])


def test_the_label_term_by_hand():
    labels = torch.tensor([0, 0])
    assert muscle.label_loss(LOGITS, labels) == pytest.approx(-(ln(0.8) + ln(0.4)) / 2)
    smoothed = -(0.9 * ln(0.8) + 0.1 * ln(0.2) + 0.9 * ln(0.4) + 0.1 * ln(0.6)) / 2
    assert muscle.label_loss(LOGITS, labels, 0.2) == pytest.approx(smoothed)


@pytest.mark.parametrize(
    "threshold, expected", [(0.5, -(ln(0.8) + ln(0.6)) / 2), (0.8, -ln(0.8) / 2), (0.95, 0)]
)
def test_the_pseudo_label_term_by_hand(threshold, expected):
    assert muscle.pseudo_label_loss(LOGITS, TARGETS, threshold) == pytest.approx(expected)


def test_the_mutual_information_by_hand():
    # The mean outer product is [[.42, .18], [.18, .22]], with marginals .6 and .4.
    expected = 0.42 * ln(0.42 / 0.36) + 2 * 0.18 * ln(0.18 / 0.24) + 0.22 * ln(0.22 / 0.16)
    assert muscle.mutual_information(LOGITS, TARGETS) == pytest.approx(expected, rel=1e-4)
    # [[0, 1], [0, 0]] has no information until it is made symmetric.
    opposed = torch.tensor([[50.0, 0]]), torch.tensor([[0.0, 1]])
    assert muscle.mutual_information(*opposed) == pytest.approx(ln(2))


def test_the_mutual_information_at_its_ends_has_a_finite_gradient():
    certain = (1000 * torch.eye(100)).requires_grad_()
    information = muscle.mutual_information(certain, torch.eye(100))
    assert information.item() == pytest.approx(ln(100))
    assert torch.autograd.grad(information, certain)[0].isfinite().all()
    constant = muscle.mutual_information(torch.zeros(5, 4), torch.full((5, 4), 0.25))
    assert constant == pytest.approx(0, abs=1e-6)


def test_the_consistency_term_by_hand():
    assert muscle.consistency_loss(LOGITS, TARGETS) == pytest.approx(0.02, rel=1e-4)


@pytest.mark.parametrize("share_done, expected", [(0, 1), (0.25, 1 + 110), (0.9, 1 + 220)])
def test_the_weights_ramp_up_from_zero(share_done, expected):
    weights = {"pseudo_weight": 2, "information_weight": 3, "consistency_weight": 0.5}
    recipe, terms = replace(PROFILES["cpu"], ramp=0.5, **weights), torch.tensor([1, 10, 100, 1000])
    assert muscle.total_loss(terms, recipe, share_done) == expected


@given(st.integers(0, 3), st.booleans(), st.integers(0, 99))
def test_a_weak_view_is_a_crop_of_the_reflected_image(shift, flip, seed):
    images = torch.rand(4, 5, 6, 2, generator=torch.Generator().manual_seed(seed))
    views = weak_view(images, shift, flip, np.random.default_rng(seed))
    for image, view in zip(images.numpy(), views.numpy(), strict=True):
        padded = np.pad(image, ((shift, shift), (shift, shift), (0, 0)), "reflect")
        crops = [padded[i : i + 5, j : j + 6] for i, j in np.ndindex(2 * shift + 1, 2 * shift + 1)]
        crops += [crop[:, ::-1] for crop in crops if flip]
        assert any(np.array_equal(view, crop) for crop in crops)


def test_each_image_of_a_batch_gets_its_own_view():
    images, rng = torch.rand(1, 8, 8, 3).repeat(400, 1, 1, 1), np.random.default_rng(0)
    assert len(weak_view(images, 1, True, rng).unique(dim=0)) == 3 * 3 * 2
    changed = distorted(images, 3, rng)
    assert ((changed == 0).sum(dim=(1, 2, 3)) == 3 * 3 * 3).all()
    assert len(changed.unique(dim=0)) == 400 and len(images.unique(dim=0)) == 1


def test_the_notebooks_terms_are_the_trainers():
    logits, targets = torch.randn(30, 4), torch.randn(30, 4).softmax(dim=1)
    shown = definitions("cifar100", "muscle", torch=torch).unlabelled_terms
    expected = (
        muscle.pseudo_label_loss(logits, targets, 0.5),
        muscle.mutual_information(logits, targets),
        muscle.consistency_loss(logits, targets),
    )
    torch.testing.assert_close(shown(logits.softmax(dim=1), targets), expected)
