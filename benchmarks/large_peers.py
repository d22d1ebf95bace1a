"""LightGBM in one process and ``xgboost.spark``, tuned for millions of rows. Each gives its test loss against time."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from common import write_parquet
from sklearn.metrics import log_loss, root_mean_squared_error
from xgboost.spark import SparkXGBClassifier, SparkXGBRegressor

Curve = list[tuple[float, float]]  # The seconds so far, and the test loss.
LIGHTGBM = {"num_leaves": 127, "learning_rate": 0.1, "feature_fraction": 0.8, "verbose": -1}
XGBOOST = {"max_depth": 8, "learning_rate": 0.15, "colsample_bytree": 0.8, "min_child_weight": 20, "num_workers": 2}
TREES, MOST_CATEGORIES, FOLDS, PRIOR_ROWS = 250, 1000, 5, 20
STEPS = range(25, TREES + 1, 25)


def coded(train: pd.DataFrame, test: pd.DataFrame) -> list[str]:
    """Turn the strings into numbers in place, and name those that stay categories.

    A column of very many values becomes the mean label of its value's rows in the other folds.
    """
    labels, folds, categories = train.label.to_numpy(), np.arange(len(train)) % FOLDS, []
    for name in train.select_dtypes(exclude="number"):
        codes, values = pd.factorize(train[name], use_na_sentinel=False)
        found = values.get_indexer(test[name])
        if len(values) <= MOST_CATEGORIES:
            train[name], test[name] = codes, np.where(found < 0, np.nan, found)
            categories.append(name)
            continue
        cells, size = codes * FOLDS + folds, (len(values) + 1) * FOLDS  # The last row is for unseen values.
        rows, sums = (np.bincount(cells, weights, size).reshape(-1, FOLDS) for weights in (None, labels))
        all_rows, all_sums = rows.sum(axis=1) + PRIOR_ROWS, sums.sum(axis=1) + PRIOR_ROWS * labels.mean()
        train[name] = (all_sums[codes] - sums[codes, folds]) / (all_rows[codes] - rows[codes, folds])
        test[name] = (all_sums / all_rows)[found]
    return categories


def of_lightgbm(folder: Path, test: pd.DataFrame, is_regression: bool) -> Curve:
    """It starts from the same files as sparktrain. Scoring is not timed."""
    start, times, test = time.perf_counter(), [], test.copy()
    train = pd.read_parquet(folder)
    categories, labels = coded(train, test), test.pop("label")
    rows = lightgbm.Dataset(train.drop(columns="label"), train.label, categorical_feature=categories)
    settings = {**LIGHTGBM, "objective": "regression" if is_regression else "binary"}
    booster = lightgbm.train(settings, rows, TREES, callbacks=[lambda _: times.append(time.perf_counter() - start)])
    loss = root_mean_squared_error if is_regression else log_loss
    return [(times[trees - 1], loss(labels, booster.predict(test, num_iteration=trees))) for trees in STEPS]


def of_xgboost(spark: Any, folder: Path, test: pd.DataFrame, is_regression: bool) -> Curve:
    """It starts from files of rows that are coded and assembled already, which is not timed."""

    class Clock(xgboost.callback.TrainingCallback):
        def after_iteration(self, model: xgboost.Booster, epoch: int, evals_log: object) -> bool:
            model.set_attr(**{f"time_{epoch + 1}": str(time.time())})
            return False

    train, test = pd.read_parquet(folder), test.copy()
    categories, labels, train_labels = coded(train, test), test.pop("label"), train.pop("label")
    kinds = ["c" if name in categories else "q" for name in train]
    estimator = SparkXGBRegressor if is_regression else SparkXGBClassifier
    with tempfile.TemporaryDirectory() as scratch:
        write_parquet(Path(scratch, "rows"), train.to_numpy(np.float32), train_labels.to_numpy(), 8)
        del train
        start, frame = time.time(), spark.read.parquet(f"{scratch}/rows")
        peer = estimator(**XGBOOST, n_estimators=TREES, feature_types=kinds, callbacks=[Clock()], verbose=False)
        booster = peer.fit(frame).get_booster()
    rows = xgboost.DMatrix(test.to_numpy(np.float32), feature_types=kinds, enable_categorical=True)
    loss = root_mean_squared_error if is_regression else log_loss
    return [
        (float(booster.attr(f"time_{trees}")) - start, loss(labels, booster.predict(rows, iteration_range=(0, trees))))
        for trees in STEPS
    ]
