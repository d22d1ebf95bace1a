"""The items that may be recommended, with their vectors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.columns.ids import IdColumn
from sparktrain.data.sql_types.collations import keys_of
from sparktrain.data.vocabulary import UNKNOWN
from sparktrain.errors import DataError
from sparktrain.inference.predictor import Predictor
from sparktrain.models.history.catalogue import descriptions_of
from sparktrain.models.history.network import HistoryNetwork


@dataclass(frozen=True, eq=False)
class Shelf:
    """Its places are those of the known items' rising ``rows``, and then those of the ``new`` ones.

    Attributes:
        rows: ``None`` stands for all the known items.
        new: Ids that training lacked, whose vectors come from their descriptions.
        shares: Each item's share of the popularity.
    """

    column: IdColumn
    vectors: np.ndarray  # The bias comes last.
    shares: np.ndarray
    rows: np.ndarray | None = None
    new: pa.Array | None = None

    @classmethod
    def of(cls, predictor: Predictor, column: IdColumn, items: pa.Table | None = None) -> Shelf:
        """A table of ``items`` limits the shelf. If it has the describing columns too, its unknown items are added."""
        network, known = predictor.network(), column.vocabulary
        assert known is not None
        if isinstance(network, HistoryNetwork):
            vectors, popularity = network.item_vectors, network.catalogue.lately
        else:
            vectors, popularity = network.named_parameters[column.table], known.popularity
        shares = popularity / np.float32(popularity.sum(dtype=float))
        if items is None:
            return cls(column, vectors[1:], shares[1:])
        ids = column.checked(items[column.column].combine_chunks())
        found = column.rows_of(ids)
        rows, unknown = np.unique(found[found != UNKNOWN]), np.flatnonzero(found == UNKNOWN)
        unknown = unknown[np.unique(ids.indices.to_numpy()[unknown], return_index=True)[1]]
        unknown = unknown[np.asarray(ids.dictionary_decode().take(unknown).is_valid(), bool)]
        if not (isinstance(network, HistoryNetwork) and len(unknown) and predictor.encoder.features[1:]):
            return cls(column, vectors[rows], shares[rows], rows)
        if lacking := [name for name in predictor.encoder.feature_columns if name not in items.column_names]:
            raise DataError(
                f"items has {len(unknown):,} that training lacked, but not the column {lacking[0]!r}, which describes "
                "them. Add the describing columns, or leave those items out."
            )
        batch: Any = predictor.encoder.encode_inputs(items.take(unknown).combine_chunks().to_batches()[0])
        added = network.described(np.full(len(unknown), UNKNOWN), network.catalogue.placed(descriptions_of(batch)))
        new = items[column.column].combine_chunks().take(unknown)
        return cls(column, np.vstack([vectors[rows], added]), np.pad(shares[rows], (0, len(new))), rows, new)

    def __len__(self) -> int:
        return len(self.vectors)

    def places_of(self, ids: pa.Array) -> np.ndarray:
        """Each id's place, or -1."""
        rows = self.column.rows_of(read := self.column.checked(ids)).astype(np.int64)
        if self.rows is None:
            return rows - 1
        places = np.searchsorted(self.rows, rows)
        places = np.where(np.r_[self.rows, -1][places] == rows, places, -1)
        if self.new is not None:
            new = self.column.checked(self.new).dictionary_decode()
            given = self.column.named_reader.converted(read.dictionary_decode(), new.type)
            among = pc.index_in(*(keys_of(own, self.column.collation) for own in (given, new))).fill_null(-1).to_numpy()
            places = np.where(among >= 0, len(self.rows) + among, places)
        return places

    def ids_at(self, places: np.ndarray) -> pa.Array:
        if self.rows is None:
            return self.column.ids_of(places + 1)
        is_new = places >= len(self.rows)
        known = self.column.ids_of(self.rows[places[~is_new]])
        if self.new is None:
            return known
        both = pa.concat_arrays([known, self.new.take(places[is_new] - len(self.rows)).cast(known.type)])
        return both.take(np.argsort(np.argsort(is_new, kind="stable")))
