"""The metrics of a ranker, as totals over whole queries."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparktrain.serialization import storable

TOP = 10


@dataclass(frozen=True, eq=False)
class Lists:
    """The rows of some queries, one query after another."""

    starts: np.ndarray
    gains: np.ndarray

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.gains))

    @cached_property
    def can_be_ranked(self) -> np.ndarray:
        """Whether a query's rows differ in relevance. Any order of the others is as good as the next."""
        return np.minimum.reduceat(self.gains, self.starts) < np.maximum.reduceat(self.gains, self.starts)

    def sums(self, of_rows: np.ndarray) -> np.ndarray:
        return np.add.reduceat(of_rows, self.starts)

    def for_rows(self, of_queries: np.ndarray) -> np.ndarray:
        return np.repeat(of_queries, self.lengths)

    def dcg(self, scores: np.ndarray) -> np.ndarray:
        """Each query's discounted gain in its top places. Rows that tie share their places."""
        firsts = self.for_rows(self.starts)
        order, places = np.lexsort((-scores, firsts)), np.arange(len(scores)) - firsts
        ties = np.cumsum((places == 0) | (np.diff(scores[order], prepend=0) != 0)) - 1
        discounts = np.where(places < TOP, 1 / np.log2(places + 2), 0)
        return self.sums(self.gains[order] * (np.bincount(ties, discounts) / np.bincount(ties))[ties])


@storable
@dataclass(frozen=True)
class ListTotals:
    """Weighted sums over the queries that can be ranked."""

    queries: int
    weight: float
    loss: float
    ndcg: float

    @classmethod
    def of(cls, lists: Lists, scores: np.ndarray, losses: np.ndarray, weights: np.ndarray) -> ListTotals:
        kept = lists.can_be_ranked
        weights, ndcgs = weights[kept].astype(np.float64), lists.dcg(scores)[kept] / lists.dcg(lists.gains)[kept]
        return cls(len(weights), float(weights.sum()), float(weights @ losses[kept]), float(weights @ ndcgs))

    def merge(self, other: ListTotals) -> ListTotals:
        return ListTotals(**{name: total + vars(other)[name] for name, total in vars(self).items()})

    def metrics(self) -> dict[str, float]:
        ndcg = self.ndcg / self.weight if self.weight else math.nan
        return {"loss": self.loss / (self.weight or 1), "ndcg": ndcg, "queries": self.queries}
