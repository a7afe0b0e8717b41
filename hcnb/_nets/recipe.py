"""The settings of MUSCLE-style training. This file does not load torch."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Recipe:
    network: str  # a key of convnets.NETWORKS
    epochs: int  # passes over the unlabelled images
    labelled_batch: int
    unlabelled_batch: int
    learning_rate: float  # of Nesterov SGD
    weight_decay: float
    muon_rate: float  # of the convolutions' orthogonalised steps; at 0 they take SGD's
    smoothing: float  # of the true labels
    shift: int  # pixels, in every view
    flip: bool
    cutout: int  # pixels, in the student's distorted view; at 0 that view is not distorted
    teacher_decay: float
    threshold: float  # the least confidence of a pseudo-label
    ramp: float  # the share of the steps over which the three weights below rise from 0
    pseudo_weight: float
    information_weight: float
    consistency_weight: float

    @property
    def is_supervised(self) -> bool:
        return not (self.pseudo_weight or self.information_weight or self.consistency_weight)

    def supervised(self) -> Self:
        """The control: the same steps on the same labelled batches, with no other term."""
        return replace(self, pseudo_weight=0.0, information_weight=0.0, consistency_weight=0.0)
