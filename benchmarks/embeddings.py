"""The same rows through a torch embedding of a million rows, and through one of ten thousand."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from common import race, report, start_spark
from torch import nn

import sparktrain as st
from sparktrain.torch import TorchModel

ROWS, SIZES = 1_000_000, (10_000, 1_000_000)


def module(rows: int) -> nn.Module:
    return nn.Sequential(nn.Embedding(rows, 32, sparse=True), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2))


def fit(spark: Any, size: int, spread: int) -> Any:
    """The ids are evenly drawn from ``spread`` values."""
    rows = spark.range(ROWS, numPartitions=2).selectExpr(f"pmod(xxhash64(id), {spread}) as id")
    master, model = st.ParameterAveragingTrainingMaster(progress=False), TorchModel(partial(module, size))
    return master.fit(model, rows.selectExpr("id", "id % 2 as label"), features={"input": "id"}, epochs=2)


if __name__ == "__main__":
    print(f"torch {torch.__version__}")
    session, (small, large) = start_spark(), SIZES
    runners = {
        "small": partial(fit, session, small, small),
        "large": partial(fit, session, large, small),
        "large, with ids all over it": partial(fit, session, large, large),
    }
    runners["small"]()
    seconds = race(runners, repeats=3)[0]
    same, spread = (each / seconds["small"] for each in list(seconds.values())[1:])
    print(f"With ids all over the large table, it takes {spread:.2f} times as long.")
    report({f"the large table takes at most 1.5 times as long ({same:.2f})": same <= 1.5})
