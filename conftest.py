"""Tests and the notebooks' kernels start with no cache, no data and no progress bars."""

import os
import tempfile

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
# It needs a download and an hour. tests/notebooks/test_pretrained.py runs it on a stand-in.
collect_ignore = ["notebooks/pretrained.ipynb"]
# These start first, the longest before the others, so that no worker is left alone at the end.
LONG_FILES = [
    "notebooks/ablations.ipynb",
    "notebooks/cifar100.ipynb",
    "notebooks/mnist.ipynb",
    "tests/run/test_commands.py",
    "tests/experiments/test_pipeline.py",
    "tests/experiments/test_records.py",
    "notebooks/theory.ipynb",
    "tests/notebooks/test_notebooks.py",
    "tests/notebooks/test_pretrained.py",
    "tests/notebooks/test_sweep_only.py",
    "tests/run/test_user_notebooks.py",
    "tests/run/test_grids.py",
]


def pytest_collection_modifyitems(items):
    """The sort is stable, so each file's tests and each notebook's cells keep their order."""
    places = {file: place for place, file in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


def pytest_configure(config):
    scratch, environment = tempfile.TemporaryDirectory(prefix="hcnb-"), pytest.MonkeyPatch()
    config.add_cleanup(scratch.cleanup)
    config.add_cleanup(environment.undo)
    environment.setenv("_HCNB_OUTPUT_DIR", f"{scratch.name}{os.sep}outputs")
    environment.setenv("XDG_CACHE_HOME", f"{scratch.name}{os.sep}cache")
    environment.setenv("TQDM_DISABLE", "1")
    environment.delenv("HCNB_DATA", raising=False)


@pytest.fixture(scope="session")
def tiny_mnist():
    """200 + 50 of the embedded digits, in Keras's layout."""
    from hcnb import experiments  # only now, because tqdm reads the environment as it loads

    data = experiments.load_data("mnist-5k")
    train, test = np.arange(0, 4000, 20), np.arange(4000, 5000, 20)
    return {
        "x_train": data.images[train],
        "y_train": data.classes[train],
        "x_test": data.images[test],
        "y_test": data.classes[test],
    }


@pytest.fixture(autouse=True)
def example_names(request, doctest_namespace):
    """The examples of `hcnb.experiments` take a notebook's `params`, and some `digits`."""
    if request.node.name.startswith("hcnb.experiments."):
        from hcnb import experiments
        from hcnb.run.notebooks import Notebook

        folder = request.getfixturevalue("tmp_path")
        np.savez(folder / "mnist.npz", **request.getfixturevalue("tiny_mnist"))
        small = {"dataset": "mnist", "checkpoints": 50, "epochs": 2, "draws": 5}
        given = Notebook("mnist").defaults | small | {"data_dir": folder, "output_dir": folder}
        params = doctest_namespace["params"] = experiments.parameters("mnist", given)
        doctest_namespace |= {"digits": experiments.load_data("mnist", params)}
        doctest_namespace |= {"sweep": experiments.sweep}
