"""How near a large table's fit comes to its floors, and how it bears more workers and ten times the rows.

A step's floor is its own matrix products. That of ingest and filling is Spark's reading of the columns into Arrow.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import large_tables
import numpy as np
import pandas as pd
from common import MB, on_each_core, peak_memory, race, report, start_spark
from threadpoolctl import threadpool_limits

import sparktrain as st
from sparktrain.data.columns.base import MANY_ROWS
from sparktrain.spark.arrow_rdd import ArrowQuery


class Fit(NamedTuple):
    fitted: st.FittedModel
    seconds: float
    loss: float
    worker_bytes: int

    def spent(self, *phases: str) -> float:
        return sum(event.seconds for event in self.fitted.stats.events if event.phase in phases)


def fit(frame: Any, test: pd.DataFrame, **options: Any) -> Fit:
    master, start = st.ParameterAveragingTrainingMaster(progress=False, **options), time.perf_counter()
    with peak_memory() as peaks:
        fitted = master.fit(st.TabularClassifier(), frame)
    done = Fit(fitted, time.perf_counter() - start, fitted.evaluate(test)["loss"], peaks["workers"])
    sizes = f"{fitted.config['rows']:,} rows, {fitted.config['num_workers']} workers, {fitted.config['epochs']} epochs"
    print(f"{sizes}: {done.loss:.4f} in {done.seconds:.0f} s, {done.worker_bytes / MB:.0f} MB in a worker", flush=True)
    return done


def products_seconds(shapes: list[tuple[int, int, int]]) -> float:
    """The time of one row's products in the hidden layers: one forward, and two backward."""
    arrays = [[np.ones(shape, np.float32) for shape in pairwise((rows, *widths))] for rows, *widths in shapes]
    with threadpool_limits(1):
        layers, start = [(x, w, x @ w, x.copy(), w.copy()) for x, w in arrays], time.perf_counter()
        for x, weights, products, by_x, by_weights in layers * 1000:
            np.dot(x, weights, out=products)
            np.dot(x.T, products, out=by_weights)
            np.dot(products, weights.T, out=by_x)
    return (time.perf_counter() - start) / 1000 / shapes[0][0]


def step_over_products(done: Fit) -> float:
    """Both run on each core at once."""
    config, named = done.fitted.config, done.fitted.named_parameters
    shapes = [(config["batch_size"], *named[name].shape) for name in named if name.startswith("weights_")]
    floor = np.mean(list(on_each_core(products_seconds, [shapes] * 2))) * config["ensemble_size"]
    step = done.spent("gradient", "update") / (config["rows"] * config["epochs"])
    print(f"A row takes {step * 1e6:.2f} µs in a step, and {floor * 1e6:.2f} µs in its products")
    return step / floor


def read_by_map_in_arrow(frame: Any) -> None:
    nothing = frame.mapInArrow(lambda batches: (batch[:0] for batch in batches), frame.schema)
    nothing.write.format("noop").save(mode="append")


def read_as_rdd(frame: Any) -> None:
    """Spark's batches as a fit gets them."""
    ArrowQuery(frame, frame.columns, MANY_ROWS).map(lambda batches: [b"%d" % sum(map(len, batches))]).collect()


def main(rows: int, world: int, parts: list[str]) -> None:
    spark = start_spark()
    with tempfile.TemporaryDirectory() as scratch:
        test = large_tables.orders(Path(scratch, "usual"), rows, world)
        frame = spark.read.parquet(f"{scratch}/usual/train")
        fit(frame, test)  # It warms the session.
        usual = fit(frame, test)
        print(usual.fitted.stats)
        step = step_over_products(usual)
        readings = race({"mapInArrow": partial(read_by_map_in_arrow, frame), "An RDD": partial(read_as_rdd, frame)}, 2)
        ingest = usual.spent("ingest", "fill_shards") / min(readings[0].values())
        targets = {
            f"a step takes at most 1.6 times its products ({step:.2f})": step <= 1.6,
            f"ingest and filling take at most twice Spark's faster reading ({ingest:.2f})": ingest <= 2,
        }
        if "workers" in parts:
            loss = fit(frame, test, num_workers=32).loss / usual.loss
            targets[f"32 workers are within 1% of the loss of two ({loss:.4f})"] = loss <= 1.01
        if "rows" in parts:
            large_tables.orders(Path(scratch, "tenfold"), 10 * rows, world)
            tenfold = fit(spark.read.parquet(f"{scratch}/tenfold/train"), test)
            print(tenfold.fitted.stats)
            seconds, loss, memory = (more / less for more, less in zip(tenfold[1:], usual[1:], strict=True))
            targets[f"ten times the rows take at most ten times as long ({seconds:.1f})"] = seconds <= 10
            targets[f"they reach a lower loss ({loss:.3f})"] = loss < 1
            targets[f"they take no more memory in a worker, to a tenth ({memory:.2f})"] = memory <= 1.1
    report(targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--world", type=int, default=1)
    parser.add_argument("--parts", nargs="*", choices=["workers", "rows"], default=["workers", "rows"])
    main(**vars(parser.parse_args()))
