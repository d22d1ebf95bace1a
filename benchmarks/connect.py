"""The main job through a real Spark Connect server, and in a classic session."""

from __future__ import annotations

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from common import fashion_mnist, race, report, start_spark, write_parquet
from pyspark.sql import SparkSession

import sparktrain as st

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from connect_server import connect_server


def fit(folder: Path, url: str | None, epochs: int = 10) -> Any:
    """A process has one kind of session, which lasts between calls."""
    spark = SparkSession.getActiveSession() or (
        SparkSession.builder.remote(url).getOrCreate() if url else start_spark()
    )
    options = {"num_workers": 2, "batch_size": 64, "optimizer": st.Adam(learning_rate=1e-3), "progress": False}
    model, frame = st.MLPClassifier(hidden_layer_sizes=[256, 128]), spark.read.parquet(str(folder))
    return st.ParameterAveragingTrainingMaster(**options).fit(model, frame, epochs=epochs)


if __name__ == "__main__":
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        write_parquet(train := scratch / "train", *fashion_mnist("train"), 2)
        url = cleanup.enter_context(connect_server(scratch, "local[2]", "4g"))
        client = cleanup.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        fit(train, None, 1), client.submit(fit, train, url, 1).result()
        runners = {"classic": lambda: fit(train, None), "Connect": lambda: client.submit(fit, train, url).result()}
        seconds, models = race(runners, 3)
    x, y = fashion_mnist("t10k")
    accuracy = {name: np.mean(model.predict(x) == y) for name, model in models.items()}
    for name, model in models.items():
        print(f"{name}: {seconds[name]:.1f} s, accuracy {accuracy[name]:.4f}\n{model.stats}")
    ratio = seconds["Connect"] / seconds["classic"]
    report(
        {
            f"Connect takes at most twice the classic time ({ratio:.2f})": ratio <= 2,
            "its accuracy is within 0.005": abs(accuracy["Connect"] - accuracy["classic"]) <= 0.005,
        }
    )
