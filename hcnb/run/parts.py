"""Divide notebooks into parts, each of which computes one checkpoint, seed and study."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import islice, product
from pathlib import Path

from hcnb.experiments import selection
from hcnb.experiments.datasets import expected_digest
from hcnb.experiments.records import stored_files
from hcnb.experiments.reuse import AFTER_TRAINING
from hcnb.experiments.settings import RecordKey
from hcnb.run.jobs import MAX_JOBS, Job

_FEW_PARTS = 4


def make_jobs(wholes: list[Job]) -> list[Job]:
    """The parts, and then the whole notebooks. No two parts make the same record."""
    every_pair = ((whole, part) for whole in wholes for part in _parts(whole, len(wholes) == 1))
    pairs = list(islice(every_pair, MAX_JOBS))
    if len(wholes) + len(pairs) > MAX_JOBS:
        raise ValueError(f"too many checkpoints and seeds: the limit is {MAX_JOBS:,} jobs a run")

    digest_of = cache(expected_digest)
    makers: dict[tuple, Job] = {}  # of each record
    parts_in: dict[Path, list[Job]] = defaultdict(list)
    for whole, part in pairs:
        params = part.params
        folder = params.output_dir
        keys: list[RecordKey] = []  # a user's own records are known only as their notebook runs
        for study in selection.of_notebook(params):
            keys += study.record_keys(digest_of(params.dataset, params.data_dir))
        made_by = {makers.setdefault((folder, key), part) for key in keys} or {part}
        whole.needs += made_by
        if part in made_by:
            part.needs += made_by - {part}
            is_stored = keys and all(stored_files(key, folder, part.remake) for key in keys)
            part.is_recorded = bool(is_stored) and not params.recompute
            parts_in[folder].append(part)

    parts = [part for in_folder in parts_in.values() for part in in_folder]
    _train_each_network_once([part for part in parts if not part.is_recorded])
    for whole in wholes:  # it may read any record in its folder
        whole.after = parts_in[whole.params.output_dir]
    return parts + wholes


def _parts(whole: Job, is_alone: bool) -> Iterator[Job]:
    params = whole.params
    if not whole.notebook.has_parts or params.NOTEBOOK == "theory":
        return
    is_embedded = whole.name == "mnist" and params.dataset == "mnist-5k"
    if is_embedded and not is_alone and len(params.checkpoints) * len(params.seed) <= _FEW_PARTS:
        return  # each would take as long to start as to compute, while other notebooks wait

    stem = whole.stem if whole.notebook.file else params.dataset
    sweeps = [(stem, whole.given, params.checkpoints, params.seed)]
    if params.NOTEBOOK == "ablations":
        sweeps = [
            (
                f"{whole.stem}-{name}",
                whole.given | {"study": (name,)},
                study.checkpoints,
                study.seeds,
            )
            for name, study in selection.ablations(params).items()
        ]
    for stem, given, checkpoints, seeds in sweeps:
        # The longest comes first, so that no worker is left alone with it at the end.
        for labels, seed in product(checkpoints[::-1] or [None], seeds):
            name = f"{stem}-{labels or 'all'}-labels" + (f"-seed{seed}" if len(seeds) > 1 else "")
            alone = {"checkpoints": (labels,) if labels else (), "seed": (seed,)}
            yield replace(whole, stem=name, given=given | alone, whole=False)


def _train_each_network_once(parts: list[Job]) -> None:
    """Parts that differ only in what comes after training wait for the first of them."""
    first_to_train: dict[str, Job] = {}
    for part in parts:
        training = part.given | dict.fromkeys((*AFTER_TRAINING, "output_dir"))
        first = first_to_train.setdefault(repr((part.stem, training)), part)
        if first is not part:
            part.after = [first]


def only_matching(jobs: list[Job], patterns: Sequence[str]) -> list[Job]:
    """The parts whose names match, and any whose record they are built on."""
    parts = [job for job in jobs if not job.whole]
    wanted: set[Job] = set()
    for pattern in patterns:
        found = [part for part in parts if fnmatchcase(part.name, pattern)]
        if not found:
            raise ValueError(f"no part is named like {pattern!r}: --dry-run lists the names")
        wanted.update(found, *(part.needs for part in found))
    return [part for part in parts if part in wanted]
