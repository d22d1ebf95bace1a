"""The "auto" rule for many workers, beside the other ways that were tried. It runs the round loop without Spark."""

from __future__ import annotations

import argparse
import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import pairwise, product
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import DATA, fashion_mnist, on_each_core
from sklearn import datasets

import sparktrain as st
from sparktrain.algorithms.averaging.algorithm import Averaging
from sparktrain.algorithms.base import Problem
from sparktrain.models.signature import Signature
from sparktrain.training.schedule import Round, Schedule
from sparktrain.training.worker import Replica

# Each job's table, model, batch size and epochs.
JOBS = {
    "images": ("fashion", st.MLPClassifier(hidden_layer_sizes=[256, 128]), 53, 10),
    "images, linear": ("fashion", st.LogisticRegression(), 53, 5),
    "digits": ("digits", st.MLPClassifier(), 8, 30),
    "clusters": ("clusters", st.MLPClassifier(), 128, 4),
    "housing": ("housing", st.MLPRegressor(), 32, 10),
    "Friedman, deep": ("friedman", st.MLPRegressor(hidden_layer_sizes=[64] * 4), 64, 5),
}


@cache
def table(name: str) -> tuple[Any, Any]:
    """Rows to train on, and a sixth to score. Fashion-MNIST's test set plays no part."""
    if name == "housing":
        rows = pd.read_csv(DATA / "housing/housing.csv").rename(columns={"median_house_value": "label"})
        return rows[rows.index % 6 > 0], rows[::6]
    x, y = {
        "fashion": lambda: fashion_mnist("train"),
        "digits": lambda: datasets.load_digits(return_X_y=True),
        "clusters": lambda: datasets.make_classification(
            240_000, 60, n_informative=20, n_classes=8, n_clusters_per_class=6, flip_y=0.05, random_state=0
        ),
        "friedman": lambda: datasets.make_friedman1(60_000, 30, noise=1, random_state=0),
    }[name]()
    cut = len(x) * 5 // 6
    return (x[:cut], y[:cut]), (x[cut:], y[cut:])


def inner(plan: Averaging, factor: float = 1, warm_up: float = 0.1, **changes: Any) -> Any:
    """The rule's optimizer at another rate, with the same weight decay over the fit."""
    peak = plan.optimizer.learning_rate.learning_rate.learning_rate * factor
    rate = st.WarmUp(st.LinearDecay(peak), fraction=warm_up)
    return replace(plan.optimizer, learning_rate=rate, weight_decay=plan.optimizer.weight_decay / factor, **changes)


def short_rounds_early(plan: Schedule, epoch: int) -> list[Round]:
    """As many rounds in all, of which the first epoch has four times as many as the last."""
    counts = np.maximum(np.rint(np.linspace(1.6, 0.4, plan.epochs) * plan.rounds_per_epoch), 1).astype(int)
    counts = np.minimum(counts, plan.steps_per_epoch)
    edges = np.linspace(0, plan.steps_per_epoch, counts[epoch - 1] + 1).astype(int).tolist()
    return [
        Round(number, epoch, *ends) for number, ends in enumerate(pairwise(edges), int(counts[: epoch - 1].sum()) + 1)
    ]


def keep_own_state(replica: Replica, state: Any) -> None:
    if not hasattr(replica, "updater"):
        replica.updater = replica.network.updater(replica.job.optimizer, state)


PLAIN, USUAL = st.SGD(learning_rate=1.0), {"beta1": 0.9, "beta2": 0.999}
# Each way's options, given the rule's plan and the workers. "patch" stands in for what is not an option.
WAYS: dict[str, Callable[[Averaging, int], dict[str, Any]]] = {
    "One worker": lambda plan, workers: {"num_workers": 1},
    "The rule": lambda plan, workers: {},
    "Plain averaging": lambda plan, workers: {"outer_optimizer": PLAIN},
    "Plain, at one worker's rate": lambda plan, workers: {"optimizer": inner(plan, workers**-0.5, **USUAL)},
    "Plain, at one worker's rate times workers^0.8": lambda plan, workers: {
        "optimizer": inner(plan, workers**0.3, **USUAL)
    },
    "Block momentum, not Nesterov": lambda plan, workers: {
        "outer_optimizer": replace(plan.outer_optimizer, nesterov=False)
    },
    "BMUF's momentum, 1 - 1/workers": lambda plan, workers: {
        "outer_optimizer": replace(plan.outer_optimizer, momentum=1 - 1 / workers)
    },
    "DiLoCo's rate 0.7 and momentum 0.9": lambda plan, workers: {
        "optimizer": inner(plan, **USUAL),
        "outer_optimizer": st.SGD(learning_rate=0.7, momentum=0.9, nesterov=True),
    },
    "Outer Adam": lambda plan, workers: {
        "outer_optimizer": st.Adam(learning_rate=st.WarmUp(st.LinearDecay(0.02)), beta1=0.7, beta2=0.99)
    },
    "The rule with Adam's usual betas": lambda plan, workers: {
        "optimizer": inner(plan, **USUAL),
        "outer_optimizer": plan.outer_optimizer,
    },
    "The rule at half the rate": lambda plan, workers: {
        "optimizer": inner(plan, 0.5),
        "outer_optimizer": plan.outer_optimizer,
    },
    "The rule at twice the rate": lambda plan, workers: {
        "optimizer": inner(plan, 2),
        "outer_optimizer": plan.outer_optimizer,
    },
    "The rule without warm-up": lambda plan, workers: {
        "optimizer": inner(plan, warm_up=0),
        "outer_optimizer": plan.outer_optimizer,
    },
    "Adam's state restarted each round": lambda plan, workers: {"average_optimizer_state": False},
    "Adam's state kept by each worker": lambda plan, workers: {
        "patch": patch.object(Replica, "set_updater_state", keep_own_state)
    },
    "Short rounds early, long ones late": lambda plan, workers: {
        "patch": patch.object(Schedule, "rounds", short_rounds_early)
    },
    "The rule in 30 rounds": lambda plan, workers: {"averaging_frequency": math.ceil(plan.schedule.total_steps / 30)},
}


def score(case: tuple[str, str, int]) -> float:
    """Accuracy, or R² for a regression."""
    warnings.simplefilter("ignore")
    way, job, workers = case
    name, model, batch_size, epochs = JOBS[job]
    train, held_out = table(name)
    wrapper = st.ParallelWrapper(num_workers=workers, batch_size=batch_size, threads_per_worker=1, progress=False)
    rows = len(train[1] if isinstance(train, tuple) else train)
    problem = Problem(
        model=model, signature=Signature([]), rows=rows // workers * workers, workers=workers, epochs=epochs
    )
    options = WAYS[way](wrapper.plan(problem), workers)
    with options.pop("patch", nullcontext()):
        try:
            metrics = replace(wrapper, **options).fit(model, train, epochs=epochs).evaluate(held_out)
        except st.DivergenceError:
            return math.nan
    return metrics.get("accuracy", metrics.get("r2"))


def main(workers: int, ways: list[str]) -> None:
    print(f"| {workers} workers | {' | '.join(JOBS)} |")
    scores = on_each_core(score, product(ways, JOBS, [workers]))
    for way in ways:
        print(f"| {way} | {' | '.join(f'{next(scores):.3f}' for _ in JOBS)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument("--ways", type=int, default=len(WAYS), help="run only the first so many")
    arguments = parser.parse_args()
    main(arguments.workers, list(WAYS)[: arguments.ways])
