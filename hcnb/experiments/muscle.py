"""MUSCLE-style training (after Xie et al., arXiv 2012.00150): networks, views, loss and loop.

Images are shaped (points, height, width, channels). `logits` are the student's on one view of some
unlabelled images. `targets` are the softmax outputs of the teacher, a moving average of the
student, on another view of the same images.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.parametrizations import weight_norm

from hcnb.experiments.settings import Recipe
from hcnb.models.noise import Stream, generator
from hcnb.models.replica import device_of
from hcnb.models.runtime import isolated
from hcnb.plumbing.files import Snapshot
from hcnb.plumbing.progress import progress

_BRIGHTNESS, _CONTRAST = 0.4, 0.3  # the most, for pixels of unit variance
_MIN_PROBABILITY = 1e-12  # keeps the logarithm and its gradient finite
_MOMENTUM = 0.9
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 4
TERMS = ("labels", "pseudo-labels", "mutual information", "consistency")
_WARM_UP = 0.1  # the share of the steps over which the rates rise; then they fall to 0


class _ChannelsFirst(nn.Module):
    """Only a view: the memory stays channels-last, on which convolutions run fastest."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2)


def _small(channels: int, classes: int) -> list[nn.Module]:
    def block(convolution: nn.Conv2d, pool: bool) -> list[nn.Module]:
        pooling = [nn.MaxPool2d(2)] if pool else []  # before the norm, where it saves the most
        return [convolution, *pooling, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(True)]

    return [
        *block(nn.Conv2d(channels, 32, 4, stride=2, padding=1, bias=False), pool=False),
        *block(nn.Conv2d(32, 64, 3, padding=1, bias=False), pool=True),
        *block(nn.Conv2d(64, 128, 3, padding=1, bias=False), pool=True),
        *block(nn.Conv2d(128, 128, 3, padding=1, bias=False), pool=False),
        *block(nn.Conv2d(128, 384, 1, bias=False), pool=False),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(384, classes)),
    ]


def _thirteen_layers(channels: int, classes: int) -> list[nn.Module]:
    """The usual network of semi-supervised work (Laine and Aila, 2017)."""

    def block(inputs: int, outputs: int, size: int = 3, padding: int = 1) -> list[nn.Module]:
        convolution = weight_norm(nn.Conv2d(inputs, outputs, size, padding=padding))
        return [convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True)]

    layers = []
    for inputs, width in (channels, 128), (128, 256):
        layers += [*block(inputs, width), *block(width, width), *block(width, width)]
        layers += [nn.MaxPool2d(2), nn.Dropout(0.5)]
    layers += [*block(256, 512, padding=0), *block(512, 256, 1, 0), *block(256, 128, 1, 0)]
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), weight_norm(nn.Linear(128, classes))]


NETWORKS = {"small": _small, "13-layer": _thirteen_layers}


def initial_convnet(name: str, channels: int, classes: int, seed: int) -> nn.Sequential:
    with isolated():
        weights_seed = int(generator(seed, Stream.INITIAL_WEIGHTS).integers(2**63))
        torch.default_generator.manual_seed(weights_seed)
        return nn.Sequential(_ChannelsFirst(), *NETWORKS[name](channels, classes))


