"""`map_chunks` follows files, and loses no result by accident."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hcnb import experiments
from hcnb.experiments._cache import stage
from hcnb.experiments._fingerprint import fingerprint, first_fingerprint

NAMES = ["a.txt", "b.txt"]


@pytest.fixture
def params(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "computed", [], raising=False)  # where the digest does not look
    for name in NAMES:
        Path(name).write_text("1")
    return experiments.parameters("mine", {"output_dir": tmp_path / "outputs"})


def read(names):
    sys.computed.extend(names)
    return [int(Path(name).read_text()) for name in names]


def read_by_number(numbers):
    return read([NAMES[number] for number in numbers])


def read_in_a_subprocess(names):
    sys.computed.extend(names)
    command = [sys.executable, "-Sc", "import sys; print(open(sys.argv[1]).read())"]
    return [int(subprocess.check_output([*command, str(name)])) for name in names]


def double(rows):
    sys.computed.extend(rows)
    return 2 * rows


def mapped(function, rows, params, **options):
    """The results, and the rows that had to be computed."""
    sys.computed.clear()
    found = experiments.map_chunks(function, rows, params, size=1, **options)
    return found.tolist(), [str(row) for row in sys.computed]


@pytest.mark.parametrize(
    "function, rows",
    [
        (read, NAMES),
        (read, [*map(Path, NAMES)]),
        (read_in_a_subprocess, [*map(Path, NAMES)]),
        (read_by_number, [0, 1]),
        (read_in_a_subprocess, NAMES),
    ],
)
def test_only_the_chunk_of_a_changed_file_is_redone(function, rows, params):
    assert mapped(function, rows, params) == ([1, 1], NAMES)
    Path("a.txt").write_text("1")
    Path("b.txt").write_text("2")
    assert mapped(function, rows, params) == ([1, 2], ["b.txt"])
    assert mapped(function, rows, params) == ([1, 2], [])


def test_a_listed_folder_is_followed(params):
    def count(folders):
        return [len([*Path(folder).iterdir()]) for folder in folders]

    Path("images").mkdir()
    assert mapped(count, ["images"], params)[0] == [0]
    Path("images/new").touch()
    assert mapped(count, ["images"], params)[0] == [1]


def test_a_file_that_changes_while_it_is_read_is_read_again(params):
    def interrupted(names):
        found = read(names)
        subprocess.run([sys.executable, "-Sc", "open('a.txt', 'w').write('22')"], check=True)
        return found

    assert [mapped(interrupted, ["a.txt"], params)[0] for _ in range(2)] == [[1], [22]]


def test_only_the_argument_recomputes(params):
    mapped(double, [1, 2], params)
    assert mapped(double, [1, 2], replace(params, recompute=True)) == ([2, 4], [])
    assert mapped(double, [1, 2], params, recompute=True) == ([2, 4], ["1", "2"])


def test_results_outlive_their_files_and_a_failed_recomputation(params):
    mapped(read, NAMES, params)
    Path("a.txt").unlink()
    with pytest.raises(FileNotFoundError):
        mapped(read, NAMES, params, recompute=True)
    with pytest.warns(UserWarning, match=r"can no longer be read, such as a\.txt"):
        assert mapped(read, NAMES, params) == ([1, 1], [])


def cache_by_the_first_rules(function, rows, params):
    """Saves 7 as each row's result, named and laid out as at commit 51bfc5e."""
    for chunk in np.array(rows)[:, None]:
        key = first_fingerprint(function), first_fingerprint(chunk)
        snapshot = stage(params, "chunks/chunk", (), *key)
        snapshot.save({"result": np.array([7])})
        later = time.time() + 60
        os.utime(snapshot.path, (later, later))


def test_earlier_chunks_are_kept_where_that_is_safe(params):
    for function, rows in (double, [1, 2]), (read, NAMES), (read_by_number, [0, 1]):
        cache_by_the_first_rules(function, rows, params)
    os.utime("b.txt", (time.time() + 120,) * 2)
    assert mapped(double, [1, 2], params) == ([7, 7], [])
    assert mapped(read, NAMES, params) == ([7, 1], ["b.txt"])
    assert mapped(read_by_number, [0, 1], params) == ([1, 1], NAMES)
    Path("a.txt").write_text("3")
    assert mapped(read, NAMES, params) == ([3, 1], ["a.txt"])


@pytest.mark.parametrize("digest", [first_fingerprint, fingerprint])
def test_chunks_of_paths_are_found_under_the_names_of_earlier_releases(digest, params):
    chunk = np.asarray([np.asarray(Path("nowhere"))])  # as they read a list
    snapshot = stage(params, "chunks/chunk", (), digest(double), digest(chunk))
    snapshot.save({"result": np.array([7]), "inputs": np.array([], str)})
    assert mapped(double, [Path("nowhere")], params) == ([7], [])
