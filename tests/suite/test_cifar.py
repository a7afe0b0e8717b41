import copy
import hashlib
import io
import os
import pickle
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from torchvision.datasets import CIFAR100

from hcnb._suite import cifar, experiment, findings, networks, plan
from hcnb._suite.records import read_record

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


def official_files(arrays, dumps=python_2_pickle):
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
    expected = cifar.on_disk(data_dir)
    assert cifar.on_disk(tmp_path / "fetched") is None
    assert cifar.download(tmp_path / "fetched").digest == expected.digest
    backwards = {
        name: array if name == "classes" else array[::-1] for name, array in tiny_cifar.items()
    }
    places = [tmp_path / "fetched", tmp_path / "fetched" / ARCHIVE, data_dir / "cifar100.npz"]
    for name, dumps in {"2": python_2_pickle, "3": pickle.dumps}.items():
        places.append(unpacked(tmp_path / name, official_files(backwards, dumps)))
    for place in (*places, tmp_path / "2" / "cifar-100-python"):
        found = cifar.on_disk(place)
        assert (found.digest, found.class_names) == (expected.digest, expected.class_names)


def test_the_images_and_labels_are_those_that_torchvision_reads(tiny_cifar, monkeypatch, tmp_path):
    unpacked(tmp_path, official_files(tiny_cifar))
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    theirs, ours = CIFAR100(tmp_path, train=False), cifar.on_disk(tmp_path)
    pairs = [(theirs.data, theirs.targets), (ours.images[130:], ours.classes[130:])]
    first, second = ({(x.tobytes(), y) for x, y in zip(*pair, strict=True)} for pair in pairs)
    assert first == second and ours.class_names == theirs.classes


def test_a_pickle_is_read_but_never_run(tiny_cifar, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    unpacked(tmp_path, official_files(tiny_cifar) | {"train": pickle.dumps(MakesAFolder())})
    with pytest.raises(ValueError, match="cifar-100-python is damaged"):
        cifar.on_disk(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("fault", ["403", "half", "html"])
def test_a_failed_download_is_named_and_leaves_nothing(fault, mirror, tmp_path):
    mirror[ARCHIVE] = fault
    with pytest.raises(OSError, match=rf"CIFAR-100 .* by hand, put {ARCHIVE}.*cifar100\.npz"):
        cifar.download(tmp_path)
    assert list(tmp_path.iterdir()) == []
    mirror.clear()
    assert len(cifar.download(tmp_path).images) == 150


def test_a_wrong_file_is_named(archives, tiny_cifar, tmp_path):
    (tmp_path / ARCHIVE).write_bytes(archives[ARCHIVE][:-9000])
    with pytest.raises(ValueError, match=f"{ARCHIVE} is damaged"):
        cifar.on_disk(tmp_path)
    np.savez(tmp_path / "cifar100.npz", **tiny_cifar | {"y_test": np.full((20, 1), 100)})
    with pytest.raises(ValueError, match="y_test must be 20 classes from 0 to 99"):
        cifar.on_disk(tmp_path)


@pytest.fixture
def params(data_dir, tmp_path):
    small = {"checkpoints": 8, "epochs": 1, "draws": 4, "device": "cpu"}
    return plan.read_plan("gpu", small | {"data_dir": data_dir, "output_dir": tmp_path})["cifar100"]


def test_the_gpu_profile_takes_a_step_on_the_cpu(params):
    data = cifar.on_disk(params.data_dir)
    trained = networks.train_convnet(data, 8, params.recipe, 0, params)
    assert params.recipe.network == "13-layer" and np.isfinite(trained.history).all()
    assert np.isfinite(networks.margins(trained.model, trained.train)).all()


def test_a_checkpoint_and_its_control_get_records_of_their_own(params):
    params = replace(params, profile="cpu", sigma=1e-9, draws=1)
    (ours,), (control,) = experiment.sweep(params), experiment.sweep(params, control=True)
    (weighted,) = experiment.sweep(replace(params, information_weight=9.0))
    assert [c.source for c in (ours, control, weighted)] == ["computed"] * 3
    assert experiment.sweep(params, control=True)[0].source == "recorded"
    stored = read_record(params.output_dir / "records" / ours.record.settings.file_name)
    assert stored.settings.recipe == params.recipe and stored.pool.labelled[:130].sum() == 8
    assert np.array_equal(stored.pool.wrong, np.asarray(stored.matrix)[:, 0])
    assert not np.array_equal(stored.pool.confidence, control.record.pool.confidence)


def test_the_verdicts_follow_the_results(params):
    paper = experiment.paper_scale(params, "cifar100")

    def verdicts(**values):
        changed = [copy.copy(checkpoint) for checkpoint in paper]
        for i, c in enumerate(changed):
            vars(c)["bounds"] = replace(paper[i].bounds, **{k: v[i] for k, v in values.items()})
        return [found.verdict for found in findings.on_cifar(changed)][:2]

    low, crossing, high = [0.9] * 4, [1.3, 1.2, 1.1, 0.9], [1.1] * 4
    assert verdicts(first_term=low, bound_1=low, bound_2=crossing) == ["reproduces"] * 2
    assert verdicts(first_term=low, bound_1=crossing, bound_2=low) == ["in part"] * 2
    assert verdicts(first_term=crossing, bound_1=crossing, bound_2=high) == ["does not"] * 2
