import re
from html import unescape
from urllib.parse import unquote

import mistune
import pandas as pd
import pytest
from matplotlib.figure import Figure

from hcnb import experiments
from hcnb.experiments.rows import round_up
from tests.parameters import params_of


def save(name, notebook, folder, **given):
    params = params_of("default", notebook, **{"output_dir": folder} | given)
    experiments.save_figure(Figure(figsize=(1, 1)), name, params)


def test_several_seeds_are_drawn_as_a_mean_and_a_range():
    table = pd.DataFrame({"seed": [0, 0, 1, 1], "labels": [3, 6] * 2, "bound II": [4, 3, 2, 1]})
    axes = Figure().subplots()
    experiments.plot_bounds(axes, table)
    (curve,), (band,) = axes.lines, axes.collections
    assert curve.get_xydata().tolist() == [[3, 3], [6, 2]]
    assert {tuple(corner) for corner in band.get_paths()[0].vertices} == {
        (3, 2),
        (3, 4),
        (6, 1),
        (6, 3),
    }


def test_a_bound_that_is_already_round_is_not_raised():
    assert [round_up(bound) for bound in (0.0051, 0.00510001)] == [0.0051, 0.0052]
    assert round_up(float("inf")) == float("inf")


def test_the_index_names_the_last_maker_of_each_figure_and_no_path(tmp_path):
    save("one", "theory", tmp_path, trials=7)
    save("two", "theory", tmp_path, trials=7)
    (tmp_path / "figures" / "holiday.png").write_text("not a picture")
    save("two", "mnist", tmp_path, sigma=0.25)
    _, mnist, theory = (text := (tmp_path / "index.md").read_text()).split("\n## ")
    assert mnist.startswith("mnist.ipynb") and '"sigma": 0.25' in mnist and "two.png" in mnist
    assert '"trials": 7' in theory and "one.png" in theory and "two.png" not in theory
    assert "holiday" not in text and tmp_path.name not in text


def test_the_index_gives_a_fixed_figure_none_of_the_sweeps_parameters(tmp_path):
    params = params_of("default", "mnist", output_dir=tmp_path)
    experiments.save_figure(Figure(), "lesson", params, fixed=True)
    assert 'Parameters: `{"delta": 0.05}`' in (tmp_path / "index.md").read_text()


def test_a_figures_name_stays_text_in_a_working_link(tmp_path):
    save(name := "a (copy) <b> [x]_#%20", "theory", tmp_path)
    page = mistune.html((tmp_path / "index.md").read_text())
    link, text = re.search(r'<a href="([^"]*)">([^<]*)</a>', page).groups()
    assert (tmp_path / unquote(link)).is_file() and unescape(unescape(text)) == name


def test_a_users_own_index_is_kept(tmp_path):
    (tmp_path / "index.md").write_text("mine")
    with pytest.warns(UserWarning, match="is not hcnb's"):
        save("one", "theory", tmp_path)
    assert (tmp_path / "index.md").read_text() == "mine"


def test_runs_are_never_joined_across_their_settings():
    def curves(**columns):
        axes = Figure().subplots()
        table = pd.DataFrame({"labels": [3, 6] * 3, "EER": range(6), **columns})
        table.attrs["parameters"] = ["rate"]
        experiments.plot_bounds(axes, table)
        return [line.get_ydata().tolist() for line in axes.lines]

    for name in "sigma", "rate", "data_digest":
        assert curves(**{name: [*"aabbcc"]}) == [[0, 1], [2, 3], [4, 5]]
    assert curves(sigma=[*"aabbbb"], data_digest=[*"aaaabb"]) == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(ValueError, match="6 combinations of sigma"):
        curves(sigma=range(6))
    with pytest.raises(ValueError, match="several runs with the same labels"):
        curves(unknown=[*"aabbcc"])
