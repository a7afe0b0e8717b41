"""CIFAR-100: cifar100.npz, torchvision's layout, or torchvision's download."""

import hashlib
import pickletools
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hcnb._files import Arrays, read_arrays
from hcnb._suite import paths
from hcnb._suite.images import Images, download_scratch, joined

OFFICIAL_DIGEST = Images.with_task(
    "69c0262a0ded540ef6b65152aa45051855a71a7f12df3d8240cff8b029880672"
)
CLASSES = 100
_FOLDER, _ARCHIVE = "cifar-100-python", "cifar-100-python.tar.gz"
_PARTS = ("train", "test", "meta")
_FIELDS = {b"data", b"fine_labels", b"fine_label_names"}
_FIELDS |= {b"filenames", b"batch_label", b"coarse_labels", b"coarse_label_names"}


def on_disk(data_dir: Path | None) -> Images | None:
    """CIFAR-100 from `data_dir`, or from an earlier download; None if it is not there."""
    folder = data_dir or paths.default_download_dir()
    for file in (folder, folder / "cifar100.npz"):
        if file.is_file() and file.name != _ARCHIVE:
            return _checked(read_arrays(file), file)
    for unpacked in (folder / _FOLDER, folder):
        if all((unpacked / part).is_file() for part in _PARTS):
            return _from_parts({part: (unpacked / part).read_bytes() for part in _PARTS}, unpacked)
    for archive in (folder, folder / _ARCHIVE):
        if archive.is_file():
            return _from_archive(archive)
    return None


def download(data_dir: Path | None) -> Images:
    from torchvision.datasets import CIFAR100
    from torchvision.datasets.utils import download_url

    folder = data_dir or paths.default_download_dir()
    with download_scratch("CIFAR-100", folder, f"{_ARCHIVE} there") as scratch:
        download_url(CIFAR100.url, scratch, _ARCHIVE, CIFAR100.tgz_md5)
        (scratch / _ARCHIVE).replace(folder / _ARCHIVE)
    return _from_archive(folder / _ARCHIVE)


def _from_archive(archive: Path) -> Images:
    parts = {}
    try:
        with tarfile.open(archive, "r|gz") as members:
            for member in members:
                if file := members.extractfile(member) if member.isfile() else None:
                    parts[Path(member.name).name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error):
        raise _damaged(archive) from None
    return _from_parts(parts, archive)


def _from_parts(parts: Mapping[str, bytes], source: Path) -> Images:
    try:
        names = _literals(parts["meta"])[b"fine_label_names"]
        arrays = {"classes": np.array([name.decode() for name in names])}
        for split in ("train", "test"):
            fields = _literals(parts[split])
            pixels = max((v for v in fields[b"data"] if isinstance(v, bytes)), key=len)
            planes = np.frombuffer(pixels, np.uint8).reshape(-1, 3, 32, 32)
            arrays[f"x_{split}"] = planes.transpose(0, 2, 3, 1)
            arrays[f"y_{split}"] = np.array(fields[b"fine_labels"], np.int64)
    except (KeyError, ValueError, AttributeError, OverflowError):
        raise _damaged(source) from None
    return _checked(arrays, source)


def _literals(pickled: bytes) -> dict[bytes, list[Any]]:
    """The strings and integers after each field's name. Nothing is unpickled, so nothing runs."""
    fields: dict[bytes, list[Any]] = {}
    current: list[Any] = []
    for opcode, value, _ in pickletools.genops(pickled):
        if isinstance(value, str | bytes | bytearray):
            text = value.encode("latin-1") if isinstance(value, str) else bytes(value)
            if text in _FIELDS:
                current = fields[text] = []
            else:
                current.append(text)
        elif opcode.name in ("BININT", "BININT1", "BININT2"):
            current.append(value)
    return fields


def _damaged(source: Path) -> ValueError:
    return ValueError(f"{source} is damaged: replace it, or delete it to download it")


def _checked(arrays: Arrays, source: Path) -> Images:
    """Each split is sorted by a hash of its images, so that a seed picks the same from any copy."""
    images, classes, split = joined(arrays, source, (32, 32, 3), CLASSES, "classes")
    # The class breaks ties: a few images occur twice, under different labels.
    order = sorted(
        range(len(images)),
        key=lambda n: (n >= split, hashlib.sha256(images[n]).digest(), classes[n]),
    )
    names = arrays.get("classes", np.empty(0))
    if names.shape != (CLASSES,):
        names = np.array([f"class {index}" for index in range(CLASSES)])
    return Images(images[order], classes[order], split, names.astype(str).tolist())
