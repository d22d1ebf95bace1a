"""HistoryRecommender as it comes, beside EASE, MLlib's implicit ALS and recent popularity, and at a million items."""

from __future__ import annotations

import argparse
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import event_logs as logs
import numpy as np
import pandas as pd
from common import MB, peak_memory, race, report, start_spark
from recommending import BLOCKS, frame

import sparktrain as st

COLUMNS: dict[str, Any] = {"features": ["user", "item"], "label": None}
PENALTIES, SASREC = (30, 100, 300, 1000), 0.0327
OF_ALS = ((64, 3, 0.1), (128, 3, 0.1))  # Rank, alpha and penalty. The second is the best in recommending.py.


def fitted_on_threads(task: logs.Task, workers: int = 2) -> st.FittedModel:
    wrapper = st.ParallelWrapper(num_workers=workers, threads_per_worker=1, progress=False)
    return wrapper.fit(st.HistoryRecommender(), task.train, **COLUMNS, order=task.order)


def our_ndcg(task: logs.Task, fitted: st.FittedModel) -> float:
    return fitted.evaluate_ranking(task.test, history=task.history, exclude=task.history)["ndcg"]


def by_vectors(task: logs.Task, fitted: st.FittedModel) -> logs.Scorer:
    """Score by the exported vectors, as a nearest-neighbour index would."""

    def matrix(table: Any, rows: int, bias: float) -> np.ndarray:
        vectors = np.zeros((rows, fitted.config["rank"] + 1), np.float32)
        vectors[:, -1] = bias
        vectors[table["id"].to_numpy()] = np.stack(table["vector"].to_numpy())
        return vectors

    users = matrix(fitted.embeddings("user", history=task.history), task.shape[0], 1)
    items = matrix(fitted.embeddings("item"), task.shape[1], -1e9)
    return logs.with_popular(task, lambda block: users[block] @ items.T)


def als(train: Any, rank: int, alpha: float, penalty: float) -> Any:
    from pyspark.ml.recommendation import ALS

    settings = {"implicitPrefs": True, "rank": rank, "alpha": alpha, "regParam": penalty, **BLOCKS}
    return ALS(**settings).fit(train.selectExpr("user", "item", "1.0 rating"))


def als_ndcg(task: logs.Task, model: Any) -> float:
    users, items = (
        pd.DataFrame.from_dict(dict(factors.collect()), "index").reindex(range(rows), fill_value=0).to_numpy()
        for factors, rows in zip((model.userFactors, model.itemFactors), task.shape, strict=True)
    )
    return logs.ndcg(task, logs.with_popular(task, lambda block: users[block] @ items.T))


def best_ease(task: logs.Task) -> float:
    return max(logs.ndcg(task, logs.ease(task, penalty)) for penalty in PENALTIES)


def quality() -> dict[str, bool]:
    retail, new, beauty = map(logs.task, ("retail", "retail, new users", "beauty"))
    fitted, ease, of_new = fitted_on_threads(retail), best_ease(retail), best_ease(new)
    ours, checked = our_ndcg(retail, fitted), logs.ndcg(retail, by_vectors(retail, fitted))
    many, unseen = our_ndcg(retail, fitted_on_threads(retail, 32)), our_ndcg(new, fitted_on_threads(new))
    next_item = our_ndcg(beauty, fitted_on_threads(beauty))
    return {
        f"online_retail has EASE's NDCG ({ours:.4f}, {ease:.4f})": ours >= ease,
        f"the exported vectors and another calculation give the same ({checked:.4f})": abs(checked - ours) < 5e-4,
        f"32 workers are within 3% of two ({many:.4f})": many >= 0.97 * ours,
        f"users kept out of the fit have 0.97 of EASE's ({unseen:.4f}, {of_new:.4f})": unseen >= 0.97 * of_new,
        f"the next item in beauty_sequences has 0.030 ({next_item:.4f}; SASRec's is {SASREC})": next_item >= 0.03,
    }


