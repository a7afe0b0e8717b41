"""What outputs mean against labels: classes and margins, or a bounded loss of the user's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hcnb.plumbing.checks import as_array, check_within, checked_range, refuse, undeclared_range

LossFunction = Callable[[Tensor, Tensor], Any]
_OTHER_LOSS = "; for anything but a classifier's error, pass loss= and loss_range="


@dataclass(frozen=True)
class Loss:
    """A loss function and the range of its values. With no function, it is the 0-1 loss."""

    function: LossFunction | None
    range: tuple[float, float]
    has_declared_range: bool = True  # without one, the function may give only 0 and 1
    reads_labels: bool = False  # the user has declared that the model is meant to

    @classmethod
    def checked(cls, function: Any, loss_range: Any, reads_labels: Any = False) -> Self:
        if not (function is None or callable(function)):
            raise refuse("loss", function, "None or a function of (outputs, labels)")
        if not isinstance(reads_labels, bool) or (reads_labels and function is None):
            raise refuse("reads_labels", reads_labels, "False, or True with a loss of your own")
        is_declared = loss_range is not None
        loss = cls(
            function,
            checked_range(loss_range) if is_declared else (0.0, 1.0),
            is_declared,
            reads_labels,
        )
        if function is None and loss.range != (0, 1):
            raise refuse("loss_range", loss_range, "(0, 1) for the 0-1 loss: pass loss= with it")
        return loss

    @property
    def is_custom(self) -> bool:
        """A module may have a length, so the function's own truth value does not tell."""
        return self.function is not None

    @property
    def name(self) -> str:
        named = getattr(self.function, "func", self.function)  # through functools.partial
        return "0-1" if named is None else getattr(named, "__name__", type(named).__name__)

    def of(self, outputs: Tensor, labels: Tensor) -> np.ndarray:
        """The function's value on each point. The range is part of the proof, so it is enforced."""
        assert self.function is not None
        count = len(outputs)
        if count == 1:  # a loss that squeezes would drop a single point's axis
            return self.of(torch.cat([outputs] * 2), torch.cat([labels] * 2))[:1]
        if labels.is_floating_point() and outputs.is_floating_point():
            converted = labels.to(outputs.dtype)  # some losses insist on one type
            if converted.eq(labels).all():  # but no label may be rounded
                labels = converted
        try:
            values = as_array("loss", self.function(outputs, labels))
        except Exception as error:
            error.add_note(
                f"in loss, on the model's first output, {outputs.dtype}{[*outputs.shape]}, and on "
                f"the labels, {labels.dtype}{[*labels.shape]}"
            )
            if outputs.dtype == torch.float64:
                error.add_note("A model runs in float64 where float32 cannot resolve sigma.")
            raise
        if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "biuf":
            raise ValueError(
                f"loss returns shape {values.shape} for outputs of shape {tuple(outputs.shape)} "
                f"and labels of shape {tuple(labels.shape)}: it must return one number for each "
                "point, as with reduction='none'"
            )
        if not (self.has_declared_range or np.isin(values[np.isfinite(values)], (0, 1)).all()):
            raise undeclared_range("loss returns")
        check_within("loss returns", values, self.range)
        return values.reshape(count).astype(float).clip(*self.range)


ZERO_ONE = Loss(None, (0.0, 1.0))


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The true logit minus the best other one. The 0-1 loss is 1 where this is not positive."""
    if logits.shape[1] == 1:
        return (2 * labels - 1) * logits[:, 0]
    true = logits.gather(1, labels[:, None])[:, 0]
    return true - logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)


def class_indices(parts: Sequence[Tensor], outputs: Tensor) -> Tensor:
    """The labels as class indices, whether they were indices, one-hot rows or signs.

    `parts` holds each segment's labels, and `outputs` are the model's on a few points.
    """
    if outputs.ndim > 2:
        raise ValueError(
            f"model returns shape {tuple(outputs.shape)} for {len(outputs)} points: "
            f"logits must have shape (N,) or (N, classes){_OTHER_LOSS}"
        )
    logit_count = outputs[0].numel()
    classes = max(2, logit_count)
    for part in parts:
        if part.shape[1:] not in ((), (1,), (classes,)) or part.shape[1:] != parts[0].shape[1:]:
            raise ValueError(
                f"data has labels of shape {tuple(part.shape)}: with {classes} classes they need "
                f"the shape (N,), (N, 1) or, one-hot, (N, {classes}){_OTHER_LOSS}"
            )
    labels = (parts[0] if len(parts) == 1 else torch.cat([*parts])).cpu()
    if labels.shape[1:] == (classes,):
        ones = labels == 1
        is_one_hot = (ones | (labels == 0)).all(dim=1) & (ones.sum(dim=1) == 1)
        if not is_one_hot.all():
            row = int(is_one_hot.byte().argmin())
            raise ValueError(f"row {row} of labels is not one-hot{_OTHER_LOSS}")
        return ones.byte().argmax(dim=1)
    values = labels.flatten().double()
    if logit_count == 1 and (values.abs() == 1).all():
        return (values > 0).long()
    valid = (values >= 0) & (values < classes) & (values == values.round())
    if not valid.all():
        allowed = f"with {logit_count} logits, labels must be whole, from 0 to {logit_count - 1}"
        if logit_count == 1:
            allowed = "with one logit, labels must all be 0 or 1, or all be -1 or +1"
        raise ValueError(
            f"labels contains {values[~valid][0].item():g}: {allowed}{_OTHER_LOSS}, "
            "and give a regression's targets as floats"
        )
    return values.long()


def check_none_missing(parts: Sequence[Tensor]) -> None:
    """A loss that compares would count a missing label as a right answer."""
    missing = torch.cat([part.isnan().reshape(len(part), -1).any(dim=1) for part in parts])
    if missing.any():
        raise ValueError(
            f"row {int(missing.byte().argmax())} of labels is NaN or missing: fill or drop it, or "
            "give it a number that your loss looks for"
        )


def may_be_targets(labels: Tensor) -> bool:
    """Whether labels that are not classes can be taken for a regression's or multi-label ones."""
    is_real = labels.is_floating_point() and bool(labels.isfinite().all())
    return is_real or labels.shape[1:].numel() > 1


def likelihood_of(parts: Sequence[Tensor]) -> str:
    """The likelihood of labels that are not classes. A wrong guess cannot make a bound false."""
    is_multi_label = all(((part == 0) | (part == 1)).all() for part in parts)
    return "Bernoulli" if is_multi_label else "Gaussian"
