"""The search behind main_job.py's settings: each side's quickest that reach the goal, on the mean of 2 seeds."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch_peers
from common import fashion_mnist, start_spark, write_parquet
from main_job import DDP, FLOOR, GOAL, PERIODIC, TUNED, ours
from torch_peers import WORKERS, Settings

Run = Callable[[Sequence[Settings]], list[tuple[float, float]]]  # The accuracy and the seconds of each.
BATCH_SIZES, RATES, SEEDS = (128, 256, 512), (0.004, 0.01, 0.02), 2
SIDES, ROWS_IN_A_PERIOD = (DDP, PERIODIC, FLOOR, TUNED), 4096


def search(name: str, run: Run) -> None:
    """For each batch size, epochs are added until the best rate reaches the goal."""
    waiting, found, rows = list(BATCH_SIZES), [], ROWS_IN_A_PERIOD if name == PERIODIC else 0
    for epochs in range(3, 11):
        tried = [Settings(size, epochs, rate, rows // size) for size, rate in product(waiting, RATES)]
        scores = dict(zip(tried, run(tried), strict=True))
        best = [max((each for each in tried if each.batch_size == size), key=scores.get) for size in waiting]
        repeated = run([each._replace(seed=seed) for each in best for seed in range(1, SEEDS)])
        for each, others in zip(best, np.reshape(repeated, (len(best), -1, 2)), strict=True):
            accuracy, seconds = np.mean([scores[each], *others], axis=0)
            print(f"  {name}: {each}: accuracy {accuracy:.4f}, {seconds:.2f} s", flush=True)
            if accuracy >= GOAL:
                waiting.remove(each.batch_size)
                found.append((seconds, each))
            elif found and seconds > min(found)[0]:
                waiting.remove(each.batch_size)
        if not waiting:
            break
    print(f"{name}: {min(found)[1]}")


def main(folder: Path, sides: Sequence[str]) -> None:
    spark, (test_x, test_y) = start_spark(), fashion_mnist("t10k")
    write_parquet(folder, *fashion_mnist("train"), WORKERS)

    def scored(trained: list[torch_peers.Trained]) -> list[tuple[float, float]]:
        return [(np.mean(each.predict(test_x) == test_y), each.seconds) for each in trained]

    def distributed(runs: Sequence[Settings]) -> list[tuple[float, float]]:
        return scored(torch_peers.distributed(folder, runs))

    def own(runs: Sequence[Settings]) -> list[tuple[float, float]]:
        fits = (ours(spark, folder, each.batch_size, each.epochs, each.rate, seed=each.seed) for each in runs)
        return [(np.mean(each.predict(test_x) == test_y), each.stats.seconds("fit")) for each in fits]

    def collected(runs: Sequence[Settings]) -> list[tuple[float, float]]:
        return scored(torch_peers.collected(spark.read.parquet(str(folder)), runs))

    for side in sides:
        search(side, {DDP: distributed, PERIODIC: distributed, FLOOR: collected, TUNED: own}[side])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "train"), parser.parse_args().sides)
