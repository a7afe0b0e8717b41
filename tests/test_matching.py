"""Shuffling any one Series gives the same result or a refusal, and ordinary tables just work."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import hcnb

N = 60
INDEXES = {
    "default": pd.RangeIndex(N),
    "shuffled": pd.Index(np.random.default_rng(1).permutation(N)),
    "second half": pd.RangeIndex(N, 2 * N),
    "named": pd.RangeIndex(1, N + 1, name="id"),
    "texts": pd.Index([f"item {n}" for n in range(N)]),
}


def make_table(index):
    rng = np.random.default_rng(0)
    label = rng.integers(2, size=N)
    columns = {
        "label": label,
        "prediction": label ^ (rng.random(N) < 0.2),
        "other": label ^ (rng.random(N) < 0.4),
        "confidence": rng.random(N),
        "group": rng.choice(["a", "b"], N),
        "video": rng.integers(20, size=N),
        "p": rng.dirichlet(np.ones(N)),
        "is_known": rng.random(N) < 0.2,
        "name": [f"name {n}" for n in range(N)],
        "number": rng.permutation(N),
    }
    table = pd.DataFrame(columns, index)
    return table.assign(wrong=table.label != table.prediction)


# Each call takes the table, and `take`, which passes a Series through and may shuffle it.


def classifier(table, take, ids):
    own = {"none": None, "index": table.index}
    names = own[ids] if ids in own else take(table[ids])
    by_id = table if ids in own else table.set_index(ids)
    audit = hcnb.ClassifierAudit(
        take(table.prediction),
        take(table.confidence),
        names,
        groups=[take(table.group), take(table.is_known)],
        known=take(by_id.label.iloc[:5].rename_axis("id")),
        require="error<=0.5",
        seed=0,
    )
    audit.add(take(by_id.label.loc[audit.next(20)]))
    return audit.table().to_csv(), audit.bound_for(take(by_id.other)).upper


def arrays_and_a_group(table, take):
    ids = table.index[::-1]
    arrays = table.prediction.loc[ids].to_numpy(), np.ones(N)
    audit = hcnb.ClassifierAudit(*arrays, ids, groups=take(table.group), require="error<=0.5")
    audit.add(table.label.to_dict())
    by_group = table.groupby("group").wrong.mean()
    assert audit.table().upper.tolist() == pytest.approx(by_group.tolist())


def any_loss(table, take):
    audit = hcnb.Audit(take(table.confidence), table.index, seed=0)
    audit.record(take(table.wrong.loc[audit.next(20)]))
    return audit.upper


def fixed(table, take):
    plan = hcnb.plan_audit(take(table.confidence), 20, take(table.is_known), seed=0)
    return plan.bound(take(table.wrong.loc[plan.indices]), 0)


def plan_from_a_sheet(table, take):
    plan = hcnb.plan_audit(table.confidence.to_numpy(), 20, seed=0)
    return plan.bound(take(pd.Series(table.wrong.to_numpy()[plan.indices])))


def pool(table, take):
    def fit(_indices, _labels):
        return np.eye(2)[table.prediction]

    def oracle(indices):
        return take(table.label.iloc[indices])

    known = take(pd.Series(table.label.to_numpy()[:3]).rename_axis("index"))
    is_ambiguous = table.index.isin([0, 1, 2]).any()  # the keys of `known` could be ids
    found = hcnb.label_pool(
        fit, oracle, N, 30, seed=0, known=None if is_ambiguous else known, ids=table.index
    )
    assert found.labels[found.bought].tolist() == table.label.iloc[found.bought].tolist()


def holdout(table, take):
    bound = hcnb.holdout_bound(
        take(table.wrong), groups=take(table.group), clusters=take(table.video)
    )
    return bound.by_group.sort_index().round(9).to_csv()


def holdout_from_an_array(table, take):
    groups = take(table.group.reset_index(drop=True))
    return hcnb.holdout_bound(table.wrong.to_numpy(), groups=groups).upper


def weighted(table, take):
    losses = table[["wrong", "is_known"]]
    by_array = hcnb.risk_bounds(losses.to_numpy(), 1, take(table.p.reset_index(drop=True)))
    return by_array.eer, hcnb.risk_bounds(take(losses), 1, [take(table.p), take(table.p)]).eer


def own_coreset(table, take):
    losses = table[["wrong", "is_known"]]
    by_array = hcnb.risk_bounds(losses.to_numpy(), weights=take(table.p.reset_index(drop=True)))
    return by_array.bound_1, hcnb.risk_bounds(take(losses), weights=take(table.p)).bound_1


def tiny(table, take):
    return hcnb.tiny_test_set(table[["wrong", "is_known"]], 10).interval(take(table.wrong))


def certified(table, take):
    model = torch.nn.Linear(1, 1)
    model.weight.data.fill_(1)
    model.bias.data.fill_(-0.5)
    data = take(table[["prediction"]].astype("float32")), take(table.label)
    return hcnb.certify(model, data, data, sigma=0).error


CALLS = {
    f"classifier by {ids}": partial(classifier, ids=ids)
    for ids in ("none", "index", "name", "number")
}
for call in arrays_and_a_group, any_loss, fixed, plan_from_a_sheet, pool:
    CALLS[call.__name__] = call
for call in holdout, holdout_from_an_array, weighted, own_coreset, tiny, certified:
    CALLS[call.__name__] = call


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("name", CALLS)
def test_shuffling_any_one_series_gives_the_same_result_or_a_refusal(name, index):
    table = make_table(INDEXES[index])
    taken = []

    def take(series, shuffled=None):
        taken.append(series)
        return series.sample(frac=1, random_state=0) if len(taken) == shuffled else series

    if name in ("classifier by none", "fixed") and index != "default":
        with pytest.raises(ValueError, match=r"ids=confidence.index .* confidence.to_numpy\(\)"):
            CALLS[name](table, take)
        return
    expected = CALLS[name](table, take)
    for place in range(1, len(taken) + 1):
        taken.clear()
        try:
            found = CALLS[name](table, partial(take, shuffled=place))
        except ValueError as error:
            assert "index" in str(error)
        else:
            assert found == expected


SHEETS = {
    "as read": lambda sheet: sheet,
    "with rows dropped": lambda sheet: sheet.iloc[1::2],
    "sorted": lambda sheet: sheet.sort_values("confidence"),
}


@pytest.mark.parametrize("edit", SHEETS)
@pytest.mark.parametrize("count", [20, N])
@pytest.mark.parametrize("ids", [None, "number"])
def test_a_sheets_row_numbers_are_never_taken_for_ids(ids, count, edit):
    table = make_table(INDEXES["default"])
    start = partial(
        hcnb.ClassifierAudit, table.prediction, table.confidence, table.get(ids), seed=0
    )
    audit = start()
    by_id = table.set_index(ids) if ids else table
    sheet = SHEETS[edit](by_id.loc[audit.next(count)].reset_index(names="id"))
    with pytest.raises(ValueError, match="may only number the rows"):
        audit.add(sheet.label, unasked=True)
    if count < N:
        with pytest.raises(ValueError, match="may only number the rows"):
            start(known=sheet.label)
    if ids:
        with pytest.raises(ValueError, match="index of other_predictions"):
            audit.bound_for(sheet.other if count == N else table.other)
    audit.add(sheet.set_index("id").label)
    assert audit.answers == by_id.label.loc[sheet.id].to_dict()


def test_a_split_of_a_table_may_stand_beside_arrays():
    test = make_table(INDEXES["default"]).sample(40, random_state=0)
    expected = hcnb.holdout_bound(test.wrong, groups=test.group).upper
    assert hcnb.holdout_bound(test.wrong.to_numpy(), groups=test.group).upper == expected
    audits = [
        hcnb.ClassifierAudit(predictions, test.confidence, ids, groups=test.group, seed=0)
        for predictions in (test.prediction, test.prediction.to_numpy())
        for ids in (test.name, test.name.tolist())
    ]
    assert len({audit.to_json() for audit in audits}) == 1


def misread_audits():
    """Calls in which reading by position and reading by index differ."""
    table = make_table(INDEXES["default"]).rename_axis(None).assign(id=range(N))
    shuffled = table.sample(frac=1, random_state=0)
    test = shuffled.iloc[:40]
    merged = table[["id", "group"]].merge(test[["id"]])
    arrays = shuffled.prediction.to_numpy(), shuffled.confidence.to_numpy()
    by_name = table.set_index("name").group
    return {
        "fresh groups": (
            (shuffled.prediction, shuffled.confidence, shuffled.index),
            pd.Series([*shuffled.group]),
        ),
        "fresh predictions": ((pd.Series(arrays[0]), arrays[1], shuffled.index), None),
        "merged, beside a column": ((test.prediction, test.confidence, test.id), merged.group),
        "merged, beside an index": ((test.prediction, test.confidence, test.index), merged.group),
        "ids as floats": (
            (*arrays, shuffled.index),
            table.astype({"id": float}).set_index("id").group,
        ),
        "ids in a level": ((*arrays, shuffled.index), table.set_index(["id", "name"]).group),
        "ids as texts": ((*arrays, shuffled.index.astype(str)), table.set_index("id").group),
        "one id mistyped": ((*arrays, [*shuffled.name]), by_name.rename({"name 5": "name 5 "})),
    }


@pytest.mark.parametrize("case", misread_audits())
def test_an_index_that_may_mean_another_order_is_refused(case):
    columns, groups = misread_audits()[case]
    with pytest.raises(ValueError, match="index"):
        hcnb.ClassifierAudit(*columns, groups=groups)


def test_a_default_index_does_not_match_another_one():
    table = make_table(INDEXES["default"])
    test = table.sample(40, random_state=0)
    merged = table[["name", "group"]].merge(test[["name"]])
    for groups in merged.group, [test.group, merged.group]:
        with pytest.raises(ValueError, match="different indexes"):
            hcnb.holdout_bound(test.wrong, groups=groups)


def test_a_named_index_is_matched_to_a_column_of_shuffled_row_numbers():
    table = make_table(INDEXES["default"])
    groups = table.set_index("number").group.sort_index()
    start = partial(hcnb.ClassifierAudit, table.prediction, table.confidence, table.number, seed=0)
    assert start(groups=groups).to_json() == start(groups=table.group).to_json()


def test_another_models_sheet_needs_the_ids():
    table = make_table(INDEXES["default"])
    audit = hcnb.ClassifierAudit(table.prediction, table.confidence, table.name)
    with pytest.raises(ValueError, match="index of other_predictions"):
        audit.bound_for(table.other.sample(frac=1, random_state=0).reset_index(drop=True))


def scores_of(table):
    return lambda _indices, _labels: np.eye(2)[table.prediction]


def test_a_pool_refuses_keys_if_any_is_another_items_id():
    table = make_table(INDEXES["named"])
    kept = table.drop(3)
    with pytest.raises(ValueError, match="may be the pool's ids"):
        hcnb.Pool(scores_of(kept), N - 1, 30, known=table.label.iloc[:10], ids=kept.index)


def test_a_pool_refuses_labels_that_were_looked_up_by_id():
    table = make_table(INDEXES["shuffled"])
    pool = hcnb.Pool(scores_of(table), N, 30, ids=table.index, seed=0)
    with pytest.raises(ValueError, match="by position"):
        pool.add(table.label.loc[pool.next()])
    with pytest.raises(ValueError, match="by position"):
        hcnb.label_pool(scores_of(table), lambda at: table.label.loc[at], N, 30, ids=table.index)
    assert pool.answers == {}


def test_a_pools_file_refuses_row_numbers_as_texts(tmp_path):
    table = make_table(INDEXES["default"])
    with pytest.raises(ValueError, match="row numbers"):
        hcnb.Pool(scores_of(table), N, 30, ids=table.index.astype(str), path=tmp_path / "pool")


def test_a_pool_refuses_shuffled_scores():
    table = make_table(INDEXES["default"])
    scores = pd.DataFrame(np.eye(2)[table.prediction]).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="index of scores"):
        hcnb.label_pool(lambda *_: scores, table.label.to_numpy().take, N, 30, seed=0)
