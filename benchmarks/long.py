"""Memory, disk and time over 1,000 rounds and over 50 fits, and a round's time after an executor is replaced."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from common import MB, fashion_mnist, private_memory, report, start_spark, write_parquet

import sparktrain as st

MODEL = st.MLPClassifier(hidden_layer_sizes=[64])
# What a figure may grow by, besides a tenth: a JVM's heap and Spark's cleaner both move in steps.
SLACK = {"seconds": 0.02, "driver MB": 10, "workers MB": 10, "JVMs MB": 50, "disk MB": 2, "files": 20}


def usage(scratch: Path) -> dict[str, float]:
    sizes = []
    for folder, _, names in os.walk(scratch):
        for name in names:
            with suppress(FileNotFoundError):
                sizes.append(Path(folder, name).stat().st_size)
    memory = {f"{role} MB": sum(each) / MB for role, each in private_memory().items()}
    return {**memory, "disk MB": sum(sizes) / MB, "files": len(sizes)}


def levels_off(name: str, samples: Sequence[Mapping[str, float]]) -> dict[str, bool]:
    quarters = [samples[len(samples) * k // 4 : len(samples) * (k + 1) // 4] for k in range(4)]
    targets = {}
    print(f"{name}, the median of each quarter")
    for figure, slack in SLACK.items():
        medians = [np.median([each[figure] for each in quarter]) for quarter in quarters]
        print(f"  {figure:12}" + "".join(f"{each:10.2f}" for each in medians), flush=True)
        targets[f"{name}: {figure} level off"] = medians[3] <= 1.1 * medians[2] + slack
    return targets


class Sample(st.Callback):
    def __init__(self, scratch: Path, every: int) -> None:
        self.scratch, self.every, self.clock = scratch, every, time.perf_counter()
        self.samples: list[dict[str, float]] = []

    def on_round_end(self, context: st.CallbackContext) -> None:
        if context.round % self.every == 0:
            self.samples.append({"seconds": (time.perf_counter() - self.clock) / self.every, **usage(self.scratch)})
            self.clock = time.perf_counter()


class KillAnExecutor(Sample):
    def on_round_end(self, context: st.CallbackContext) -> None:
        super().on_round_end(context)
        if context.round == 20:
            next(each for each in psutil.Process().children(recursive=True) if "--executor-id" in each.cmdline()).kill()


def main(folder: Path, rounds: int, fits: int) -> None:
    scratch = folder / "spark"
    spark = start_spark("1g", "local-cluster[2,1,1024]", {"spark.local.dir": str(scratch)})
    x, y = fashion_mnist("train")
    write_parquet(folder / "small", x[:6400], y[:6400], 2)
    write_parquet(folder / "all", x, y, 2)

    def fit(data: str, epochs: int, model: Any = MODEL, **options: Any) -> None:
        master = st.ParameterAveragingTrainingMaster(**{"num_workers": 2, "batch_size": 64, **options}, progress=False)
        master.fit(model, spark.read.parquet(str(folder / data)), epochs=epochs)

    fit("small", rounds // 50, averaging_frequency=1, callbacks=[sampler := Sample(scratch, 20)])
    targets = levels_off(f"{rounds:,} rounds", sampler.samples)
    samples = []
    for _ in range(fits):
        start = time.perf_counter()
        fit("small", 2, averaging_frequency=50)
        samples.append({"seconds": time.perf_counter() - start, **usage(scratch)})
    targets |= levels_off(f"{fits} fits", samples)

    wide, killer = st.MLPClassifier(hidden_layer_sizes=[256, 128]), KillAnExecutor(scratch, 1)
    fit("all", 35, wide, num_workers=4, averaging_frequency=118, callbacks=[killer])
    before, after = (np.median([each["seconds"] for each in killer.samples[at : at + 10]]) for at in (10, 60))
    print(f"A round takes {before:.2f} s before an executor is killed, and {after:.2f} s once it is replaced")
    spark.stop()
    report({**targets, "rounds return to their speed after a loss": after < 1.2 * before})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--fits", type=int, default=50)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        main(Path(temporary), **vars(parser.parse_args()))
