import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hcnb
from hcnb import cli
from hcnb.labels import report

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
    monkeypatch.setattr(report, "_svg", lambda *given: plotted.append(given) or b"")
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
