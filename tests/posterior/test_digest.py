import hashlib

import torch

from hcnb.models.observers import Costs
from hcnb.models.runtime import digest


def test_a_digest_is_of_the_type_the_shape_and_the_values_in_order():
    tensor = torch.randn(700, 901).T  # several blocks, and a short last one
    content = b"torch.float32(901, 700)" + tensor.numpy().tobytes()
    assert digest([tensor]) == hashlib.sha256(content).hexdigest()


def test_a_digest_does_not_allocate_for_each_block():
    """The allocator may never reuse those blocks, and then each digest costs a copy of the data."""
    tensor = torch.zeros(10_000, 1000)
    with Costs() as costs:
        digest([tensor])
    assert costs.allocated < tensor.nbytes / 10
