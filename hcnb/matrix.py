"""The loss matrix, and the norm and inner product of its rows.

Numbers in brackets are the paper's equations. The matrix has a row for each of the N points, and a
column for each of the J draws from the posterior. Its row l_n holds point n's loss on each draw.

The equations come first. Then comes the matrix as it is stored, and then as its distinct rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from hcnb.plumbing.checks import as_array, check_within, undeclared_range, whole_number

_BYTES_PER_BLOCK = 128  # of each draw's bits, that are unpacked at a time
_BLOCK_ENTRIES = 2**21
_LARGEST_LOSS = 1e150  # its square is still finite


def zero_one_loss(margins: np.ndarray) -> np.ndarray:
    """The entries of the matrix. A margin is the true class's logit minus the best other one."""
    return margins <= 0


def weighted_loss(w: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """L(w) = sum_n w_n l_n, on each draw. The loss L on all the points is L(p)."""
    return w @ losses


def inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """<a, b> of (11), as the mean over the draws of (20) and (21). `a` may be many rows."""
    draws = len(b)
    return a @ b / draws


def norm(a: np.ndarray) -> float:
    """||a|| of (10): the root mean square over the draws."""
    return math.sqrt(np.mean(a**2))


@dataclass(frozen=True, eq=False, repr=False)
class LossMatrix:
    """The 0-1 losses of N points on J draws. `np.asarray` gives them without the spot checks.

    A point whose loss never changes is stored as one flag, and any other as a row of bits. On each
    draw, `audit_size` points were spot-checked; it is 0 if every loss was evaluated. On draw j,
    `misses[j]` of them had a loss above the stored one.
    """

    loss_range: ClassVar[tuple[float, float]] = (0.0, 1.0)
    _always_wrong: np.ndarray
    _varying: np.ndarray
    _bits: np.ndarray
    audit_size: int
    misses: np.ndarray

    @classmethod
    def _from_columns(
        cls,
        wrong: np.ndarray,
        band: np.ndarray,
        columns: np.ndarray,
        audit_size: int,
        misses: np.ndarray,
    ) -> Self:
        """`columns` holds the losses of the points in `band`, as a row of bits for each draw.

        Any other point keeps its loss in `wrong` on every draw.
        """
        ever = np.unpackbits(np.bitwise_or.reduce(columns), count=len(band)).astype(bool)
        always = np.unpackbits(np.bitwise_and.reduce(columns), count=len(band)).astype(bool)
        varies = ever & ~always
        always_wrong = wrong.copy()
        always_wrong[band] = always
        rows = [np.empty((0, _bytes_for(len(columns))), np.uint8)]
        for start in range(0, columns.shape[1], _BYTES_PER_BLOCK):
            end = start + _BYTES_PER_BLOCK
            kept = np.flatnonzero(varies[8 * start : 8 * end])
            losses = np.unpackbits(columns[:, start:end], axis=1)
            rows.append(np.packbits(losses[:, kept].T, axis=1))
        return cls(always_wrong, band[varies], np.concatenate(rows), audit_size, misses)

    def first_draws(self, count: int) -> Self:
        """The matrix that a run of `count` draws would give, with their spot checks."""
        count = min(whole_number("count", count), self.shape[1])
        bits = np.packbits(np.unpackbits(self._bits, axis=1, count=count), axis=1)
        return replace(self, _bits=bits, misses=self.misses[:count])

    def distinct_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """`rows` and `row_of`, such that `rows[row_of]` is the whole matrix.

        Most points are always right or always wrong, so there are usually few distinct rows.
        """
        merged = _from_matrix(self)
        used, row_of = np.unique(merged.row_of, return_inverse=True)
        return np.unpackbits(merged.rows.stored[used], axis=1, count=self.shape[1]), row_of

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._always_wrong), len(self.misses)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a loss matrix is stored as bits, so an array of it is always a copy")
        dense = np.zeros(self.shape, np.uint8 if dtype is None else dtype)
        dense[self._always_wrong] = 1
        dense[self._varying] = np.unpackbits(self._bits, axis=1, count=self.shape[1])
        return dense

    def __repr__(self) -> str:
        points, draws = self.shape
        checks = "every entry evaluated"
        if self.audit_size:
            checks = f"{self.misses.sum():,} misses in {self.audit_size * draws:,} spot checks"
        return (
            f"<loss matrix, {points:,} points x {draws:,} draws: "
            f"{self._always_wrong.sum():,} always wrong, {len(self._varying):,} vary; {checks}>"
        )


