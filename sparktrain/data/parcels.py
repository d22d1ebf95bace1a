"""From a partition's batches to parcels for the workers, and from a worker's parcels to its shard."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparktrain.data.checksums import Checksums
from sparktrain.data.encoder import Block, Encoder, Summary
from sparktrain.data.shard import Shard, ShardWriter
from sparktrain.data.splitting import Dealer, HoldOut
from sparktrain.errors import DataError

SPLITS = ("train", "validation")
_BYTES_FOR_EACH_WORKER = 2**20
_MOST_BYTES_AT_ONCE = 32 * 2**20


class Parcel(NamedTuple):
    """Rows for one shard. Sorting by ``key`` restores their order, however they are delivered."""

    shard: int
    split: str
    key: tuple[int, int, int]
    block: Block


class Contents(NamedTuple):
    """What one worker's shards hold, by split. ``rows`` has a count for each class, or just one."""

    rows: dict[str, np.ndarray]
    checksums: dict[str, Checksums]


@dataclass(frozen=True, kw_only=True)
class Packer:
    encoder: Encoder
    workers: int | None  # None keeps each partition as one shard.
    seed: int
    split: str = "train"
    held_out: float = 0.0

    def parcels(self, batches: Iterable[pa.RecordBatch], partition: int) -> Iterator[tuple[Parcel, Summary | None]]:
        """The parcels. The summaries beside them together cover each training row once."""
        workers = self.workers or 1
        dealers = {split: Dealer(workers, seed=self.seed, partition=partition) for split in SPLITS}
        hold_out = HoldOut(self.held_out, seed=self.seed, partition=partition)
        size = min(max(workers, 4) * _BYTES_FOR_EACH_WORKER, _MOST_BYTES_AT_ONCE)
        for number, batch in enumerate(_regrouped(batches, size)):
            try:
                block = self.encoder.read(batch)
            except DataError as error:
                raise _in_split(self.split, error) from None
            splits = {self.split: block}
            if self.held_out:
                held = hold_out.pick(None if self.encoder.class_labels is None else block.labels[0], len(block))
                splits = {"train": block.take(np.flatnonzero(~held)), "validation": block.take(np.flatnonzero(held))}
            for split, rows in splits.items():
                summary = self.encoder.summarize(rows) if split == "train" and len(rows) else None
                for worker, chosen in dealers[split].deal(len(rows)):
                    shard = partition if self.workers is None else worker
                    yield Parcel(shard, split, (partition, number, worker), rows.take(chosen)), summary
                    summary = None


def joined_summary(encoder: Encoder, one: Summary | None, other: Summary | None) -> Summary | None:
    return encoder.merge(one, other) if one and other else one or other


def write_shards(folder: Path, encoder: Encoder, parcels: Iterable[Parcel]) -> Contents:
    """Encode one worker's parcels into a new folder."""
    folder.mkdir()
    writers = {split: ShardWriter(folder / split) for split in SPLITS}
    counts = {split: encoder.count_by_class() for split in SPLITS}
    for _, split, key, block in parcels:
        try:
            encoded = encoder.encode(block, for_training=split == "train")
        except DataError as error:
            raise _in_split(split, error) from None
        writers[split].add(key, encoded)
        counts[split] += encoder.count_by_class(encoded)
    for writer in writers.values():
        writer.close()
    return Contents(counts, {split: writer.checksums for split, writer in writers.items()})


def open_shards(folder: Path) -> dict[str, Shard]:
    return {split: Shard(folder / split) for split in SPLITS}


def _in_split(split: str, error: DataError) -> DataError:
    return error if split == "train" else DataError(f"In the validation rows: {error}")


def _regrouped(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """The same rows, in batches of about ``size`` bytes."""
    waiting: list[pa.RecordBatch] = []
    held = 0.0
    for batch in batches:
        row_size = max(batch.nbytes / batch.num_rows, 16)
        step = max(int(size / row_size), 1)
        for start in range(0, batch.num_rows, step):
            waiting.append(batch.slice(start, step))
            held += waiting[-1].num_rows * row_size
            if held >= size / 2:
                yield _joined(waiting)
                waiting, held = [], 0
    if waiting:
        yield _joined(waiting)


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.Table.from_batches(batches).combine_chunks().to_batches()[0]
