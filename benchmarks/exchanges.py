"""What a round costs on each exchange and with gloo's allreduce, and a model of that cost for more workers."""

from __future__ import annotations

import argparse
import math
import os
import statistics
import time
from typing import Any

import numpy as np
from common import report, start_spark
from pyspark.ml.torch.distributor import TorchDistributor

import sparktrain as st

WORKERS, ROUNDS, FEATURES = 2, 12, 100
SIZES = {"small": 1, "large": 81_000}  # Hidden units. With Adam's state, the large model takes 100 MB.
WAYS = {
    "tree": {},
    "allreduce": {"exchange": "allreduce"},
    "allreduce, bfloat16": {"exchange": "allreduce", "transfer_dtype": "bfloat16"},
}
LINK_SECONDS_A_MB = 1 / 1250  # 10 Gbit/s


def round_seconds(frame: Any, hidden: int, options: dict[str, Any]) -> tuple[float, float]:
    """The median time from one round's start to the next one's, less the slowest worker's step; and the state's MB."""
    master = st.ParameterAveragingTrainingMaster(
        num_workers=WORKERS, batch_size=1, averaging_frequency=1, optimizer=st.Adam(), progress=False, **options
    )
    fitted = master.fit(st.MLPClassifier(hidden_layer_sizes=[hidden]), frame, epochs=1)
    events = fitted.stats.to_pandas().query("round > 2")
    starts = events.query("phase == 'total'").groupby("round").start.min()
    steps = events.query("phase in ('gradient', 'update')").groupby(["round", "worker"]).seconds.sum()
    return (-starts.diff(-1) - steps.groupby("round").max()).median(), 3 * fitted.flat_parameters.nbytes / 1e6


def gloo_seconds(megabytes: float) -> float:
    """Only the sum of one float32 tensor, in place: no weights, float64, outer optimizer or check for NaN."""
    import torch
    import torch.distributed as dist

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    values, seconds = torch.zeros(int(megabytes * 1e6 / 4)), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        dist.all_reduce(values)
        seconds.append(time.perf_counter() - start)
    dist.destroy_process_group()
    return statistics.median(seconds[2:])


def modelled(workers: int, megabytes: float, fixed: dict[str, float], each_mb: dict[str, float]) -> tuple[float, float]:
    """The formulas of docs/allreduce.md."""
    serial = 2 * math.sqrt(workers) if workers > 4 else workers
    tree = fixed["tree"] * (2 if workers > 4 else 1) + megabytes * serial * (each_mb["tree"] / 2 + LINK_SECONDS_A_MB)
    sent = 2 * megabytes * (workers - 1) / workers
    return tree, fixed["allreduce"] * (workers - 1) + sent * (each_mb["allreduce"] + LINK_SECONDS_A_MB)


def main(url: str) -> None:
    spark = start_spark("8g", url, {"spark.executor.memory": "4g"})
    x = np.random.default_rng(0).normal(size=(WORKERS * ROUNDS, FEATURES))
    frame = spark.createDataFrame([(row, k % 2) for k, row in enumerate(x.tolist())], "x array<float>, label int")
    distributor = TorchDistributor(num_processes=WORKERS, local_mode=False, use_gpu=False)
    distributor.logger.setLevel("ERROR")
    round_seconds(frame, 1, {})
    seconds: dict[str, list[float]] = {}
    for hidden in SIZES.values():
        for way, options in WAYS.items():
            taken, megabytes = round_seconds(frame, hidden, options)
            seconds.setdefault(way, []).append(taken)
        seconds.setdefault("gloo", []).append(distributor.run(gloo_seconds, megabytes))
        print(f"{megabytes:.3f} MB: " + ", ".join(f"{way} {each[-1] * 1000:.1f} ms" for way, each in seconds.items()))

    fixed = {way: small for way, (small, _) in seconds.items()}
    each_mb = {way: (large - small) / megabytes for way, (small, large) in seconds.items()}
    print("A model, not a measurement. Seconds for a round, tree / allreduce:\n| Workers | 3 MB | 100 MB |")
    for workers in (8, 32, 128, 256):
        cells = ("{:.2g} / {:.2g}".format(*modelled(workers, size, fixed, each_mb)) for size in (3, 100))
        print(f"| {workers} | {' | '.join(cells)} |")
    ratio = seconds["tree"][1] / seconds["allreduce"][1]
    report({f"allreduce is faster than the tree with 100 MB ({ratio:.1f} times)": ratio > 1})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    # In local mode a large state skips the JVM, so only separate executors tell what it costs on a cluster.
    parser.add_argument("--url", default="local-cluster[2,1,4096]")
    main(**vars(parser.parse_args()))
