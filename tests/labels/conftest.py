from functools import cache
from pathlib import Path

import pytest

from hcnb import cli
from hcnb.labels.strata import max_errors
from tests.labels.samples import POOL


@pytest.fixture
def remembered_bounds(monkeypatch):
    """Trials of a fixed audit meet the same few outcomes, so each is bounded only once."""
    remembered = cache(max_errors)
    monkeypatch.setattr(
        "hcnb.labels.plan.max_errors", lambda strata, delta: remembered(tuple(strata), delta)
    )


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    """The file of a new audit of POOL."""
    folder = tmp_path_factory.mktemp("started")
    (folder / "pool").write_text(POOL, "utf-8")
    files = str(folder / "pool"), str(folder / "state")
    assert cli.main(["audit", "start", *files, "--target", "0.2", "--seed", "1"]) == 0
    return (folder / "state").read_bytes()


@pytest.fixture
def audit(started, tmp_path, monkeypatch, capsys):
    """Runs `hcnb audit WORDS`, where IN is a file of `content`; gives its output or its error."""
    monkeypatch.chdir(tmp_path)

    def run(words, content=b"", fails=False):
        Path("IN").write_bytes(content if isinstance(content, bytes) else content.encode())
        code, printed = cli.main(["audit", *words.split()]), capsys.readouterr()
        assert code == fails, printed
        return printed.err if fails else printed.out

    Path("state").write_bytes(started)
    return run
