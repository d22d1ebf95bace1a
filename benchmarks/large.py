"""The networks for tables as they come, beside LightGBM in one process and ``xgboost.spark``, on the largest tables.

Each side uses both cores. The curves give the test loss against time, by epochs and by trees.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import large_peers
import large_tables
import pandas as pd
from common import report, start_spark

import sparktrain as st

GOALS = {"LightGBM": 2, "xgboost.spark": 3}  # How many times as fast.


def ours(spark: Any, folder: Path, test: pd.DataFrame, is_regression: bool, epochs: Any) -> tuple[float, float]:
    start, model = time.perf_counter(), st.TabularRegressor() if is_regression else st.TabularClassifier()
    master = st.ParameterAveragingTrainingMaster(progress=False)
    fitted = master.fit(model, spark.read.parquet(str(folder)), epochs=epochs)
    seconds = time.perf_counter() - start
    if epochs == "auto":
        print(f"The defaults take {fitted.config['epochs']} epochs\n{fitted.stats}")
    return seconds, fitted.evaluate(test)["rmse" if is_regression else "loss"]


def race(spark: Any, name: str, folder: Path, test: pd.DataFrame, is_regression: bool) -> dict[str, bool]:
    """A peer's time is that at which it reaches our loss or, if it never does, its own lowest."""
    print(f"\n{name}")
    one_epoch, (seconds, loss) = (ours(spark, folder, test, is_regression, epochs) for epochs in (1, "auto"))
    curves = {
        "sparktrain": [one_epoch, (seconds, loss)],
        "LightGBM": large_peers.of_lightgbm(folder, test, is_regression),
        "xgboost.spark": large_peers.of_xgboost(spark, folder, test, is_regression),
    }
    for side, curve in curves.items():
        print(f"{side}:", ", ".join(f"{own:.4f} in {taken:.0f} s" for taken, own in curve), flush=True)
    targets = {}
    for peer, goal in GOALS.items():
        lowest = min(curves[peer], key=lambda point: point[1])
        taken, reached = next((point for point in curves[peer] if point[1] <= loss), lowest)
        targets[f"{name}: a loss no higher than {peer}'s ({loss / lowest[1]:.3f} of it)"] = loss <= lowest[1]
        targets[f"{name}: {goal} times as fast as {peer} to {reached:.4f} ({taken / seconds:.2f})"] = (
            taken >= goal * seconds
        )
    return targets


def main(rows: int, worlds: list[int], public: list[str]) -> None:
    spark, targets = start_spark(), {}
    with tempfile.TemporaryDirectory() as scratch:
        test = large_tables.orders(folder := Path(scratch, "warm"), 400_000, 0)
        ours(spark, folder / "train", test, False, 1)
        for world in worlds:
            test = large_tables.orders(folder := Path(scratch, str(world)), rows, world)
            targets |= race(spark, f"World {world}", folder / "train", test, False)
        for name in public:  # They are too small for the goals.
            test = large_tables.public(folder := Path(scratch, name), name)
            race(spark, name, folder / "train", test, True)
    report(targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--worlds", type=int, nargs="*", default=[1, 2], help="Worlds 0 and 3 chose the defaults.")
    parser.add_argument("--public", nargs="*", choices=large_tables.PUBLIC, default=list(large_tables.PUBLIC))
    main(**vars(parser.parse_args()))