def _send(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device. An ordinary copy would wait until a GPU had nothing to do."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def weak_view(images: Tensor, shift: int, flip: bool, rng: np.random.Generator) -> Tensor:
    """Move each image by up to `shift` pixels, reflecting at the edges, and perhaps mirror it."""
    count, height, width, channels = images.shape

    def shifted(size: int) -> np.ndarray:
        reflected = np.pad(np.arange(size), shift, mode="reflect")
        return reflected[np.arange(size) + rng.integers(2 * shift + 1, size=(count, 1))]

    rows, columns = shifted(height), shifted(width)
    columns = np.where(flip & (rng.random((count, 1)) < 0.5), columns[:, ::-1], columns)
    first_row = height * np.arange(count)[:, None]
    pixels = width * (first_row + rows)[:, :, None] + columns[:, None, :]
    chosen = images.reshape(-1, channels).index_select(0, _send(pixels.ravel(), images.device))
    return chosen.view(images.shape)


def distorted(images: Tensor, cutout: int, rng: np.random.Generator) -> Tensor:
    """Change each image's brightness and contrast, and blank a square of side `cutout`."""
    count, height, width, _ = images.shape

    def covered(size: int) -> np.ndarray:
        offset = np.arange(size) - rng.integers(size - cutout + 1, size=(count, 1))
        return (offset >= 0) & (offset < cutout)

    kept = ~(covered(height)[:, :, None, None] & covered(width)[:, None, :, None])
    scale = kept * (1 + rng.uniform(-_CONTRAST, _CONTRAST, (count, 1, 1, 1)))
    offset = kept * rng.uniform(-_BRIGHTNESS, _BRIGHTNESS, (count, 1, 1, 1))
    offsets = _send(offset, images.device).to(images.dtype)
    scales = _send(scale, images.device).to(images.dtype)
    return offsets.addcmul(images, scales)


def label_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    return cross_entropy(logits, labels, label_smoothing=smoothing)


def pseudo_label_loss(logits: Tensor, targets: Tensor, threshold: float) -> Tensor:
    """Cross-entropy on the teacher's confident guesses; the other images count as 0 in the mean."""
    confidence, guesses = targets.max(dim=1)
    return (cross_entropy(logits, guesses, reduction="none") * (confidence >= threshold)).mean()


def mutual_information(logits: Tensor, targets: Tensor) -> Tensor:
    """Between the classes of the two views, under their symmetrised joint distribution."""
    joint = logits.softmax(dim=1).T @ targets / len(targets)
    joint = ((joint + joint.T) / 2).clamp(min=_MIN_PROBABILITY)
    marginal = joint.sum(dim=1)
    return (joint * (joint / torch.outer(marginal, marginal)).log()).sum()


def consistency_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The squared distance between the two predictions, averaged over the images."""
    return (logits.softmax(dim=1) - targets).square().sum(dim=1).mean()


def total_loss(terms: Tensor, recipe: Recipe, share_done: float) -> Tensor:
    """Weigh the four terms above, in that order. Information is to be gained, so it is negated."""
    labels, pseudo_labels, information, consistency = terms
    unlabelled = (
        recipe.pseudo_weight * pseudo_labels
        - recipe.information_weight * information
        + recipe.consistency_weight * consistency
    )
    return labels + min(1.0, share_done / recipe.ramp) * unlabelled


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values moved near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix


@torch.no_grad()
def descend(
    weight: Tensor, gradient: Tensor, momentum: Tensor, recipe: Recipe, lr_scale: float
) -> None:
    """One step, in place: Nesterov SGD, with Muon (Jordan et al., 2024) for convolutions.

    torch's own Muon takes only matrices, and computes in bfloat16, which most CPUs emulate slowly.
    """
    uses_muon = recipe.muon_rate > 0 and weight.ndim == 4
    if not uses_muon:
        gradient = gradient.add(weight, alpha=recipe.weight_decay)
    step = gradient.add(momentum.mul_(_MOMENTUM).add_(gradient), alpha=_MOMENTUM)
    if uses_muon:
        # Batch norm makes the weights' scale arbitrary, so fixing it replaces weight decay.
        weight.mul_(math.sqrt(len(weight)) / weight.norm())
        step = orthogonalised(step.flatten(1)).reshape(weight.shape)
    weight.sub_(step, alpha=lr_scale * (recipe.muon_rate if uses_muon else recipe.learning_rate))


def train(
    student: nn.Module,
    labelled: tuple[Tensor, Tensor],
    unlabelled: Tensor,
    recipe: Recipe,
    seed: int,
    snapshot: Snapshot,
) -> np.ndarray:
    """Train in place, and return each step's TERMS. A resumed run ends with the same weights."""
    device = device_of(student)
    labelled = labelled[0].to(device), labelled[1].to(device)
    unlabelled = unlabelled.to(device)
    steps = recipe.epochs * max(1, len(unlabelled) // recipe.unlabelled_batch)
    teacher = copy.deepcopy(student).eval()
    weights = [*student.train().parameters()]
    momenta = [torch.zeros_like(weight) for weight in weights]
    history = torch.zeros(steps, len(TERMS), device=device)
    tensors = [*student.state_dict().values(), *teacher.state_dict().values(), *momenta, history]
    state = {str(place): tensor for place, tensor in enumerate(tensors)}
    done = 0
    saved = snapshot.load()
    if saved:
        done = int(saved["steps"])
        for name, tensor in state.items():
            tensor.copy_(torch.from_numpy(saved[name]))

    with isolated(), _one_thread():
        for step in progress("Training", range(done, steps), initial=done, total=steps):
            terms = _terms(student, teacher, labelled, unlabelled, recipe, seed, step)
            loss = total_loss(terms, recipe, step / steps)
            lr_scale = min((step + 1) / steps / _WARM_UP, (1 - step / steps) / (1 - _WARM_UP), 1)
            for parts in zip(weights, torch.autograd.grad(loss, weights), momenta, strict=True):
                descend(*parts, recipe, lr_scale)
            _update_teacher(teacher, student, min(recipe.teacher_decay, 1 - 1 / (step + 1)))
            history[step] = terms.detach()
            if snapshot.is_due() or step + 1 == steps:
                _check_finite(history)  # not at each step, which would stall a GPU
                arrays = {name: tensor.cpu().numpy() for name, tensor in state.items()}
                snapshot.save(arrays | {"steps": step + 1})
    student.eval()
    return history.cpu().numpy()


def _check_finite(history: Tensor) -> None:
    failed_steps = (~history.isfinite()).any(dim=1).nonzero()
    if len(failed_steps):
        first = int(failed_steps[0])
        raise ValueError(f"training diverged at step {first}: lower the terms' weights")


def _logits(network: nn.Module, images: Tensor, recipe: Recipe) -> Tensor:
    """The large network trains in bfloat16 on a GPU that has it. Its weights stay in float32."""
    is_large = recipe.network == "13-layer"
    if is_large and images.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        with torch.autocast("cuda", torch.bfloat16):
            return network(images).float()
    return network(images)


def _terms(
    student: nn.Module,
    teacher: nn.Module,
    labelled: tuple[Tensor, Tensor],
    unlabelled: Tensor,
    recipe: Recipe,
    seed: int,
    step: int,
) -> Tensor:
    """The TERMS on one step's batch, which depends on the seed and the step alone."""
    device = unlabelled.device
    rng = generator(seed, Stream.VIEWS, step)
    _seed_dropout(device, int(rng.integers(2**63)))
    rows = _batch(len(labelled[0]), recipe.labelled_batch, seed, Stream.BATCHES, step)
    chosen = _send(rows, device)
    views = weak_view(labelled[0][chosen], recipe.shift, recipe.flip, rng)
    labels = labelled[1][chosen]
    if recipe.is_supervised:
        alone = label_loss(_logits(student, views, recipe), labels, recipe.smoothing)
        return nn.functional.pad(alone[None], (0, len(TERMS) - 1))

    rows = _batch(len(unlabelled), recipe.unlabelled_batch, seed, Stream.UNLABELLED_BATCHES, step)
    images = unlabelled[_send(rows, device)]
    first = weak_view(images, recipe.shift, recipe.flip, rng)
    second = weak_view(images, recipe.shift, recipe.flip, rng)
    if recipe.cutout:
        first = distorted(first, recipe.cutout, rng)
    with torch.no_grad():
        targets = _logits(teacher, second, recipe).softmax(dim=1)
    both = _logits(student, torch.cat([views, first]), recipe)
    known, logits = both.split([len(views), len(first)])
    terms = [
        label_loss(known, labels, recipe.smoothing),
        pseudo_label_loss(logits, targets, recipe.threshold),
        mutual_information(logits, targets),
        consistency_loss(logits, targets),
    ]
    return torch.stack(terms)


def _batch(count: int, size: int, seed: int, stream: Stream, step: int) -> np.ndarray:
    """Each pass takes whole batches from a fresh shuffle."""
    shuffle, place = divmod(step, max(1, count // size))
    order = generator(seed, stream, shuffle).permutation(count)
    return order[place * size : (place + 1) * size]


def _seed_dropout(device: torch.device, seed: int) -> None:
    on_gpu = device.type == "cuda"
    source = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    source.manual_seed(seed)


def _update_teacher(teacher: nn.Module, student: nn.Module, decay: float) -> None:
    pairs = zip(teacher.state_dict().values(), student.state_dict().values(), strict=True)
    for average, current in pairs:
        if average.is_floating_point():
            average.lerp_(current, 1 - decay)


@contextmanager
def _one_thread() -> Iterator[None]:
    """A convolution's gradient is rounded differently on other numbers of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
