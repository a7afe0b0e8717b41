"""Under `hcnb run`, a kernel lists the files that its job looked for or wrote."""

import hashlib
import json
import os
from pathlib import Path

VARIABLE = "_HCNB_JOURNAL"


def note(path: Path) -> None:
    if journal := os.environ.get(VARIABLE):
        with Path(journal).open("a") as file:
            print(json.dumps([str(path), state(path)]), file=file)


def read(journal: Path) -> dict[str, str | None]:
    """Each file's state when it was last noted."""
    lines = journal.read_text().splitlines() if journal.exists() else []
    return dict(map(json.loads, lines))


def state(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None
