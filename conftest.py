"""Tests and the notebooks' kernels start with no cache, no data and no progress bars."""

import os
import tempfile

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    scratch, environment = tempfile.TemporaryDirectory(prefix="hcnb-"), pytest.MonkeyPatch()
    config.add_cleanup(scratch.cleanup)
    config.add_cleanup(environment.undo)
    environment.setenv("_HCNB_OUTPUT_DIR", f"{scratch.name}{os.sep}outputs")
    environment.setenv("XDG_CACHE_HOME", f"{scratch.name}{os.sep}cache")
    environment.setenv("TQDM_DISABLE", "1")
    environment.delenv("HCNB_DATA", raising=False)
