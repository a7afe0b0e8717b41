import hashlib
import io
import os
import pickle
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from torchvision.datasets import CIFAR100

from hcnb import experiments
from hcnb.experiments import datasets, pipeline, selection
from hcnb.experiments.records import read_record
from tests.parameters import params_of

ARCHIVE = "cifar-100-python.tar.gz"


def python_2_pickle(fields):
    """As the official files are: protocol 2, with every string as raw bytes."""

    class Pickler(pickle._Pickler):
        def save_raw(self, text):
            raw = text.encode() if isinstance(text, str) else text
            self.write(pickle.BINSTRING + len(raw).to_bytes(4, "little") + raw)
            self.memoize(text)

        dispatch = pickle._Pickler.dispatch | {str: save_raw, bytes: save_raw}

    Pickler(file := io.BytesIO(), protocol=2).dump(fields)
    return file.getvalue()


def official_files(arrays):
    dumps = python_2_pickle
    names = {"fine_label_names": arrays["classes"].tolist(), "coarse_label_names": ["big"] * 20}
    files = {"meta": dumps(names)}
    for split in ("train", "test"):
        x, y = arrays[f"x_{split}"], arrays[f"y_{split}"].tolist()
        fields = {"filenames": [f"{n}.png" for n in y], "batch_label": split, "fine_labels": y}
        pixels = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        files[split] = dumps(fields | {"coarse_labels": [n // 5 for n in y], "data": pixels})
    return files


def unpacked(folder, files):
    (folder / "cifar-100-python").mkdir(parents=True)
    for name, content in files.items():
        (folder / "cifar-100-python" / name).write_bytes(content)
    return folder


@pytest.fixture(autouse=True)
def official_checksums(tiny_cifar, monkeypatch):
    md5 = {name: hashlib.md5(file).hexdigest() for name, file in official_files(tiny_cifar).items()}
    monkeypatch.setattr(CIFAR100, "train_list", [["train", md5["train"]]])
    monkeypatch.setattr(CIFAR100, "test_list", [["test", md5["test"]]])
    monkeypatch.setitem(CIFAR100.meta, "md5", md5["meta"])


@pytest.fixture
def archives(tiny_cifar, tmp_path_factory):
    folder = unpacked(tmp_path_factory.mktemp("source"), official_files(tiny_cifar))
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        archive.add(folder / "cifar-100-python", "cifar-100-python")
    return {ARCHIVE: file.getvalue()}


@pytest.fixture
def mirror(archives, serve, monkeypatch):
    address, faults = serve(archives)
    monkeypatch.setattr(CIFAR100, "url", address + ARCHIVE)
    monkeypatch.setattr(CIFAR100, "tgz_md5", hashlib.md5(archives[ARCHIVE]).hexdigest())
    return faults


def test_every_layout_and_order_gives_the_same_images(tiny_cifar, data_dir, mirror, tmp_path):
    expected = datasets.on_disk("cifar100", data_dir)
    assert datasets.on_disk("cifar100", tmp_path / "fetched") is None
    assert datasets.download("cifar100", tmp_path / "fetched").digest == expected.digest
    backwards = {k: array if k == "classes" else array[::-1] for k, array in tiny_cifar.items()}
    np.savez(tmp_path / "backwards.npz", **backwards)
    loose = unpacked(tmp_path / "loose", official_files(tiny_cifar))
    places = [tmp_path / "fetched", tmp_path / "fetched" / ARCHIVE, tmp_path / "backwards.npz"]
    before = set(tmp_path.rglob("*"))
    for place in (*places, loose, loose / "cifar-100-python"):
        found = datasets.on_disk("cifar100", place)
        assert (found.digest, found.class_names) == (expected.digest, expected.class_names)
    assert set(tmp_path.rglob("*")) == before, "a read-only folder would not have worked"


def test_the_images_and_labels_are_those_that_torchvision_reads(tiny_cifar, tmp_path):
    unpacked(tmp_path, official_files(tiny_cifar))
    theirs, ours = CIFAR100(tmp_path, train=False), datasets.on_disk("cifar100", tmp_path)
    pairs = [(theirs.data, theirs.targets), (ours.images[130:], ours.classes[130:])]
    first, second = ({(x.tobytes(), y) for x, y in zip(*pair, strict=True)} for pair in pairs)
    assert first == second and ours.class_names == theirs.classes


def test_a_pickle_without_the_official_checksum_is_never_run(tiny_cifar, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    unpacked(tmp_path, official_files(tiny_cifar) | {"train": pickle.dumps(MakesAFolder())})
    with pytest.raises(
        ValueError, match=r"cifar-100-python is damaged.*'train' lacks the official"
    ):
        datasets.on_disk("cifar100", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("fault", ["403", "half", "html"])
def test_a_failed_download_is_named_and_leaves_nothing(fault, mirror, tmp_path):
    mirror[ARCHIVE] = fault
    with pytest.raises(OSError, match=rf"CIFAR-100 .* by hand, put {ARCHIVE}.*cifar100\.npz"):
        datasets.download("cifar100", tmp_path)
    assert list(tmp_path.iterdir()) == []
    mirror.clear()
    assert len(datasets.download("cifar100", tmp_path).images) == 150


def test_a_wrong_file_is_named(archives, tiny_cifar, tmp_path):
    (tmp_path / ARCHIVE).write_bytes(archives[ARCHIVE][:-9000])
    with pytest.raises(ValueError, match=f"{ARCHIVE} is damaged"):
        datasets.on_disk("cifar100", tmp_path)
    np.savez(tmp_path / "cifar100.npz", **tiny_cifar | {"y_test": np.full((20, 1), 100)})
    with pytest.raises(ValueError, match="y_test must be 20 classes from 0 to 99"):
        datasets.on_disk("cifar100", tmp_path)


@pytest.fixture
def params(data_dir, tmp_path):
    small = {"checkpoints": 8, "epochs": 1, "draws": 4, "device": "cpu"}
    return params_of("gpu", "cifar100", **small | {"data_dir": data_dir, "output_dir": tmp_path})


def test_the_gpu_profile_takes_a_step_on_the_cpu(params):
    data = datasets.on_disk("cifar100", params.data_dir)
    trained = experiments.train_muscle(data, 8, params, **vars(params.recipe))
    assert params.recipe.network == "13-layer" and trained.history.notna().all(axis=None)
    assert np.isfinite(pipeline.predictions(trained.model, trained.train).margins).all()


def test_a_checkpoint_and_its_control_get_records_of_their_own(params):
    params = replace(params, profile="cpu", sigma=1e-9, draws=1)
    sources = [experiments.sweep(params, control).source[0] for control in (False, True, True)]
    sources.append(experiments.sweep(replace(params, information_weight=9.0)).source[0])
    assert sources == ["computed", "computed", "recorded", "computed"]
    digest = experiments.load_data("cifar100", params).digest
    ours, control = (
        read_record(params.output_dir / "records" / next(study.record_keys(digest)).file_name)
        for study in selection.of_notebook(replace(params, control=True))
    )
    assert ours.settings.recipe == params.recipe and ours.pool.labelled[:130].sum() == 8
    assert np.array_equal(ours.pool.wrong, np.asarray(ours.matrix)[:, 0])
    assert not np.array_equal(ours.pool.confidence, control.pool.confidence)
