"""The peer, TorchDistributor with DDP."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import networks
import numpy as np
import torch
from pyspark import cloudpickle
from pyspark.ml.torch.distributor import TorchDistributor
from torch import nn

WORKERS, BATCH = 2, 64
for _module in (sys.modules[__name__], networks):
    cloudpickle.register_pickle_by_value(_module)  # The executors cannot import these files.


def fit(build: Callable[[], nn.Module], folder: Path, epochs: int, rate: float, *, decays: bool = False) -> Any:
    """Train, and return a function from pixels to predicted classes."""
    distributor = TorchDistributor(num_processes=WORKERS, local_mode=False, use_gpu=False)
    distributor.logger.setLevel(logging.ERROR)
    weights, mean = distributor.run(_rank, build, str(folder), epochs, rate, decays)

    def predict(x: np.ndarray) -> np.ndarray:
        module = build()
        module.load_state_dict(weights)
        with torch.no_grad():
            return module.eval()(torch.tensor(x) - mean).argmax(1).numpy()

    return predict


def _rank(build: Callable[[], nn.Module], folder: str, epochs: int, rate: float, decays: bool) -> tuple[Any, Any]:
    """One rank: its own Parquet file held as one tensor, no DataLoader, one thread, fused Adam and a static graph."""
    import pyarrow.parquet as pq
    import torch.distributed as dist

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    table = pq.read_table(f"{folder}/part-{dist.get_rank()}.parquet")
    x = torch.tensor(table["features"].combine_chunks().flatten().to_numpy().reshape(-1, 784))
    y = torch.tensor(table["label"].to_numpy())
    mean = x.mean(0) / WORKERS  # sparktrain centres its input, so the peer does too.
    dist.all_reduce(mean)
    x -= mean
    module = build()
    model = nn.parallel.DistributedDataParallel(
        module, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, fused=True)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(BATCH)]
    for step, rows in enumerate(batches):
        optimizer.param_groups[0]["lr"] = rate * (1 - decays * step / len(batches))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    dist.destroy_process_group()
    return module.state_dict(), mean
