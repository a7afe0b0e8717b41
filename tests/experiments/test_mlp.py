import copy

import pytest
import torch
from torch import nn

from hcnb.experiments import mlp as mlp
from hcnb.models.noise import Stream, generator
from hcnb.plumbing import files
from tests.posterior.models import points, relu_network


def test_the_network_is_the_papers():
    layers = [layer for layer in mlp.initialise(mlp.build_mlp(), 0) if isinstance(layer, nn.Linear)]
    assert [layer.weight.shape for layer in layers] == [
        (600, 784),
        (600, 600),
        (600, 600),
        (1, 600),
    ]
    assert [layer.bias.unique().item() for layer in layers] == pytest.approx([0.1, 0, 0, 0])
    assert 0.0799 < layers[0].weight.abs().max() <= 0.08
    assert layers[0].weight.std().item() == pytest.approx(0.04 * 0.8796, rel=0.005)


def test_subsets_are_nested_and_without_repeats():
    small, large = (mlp.nested_subset(60000, size, seed=1) for size in (500, 3000))
    assert set(small) < set(large) and len(set(large)) == 3000


def test_training_is_sgd_with_momentum():
    model, (inputs, labels) = relu_network(1), points(250)
    expected = copy.deepcopy(model)
    optimiser = torch.optim.SGD(expected.parameters(), lr=0.01, momentum=0.9)
    for epoch in range(3):
        for batch in torch.tensor(generator(5, Stream.BATCHES, epoch).permutation(250)).split(100):
            optimiser.zero_grad()
            nn.BCEWithLogitsLoss()(expected(inputs[batch])[:, 0], labels[batch].float()).backward()
            optimiser.step()
    mlp.train(model, (inputs, labels), 3, 5, files.Snapshot())
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_interrupted_training_resumes_to_the_same_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(files, "SNAPSHOT_SECONDS", 0)
    initial, data, steps = relu_network(1), points(200), []
    expected = mlp.train(copy.deepcopy(initial), data, 6, 0, files.Snapshot())

    def count_and_interrupt(*_):
        steps.append(1)
        if len(steps) == 8:
            raise KeyboardInterrupt

    initial.register_forward_hook(count_and_interrupt)
    snapshot = files.Snapshot(tmp_path / "network.npz")
    with pytest.raises(KeyboardInterrupt):
        mlp.train(copy.deepcopy(initial), data, 6, 0, snapshot)
    resumed = mlp.train(initial, data, 6, 0, snapshot)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert len(steps) == 8 + 3 * 2
