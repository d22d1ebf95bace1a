"""What the benchmarks share: the session, the data and the way of timing."""

from __future__ import annotations

import gzip
import multiprocessing
import os
import platform
import statistics
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
MB = 2**20
DATA = Path(__file__).resolve().parent.parent.parent / "shared/data"


def start_spark(memory: str = "4g", url: str = "local[2]", more: Mapping[str, str] | None = None) -> SparkSession:
    """Two task slots, and Spark's default settings for all that bears on speed."""
    import pyspark
    from pyspark.find_spark_home import _find_spark_home
    from pyspark.sql import SparkSession

    os.environ.setdefault("SPARK_HOME", _find_spark_home())  # local-cluster starts its executors from there.
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    settings = {"spark.driver.memory": memory, "spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    spark = SparkSession.builder.master(url).config(map={**settings, **(more or {})}).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    print(f"{os.cpu_count()} cores, {platform.machine()}, pyspark {pyspark.__version__}, NumPy {np.__version__}")
    return spark


def fashion_mnist(part: str) -> tuple[np.ndarray, np.ndarray]:
    """The pixels, from 0 to 1, and the labels of "train" or "t10k". The data is Zalando's, under the MIT licence."""
    if not FASHION_MNIST.is_dir():
        sys.exit("Install Fashion-MNIST (apt-get install dataset-fashion-mnist), or set FASHION_MNIST to its folder.")

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FASHION_MNIST / f"{part}-{name}-ubyte.gz").read_bytes())[header:], "u1")

    return read("images-idx3", 16).reshape(-1, 784).astype(np.float32) / 255, read("labels-idx1", 8).astype(np.int64)


def write_parquet(folder: Path, x: np.ndarray, y: np.ndarray, files: int) -> None:
    folder.mkdir(parents=True)
    for index, (rows, labels) in enumerate(zip(np.array_split(x, files), np.array_split(y, files), strict=True)):
        features = pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32) * x.shape[1], rows.ravel())
        pq.write_table(pa.table({"features": features, "label": labels}), folder / f"part-{index}.parquet")


def race(runners: Mapping[str, Callable[[], Any]], repeats: int) -> tuple[dict[str, float], dict[str, Any]]:
    """Each runner's median seconds and last result. They take turns, so that a drift in the machine hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    results = {}
    for _ in range(repeats):
        for name, run in runners.items():
            start = time.perf_counter()
            results[name] = run()
            seconds[name].append(time.perf_counter() - start)
            print(f"  {name}: {seconds[name][-1]:.2f} s", flush=True)
    return {name: statistics.median(each) for name, each in seconds.items()}, results


def training_seconds(stats: Any, after_round: int = 0) -> float:
    """From the first event of a round to the last, on this one machine's clock. The workers' meeting is not part."""
    events = [each for each in stats.events if each.round > after_round]
    return max(each.start + each.seconds for each in events) - min(each.start for each in events)


def private_memory() -> dict[str, list[int]]:
    """For each of this application's processes, by role, the bytes that are resident and not backed by a file."""
    import psutil

    driver = psutil.Process()
    found: dict[str, list[int]] = {"driver": [], "workers": [], "JVMs": []}
    for process in [driver, *driver.children(recursive=True)]:
        with suppress(psutil.Error):  # It has just ended.
            role = "JVMs" if process.name() == "java" else "workers" if "pyspark.daemon" in process.cmdline() else None
            if role or process == driver:
                memory = process.memory_info()
                found[role or "driver"].append(memory.rss - memory.shared)
    return found


@contextmanager
def peak_memory() -> Iterator[Counter[str]]:
    """The largest ``private_memory`` of any one process in each role."""
    peaks, stop = Counter[str](), threading.Event()

    def watch() -> None:
        while not stop.wait(0.1):
            for role, sizes in private_memory().items():
                peaks[role] = max(peaks[role], max(sizes, default=0))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        stop.set()


def on_each_core(function: Callable[[Any], Any], cases: Iterable[Any]) -> Iterator[Any]:
    """The results in order, from a process for each core. It is for scores, and not for times."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(function, cases)


def report(targets: Mapping[str, bool]) -> None:
    for target, is_met in targets.items():
        print(f"{'met   ' if is_met else 'MISSED'}  {target}")
    sys.exit(0 if all(targets.values()) else 1)
