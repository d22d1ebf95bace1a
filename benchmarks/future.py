"""The error in the time after the training rows, beside LightGBM's and beside what the default validation said."""

from __future__ import annotations

import argparse
from functools import partial
from itertools import product

import lightgbm
import pandas as pd
import r_tables
import tree_peers
from common import DATA, on_each_core, report
from sklearn.metrics import root_mean_squared_error

import sparktrain as st

# Each table's time and label.
TABLES = {
    "flights": ("time_hour", "arr_delay"),
    "metro_traffic": ("date_time", "traffic_volume"),
    "beijing_pm25": ("time", "pm2_5"),
    "vic_elec": ("Time", "Demand"),
    "pedestrian": ("Date_Time", "Count"),
    "hotel_rates": ("arrival_date", "avg_price_per_room"),
}


def past_and_future(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The future is the last fifth of the rows."""
    time, label = TABLES[name]
    if name == "hotel_rates":
        rows = r_tables.read("modeldata", name).drop(columns="arrival_date_num")
        rows[time] = pd.to_datetime(rows[time])
        rows["test"] = rows[time] > rows[time].quantile(0.8)
    else:
        rows = pd.read_parquet(DATA / f"future/{name}.parquet")
    is_future, rows = rows.pop("test"), rows.rename(columns={label: "label"})
    return rows[~is_future], rows[is_future]


def our_errors(workers: int, run: tuple[str, int]) -> dict[str, float]:
    past, future = past_and_future(run[0])
    wrapper = st.ParallelWrapper(num_workers=workers, threads_per_worker=1, seed=run[1], progress=False)
    fitted = wrapper.fit(st.TabularRegressor(), past)
    return {"validation": fitted.evaluation["rmse"], "future": fitted.evaluate(future)["rmse"]}


def peers_errors(run: tuple[str, int]) -> dict[str, float]:
    """LightGBM gets the hour, the weekday, the day of the year and the time itself."""

    def with_calendar(rows: pd.DataFrame) -> pd.DataFrame:
        clock = rows[time].dt
        parts = {"the_hour": clock.hour + clock.minute / 60, "the_weekday": clock.weekday, "the_day": clock.dayofyear}
        return rows.assign(**parts, **{time: rows[time].astype("int64")}).sort_values(time)

    time, settings = TABLES[run[0]][0], {"random_state": run[1]}
    past, future = tree_peers.coded(*map(with_calendar, past_and_future(run[0])), is_regression=True)
    plain = lightgbm.LGBMRegressor(n_jobs=1, verbose=-1, **settings).fit(past.drop(columns="label"), past.label)
    cut = len(past) * 9 // 10
    models = {"lightgbm": plain, "stopped": tree_peers.tuned_lightgbm(past[:cut], past[cut:], True, **settings)}
    rows = future.drop(columns="label")
    return {name: root_mean_squared_error(future.label, model.predict(rows)) for name, model in models.items()}


def main(seeds: int) -> None:
    runs = list(product(TABLES, range(seeds)))
    pairs = zip(on_each_core(partial(our_errors, 2), runs), on_each_core(peers_errors, runs), strict=True)
    table = pd.DataFrame([ours | peers for ours, peers in pairs], [name for name, _ in runs])
    table = table.groupby(level=0, sort=False).mean()
    ratios, shares = table.future / table[["lightgbm", "stopped"]].min(axis=1), table.validation / table.future
    print(table.assign(ratio=ratios, share=shares).to_string(float_format="{:.4g}".format))
    mean = ratios.prod() ** (1 / len(ratios))
    report(
        {
            f"at most 0.95 of the better LightGBM's RMSE ({mean:.3f})": mean <= 0.95,
            f"no table is above 1.10 of it ({ratios.idxmax()}: {ratios.max():.3f})": ratios.max() <= 1.1,
            f"validation tells 0.65 of the future's RMSE ({shares.idxmin()}: {shares.min():.2f})": shares.min() >= 0.65,
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    main(**vars(parser.parse_args()))
