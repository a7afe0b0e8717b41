"""Find each run of a study among the records, or else compute it and record it."""

import json
from dataclasses import replace
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hcnb.experiments import datasets
from hcnb.experiments.readers import Parameters
from hcnb.experiments.records import Measurements, Record, new_file, read_stored, stored_files
from hcnb.experiments.reuse import Call, hand_on, handed_on
from hcnb.experiments.rows import Found
from hcnb.experiments.settings import RecordKey, Settings
from hcnb.experiments.studies import PAPER_SCALE, Study
from hcnb.plumbing.files import Arrays

if TYPE_CHECKING:
    from hcnb.experiments.pipeline import Source


def committed_digest(study: Study) -> str:
    """The digest of the data that its committed records were made from."""
    return study.digest or datasets.official_digest(study.dataset)


def paper_settings(name: str) -> list[Settings]:
    """The settings of a network's committed records of seed 0, at the four checkpoints."""
    study = PAPER_SCALE[name].first_seed()
    return list(study.runs(committed_digest(study)))


def find(study: Study, params: Parameters) -> list[Found]:
    """Reads the study's records, and computes nothing."""
    found = []
    for key in study.record_keys(committed_digest(study)):
        files = stored_files(key, params.output_dir)
        if not files:
            raise missing_record(study, key)
        found.append(Found(read_stored(files[0], key), handed_on(files[0]) or "recorded"))
    return found


def with_recorded_seeds(study: Study, params: Parameters) -> Study:
    """Its first seed, and each other one that has all its records."""

    def is_recorded(seed: int) -> bool:
        keys = replace(study, seeds=(seed,)).record_keys(committed_digest(study))
        return all(stored_files(key, params.output_dir) for key in keys)

    first, *others = study.seeds
    return replace(study, seeds=(first, *filter(is_recorded, others)))


def missing_record(study: Study, key: RecordKey) -> OSError:
    return OSError(f"the record {key.file_name} is missing: `hcnb run {study.made_by}` makes it")


def find_or_compute(study: Study, params: Parameters, data: "Source | None" = None) -> list[Found]:
    """`data` is a user's own. Ours is read from disk, and downloaded only if a run needs it."""
    needs_our_data = study.digest is None
    if needs_our_data:
        data = datasets.on_disk(study.dataset, params.data_dir)
    found = []
    for key in study.record_keys(data.digest if data else committed_digest(study)):
        # The loss matrix beside a study's measurements is ours, whoever wrote its function.
        call = None if study.measure and not key.kind else study.call
        reused = _reusable(call, key, params)
        if reused:
            found.append(reused)
            continue
        if study.measure and study.call is None:
            raise ValueError(
                f"the {study.name} study has no record of these settings, and its loop is the "
                f"function {study.measure} in ablations.ipynb. Copy that notebook again with "
                "`hcnb copy`, or pass the function as measure="
            )
        if data is None and needs_our_data:
            data = datasets.download(study.dataset, params.data_dir)
        if data is not None:  # a download may differ from the data that was expected
            key = key._replace(settings=replace(key.settings, data_digest=data.digest))
        record: Record | Measurements
        if call and key.kind:
            record, is_new = _measure(call, key, params)
        else:
            from hcnb.experiments.pipeline import compute_record  # torch, which no record needs

            assert data is not None
            record, is_new = compute_record(data, key.settings, params)
        if call:
            record = replace(record, key=call.key, parameters=call.own_parameters)
        source = "computed" if is_new else "cached"
        file = new_file(key, params.output_dir)
        record.write(file)
        hand_on(file, source, call.place if call else "")
        found.append(Found(record, source))
    return found


def _reusable(call: Call | None, key: RecordKey, params: Parameters) -> Found | None:
    file = new_file(key, params.output_dir)
    source = handed_on(file, call.place if call else "")
    if source:
        return Found(read_stored(file, key), source)
    files = stored_files(key, params.output_dir)
    if not files or params.recompute or (call and not call.key):
        return None
    if call:
        call.report_reuse()
    return Found(read_stored(files[0], key), "recorded")


def _measure(call: Call, key: RecordKey, params: Parameters) -> tuple[Measurements, bool]:
    """Call a notebook's function on one run. Also says whether it was missing from the cache."""
    from hcnb.experiments.provenance import provenance
    from hcnb.models.runtime import isolated, pick_device

    (function,) = call.functions
    device = pick_device(params.device)
    snapshot = call.stage("study", key.settings, device.type)

    def compute() -> Arrays:
        with isolated():
            return {"json": np.array(_as_json(function(key.settings)))}

    rows = json.loads(snapshot.load_or(compute)["json"].item())
    record = Measurements(str(key.kind), key.settings, {"rows": rows}, provenance(device))
    return record, snapshot.advanced


def _as_json(returned: Any) -> str:
    """One dict or several, with arrays and tensors as lists, and missing values as None."""
    table = pd.DataFrame([returned] if isinstance(returned, dict) else returned)
    table = table.astype(object).where(table.notna(), None)
    return json.dumps(table.to_dict("records"), allow_nan=False, default=methodcaller("tolist"))
