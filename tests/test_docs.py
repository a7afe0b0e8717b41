import re
from pathlib import Path

import pytest

import hcnb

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
