"""One worker's encoded rows in files, so that reading a minibatch costs only that minibatch."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from sparktrain.data.bags import Bag
from sparktrain.data.batch import Batch, Layout, Span
from sparktrain.data.columns.tensors import Sequences
from sparktrain.data.dataset import Key, Matrix, Rows, from_arrays, to_arrays
from sparktrain.data.indexing import ranges
from sparktrain.data.shards import checksums
from sparktrain.data.shards.file_array import FileArray
from sparktrain.data.shards.scratch import PLAIN, Cipher


class ShardWriter:
    """Takes blocks in any order. The shard serves their rows in the order of the blocks' keys.

    Each array is stored in parts. A part whose rows differ in length has its values, each row's offset into them and,
    if it is a bag, its keys. A batch's parts are its numbers, its codes beside its single ids, and its bags.
    """

    def __init__(self, folder: Path, cipher: Cipher = PLAIN) -> None:
        folder.mkdir()
        self._folder, self._cipher = folder, cipher
        self._nonces: dict[str, str] = {}
        self._streams: dict[str, Callable[[Any], Any]] = {}
        self._blocks: list[tuple[tuple[int, ...], int, int]] = []  # Key, first row in the files, rows.
        self._checksums: dict[tuple[int, ...], checksums.Checksums] = {}
        self._files: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._lengths: dict[str, int] = {}
        self._arrays: list[tuple[Key, Any]] = []  # Each array's key, with a sparse one's width or a batch's layout.
        self.rows = 0

    def add(self, key: tuple[int, ...], block: Rows) -> None:
        arrays = {key: array for key, array in to_arrays(block).items() if not key[0].endswith("_masks")}
        self._arrays = [(key, _form(array)) for key, array in arrays.items()]
        for index, array in enumerate(arrays.values()):
            for name, part in _parts(array).items():
                self._append_part(f"{index}.{name}", part)
        self._blocks.append((key, self.rows, len(block)))
        self._checksums[key] = checksums.of_block(block)
        self.rows += len(block)

    def _append_part(self, name: str, part: np.ndarray | Sequences | Bag) -> None:
        if not isinstance(part, np.ndarray):
            offsets = part.offsets.astype(np.int64) + self._lengths.get(f"{name}.values", 0)
            self._append(f"{name}.offsets", offsets[1:] if self.rows else offsets)
        if isinstance(part, Bag):
            self._append(f"{name}.keys", part.keys.astype(np.int32, copy=False))
        values = part.weights if isinstance(part, Bag) else part.values if isinstance(part, Sequences) else part
        self._append(f"{name}.values", values)

    def _append(self, name: str, array: np.ndarray) -> None:
        self._files[name] = array.dtype.str, array.shape[1:]
        self._lengths[name] = self._lengths.get(name, 0) + len(array)
        if name not in self._streams:
            nonce = self._cipher.new_nonce()
            self._nonces[name], self._streams[name] = nonce.hex(), self._cipher.stream(nonce)
        with open(self._folder / name, "ab") as file:
            file.write(self._streams[name](np.ascontiguousarray(array).ravel().view(np.uint8).data))

    def close(self, indexes: Mapping[str, np.ndarray] | None = None) -> None:
        """``indexes`` are further arrays, which the shard keeps beside its rows."""
        for name, array in (indexes or {}).items():
            self._append(name, array)
        blocks = np.array([entry[1:] for entry in sorted(self._blocks)], np.int64)
        (self._folder / "blocks").write_bytes(self._cipher.encrypt(blocks.tobytes()))
        files = {
            name: (dtype, (self._lengths[name], *shape), self._nonces[name])
            for name, (dtype, shape) in self._files.items()
        }
        self.checksums = checksums.joined((rows, self._checksums[key]) for key, _, rows in sorted(self._blocks))
        layout = {"arrays": self._arrays, "files": files, "checksums": self.checksums}
        (self._folder / "layout").write_bytes(self._cipher.encrypt(json.dumps(layout).encode()))


def _form(array: Any) -> Any:
    if isinstance(array, Batch):
        return {
            "spans": array.layout.spans,
            "is_sparse": array.layout.is_sparse,
            "keeps_codes": array.layout.keeps_codes,
        }
    return array.shape[1] if sparse.issparse(array) else None


def _parts(array: Any) -> dict[str, np.ndarray | Sequences | Bag]:
    if not isinstance(array, Batch):
        return {"whole": Bag.of_matrix(array) if sparse.issparse(array) else array}
    parts: dict[str, Any] = {
        f"bag{at}": bag for at, bag in enumerate([*array.bags, *array.ids]) if isinstance(bag, Bag)
    }
    codes = [
        *([] if array.codes is None else [array.codes]),
        *(ids[:, None] for ids in array.ids if not isinstance(ids, Bag)),
    ]
    if codes:
        largest = max(size for span in array.layout.spans for size in (*span.codes, span.ids))
        parts["codes"] = np.hstack(codes, dtype=np.int16 if largest <= 2**15 else np.int32, casting="unsafe")
    return parts | ({} if array.numbers is None else {"numbers": array.numbers})


def _batch(layout: Layout, parts: dict[str, Any]) -> Batch:
    whole = parts["codes"].astype(np.int64) if "codes" in parts else np.zeros((0, 0))
    codes = np.ascontiguousarray(whole[:, : len(layout.codes)]) if len(layout.codes) else None
    single, count = iter(whole.T[len(layout.codes) :]), len(layout.bags)
    others = [parts[f"bag{at}"] if f"bag{at}" in parts else next(single) for at in range(count + len(layout.ids))]
    return Batch(layout, parts.get("numbers"), codes, others[:count], others[count:])


class Shard:
    """The rows that a ``ShardWriter`` left in ``folder``."""

    def __init__(self, folder: Path, cipher: Cipher = PLAIN) -> None:
        layout = json.loads(cipher.decrypt((folder / "layout").read_bytes()))
        self.checksums = layout["checksums"]
        self._files = {
            name: FileArray(folder / name, dtype, shape, cipher, bytes.fromhex(nonce))
            for name, (dtype, shape, nonce) in layout["files"].items()
        }
        self._arrays = [
            (
                tuple(key),
                Layout([Span(*span) for span in form.pop("spans")], **form) if isinstance(form, dict) else form,
            )
            for key, form in layout["arrays"]
        ]
        self._parts = [name.removesuffix(".values") for name in self._files if name.endswith(".values")]
        firsts, counts = np.frombuffer(cipher.decrypt((folder / "blocks").read_bytes()), np.int64).reshape(-1, 2).T
        self._ends = np.cumsum(counts)
        self._shifts = firsts - (self._ends - counts)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    @property
    def dense_bytes(self) -> int | None:
        """The size of all rows as matrices; ``None`` if any part's rows differ in length."""
        if any(name.endswith(".offsets") for name in self._files):
            return None
        batches = {str(at): form.width for at, (_, form) in enumerate(self._arrays) if isinstance(form, Layout)}
        others = sum(array.nbytes for name, array in self._files.items() if name.partition(".")[0] not in batches)
        return others + 4 * sum(batches.values()) * len(self)

    @property
    def streamed_bytes(self) -> int:
        """The size of the files that are too large to be mapped, and are read a piece at a time."""
        return sum(array.nbytes for array in self._files.values() if array.is_streamed)

    def __getitem__(self, rows: np.ndarray) -> Rows:
        """A copy of the rows."""
        found: list[dict[str, Any]] = [{} for _ in self._arrays]
        for part, starts, lengths in self._runs(rows):
            values = self._files[f"{part}.values"].take(starts, lengths)
            taken: Any = values if lengths is None else Sequences.of(values, lengths)
            if keys := self._files.get(f"{part}.keys"):
                taken = Bag(taken.offsets, keys.take(starts, lengths), values)
            index, name = part.split(".")
            found[int(index)][name] = taken
        arrays: dict[Any, Matrix] = {}
        for (key, form), parts in zip(self._arrays, found, strict=True):
            if isinstance(form, Layout):
                arrays[key] = _batch(form, parts) if form.keeps_codes else _batch(form, parts).matrix()
            elif isinstance(whole := parts["whole"], Sequences):
                arrays[key], arrays[f"{key[0]}_masks", key[1]] = whole.padded()
            else:
                arrays[key] = whole.matrix(form) if isinstance(whole, Bag) else whole
        return from_arrays(arrays)

    def index(self, name: str) -> FileArray:
        return self._files[name]

    def prefetch(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Say that those runs of rows will soon be read."""
        starts, stops = starts[lengths > 0], (starts + lengths)[lengths > 0]
        first = self._ends.searchsorted(starts, "right")
        pieces = self._ends.searchsorted(stops) - first + 1  # A run is cut where a block ends.
        blocks = ranges(first, pieces)
        starts = np.maximum(starts.repeat(pieces), np.r_[0, self._ends][blocks]) + self._shifts[blocks]
        stops = np.minimum(stops.repeat(pieces), self._ends[blocks]) + self._shifts[blocks]
        for part in self._parts:
            offsets = self._files.get(f"{part}.offsets")
            begins, ends = (offsets.take(starts), offsets.take(stops)) if offsets else (starts, stops)
            for file in filter(None, (self._files[f"{part}.values"], self._files.get(f"{part}.keys"))):
                file.prefetch(begins, ends - begins)

    def _runs(self, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
        """Each part, with where the rows start in its files and, if that varies, how long they are."""
        rows = rows + self._shifts[np.searchsorted(self._ends, rows, side="right")]
        for part in self._parts:
            if (offsets := self._files.get(f"{part}.offsets")) is None:
                yield part, rows, None
            else:
                starts, stops = offsets.take(np.concatenate([rows, rows + 1])).reshape(2, -1)
                yield part, starts, stops - starts
