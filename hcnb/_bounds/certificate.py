"""What `certify` returns: a bound, with the sentence that says what it guarantees."""

import html
from dataclasses import asdict, dataclass, field
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any, Self

import numpy as np

from hcnb._bounds.bounds import Bounds
from hcnb._bounds.coreset import Coreset
from hcnb._bounds.rate import Constants
from hcnb._files import Location, dump_document

FORMAT = "hcnb-certificate"
VERSION = 4
_FACTS = "settings", "loss", "method", "model", "train", "full", "warnings", "audit", "environment"
_MAX_NAMES_SHOWN = 12


def percent(delta: float) -> str:
    """1 - delta in decimals, so that it is not rounded in our favour."""
    return f"{(100 * (1 - Decimal(repr(delta)))).normalize():f}"


def rounded(bound: float, rounding: str = ROUND_CEILING) -> Decimal:
    return Decimal(repr(float(bound))).quantize(Decimal("0.0001"), rounding, Context(prec=320))


def no_effect_note(names: list[str]) -> str:
    shown, more = ", ".join(names[:_MAX_NAMES_SHOWN]), len(names) - _MAX_NAMES_SHOWN
    return (
        f"These trainable weights have no effect on the given points: {shown}"
        f"{f' and {more:,} more' if more > 0 else ''}. That is harmless for an unused head, but if "
        "they were merged or cached into other tensors, the bound does not cover noise on them."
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
        """A user's own, by `name` and `range`. Before version 3 there was only the 0-1 loss."""
        loss = self._facts.get("loss")
        return loss if loss and loss["name"] != "0-1" else None

    @property
    def _trivial(self) -> float:
        return self._loss["range"][1] if self._loss else 1 - 1 / self._facts["model"]["classes"]

    @property
    def vacuous(self) -> bool:
        """Whether the bound is no better than guessing a class, or than the largest loss."""
        return self.bounds.direct >= self._trivial

    def _guarantee(self) -> str:
        if self._saved_guarantee:
            return self._saved_guarantee
        settings, points = self._facts["settings"], self._facts["full"]["points"]
        loss = "0-1 error"
        if self._loss:
            loss = "loss ({name}, in [{range[0]:g}, {range[1]:g}])".format(**self._loss)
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
        model, misses = self._facts["model"], self._facts["audit"]["misses"]
        method, measure = self._facts.get("method"), "mean loss" if self._loss else "error"
        trivial = "no loss exceeds" if self._loss else "guessing at random has an error of"
        no_effect = model.get("no_effect", [])  # version 1 lacks this and the precision
        notes = {
            f"WARNING: {no_effect_note(no_effect)}": no_effect,
            f"VACUOUS: {trivial} {self._trivial:.4f}.": self.vacuous,
            f"With no noise, the network's {measure} on these points is {self.error:.4f}.": True,
            f"Method: {method}.": method,
            f"{model['frozen_weights']:,} frozen weights were left unperturbed, and "
            f"{model['perturbed_weights']:,} were perturbed.": model["frozen_weights"],
            f"The weights were upcast to {model.get('precision', 'float32')}, and the bound is "
            "about that network: their own precision cannot resolve the noise.": model["upcast"],
            f"The spot checks found {misses:,} errors that the fast path missed; the bound allows "
            f"{self.bounds.allowance:.4f} for them.": misses and method != "sampled",
        }
        kept = self._facts.get("warnings", [])  # versions 1 to 3 kept none
        warnings = [f"WARNING: {message}." for message in kept]
        return warnings + [note for note, applies in notes.items() if applies]

    def __repr__(self) -> str:
        return "\n".join([self._guarantee(), *self._notes()])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{html.escape(note)}</li>" for note in self._notes())
        return f"<blockquote>{html.escape(self._guarantee())}</blockquote><ul>{items}</ul>"

    def to_json(self, path: Location | None = None) -> str:
        """The certificate as text for `hcnb.load`, which is also written to `path` if given."""
        bounds, weights = asdict(self.bounds), self.bounds.coreset.weights
        chosen = np.flatnonzero(weights)
        coreset = bounds.pop("coreset") | {
            "indices": chosen.tolist(),
            "weights": weights[chosen].tolist(),
            "residuals": self.bounds.coreset.residuals.tolist(),
        }
        content = {"guarantee": self._guarantee(), "error": self.error, "bounds": bounds}
        content |= self._facts | {"coreset": coreset}
        return dump_document(FORMAT, self._version, content, path)

    @classmethod
    def _from_content(cls, content: dict[str, Any]) -> Self:
        stored, weights = dict(content["coreset"]), np.zeros(content["full"]["points"])
        weights[stored["indices"]] = stored["weights"]
        summary = (stored[name] for name in ("size", "norm", "residual"))
        parts = {
            "coreset": Coreset(weights, np.array(stored["residuals"], float), *summary),
            "constants": Constants(**content["bounds"]["constants"]),
        }
        facts = {group: content[group] for group in _FACTS if group in content}
        bounds = Bounds(**content["bounds"] | parts)
        return cls(bounds, content["error"], facts, content["guarantee"], content["version"])
