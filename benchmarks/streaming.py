"""Training on shards several times a worker's memory cap, read from the disk, against shards in memory."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from common import MB, fashion_mnist, report, start_spark, write_parquet

import sparktrain as st

CAP_MB, COPIES = 768, 26
ROUND = ("broadcast", "map_partitions", "aggregate", "process_params")


class ForgetPages(st.Callback):
    """A machine with less memory than the shards would not keep them in its page cache either."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.largest = scratch, 0

    def on_fit_start(self, context: st.CallbackContext) -> None:
        os.sync()
        self.on_round_end(context)

    def on_round_end(self, context: st.CallbackContext) -> None:
        for path in self.scratch.glob("*/sparktrain-*/**/*"):
            if path.is_file():
                self.largest = max(self.largest, path.stat().st_size)
                with open(path, "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if context.round == 20:
            context.stop()


def main(folder: Path) -> None:
    # Spark divides the setting among an executor's cores, and enforces it on the address space.
    settings = {"spark.executor.pyspark.memory": f"{2 * CAP_MB}m", "spark.executor.cores": "2"}
    spark = start_spark(more={**settings, "spark.local.dir": str(folder / "spark")})
    write_parquet(folder / "train", *fashion_mnist("train"), files=2)

    def rows_a_second(copies: int, epochs: int, *callbacks: st.Callback) -> float:
        master = st.ParameterAveragingTrainingMaster(
            num_workers=2, batch_size=64, averaging_frequency=469, callbacks=callbacks, progress=False
        )
        frame = spark.read.parquet(*[str(folder / "train")] * copies)
        fitted = master.fit(st.MLPClassifier(hidden_layer_sizes=[256, 128]), frame, epochs=epochs)
        return sum(each["examples"] for each in fitted.rounds) / sum(map(fitted.stats.seconds, ROUND))

    rows_a_second(1, 2)
    in_memory = rows_a_second(1, 20)
    streamed = rows_a_second(COPIES, 1, forget := ForgetPages(folder / "spark"))
    print(f"In memory: {in_memory:,.0f} rows a second")
    print(f"Shards of {forget.largest / MB:,.0f} MB under a cap of {CAP_MB} MB: {streamed:,.0f} rows a second")
    report(
        {
            "a shard is at least 3 times the cap": forget.largest >= 3 * CAP_MB * MB,
            f"streaming has at least half the speed ({streamed / in_memory:.2f})": streamed >= in_memory / 2,
        }
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        main(Path(temporary))
