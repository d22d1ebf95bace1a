"""The main job: an MLP on Fashion-MNIST, by sparktrain and by TorchDistributor with DDP."""

from __future__ import annotations

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import ddp
import networks
import numpy as np
from common import fashion_mnist, race, report, start_spark, training_seconds, write_parquet
from ddp import BATCH, WORKERS
from threadpoolctl import threadpool_limits

import sparktrain as st
from sparktrain.models.signature import Signature
from sparktrain.optim.base import Updater
from sparktrain.torch import TorchModel

RATE, EPOCHS, HIDDEN = 1e-3, 10, [256, 128]


def bare_compute(x: np.ndarray, y: np.ndarray) -> None:
    """One epoch of sparktrain's own gradient and update on one core, with no Spark and no shuffling."""
    network = st.MLPClassifier(hidden_layer_sizes=HIDDEN).build(Signature.of_numbers(784, classes=10))
    network.initialize(np.random.default_rng(0))
    updater = Updater(st.Adam(), network.flat_parameters, st.Adam().initial_state(network.flat_parameters))
    with threadpool_limits(1):
        for count, start in enumerate(range(0, len(x), BATCH), start=1):
            _, gradient = network.loss_and_gradient(st.DataSet(x[start : start + BATCH], y[start : start + BATCH]))
            updater.step(gradient, RATE, count)


def main(folder: Path, repeats: int) -> None:
    spark = start_spark()
    (x, y), (test_x, test_y) = fashion_mnist("train"), fashion_mnist("t10k")
    write_parquet(folder, x, y, WORKERS)
    master = st.ParameterAveragingTrainingMaster(
        num_workers=WORKERS, batch_size=BATCH, optimizer=st.Adam(learning_rate=RATE), progress=False
    )

    def built_in(epochs: int = EPOCHS) -> st.FittedModel:
        return master.fit(st.MLPClassifier(hidden_layer_sizes=HIDDEN), spark.read.parquet(str(folder)), epochs=epochs)

    def same_module(epochs: int = EPOCHS) -> st.FittedModel:
        frame = spark.read.parquet(str(folder))
        return master.fit(
            TorchModel(networks.mlp), frame, epochs=epochs, normalize="internal_mean"
        )  # The peer's centring.

    def allreduce(frequency: int, epochs: int = EPOCHS) -> st.FittedModel:
        trainer = replace(master, exchange="allreduce", averaging_frequency=frequency)
        return trainer.fit(st.MLPClassifier(hidden_layer_sizes=HIDDEN), spark.read.parquet(str(folder)), epochs=epochs)

    def peer(epochs: int = EPOCHS) -> Any:
        return ddp.fit(networks.mlp, folder, epochs, RATE)

    print("Warming the session with one epoch of each")
    built_in(1), same_module(1), allreduce(10, 1), peer(1)
    runners = {
        "MLPClassifier": built_in,
        "TorchModel": same_module,
        "Allreduce, 10 steps": lambda: allreduce(10),
        "Allreduce, 50 steps": lambda: allreduce(50),
        "DDP": peer,
        "bare epoch": lambda: bare_compute(x, y),
    }
    seconds, results = race(runners, repeats)

    theirs, ideal = np.mean(results["DDP"](test_x) == test_y), seconds["bare epoch"] * EPOCHS / WORKERS
    print(f"\nTorchDistributor with DDP: {seconds['DDP']:.1f} s, accuracy {theirs:.4f}")
    print(f"Bare compute, which is one core's time divided by {WORKERS} workers: {ideal:.1f} s")
    targets = {}
    for name, wanted in (
        ("MLPClassifier", 2),
        ("TorchModel", 1.5),
        ("Allreduce, 10 steps", 3),
        ("Allreduce, 50 steps", 3),
    ):
        accuracy, speedup = np.mean(results[name].predict(test_x) == test_y), seconds["DDP"] / seconds[name]
        print(
            f"\n{name}: {seconds[name]:.1f} s, accuracy {accuracy:.4f}, {seconds[name] / ideal:.2f} times bare compute"
        )
        print(results[name].stats)
        targets[f"{name} is at least {wanted} times as fast as DDP ({speedup:.2f})"] = speedup >= wanted
        targets[f"{name}'s accuracy is at least 0.875, and within 0.01 of DDP's"] = accuracy >= max(
            0.875, theirs - 0.01
        )
    stats = results["Allreduce, 50 steps"].stats
    share = (stats.seconds("gradient") + stats.seconds("update")) / WORKERS / training_seconds(stats)
    print(
        f"\nWith 50-step rounds, one core alone would take {ideal / training_seconds(stats):.0%} of the training time"
    )
    report(
        {**targets, f"with 50-step rounds, workers compute for 85% of the training time ({share:.0%})": share >= 0.85}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "train"), parser.parse_args().repeats)
