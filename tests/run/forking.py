"""Real Jupyter kernels that start at once, as forks of a process that has loaded the libraries.

A new kernel spends most of a small job on loading torch. A fork is still a process of its own, in
which no cell has run. It misses only what is read from the environment at the start, such as
PYTHONHASHSEED and the limits on threads.
"""

import multiprocessing
import os
import signal


class ForkedKernel:
    """Stands in for jupyter_client's `launch_kernel`, and for the `Popen` that it returns."""

    stdin = stdout = stderr = None

    def __init__(self, command, env=None, cwd=None, **_):
        forks = multiprocessing.get_context("forkserver")
        forks.set_forkserver_preload(["tests.run.preloaded"])
        flags = command[command.index("-f") :]
        is_ready, says_ready = forks.Pipe(duplex=False)
        arguments = flags, dict(env or os.environ), cwd or os.curdir, says_ready
        self._process = forks.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        says_ready.close()
        is_ready.recv()  # Jupyter signals the kernel's process group, which must not be ours

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def _serve(flags, environment, folder, says_ready):
    import matplotlib
    from ipykernel.kernelapp import IPKernelApp

    os.setsid()
    says_ready.send(True)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    # ipykernel says this through the environment, which matplotlib has read already.
    matplotlib.rcParams["backend"] = "module://matplotlib_inline.backend_inline"
    IPKernelApp.launch_instance(flags)
