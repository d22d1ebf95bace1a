"""The same steps on each side: 10 epochs of the main job at 64 rows a worker, with short rounds and with DDP."""

from __future__ import annotations

import argparse
import tempfile
from functools import partial
from pathlib import Path

import networks
import numpy as np
import torch_peers
from common import fashion_mnist, race, report, start_spark, training_seconds, write_parquet
from main_job import HIDDEN, WORKERS

import sparktrain as st
from sparktrain.torch import TorchModel

BATCH, RATE, EPOCHS = 64, 1e-3, 10
SHORT, LONG, MODULE = "Allreduce, 10 steps", "Allreduce, 50 steps", "TorchModel, tree"


def main(folder: Path, repeats: int) -> None:
    spark, (test_x, test_y) = start_spark(), fashion_mnist("t10k")
    write_parquet(folder, *fashion_mnist("train"), WORKERS)
    master = partial(
        st.ParameterAveragingTrainingMaster, batch_size=BATCH, optimizer=st.Adam(learning_rate=RATE), progress=False
    )

    def allreduce(frequency: int, epochs: int = EPOCHS) -> st.FittedModel:
        trainer, frame = master(exchange="allreduce", averaging_frequency=frequency), spark.read.parquet(str(folder))
        return trainer.fit(st.MLPClassifier(hidden_layer_sizes=HIDDEN), frame, epochs=epochs)

    def same_module(epochs: int = EPOCHS) -> st.FittedModel:
        frame = spark.read.parquet(str(folder))
        return master().fit(TorchModel(networks.mlp), frame, epochs=epochs, normalize="internal_mean")

    def ddp(epochs: int = EPOCHS) -> torch_peers.Trained:
        return torch_peers.distributed(folder, [torch_peers.Settings(BATCH, epochs, RATE, decays=False)])[0]

    runners = {SHORT: partial(allreduce, 10), LONG: partial(allreduce, 50), MODULE: same_module, "DDP": ddp}
    print("Warming the session")
    race({name: partial(run, epochs=1) for name, run in runners.items()}, 1)
    seconds, models = race(runners, repeats)
    accuracy = {name: np.mean(model.predict(test_x) == test_y) for name, model in models.items()}
    for name in runners:
        print(f"{name:22}{seconds[name]:6.1f} s, {seconds['DDP'] / seconds[name]:.2f} times DDP, {accuracy[name]:.4f}")
    print(models[SHORT].stats, stats := models[LONG].stats, sep="\n")
    share = (stats.seconds("gradient") + stats.seconds("update")) / WORKERS / training_seconds(stats)
    speed = seconds["DDP"] / seconds[SHORT]
    report(
        {
            "each accuracy is within 0.01 of DDP's, or above it": min(accuracy.values()) >= accuracy["DDP"] - 0.01,
            f"10-step rounds are 3.5 times as fast as DDP ({speed:.2f})": speed >= 3.5,
            f"with 50-step rounds, workers compute for 85% of the training time ({share:.0%})": share >= 0.85,
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "train"), parser.parse_args().repeats)
