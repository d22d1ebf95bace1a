"""Times fits of one Keras model in a session of its own, as Elephas needs another Spark, NumPy and backend.

Usage: keras_fits.py FOLDER CANDIDATES, where the second is JSON. Each fit prints a line of JSON.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import fashion_mnist, start_spark


def compiled(rate: float, steps: int | None) -> Any:
    """With ``steps``, the rate warms up and then decays."""
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation="relu") for width in (256, 128)]
    model = keras.Sequential([keras.Input((784,)), keras.layers.Rescaling(2, -0.6), *hidden, keras.layers.Dense(10)])
    if steps:
        warm_up = {"warmup_target": rate, "warmup_steps": steps // 10}
        rate = keras.optimizers.schedules.CosineDecay(rate / 100, steps - steps // 10, **warm_up)
    model.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def by_sparktrain(spark: Any, folder: Path, mode: str, batch: int, rate: float, epochs: int) -> Any:
    import sparktrain as st
    from sparktrain.keras import KerasModel

    steps = -(-30_000 // batch)
    tuned = {"repartition": False, "averaging_frequency": -(-steps // 2)} if mode == "tuned" else {}
    master = st.ParameterAveragingTrainingMaster(batch_size=batch, progress=False, **tuned)
    model = KerasModel(compiled(rate, epochs * steps))
    return master.fit(model, spark.read.parquet(str(folder)), epochs=epochs).to_keras()


def by_elephas(spark: Any, folder: Path, mode: str, batch: int, rate: float, epochs: int) -> Any:
    """Each task reads its file with Arrow, and the rows are cached: both are far faster than ``df.rdd``.

    Its synchronous mode starts the optimizer anew in each epoch, and so the schedule too.
    """
    from elephas.spark_model import AsynchronousSparkModel, SparkModel

    def rows(path: str) -> Any:
        import pyarrow.parquet as pq

        table = pq.read_table(path)
        pixels = table["features"].combine_chunks().flatten().to_numpy().reshape(-1, 784)
        return zip(pixels, table["label"].to_numpy(), strict=True)

    rdd = spark.sparkContext.parallelize(sorted(map(str, folder.glob("*.parquet"))), 2).flatMap(rows)
    if mode == "synchronous":
        rdd, trainer = rdd.cache() if epochs > 1 else rdd, SparkModel(compiled(rate, -(-30_000 // batch)))
    else:
        trainer = AsynchronousSparkModel(compiled(rate, epochs * -(-30_000 // batch)), parameter_server_mode="socket")
    trainer.fit(rdd, epochs=epochs, batch_size=batch, verbose=0)
    rdd.unpersist()
    return trainer.master_network


def main(folder: Path, candidates: list[list[Any]]) -> None:
    spark, (x, y) = start_spark(), fashion_mnist("t10k")
    for candidate in candidates:
        start = time.perf_counter()
        model = (by_elephas if candidate[0].endswith("synchronous") else by_sparktrain)(spark, folder, *candidate)
        seconds = time.perf_counter() - start
        accuracy = float(np.mean(np.argmax(model.predict_on_batch(x), axis=1) == y))
        print(json.dumps({"settings": candidate, "seconds": round(seconds, 2), "accuracy": accuracy}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
