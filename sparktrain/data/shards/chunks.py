"""From a partition's batches to chunks for the workers, and from a worker's chunks to its shard."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.data.dataset import Rows
from sparktrain.data.encoding.encoder import Block, Encoder, Summary
from sparktrain.data.encoding.preprocessing import PACKED, ROWS_IN_A_CALL
from sparktrain.data.heads.queries import queries_of
from sparktrain.data.shards.checksums import Checksums
from sparktrain.data.shards.hold_out import Findings, HoldOut, Keys
from sparktrain.data.shards.queries import QueryIndexer
from sparktrain.data.shards.scratch import Cipher
from sparktrain.data.shards.shard import Shard, ShardWriter
from sparktrain.data.shards.splitting import Dealer
from sparktrain.errors import DataError, Message

SPLITS = ("train", "validation")
# Each chunk and each column of a batch has a fixed cost. So the megabytes in a batch rise with the workers and columns.
_SIZES_BY_WORKERS, _SIZES_BY_COLUMNS = ((4, 32), (4, 32)), ((8, 32, 2000), (4, 16, 120))


class Chunk(NamedTuple):
    """Rows for one shard. Sorting by ``key`` restores their order, however they are delivered."""

    shard: int
    split: str
    key: tuple[int, int, int]
    block: Block
    keys: Keys  # For a hold-out, those of the rows' keys that the block cannot give again.


class Contents(NamedTuple):
    """What one worker's shards hold, by split. ``rows`` has a count for each class, or just one."""

    rows: dict[str, np.ndarray]
    checksums: dict[str, Checksums]
    sums: np.ndarray | float = 0.0  # Of the training rows' features.
    places: int = 0  # In the training rows' first input whose rows differ in length.


@dataclass(frozen=True, kw_only=True)
class Chunker:
    encoder: Encoder
    workers: int | None  # None keeps each partition as one shard.
    seed: int
    split: str = "train"
    hold_out: HoldOut | None = None

    @property
    def columns(self) -> list[str]:
        named = [self.hold_out.by.column] if self.hold_out and self.hold_out.by else []
        return list(dict.fromkeys([*self.encoder.columns, *named]))

    def chunks(self, batches: Iterable[pa.RecordBatch], partition: int) -> Iterator[tuple[Chunk, Findings]]:
        """Each chunk, with what has been found so far in the training table's partition."""
        workers = self.workers or 1
        dealer, found = Dealer(workers, seed=self.seed, partition=partition), Findings()
        size = int(
            2**20 * max(np.interp(workers, *_SIZES_BY_WORKERS), np.interp(len(self.columns), *_SIZES_BY_COLUMNS))
        )
        for number, batch in enumerate(_regrouped(batches, size)):
            try:
                block = self.encoder.read(batch)
            except DataError as error:
                raise _in_split(self.split, error) from None
            keys, found = self.hold_out.read(self.encoder, batch, block, found) if self.hold_out else ({}, found)
            if self.split == "train":
                found = found.summarizing(_training_summary(self.encoder, self.hold_out, block, keys), self.encoder)
            queries = None if self.encoder.query is None else queries_of(block.labels[0])
            for worker, chosen in dealer.deal(len(block), queries):
                shard = partition if self.workers is None else worker
                own = {key: values[chosen] for key, values in keys.items()}
                yield Chunk(shard, self.split, (partition, number, worker), block.take(chosen), own), found


def scan(encoder: Encoder, hold_out: HoldOut | None, chunks: Iterable[Chunk]) -> Findings:
    """Summarize the training rows under another hold-out, and tally its key unless it is settled."""
    found = Findings()
    for chunk in chunks:
        found = hold_out.tallied(encoder, chunk.block, chunk.keys, found) if hold_out else found
        found = found.summarizing(_training_summary(encoder, hold_out, chunk.block, chunk.keys), encoder)
    return found


def _training_summary(encoder: Encoder, hold_out: HoldOut | None, block: Block, keys: Keys) -> Summary | None:
    if hold_out and hold_out.edges is None:
        return None
    rows = block.take(np.flatnonzero(~hold_out.holds(block, keys))) if hold_out else block
    return encoder.summarize(rows) if len(rows) else None


def write_shards(
    folder: Path, encoder: Encoder, hold_out: HoldOut | None, chunks: Iterable[Chunk], cipher: Cipher
) -> Contents:
    """Encode one worker's chunks into a new folder."""
    folder.mkdir()
    writers = {split: ShardWriter(folder / split, cipher) for split in SPLITS}
    counts = {split: encoder.count_by_class() for split in SPLITS}
    indexers = {split: QueryIndexer(encoder.labels[0]) for split in SPLITS}
    sums: np.ndarray | float = 0.0
    places = 0
    for split, key, block in _pieces(encoder, _split(hold_out, chunks)):
        try:
            encoded = encoder.encode(block, for_training=split == "train", for_shard=True)
        except DataError as error:
            raise _in_split(split, error) from None
        writers[split].add(key, encoded)
        if encoder.query is not None:
            indexers[split].add(key, encoded)
        counts[split] += encoder.count_by_class(encoded)
        sums += encoder.sums(encoded) if split == "train" else 0.0
        places += _places(encoded) if split == "train" else 0
    for split, writer in writers.items():
        writer.close(indexers[split].index())
    if hold_out and hold_out.by and np.isin(indexers["validation"].hashes, indexers["train"].hashes).any():
        raise DataError(
            f"Splitting by {hold_out.by.column!r} would hold out only a part of some queries in {encoder.query!r}. "
            "Split by a column that has one value in each query, or pass a fraction."
        )
    return Contents(counts, {split: writer.checksums for split, writer in writers.items()}, sums, places)


def _places(rows: Rows) -> int:
    masks = getattr(rows, "features_masks", {})
    return next((len(mask.values) for name, mask in masks.items() if name != PACKED), 0)


def _split(hold_out: HoldOut | None, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """The chunks, with the held-out rows in chunks of their own."""
    for chunk in chunks:
        if hold_out is None:
            yield chunk
            continue
        is_held = hold_out.holds(chunk.block, chunk.keys)
        for split, mask in zip(SPLITS, (~is_held, is_held | hold_out.scores_training_rows), strict=True):
            if mask.any():
                yield chunk._replace(split=split, block=chunk.block.take(np.flatnonzero(mask)))


def _pieces(encoder: Encoder, chunks: Iterable[Chunk]) -> Iterator[tuple[str, tuple[int, ...], Block]]:
    """Cut the chunks into pieces of few rows for a user's function, which may make a whole image of a short path."""
    for _, split, key, block, _ in chunks:
        if not encoder.preprocessed:
            yield split, key, block
            continue
        for start in range(0, len(block), ROWS_IN_A_CALL):
            yield split, (*key, start), block.take(np.arange(start, min(start + ROWS_IN_A_CALL, len(block))))


def open_shards(folder: Path, cipher: Cipher) -> dict[str, Shard]:
    return {split: Shard(folder / split, cipher) for split in SPLITS}


def _in_split(split: str, error: DataError) -> DataError:
    return error if split == "train" else DataError(Message("In the validation rows: ", *error.args))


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
                yield arrow.joined(waiting)
                waiting, held = [], 0
    if waiting:
        yield arrow.joined(waiting)
