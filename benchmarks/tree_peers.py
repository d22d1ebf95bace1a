"""Trees with native categories: tuned XGBoost and LightGBM, CatBoost as it comes, and ``xgboost.spark``."""

from __future__ import annotations

from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import log_loss, root_mean_squared_error

TUNED = {"learning_rate": 0.05, "subsample": 0.8, "colsample_bytree": 0.8}
MOST_TREES, PATIENCE, DEPTHS, LEAVES = 10_000, 50, (4, 8), (15, 127)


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


def _loss(labels: pd.Series, predicted: np.ndarray, train: pd.DataFrame, is_regression: bool) -> float:
    if is_regression:
        return root_mean_squared_error(labels, predicted)
    return log_loss(labels, predicted, labels=range(train.label.max() + 1))


def xgboost_losses(train: pd.DataFrame, test: pd.DataFrame, is_regression: bool, seed: int) -> dict[str, float]:
    settings = {**objective(train.label, is_regression), "seed": seed, "nthread": 1}

    def matrix(rows: pd.DataFrame) -> xgboost.DMatrix:
        return xgboost.DMatrix(rows.drop(columns="label"), rows.label, enable_categorical=True, nthread=1)

    is_held, found = held_out(len(train), seed), {}
    rows, watched = matrix(train[~is_held]), [(matrix(train[is_held]), "validation")]
    for depth in DEPTHS:
        stop = xgboost.callback.EarlyStopping(rounds=PATIENCE, save_best=True)
        tuned = {**settings, **TUNED, "max_depth": depth}
        booster = xgboost.train(tuned, rows, MOST_TREES, evals=watched, callbacks=[stop], verbose_eval=False)
        found[f"xgboost {depth}"] = _loss(test.label, booster.predict(matrix(test)), train, is_regression)
    return found


def lightgbm_losses(train: pd.DataFrame, test: pd.DataFrame, is_regression: bool, seed: int) -> dict[str, float]:
    is_held, found = held_out(len(train), seed), {}
    for leaves in LEAVES:
        model = tuned_lightgbm(train[~is_held], train[is_held], is_regression, num_leaves=leaves, random_state=seed)
        predicted = (model.predict if is_regression else model.predict_proba)(test.drop(columns="label"))
        found[f"lightgbm {leaves}"] = _loss(test.label, predicted, train, is_regression)
    return found


def tuned_lightgbm(train: pd.DataFrame, held: pd.DataFrame, is_regression: bool, **settings: Any) -> Any:
    kind = lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier
    model = kind(**TUNED, subsample_freq=1, n_estimators=MOST_TREES, n_jobs=1, verbose=-1, **settings)
    watched = {"eval_X": held.drop(columns="label"), "eval_y": held.label}
    stop = lightgbm.early_stopping(PATIENCE, verbose=False)
    return model.fit(train.drop(columns="label"), train.label, **watched, callbacks=[stop])


def catboost_losses(train: pd.DataFrame, test: pd.DataFrame, is_regression: bool, seed: int) -> dict[str, float]:
    import catboost

    categories = list(train.select_dtypes("category"))
    rows, tested = (
        part.drop(columns="label").assign(**{name: part[name].cat.codes for name in categories})
        for part in (train, test)
    )
    kind = catboost.CatBoostRegressor if is_regression else catboost.CatBoostClassifier
    model = kind(cat_features=categories, random_seed=seed, thread_count=1, verbose=False, allow_writing_files=False)
    model.fit(rows, train.label)
    predicted = (model.predict if is_regression else model.predict_proba)(tested)
    return {"catboost": _loss(test.label, predicted, train, is_regression)}


PEERS = {"xgboost": xgboost_losses, "lightgbm": lightgbm_losses, "catboost": catboost_losses}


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
