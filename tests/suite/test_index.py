import re
from html import unescape
from urllib.parse import unquote

import matplotlib.pyplot as plt
import mistune
import pytest

from hcnb._suite import index, plan, style


def save(name, notebook, folder, **given):
    index.credit(notebook, plan.read_plan("default", {"output_dir": folder} | given)[notebook])
    style.save(figure := plt.figure(figsize=(1, 1)), name, folder)
    plt.close(figure)


def test_the_index_names_the_last_maker_of_each_figure_and_no_path(tmp_path):
    save("one", "theory", tmp_path, trials=7)
    save("two", "theory", tmp_path, trials=7)
    (tmp_path / "figures" / "holiday.png").write_text("not a picture")
    save("two", "mnist", tmp_path, sigma=0.25)
    _, mnist, theory = (text := (tmp_path / "index.md").read_text()).split("\n## ")
    assert mnist.startswith("mnist.ipynb") and '"sigma": 0.25' in mnist and "two.png" in mnist
    assert '"trials": 7' in theory and "one.png" in theory and "two.png" not in theory
    assert "holiday" not in text and tmp_path.name not in text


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
