"""Counting millions of ids, and finding their rows. Both sort 64-bit hashes, which is far cheaper than sorting text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.arrow import is_binary, is_text
from sparktrain.kernels import hashes as kernels
from sparktrain.randomness import scramble
from sparktrain.serialization import storable

UNKNOWN = 0  # The row of every id that has none of its own.
_DIGEST_OF_NULL = np.uint64(0x5BD1E995C6A4A793)


def hashes_of(ids: pa.Array) -> np.ndarray:
    """Hash ids that are not null. No prediction depends on a saved hash, but a checkpoint's hold-out does."""
    if pa.types.is_integer(ids.type):
        return scramble(ids.to_numpy(), 0)
    texts = (ids if is_text(ids.type) or is_binary(ids.type) else ids.cast(pa.large_string())).cast(pa.large_binary())
    if not len(texts):
        return np.zeros(0, np.uint64)
    offsets = np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, 8 * texts.offset)
    data, hashes = np.frombuffer(texts.buffers()[2], np.uint8), np.empty(len(texts), np.uint64)
    if kernels.hash_strings(offsets, data, hashes):
        return hashes
    data = np.concatenate([data[offsets[0] : offsets[-1]], np.zeros(8, np.uint8)])
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))  # The eight bytes from each place on.
    starts, left = offsets[:-1] - offsets[0], np.diff(offsets)
    hashes, unfinished = scramble(left, 0), np.flatnonzero(left)
    starts, left = starts[unfinished], left[unfinished]
    while len(unfinished):
        own = words[starts] << (8 * np.maximum(8 - left, 0)).astype(np.uint64)
        hashes[unfinished] = scramble(hashes[unfinished] ^ own, 1)
        is_longer = left > 8
        unfinished, starts, left = unfinished[is_longer], starts[is_longer] + 8, left[is_longer] - 8
    return hashes


class Run(NamedTuple):
    """Distinct ids in the order of their hashes, with the rows that have each, and any weight of those rows."""

    hashes: np.ndarray
    ids: pa.Array
    counts: np.ndarray
    weights: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class IdCounts:
    """Merging only lists the runs, until the later ones are as long as the first. So its cost is not quadratic."""

    runs: Sequence[Run]
    nulls: int

    @classmethod
    def of(cls, ids: pa.Array, counts: np.ndarray, nulls: int, weights: np.ndarray | None = None) -> IdCounts:
        return cls([_united([Run(hashes_of(ids), ids, counts, weights)])], nulls)

    def merge(self, other: IdCounts) -> IdCounts:
        runs = sorted([*self.runs, *other.runs], key=lambda run: -len(run.hashes))
        is_due = sum(len(run.hashes) for run in runs) >= 2 * len(runs[0].hashes)
        return IdCounts([_united(runs)] if is_due else runs, self.nulls + other.nulls)

    @property
    def least_distinct(self) -> int:
        return len(self.runs[0].hashes)

    @cached_property
    def whole(self) -> Run:
        return self.runs[0] if len(self.runs) == 1 else _united(self.runs)

    def __reduce__(self) -> tuple[Any, ...]:
        return IdCounts, ([self.whole], self.nulls)


