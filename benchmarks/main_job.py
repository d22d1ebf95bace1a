"""The main job: the time that an MLP takes to reach 0.89 on Fashion-MNIST, warm, as a cold script, and for 200 epochs.

Each side imports only what it needs, as the cold scripts run this file. tuning.py finds the settings.
"""

from __future__ import annotations

import argparse
import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from common import fashion_mnist, race, report, start_spark, write_parquet

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

GOAL, HIDDEN, WORKERS = 0.89, [256, 128], 2
DEFAULTS, TUNED, DDP, PERIODIC, FLOOR = "sparktrain", "sparktrain, tuned", "DDP", "Periodic averaging", "One process"
# The batch size, the epochs, the peak rate, and any steps between two averagings.
SETTINGS: dict[str, tuple[Any, ...]] = {
    DEFAULTS: (),
    TUNED: (256, 6, 0.01),
    DDP: (256, 5, 0.01),
    PERIODIC: (512, 6, 0.02, 8),
    FLOOR: (512, 5, 0.01),
}
# With this many epochs, every side is past the goal at the larger batch size, which is the faster one.
LONG: dict[str, tuple[Any, ...]] = {TUNED: (512, 200, 0.01), PERIODIC: (512, 200, 0.02, 8)}


def ours(spark: SparkSession, folder: Path, *settings: Any, seed: int = 0) -> Any:
    import sparktrain as st

    options, epochs = {}, "auto"
    if settings:
        batch_size, epochs, rate = settings
        options = {"batch_size": batch_size, "optimizer": st.Adam(learning_rate=st.WarmUp(st.LinearDecay(rate)))}
    master = st.ParameterAveragingTrainingMaster(**options, seed=seed, progress=False)
    return master.fit(st.MLPClassifier(hidden_layer_sizes=HIDDEN), spark.read.parquet(str(folder)), epochs=epochs)


def fit(name: str, spark: SparkSession, folder: Path, chosen: dict[str, tuple[Any, ...]] = SETTINGS) -> Any:
    settings = chosen[name]
    if name in (DEFAULTS, TUNED):
        return ours(spark, folder, *settings)
    import torch_peers

    runs = [torch_peers.Settings(*settings, may_autocast=True)]
    if name == FLOOR:
        return torch_peers.collected(spark.read.parquet(str(folder)), runs)[0]
    return torch_peers.distributed(folder, runs)[0]


def bare_compute(x: np.ndarray, y: np.ndarray, config: dict[str, Any]) -> None:
    """One worker's gradients and updates for a fit with that config, with no Spark and no gathering of rows."""
    from threadpoolctl import threadpool_limits

    import sparktrain as st
    from sparktrain.data.heads.classes import ClassLabels
    from sparktrain.kernels import library
    from sparktrain.models.signature import Signature

    network = st.MLPClassifier(hidden_layer_sizes=HIDDEN).build(Signature.of_numbers(784, ClassLabels.numbered(10)))
    network.initialize(np.random.default_rng(0))
    updater, size = network.updater(st.Adam(), None), config["batch_size"]
    starts = [*range(0, len(x) // WORKERS, size)] * config["epochs"]
    with threadpool_limits(1), library.using():
        for count, start in enumerate(starts, start=1):
            _, gradient = network.loss_and_gradient(st.DataSet(x[start : start + size], y[start : start + size]))
            updater.step(gradient, 1e-3, count)


def compared(title: str, seconds: dict[str, float], models: dict[str, Any], name: str = DEFAULTS) -> float:
    """Prints the table, and gives the speed against the faster Spark peer."""
    (x, y), peer = fashion_mnist("t10k"), min(seconds.get(DDP, math.inf), seconds[PERIODIC])
    print(f"\n{title}")
    for each in filter(seconds.__contains__, SETTINGS):
        accuracy = f", accuracy {np.mean(models[each].predict(x) == y):.4f}" if models[each] else ""
        print(f"{each:20}{seconds[each]:6.1f} s, {peer / seconds[each]:.2f} times the faster Spark peer{accuracy}")
    return peer / seconds[name]


def warm(folder: Path, repeats: int) -> dict[str, bool]:
    spark, (x, y), (test_x, test_y) = start_spark(), fashion_mnist("train"), fashion_mnist("t10k")
    runners = {name: partial(fit, name, spark, folder) for name in SETTINGS}
    print("Warming the session")
    config = race(runners, 1)[1][DEFAULTS].config
    seconds, models = race({**runners, "Bare compute": partial(bare_compute, x, y, config)}, repeats)
    speed, overhead = compared("Warm", seconds, models), seconds[DEFAULTS] / seconds["Bare compute"]
    print(f"Bare compute: {seconds['Bare compute']:.1f} s, of {config['epochs']} epochs\n{models[DEFAULTS].stats}")
    print(f"The steps alone: {', '.join(f'{each} {models[each].seconds:.1f} s' for each in (DDP, PERIODIC, FLOOR))}")
    spark.stop()
    return {
        f"the defaults reach {GOAL}": np.mean(models[DEFAULTS].predict(test_x) == test_y) >= GOAL,
        f"warm, they are 2.5 times as fast as the faster Spark peer ({speed:.2f})": speed >= 2.5,
        f"they take at most 1.4 times their bare compute ({overhead:.2f})": overhead <= 1.4,
    }


def long(folder: Path, repeats: int) -> dict[str, bool]:
    """One run of each side, as they take minutes."""
    spark = start_spark()
    fit(DEFAULTS, spark, folder)  # It warms the session.
    seconds, models = race({name: partial(fit, name, spark, folder, LONG) for name in LONG}, 1)
    speed = compared("200 epochs", seconds, models, TUNED)
    print(f"The peer's steps alone: {models[PERIODIC].seconds:.1f} s\n{models[TUNED].stats}")
    spark.stop()
    return {f"200 epochs are 1.7 times as fast ({speed:.2f})": speed >= 1.7}


def cold(folder: Path, repeats: int) -> dict[str, bool]:
    def script(name: str) -> None:
        subprocess.run([sys.executable, __file__, "--script", name, str(folder)], check=True, capture_output=True)

    speed = compared("Cold", *race({name: partial(script, name) for name in SETTINGS}, repeats))
    return {f"as a cold script, the defaults are 1.7 times as fast ({speed:.2f})": speed >= 1.7}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["warm", "long", "cold"])
    parser.add_argument("--script", nargs=2, help="fit once, as that contender and on that folder")
    arguments = parser.parse_args()
    if arguments.script:
        fit(arguments.script[0], start_spark(), Path(arguments.script[1]))
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        write_parquet(data := Path(scratch, "train"), *fashion_mnist("train"), WORKERS)
        parts = [part for part in (warm, long, cold) if arguments.only in (None, part.__name__)]
        report({target: is_met for part in parts for target, is_met in part(data, arguments.repeats).items()})
