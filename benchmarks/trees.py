"""TabularClassifier and TabularRegressor as they come, beside XGBoost, LightGBM and CatBoost on public tables.

The scores come from ParallelWrapper, which gives Spark's model for the same shards and seed. The times are on Spark.
"""

from __future__ import annotations

import argparse
import tempfile
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import pandas as pd
import public_tables
import r_tables
import tree_peers
from common import on_each_core, race, report, start_spark

import sparktrain as st

CHOSEN_ON = (*r_tables.FOR_CHOOSING, "adult", "housing", "protein", "amazon_access", "bike_sharing")
OTHERS = tuple(name for name in public_tables.LABELS if name not in CHOSEN_ON)  # Earlier defaults were judged on them.
KEPT_APART = tuple(r_tables.KEPT_APART)
TABLES = (*CHOSEN_ON, *OTHERS, *KEPT_APART)
LARGE = ("hotel_bookings", "claims", "give_me_some_credit", "diabetes_readmission")
TOO_SLOW = {("diabetes_readmission", "catboost")}  # It had not ended after a quarter of an hour.
PARTS = ("losses", "times", "scaling")


def is_regression(name: str) -> bool:
    return r_tables.TABLES[name].is_regression if name in r_tables.TABLES else name in public_tables.REGRESSIONS


def model_for(name: str) -> Any:
    return st.TabularRegressor() if is_regression(name) else st.TabularClassifier()


def split(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A class that the training rows lack is not tested either."""
    train, test = (r_tables if name in r_tables.TABLES else public_tables).split(name)
    return train, test if is_regression(name) else test[test.label.isin(train.label)]


def our_loss(workers: int | str, run: tuple[str, int]) -> float:
    warnings.simplefilter("ignore")
    (name, seed), (train, test) = run, split(run[0])
    trainer = st.ParallelWrapper(num_workers=workers, threads_per_worker=1, seed=seed, progress=False)
    return trainer.fit(model_for(name), train).evaluate(test)["rmse" if is_regression(name) else "loss"]


def peers_losses(run: tuple[str, int]) -> dict[str, Any]:
    name, seed = run
    arguments = *tree_peers.coded(*split(name), is_regression(name)), is_regression(name), seed
    found = (losses(*arguments) for peer, losses in tree_peers.PEERS.items() if (name, peer) not in TOO_SLOW)
    return {"table": name, "seed": seed, **{setting: loss for own in found for setting, loss in own.items()}}


def peers(runs: list[tuple[str, int]], kept: Path | None) -> pd.DataFrame:
    """Each peer's mean loss by table. Those in the file ``kept`` are not computed again, and new ones are added."""
    records = pd.read_csv(kept).to_dict("records") if kept and kept.exists() else []
    done = {(record["table"], record["seed"]) for record in records}
    table = pd.DataFrame([*records, *on_each_core(peers_losses, [run for run in runs if run not in done])])
    if kept:
        table.to_csv(kept, index=False)
    return table.set_index(["table", "seed"]).loc[runs].groupby("table", sort=False).mean()


def losses(runs: list[tuple[str, int]], of_peers: pd.DataFrame) -> dict[str, bool]:
    """A tuned peer gets the setting that is better on the test rows."""
    ours = pd.Series(on_each_core(partial(our_loss, "auto"), runs), [name for name, _ in runs]).groupby(level=0).mean()
    tuned = pd.DataFrame({peer: of_peers.filter(like=peer).min(axis=1) for peer in tree_peers.PEERS})
    ratios = tuned.assign(best=tuned.min(axis=1)).rdiv(ours[tuned.index], axis=0)
    parts = {"chosen on": CHOSEN_ON, "others": OTHERS, "kept apart": KEPT_APART, "all": TABLES}
    means = pd.DataFrame(
        {part: ratios.loc[list(names)].apply(lambda own: geometric_mean(own.dropna())) for part, names in parts.items()}
    )
    print(pd.concat([ratios.assign(loss=ours), means.T]).to_string(float_format="{:.4g}".format), flush=True)
    apart, best, worst = means["kept apart"].xgboost, means["all"].best, ratios.xgboost[list(KEPT_APART)].idxmax()
    return {
        f"the tables kept apart have at most 0.98 of tuned XGBoost's loss ({apart:.3f})": apart <= 0.98,
        f"none of them is above 1.08 of it ({worst}: {ratios.xgboost[worst]:.3f})": ratios.xgboost[worst] <= 1.08,
        f"all tables have at most the loss of the best peer on each ({best:.3f})": best <= 1,
    }


def times(of_peers: pd.DataFrame) -> dict[str, bool]:
    """On the tables kept apart, from Parquet, in a warm session. The peer runs only the better of its depths."""
    spark, master, found = start_spark(), st.ParameterAveragingTrainingMaster(progress=False), {}
    depths = of_peers.filter(like="xgboost").idxmin(axis=1).str.removeprefix("xgboost ").astype(int)
    with tempfile.TemporaryDirectory() as folder:

        def frame(rows: pd.DataFrame, name: str) -> Any:
            (path := Path(folder, name)).mkdir()
            for part in range(2):
                rows[part::2].to_parquet(path / f"{part}.parquet", index=False)
            return spark.read.parquet(str(path))

        for turn, name in enumerate((KEPT_APART[0], *KEPT_APART)):  # The first turn warms both sides.
            train = split(name)[0]
            peer, rows = tree_peers.for_spark(train, is_regression(name), int(depths[name]))
            runners = {
                f"{name}, ours": partial(master.fit, model_for(name), frame(train, f"ours-{turn}")),
                f"{name}, xgboost.spark": partial(peer.fit, frame(rows, f"peer-{turn}")),
            }
            found[name] = list(race(runners, repeats=1)[0].values())
    spark.stop()
    slower = geometric_mean(ours / peer for ours, peer in found.values())
    return {f"a fit takes at most 3 times as long as xgboost.spark's ({slower:.2f})": slower <= 3}


def scaling() -> dict[str, bool]:
    runs = [(name, 0) for name in LARGE]
    two, many = (list(on_each_core(partial(our_loss, workers), runs)) for workers in (2, 32))
    ratios = {name: loss / usual for name, usual, loss in zip(LARGE, two, many, strict=True)}
    return {f"on {name}, 32 workers are within 3% of 2 ({ratio:.3f})": ratio <= 1.03 for name, ratio in ratios.items()}


def main(seeds: int, keep_peers: Path | None, only: list[str]) -> None:
    runs = list(product(TABLES, range(seeds)))
    of_peers = peers(runs, keep_peers)
    parts = {"losses": partial(losses, runs, of_peers), "times": partial(times, of_peers), "scaling": scaling}
    report({target: is_met for part in only for target, is_met in parts[part]().items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--keep-peers", type=Path, help="a CSV file that keeps the peers' losses between runs")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    main(**vars(parser.parse_args()))
