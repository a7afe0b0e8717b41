import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from tests.run.forking import ForkedKernel

collect_ignore = ["run/preloaded.py"]  # looking for doctests would run it


@pytest.fixture
def forked_kernels(monkeypatch):
    """The kernels that this process starts have torch loaded already."""
    monkeypatch.setattr("jupyter_client.provisioning.local_provisioner.launch_kernel", ForkedKernel)


@pytest.fixture(scope="session")
def tiny_cifar():
    """130 + 20 random images. One occurs twice under different labels, as some real ones do."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(150, 32, 32, 3), dtype=np.uint8), np.arange(150) % 100
    x[1] = x[0]
    names = np.array([f"kind_{n}" for n in range(100)])
    splits = {"x_train": x[:130], "y_train": y[:130], "x_test": x[130:], "y_test": y[130:]}
    return splits | {"classes": names}


@pytest.fixture
def data_dir(tiny_mnist, tiny_cifar, tmp_path):
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data" / "mnist.npz", **tiny_mnist)
    np.savez(tmp_path / "data" / "cifar100.npz", **tiny_cifar)
    return tmp_path / "data"


@pytest.fixture
def serve(monkeypatch):
    """`serve(archives)` gives a loopback mirror's address and `faults`, which spoils a file."""
    archives, faults = {}, {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.lstrip("/")
            fault, whole = faults.get(name), archives[name]
            body = {"half": whole[: len(whole) // 2], "html": b"<html>Sign in</html>"}
            self.send_response(403 if fault == "403" else 200)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body.get(fault, whole))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield (
        lambda files: archives.update(files) or (f"http://127.0.0.1:{server.server_port}/", faults)
    )
    server.shutdown()
    server.server_close()
