"""One worker's encoded rows in memory-mapped files, so that reading a minibatch costs only that minibatch."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import sparse

from sparktrain.data.dataset import DataSet
from sparktrain.data.order import ranges


class ShardWriter:
    """Takes blocks in any order. The shard serves their rows in the order of the blocks' keys."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._blocks: list[tuple[tuple[int, ...], int, int]] = []  # Key, first row in the files, rows.
        self._layout: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._width = self._stored_values = self.rows = 0

    def add(self, key: tuple[int, ...], block: DataSet) -> None:
        for name, array in self._arrays(block):
            self._layout[name] = array.dtype.str, array.shape[1:]
            with open(self._folder / name, "ab") as file:
                file.write(np.ascontiguousarray(array).data)
        self._blocks.append((key, self.rows, len(block)))
        self._width = block.features.shape[1]
        self.rows += len(block)

    def _arrays(self, block: DataSet) -> Iterator[tuple[str, np.ndarray]]:
        yield "labels", block.labels
        if block.weights is not None:
            yield "weights", block.weights
        if isinstance(block.features, np.ndarray):
            yield "features", block.features
            return
        offsets = block.features.indptr.astype(np.int64) + self._stored_values
        self._stored_values = int(offsets[-1])
        yield "offsets", offsets[1:] if self.rows else offsets
        yield "indices", block.features.indices.astype(np.int32, copy=False)
        yield "values", block.features.data

    def close(self) -> None:
        np.save(self._folder / "blocks.npy", np.array([entry[1:] for entry in sorted(self._blocks)], np.int64))
        (self._folder / "layout.json").write_text(json.dumps({"width": self._width, "arrays": self._layout}))


class Shard:
    """The rows that a ``ShardWriter`` left in ``folder``."""

    def __init__(self, folder: Path) -> None:
        layout = json.loads((folder / "layout.json").read_text())
        self.width: int = layout["width"]
        self._arrays = {name: _mapped(folder / name, *form) for name, form in layout["arrays"].items()}
        firsts, counts = np.load(folder / "blocks.npy").reshape(-1, 2).T
        self._ends = np.cumsum(counts)
        self._shifts = firsts - (self._ends - counts)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def __getitem__(self, rows: np.ndarray) -> DataSet:
        """A copy of the rows."""
        rows = rows + self._shifts[np.searchsorted(self._ends, rows, side="right")]
        arrays = self._arrays
        if "features" in arrays:
            features = arrays["features"].take(rows, axis=0)
        else:
            starts = arrays["offsets"][rows]
            lengths = arrays["offsets"][rows + 1] - starts
            places, offsets = ranges(starts, lengths), np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
            parts = arrays["values"][places], arrays["indices"][places], offsets
            features = sparse.csr_array(parts, shape=(len(rows), self.width))
        return DataSet(features, arrays["labels"][rows], arrays["weights"][rows] if "weights" in arrays else None)


def _mapped(path: Path, dtype: str, row_shape: list[int]) -> np.ndarray:
    flat = np.memmap(path, dtype, "r") if path.stat().st_size else np.zeros(0, dtype)
    return np.asarray(flat).reshape(-1, *row_shape)
