"""The large tables, each as a folder of training rows in Parquet and a frame of test rows. The label is "label"."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import pandas as pd
from common import DATA

PUBLIC = {"goodbooks": ("ratings/goodbooks.parquet", "rating"), "flights": ("future/flights.parquet", "arr_delay")}


def orders(folder: Path, rows: int, world: int) -> pd.DataFrame:
    """Write made-up orders to ``folder / "train"``, and give the test rows."""
    subprocess.run([sys.executable, DATA.parent / "orders.py", folder, str(rows), str(world)], check=True)
    return pd.read_parquet(folder / "test.parquet").drop(columns="chance")


def public(folder: Path, name: str) -> pd.DataFrame:
    """The same for one of the ``PUBLIC`` tables. Ids become strings, and a time its hour, weekday and day."""
    path, label = PUBLIC[name]
    rows = pd.read_parquet(DATA / path).rename(columns={label: "label"})
    rows = rows.astype({name: str for name in rows if name.endswith("_id")} | {"label": float})
    if "time_hour" in rows:
        time = rows.pop("time_hour").dt
        rows = rows.assign(hour=time.hour, weekday=time.weekday, day=time.dayofyear)
    rows = rows.drop(columns="test").sample(frac=1, random_state=0, ignore_index=True)
    test, train = rows[: len(rows) // 5], rows[len(rows) // 5 :]
    (folder / "train").mkdir(parents=True)
    for part in range(2):
        train[part::2].to_parquet(folder / f"train/{part}.parquet", index=False)
    return test
