"""Test scores with default options as workers are added, at 64 rows a worker.

It runs ParallelWrapper, which gives Spark's model for the same shards and seed.
"""

from __future__ import annotations

import argparse
import warnings
from functools import lru_cache
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from common import fashion_mnist, on_each_core, report
from public_tables import LABELS, REGRESSIONS, split

import sparktrain as st

TABLES = [name for name in LABELS if name not in ("adult", "housing", "amazon_access", "diabetes_readmission")]
DEFAULTS, FEW_ROUNDS, NO_MUON, TWO_CLASSES = "defaults", "30 rounds", "momentum alone", "two classes each"
WAYS: dict[str, dict[str, Any]] = {
    DEFAULTS: {},
    FEW_ROUNDS: {"averaging_frequency": 10},
    NO_MUON: {"outer_optimizer": st.SGD(learning_rate=1.0, momentum=0.69, nesterov=True)},
    "plain averaging": {"optimizer": st.Adam(learning_rate=st.CosineDecay(0.001))},
    TWO_CLASSES: {"repartition": False},
}


class Case(NamedTuple):
    job: str
    workers: int
    way: str = DEFAULTS


LEAST_ACCURACY = {
    Case("MLP", 1): 0.897,
    Case("MLP", 2): 0.896,
    Case("MLP", 32): 0.898,
    Case("MLP", 32, FEW_ROUNDS): 0.895,
    Case("MLP", 128): 0.895,
    Case("CNN", 32): 0.906,
}
PARTS = {
    "tables": [Case(name, *rest) for name in TABLES for rest in ((1,), (32,), (32, NO_MUON))],
    "MLP": [
        *(Case("MLP", workers) for workers in (1, 2, 8, 32, 128)),
        *(Case("MLP", 32, way) for way in list(WAYS)[1:]),
        Case("MLP", 5, TWO_CLASSES),
    ],
    "CNN": [Case("CNN", 32), Case("CNN", 1)],
}


@lru_cache(1)
def job(name: str) -> tuple[Any, Any, Any, int, str]:
    """The model, the training and test rows, the epochs and the metric."""
    mlp = st.MLPClassifier(hidden_layer_sizes=[256, 128])
    if name == "MLP":
        return mlp, fashion_mnist("train"), fashion_mnist("t10k"), 10, "accuracy"
    if name == "CNN":
        from networks import cnn

        from sparktrain.torch import TorchModel

        return TorchModel(cnn), fashion_mnist("train"), fashion_mnist("t10k"), 3, "accuracy"
    model, metric = (st.MLPRegressor(hidden_layer_sizes=[256, 128]), "rmse") if name in REGRESSIONS else (mlp, "loss")
    return model, *split(name), 10, metric


def two_classes_each(x: np.ndarray, y: np.ndarray, workers: int, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """FedAvg's split: the rows are sorted by label and cut into pieces, and each worker draws two."""
    pieces = np.array_split(np.argsort(y, kind="stable"), 2 * workers)
    pairs = np.random.default_rng(seed).permutation(len(pieces)).reshape(-1, 2)
    return [(x[rows], y[rows]) for rows in (np.r_[pieces[one], pieces[other]] for one, other in pairs)]


def score(run: tuple[Case, int]) -> tuple[float, int, int]:
    """The metric, the rounds and the rollbacks."""
    warnings.simplefilter("ignore")
    (name, workers, way), seed = run
    model, train, test, epochs, metric = job(name)
    train = two_classes_each(*train, workers, seed) if way == TWO_CLASSES else train
    options = {"batch_size": 64, "threads_per_worker": 1, "progress": False, **WAYS[way]}
    fitted = st.ParallelWrapper(num_workers=workers, seed=seed, **options).fit(model, train, epochs=epochs)
    return fitted.evaluate(test)[metric], len(fitted.rounds), sum(each.get("rollbacks", 0) for each in fitted.rounds)


def main(seeds: int, parts: list[str]) -> None:
    cases, found = [case for part in parts for case in PARTS[part]], {}
    scores = on_each_core(score, product(cases, range(seeds)))
    for case in cases:
        found[case], rounds, rollbacks = np.mean(list(islice(scores, seeds)), axis=0)
        said = f"{case.workers:3} workers {rounds:4.0f} rounds {rollbacks:4.1f} rollbacks  {found[case]:.4f}"
        print(f"{case.job:22}{case.way:18}{said}", flush=True)
    targets = {
        f"{case} reaches {least}": found[case] >= least for case, least in LEAST_ACCURACY.items() if case in found
    }
    for name in ("protein", "diamonds", "letter") if "tables" in parts else ():
        ratio = found[Case(name, 32)] / found[Case(name, 1)]
        targets[f"on {name}, the error of 32 workers is at most 1.04 times one worker's ({ratio:.3f})"] = ratio <= 1.04
    report(targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    main(**vars(parser.parse_args()))
