"""XGBoost with native categories: as it comes, tuned, and one tuned fit of ``xgboost.spark``."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import log_loss, root_mean_squared_error

TUNED = {"learning_rate": 0.05, "subsample": 0.8, "colsample_bytree": 0.8}
MOST_TREES, PATIENCE, DEPTHS = 10_000, 50, (4, 8)


def coded(train: pd.DataFrame, test: pd.DataFrame, is_regression: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Text becomes the training rows' categories, a date its day's number, and a class its index."""
    both = pd.concat([train, test], ignore_index=True)
    for name, column in both.items():
        kind = pd.api.types.infer_dtype(column)
        if name == "label":
            both[name] = column if is_regression else pd.factorize(column, sort=True)[0]
        elif kind == "string":
            seen = train[name].dropna().unique()
            both[name] = pd.Categorical(column.where(column.isin(seen)), sorted(seen))
        else:
            both[name] = (pd.to_datetime(column) - pd.Timestamp(0)).dt.days if kind == "date" else column.astype(float)
    return both[: len(train)], both[len(train) :]


def held_out(rows: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(rows) < rows // 10


def objective(labels: pd.Series, is_regression: bool) -> dict[str, Any]:
    if is_regression:
        return {"objective": "reg:squarederror"}
    classes = labels.max() + 1
    return {"objective": "binary:logistic"} if classes == 2 else {"objective": "multi:softprob", "num_class": classes}


def losses(train: pd.DataFrame, test: pd.DataFrame, is_regression: bool, seed: int) -> dict[int | None, float]:
    """The test loss by depth, which is ``None`` for XGBoost as it comes. Each fit takes one thread."""
    train, test = coded(train, test, is_regression)
    settings = {**objective(train.label, is_regression), "seed": seed, "nthread": 1}

    def matrix(rows: pd.DataFrame) -> xgboost.DMatrix:
        return xgboost.DMatrix(rows.drop(columns="label"), rows.label, enable_categorical=True, nthread=1)

    def loss(booster: xgboost.Booster) -> float:
        predicted = booster.predict(matrix(test))
        if is_regression:
            return root_mean_squared_error(test.label, predicted)
        return log_loss(test.label, predicted, labels=range(train.label.max() + 1))

    found: dict[int | None, float] = {None: loss(xgboost.train(settings, matrix(train), 100))}
    is_held = held_out(len(train), seed)
    rows, watched = matrix(train[~is_held]), [(matrix(train[is_held]), "validation")]
    for depth in DEPTHS:
        stop = xgboost.callback.EarlyStopping(rounds=PATIENCE, save_best=True)
        tuned = {**settings, **TUNED, "max_depth": depth}
        found[depth] = loss(xgboost.train(tuned, rows, MOST_TREES, evals=watched, callbacks=[stop], verbose_eval=False))
    return found


def for_spark(train: pd.DataFrame, is_regression: bool, depth: int) -> tuple[Any, pd.DataFrame]:
    """The tuned estimator, and the rows for it. Their categories are indexed already, which spares it a pass."""
    from xgboost.spark import SparkXGBClassifier, SparkXGBRegressor

    rows = coded(train, train[:0], is_regression)[0]
    names = list(rows.columns.drop("label"))
    kinds = ["c" if rows[name].dtype == "category" else "q" for name in names]
    numbers = [
        rows[name].cat.codes.replace(-1, np.nan) if kind == "c" else rows[name]
        for name, kind in zip(names, kinds, strict=True)
    ]
    features = list(np.column_stack(numbers).astype(np.float32))
    estimator = (SparkXGBRegressor if is_regression else SparkXGBClassifier)(
        **TUNED,
        max_depth=depth,
        n_estimators=MOST_TREES,
        early_stopping_rounds=PATIENCE,
        validation_indicator_col="held_out",
        feature_types=kinds,
        num_workers=2,
        verbose=False,
    )
    return estimator, pd.DataFrame({"features": features, "label": rows.label, "held_out": held_out(len(rows), 0)})
