import re
import subprocess
import sys
from types import SimpleNamespace
from typing import NamedTuple

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
from scipy import stats

from hcnb import experiments
from hcnb.plumbing import files
from hcnb.run.notebooks import Notebook, read_notebook
from tests.notebooks.cells import definitions
from tests.parameters import params_of

NOTEBOOKS = sorted(files.NOTEBOOKS.glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_touches_no_private_name(path):
    code = "\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code")
    modules = set(re.findall(r"^(?:from|import) (hcnb\S*)", code, re.M))
    assert modules <= {"hcnb", "hcnb.experiments", "hcnb.uniform"}
    assert re.findall(r"(?:\w\.|[)\]]\.|import .*\b)_(?!_init__)\w+", code) == []


def test_the_saved_verdicts_are_those_that_the_notebook_shows():
    verdict = "(?:reproduces|in part|does not|(?:not )?supported|untested|depends on the network)"
    page = (files.SHIPPED / "outputs" / "claims.md").read_text("utf-8")
    saved = re.findall(rf"^\| ([^|]*) \| ({verdict}) \| .* \| ([^|]*) \|$", page, re.M)
    assert len({claim for claim, _, _ in saved}) == len(saved) >= 32
    assert all(len(fails_if) > 10 for _, _, fails_if in saved)
    assert all(found != "reproduces" for claim, found, _ in saved if "Proposed" in claim)
    assert re.findall("^## (.*)", page, re.M)[:3] == ["Main claims", "Errata", "Proposals"]
    code = [cell for cell in read_notebook("ablations").cells if cell.cell_type == "code"]
    shown = code[-1].outputs[-1].data["text/html"]
    assert re.findall(f"<td>({verdict})</td>", shown) == [found for _, found, _ in saved]


def test_the_saved_verdicts_on_the_theorems_are_those_that_the_notebook_shows():
    page = (files.SHIPPED / "outputs" / "theorems.md").read_text("utf-8")
    saved = re.findall(r"^\| [^|]* \| ([a-z ]+) \|", page, re.M)
    outputs = [each for cell in read_notebook("theory").cells for each in cell.get("outputs", ())]
    shown = "".join(output.get("text", "") for output in outputs)
    assert sorted(re.findall(r"Verdict: (.+)\.", shown)) == sorted(saved) != []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_committed_executed(path):
    """nbval passes a notebook with no outputs, whatever it computes."""
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    strict = [c for c in cells if "nbval-ignore-output" not in c.metadata.get("tags", ())]
    assert sum(any(o.output_type != "display_data" for o in c.outputs) for c in strict) >= 4
    assert not any(o.get("name") == "stderr" for cell in cells for o in cell.outputs)
    assert path.stat().st_size < 1e6
    assert list(papermill.inspect_notebook(path)) == list(Notebook(path.stem).defaults)


def test_nbval_fails_when_a_bound_moves(tmp_path):
    notebook = read_notebook("mnist")
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    table = next(cell for cell in code if "experiments.paper_scale" in cell.source)
    moved = "from hcnb import bounds as b; f = b._split_bound\n"
    moved += "b._split_bound = lambda *arguments: f(*arguments) + 0.01\n"
    moved += "experiments.tables._known_bounds.clear()"
    notebook.cells = [*code[:2], table, nbformat.v4.new_code_cell(moved), table.copy()]
    notebook.cells[-1].id = "moved"
    nbformat.write(notebook, tmp_path / "moved.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "moved.ipynb"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 4 passed" in done.stdout and "moved.ipynb::Cell 4" in done.stdout


def claim_rules():
    return definitions(
        "ablations", "claims", np=np, stats=stats, NamedTuple=NamedTuple, Markdown=str, display=str
    )


def test_a_verdict_on_figure_1_counts_its_seeds_and_gives_the_first_term_no_credit():
    def row(small, pretrained):
        def table(seeds):
            columns = {"labels": [500, 10000], "first term": 0.5}
            parts = (pd.DataFrame(columns | {"seed": n, "bound I": b}) for n, b in enumerate(seeds))
            return pd.concat(parts)

        rules = claim_rules()
        networks = {"cifar100": table(small), "pretrained": table(pretrained)}
        rules.claim_on_cifar.__globals__["figure_1"] = networks
        rules.claim_on_cifar(rules.always_below_1)
        ((verdict, measured, _),) = rules.claims.values()
        return re.findall(r"\d of \d", measured), verdict

    low, high = [0.9, 0.8], [1.1, 0.8]
    assert row([low] * 3, [low]) == (["3 of 3", "1 of 1"], "reproduces")
    assert row([high] * 3, [high]) == (["0 of 3", "0 of 1"], "does not")
    assert row([low, low, high], [low, high]) == (["2 of 3", "1 of 2"], "in part")
    assert row([high] * 3, [low]) == (["0 of 3", "1 of 1"], "depends on the network")


@pytest.mark.parametrize(
    "bound, control, verdict",
    [
        (0.6, 0.4, "reproduces"),
        (0.4, 0.4, "does not"),
        (0.6, 0.6, "untested"),
        (1, 0.4, "untested"),
    ],
)
def test_trials_count_only_if_they_could_have_failed(bound, control, verdict):
    rules = definitions("theory", "claims", np=np, stats=stats, params=SimpleNamespace(delta=0.05))
    rules.judge_by_trials("", 0.5, np.full((50, 2), bound), "", np.full((50, 2), control))
    assert rules.verdicts[""][0] == verdict


def test_a_verdict_weighs_each_part_and_an_untested_part_earns_no_credit():
    verdict_of = claim_rules().verdict_of
    assert verdict_of(True, True) == "reproduces"
    assert verdict_of(True, False) == "in part"
    assert verdict_of(False, False) == "does not"
    assert verdict_of(True, None) == "untested"


def test_a_proposal_is_never_reproduced():
    support_of = claim_rules().support_of
    found = [support_of(True, True), support_of(True, False), support_of(False)]
    assert found == ["supported", "in part", "not supported"]


def test_the_reading_of_the_papers_formulas_has_its_reference_values(tmp_path):
    by_reading = definitions("ablations", "reading", np=np, pd=pd).by_reading
    runs = experiments.paper_scale("mnist", params_of("default", "mnist", output_dir=tmp_path))
    first, last = runs.iloc[0], runs.iloc[-1]
    assert by_reading("A, B, C", first, 0.49)["bound I"] == pytest.approx(0.5115, abs=1e-4)
    assert by_reading("A, B, C", last).tolist() == pytest.approx([0.1474, 0.1568], abs=5e-4)


def test_giga_fits_a_target_that_few_rows_span():
    rows = np.random.default_rng(0).random((30, 60)) < 0.3
    target = np.array([0.5, 0.2, 0.1]) @ rows[:3]
    weights = definitions("mnist", "giga", np=np).giga(rows, target, 30)
    assert weights.min() >= 0 and weights @ rows == pytest.approx(target, abs=0.01)
