"""A risk model's needs on public tables: monotone constraints beside LightGBM's, and the coverage of intervals."""

from __future__ import annotations

import numpy as np
import pandas as pd
import tree_peers
from common import on_each_core, report
from public_tables import split
from sklearn.metrics import roc_auc_score

import sparktrain as st

DIRECTIONS = {
    "RevolvingUtilizationOfUnsecuredLines": 1,
    "age": -1,
    "NumberOfTime30-59DaysPastDueNotWorse": 1,
    "NumberOfTime60-89DaysPastDueNotWorse": 1,
    "NumberOfTimes90DaysLate": 1,
    "MonthlyIncome": -1,
}
WITH_INTERVALS = ("housing", "diamonds", "bike_sharing", "king_county")
WRAPPER = st.ParallelWrapper(num_workers=2, threads_per_worker=1, progress=False)


def worst_step(fitted: st.FittedModel, applicants: pd.DataFrame, train: pd.DataFrame) -> float:
    """The most that any applicant's risk moves against a direction, between neighbouring values of a column."""
    steps = []
    for column, direction in DIRECTIONS.items():
        grid = np.unique([-1e9, *range(13), *np.nanquantile(train[column], np.linspace(0, 1, 60)), 96, 98, 1e9])
        risks = fitted.predict_proba(pd.concat([applicants.assign(**{column: value}) for value in grid]))[:, 1]
        steps.append((-direction * np.diff(risks.reshape(len(grid), -1), axis=0)).max())
    return max(steps)


def constraints() -> dict[str, bool]:
    train, test = split("give_me_some_credit")
    fitted = WRAPPER.fit(st.TabularClassifier(monotone=DIRECTIONS), train)
    is_held, signs = (
        tree_peers.held_out(len(train), 0),
        [DIRECTIONS.get(name, 0) for name in train.drop(columns="label")],
    )
    settings = {"monotone_constraints": signs, "monotone_constraints_method": "advanced"}
    peers = [
        tree_peers.tuned_lightgbm(train[~is_held], train[is_held], False, num_leaves=leaves, **settings)
        for leaves in tree_peers.LEAVES
    ]
    peer = max(roc_auc_score(test.label, model.predict_proba(test.drop(columns="label"))[:, 1]) for model in peers)
    ours, worst = roc_auc_score(test.label, fitted.predict_proba(test)[:, 1]), worst_step(fitted, test[:1000], train)
    return {
        f"no risk moves against a direction by more than rounding ({worst:.1e})": worst < 1e-6,
        f"the AUC is within 0.002 of constrained LightGBM's ({ours:.4f} and {peer:.4f})": ours >= peer - 0.002,
    }


def coverages(name: str) -> tuple[float, float]:
    """Those of a 90% interval, before and after calibration on a fifth of the training rows."""
    train, test = split(name)
    is_spare = np.random.default_rng(0).random(len(train)) < 0.2
    fitted = WRAPPER.fit(st.TabularRegressor(loss="quantile", quantiles=[0.05, 0.95]), train[~is_spare])
    before, after = (test.label.between(*own.predict(test).T) for own in (fitted, fitted.calibrate(train[is_spare])))
    return before.mean(), after.mean()


def main() -> None:
    targets = constraints()
    for name, (before, after) in zip(WITH_INTERVALS, on_each_core(coverages, WITH_INTERVALS), strict=True):
        targets[f"on {name}, a 90% interval covers {after:.1%} (uncalibrated, {before:.1%})"] = 0.885 <= after <= 0.915
    report(targets)


if __name__ == "__main__":
    main()
