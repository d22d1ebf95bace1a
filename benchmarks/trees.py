"""TabularClassifier and TabularRegressor as they come, beside XGBoost on fourteen public tables.

The scores come from ParallelWrapper, which gives Spark's model for the same shards and seed. The times are on Spark.
"""

from __future__ import annotations

import argparse
import tempfile
import time
import warnings
from functools import partial
from itertools import islice, product
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import pandas as pd
import tree_peers
from common import on_each_core, race, report, start_spark
from public_tables import LABELS, REGRESSIONS, split

import sparktrain as st

CHOSEN_ON = ("adult", "housing", "protein", "amazon_access", "bike_sharing", "hotel_bookings", "shuttle")
TABLES = (*CHOSEN_ON, *(name for name in LABELS if name not in CHOSEN_ON))
LARGE = ("hotel_bookings", "claims", "give_me_some_credit", "diabetes_readmission")
SMALL_ROWS = 1000


def model_for(name: str) -> Any:
    return st.TabularRegressor() if name in REGRESSIONS else st.TabularClassifier()


def rows_of(name: str, is_small: bool, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A small table may lack a rare class, which is then not tested either."""
    train, test = split(name)
    train = train.sample(SMALL_ROWS, random_state=seed) if is_small else train
    return train, test if name in REGRESSIONS else test[test.label.isin(train.label)]


def our_loss(is_small: bool, workers: int, run: tuple[str, int]) -> float:
    warnings.simplefilter("ignore")
    (name, seed), (train, test) = run, rows_of(run[0], is_small, run[1])
    trainer = st.ParallelWrapper(num_workers=workers, threads_per_worker=1, seed=seed, progress=False)
    return trainer.fit(model_for(name), train).evaluate(test)["rmse" if name in REGRESSIONS else "loss"]


def peers_losses(is_small: bool, run: tuple[str, int]) -> dict[int | None, float]:
    return tree_peers.losses(*rows_of(run[0], is_small, run[1]), run[0] in REGRESSIONS, run[1])


def by_table(function: Any, names: tuple[str, ...], seeds: int) -> dict[str, list[Any]]:
    results = on_each_core(function, product(names, range(seeds)))
    return {name: list(islice(results, seeds)) for name in names}


def ratios(ours: dict[str, list[float]], peers: dict[str, list[dict[int | None, float]]]) -> pd.DataFrame:
    """Each loss is the mean over the seeds. The tuned peer gets the depth that is better on the test rows."""
    found = pd.DataFrame({name: pd.DataFrame(each).mean().tolist() for name, each in peers.items()}).T
    found.columns = ["default", *tree_peers.DEPTHS]
    tuned = found[list(tree_peers.DEPTHS)]
    table = pd.DataFrame({"ours": {name: fmean(each) for name, each in ours.items()}, "default": found["default"]})
    table = table.assign(tuned=tuned.min(axis=1), depth=tuned.idxmin(axis=1))
    table = table.assign(to_default=table.ours / table.default, to_tuned=table.ours / table.tuned)
    print(table.to_string(float_format="{:.6g}".format))
    parts = {"chosen on": CHOSEN_ON, "held apart": TABLES[len(CHOSEN_ON) :], "all": TABLES}
    for part, names in {**parts, "all but shuttle": [name for name in TABLES if name != "shuttle"]}.items():
        means = table.loc[list(names), ["to_default", "to_tuned"]].apply(geometric_mean)
        print(f"{part}: {means.to_default:.3f} of the default, {means.to_tuned:.3f} of the tuned", flush=True)
    return table


def times(depths: pd.Series) -> dict[str, bool]:
    """From Parquet, in a warm session. The peer runs only the better of its depths."""
    spark, master, found = start_spark(), st.ParameterAveragingTrainingMaster(progress=False), {}
    with tempfile.TemporaryDirectory() as folder:

        def frame(rows: pd.DataFrame, name: str) -> Any:
            (path := Path(folder, name)).mkdir()
            for part in range(2):
                rows[part::2].to_parquet(path / f"{part}.parquet", index=False)
            return spark.read.parquet(str(path))

        for turn, name in enumerate(("adult", *TABLES)):  # The first turn warms both sides.
            train = split(name)[0]
            peer, rows = tree_peers.for_spark(train, name in REGRESSIONS, int(depths[name]))
            runners = {
                f"{name}, ours": partial(master.fit, model_for(name), frame(train, f"ours-{turn}")),
                f"{name}, xgboost.spark": partial(peer.fit, frame(rows, f"peer-{turn}")),
            }
            found[name] = list(race(runners, repeats=1)[0].values())
        tenfold = frame(pd.concat([split("give_me_some_credit")[0]] * 10), "tenfold")
        start = time.perf_counter()
        master.fit(st.TabularClassifier(), tenfold)
        growth = (time.perf_counter() - start) / found["give_me_some_credit"][0]
    spark.stop()
    slower = geometric_mean(ours / peer for ours, peer in found.values())
    return {
        f"a fit takes at most 3 times as long as xgboost.spark's ({slower:.2f})": slower <= 3,
        f"ten times the rows take at most ten times as long ({growth:.1f})": growth <= 10,
    }


def main(seeds: int) -> None:
    print(f"{SMALL_ROWS:,} rows of each table")
    ratios(by_table(partial(our_loss, True, 1), TABLES, seeds), by_table(partial(peers_losses, True), TABLES, seeds))
    print("The whole tables")
    ours = by_table(partial(our_loss, False, 2), TABLES, seeds)
    table = ratios(ours, by_table(partial(peers_losses, False), TABLES, seeds))
    to_default, to_tuned, worst = (
        geometric_mean(table.to_default),
        geometric_mean(table.to_tuned),
        table.to_tuned.idxmax(),
    )
    targets = {
        f"at most 0.95 of XGBoost as it comes ({to_default:.3f})": to_default <= 0.95,
        f"at most 1.00 of tuned XGBoost ({to_tuned:.3f})": to_tuned <= 1,
        f"no table is above 1.10 of it ({worst}: {table.to_tuned[worst]:.3f})": table.to_tuned[worst] <= 1.1,
    }
    for name, (many,) in by_table(partial(our_loss, False, 32), LARGE, 1).items():
        ratio = many / ours[name][0]
        targets[f"on {name}, 32 workers are within 3% of 2 ({ratio:.3f})"] = ratio <= 1.03
    report(targets | times(table.depth))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