def against_als(spark: Any, folder: Path) -> dict[str, bool]:
    """Ours gets the fewest epochs that reach the NDCG of ALS at its best."""
    master, model = st.ParameterAveragingTrainingMaster(progress=False), st.HistoryRecommender()
    later = logs.task("retail by time")
    train = frame(spark, later.train, folder / "dated")
    ours = our_ndcg(later, master.fit(model, train, **COLUMNS, order="time"))
    peers = {"EASE": best_ease(later), "recent popularity": logs.ndcg(later, logs.popularity(later, 21))}
    peers["ALS"] = max(als_ndcg(later, als(train, *setting)) for setting in ((16, 3, 0.1), OF_ALS[0]))
    retail = logs.task("retail")
    train = frame(spark, retail.train[["user", "item"]], folder / "pairs")
    seconds, models = race({str(setting): partial(als, train, *setting) for setting in OF_ALS}, repeats=1)
    scores = {setting: als_ndcg(retail, own) for setting, own in models.items()}
    best = max(scores, key=scores.__getitem__)
    for epochs in (1, 2, 3, 5, "auto"):
        times, found = race({f"{epochs} epochs": partial(master.fit, model, train, **COLUMNS, epochs=epochs)}, 1)
        if (reached := our_ndcg(retail, *found.values())) >= scores[best]:
            break
    speed, ratio = seconds[best] / sum(times.values()), ours / max(peers.values())
    print(f"ALS: {scores}. By time: {peers}.")
    return {
        f"split by time, it has 1.1 times the best peer's NDCG ({ours:.4f}, {ratio:.2f})": ratio >= 1.1,
        f"it reaches ALS's NDCG 3 times sooner ({reached:.4f}, {speed:.1f})": reached >= scores[best] and speed >= 3,
    }


def made_up(spark: Any, events: int, items: int) -> Any:
    """Each user has 15 events, most of them among the hundred items of one taste."""
    taste = f"pmod(xxhash64(id div 15), {items // 100}) * 100 + int(pow(rand(1), 1.5) * 100)"
    item = f"int(if(rand(2) < 0.8, {taste}, pow(rand(3), 4) * {items})) item"
    return spark.range(events, numPartitions=8).selectExpr("id div 15 user", item, "id % 15 step")


def at_scale(spark: Any, folder: Path) -> dict[str, bool]:
    master, targets = st.ParameterAveragingTrainingMaster(progress=False), {}
    for events, items in ((3_000_000, 100_000), (30_000_000, 1_000_000)):
        made_up(spark, events, items).write.parquet(path := str(folder / str(items)))
        start = time.perf_counter()
        with peak_memory() as peaks:
            fitted = master.fit(st.HistoryRecommender(), spark.read.parquet(path), **COLUMNS, order="step")
        seconds, sizes = time.perf_counter() - start, {role: size // MB for role, size in peaks.items()}
        history = [50_003, 50_014, 50_015, 50_009, 50_026]  # Of a taste that is not among the best sellers.
        visit = partial(fitted.recommend, history=history, exclude=history)
        latency = min(timeit.repeat(visit, number=20, repeat=5)) / 20
        is_right = (visit().item // 100 == 500).mean() > 0.7
        print(f"{items:,} items: {seconds:.0f} s, rank {fitted.config['rank']}, {sizes} MB", flush=True)
        targets[f"with {items:,} items, a visitor gets their taste's items, in {1000 * latency:.1f} ms"] = is_right
    return targets


def main(only: list[str]) -> None:
    targets = quality() if "quality" in only else {}
    with tempfile.TemporaryDirectory() as folder:
        for part in (part for part in (against_als, at_scale) if part.__name__ in only):
            targets |= part(start_spark(), Path(folder))
    report(targets)


if __name__ == "__main__":
    parser, parts = argparse.ArgumentParser(description=__doc__), ["quality", "against_als", "at_scale"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    main(**vars(parser.parse_args()))
