import json
from datetime import date
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hcnb
from hcnb import cli
from hcnb.labels import plots
from hcnb.labels.audit import findings_of

MARKUP = '<script>alert("$x")</script>'


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags = []
        self.addresses = []
        self.text = ""
        self.feed(Path(file).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Starts an audit whose ids, positive class and one group all hold markup."""
    monkeypatch.chdir(tmp_path)
    numbers = np.arange(400)
    pool = pd.DataFrame({"id": [f"{MARKUP}{n}" for n in numbers], "confidence": numbers})
    pool["prediction"] = np.where(numbers % 5 == 0, MARKUP, "ok")
    pool["country"] = np.where(numbers % 2, MARKUP, "fr")
    pool.to_csv("pool.csv", index=False)
    pool.rename(columns={"prediction": "label"}).to_csv("labels.csv", index=False)

    def run(*words):
        return cli.main(["audit", *words]), capsys.readouterr().out

    requirements = "--require", "recall>=0.7", "--require", "precision>=0.8", "--target", "0.1"
    run("start", "pool.csv", "state", *requirements, "--positive", MARKUP, "--by", "country")
    return run


def test_the_page_stands_alone_and_users_text_stays_text(run):
    run("add", "state", "labels.csv")
    hcnb.ClassifierAudit.open("state").add({f"{MARKUP}1": MARKUP}, correct=True)
    assert run("report", "state", "report.html")[0] == 0
    page = Page("report.html")
    assert "script" not in page.tags and len(page.addresses) == 6
    assert all(address.startswith("data:image/svg+xml") for address in page.addresses)
    facts = json.loads(run("status", "state", "--json")[1])
    for text in "audit: certified", f"{MARKUP}1", "0.9756", facts["predictions_digest"]:
        assert text in page.text


def test_each_plot_ends_at_the_tables_bounds(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    truth = rng.random(3000) < 0.2
    predictions = truth ^ (rng.random(3000) < 0.05)
    audit = hcnb.ClassifierAudit(predictions, np.ones(3000), require="f1>=0.8", positive=True)
    audit.add({item: truth[item] for item in audit.next(600)})
    plotted = []
    monkeypatch.setattr(plots, "_svg", lambda *given: plotted.append(given) or b"")
    audit.to_json(state := tmp_path / "state")
    assert cli.main(["audit", "report", str(state), str(tmp_path / "report.html")]) == 0
    ((labels, curves, _),) = plotted
    assert (labels[0], labels[-1]) == (0, 600) and curves[:, 0].tolist() == [0, 1]
    assert curves[:, -1].tolist() == audit.table()[["lower", "upper"]].iloc[0].tolist()


def test_the_status_carries_the_settings_and_can_fail_a_job(run):
    code, printed = run("status", "state", "--json", "--check")
    facts = json.loads(printed, parse_constant=pytest.fail)
    assert code == 1 and facts["verdict"] == "open" and facts["estimate"] is None
    assert facts["require"] == ["recall>=0.7", "precision>=0.8", "error<=0.1"]
    assert facts["by"] == ["country"]
    assert (facts["positive"], facts["delta"], facts["items"]) == (MARKUP, 0.05, 400)
    assert [row["group"] for row in facts["table"]] == [MARKUP] * 3 + ["fr"] * 3
    assert run("status", "state")[0] == 0
    run("add", "state", "labels.csv")
    assert run("status", "state", "--check")[0] == 0


def test_the_digests_tell_pools_and_models_apart(run):
    def digests(pool):
        Path("other").unlink(missing_ok=True)
        pool.to_csv("other.csv", index=False)
        run("start", "other.csv", "other")
        facts = json.loads(run("status", "other", "--json")[1])
        return facts["ids_digest"], facts["predictions_digest"]

    pool = pd.read_csv("pool.csv")
    ids, predictions = digests(pool)
    assert digests(pool[::-1]) == (ids, predictions)
    assert digests(pool.assign(prediction="ok"))[1] != predictions
    assert digests(pool.assign(id=pool.id + "x"))[0] != ids


def test_a_page_needs_no_label_and_replaces_no_other_file(run):
    assert run("report", "state", "report.html")[0] == 0
    assert "nothing to plot yet" in Page("report.html").text
    for name in "state", "labels.csv":
        before = Path(name).read_bytes()
        assert run("report", "state", name)[0] == 1 and Path(name).read_bytes() == before


def test_rows_that_the_command_sorted_need_ids_for_another_model(run):
    with pytest.raises(ValueError, match="must carry ids"):
        hcnb.load("state").bound_for(pd.read_csv("pool.csv").prediction)


def test_the_page_names_the_model_and_counts_each_group_and_the_whole_pool(run):
    run("add", "state", "labels.csv")
    run("report", "state", "report.html")
    text = Page("report.html").text
    assert f"Model: pool.csvDate of this report: {date.today()}" in text
    assert "fr200 items, 200 labels" in text and "for information400 items, 400 labels" in text
    assert text.index("measured against the 400 labels") < text.index("Requirements")
    run("start", "pool.csv", "named", "--name", MARKUP)
    run("report", "named", "report.html")
    assert f"Model: {MARKUP}" in Page("report.html").text
    run("report", "named", "report.html", "--name", "v2")
    assert "Model: v2" in Page("report.html").text


def test_the_whole_pools_bounds_hold_in_repeated_audits():
    """The small group is drawn far more often than its share, and has all the missed positives."""
    numbers = np.arange(600)
    truth = (numbers % 6 == 0) | (numbers < 40)
    flagged = truth & (numbers >= 40)
    recall = flagged.sum() / truth.sum()
    too_high = too_low = 0
    for seed in range(40):
        settings = {"require": "recall>=0.5", "positive": True, "delta": 0.2, "seed": seed}
        audit = hcnb.ClassifierAudit(flagged, np.ones(600), groups=numbers < 100, **settings)
        audit.add({item: truth[item] for item in audit.next(250)})
        (row,) = findings_of(audit).whole_pool
        assert row.upper - row.lower < 0.6
        too_high += row.lower > recall
        too_low += row.upper < recall
    assert max(too_high, too_low) <= 0.2 * 40


@pytest.mark.parametrize("predicted, require", [("ok", "error<=0.1"), ("fraud", "recall>=0.5")])
def test_a_model_that_always_says_the_same_gets_its_caveat_beside_the_verdict(
    predicted, require, run
):
    truth = ["fraud"] + ["ok"] * 99
    settings = {"require": require, "positive": "fraud", "classes": ["ok"], "path": "constant"}
    hcnb.ClassifierAudit([predicted] * 100, np.ones(100), **settings).add(dict(enumerate(truth)))
    run("report", "constant", "report.html")
    text = Page("report.html").text
    header = text[: text.index("Requirements")]
    assert "certified, with a caveat" in header and "proves little" in header
    assert "--positive" not in text


def test_a_name_that_promises_a_pdf_is_refused(run):
    assert run("report", "state", "report.pdf")[0] == 1 and not Path("report.pdf").exists()
