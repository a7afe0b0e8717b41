"""The compact 0-1 loss matrix, with the audit of the screen that made it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

_BYTES_PER_BLOCK = 128


@dataclass(frozen=True, eq=False, repr=False)
class LossMatrix:
    """N points by J draws. `np.asarray` gives it as uint8, without its audit.

    Constant rows are flags and the others are bits. `audit_size` points were checked on each draw
    (0 if every entry was evaluated), and `misses[j]` of them had a loss above the stored one.
    """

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

    def _first_draws(self, count: int) -> Self:
        """The matrix that a run of `count` draws would give, with that much of the audit."""
        count = min(count, self.shape[1])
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
        audit = "every entry evaluated"
        if self.audit_size:
            audit = f"{self.misses.sum():,} misses in {self.audit_size * draws:,} audited entries"
        return (
            f"<loss matrix, {points:,} points x {draws:,} draws: "
            f"{self._always_wrong.sum():,} always wrong, {len(self._varying):,} vary; {audit}>"
        )
