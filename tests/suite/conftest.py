import numpy as np
import pytest

from hcnb._suite import digits


@pytest.fixture(scope="session")
def tiny_mnist():
    """200 + 50 of the embedded digits, in Keras's layout."""
    data = digits.embedded()
    train, test = np.arange(0, 4000, 20), np.arange(4000, 5000, 20)
    return {
        "x_train": data.images[train],
        "y_train": data.digits[train],
        "x_test": data.images[test],
        "y_test": data.digits[test],
    }


@pytest.fixture
def data_dir(tiny_mnist, tmp_path):
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data" / "mnist.npz", **tiny_mnist)
    return tmp_path / "data"
