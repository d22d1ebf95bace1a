"""A small CNN with batch norm on Fashion-MNIST, by sparktrain and by TorchDistributor with DDP."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import networks
import numpy as np
import torch_peers
from common import fashion_mnist, race, report, start_spark, write_parquet

import sparktrain as st
from sparktrain.torch import TorchModel

WORKERS, BATCH, EPOCHS, RATE = torch_peers.WORKERS, 64, 3, 0.003


def main(folder: Path) -> None:
    spark = start_spark()
    test_x, test_y = fashion_mnist("t10k")
    write_parquet(folder, *fashion_mnist("train"), WORKERS)
    optimizer = st.Adam(learning_rate=st.WarmUp(st.LinearDecay(RATE)))
    master = st.ParameterAveragingTrainingMaster(
        num_workers=WORKERS, batch_size=BATCH, optimizer=optimizer, progress=False
    )

    def ours(epochs: int = EPOCHS) -> object:
        frame = spark.read.parquet(str(folder))
        return master.fit(TorchModel(networks.cnn), frame, epochs=epochs, normalize="internal_mean").predict

    def ddp(build: torch_peers.Build = networks.cnn, epochs: int = EPOCHS) -> object:
        trained = torch_peers.distributed(folder, [torch_peers.Settings(BATCH, epochs, RATE)], build)[0]
        return partial(trained.predict, build=build)

    print("Warming the session")
    ours(1), ddp(networks.mlp, 1)
    seconds, predictors = race({"sparktrain": ours, "DDP": ddp}, 1)
    accuracy = {name: np.mean(predict(test_x) == test_y) for name, predict in predictors.items()}
    for name in seconds:
        print(f"{name:12}{seconds[name]:6.1f} s  accuracy {accuracy[name]:.4f}")
    print(f"sparktrain is {seconds['DDP'] / seconds['sparktrain']:.2f} times as fast")
    report({"accuracy of at least 0.90": accuracy["sparktrain"] >= 0.90})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "train"))
