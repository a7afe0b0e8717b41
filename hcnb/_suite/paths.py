"""Where the shipped files are, and where outputs go."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = (_PACKAGE / "_shipped").is_dir()
SHIPPED = _PACKAGE / "_shipped" if _INSTALLED else _PACKAGE.parent
NOTEBOOKS = SHIPPED / "notebooks"
PARAMS = SHIPPED / "params"
RECORDS = SHIPPED / "outputs" / "records"


def default_output_dir() -> Path:
    """The checkout's outputs/ from anywhere inside it, and ./outputs from anywhere else."""
    if scratch := os.environ.get("_HCNB_OUTPUT_DIR"):  # tests, which must start with no cache
        return Path(scratch)
    in_checkout = not _INSTALLED and Path.cwd().is_relative_to(SHIPPED)
    return (SHIPPED if in_checkout else Path.cwd()) / "outputs"


def default_download_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hcnb"
