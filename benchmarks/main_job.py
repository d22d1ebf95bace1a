"""The main job: an MLP on Fashion-MNIST, by sparktrain and by TorchDistributor with DDP."""

from __future__ import annotations

import argparse
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import fashion_mnist, race, report, start_spark, write_parquet
from pyspark.ml.torch.distributor import TorchDistributor
from threadpoolctl import threadpool_limits

import sparktrain as st
from sparktrain.models.base import Signature
from sparktrain.optim.base import Updater

WORKERS, BATCH, RATE, EPOCHS, HIDDEN = 2, 64, 1e-3, 10, [256, 128]


def torch_mlp() -> Any:
    from torch import nn

    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))


def train_ddp(folder: str, epochs: int) -> tuple[dict[str, Any], Any]:
    """One rank: its own Parquet file held as one tensor, no DataLoader, one thread, fused Adam and a static graph."""
    import pyarrow.parquet as pq
    import torch.distributed as dist

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    table = pq.read_table(f"{folder}/part-{dist.get_rank()}.parquet")
    x = torch.tensor(table["features"].combine_chunks().flatten().to_numpy().reshape(-1, 784))
    y = torch.tensor(table["label"].to_numpy())
    mean = x.mean(0) / dist.get_world_size()  # sparktrain centres its input by default, so the peer does too.
    dist.all_reduce(mean)
    x -= mean
    module = torch_mlp()
    model = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True, static_graph=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=RATE, fused=True)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    dist.destroy_process_group()
    return module.state_dict(), mean


def bare_compute(x: np.ndarray, y: np.ndarray) -> None:
    """One epoch of sparktrain's own gradient and update on one core, with no Spark and no shuffling."""
    network = st.MLPClassifier(hidden_layer_sizes=HIDDEN).build(Signature(784, classes=10))
    network.initialize(np.random.default_rng(0))
    updater = Updater(st.Adam(), network.flat_parameters, st.Adam().initial_state(network.flat_parameters))
    with threadpool_limits(1):
        for count, start in enumerate(range(0, len(x), BATCH), start=1):
            _, gradient = network.loss_and_gradient(st.DataSet(x[start : start + BATCH], y[start : start + BATCH]))
            updater.step(gradient, RATE, count)


def main(folder: Path, repeats: int) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    spark = start_spark()
    (x, y), (test_x, test_y) = fashion_mnist("train"), fashion_mnist("t10k")
    write_parquet(folder, x, y, WORKERS)
    master = st.ParameterAveragingTrainingMaster(
        num_workers=WORKERS, batch_size=BATCH, optimizer=st.Adam(learning_rate=RATE), progress=False
    )

    def ours(epochs: int = EPOCHS) -> st.FittedModel:
        return master.fit(st.MLPClassifier(hidden_layer_sizes=HIDDEN), spark.read.parquet(str(folder)), epochs=epochs)

    def peer(epochs: int = EPOCHS) -> Any:
        distributor = TorchDistributor(num_processes=WORKERS, local_mode=False, use_gpu=False)
        distributor.logger.setLevel(logging.ERROR)
        return distributor.run(train_ddp, str(folder), epochs)

    print("Warming the session with one epoch of each")
    ours(1), peer(1)
    seconds, results = race({"sparktrain": ours, "DDP": peer, "bare epoch": lambda: bare_compute(x, y)}, repeats)

    module, (weights, mean) = torch_mlp(), results["DDP"]
    module.load_state_dict(weights)
    theirs = float(np.mean(module(torch.tensor(test_x) - mean).argmax(1).numpy() == test_y))
    accuracy = float(np.mean(results["sparktrain"].predict(test_x) == test_y))
    speedup, ideal = seconds["DDP"] / seconds["sparktrain"], seconds["bare epoch"] * EPOCHS / WORKERS
    print(f"\n{results['sparktrain'].stats}\n")
    print(f"sparktrain        {seconds['sparktrain']:6.1f} s  accuracy {accuracy:.4f}")
    print(f"TorchDistributor  {seconds['DDP']:6.1f} s  accuracy {theirs:.4f}")
    print(f"bare compute      {ideal:6.1f} s  (one core's time, divided by {WORKERS} workers)")
    print(
        f"sparktrain is {speedup:.2f} times as fast as DDP, in {seconds['sparktrain'] / ideal:.2f} times the bare time"
    )
    report(
        {
            "at least 2 times as fast": speedup >= 2,
            "accuracy of at least 0.875": accuracy >= 0.875,
            "accuracy within 0.01 of DDP's": accuracy >= theirs - 0.01,
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "train"), parser.parse_args().repeats)