def _united(runs: Sequence[Run]) -> Run:
    runs = [run for run in runs if len(run.hashes)]  # A batch of nothing but nulls has no type.
    if not runs:
        return Run(np.zeros(0, np.uint64), pa.nulls(0), np.zeros(0, np.int64))
    hashes = np.concatenate([run.hashes for run in runs])
    order = np.argsort(hashes, kind="stable" if len(runs) > 1 else None)  # The stable sort only merges sorted runs.
    hashes = hashes[order]
    firsts = np.flatnonzero(np.r_[True, hashes[1:] != hashes[:-1]])

    def totals(parts: list[Any]) -> np.ndarray:
        return np.add.reduceat(np.concatenate(parts)[order], firsts)

    ids = pa.concat_arrays([run.ids for run in runs]).take(order[firsts])
    weights = None if runs[0].weights is None else totals([run.weights for run in runs])
    return Run(hashes[firsts], ids, totals([run.counts for run in runs]), weights)


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Vocabulary:
    """The id ``ids[i]`` has the row ``i + 1``.

    Attributes:
        counts: For each row, how often training has seen it.
        weights: The same with each training row counted by its weight, if any fit had weights. Null adds none.
    """

    ids: pa.Array
    counts: np.ndarray
    weights: np.ndarray | None = None

    @property
    def popularity(self) -> np.ndarray:
        return self.counts if self.weights is None else self.weights

    @classmethod
    def empty(cls) -> Vocabulary:
        return cls(ids=pa.nulls(0), counts=np.zeros(1, np.float32))

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """The rising hashes, their ids' places, and where each value of the bits above a shift starts among them."""
        hashes = np.concatenate([hashes_of(self.ids[at : at + 2**18]) for at in range(0, len(self.ids), 2**18)])
        order = np.argsort(hashes, kind="stable").astype(np.int32)
        shift = 64 - max(len(hashes).bit_length() - 1, 1)
        hashes, firsts = hashes[order], np.arange(2 ** (64 - shift), dtype=np.uint64) << np.uint64(shift)
        return hashes, order, hashes.searchsorted(firsts).astype(np.int32), shift

    def __getstate__(self) -> dict[str, object]:
        return {"ids": self.ids, "counts": self.counts, "weights": self.weights}

    def rows_of(self, ids: pa.Array) -> np.ndarray:
        """``ids`` have this one's type. They are compared in full, so two that share a hash are never confused."""
        rows = np.full(len(ids), UNKNOWN, np.int32)
        if len(self.ids) and ids.null_count < len(ids):
            (known, order, starts, shift), present = self._index, ids.drop_null()
            hashes, places = hashes_of(present), np.empty(len(present), np.int32)
            if not kernels.search_hashes(known, starts, shift, hashes, places):
                rising = np.argsort(hashes)  # A search in order stays in the CPU's cache.
                places[rising] = np.searchsorted(known, hashes[rising])
            places = order.take(places, mode="clip")
            is_same = pc.equal(self.ids.take(places), present).to_numpy(zero_copy_only=False)
            rows[np.flatnonzero(ids.is_valid())] = np.where(is_same, places + 1, UNKNOWN)
        return rows

    def extended(
        self, ids: pa.Array, counts: np.ndarray, nulls: int, min_count: int, weights: np.ndarray | None = None
    ) -> Vocabulary:
        """With those distinct ids counted too. Each keeps its row, and a new one gets one unless it is rare."""
        rows = self.rows_of(ids)
        is_new = (rows == UNKNOWN) & (counts >= min_count)

        def added(before: np.ndarray, now: np.ndarray, of_nulls: int = 0) -> np.ndarray:
            totals = before + np.bincount(rows[~is_new], now[~is_new], len(self))
            totals[UNKNOWN] += of_nulls
            return np.concatenate([totals, now[is_new]], dtype=np.float32)

        known = [each for each in (self.ids, ids if is_new.all() else ids.filter(is_new)) if len(each)] or [self.ids]
        is_weighted = weights is not None or self.weights is not None
        return Vocabulary(
            ids=pa.concat_arrays(known) if len(known) > 1 else known[0],
            counts=added(self.counts, counts, nulls),
            weights=added(self.popularity, counts if weights is None else weights) if is_weighted else None,
        )


def digests_of(values: pa.Array) -> np.ndarray:
    """Hash values of any flat type, and nulls. A whole number's hash is the same as a float's, as pandas mixes them."""
    if isinstance(values, pa.DictionaryArray):
        return digests_of(values.dictionary).take(values.indices.to_numpy())
    if values.null_count:
        digests = np.full(len(values), _DIGEST_OF_NULL)
        if values.null_count < len(values):
            digests[np.flatnonzero(values.is_valid())] = digests_of(values.drop_null())
        return digests
    if pa.types.is_floating(values.type):
        numbers = np.nan_to_num(values.to_numpy().astype(np.float64), nan=np.inf, posinf=np.inf, neginf=-np.inf)
        is_whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**63)
        return scramble(np.where(is_whole, np.where(is_whole, numbers, 0).astype(np.int64), numbers.view(np.int64)), 0)
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    return hashes_of(values)
