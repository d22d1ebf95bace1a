"""One raw row as a dict, against XGBoost's inplace_predict on a row that is already encoded."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import xgboost
from common import report
from public_tables import REGRESSIONS, split

import sparktrain as st

TABLES, ROWS, TURNS = ("adult", "hotel_bookings", "diabetes_readmission", "king_county", "amazon_access"), 300, 7


def microseconds(runners: dict[str, tuple[Callable, Sequence]]) -> dict[str, float]:
    """The median time for a row. The runners take turns, and the first turn is left out."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(TURNS):
        for name, (run, rows) in runners.items():
            start = time.perf_counter()
            for row in rows:
                run(row)
            times[name].append((time.perf_counter() - start) / len(rows) * 1e6)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def compare(name: str, folder: Path) -> dict[str, float]:
    train, test = split(name)
    train, test, is_regression = train[:8000], test[:ROWS].drop(columns="label"), name in REGRESSIONS
    coded = pd.DataFrame(
        {key: pd.factorize(each)[0] if each.dtype.kind not in "fiu" else each for key, each in train.items()}
    )
    x, y = (
        coded.drop(columns="label").to_numpy(np.float32),
        coded["label"] if is_regression else pd.factorize(train["label"])[0],
    )
    trees = (xgboost.XGBRegressor if is_regression else xgboost.XGBClassifier)(n_jobs=1).fit(x, y).get_booster()
    runners = {"XGBoost": (trees.inplace_predict, list(x[:ROWS, None]))}  # One thread is its fastest for one row.

    kinds = (st.LinearRegression, st.MLPRegressor, st.TabularRegressor)
    kinds = kinds if is_regression else (st.LogisticRegression, st.MLPClassifier, st.TabularClassifier)
    options = {"categorical": list(test.columns)} if name == "amazon_access" else {}
    for label, kind in zip(("linear", "MLP", "tabular"), kinds, strict=True):
        fitted = st.ParallelWrapper(progress=False).fit(kind(), train, epochs=1, **options)
        runners[label] = fitted.predict if is_regression else fitted.predict_proba, test.to_dict("records")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(fitted.to_onnx(folder / "model.onnx"), settings)
    inputs = fitted.onnx_inputs(test)
    feeds = [{key: each[row : row + 1] for key, each in inputs.items()} for row in range(ROWS)]
    return microseconds({**runners, "tabular in ONNX": (lambda feed: session.run(None, feed), feeds)})


def main(folder: Path) -> None:
    worst = 0.0
    for name in TABLES:
        times = compare(name, folder)
        print(f"{name:22}" + "  ".join(f"{key} {each:.0f} µs" for key, each in times.items()), flush=True)
        worst = max(worst, *(times[key] / times["XGBoost"] for key in ("linear", "MLP", "tabular")))
    report({f"a raw row takes at most twice XGBoost's time (at worst {worst:.2f})": worst <= 2})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
