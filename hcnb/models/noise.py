"""Gaussian weight noise that depends on (seed, stream, draw) alone.

Once few points are evaluated, drawing the normals is the largest cost of a draw. This kernel is
Box-Muller on interleaved SFC64 generators, written so that it compiles to vector instructions.
It calls no maths library; processors differ only by the rounding of fused multiply-adds.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numba
import numpy as np

LANES = 256
_f32 = np.float32
# Taylor coefficients, highest power first; each series is exact to float32 on its interval.
_ATANH = tuple(_f32(1 / k) for k in (9, 7, 5, 3, 1))
_SIN = tuple(_f32((-1) ** k / math.factorial(2 * k + 1)) for k in range(5, -1, -1))
_COS = tuple(_f32((-1) ** k / math.factorial(2 * k)) for k in range(6, -1, -1))
_ROOT_HALF_BITS = int(_f32(math.sqrt(0.5)).view(np.int32))
# Each process compiles the kernel, because numba's cache is a pickle with no checksum. Its helpers
# compile sooner without the wrappers that would let Python call them.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "nogil": True}
_OPTIONS |= {"no_cfunc_wrapper": True}
_HELPER_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "_nrt": False}
_helper = numba.njit(**_OPTIONS, **_HELPER_OPTIONS)


class Stream(IntEnum):
    """Independent uses of one seed. The values are part of every stored result."""

    DRAW = 0
    PILOT = 1
    SPOT_CHECK = 2
    HESSIAN = 3
    SUBSET = 4
    INITIAL_WEIGHTS = 5
    BATCHES = 6
    UNLABELLED_BATCHES = 7
    VIEWS = 8


def generator(seed: int, stream: Stream, index: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), index)))


def lane_states(seed: int, stream: Stream, index: int) -> np.ndarray:
    return generator(seed, stream, index).bit_generator.random_raw((3, LANES))


def draw_writer(
    mean: np.ndarray, std: np.ndarray, seed: int, stream: Stream, index: int
) -> Callable[[np.ndarray], None]:
    """A function that fills a vector with the weights of one draw, however often it is called."""
    return lambda out: perturb(lane_states(seed, stream, index), mean, std, out)


@_helper
def _polynomial(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@_helper
def _log(x: np.float32) -> np.float32:
    bits = _f32(x).view(np.int32)
    exponent = np.int32(bits - _ROOT_HALF_BITS) >> np.int32(23)
    mantissa = np.int32(bits - (exponent << np.int32(23))).view(np.float32)
    s = (mantissa - _f32(1)) / (mantissa + _f32(1))
    return _f32(np.int32(exponent)) * _f32(math.log(2)) + _f32(2) * s * _polynomial(_ATANH, s * s)


@_helper
def _advance(a: np.ndarray, b: np.ndarray, c: np.ndarray, step: int, words: np.ndarray) -> None:
    """One step of the SFC64 generator in each lane. Its state is (a, b, c) and the step count."""
    for lane in range(len(words)):
        old_b = b[lane]
        old_c = c[lane]
        word = a[lane] + old_b + np.uint64(step)
        a[lane] = old_b ^ (old_b >> np.uint64(11))
        b[lane] = old_c + (old_c << np.uint64(3))
        c[lane] = ((old_c << np.uint64(24)) | (old_c >> np.uint64(40))) + word
        words[lane] = word


@_helper
def _box_muller(integers: np.ndarray, normals: np.ndarray) -> None:
    for lane in range(LANES):
        uniform = (abs(_f32(integers[lane])) + _f32(0.5)) * _f32(2.0**-31)
        normals[lane] = _log(uniform)
    for lane in range(LANES):  # two short loops pipeline better than one long one
        radius = np.sqrt(_f32(-2) * normals[lane])
        half_angle = _f32(integers[LANES + lane]) * _f32(math.pi * 2.0**-32)
        sin = half_angle * _polynomial(_SIN, half_angle * half_angle)
        cos = _polynomial(_COS, half_angle * half_angle)
        normals[lane] = radius * (_f32(1) - _f32(2) * sin * sin)
        normals[LANES + lane] = radius * (_f32(2) * sin * cos)


@numba.njit(**_OPTIONS)
def perturb(states: np.ndarray, mean: np.ndarray, std: np.ndarray, out: np.ndarray) -> None:
    """Write mean + std * N(0, 1) to `out`, using up `states` from `lane_states`.

    A `std` that is the same everywhere may be cut to 2 * LANES entries, which saves reading it.
    """
    words = np.empty(LANES, np.uint64)
    integers = words.view(np.int32)
    normals = np.empty(2 * LANES, np.float32)
    for step, start in enumerate(range(0, len(out), 2 * LANES)):
        _advance(states[0], states[1], states[2], step, words)
        _box_muller(integers, normals)
        part = slice(start, start + 2 * LANES)
        centre = mean[part]
        target = out[part]
        scale = std[part] if len(std) == len(out) else std
        for i in range(len(target)):
            target[i] = centre[i] + scale[i] * normals[i]
