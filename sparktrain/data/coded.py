"""Dense rows whose categories are kept as two-byte codes, and become flags only when a minibatch is cut."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sparktrain.kernels import rows as kernels

NO_FLAG = 2**16 - 1  # The code of an unseen category. Rows that are any wider cannot be coded.


@dataclass(frozen=True, eq=False)
class CodedRows:
    """``numbers`` stand at ``places`` among the ``width`` features, and each of the ``codes`` is the place of a 1."""

    numbers: np.ndarray
    places: np.ndarray
    codes: np.ndarray
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.width

    def sums(self) -> np.ndarray:
        sums = np.bincount(self.codes.ravel(), minlength=self.width)[: self.width].astype(np.float64)
        sums[self.places] = self.numbers.sum(axis=0, dtype=np.float64)
        return sums

    def dense(self) -> np.ndarray:
        dense = np.zeros(self.shape, np.float32)
        if not kernels.expand_codes(self.numbers, self.places, self.codes, dense):
            dense[:, self.places] = self.numbers
            flags = self.codes + np.arange(len(dense))[:, None] * self.width
            dense.reshape(-1)[flags[self.codes != NO_FLAG]] = 1
        return dense
