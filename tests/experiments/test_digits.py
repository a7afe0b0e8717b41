import gzip
import hashlib
import socket

import numpy as np
import pytest
from torchvision.datasets import MNIST

from hcnb import experiments
from hcnb.experiments import datasets


@pytest.fixture
def archives(tiny_mnist):
    def idx(array):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        return gzip.compress(header + array.tobytes())

    return {f"{name}.gz": idx(tiny_mnist[key]) for key, name in datasets._IDX_FILES.items()}


@pytest.fixture
def mirror(archives, serve, monkeypatch):
    address, faults = serve(archives)
    checksums = [(name, hashlib.md5(content).hexdigest()) for name, content in archives.items()]
    monkeypatch.setattr(MNIST, "mirrors", [address])
    monkeypatch.setattr(MNIST, "resources", checksums)
    return faults


def test_the_embedded_digits_are_balanced_and_binary():
    data = experiments.load_data("mnist-5k")
    pixels, labels = data.full
    assert (pixels.shape, pixels.min(), pixels.max()) == ((5000, 784), 0, 1)
    assert np.bincount(data.classes[: data.training_points]).tolist() == [400] * 10
    assert set(data.classes[labels == 0]) == {0, 1, 2, 3, 4}


def test_every_layout_gives_the_same_digits(data_dir, archives, mirror, tmp_path):
    expected = datasets.on_disk("mnist", data_dir).digest
    by_hand = tmp_path / "by hand" / "MNIST" / "raw"
    by_hand.mkdir(parents=True)
    for name, content in archives.items():
        (by_hand / name).write_bytes(content)
    assert datasets.on_disk("mnist", tmp_path / "fetched") is None
    assert datasets.download("mnist", tmp_path / "fetched").digest == expected
    for place in (data_dir / "mnist.npz", tmp_path / "fetched", tmp_path / "by hand", by_hand):
        assert datasets.on_disk("mnist", place).digest == expected
    assert len(MNIST(tmp_path / "fetched")) == 200


@pytest.mark.parametrize("fault", ["403", "half", "html"])
def test_a_failed_download_is_named_and_leaves_nothing(fault, mirror, tmp_path):
    mirror["t10k-images-idx3-ubyte.gz"] = fault
    with pytest.raises(OSError, match=r"downloading t10k-images.*by hand.*mnist\.npz"):
        datasets.download("mnist", tmp_path)
    assert list(tmp_path.iterdir()) == []
    mirror.clear()
    assert len(datasets.download("mnist", tmp_path).images) == 250


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x_test": None}, "lacks x_test"),
        ({"x_train": np.zeros((200, 28, 28))}, "x_train is float64"),
        ({"x_train": np.zeros((200, 32, 32, 3), np.uint8)}, r"shape \(N, 28, 28\)"),
        ({"y_test": np.full(50, 10)}, "y_test must be 50 classes"),
        ({"y_test": np.array([{}] * 50)}, "not a readable .npz file of numbers"),
    ],
)
def test_a_wrong_npz_is_refused(change, message, tiny_mnist, tmp_path):
    arrays = {name: array for name, array in (tiny_mnist | change).items() if array is not None}
    np.savez(tmp_path / "mnist.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        datasets.on_disk("mnist", tmp_path)


def test_a_truncated_file_is_named(archives, data_dir, tmp_path):
    (data_dir / "mnist.npz").write_bytes((data_dir / "mnist.npz").read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"mnist\.npz is not a readable"):
        datasets.on_disk("mnist", data_dir)
    for name, content in archives.items():
        (tmp_path / name).write_bytes(content[:-20])
    with pytest.raises(ValueError, match=r"train-images-idx3-ubyte\.gz is damaged"):
        datasets.on_disk("mnist", tmp_path)


def test_a_server_that_says_nothing_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "_SILENT_SECONDS", 0.2)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{silent.getsockname()[1]}/"])
        with pytest.raises(OSError, match=r"could not be downloaded .*timed out"):
            datasets.download("mnist", tmp_path)
    assert socket.getdefaulttimeout() is None
