"""Adult, repeated to a million raw rows: sparktrain's one call beside MLlib's pipeline."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from common import race, report, start_spark
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import OneHotEncoder, StandardScaler, StringIndexer, VectorAssembler
from pyspark.sql import DataFrame

import sparktrain as st

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "examples"))
from adult import read_adult  # noqa: E402

SAME_AUC = 0.001


def mllib(frame: DataFrame, iterations: int, *, cached: bool) -> PipelineModel:
    """One indexer for all the columns, so that it takes one pass, and a scaler that keeps the rows sparse."""
    strings = [name for name, kind in frame.dtypes if kind == "string" and name != "income"]
    numbers = [name for name, kind in frame.dtypes if kind != "string"]
    indexed, flags = [f"{name} index" for name in strings], [f"{name} flags" for name in strings]
    stages = [
        StringIndexer(inputCols=strings, outputCols=indexed, handleInvalid="keep"),
        OneHotEncoder(inputCols=indexed, outputCols=flags),
        VectorAssembler(inputCols=numbers + flags, outputCol="raw"),
        StandardScaler(inputCol="raw", outputCol="features"),
        LogisticRegression(maxIter=iterations, family="binomial"),
    ]
    frame = with_label(frame)
    try:
        return Pipeline(stages=stages).fit(frame.cache() if cached else frame)
    finally:
        frame.unpersist()


def with_label(frame: DataFrame) -> DataFrame:
    return frame.withColumn("label", (frame["income"] == ">50K").cast("double"))


def main(data: Path, scratch: str, repeats: int) -> None:
    spark = start_spark()
    train, test = (read_adult(spark, str(data / f"adult.{part}")) for part in ("data", "test"))
    train.crossJoin(spark.range(31)).drop("id").repartition(2).write.parquet(scratch, mode="overwrite")
    big = spark.read.parquet(scratch)

    def ours() -> st.FittedModel:
        return st.ParameterAveragingTrainingMaster(progress=False).fit(st.LogisticRegression(), big, label="income")

    print(f"{big.count():,} rows. Warming the session, and finding the fewest iterations that give MLlib the same AUC")
    auc, evaluator = ours().evaluate(test)["auc"], BinaryClassificationEvaluator(numBins=0)
    for iterations in (3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 30, 50, 100):
        # Repeating the rows leaves the objective as it is, so the search can run on the original ones.
        if evaluator.evaluate(mllib(train, iterations, cached=True).transform(with_label(test))) >= auc - SAME_AUC:
            break
    mllib(big, iterations, cached=False)

    peers = {
        "MLlib": lambda: mllib(big, iterations, cached=False),
        "MLlib, input cached": lambda: mllib(big, iterations, cached=True),
    }
    seconds, models = race({"sparktrain": ours, **peers}, repeats)
    best = min(peers, key=seconds.__getitem__)
    theirs = evaluator.evaluate(models[best].transform(with_label(test)))

    def scoring(model: st.FittedModel | PipelineModel) -> None:
        model.transform(big).select(*big.columns, "prediction", "probability").write.format("noop").save(mode="append")

    transforms = {name: lambda name=name: scoring(models[name]) for name in ("sparktrain", best)}
    race(transforms, 1)
    scored, _ = race(transforms, repeats)
    print(f"\n{models['sparktrain'].stats}\n")
    print(f"sparktrain: fit {seconds['sparktrain']:.1f} s, AUC {auc:.4f}, transform {scored['sparktrain']:.1f} s")
    print(
        f"{best}, {iterations} iterations: fit {seconds[best]:.1f} s, AUC {theirs:.4f}, transform {scored[best]:.1f} s"
    )
    speedup = seconds[best] / seconds["sparktrain"]
    print(f"fit is {speedup:.2f} times as fast, and transform {scored[best] / scored['sparktrain']:.2f} times")
    report({"fit at least 3.5 times as fast": speedup >= 3.5, "the same AUC": auc >= theirs - SAME_AUC})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data/adult")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.data, folder, arguments.repeats)
