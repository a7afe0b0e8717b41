import subprocess
import sys

import pytest

import hcnb


@pytest.mark.parametrize("package", [hcnb, hcnb.experiments])
def test_each_export_is_listed_and_loads(package):
    assert len(package.__all__) >= 15 and set(package.__all__) <= set(dir(package))
    for name in package.__all__:
        assert getattr(package, name).__name__.rpartition(".")[2] == name
    assert not hasattr(package, "no_such_name")


def test_listing_them_loads_no_slow_library():
    program = "import sys, hcnb; dir(hcnb), dir(hcnb.experiments); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "pandas", "matplotlib"} & set(loaded)
