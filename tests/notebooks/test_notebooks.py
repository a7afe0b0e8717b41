import re
import subprocess
import sys

import nbformat
import pandas as pd
import papermill
import pytest

from hcnb import _files
from hcnb._run import plan
from hcnb._run.notebooks import read_notebook
from tests.notebooks.cells import definitions

NOTEBOOKS = sorted(_files.NOTEBOOKS.glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_touches_no_private_name(path):
    code = "\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code")
    modules = set(re.findall(r"^(?:from|import) (hcnb\S*)", code, re.M))
    assert modules <= {"hcnb", "hcnb.experiments", "hcnb.uniform"}
    assert re.findall(r"(?:\w\.|[)\]]\.|import .*\b)_\w+", code) == []


def test_the_readmes_table_is_part_of_the_generated_one_which_is_the_notebooks():
    verdict = "(?:reproduces|in part|does not|proved|untested|depends on the network)"

    def rows(page):
        lines = re.findall(
            rf"^\|(.*\| {verdict}) \|$", (_files.SHIPPED / page).read_text("utf-8"), re.M
        )
        return [[cell.strip() for cell in line.split("|")] for line in lines]

    short, whole = rows("README.md"), rows("outputs/claims.md")
    assert 5 <= len(short) <= 6 and all(row in [[*r[:2], r[-1]] for r in whole] for row in short)
    assert all(len(fails_if) > 10 for *_, fails_if, _ in whole)
    shown = read_notebook("ablations").cells[-1].outputs[-1].data["text/html"]
    assert re.findall(f"<td>({verdict})</td>", shown) == [row[-1] for row in whole]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_committed_executed(path):
    """nbval passes a notebook with no outputs, whatever it computes."""
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    strict = [c for c in cells if "nbval-ignore-output" not in c.metadata.get("tags", ())]
    assert sum(any(o.output_type != "display_data" for o in c.outputs) for c in strict) >= 4
    assert not any(o.get("name") == "stderr" for cell in cells for o in cell.outputs)
    assert path.stat().st_size < 1e6
    assert list(papermill.inspect_notebook(path)) == list(plan.defaults(path.stem))


def test_nbval_fails_when_a_bound_moves(tmp_path):
    notebook = read_notebook("mnist")
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    table = next(cell for cell in code if "experiments.paper_scale" in cell.source)
    moved = "from hcnb._bounds import bounds as b; f = b._split_bound\n"
    moved += "b._split_bound = lambda *arguments: f(*arguments) + 0.01\n"
    moved += "experiments._tables._known_bounds.clear()"
    notebook.cells = [*code[:2], table, nbformat.v4.new_code_cell(moved), table.copy()]
    notebook.cells[-1].id = "moved"
    nbformat.write(notebook, tmp_path / "moved.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "moved.ipynb"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 4 passed" in done.stdout and "moved.ipynb::Cell 4" in done.stdout


def test_the_verdicts_follow_the_results_and_the_first_term_earns_no_credit():
    def verdicts(*networks):
        rules = definitions("ablations", "claims")
        shared = {"labels": [500, 2500, 4000, 10000], "coreset": 150, "first term": 0.5}
        tables = (pd.DataFrame(shared | {"bound I": b, "bound II": b}) for b in networks)
        rules.side_by_side(*map(rules.on_cifar, tables))
        return [row[-1] for row in rules.claims.values()][:2]

    low, crossing, high = [0.9] * 4, [1.3, 1.2, 1.1, 0.9], [1.1] * 4
    assert verdicts(low, low) == ["reproduces", "untested"]
    assert verdicts(crossing, crossing) == ["does not", "untested"]
    assert verdicts(high, high) == ["does not", "untested"]
    assert verdicts(low, crossing) == ["depends on the network", "untested"]


def test_a_verdict_weighs_each_part_and_an_untested_part_earns_no_credit():
    verdict_of = definitions("ablations", "claims").verdict_of
    assert verdict_of(True, True) == "reproduces"
    assert verdict_of(True, False) == "in part"
    assert verdict_of(False, False) == "does not"
    assert verdict_of(True, None) == "untested"
