import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from hcnb.experiments import muscle
from hcnb.experiments.muscle import initial_convnet
from hcnb.experiments.settings import PROFILES
from hcnb.plumbing import files

TINY = {"epochs": 2, "labelled_batch": 4, "unlabelled_batch": 4, "cutout": 4, "threshold": 0.0}
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def trained(recipe, snapshot=None, size=16, device="cpu"):
    source = torch.Generator().manual_seed(0)
    images, labels = torch.randn(12, size, size, 3, generator=source), torch.arange(8) % 3
    model = initial_convnet(recipe.network, 3, 3, seed=0).to(device)
    snapshot = snapshot or files.Snapshot()
    history = muscle.train(model, (images[:8], labels), images, recipe, 0, snapshot)
    return model, history


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu)])
@pytest.mark.parametrize("profile", PROFILES)
def test_interrupted_training_resumes_to_the_same_weights(profile, device, monkeypatch, tmp_path):
    recipe, real, steps = replace(PROFILES[profile], **TINY), muscle._terms, []
    expected, expected_history = trained(recipe, device=device)

    def count_and_interrupt(*arguments):
        steps.append(arguments[-1])
        if len(steps) == 5:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(files, "SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(muscle, "_terms", count_and_interrupt)
    snapshot = files.Snapshot(tmp_path / "network.npz")
    with pytest.raises(KeyboardInterrupt):
        trained(recipe, snapshot, device=device)
    resumed, history = trained(recipe, snapshot, device=device)
    assert steps == [0, 1, 2, 3, 4, 4, 5] and not resumed.training
    assert same_weights(resumed, expected) and np.array_equal(history, expected_history)


def test_training_neither_reads_nor_changes_threads_or_the_random_state():
    recipe, threads = replace(PROFILES["gpu"], **TINY | {"epochs": 1}), torch.get_num_threads()
    expected, _ = trained(recipe)
    try:
        torch.set_num_threads(3)
        state = torch.manual_seed(1).get_state()
        assert same_weights(trained(recipe)[0], expected)
        assert torch.get_num_threads() == 3 and torch.equal(torch.get_rng_state(), state)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("weight", ["pseudo_weight", "information_weight", "consistency_weight"])
def test_each_weight_reaches_the_network(weight):
    recipe = replace(PROFILES["cpu"], **TINY)
    assert not same_weights(trained(recipe)[0], trained(replace(recipe, **{weight: 0.0}))[0])


def test_the_control_sees_no_unlabelled_image():
    recipe = replace(PROFILES["cpu"], **TINY, learning_rate=0.01).supervised()  # a tiny batch
    model = initial_convnet("small", 3, 2, seed=0)
    labelled = torch.randn(4, 16, 16, 3), torch.arange(4) % 2
    poisoned = torch.full((40, 16, 16, 3), torch.nan)
    history = muscle.train(model, labelled, poisoned, recipe, 0, files.Snapshot())
    assert history[-1, 0] < history[0, 0] and not history[:, 1:].any()
    with pytest.raises(ValueError, match="diverged at step 0"):
        recipe = replace(recipe, consistency_weight=1.0)
        muscle.train(model, labelled, poisoned, recipe, 0, files.Snapshot())


def test_the_teacher_is_a_moving_average():
    teacher, student = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    nn.init.constant_(student.weight, 11), student.running_mean.fill_(5)
    muscle._update_teacher(teacher, student, decay=0.9)
    assert [teacher.weight.item(), teacher.running_mean.item()] == pytest.approx([2, 0.5])


def test_without_muon_the_step_is_nesterov_sgd():
    recipe, ours = PROFILES["gpu"], torch.randn(3, 2, 2, 2)
    theirs, momentum = nn.Parameter(copy.deepcopy(ours)), torch.zeros_like(ours)
    sgd = torch.optim.SGD([theirs], 0.2, momentum=0.9, weight_decay=2e-4, nesterov=True)
    for gradient in torch.randn(4, *ours.shape):
        muscle.descend(ours, gradient, momentum, recipe, lr_scale=1)
        theirs.grad = gradient
        sgd.step()
    torch.testing.assert_close(ours, theirs.detach())


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalising_keeps_the_singular_vectors(shape):
    matrix = torch.randn(shape)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    inner = left.T @ muscle.orthogonalised(matrix) @ right.T
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-4, rtol=0)
    assert (abs(inner.diag() - 1) < 0.35).all()


def test_the_large_network_has_the_usual_channels():
    model = initial_convnet("13-layer", 3, 100, seed=0)
    widths = [layer.out_channels for layer in model if isinstance(layer, nn.Conv2d)]
    assert widths == [128] * 3 + [256] * 3 + [512, 256, 128]
    assert model(torch.zeros(2, 32, 32, 3)).shape == (2, 100)


@needs_a_gpu
def test_a_gpu_trains_like_the_cpu():
    recipe = replace(PROFILES["cpu"], **TINY)
    assert trained(recipe, device="cuda")[1][:2] == pytest.approx(trained(recipe)[1][:2], abs=1e-2)


@needs_a_gpu
def test_the_large_network_in_bfloat16_gives_nearly_the_logits_of_float32():
    model = initial_convnet("13-layer", 3, 100, seed=0).cuda().eval()
    images = torch.randn(8, 32, 32, 3, device="cuda")
    found = muscle._logits(model, images, PROFILES["gpu"])
    assert found.dtype == torch.float32
    torch.testing.assert_close(found, model(images), rtol=0, atol=5e-3)
