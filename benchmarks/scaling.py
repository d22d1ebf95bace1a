"""A round's time and the processes' memory, with ten times the rows. Each size runs in an application of its own."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import MB, fashion_mnist, peak_memory, report, start_spark, write_parquet

import sparktrain as st


def measure(folder: str, copies: int) -> None:
    spark = start_spark()
    frame = spark.read.parquet(*[folder] * copies)
    master = st.ParameterAveragingTrainingMaster(
        num_workers=2, batch_size=64, averaging_frequency=67, optimizer=st.Adam(), progress=False
    )
    with peak_memory() as peaks:  # As many rounds at either size, so that both are equally warm.
        fitted = master.fit(st.MLPClassifier(hidden_layer_sizes=[256, 128]), frame, epochs=10 // copies)
    phases = ("broadcast", "map_partitions", "aggregate", "process_params")
    rounds = [sum(fitted.stats.seconds(phase, round=each["round"]) for phase in phases) for each in fitted.rounds]
    figures = {"rows": fitted.history[0]["examples"], "round": statistics.median(rounds), **peaks}
    print(json.dumps({**figures, "state": 3 * fitted.flat_parameters.nbytes}))


def main() -> None:
    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        write_parquet(Path(scratch, "train"), *fashion_mnist("train"), files=2)
        for copies in (1, 10):
            command = [sys.executable, __file__, f"{scratch}/train", str(copies)]
            run = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
            memory = f"driver {run['driver'] / MB:.0f} MB, largest Python worker {run['workers'] / MB:.0f} MB"
            print(f"{run['rows']:7,} rows: {run['round']:.3f} s a round, {memory}")
            runs.append(run)
    small, large = runs
    slowdown, growth = large["round"] / small["round"], large["driver"] / small["driver"] - 1
    cap = 5 * large["state"] + 500 * MB
    report(
        {
            f"a round takes at most 1.25 times as long ({slowdown:.2f})": slowdown <= 1.25,
            f"the driver's memory grows by under 10% ({growth:.1%})": growth < 0.1,
            f"a worker's private memory stays under {cap / MB:.0f} MB": max(run["workers"] for run in runs) < cap,
        }
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1], int(sys.argv[2]))
    else:
        main()
