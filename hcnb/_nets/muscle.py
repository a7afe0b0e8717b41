"""The terms of a MUSCLE-style loss (after Xie et al., arXiv 2012.00150).

`logits` are the student's on one view of some unlabelled images. `targets` are the softmax
outputs of the teacher, a moving average of the student, on another view of the same images.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hcnb._nets.recipe import Recipe

_LEAST_PROBABILITY = 1e-12  # keeps the logarithm and its gradient finite


def label_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    return cross_entropy(logits, labels, label_smoothing=smoothing)


def pseudo_label_loss(logits: Tensor, targets: Tensor, threshold: float) -> Tensor:
    """Cross-entropy on the teacher's confident guesses; the other images count as 0 in the mean."""
    confidence, guesses = targets.max(dim=1)
    return (cross_entropy(logits, guesses, reduction="none") * (confidence >= threshold)).mean()


def mutual_information(logits: Tensor, targets: Tensor) -> Tensor:
    """Between the classes of the two views, under their symmetrised joint distribution."""
    joint = logits.softmax(dim=1).T @ targets / len(targets)
    joint = ((joint + joint.T) / 2).clamp(min=_LEAST_PROBABILITY)
    marginal = joint.sum(dim=1)
    return (joint * (joint / torch.outer(marginal, marginal)).log()).sum()


def consistency_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The squared distance between the two predictions, averaged over the images."""
    return (logits.softmax(dim=1) - targets).square().sum(dim=1).mean()


def total_loss(terms: Tensor, recipe: Recipe, share_done: float) -> Tensor:
    """Weigh the four terms above, in that order. Information is to be gained, so it is negated."""
    labels, pseudo_labels, information, consistency = terms
    unlabelled = (
        recipe.pseudo_weight * pseudo_labels
        - recipe.information_weight * information
        + recipe.consistency_weight * consistency
    )
    return labels + min(1.0, share_done / recipe.ramp) * unlabelled
