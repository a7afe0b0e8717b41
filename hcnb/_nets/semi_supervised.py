"""The MUSCLE-style training loop: a student, and a teacher that is its moving average."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from hcnb._files import Snapshot
from hcnb._nets import muscle
from hcnb._nets.augment import distorted, weak_view
from hcnb._nets.isolation import isolated
from hcnb._nets.noise import Stream, generator
from hcnb._nets.optimiser import descend
from hcnb._nets.recipe import Recipe
from hcnb._nets.replica import placement
from hcnb._progress import progress

TERMS = ("labels", "pseudo-labels", "mutual information", "consistency")
_WARM_UP = 0.1  # the share of the steps over which the rates rise; then they fall to 0


def train(
    student: nn.Module,
    labelled: tuple[Tensor, Tensor],
    unlabelled: Tensor,
    recipe: Recipe,
    seed: int,
    snapshot: Snapshot,
) -> np.ndarray:
    """Train in place, and return each step's TERMS. A resumed run ends with the same weights."""
    device, _ = placement(student)
    labelled, unlabelled = (labelled[0].to(device), labelled[1].to(device)), unlabelled.to(device)
    steps = recipe.epochs * max(1, len(unlabelled) // recipe.unlabelled_batch)
    teacher = copy.deepcopy(student).eval()
    weights = [*student.train().parameters()]
    momenta, history = [torch.zeros_like(w) for w in weights], torch.zeros(steps, len(TERMS))
    tensors = [*student.state_dict().values(), *teacher.state_dict().values(), *momenta, history]
    state, done = {str(place): tensor for place, tensor in enumerate(tensors)}, 0
    if saved := snapshot.load():
        done = int(saved["steps"])
        for name, tensor in state.items():
            tensor.copy_(torch.from_numpy(saved[name]))

    with isolated(), _one_thread():
        for step in progress("Training", range(done, steps), initial=done, total=steps):
            terms = _terms(student, teacher, labelled, unlabelled, recipe, seed, step)
            loss = muscle.total_loss(terms, recipe, step / steps)
            if not loss.isfinite():
                raise ValueError(f"training diverged at step {step}: lower the terms' weights")
            pace = min((step + 1) / steps / _WARM_UP, (1 - step / steps) / (1 - _WARM_UP), 1)
            for parts in zip(weights, torch.autograd.grad(loss, weights), momenta, strict=True):
                descend(*parts, recipe, pace)
            _follow(teacher, student, min(recipe.teacher_decay, 1 - 1 / (step + 1)))
            history[step] = terms.detach()
            if snapshot.is_due() or step + 1 == steps:
                snapshot.save({n: t.cpu().numpy() for n, t in state.items()} | {"steps": step + 1})
    student.eval()
    return history.numpy()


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
    rng = generator(seed, Stream.VIEWS, step)
    _seed_dropout(unlabelled.device, int(rng.integers(2**63)))
    chosen = _batch(len(labelled[0]), recipe.labelled_batch, seed, Stream.BATCHES, step)
    views = weak_view(labelled[0][chosen], recipe.shift, recipe.flip, rng)
    labels = labelled[1][chosen]
    if recipe.is_supervised:
        alone = muscle.label_loss(student(views), labels, recipe.smoothing)
        return nn.functional.pad(alone[None], (0, len(TERMS) - 1))

    chosen = _batch(len(unlabelled), recipe.unlabelled_batch, seed, Stream.UNLABELLED_BATCHES, step)
    first, second = (weak_view(unlabelled[chosen], recipe.shift, recipe.flip, rng) for _ in "12")
    if recipe.cutout:
        first = distorted(first, recipe.cutout, rng)
    with torch.no_grad():
        targets = teacher(second).softmax(dim=1)
    known, logits = student(torch.cat([views, first])).split([len(views), len(first)])
    terms = [
        muscle.label_loss(known, labels, recipe.smoothing),
        muscle.pseudo_label_loss(logits, targets, recipe.threshold),
        muscle.mutual_information(logits, targets),
        muscle.consistency_loss(logits, targets),
    ]
    return torch.stack(terms)


def _batch(count: int, size: int, seed: int, stream: Stream, step: int) -> Tensor:
    """Each pass takes whole batches from a fresh shuffle."""
    shuffle, place = divmod(step, max(1, count // size))
    order = generator(seed, stream, shuffle).permutation(count)
    return torch.from_numpy(order[place * size : (place + 1) * size])


def _seed_dropout(device: torch.device, seed: int) -> None:
    on_gpu = device.type == "cuda"
    source = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    source.manual_seed(seed)


def _follow(teacher: nn.Module, student: nn.Module, decay: float) -> None:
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
