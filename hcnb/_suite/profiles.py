"""The training recipes. The paper gives no settings for CIFAR-100, so all of these are ours."""

from dataclasses import replace

from hcnb._nets.recipe import Recipe

# Chosen on a validation split of the training images; see tests/benchmarks/validation.py.
_CPU = Recipe(
    network="small",
    epochs=7,
    labelled_batch=64,
    unlabelled_batch=64,
    learning_rate=0.3,
    weight_decay=5e-4,
    muon_rate=0.04,
    smoothing=0.2,
    shift=2,
    flip=True,
    cutout=12,
    teacher_decay=0.98,
    threshold=0.5,
    ramp=0.5,
    pseudo_weight=1.0,
    information_weight=0.3,
    consistency_weight=1.0,
)
# The usual semi-supervised schedule. Its three weights are untuned.
_GPU = replace(
    _CPU,
    network="13-layer",
    epochs=180,
    labelled_batch=31,
    unlabelled_batch=97,
    learning_rate=0.2,
    weight_decay=2e-4,
    muon_rate=0.0,
    smoothing=0.0,
    shift=4,
    teacher_decay=0.99,
    threshold=0.95,
)
PROFILES = {"cpu": _CPU, "gpu": _GPU}
# For the embedded digits, in seconds. A mirrored digit is another shape.
DEMONSTRATION = replace(
    _CPU, epochs=1, labelled_batch=32, unlabelled_batch=32, flip=False, cutout=8, teacher_decay=0.9
)
# Ranks the MNIST network's predictions for an audit.
SECOND_OPINION = replace(_CPU, epochs=1, flip=False).supervised()
