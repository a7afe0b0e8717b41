"""hcnb's first rules. They never change: an improvement belongs in present_rules.py."""

import dis
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from hcnb.experiments._fingerprint.libraries import library_of, package_of
from hcnb.experiments._fingerprint.walk import Walk
from hcnb.experiments._parameters import Parameters

# They named our objects by their modules, so these are the modules of that time, and not today's.
_FIRST_MODULES = {
    "hcnb._bounds.bounds": ("risk_bounds",),
    "hcnb._bounds.coreset": ("frank_wolfe",),
    "hcnb._bounds.distributions": ("Ellipsoid",),
    "hcnb._bounds.holdout": ("holdout_bound",),
    "hcnb._bounds.rate": ("rate_constants",),
    "hcnb._labels.audit": ("Audit",),
    "hcnb._labels.plan": ("plan_audit",),
    "hcnb._labels.pool": ("label_pool",),
    "hcnb._posterior.certify": ("certify",),
    "hcnb._posterior.hessian": ("diagonal_hessian",),
    "hcnb._posterior.losses": ("loss_matrix",),
    "hcnb._posterior.posterior": ("fit_posterior",),
    "hcnb.experiments._cache": ("map_chunks",),
    "hcnb.experiments._data": ("load_data", "Images"),
    "hcnb.experiments._parameters": ("parameters",),
    "hcnb.experiments._pipeline": ("train_mlp", "train_muscle"),
    "hcnb.experiments._replays": ("replay_audits",),
    "hcnb.experiments._runs": ("add_bounds", "paper_scale", "risks", "study", "sweep"),
}
# Likewise, the class that each notebook's parameters had.
_FIRST_CLASSES = {
    "theory": "TheoryParameters",
    "mnist": "ExperimentParameters",
    "cifar100": "CifarParameters",
    "ablations": "AblationParameters",
}


class FirstWalk(Walk):
    def _of_code(self, code: CodeType) -> tuple:
        for previous, step in pairwise(dis.get_instructions(code)):
            self._note_name(step.argval, previous.argval)
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_varnames
        return code.co_code, code.co_exceptiontable, code.co_consts, code.co_names, arguments

    def _global(self, name: str, namespace: dict[str, Any], attributes: Iterator[str]) -> Any:
        return namespace.get(name)

    def _origin(self, module: str | None, name: str) -> str | None:
        if package_of(module) == "hcnb":
            for first_module, names in _FIRST_MODULES.items():
                if name.partition(".")[0] in names:
                    return library_of(first_module)
        return library_of(module)

    def _kind(self, value: Any) -> str:
        if isinstance(value, Parameters):
            return _FIRST_CLASSES.get(value.NOTEBOOK, "OwnParameters")
        return type(value).__name__

    def _digest_alone(self, value: Any) -> str:
        return FirstWalk().digest((value,))
