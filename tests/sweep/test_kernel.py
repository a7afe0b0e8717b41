import os
import socket

import nbformat
import pytest
from jupyter_client.manager import AsyncKernelManager

from hcnb._suite import plan
from hcnb._suite.sweep import kernel


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """`execute(n)` runs a notebook whose first n kernels find their port taken."""

    def execute(clashes):
        notebook, starts = plan.read_notebook("theory"), []
        notebook.cells = [nbformat.v4.new_code_cell("print(6 * 7)")]
        write = AsyncKernelManager.write_connection_file

        def write_with_clash(manager, **options):
            starts.append(manager)
            if len({*starts}) <= clashes:
                manager.shell_port = taken.getsockname()[1]
            write(manager, **options)

        monkeypatch.setattr(AsyncKernelManager, "write_connection_file", write_with_clash)
        with socket.create_server(("127.0.0.1", 0)) as taken:
            kernel.execute(notebook, {}, tmp_path / "out.ipynb", os.environ, print, lambda: True)
        return len({*starts}), nbformat.read(tmp_path / "out.ipynb", 4).cells[0].outputs[0].text

    return execute


def test_a_kernel_whose_port_was_taken_is_started_again(execute):
    starts, printed = execute(clashes=1)
    assert starts >= 2 and printed == "42\n"


def test_a_kernel_that_never_starts_is_one_clear_error(execute, monkeypatch):
    monkeypatch.setattr(kernel, "_STARTS", 2)
    with pytest.raises(kernel.NotebookError, match="its kernel did not start"):
        execute(clashes=2)