@dataclass(frozen=True, eq=False, repr=False)
class FloatLossMatrix:
    """Any losses in `loss_range`, of N points on J draws. `np.asarray` gives them as floats.

    On draw j, the spot-checked points' losses exceed the stored ones by `misses[j]` in all, where
    the whole range counts as 1.
    """

    _values: np.ndarray  # a single column stands for every draw
    loss_range: tuple[float, float]
    audit_size: int
    misses: np.ndarray

    def first_draws(self, count: int) -> Self:
        """The matrix that a run of `count` draws would give."""
        count = whole_number("count", count)
        return replace(self, _values=self._values[:, :count], misses=self.misses[:count])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._values), len(self.misses)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(np.broadcast_to(self._values, self.shape), dtype, copy=copy is not False)

    def __repr__(self) -> str:
        points, draws = self.shape
        low, high = self.loss_range
        return f"<loss matrix, {points:,} points x {draws:,} draws: losses in [{low:g}, {high:g}]>"


AnyLossMatrix = LossMatrix | FloatLossMatrix


def blocks(count: int, width: int) -> Iterator[slice]:
    """Cut `count` rows of `width` floats each into slices of about 16 MB."""
    step = max(1, _BLOCK_ENTRIES // width)
    return (slice(start, start + step) for start in range(0, count, step))


def is_zero_or_one(values: np.ndarray) -> bool:
    if values.dtype == bool:
        return True
    parts = (values[part] for part in blocks(len(values), values[0].size))
    return all(((part == 0) | (part == 1)).all() for part in parts)


def _bytes_for(bits: int) -> int:
    return (bits + 7) // 8


@dataclass(frozen=True, eq=False)
class Rows:
    """Loss vectors, with one entry for each draw.

    Rows of zeros and ones stay packed as bits, and become floats one block at a time.
    """

    stored: np.ndarray  # float64 values, or uint8 packed bits
    draws: int

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def packed(self) -> bool:
        return self.stored.dtype == np.uint8

    def values(self, index: int | slice | np.ndarray = slice(None)) -> np.ndarray:
        if not self.packed:
            return self.stored[index]
        return np.unpackbits(self.stored[index], axis=-1, count=self.draws).astype(float)

    @cached_property
    def norms(self) -> np.ndarray:
        if self.packed:
            return np.sqrt(np.bitwise_count(self._words).sum(axis=1) / self.draws)
        return np.sqrt(np.einsum("nj,nj->n", self.stored, self.stored) / self.draws)

    @cached_property
    def _words(self) -> np.ndarray:
        """The bits in words of 64, which are faster to count."""
        padded = np.pad(self.stored, ((0, 0), (0, -self.stored.shape[1] % 8)))
        return np.ascontiguousarray(padded).view(np.uint64)

    def inner(self, vector: np.ndarray) -> np.ndarray:
        """Each row's inner product with the vector."""
        parts = blocks(len(self), self.draws)
        return np.concatenate([inner(self.values(part), vector) for part in parts])

    def gram_column(self, index: int) -> np.ndarray:
        """Each row's inner product with the row at that index."""
        if not self.packed:
            return self.inner(self.stored[index])
        return np.bitwise_count(self._words & self._words[index]).sum(axis=1) / self.draws

    def combine(self, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the rows."""
        used = np.flatnonzero(weights)
        total = np.zeros(self.draws)
        for part in blocks(len(used), self.draws):
            total += weighted_loss(weights[used[part]], self.values(used[part]))
        return total

    def first_draws(self, count: int) -> "Rows":
        if not self.packed:
            return Rows(self.stored[:, :count], count)
        bits = self.stored[:, : _bytes_for(count)].copy()
        later_draws = -count % 8  # in the last byte, where they are the lowest bits
        bits[:, -1] &= (0xFF << later_draws) & 0xFF
        return Rows(bits, count)


@dataclass(frozen=True, eq=False)
class MergedLosses:
    """A loss matrix that keeps equal rows only once. Point n has the losses `rows[row_of[n]]`."""

    rows: Rows
    row_of: np.ndarray
    repeats: int = 1  # how many draws a single column stands for

    @classmethod
    def of(cls, rows: Rows, row_of: np.ndarray, repeats: int = 1) -> "MergedLosses":
        stored = np.ascontiguousarray(rows.stored)
        keys = stored.view(f"V{stored[0].nbytes}").ravel()  # each row as one string of bytes
        _, first, distinct_of = np.unique(keys, return_index=True, return_inverse=True)
        return cls(Rows(stored[first], rows.draws), distinct_of[row_of], repeats)

    @property
    def points(self) -> int:
        return len(self.row_of)

    @property
    def draws(self) -> int:
        return self.rows.draws * self.repeats

    def row_weights(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.row_of, weights, len(self.rows))

    def per_draw(self, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the points' losses, on each draw."""
        return self.rows.combine(self.row_weights(weights)).repeat(self.repeats)

    def per_point(self) -> np.ndarray:
        """The mean loss of each point."""
        return self.rows.inner(np.ones(self.rows.draws))[self.row_of]

    def first_draws(self, count: int) -> "MergedLosses":
        if self.repeats > 1:
            return replace(self, repeats=count)
        return MergedLosses.of(self.rows.first_draws(count), self.row_of)


def read_losses(
    losses: AnyLossMatrix | ArrayLike,
    loss_range: tuple[float, float] | None = None,
    needs_range: bool = False,
) -> MergedLosses:
    """Check the losses and merge equal rows. A `loss_range` is enforced and mapped onto [0, 1].

    With `needs_range`, the user gave no range, so an array may hold only 0 and 1.
    """
    if isinstance(losses, AnyLossMatrix) and loss_range not in (None, losses.loss_range):
        raise ValueError(
            f"loss_range={loss_range} is not allowed: this matrix has {losses.loss_range}"
        )
    if isinstance(losses, LossMatrix):
        return _from_matrix(losses)
    if isinstance(losses, FloatLossMatrix):
        array = losses._values
        repeats = losses.shape[1] // array.shape[1]
    else:
        array = _checked_array(losses, None if needs_range else loss_range)
        if needs_range and not is_zero_or_one(array):
            raise undeclared_range("losses has")
        repeats = 1
    low, high = loss_range or (0, 1)
    points, draws = array.shape
    parts = [array[part] for part in blocks(points, draws)]
    # NumPy would round a Python float to the array's precision before comparing them.
    bottom, top = np.array([low, high], np.float64)
    if all(((part == bottom) | (part == top)).all() for part in parts):
        stored = np.concatenate([np.packbits(part == top, axis=1) for part in parts])
    else:
        stored = (array.astype(float) - low) / (high - low) + 0.0  # + 0.0 turns -0.0 into 0.0
        if loss_range:
            stored.clip(0, 1, out=stored)
    return MergedLosses.of(Rows(stored, draws), np.arange(points), repeats)


def _from_matrix(matrix: LossMatrix) -> MergedLosses:
    """Row 0 is for the points that are never wrong, and row 1 for those that always are."""
    draws = matrix.shape[1]
    constant = np.packbits(np.repeat([[False], [True]], draws, axis=1), axis=1)
    row_of = matrix._always_wrong.astype(np.intp)
    row_of[matrix._varying] = 2 + np.arange(len(matrix._varying))
    return MergedLosses.of(Rows(np.concatenate([constant, matrix._bits]), draws), row_of)


def _checked_array(losses: ArrayLike, loss_range: tuple[float, float] | None) -> np.ndarray:
    allowed = "losses must be an N x J array of real numbers, with N and J at least 1"
    array = as_array("losses", losses)
    if array.ndim == 1:
        allowed += "; for one fixed model's losses, see hcnb.holdout_bound"
    if array.ndim != 2 or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(f"losses has shape {array.shape} and type {array.dtype}: {allowed}")
    for extreme in float(array.min()), float(array.max()):
        if not abs(extreme) < _LARGEST_LOSS:
            raise ValueError(f"losses contains {extreme}: losses must be finite, and below 1e150")
    if loss_range:
        check_within("losses contains", array, loss_range)
    return array
