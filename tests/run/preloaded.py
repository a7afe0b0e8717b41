"""What each forked kernel has from the start. Nothing here may start a thread: forks lose them."""

import gc
import importlib

import numpy as np

import hcnb
from hcnb.models import noise

# torch loads _dynamo when it makes its first optimiser.
for library in "ipykernel.kernelapp", "matplotlib.pyplot", "torch._dynamo":
    importlib.import_module(library)
for package in hcnb, hcnb.experiments:
    for name in package.__all__:
        getattr(package, name)

# numba compiles the noise generator at its first call.
ones = np.ones(2 * noise.LANES, np.float32)
noise.perturb(np.ones((3, noise.LANES), np.uint64), ones, ones, ones.copy())

gc.freeze()  # or each fork would copy these objects' memory as it collects its garbage
