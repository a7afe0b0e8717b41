import re
from pathlib import Path

import numpy as np
import pytest
import yaml

import hcnb
from tests import built_site

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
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
    assert len(places) > 25
    for name, file in places:
        assert re.search(rf"(def|class) {name}\b", (ROOT / file).read_text("utf-8")), (name, file)


def test_a_link_to_a_section_finds_its_heading():
    def anchors(page):
        headings = re.findall("^#+ (.*)", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w/.-]*)#([^)]+)\)", page.read_text("utf-8")):
            assert anchor in anchors(page.parent / target if target else page), (page.name, anchor)


@pytest.mark.parametrize(
    "html, fault",
    [
        ('<script src="https://example.org/a.js"></script>', "from elsewhere"),
        ('<link rel="stylesheet" href="//example.org/a.css">', "from elsewhere"),
        ('<style>@import "https://example.org/a.css";</style>', "from elsewhere"),
        ("<p style=\"background: url('https://example.org/a.png')\">", "from elsewhere"),
        ('<img src="a.png" alt="A curve">', "missing"),
        ('<img src="data:," alt="../_images/a.png">', "no alt text"),
        ('<a href="page.html#end">', "no such anchor"),
        ('<a id="top" href="#top"></a><a href="https://example.org">', None),
        ('<img src="data:," alt="A curve">', None),
    ],
)
def test_the_sites_check_finds_each_kind_of_fault(html, fault, tmp_path):
    (tmp_path / "page.html").write_text(html)
    found = [fault in message for message in built_site.faults(tmp_path)]
    assert found == ([True] if fault else [])


def test_the_citation_has_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))["version"] == hcnb.__version__


def example_with(text):
    """The names that the example defines."""
    exec(next(code for code in EXAMPLES if text in code), names := {})
    return names


def test_the_comparison_recipe_has_three_outcomes():
    names = example_with("def compare")
    a, b, truth, compare = (names[name] for name in ("a", "b", "truth", "compare"))
    gain = (b != truth).mean() - (a != truth).mean()
    for outcome, winner in (compare(a, b), "A"), (compare(b, a), "B"):
        assert outcome.startswith(f"{winner} is better") and 0 < float(outcome.split()[-1]) < gain
    early, late = truth.copy(), truth.copy()
    early[:100] += 1
    late[-100:] += 1
    assert "a tie" in compare(early, late) and "the same" in compare(a, a)


def test_the_best_of_ten_is_the_best_and_its_bound_holds():
    names = example_with("for _ in range(10)")
    errors = [(model != names["truth"]).mean() for model in names["models"]]
    assert errors[names["best"]] == min(errors) < min(names["bounds"])
    assert names["audit"].labels < 2000


def test_a_model_that_was_retrained_on_the_audits_labels_gets_a_better_bound():
    x = np.random.default_rng(0).normal(size=(20_000, 5))
    truth = x.sum(axis=1) > 0

    def trained_on(items):
        return x @ np.linalg.lstsq(x[items], truth[items] - 0.5)[0]

    old = trained_on(range(200))
    audit = hcnb.ClassifierAudit(old > 0, abs(old), seed=0)
    audit.add({item: truth[item] for item in audit.next(1500)})
    new = trained_on(list(audit.answers)) > 0
    audit.add({item: truth[item] for item in audit.bound_for(new).unlabelled})
    found = audit.bound_for(new)
    assert found.lower < (new != truth).mean() < found.upper < audit.upper
