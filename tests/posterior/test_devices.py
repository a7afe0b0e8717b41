"""What a stand-in for a GPU can show. None of it has run on a real one."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

import hcnb
from hcnb import experiments
from hcnb.models import checks
from hcnb.models.batch import Batch, outputs
from hcnb.models.replica import Replica


class Packed(nn.Linear):
    def forward(self, x, lengths):
        if not lengths.is_cpu:  # as pack_padded_sequence requires
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        return super().forward(x)


class Masked(nn.Linear):
    def forward(self, x, lengths):
        return super().forward(x * lengths[:, None])


@pytest.mark.parametrize("kind, place", [(Packed, "cpu"), (Masked, "meta")])
def test_lengths_stay_on_the_cpu_only_where_the_model_needs_that(kind, place, monkeypatch):
    # The meta device has no values, so the copies can be run there but not compared.
    monkeypatch.setattr(checks, "_check_copies", lambda model, inputs, _: outputs(model, inputs))
    replica = Replica(kind(3, 2, device="meta"))
    batch = Batch.of((torch.ones(2, 3), torch.tensor([3, 2])))
    moved = replica.as_inputs(batch, checks.accepted_cast(replica, batch))
    assert [tensor.device.type for tensor in moved.tensors] == ["meta", place]


def test_a_model_on_two_devices_is_named():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))
    data = torch.eye(2), [0, 1]
    with pytest.raises(ValueError, match="weights on cpu and meta"):
        hcnb.certify(model, data, data)


@pytest.mark.skipif(torch.cuda.is_initialized(), reason="needs CUDA not to have started")
def test_a_cuda_seed_that_waits_for_cuda_to_start_is_kept(tmp_path):
    torch.cuda.manual_seed_all(7)
    waiting = torch.cuda._lazy_seed_tracker.get_calls().copy()
    params = experiments.parameters("mine", {"draws": 1, "device": "cpu", "output_dir": tmp_path})
    split = np.eye(2), [0, 1]
    experiments.sweep(
        params, data=(split, split), model=lambda: nn.Linear(2, 2), train=lambda *_: 0
    )
    assert torch.cuda._lazy_seed_tracker.get_calls() == waiting


def test_the_samplers_threads_take_the_callers_gpu(monkeypatch):
    data = torch.eye(2), [0, 1]
    posterior = hcnb.fit_posterior(nn.Linear(2, 2), data)
    chosen = {}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)  # so that no random state is read
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda n: chosen.update({threading.get_ident(): n})
    )
    hcnb.loss_matrix(posterior, data, 4)
    assert set(chosen.values()) == {3} and threading.get_ident() not in chosen
