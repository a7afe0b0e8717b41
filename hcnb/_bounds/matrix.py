"""The loss matrix: as it is stored, and as distinct rows with the linear algebra of the bounds.

Rows of zeros and ones stay packed as bits and become floats one block at a time.
Inner products are means over the draws.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from hcnb._checks import as_array, check_within, whole_number

_BYTES_PER_BLOCK = 128


@dataclass(frozen=True, eq=False, repr=False)
class LossMatrix:
    """N points by J draws. `np.asarray` gives it as uint8, without its spot checks.

    Constant rows are flags and the others are bits. `audit_size` points were checked on each draw
    (0 if every entry was evaluated), and `misses[j]` of them had a loss above the stored one.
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
        """Rows in `band` come from `columns` (J rows of packed bits), the others from `wrong`."""
        ever, always = (
            np.unpackbits(fold.reduce(columns), count=len(band)).astype(bool)
            for fold in (np.bitwise_or, np.bitwise_and)
        )
        always_wrong, varies = wrong.copy(), ever & ~always
        always_wrong[band] = always
        blocks = [np.empty((0, (len(columns) + 7) // 8), np.uint8)]
        for start in range(0, columns.shape[1], _BYTES_PER_BLOCK):
            kept = np.flatnonzero(varies[8 * start : 8 * (start + _BYTES_PER_BLOCK)])
            losses = np.unpackbits(columns[:, start : start + _BYTES_PER_BLOCK], axis=1)
            blocks.append(np.packbits(losses[:, kept].T, axis=1))
        return cls(always_wrong, band[varies], np.concatenate(blocks), audit_size, misses)

    def first_draws(self, count: int) -> Self:
        """The matrix that a run of `count` draws would give, with their spot checks."""
        count = min(whole_number("count", count), self.shape[1])
        bits = np.packbits(np.unpackbits(self._bits, axis=1, count=count), axis=1)
        return replace(self, _bits=bits, misses=self.misses[:count])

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
    """The same for any loss in `loss_range`. `np.asarray` gives it as floats, without that range.

    `misses[j]` sums the checked points' excess losses, as shares of the range.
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
        (points, draws), (low, high) = self.shape, self.loss_range
        return f"<loss matrix, {points:,} points x {draws:,} draws: losses in [{low:g}, {high:g}]>"


AnyLossMatrix = LossMatrix | FloatLossMatrix
_BLOCK_ENTRIES = 2**21


def blocks(count: int, width: int) -> Iterator[slice]:
    """Slices of `count` rows, each about 16 MB when its rows hold `width` floats."""
    step = max(1, _BLOCK_ENTRIES // width)
    return (slice(start, start + step) for start in range(0, count, step))


@dataclass(frozen=True, eq=False)
class Rows:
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

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        return ((part, self.values(part)) for part in blocks(len(self), self.draws))

    @cached_property
    def norms(self) -> np.ndarray:
        if self.packed:
            return np.sqrt(np.bitwise_count(self._words).sum(axis=1) / self.draws)
        return np.sqrt(np.einsum("nj,nj->n", self.stored, self.stored) / self.draws)

    @cached_property
    def _words(self) -> np.ndarray:
        padded = np.pad(self.stored, ((0, 0), (0, -self.stored.shape[1] % 8)))
        return np.ascontiguousarray(padded).view(np.uint64)

    def inner(self, vector: np.ndarray) -> np.ndarray:
        return np.concatenate([block @ vector for _, block in self._blocks()]) / self.draws

    def gram_column(self, index: int) -> np.ndarray:
        if not self.packed:
            return self.inner(self.stored[index])
        return np.bitwise_count(self._words & self._words[index]).sum(axis=1) / self.draws

    def combine(self, weights: np.ndarray) -> np.ndarray:
        used = np.flatnonzero(weights)
        total = np.zeros(self.draws)
        for part in blocks(len(used), self.draws):
            total += weights[used[part]] @ self.values(used[part])
        return total

    def first_draws(self, count: int) -> "Rows":
        if not self.packed:
            return Rows(self.stored[:, :count], count)
        bits = self.stored[:, : (count + 7) // 8].copy()
        bits[:, -1] &= (0xFF << (-count % 8)) & 0xFF
        return Rows(bits, count)


@dataclass(frozen=True, eq=False)
class Losses:
    """Point n has the losses `rows[row_of[n]]`."""

    rows: Rows
    row_of: np.ndarray
    repeats: int = 1  # how many draws a single column stands for

    @classmethod
    def merged(cls, rows: Rows, row_of: np.ndarray, repeats: int = 1) -> "Losses":
        stored = np.ascontiguousarray(rows.stored)
        keys = stored.view(f"V{stored[0].nbytes}").ravel()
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
        """L(w, theta_j) for each draw j."""
        return self.rows.combine(self.row_weights(weights)).repeat(self.repeats)

    def per_point(self) -> np.ndarray:
        """The mean loss of each point."""
        return self.rows.inner(np.ones(self.rows.draws))[self.row_of]

    def first_draws(self, count: int) -> "Losses":
        if self.repeats > 1:
            return replace(self, repeats=count)
        return Losses.merged(self.rows.first_draws(count), self.row_of)


def read_losses(
    losses: AnyLossMatrix | ArrayLike, loss_range: tuple[float, float] | None = None
) -> Losses:
    """Check the losses and merge equal rows. A `loss_range` is enforced and mapped onto [0, 1]."""
    if isinstance(losses, AnyLossMatrix) and loss_range not in (None, losses.loss_range):
        raise ValueError(
            f"loss_range={loss_range} is not allowed: this matrix has {losses.loss_range}"
        )
    if isinstance(losses, LossMatrix):
        return _from_matrix(losses)
    if isinstance(losses, FloatLossMatrix):
        array, repeats = losses._values, losses.shape[1] // losses._values.shape[1]
    else:
        array, repeats = _checked_array(losses, loss_range), 1
    low, high = loss_range or (0, 1)
    points, draws = array.shape
    parts = [array[part] for part in blocks(points, draws)]
    if all(((part == np.float64(low)) | (part == np.float64(high))).all() for part in parts):
        stored = np.concatenate([np.packbits(part == np.float64(high), axis=1) for part in parts])
    else:
        stored = (array.astype(float) - low) / (high - low) + 0.0  # + 0.0 turns -0.0 into 0.0
        stored = stored.clip(0, 1, out=stored) if loss_range else stored
    return Losses.merged(Rows(stored, draws), np.arange(points), repeats)


def _from_matrix(matrix: LossMatrix) -> Losses:
    draws = matrix.shape[1]
    constant = np.packbits(np.repeat([[False], [True]], draws, axis=1), axis=1)
    row_of = matrix._always_wrong.astype(np.intp)
    row_of[matrix._varying] = 2 + np.arange(len(matrix._varying))
    return Losses.merged(Rows(np.concatenate([constant, matrix._bits]), draws), row_of)


def _checked_array(losses: ArrayLike, loss_range: tuple[float, float] | None) -> np.ndarray:
    allowed = "losses must be an N x J array of real numbers, with N and J at least 1"
    array = as_array("losses", losses)
    if array.ndim == 1:
        allowed += "; for one fixed model's losses, see hcnb.holdout_bound"
    if array.ndim != 2 or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(f"losses has shape {array.shape} and type {array.dtype}: {allowed}")
    for extreme in float(array.min()), float(array.max()):
        if not abs(extreme) < 1e150:  # its square must be finite too
            raise ValueError(f"losses contains {extreme}: losses must be finite, and below 1e150")
    if loss_range:
        check_within("losses contains", array, loss_range)
    return array
