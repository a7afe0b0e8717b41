"""Results: each checkpoint's unrounded numbers, as JSON. See docs/formats.md."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from hcnb._files import write_text
from hcnb._suite import journal
from hcnb._suite.experiment import Checkpoint
from hcnb._suite.tables import NAMES

FORMAT, VERSION = "hcnb-result", 2


def save(checkpoints: Sequence[Checkpoint], output_dir: Path) -> None:
    for checkpoint in checkpoints:
        record, bounds = checkpoint.record, checkpoint.bounds
        result = {
            "format": FORMAT,
            "version": VERSION,
            "settings": record.settings.as_dict(),
            "delta": checkpoint.delta,
            "m": checkpoint.labels,
            **{name: getattr(bounds, name) for name in (*NAMES, "allowance", "epsilon")},
            "constants": asdict(bounds.constants),
            "coreset": {n: getattr(bounds.coreset, n) for n in ("size", "norm", "residual")},
            "network": record.network,
            "environment": record.environment,
        }
        name = f"{record.settings.stem}_delta{checkpoint.delta!r}.json"
        write_text(path := output_dir / "results" / name, json.dumps(result, indent=2) + "\n")
        journal.note(path)
