import tempfile

import nbformat
import pytest
import zmq

from hcnb.run import kernel


def execute(source, folder, **variables):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    task = kernel.Task("job", lambda: notebook, folder / "out.ipynb", variables, None)
    kernel.execute(task, print, lambda: True)
    return nbformat.read(task.copy, 4).cells[0].outputs[0].text


def test_a_kernel_needs_no_port_no_encryption_and_no_short_tmpdir(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    monkeypatch.setattr(zmq, "has", lambda feature: feature != "curve")
    source = "import ipykernel; print(ipykernel.get_connection_info(unpack=True)['transport'])"
    assert execute(source, tmp_path) == "ipc\n"


def test_a_kernel_that_never_starts_is_one_clear_error(tmp_path):
    with pytest.raises(OSError, match="its kernel did not start"):
        execute("1", tmp_path, PYTHONHOME=str(tmp_path))
