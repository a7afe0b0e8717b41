import json
import re
from pathlib import Path

import pandas as pd
import pytest

import hcnb
from hcnb._run import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    code
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs_and_prints_bounds_that_say_something(code, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    numbers = [float(text) for text in re.findall(r"\d\.\d+", capsys.readouterr().out)]
    assert numbers and all(0 < number < 0.5 for number in numbers)


def test_every_public_name_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    code = re.findall(r"`(?:hcnb\.)?(\w+)", text)
    offered = *hcnb.uniform.__all__, *hcnb.experiments.__all__
    assert [name for name in (*hcnb.__all__, *offered) if name not in code] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_equations_code_is_where_the_guide_says():
    guide = (ROOT / "docs" / "contributing.md").read_text("utf-8")
    places = re.findall(r"\[`(\w+)`\]\(\.\./([^)]+)\)", guide)
    assert len(places) > 30
    for name, file in places:
        assert re.search(rf"(def|class) {name}\b", (ROOT / file).read_text("utf-8")), (name, file)


def test_the_worked_example_goes_from_a_csv_file_to_a_verdict(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "few-labels.md").read_text("utf-8")
    start, ask, add, status = (line.split() for line in re.findall("^hcnb (audit .*)", page, re.M))
    rows = "".join(f"img-{n},cat,{n / 2000}\n" for n in range(2000))
    Path("predictions.csv").write_text(f"id,prediction,confidence\n{rows}")
    assert cli.main(start) == 0
    while hcnb.load("audit.json").verdict == "open":
        assert cli.main(ask) == 0
        pd.read_csv("batch.csv").assign(label="cat").to_csv("batch.csv", index=False)
        assert cli.main(add) == 0
    assert cli.main([*status, "--independent-sample"]) == 0
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert found["verdict"] == "certified" and found["upper"] < found["unseen_upper"] < 0.1


def test_the_comparison_recipe_bounds_the_true_difference():
    exec(next(code for code in EXAMPLES if "differ" in code), names := {})
    a, b, truth = (names[name] for name in ("a", "b", "truth"))
    assert 0 < names["gain"] < (b != truth).mean() - (a != truth).mean()
    assert names["audit"].labels < len(names["differ"]) / 10
