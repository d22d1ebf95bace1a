"""What a survey of the events tells of each item: how popular it is lately, and how it is described."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from scipy import sparse

from sparktrain.data.batch import Batch, Layout
from sparktrain.data.heads.events import Events
from sparktrain.data.heads.queries import numbers_of
from sparktrain.data.shards.shard import Shard
from sparktrain.models.change import Change
from sparktrain.serialization import storable

_ROWS_AT_ONCE, _CENTRAL_ITEMS = 2**18, 4096


@dataclass(frozen=True, eq=False)
class ItemSurvey:
    """Totals by item, and for each of the described ``items`` the moment and the description of its latest event."""

    lately: np.ndarray
    overall: np.ndarray
    items: np.ndarray
    moments: np.ndarray
    descriptions: sparse.csr_array

    @classmethod
    def of_shard(cls, head: Events, layout: Layout, worker: int, shards: Mapping[str, Shard]) -> ItemSurvey | None:
        def of_rows(start: int) -> ItemSurvey:
            rows = shard[np.arange(start, min(start + _ROWS_AT_ONCE, len(shard)))]
            batch, labels = Batch.of(rows.features, layout), np.asarray(rows.labels)
            items, weights = batch.ids[0], np.ones(len(rows)) if rows.weights is None else rows.weights
            totals = (np.bincount(items, own, layout.spans[0].ids) for own in (weights * head.recency(labels), weights))
            moments = numbers_of(labels)
            latest = _latest(items, moments) if len(layout.spans) > 1 else np.zeros(0, int)
            return cls(next(totals), next(totals), items[latest], moments[latest], descriptions_of(batch[latest]))

        shard = shards["train"]
        return reduce(cls.merge, map(of_rows, range(0, len(shard), _ROWS_AT_ONCE))) if len(shard) else None

    def merge(self, other: ItemSurvey) -> ItemSurvey:
        items, moments = np.r_[self.items, other.items], np.r_[self.moments, other.moments]
        latest, both = _latest(items, moments), sparse.csr_array(sparse.vstack([self.descriptions, other.descriptions]))
        totals = self.lately + other.lately, self.overall + other.overall
        return ItemSurvey(*totals, items[latest], moments[latest], both[latest])


def _latest(items: np.ndarray, moments: np.ndarray) -> np.ndarray:
    order = np.lexsort((moments, items))
    return order[np.diff(items[order], append=-1) != 0]


def descriptions_of(batch: Batch) -> sparse.csr_array:
    """The features after the item's own."""
    return sparse.csr_array(batch.matrix()[:, batch.layout.spans[0].ids :], dtype=np.float32)


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Catalogue:
    """Each has a row for every row of the items' table.

    Attributes:
        lately, overall: The weight of the item's recent events, and of all.
        descriptions: Its features, in a column for each row of the descriptions' table.
        places: That column for each encoded feature. A warm start's new features get further columns.
    """

    lately: np.ndarray
    overall: np.ndarray
    descriptions: sparse.csr_array
    places: np.ndarray

    @classmethod
    def of(cls, survey: ItemSurvey, earlier: Catalogue | None = None, change: Change | None = None) -> Catalogue:
        """After a warm start, the popularity is that of its own events. An item without any keeps its description."""
        items, width = len(survey.overall), survey.descriptions.shape[1]
        places = np.arange(width)
        if earlier and change:
            origins = change.feature_origins[items:] - len(earlier.overall)
            places = np.cumsum(origins < 0) - 1 + len(earlier.places)
            places[origins >= 0] = earlier.places[origins[origins >= 0]]
        new = sparse.coo_array(survey.descriptions)
        entries = [(new.data, survey.items[new.row], places[new.col])]
        if earlier:
            old = sparse.coo_array(earlier.descriptions)
            kept = ~np.isin(old.row, survey.items)
            entries.append((old.data[kept], old.row[kept], old.col[kept]))
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        return cls(
            lately=survey.lately.astype(np.float32),
            overall=survey.overall.astype(np.float32),
            descriptions=sparse.csr_array((values, (rows, columns)), (items, width)),
            places=places,
        )

    @cached_property
    def central(self) -> tuple[np.ndarray, np.ndarray]:
        """The most popular items, and their shares of those items' events."""
        items = 1 + np.argsort(-self.overall[1:], kind="stable")[:_CENTRAL_ITEMS]
        return items, self.overall[items] / np.float32(self.overall[items].sum(dtype=float) or 1)

    def placed(self, descriptions: sparse.csr_array) -> sparse.csr_array:
        """Move encoded features to the columns of their rows."""
        parts = descriptions.data, self.places[descriptions.indices], descriptions.indptr
        return sparse.csr_array(parts, shape=descriptions.shape)
