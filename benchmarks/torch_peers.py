"""The peers that train a torch module: TorchDistributor with DDP or with periodic averaging, and one plain process."""

from __future__ import annotations

import logging
import os
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import networks
import numpy as np
import torch
from pyspark import cloudpickle
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import DataFrame
from torch import nn

WORKERS = 2
Build = Callable[[], nn.Module]
for _module in (sys.modules[__name__], networks):
    cloudpickle.register_pickle_by_value(_module)  # The executors cannot import these files.


class Settings(NamedTuple):
    batch_size: int  # Of each process.
    epochs: int
    rate: float
    period: int = 0  # Steps between two averagings. With none, DDP sums the gradients in every step.
    decays: bool = True  # The rate rises for a tenth of the fit, and then falls to zero.
    seed: int = 0
    halves: bool = False  # DDP sends its gradients as float16.
    may_autocast: bool = False  # Products are in bfloat16, if this CPU is faster at that.


class Trained(NamedTuple):
    weights: dict[str, torch.Tensor]
    mean: torch.Tensor
    seconds: float  # Of the steps alone.

    def predict(self, x: np.ndarray, build: Build = networks.mlp) -> np.ndarray:
        module = build()
        module.load_state_dict(self.weights)
        with torch.no_grad():
            return module.eval()(torch.tensor(x) - self.mean).argmax(1).numpy()


def distributed(
    folder: Path, runs: Sequence[Settings], build: Build = networks.mlp, ranks: int = WORKERS
) -> list[Trained]:
    """All the runs in one launch."""
    distributor = TorchDistributor(num_processes=ranks, local_mode=False, use_gpu=False)
    distributor.logger.setLevel(logging.ERROR)
    return [Trained(*each) for each in distributor.run(_rank, build, str(folder), list(runs))]


def collected(frame: DataFrame, runs: Sequence[Settings]) -> list[Trained]:
    """The floor, which is no peer on a cluster: the driver takes all the rows, and trains with all its cores."""
    x, y = _tensors(frame.toArrow())
    x -= (mean := x.mean(0))
    torch.set_flush_denormal(True)
    return [_train(networks.mlp, x, y, mean, each, is_alone=True) for each in runs]


def _rank(build: Build, folder: str, runs: Sequence[Settings]) -> list[tuple[Any, ...]]:
    """It reads its own Parquet file without Spark, and holds it as one tensor, with no DataLoader."""
    import pyarrow.parquet as pq
    import torch.distributed as dist

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo")
    x, y = _tensors(pq.read_table(f"{folder}/part-{dist.get_rank()}.parquet"))
    mean = x.mean(0) / dist.get_world_size()
    dist.all_reduce(mean)
    x -= mean
    trained = [tuple(_train(build, x, y, mean, each, is_alone=False)) for each in runs]
    dist.destroy_process_group()
    return trained


def _tensors(table: Any) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = np.concatenate([each.flatten().to_numpy() for each in table["features"].chunks])
    return torch.from_numpy(pixels.reshape(-1, 784)), torch.tensor(table["label"].to_numpy())


def _is_faster_in_bfloat16() -> bool:
    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(256, 256, dtype=dtype)
        return min(timeit.repeat(lambda: matrix @ matrix, number=1))

    return seconds(torch.bfloat16) < seconds(torch.float32)


def _train(
    build: Build, x: torch.Tensor, y: torch.Tensor, mean: torch.Tensor, settings: Settings, *, is_alone: bool
) -> Trained:
    torch.manual_seed(settings.seed)
    model = module = build()
    averager = None
    if settings.period:
        from torch.distributed.algorithms.model_averaging import averagers, utils

        averager = averagers.PeriodicModelAverager(settings.period)
    elif not is_alone:
        model = nn.parallel.DistributedDataParallel(
            module, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
        )
        if settings.halves:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            model.register_comm_hook(None, fp16_compress_hook)
    optimizer = torch.optim.Adam(model.parameters(), lr=settings.rate, fused=True)
    batches = [rows for _ in range(settings.epochs) for rows in torch.randperm(len(x)).split(settings.batch_size)]
    autocasts, began = settings.may_autocast and _is_faster_in_bfloat16(), time.perf_counter()
    for step, rows in enumerate(batches):
        share = min((step + 1) / (0.1 * len(batches)), (1 - step / len(batches)) / 0.9) if settings.decays else 1
        optimizer.param_groups[0]["lr"] = settings.rate * share
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocasts):
            loss = nn.functional.cross_entropy(model(x.index_select(0, rows)), y[rows])
        loss.backward()
        optimizer.step()
        if averager:
            averager.average_parameters(module.parameters())
    if averager:
        utils.average_parameters(module.parameters(), None)
    return Trained(module.state_dict(), mean, time.perf_counter() - began)
