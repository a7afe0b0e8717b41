"""Version 1 of audits and label files, rewritten as version 2 when they are opened."""

from typing import Any

import pandas as pd

from hcnb.labels.items import Items, unpack

_STAKES = [0.9, 0.6, 0.3, 0.1]  # version 1 always used these, and did not store them


def migrated(content: dict[str, Any]) -> dict[str, Any]:
    if content["version"] > 1:
        return content
    # Version 1 did not record what was handed out, and allowed no correction.
    empty: dict[str, Any] = {"classes": [], "asked": [], "corrections": [], "runs": []}
    fields = _audit(content) if content["format"] == "hcnb-audit" else _pool(content)
    return {"format": content["format"], **empty, **fields}


def _audit(old: dict[str, Any]) -> dict[str, Any]:
    ids = None if old["ids"] is None else pd.Index(old["ids"])
    answers = dict([*old["known"], *old["losses"]])
    settings = {
        "targets": {} if old["target"] is None else {"error": old["target"]},
        "delta": old["delta"],
        "seed": old["seed"],
        "known": [position for position, _ in old["known"]],
        "order": {
            "positions": {"type": "<u4", "base64": old["order"]},
            "levels": {"type": "|u1", "base64": old["ranks"]},
            "level_weights": old["rank_weights"],
            "stakes": _STAKES,
            "bet_weights": old["bet_weights"],
        },
        "model": None,
        "began_in_version": 1,
    }
    classes = []
    table = old["table"]  # only the command line made one
    if table:
        classes = table["classes"]
        settings["model"] = {
            "predictions": {"type": "<u4", "base64": table["predictions"]},
            "positive": None,
            "groups": None,
            "source": {"separator": ",", "is_reordered": True},
        }
        for position, label in table["labels"].items():
            if label is not None:
                answers[int(position)] = label
    return {
        "points": old["points"],
        "ids": Items(old["points"], ids).blocks,
        "settings": settings,
        "classes": classes,
        "answers": list(answers.items()),
    }


def _pool(old: dict[str, Any]) -> dict[str, Any]:
    state = old["state"]
    limit, reserve, target, delta = state["settings"]
    bought = [position for position, _ in old["labels"]]
    run = {
        "goal": {
            "limit": limit,
            "reserve": reserve,
            "target": target,
            "target_of": "classifier",
            "delta": delta,
        },
        "seed": str(state["seed"]),
        "names": {},
        "delta_left": state["delta_left"],
        "audit_at": state["audit_at"],
        "chosen": bought,
        "classifier": None,
        "audit": None,
    }
    frozen = state["frozen"]
    if frozen:
        # Version 1 kept the margins that the audit was drawn from, and not the audit itself. The
        # pool draws it once more, and finds that it has the answers.
        predictions = {"type": "<u4", "base64": frozen["predictions"]}
        run["chosen"] = bought[: frozen["labels"]]
        run["classifier"] = {
            "trained_on": frozen["labels"],
            "classes": list(range(int(unpack(predictions).max()) + 1)),
            "predictions": predictions,
        }
        run["audit"] = {"margins": {"type": "<f8", "base64": frozen["margins"]}}
    return {
        "points": old["size"],
        "ids": None,
        "settings": {},
        "answers": old["labels"],
        "runs": [run],
    }
