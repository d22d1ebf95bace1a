"""Test accuracy with default options as workers are added, beside plain averaging and synchronous training.

It runs ParallelWrapper, which gives Spark's model for the same shards and seed.
"""

from __future__ import annotations

import argparse
import warnings
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from common import DATA, fashion_mnist, on_each_core, report

import sparktrain as st

ADULT = "age work weight school years married job role race sex gain loss hours country label"
WAYS = {
    "defaults": {},
    "defaults, 3 rounds an epoch": {"averaging_frequency": 10},
    "plain averaging": {"optimizer": st.Adam(learning_rate=st.CosineDecay(0.001))},
    "synchronous": {"averaging_frequency": 1, "outer_optimizer": st.SGD(learning_rate=1.0)},
}


@cache
def job(name: str) -> tuple[Any, Any, Any, int, str]:
    """The model, the training and test rows, the epochs and the metric."""
    mlp = st.MLPClassifier(hidden_layer_sizes=[256, 128])
    if name == "Fashion-MNIST":
        return mlp, fashion_mnist("train"), fashion_mnist("t10k"), 10, "accuracy"
    if name == "CNN":
        from networks import cnn

        from sparktrain.torch import TorchModel

        return TorchModel(cnn), fashion_mnist("train"), fashion_mnist("t10k"), 3, "accuracy"
    train, test = (
        pd.read_csv(DATA / "adult" / file, names=ADULT.split(), comment="|", skipinitialspace=True)
        for file in ("adult.data", "adult.test")
    )
    test["label"] = test.label.str.rstrip(".")
    if name == "Adult":
        return mlp, train, test, 10, "auc"
    ages = (each.rename(columns={"label": "income", "age": "label"}) for each in (train, test))
    return st.MLPRegressor(), *ages, 10, "r2"


def score(case: tuple[tuple[str, str, int], int]) -> tuple[float, int]:
    warnings.simplefilter("ignore")
    (name, way, workers), seed = case
    model, train, test, epochs, metric = job(name)
    options = {"batch_size": 64, "threads_per_worker": 1, "progress": False, **WAYS[way]}
    fitted = st.ParallelWrapper(num_workers=workers, seed=seed, **options).fit(model, train, epochs=epochs)
    return fitted.evaluate(test)[metric], len(fitted.rounds)


def main(seeds: int) -> None:
    cases = []
    for name in ("Fashion-MNIST", "Adult", "Adult's ages"):
        cases += [(name, "defaults", workers) for workers in (1, 2, 8, 32)] + [
            (name, way, 32) for way in list(WAYS)[1:]
        ]
    runs = [*product(cases, range(seeds)), *((("CNN", "defaults", workers), 0) for workers in (1, 8, 32))]
    found: dict[tuple[str, str, int], list[float]] = {}
    rounds = {}
    for (case, seed), (value, rounds[case]) in zip(runs, on_each_core(score, runs), strict=True):
        found.setdefault(case, []).append(value)
        if seed == seeds - 1 or case[0] == "CNN":
            print(
                f"{case[0]:15}{case[1]:29}{case[2]:3} workers {rounds[case]:4} rounds  {np.mean(found[case]):.4f}",
                flush=True,
            )
    targets = {}
    for workers, least in ((1, 0.892), (2, 0.892), (8, 0.892), (32, 0.888)):
        case = "Fashion-MNIST", "defaults", workers
        targets[f"{workers} workers reach {least} in at most 100 rounds"] = (
            np.mean(found[case]) >= least and rounds[case] <= 100
        )
    report(targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    main(parser.parse_args().seeds)
