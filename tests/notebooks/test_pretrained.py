"""The pretrained notebook's own cells, with a small stand-in for the backbone."""

import sys
from types import SimpleNamespace

import matplotlib
import pytest
import torch
from torch import nn

from hcnb import experiments
from hcnb.experiments.settings import PRETRAINED_DIGESTS
from hcnb.plumbing import files
from hcnb.run import plan
from hcnb.run.notebooks import Notebook, read_notebook
from hcnb.run.parts import make_jobs


class Backbone(nn.Module):
    def forward(self, pixels):
        assert pixels.shape[1:] == (3, 224, 224)
        return SimpleNamespace(pooler_output=pixels[:, :, ::80, ::80].flatten(1))


def run(**values):
    names = Notebook("pretrained").defaults | values
    with matplotlib.rc_context(), torch.random.fork_rng():
        for cell in read_notebook("pretrained").cells[2:]:
            if cell.cell_type == "code":
                exec(cell.source, names)
    return SimpleNamespace(**names)


def test_it_goes_from_images_to_records_and_figures(data_dir, tmp_path, monkeypatch):
    asked = []
    loader = SimpleNamespace(from_pretrained=lambda name, **_: asked.append(name) or Backbone())
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(AutoModel=loader))
    found = run(
        checkpoints=12, draws=5, data_dir=data_dir, output_dir=tmp_path, backbone="a folder"
    )
    assert asked == ["a folder"] and found.features.shape == (150, 27)
    assert found.sweep.source.tolist() == ["computed"] and found.sweep.training_error[0] < 0.5
    assert len(found.budgets) == 10 and (found.budgets.bound > 0.9).all()
    assert len([*tmp_path.glob("records/*")]) == len([*tmp_path.glob("figures/*.png")]) == 2
    again = run(
        checkpoints=12, draws=5, data_dir=data_dir, output_dir=tmp_path, backbone="a folder"
    )
    assert {*again.sweep.source, *again.budgets.source} == {"recorded"}


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r'pip install "hcnb\[pretrained\]"'):
        run()


def test_the_committed_records_are_those_that_its_shipped_run_asks_for(tmp_path, monkeypatch):
    monkeypatch.setenv(files.REMAKE, "1")  # even `hcnb run paper` reads these records
    *parts, whole = make_jobs(plan.read_plan("pretrained", {"output_dir": tmp_path}))
    assert len(parts) == 4
    records = experiments.paper_scale("pretrained", whole.params)
    assert tuple(records.labels) == whole.params.checkpoints and (records.draws == 7000).all()
    prefixes = {file.name.split("_")[1] for file in files.RECORDS.glob("pretrained_*")}
    assert prefixes == {digest[:8] for digest in PRETRAINED_DIGESTS.values()}
