"""MatrixFactorization as it comes, beside MLlib's ALS at its best settings, on ratings and on purchases."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from common import DATA, race, report, start_spark
from pyspark.ml.recommendation import ALS
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

import sparktrain as st

BLOCKS = {"numUserBlocks": 2, "numItemBlocks": 2, "seed": 0}  # One for each core, which is quicker than the default 10.


def split(name: str, columns: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Ids become whole numbers, as ALS takes no others."""
    rows = pd.read_parquet(DATA / f"ratings/{name}.parquet")
    table = rows[columns].set_axis(["user", "item", "rating"][: len(columns)], axis=1)
    table = table.assign(**{each: pd.factorize(table[each])[0].astype("int32") for each in ("user", "item")})
    return table[~rows.test], table[rows.test]


def frame(spark: Any, rows: pd.DataFrame, path: Path) -> DataFrame:
    path.mkdir()
    for part in range(2):
        rows[part::2].to_parquet(path / f"{part}.parquet", index=False)
    return spark.read.parquet(str(path))


def on_ratings(spark: Any, folder: Path) -> dict[str, bool]:
    """ALS has no biases, so it is also tried on centred ratings. For an unknown id it is given the mean."""
    rows, test_rows = split("goodbooks", ["user_id", "book_id", "rating"])
    train, test, mean = (
        frame(spark, rows, folder / "train"),
        frame(spark, test_rows, folder / "test"),
        rows.rating.mean(),
    )

    def als(rank: int, penalty: float, centre: float) -> Any:
        return ALS(rank=rank, regParam=penalty, **BLOCKS).fit(train.withColumn("rating", F.col("rating") - centre))

    def rmse(setting: tuple[int, float, float]) -> float:
        predicted = F.nanvl(F.col("prediction") + setting[2], F.lit(mean))
        found = als(*setting).transform(test).agg(F.avg((predicted - F.col("rating")) ** 2)).first()[0] ** 0.5
        print(
            f"  ALS with rank {setting[0]}, penalty {setting[1]} and centre {setting[2]:.2f}: {found:.4f}", flush=True
        )
        return found

    scores = {each: rmse(each) for each in ((10, p, centre) for centre in (0, mean) for p in (0.1, 0.15, 0.2, 0.3))}
    small = min(scores, key=scores.__getitem__)
    scores |= {each: rmse(each) for each in ((32, small[1] + step, small[2]) for step in (0, -0.05))}
    best, master = min(scores, key=scores.__getitem__), st.ParameterAveragingTrainingMaster(progress=False)
    ours = partial(master.fit, st.MatrixFactorization(), train, label="rating")
    ours(epochs=1)
    seconds, results = race({"ours": ours, "ALS": partial(als, *best), "ALS, rank 10": partial(als, *small)}, repeats=3)
    two, speed = results["ours"].evaluate(test_rows)["rmse"], seconds["ALS"] / seconds["ours"]
    trainer = st.ParallelWrapper(num_workers=32, progress=False)
    many = trainer.fit(st.MatrixFactorization(), rows, label="rating").evaluate(test_rows)["rmse"]
    print(f"Against rank 10, the speed is {seconds['ALS, rank 10'] / seconds['ours']:.1f} times.")
    return {
        f"the RMSE is below that of ALS ({two:.4f}, {scores[best]:.4f})": two < scores[best],
        f"the fit is at least twice as fast ({speed:.1f})": speed >= 2,
        f"32 workers are within 0.004 of two ({many:.4f})": many <= two + 0.004,
    }


def ranking(found: pd.DataFrame, test: pd.DataFrame) -> float:
    """NDCG at 10 by MLlib, of a frame of users and their items in order."""
    from pyspark import SparkContext
    from pyspark.mllib.evaluation import RankingMetrics

    lists = found.groupby("user")["item"].agg(list).to_dict()
    pairs = [(lists[user], own.tolist()) for user, own in test.groupby("user")["item"]]
    return RankingMetrics(SparkContext.getOrCreate().parallelize(pairs, 1)).ndcgAt(10)


def on_purchases(spark: Any, folder: Path) -> dict[str, bool]:
    """ALS gets popular items for unknown users too."""
    rows, test_rows = split("online_retail", ["CustomerID", "StockCode"])
    train, test = frame(spark, rows, folder / "pairs"), frame(spark, test_rows, folder / "later")
    users, bought = test_rows.user.unique(), rows.groupby("user")["item"].agg(set).to_dict()
    popular = rows["item"].value_counts()

    def top(scores_of: Any) -> pd.DataFrame:
        best = ((user, scores_of(user).drop(list(bought.get(user, ()))).nlargest(10).index) for user in users)
        return pd.DataFrame([(user, item) for user, items in best for item in items], columns=["user", "item"])

    def als(rank: int, alpha: float, penalty: float) -> float:
        settings = {"implicitPrefs": True, "rank": rank, "alpha": alpha, "regParam": penalty, **BLOCKS}
        model = ALS(**settings).fit(train.withColumn("rating", F.lit(1.0)))
        of_users, of_items = (
            pd.DataFrame.from_dict(dict(each.collect()), "index") for each in (model.userFactors, model.itemFactors)
        )
        found = ranking(top(lambda user: of_items @ of_users.loc[user] if user in bought else popular), test_rows)
        print(f"  ALS with rank {rank}, alpha {alpha} and penalty {penalty}: {found:.4f}", flush=True)
        return found

    peer = max(als(*each) for each in ((64, 3, 0.1), (64, 10, 0.3), (128, 3, 0.1), (128, 10, 0.3), (128, 3, 0.03)))
    master = st.ParameterAveragingTrainingMaster(progress=False)
    fit = partial(master.fit, st.MatrixFactorization(implicit=True), train, label=None)
    fitted = race({"ours": fit}, repeats=1)[1]["ours"]
    ours = fitted.evaluate_ranking(test, exclude=train)["ndcg"]
    checked = ranking(fitted.recommend(test, exclude=train).toPandas().sort_values("rank"), test_rows)
    print(f"Popularity: {ranking(top(lambda _: popular), test_rows):.4f}")
    return {
        f"NDCG at 10 is at least that of ALS ({ours:.4f}, {peer:.4f})": ours >= peer,
        f"MLlib finds the same NDCG ({checked:.4f})": abs(checked - ours) < 1e-6,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        session = start_spark()
        report(on_ratings(session, Path(scratch)) | on_purchases(session, Path(scratch)))
