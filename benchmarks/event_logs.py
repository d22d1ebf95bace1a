"""The public logs of events as tasks, the peers that need no Spark, and an NDCG that owes nothing to sparktrain."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import DATA
from scipy import sparse

Scorer = Callable[[np.ndarray], np.ndarray]  # From users to a row of scores for each, by item.
TASKS = ("retail", "retail, new users", "retail by time", "beauty")


class Task(NamedTuple):
    """Users and items are numbered from 0."""

    train: pd.DataFrame
    history: pd.DataFrame
    test: pd.DataFrame
    order: str | None
    shape: tuple[int, int]

    def matrix(self, events: pd.DataFrame) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(events), np.float32), (events.user, events.item)), self.shape)


def task(name: str, *, for_choosing: bool = False) -> Task:
    """A task ``for_choosing`` splits the training rows as the real one splits them all."""
    if name == "beauty":
        rows = pd.read_parquet(DATA / "ratings/beauty_sequences.parquet").rename(columns={"position": "time"})
    else:
        rows = pd.read_parquet(DATA / "ratings/online_retail.parquet")
        rows = rows.rename(columns={"CustomerID": "user", "StockCode": "item", "InvoiceDate": "time"})
    rows = rows.assign(**{column: pd.factorize(rows[column])[0].astype("int32") for column in ("user", "item")})
    shape, random = (rows.user.max() + 1, rows.item.max() + 1), np.random.default_rng(0)

    def split(events: pd.DataFrame, is_first: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
        if name == "retail by time":
            is_test = events.time > events.time.quantile(0.8)
        elif name == "beauty":
            is_test = events.time == events.groupby("user").time.transform("max")
        else:
            is_test = events.test if is_first else random.random(len(events)) < 0.2
        return events[~is_test], events[is_test]

    history, test = split(rows, True)
    history, test = split(history, False) if for_choosing else (history, test)
    train, order = history, "time" if name in ("retail by time", "beauty") else None
    if name == "retail, new users":
        is_new = random.random(shape[0]) < 0.1
        train, test = history[~is_new[history.user]], test[is_new[test.user]]
    return Task(train, history, test, order, shape)


def ndcg(task: Task, scorer: Scorer) -> float:
    """The mean over the test's users. Their own history is left out, and every item of the test counts."""
    users, known, wanted = np.unique(task.test.user), task.matrix(task.history), task.matrix(task.test)
    discounts, total = 1 / np.log2(np.arange(2, 12)), 0.0
    for block in np.array_split(users, len(users) // 500 + 1):
        scores = np.where(known[block].toarray() > 0, -np.inf, scorer(block))
        top = np.argpartition(-scores, 10)[:, :10]
        top = np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1)), 1)
        hits = wanted[block].toarray() > 0
        total += (np.take_along_axis(hits, top, 1) @ discounts / discounts.cumsum()[hits.sum(1).clip(max=10) - 1]).sum()
    return total / len(users)


def popularity(task: Task, days: float = np.inf) -> Scorer:
    events = task.train
    events = events[events.time > events.time.max() - pd.Timedelta(days=days)] if days < np.inf else events
    counts = np.bincount(events.item, minlength=task.shape[1])
    return lambda users: np.tile(counts, (len(users), 1))


def with_popular(task: Task, scorer: Scorer) -> Scorer:
    """A user with no history gets the best sellers, which are those of the last three weeks where there are dates."""
    is_known = np.isin(np.arange(task.shape[0]), task.history.user)
    popular = popularity(task, 21 if task.order else np.inf)
    return lambda users: np.where(is_known[users, None], scorer(users), popular(users))


def ease(task: Task, penalty: float) -> Scorer:
    """Steck's closed form."""
    bought, history = task.matrix(task.train), task.matrix(task.history)
    inverse = np.linalg.inv((bought.T @ bought).toarray() + penalty * np.eye(task.shape[1], dtype=np.float32))
    weights = np.eye(task.shape[1], dtype=np.float32) - inverse / np.diag(inverse)
    return with_popular(task, lambda users: history[users] @ weights)
