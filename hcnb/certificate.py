"""What `certify` returns: a bound, with the sentence that says what it guarantees."""

import html
from dataclasses import asdict, dataclass, field
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any, Self

import numpy as np

from hcnb.bounds import Bounds, Constants
from hcnb.coreset import Coreset
from hcnb.plumbing.files import Location, dump_document

FORMAT = "hcnb-certificate"
VERSION = 4
_FACTS = "settings", "loss", "method", "model", "train", "full", "warnings", "audit", "environment"
_MAX_NAMES_SHOWN = 12
_ANY_FLOAT = Context(prec=320)  # enough digits for the largest float, to four decimals


def percent(delta: float) -> str:
    """Write 1 - delta as a percentage. Decimal arithmetic never rounds it in our favour."""
    return f"{(100 * (1 - Decimal(repr(delta)))).normalize():f}"


def rounded(bound: float, rounding: str = ROUND_CEILING) -> Decimal:
    """Round to four decimals: up by default, so that an upper bound still holds."""
    return Decimal(repr(float(bound))).quantize(Decimal("0.0001"), rounding, _ANY_FLOAT)


def no_effect_note(names: list[str]) -> str:
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        shown += f" and {len(names) - _MAX_NAMES_SHOWN:,} more"
    return (
        f"These trainable weights have no effect on the given points: {shown}. That is harmless "
        "for an unused head, but if they were merged or cached into other tensors, the bound does "
        "not cover noise on them."
    )


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """`bounds.direct` is the guarantee, and `error` is the trained network's own mean loss."""

    bounds: Bounds
    error: float
    _facts: dict[str, Any] = field(repr=False)  # the groups that docs/formats.md lists
    _saved_guarantee: str = ""  # a loaded one keeps the words that it was quoted in
    _version: int = VERSION  # a loaded one keeps its own, since it lacks the later facts

    @property
    def _loss(self) -> dict[str, Any] | None:
        """The `name` and `range` of a user's own loss. It is None for the 0-1 loss."""
        loss = self._facts.get("loss")  # versions 1 and 2 had only the 0-1 loss
        return loss if loss and loss["name"] != "0-1" else None

    @property
    def _trivial(self) -> float:
        """The bound that is known without looking at the model."""
        if self._loss:
            return self._loss["range"][1]
        return 1 - 1 / self._facts["model"]["classes"]

    @property
    def vacuous(self) -> bool:
        """Whether the bound is no better than guessing a class, or than the largest loss."""
        return self.bounds.direct >= self._trivial

    def _guarantee(self) -> str:
        if self._saved_guarantee:
            return self._saved_guarantee
        settings = self._facts["settings"]
        points = self._facts["full"]["points"]
        loss = "0-1 error"
        if self._loss:
            low, high = self._loss["range"]
            loss = f"loss ({self._loss['name']}, in [{low:g}, {high:g}])"
        claim = (
            f"of at most {rounded(self.bounds.direct)} on the {points:,} given points. This reads "
            f"all {points:,} labels, and says nothing about unseen data."
        )
        if self._facts["method"] == "exact":
            return f"The trained network, with no noise, has a mean {loss} {claim}"
        chance = f"its {settings['draws']:,} random draws of the weights"
        if self._facts["audit"]["size"]:
            chance += " and their spot checks"
        return (
            f"With probability at least {percent(settings['delta'])}% over {chance}, the "
            "randomised network (the trained weights plus Gaussian noise of standard deviation at "
            f"most {settings['sigma']!r}) has an expected {loss} {claim}"
        )

    def _notes(self) -> list[str]:
        model = self._facts["model"]
        method = self._facts.get("method")
        warnings = self._facts.get("warnings", [])  # versions 1 to 3 kept none
        notes = [f"WARNING: {message}." for message in warnings]
        if model.get("no_effect"):  # version 1 lacks this and the precision
            notes.append(f"WARNING: {no_effect_note(model['no_effect'])}")
        if self.vacuous:
            reason = "no loss exceeds" if self._loss else "guessing at random has an error of"
            notes.append(f"VACUOUS: {reason} {self._trivial:.4f}.")
        measure = "mean loss" if self._loss else "error"
        notes.append(f"With no noise, the network's {measure} on these points is {self.error:.4f}.")
        if method:
            notes.append(f"Method: {method}.")
        if model["frozen_weights"]:
            notes.append(
                f"{model['frozen_weights']:,} frozen weights were left unperturbed, and "
                f"{model['perturbed_weights']:,} were perturbed."
            )
        if model["upcast"]:
            notes.append(
                f"The weights were upcast to {model.get('precision', 'float32')}, and the bound is "
                "about that network: their own precision cannot resolve the noise."
            )
        misses = self._facts["audit"]["misses"]
        if misses and method != "sampled":
            notes.append(
                f"The spot checks found {misses:,} errors that the fast path missed; the bound "
                f"allows {self.bounds.allowance:.4f} for them."
            )
        return notes

    def __repr__(self) -> str:
        return "\n".join([self._guarantee(), *self._notes()])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{html.escape(note)}</li>" for note in self._notes())
        return f"<blockquote>{html.escape(self._guarantee())}</blockquote><ul>{items}</ul>"

    def to_json(self, path: Location | None = None) -> str:
        """The certificate as text for `hcnb.load`, which is also written to `path` if given."""
        bounds = asdict(self.bounds)
        weights = self.bounds.coreset.weights
        chosen = np.flatnonzero(weights)
        coreset = bounds.pop("coreset") | {
            "indices": chosen.tolist(),
            "weights": weights[chosen].tolist(),
            "residuals": self.bounds.coreset.residuals.tolist(),
        }
        content = {
            "guarantee": self._guarantee(),
            "error": self.error,
            "bounds": bounds,
            **self._facts,
            "coreset": coreset,
        }
        return dump_document(FORMAT, self._version, content, path)

    @classmethod
    def _from_content(cls, content: dict[str, Any]) -> Self:
        stored = content["coreset"]
        weights = np.zeros(content["full"]["points"])
        weights[stored["indices"]] = stored["weights"]
        residuals = np.array(stored["residuals"], float)
        coreset = Coreset(weights, residuals, stored["size"], stored["norm"], stored["residual"])
        constants = Constants(**content["bounds"]["constants"])
        bounds = Bounds(**content["bounds"] | {"coreset": coreset, "constants": constants})
        facts = {group: content[group] for group in _FACTS if group in content}
        return cls(bounds, content["error"], facts, content["guarantee"], content["version"])
