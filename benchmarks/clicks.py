"""Click-like rows: the parameter server beside MLlib's logistic regression and Vowpal Wabbit, and at any width."""

from __future__ import annotations

import argparse
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import MB, peak_memory, race, report, start_spark
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.linalg import VectorUDT
from pyspark.sql.types import DoubleType, StructField, StructType
from scipy import sparse
from sklearn.metrics import roc_auc_score

import sparktrain as st
from sparktrain.paramserver import FTRL, ParameterServerTrainingMaster

FEATURES, WIDEST, ROWS, DRAWS = 2**22, 2**31 - 1, 2_000_000, 34
SCHEMA = StructType([StructField("features", VectorUDT()), StructField("label", DoubleType())])
SAME_AUC = 0.0001
SPREAD = 0.3  # Of the true weights. The best penalty is the one that stands for it as a prior.
L2 = 1 / (SPREAD**2 * ROWS)
MLLIB = {"regParam": L2, "standardization": False, "maxIter": 17}  # Within 0.001 of its best AUC: see --search.
VOWPAL_WABBIT = "--ftrl --ftrl_alpha 0.1 --ftrl_beta 1 --l2 1 --loss_function logistic -b 22 --quiet"


def clicks(rows: int, seed: int) -> tuple[sparse.csr_array, np.ndarray]:
    """A feature's frequency falls with its rank by Zipf's law. The labels are drawn from a logistic model."""
    truth, random = np.random.default_rng(0), np.random.default_rng(seed)
    keys, weights = truth.permutation(FEATURES).astype(np.int32), truth.normal(0, SPREAD, FEATURES)
    ranks = np.exp(random.random(rows * DRAWS) * np.log(FEATURES + 1)).astype(np.int32) - 1
    starts = np.arange(rows + 1, dtype=np.int32) * DRAWS
    x = sparse.csr_array((np.ones(len(ranks)), keys[ranks], starts), shape=(rows, FEATURES))
    x.sum_duplicates()
    x.data[:] = 1
    return x, (random.logistic(size=rows) < x @ weights - 1.5).astype(float)


def widened(x: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array((x.data, x.indices * 512, x.indptr), shape=(x.shape[0], WIDEST))


def write_vectors(folder: Path, x: sparse.csr_array, y: np.ndarray) -> None:
    folder.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(y)), 2)):
        part = x[rows]
        fields = [np.zeros(len(rows), np.int8), np.full(len(rows), x.shape[1], np.int32)]
        fields += [pa.ListArray.from_arrays(part.indptr, each) for each in (part.indices, part.data)]
        vectors = pa.StructArray.from_arrays(fields, ["type", "size", "indices", "values"])
        pq.write_table(pa.table({"features": vectors, "label": y[rows]}), folder / f"{number}.parquet", 100_000)


def vowpal_wabbit(path: Path, x: sparse.csr_array, y: np.ndarray) -> Any:
    """Gives a runner that reads its own binary cache, which is made beforehand and is not timed."""
    from vowpalwabbit import Workspace

    with open(path, "w") as file:
        for row, label in enumerate(y):
            file.write(
                f"{2 * label - 1:.0f} | {' '.join(map(str, x.indices[slice(*x.indptr[row : row + 2])].tolist()))}\n"
            )
    Workspace(f"-b 22 --quiet -d {path} -c --noop").finish()
    return lambda: Workspace(f"{VOWPAL_WABBIT} -d {path} -c")


def main(folder: Path, repeats: int, search: bool) -> None:
    (x, y), (test_x, test_y) = clicks(ROWS, 1), clicks(200_000, 2)
    print(
        f"{ROWS:,} rows of {x.nnz / ROWS:.1f} values, and {np.count_nonzero(np.bincount(x.indices)):,} features in use"
    )
    write_vectors(folder / "train", x, y)
    write_vectors(folder / "wide", widened(x), y)
    others = {}
    if importlib.util.find_spec("vowpalwabbit") and not search:
        others["Vowpal Wabbit"] = vowpal_wabbit(folder / "train.vw", x, y)
    del x
    spark = start_spark("6g")

    def ours(name: str) -> st.FittedModel:
        frame = spark.read.schema(SCHEMA).parquet(str(folder / name))
        return ParameterServerTrainingMaster(progress=False).fit(st.LogisticRegression(), frame)

    def tuned() -> st.FittedModel:
        """With the penalty that MLlib is given."""
        frame = spark.read.schema(SCHEMA).parquet(str(folder / "train"))
        master = ParameterServerTrainingMaster(updater=FTRL(alpha=0.2, beta=1.0), progress=False)
        return master.fit(st.LogisticRegression(l2=L2), frame, epochs=4)

    def mllib(**settings: Any) -> np.ndarray:
        frame = spark.read.schema(SCHEMA).parquet(str(folder / "train"))
        return LogisticRegression(family="binomial", **settings).fit(frame).coefficients.toArray()

    if search:
        for more in [{"maxIter": each} for each in (10, 15, 17, 25, 40)] + [
            {"standardization": True, "regParam": 1.0, "maxIter": 10}
        ]:
            settings = {**MLLIB, **more}
            print(settings, f"{roc_auc_score(test_y, test_x @ mllib(**settings)):.4f}", flush=True)
        return

    ours("train")
    with peak_memory() as peaks:
        ours("wide")
    mllib(**{**MLLIB, "maxIter": 1})
    runners = {"sparktrain": lambda: ours("train"), "widest": lambda: ours("wide"), "MLlib": lambda: mllib(**MLLIB)}
    seconds, models = race({**runners, "tuned": tuned, **others}, repeats)
    scores = {
        "sparktrain": models["sparktrain"].predict_proba(test_x)[:, 1],
        "tuned": models["tuned"].predict_proba(test_x)[:, 1],
        "widest": models["widest"].predict_proba(widened(test_x))[:, 1],
        "MLlib": test_x @ models["MLlib"],
    }
    if others:
        lines = (f"| {' '.join(map(str, row))}" for row in np.split(test_x.indices, test_x.indptr[1:-1]))
        scores["Vowpal Wabbit"] = list(map(models["Vowpal Wabbit"].predict, lines))
    auc = {name: roc_auc_score(test_y, each) for name, each in scores.items()}
    print(models["sparktrain"].stats)
    for name in scores:
        print(f"{name}: {seconds[name]:.1f} s, AUC {auc[name]:.4f}")
    print("Largest process at the widest: " + ", ".join(f"{role} {each / MB:,.0f} MB" for role, each in peaks.items()))
    speedup, slowdown = seconds["MLlib"] / seconds["tuned"], seconds["widest"] / seconds["sparktrain"]
    stats, goals = models["sparktrain"].stats, {}
    one_pass = stats.seconds("fit") - stats.seconds("ingest") - stats.seconds("fill_shards")
    print(f"sparktrain without reading the input and filling its shards: {one_pass:.1f} s")
    if others:
        ratio = seconds["Vowpal Wabbit"] / one_pass
        goals[f"that pass is faster than Vowpal Wabbit's from its cache ({ratio:.2f})"] = ratio > 1
    report(
        {
            **goals,
            "with MLlib's penalty, it reaches MLlib's AUC": auc["tuned"] >= auc["MLlib"] - SAME_AUC,
            f"at least 5 times sooner ({speedup:.1f})": speedup >= 5,
            f"the widest takes at most 1.5 times as long ({slowdown:.2f})": slowdown <= 1.5,
            "each process stays under 2 GB": max(peaks.values()) < 2048 * MB,
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--search", action="store_true", help="print MLlib's AUC for many settings, and nothing else")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
