"""The commands of docs/few-labels.md, run as they are printed, with simulated labellers."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

import hcnb
from hcnb import cli
from tests.benchmarks.sequential import rare_pool

PAGE = (Path(__file__).parents[2] / "docs" / "few-labels.md").read_text("utf-8")
KILLED_WHILE_SAVING = """
import os, signal, sys
from hcnb import cli
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
cli.main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def commands_about(state):
    return [
        shlex.split(line) for line in re.findall("^hcnb (audit .*)", PAGE, re.M) if state in line
    ]


def labelled(batch, truth):
    ids = pd.read_excel(batch, dtype=str).id
    return pd.DataFrame({"id": ids, "label": truth[ids].to_numpy()})


def test_a_rare_class_goes_from_predictions_to_a_report(capsys):
    flagged, confidence, is_fraud = rare_pool()
    names = np.array(["ok", "fraud"])
    truth = pd.Series(names[is_fraud * 1], [f"tx-{n:06}" for n in range(len(flagged))])
    scores = special.expit(np.where(flagged, confidence, -confidence))
    pd.DataFrame({"id": truth.index, "p_fraud": scores}).to_csv("scores.csv", index=False)

    start, ask, add, report = commands_about("audit.json")
    assert cli.main([*start, "--seed", "0"]) == 0
    audit = hcnb.ClassifierAudit.open("audit.json")
    for _ in range(3):  # these batches skip the workbooks, which are slow
        audit.add(truth[audit.next(1000)])
        assert audit.verdict == "open"
    assert cli.main(ask) == 0
    labelled("batch.xlsx", truth).to_excel("batch.xlsx", index=False)
    assert cli.main(add) == 0
    table = re.findall("^    (group .*|  all .*)", PAGE, re.M)
    assert len(table) == 3 and "\n".join(table) in capsys.readouterr().out
    assert f"from {audit.labels:,} labels" in PAGE
    assert cli.main(report) == 0 and "meets every requirement" in Path("report.html").read_text()


@pytest.mark.parametrize("crashes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_job_over_several_days_with_a_correction(crashes, capsys):
    rng = np.random.default_rng(0)
    forms = "{:06}", "{}-3", "400638133{:04}", "={}", "123456789012345{:04}", "é{}"
    ids = [form.format(n) for form in forms for n in range(500)]
    truth = pd.Series(rng.choice(["café", "thé", "1-2"], len(ids)), ids)
    score = rng.random(len(ids))
    category = truth.mask(rng.random(len(ids)) < 0.08 * (1 - score) ** 3, "other")

    def save(table, name):
        with pd.ExcelWriter(name) as writer:
            table.to_excel(writer, index=False)
            for cell in writer.book.active["A"]:
                cell.data_type = "s"  # pandas would write "=1" as a formula

    def run(words):
        return cli.main(words), "".join(capsys.readouterr())

    start, monday, tuesday, ask, add, correct, check = commands_about("shop.json")
    save(pd.DataFrame({"sku": ids, "category": category, "score": score}), "catalogue.xlsx")
    assert run([*start, "--seed", "0"])[0] == run(monday)[0] == 0
    answers = labelled("monday.xlsx", truth)
    Path("monday.xlsx").unlink()
    assert run(monday)[0] == 0 and labelled("monday.xlsx", truth).equals(answers)

    slip = answers.id[0]
    answers.loc[[0, 5, 150], "label"] = ["other", "", "cannot-label"]
    save(answers[:100], "first-half.xlsx")
    save(answers[100:], "second-half.xlsx")
    if crashes:
        crash = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *tuesday])
        assert crash.returncode == -signal.SIGKILL and hcnb.load("shop.json").labels == 0
    assert "198 new labels, and 1 empty" in run(tuesday)[1]
    assert not list(Path().glob("*partial"))
    assert "0 new labels" in run(tuesday)[1] and run(check)[0] == 1

    assert run(ask)[0] == 0
    more = labelled("wednesday.xlsx", truth)
    assert more.id[0] == answers.id[5]
    save(more, "wednesday.xlsx")
    assert run(add)[0] == 0

    save(pd.DataFrame({"id": [slip], "label": [truth[slip]]}), "fixes.xlsx")
    assert run([word for word in correct if word != "--correct"])[0] == 1
    assert run(correct)[0] == 0
    code, status = run(check)
    assert code == 0 and "598 fresh labels, after 1 correction" in status
    audit = hcnb.load("shop.json")
    assert audit.answers == {name: truth[name] for name in audit.answers} | {answers.id[150]: None}
    assert audit.lower < (category != truth).mean() < audit.upper <= 0.05
