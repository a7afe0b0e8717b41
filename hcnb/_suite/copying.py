"""`hcnb copy`: the notebooks and parameter files, for a user to edit."""

from pathlib import Path

from hcnb._files import atomic_write
from hcnb._suite import paths


def copy_shipped(folder: Path) -> None:
    """A file that is already there is kept: it may hold the user's edits."""
    for source in sorted([*paths.NOTEBOOKS.glob("*.ipynb"), *paths.PARAMS.glob("*.yaml")]):
        target = folder / source.relative_to(paths.SHIPPED)
        if target.exists():
            print(f"kept   {target}")
            continue
        with atomic_write(target) as file:
            file.write(source.read_bytes())
        print(f"copied {target}")
