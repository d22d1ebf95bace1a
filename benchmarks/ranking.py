"""TabularRanker as it comes beside LightGBM's LambdaRank, by the NDCG of each test query's top ten."""

from __future__ import annotations

import argparse
from itertools import product
from statistics import fmean

import lightgbm
import numpy as np
import pandas as pd
import tree_peers
from common import DATA, on_each_core, report
from scipy import sparse
from sklearn.metrics import ndcg_score

import sparktrain as st

CANDIDATES = 100


def lambdarank() -> tuple[pd.DataFrame, pd.DataFrame]:
    rows = pd.read_parquet(DATA / "ranking/lambdarank.parquet").rename(columns={"relevance": "label"})
    is_test = rows.pop("test")
    return rows[~is_test], rows[is_test]


def candidates(events: pd.DataFrame, start: pd.Timestamp, end: pd.Timestamp) -> pd.DataFrame:
    """For each customer who buys in the period, the new items that earlier purchases suggest, and which were bought."""
    past, later = events[events.time < start], events[(events.time >= start) & (events.time < end)]
    shape, age = (events.user.max() + 1, events.item.max() + 1), (start - past.time).dt.total_seconds() / 86_400

    def matrix(rows: pd.DataFrame, weights: object = 1.0) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(rows)) * np.asarray(weights), (rows.user, rows.item)), shape)

    bought, lately, users = matrix(past), matrix(past, 0.5 ** (age / 30)), np.intersect1d(past.user, later.user)
    inverse = np.linalg.inv((bought.T @ bought).toarray() + 300 * np.eye(shape[1]))  # EASE's weights come from it.
    weights = np.eye(shape[1]) - inverse / np.diag(inverse)
    ease, recent_ease, known = bought[users] @ weights, lately[users] @ weights, bought[users].toarray()
    sales = {f"sales_{days}": matrix(past[age < days]).sum(axis=0) / (age < days).sum() for days in (7, 21, 90, 999)}
    blend = np.where(known, -np.inf, ease + 30 * sales["sales_21"])
    rows, items = np.repeat(np.arange(len(users)), CANDIDATES), np.argsort(-blend)[:, :CANDIDATES].ravel()
    return pd.DataFrame(
        {
            "query": [f"{start:%F} {user}" for user in users[rows]],
            "ease": ease[rows, items],
            "recent_ease": recent_ease[rows, items],
            **{name: shares[items] for name, shares in sales.items()},
            "item_age": age.groupby(past.item).max().reindex(items).to_numpy(),
            "user_items": known.sum(axis=1)[rows],
            "user_idle": age.groupby(past.user).min().reindex(users[rows]).to_numpy(),
            "label": matrix(later)[users].toarray()[rows, items],
        }
    )


def online_retail() -> tuple[pd.DataFrame, pd.DataFrame]:
    """The last four weeks are the test, and the two such periods before them train."""
    table = pd.read_parquet(DATA / "ratings/online_retail.parquet")
    ids = {"user": pd.factorize(table.CustomerID)[0], "item": pd.factorize(table.StockCode)[0]}
    events = pd.DataFrame({**ids, "time": table.InvoiceDate})
    edges = pd.date_range(end=events.time.max().ceil("D"), periods=4, freq="28D")
    *earlier, last = map(candidates, [events] * 3, edges, edges[1:])
    return pd.concat(earlier, ignore_index=True), last


TABLES = {"lambdarank": lambdarank, "online_retail": online_retail}


def ndcg(rows: pd.DataFrame, scores: np.ndarray) -> float:
    queries = (own for _, own in rows.assign(score=scores).groupby("query") if own.label.nunique() > 1)
    return fmean(ndcg_score([2**own.label - 1], [own.score], k=10) for own in queries)


def peers_ndcg(train: pd.DataFrame, test: pd.DataFrame, leaves: int, seed: int) -> float:
    def parts(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series, np.ndarray]:
        rows = rows.sort_values("query", kind="stable")
        return rows.drop(columns=["query", "label"]), rows.label, rows.groupby("query").size().to_numpy()

    queries = train["query"].unique()
    is_held = train["query"].isin(queries[tree_peers.held_out(len(queries), seed)])
    (x, y, sizes), (held_x, held_y, held_sizes) = parts(train[~is_held]), parts(train[is_held])
    settings = {**tree_peers.TUNED, "subsample_freq": 1, "n_estimators": tree_peers.MOST_TREES, "num_leaves": leaves}
    model = lightgbm.LGBMRanker(**settings, random_state=seed, n_jobs=1, verbose=-1)
    watched = {"eval_X": held_x, "eval_y": held_y, "eval_group": [held_sizes], "eval_at": [10]}
    model.fit(x, y, group=sizes, **watched, callbacks=[lightgbm.early_stopping(tree_peers.PATIENCE, verbose=False)])
    return ndcg(test, model.predict(test[list(x)]))


def scores(run: tuple[str, int]) -> dict[str, float]:
    (train, test), seed = TABLES[run[0]](), run[1]
    wrapper = st.ParallelWrapper(num_workers=2, threads_per_worker=1, seed=seed, progress=False)
    ours = ndcg(test, wrapper.fit(st.TabularRanker(), train, query="query").predict(test))
    peers = {f"lightgbm {leaves}": peers_ndcg(train, test, leaves, seed) for leaves in tree_peers.LEAVES}
    return {"ours": ours, **peers, "as given": ndcg(test, -np.arange(len(test)))}


def main(seeds: int) -> None:
    runs = list(product(TABLES, range(seeds)))
    table = pd.DataFrame(on_each_core(scores, runs), [name for name, _ in runs]).groupby(level=0).mean()
    print(table.to_string(float_format="{:.4f}".format))
    ratios = table.ours / table.filter(like="lightgbm").max(axis=1)
    report({f"on {name}, the better LightGBM's NDCG ({ratio:.3f})": ratio >= 1 for name, ratio in ratios.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
