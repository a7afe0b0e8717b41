"""`hcnb compare`: set each retrained record beside the committed record of the same name."""

import io
import math
import shutil
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

import hcnb
from hcnb.bounds import GUARANTEES, risk_bounds
from hcnb.experiments.records import Measurements, Record
from hcnb.experiments.rows import measured_rows
from hcnb.plumbing import files
from hcnb.run import runner
from hcnb.run.grids import grid
from hcnb.run.notebooks import Notebook

# The most by which the EER or a bound of Figure 1 may differ. They are fixed.
TOLERANCES = {"mnist": 0.003, "cifar100": 0.01}
_DELTA = 0.05


def compare(folder: Path) -> bool:
    """Prints a line for each record, and returns whether they all agree."""
    if (folder / "records").resolve() == files.RECORDS.resolve():
        raise ValueError(f"{folder} holds the committed records: name a folder of retrained ones")
    committed = _names_in(files.RECORDS)
    retrained = _names_in(folder / "records")
    shared = sorted(retrained & committed)
    if not shared:
        raise ValueError(
            f"nothing to compare: no file in {folder / 'records'} has a committed record's name. "
            f"`hcnb run paper --out {folder}` makes them, from the official data"
        )

    failures = 0
    has_ablations = False
    for name in shared:
        new, old = hcnb.load(folder / "records" / name), hcnb.load(files.RECORDS / name)
        if new.settings != old.settings:
            raise ValueError(f"{name} in {folder} was made with other settings: {new.settings}")
        print(f"{name}\n  retrained: {_origin(new)}\n  committed: {_origin(old)}")
        if isinstance(old, Measurements):
            for line in _measured_differences(new, old) or ["Its measurements are identical."]:
                print(f"  {line}")
            has_ablations = True
        elif old.settings.variant:
            _largest_difference(new, old)
            has_ablations = True
        else:
            tolerance = TOLERANCES[old.settings.dataset]
            is_beyond = _largest_difference(new, old) > tolerance
            print(f"  That is {'BEYOND' if is_beyond else 'within'} the tolerance of {tolerance}.")
            failures += is_beyond
    if has_ablations:
        failures += _changed_verdicts([folder / "records" / name for name in shared])

    print(f"Compared {len(shared)} of the {len(committed)} committed records.", end=" ")
    print(f"{folder} lacks the other {len(committed - retrained)}.")
    if retrained - committed:
        print(f"Its records with no committed one to compare with: {len(retrained - committed)}.")
    print(f"FAILED: {failures} beyond the tolerance." if failures else "All are within tolerance.")
    return not failures


def _names_in(records: Path) -> set[str]:
    """The pretrained network's are left out, because `hcnb run paper` does not make them."""
    return {file.name for dataset in TOLERANCES for file in records.glob(f"{dataset}_*")}


def _origin(record: Record | Measurements) -> str:
    facts = record.environment
    processor = facts.get("processor", facts["device"])
    return f"commit {facts.get('commit', 'unknown')}, torch {facts['torch']}, {processor}"


def _largest_difference(new: Record, old: Record) -> float:
    """Prints and returns it, over the EER and the four bounds."""
    labels = old.settings.labels
    ours, theirs = (risk_bounds(record.matrix, labels, delta=_DELTA) for record in (new, old))
    gaps = {name: abs(getattr(ours, name) - getattr(theirs, name)) for name in ("eer", *GUARANTEES)}
    worst = max(gaps, key=gaps.__getitem__)
    print(f"  The EER is {ours.eer:.4f}, and was {theirs.eer:.4f}.", end=" ")
    print(f"The largest difference is {gaps[worst]:.4f}, in {worst}.")
    return gaps[worst]


def _measured_differences(new: Measurements, old: Measurements) -> list[str]:
    """A sentence for each column of a study that differs."""
    ours, theirs = (pd.DataFrame(measured_rows(record)) for record in (new, old))
    if len(ours) != len(theirs):
        return [f"Its number of rows is {len(ours)}, and was {len(theirs)}."]
    ours, theirs = ours.align(theirs, axis="columns")  # either may lack a column
    lines = []
    for name in ours:
        pairs = ours[name].compare(theirs[name])
        if pairs.empty:
            continue
        line = f"The column {name} differs in {len(pairs)} of {len(ours)} rows"
        if all(map(is_any_real_numeric_dtype, pairs.dtypes)):
            gaps = (pairs["self"] - pairs["other"]).abs()
            largest = gaps.fillna(math.inf).idxmax()  # a missing value counts as the largest gap
            now, before = map(_number_as_text, pairs.loc[largest])
            line += f". Where it differs most, it is {now}, and was {before}"
        lines.append(f"{line}.")
    return lines


def _number_as_text(number: float) -> str:
    return "missing" if pd.isna(number) else f"{number:.8g}"


def _changed_verdicts(retrained: list[Path]) -> int:
    """A verdict's rule is in the ablations notebook, so that runs with each set of records."""
    print("Judging the paper's claims with each set of records, which takes a minute or two.")
    with tempfile.TemporaryDirectory() as scratch:
        before, after = Path(scratch, "committed"), Path(scratch, "retrained")
        (after / "records").mkdir(parents=True)
        for file in retrained:
            shutil.copy(file, after / "records")
        notebook = Notebook("ablations")
        given = [{"study": "claims", "output_dir": str(each)} for each in (before, after)]
        jobs = [job for each in given for job in grid(notebook, each, remake=False)]
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
            succeeded = runner.run(jobs)
        if not succeeded:
            raise OSError(f"the claims could not be judged ({errors.getvalue()})")
        old, new = _verdicts(before), _verdicts(after)
    changed = [claim for claim in old if new.get(claim) != old[claim]]
    for claim in changed:
        print(f"  CHANGED: {claim}: {new.get(claim)!r}, which was {old[claim]!r}.")
    print(f"{len(old) - len(changed)} of {len(old)} claims have the same verdict.")
    return len(changed)


def _verdicts(output_dir: Path) -> dict[str, str]:
    """Each table has the claim in its first column, and the verdict in its second."""
    lines = (output_dir / "claims.md").read_text("utf-8").splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    return {claim: verdict for claim, verdict, *_ in rows if verdict not in ("Verdict", "---")}
