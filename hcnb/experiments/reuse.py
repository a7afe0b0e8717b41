"""When the result of a user's function is reused: under their key, or within one `hcnb run`.

hcnb never works out whether a user's code has changed. The user says so, by changing the key.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from hcnb.experiments.cache import stage
from hcnb.experiments.describe import describe
from hcnb.experiments.namespace import own_values, running_cell
from hcnb.experiments.readers import Parameters, literals
from hcnb.plumbing.checks import refuse
from hcnb.plumbing.files import RUN_FOLDER, Snapshot, repr_digest, write_text

# The standard parameters that a user's network, and a chunk, are taken not to depend on.
AFTER_TRAINING = ("sigma", "draws", "delta")
_NOT_COVERED = ("checkpoints", "seed", "study", "recompute", "device", "output_dir", "sweep_only")
_calls_so_far: Counter[tuple] = Counter()


class Call:
    """One call of `sweep`, `study` or `map_chunks` on a user's functions.

    Its `digest` covers the key, the functions' names, `inputs` and the notebook's parameters.
    Of the standard parameters, it leaves out those in `ignored`.
    """

    def __init__(
        self,
        params: Parameters,
        key: str | None,
        functions: Sequence[Callable[..., Any]],
        inputs: object = (),
        ignored: Sequence[str] = (*AFTER_TRAINING, "data_dir"),
        has_runs: bool = True,  # one for each checkpoint and seed
    ) -> None:
        if not (key is None or (isinstance(key, str) and key)):
            raise refuse("key", key, 'a text such as "v1", or None')
        self.key = key
        self.functions = functions
        self.own_parameters = own_values(params)
        self._params = params
        self._covered = dict(self.own_parameters)
        for name, value in literals(params).items():
            if name not in (*_NOT_COVERED, *ignored) and value is not None:
                self._covered[name] = value
        self._has_reported = False

        name = repr_digest((key, describe(functions), sorted(self._covered.items()), inputs))
        runs = list(product(params.checkpoints or [None], params.seed)) if has_runs else []
        number, self.place = (0, "") if key else _number(name, runs or [None])
        self.digest = repr_digest((name, number))
        if not key:
            _warn_once_in_a_run()

    def stage(self, name: str, *inputs: object) -> Snapshot:
        """The cache of one step of this call. With no key, nothing is kept."""
        if not self.key:
            return Snapshot()
        snapshot = stage(self._params, name, (), self.digest, inputs)
        assert snapshot.path is not None
        if self._params.recompute and not handed_on(snapshot.path):
            snapshot.path.unlink(missing_ok=True)
            hand_on(snapshot.path, "computed")
        if snapshot.path.exists():
            self.report_reuse()
        return snapshot

    def report_reuse(self) -> None:
        if self._has_reported:
            return
        self._has_reported = True
        covered = ", ".join(f"{name}={value!r}" for name, value in self._covered.items())
        function = describe(self.functions[-1]).partition("(")[0]
        line = f"Reusing the results of {function}: key={self.key!r}, "
        line += covered or "which covers no parameter of your own"
        print(line, file=sys.stderr if run_folder() else sys.stdout)  # `hcnb run` shows stderr


def _number(name: str, runs: Sequence[object]) -> tuple[object, str]:
    """Tells apart the calls that have no key and the same name, such as those of a loop.

    The first value names the call's records, so it stays the same when a cell is run again.
    The second says where the call is, in the same way in a part as in the whole notebook.
    """
    cell = running_cell()
    within_cell = _count(name, cell.execution, runs)
    number = (cell.id, within_cell) if cell.id else _count(name, None, runs)
    return number, repr_digest((cell.source, within_cell))


def _count(name: str, scope: int | None, runs: Sequence[object]) -> int:
    """Each run is counted apart, since a part has only one of the checkpoints and seeds."""
    count = 1 + max(_calls_so_far[name, scope, run] for run in runs)
    for run in runs:
        _calls_so_far[name, scope, run] = count
    return count


def run_folder() -> Path | None:
    """In a job of `hcnb run`, the folder that its jobs share until the command ends."""
    return Path(os.environ[RUN_FOLDER]) if RUN_FOLDER in os.environ else None


def hand_on(file: Path, source: str, place: str = "") -> None:
    """Tell the other jobs of this run that the file is new. `source` says how it was made."""
    if folder := run_folder():
        write_text(folder / repr_digest(str(file)), f"{source} {place}")


def handed_on(file: Path, place: str = "") -> str | None:
    """The file's `source`, if the same call has made it in this run."""
    folder = run_folder()
    if folder is None or not (note := folder / repr_digest(str(file))).exists():
        return None
    source, made_at = note.read_text().split(" ")
    return source if made_at == place else None


def _warn_once_in_a_run() -> None:
    folder = run_folder()
    if folder is None:
        return
    try:
        (folder / "warned").touch(exist_ok=False)
    except FileExistsError:
        return
    message = "A call has no key, so an interrupted run will start it again. To keep its results, "
    message += 'pass key="v1", and change that key whenever you change your code'
    print(message, file=sys.stderr)
