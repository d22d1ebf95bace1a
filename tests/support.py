"""What many tests share."""

import io
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from contextlib import redirect_stdout, suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa

import sparktrain as st
from sparktrain.algorithms.base import Problem
from sparktrain.data.encoding.planning import plan_encoder
from sparktrain.data.encoding.schema import ColumnOptions, Needs
from sparktrain.data.heads.classes import ClassLabels
from sparktrain.models.signature import Signature
from sparktrain.testing import local_session

ROOT = Path(__file__).parent.parent
os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
# Flink ML's published example of FTRL.
FLINK_ROWS = np.array([[1, 2, 0, 0], [2, 0, 3, 0], [3, 0, 0, 4], [4, 0, 4, 0], [5, 4, 0, 0]], float)
FLINK_ROWS = np.r_[FLINK_ROWS, [[11, 0, 3, 0], [12, 0, 0, 4], [13, 2, 0, 0], [14, 0, 0, 4], [15, 0, 4, 0]]]
FLINK_LABELS, FLINK_WEIGHTS = np.repeat([0, 1], 5), [0.5287258, -1.2163098, -1.0710997, -0.8591691]


def start_spark(url, **settings):
    return local_session(url, settings)


def wait_until(condition, seconds=120, every=0.1):
    deadline = time.time() + seconds
    while not condition():
        assert time.time() < deadline
        time.sleep(every)


def wait_for_executors(session, count=2):
    from sparktrain.spark import jvm

    wait_until(lambda: len(jvm.executor_slots(session.sparkContext)) == count)


def master(**options):
    return st.ParameterAveragingTrainingMaster(**{"num_workers": 2, "progress": False, **options})


def brief_master(**options):
    """One round an epoch, for a test that is not about rounds. Each is a Spark job, and the default takes ten."""
    return master(averaging_frequency=10**6, **options)


def server_master(**options):
    from sparktrain.paramserver import ParameterServerTrainingMaster

    return ParameterServerTrainingMaster(**{"num_workers": 2, "progress": False, **options})


def wrapper(**options):
    return st.ParallelWrapper(**{"num_workers": 2, "batch_size": 10, "progress": False, **options})


def planned(model, rows, epochs=1, **options):
    """The algorithm and the job for one worker with that many rows of four numbers and two classes."""
    problem = Problem(model=model, signature=Signature.of_numbers(4, ClassLabels.numbered(2)), rows=rows, epochs=epochs)
    algorithm = st.ParallelWrapper(**options).plan(problem)
    return algorithm, algorithm.job(problem, run_id="r", labels={})


class Crash(st.Callback):
    """Ends the fit with an error after that round, before its checkpoint."""

    def __init__(self, round):
        self.round = round

    def on_round_end(self, context):
        if context.round == self.round:
            raise SystemError("injected crash")


class Ruin(st.TrainingListener):
    """Multiplies the parameters once in that round, if a step moves one by more than ``above``, as a high rate does."""

    def __init__(self, round, factor=300, above=0.004):
        self.round, self.factor, self.above, self.before = round, factor, above, None

    def on_step(self, worker):
        now = worker.model.flat_parameters
        if worker.round == self.round and self.before is not None and np.abs(now - self.before).max() > self.above:
            now *= self.factor
            self.round = None
        self.before = now.copy()


def blobs(rows, width=4, classes=2, seed=0):
    """Overlapping clusters, away from the origin."""
    random = np.random.default_rng(seed)
    y = np.arange(rows) % classes
    centres = np.random.default_rng(99).normal(1, 1.5, (classes, width))
    return (centres[y] + random.normal(size=(rows, width))).astype(np.float32), y


def ratings(rows=4000, users=120, items=60, seed=0):
    """Users and items of two kinds, who like their own. Neither has a bias, so only their product tells."""
    import pandas as pd

    random = np.random.default_rng(seed)
    user, item = random.integers(users, size=rows), random.integers(items, size=rows)
    rating = 2.0 + 2 * (user % 2 == item % 2) + random.normal(0, 0.1, rows)
    return pd.DataFrame({"user": [f"u{each}" for each in user], "item": item.astype(np.int32), "label": rating})


def rare_positives():
    """200,000 rows, of which about one in a thousand is positive."""
    random = np.random.default_rng(0)
    x = random.normal(size=(200_000, 5)).astype(np.float32)
    return x, (random.logistic(size=len(x)) < x[:, 0] - 7.4).astype(int)


def partitioned(spark, rows, schema, sizes=None):
    """A frame with partitions of exactly those sizes, or else with two equal ones."""
    edges = np.cumsum([0, *(sizes or [len(rows) // 2, len(rows) - len(rows) // 2])])
    parts = [rows[start:stop] for start, stop in pairwise(edges)]
    return spark.createDataFrame(spark.sparkContext.parallelize(parts, len(parts)).flatMap(list), schema)


def frame_of(spark, x, y, weights=None, sizes=None):
    schema = f"features array<float>, label {'long' if y.dtype.kind == 'i' else 'double'}"
    columns = [x.tolist(), y.tolist()] + ([] if weights is None else [weights.tolist()])
    return partitioned(
        spark, list(zip(*columns, strict=True)), schema + ("" if weights is None else ", w double"), sizes
    )


def fit_encoder(columns, *, is_classifier=True, has_intercept=True, pieces=1, time_zone="UTC", **options):
    """An encoder fitted on a dict of columns, whose summary is merged from that many pieces. Also gives the batch."""
    batch = pa.record_batch(columns)
    chosen = ColumnOptions(**{"features": None, "label": "label", **options})
    needs = Needs("classification" if is_classifier else "regression", has_intercept)
    encoder = plan_encoder(batch.schema, chosen, needs, time_zone)
    parts = [batch.take(rows) for rows in np.array_split(np.arange(len(batch)), pieces)]
    summary, *others = (encoder.summarize(encoder.read(part)) for part in parts)
    for other in others:
        summary = encoder.merge(summary, other)
    return encoder.fit(summary, chosen.class_weight), batch


def run_python(*arguments, python=sys.executable, **options):
    done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True, timeout=1400, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def run_example(name, *arguments):
    """What it prints. It runs in this process, and so takes a session that is already running."""
    with patch.object(sys, "argv", [name, *map(str, arguments)]), redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return output.getvalue()


def listening():
    """The ports on which this process and the Python workers under it listen."""
    import psutil

    ports = set()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            if process.name() != "java":
                ports |= {each.laddr.port for each in process.net_connections() if each.status == "LISTEN"}
    return ports


def kill_own_executor(fired):
    """From a task: kill the executor that runs it, unless the file says that this was done before."""
    import psutil

    if not fired.exists():
        executor = next(each for each in psutil.Process().parents() if each.name() == "java")
        assert "--executor-id" in executor.cmdline()
        fired.write_text(str(executor.pid))
        executor.kill()
        time.sleep(5)


def press_ctrl_c(driver, pressed):
    """From a task: interrupt the driver and hang. A thread that outlives the test must not interrupt a later one."""
    if not pressed.exists():
        pressed.touch()
        os.kill(driver, signal.SIGINT)
    time.sleep(300)


def end_process(process):
    """A process that the test started, and all under it."""
    import psutil

    if process.poll() is None:
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def own_threads():
    return [each.name for each in threading.enumerate() if each.name.startswith("sparktrain")]


def leftovers(spark):
    """What fits could leave behind: shard files, cached RDDs, the driver's broadcast files and shuffle files."""
    context = spark.sparkContext
    blocks = Path(context.range(1, numSlices=1).map(lambda _: os.environ["SPARK_LOCAL_DIRS"]).collect()[0])
    return {
        *blocks.glob("sparktrain-*"),
        *blocks.glob("*/shuffle_*"),
        *Path(context._temp_dir).glob("tmp*"),
        *context._jsc.getPersistentRDDs().keys(),
    }


def assert_large_state_trains_as_on_threads(spark, workers):
    """The state's arrays are large enough to travel apart from its pickle, and nothing of them stays behind."""
    (x, y), before, model = blobs(4 * workers), leftovers(spark), st.MLPClassifier(hidden_layer_sizes=[1500, 1500])
    options = {"batch_size": 2, "averaging_frequency": 1, "repartition": False, "num_workers": workers}
    options["optimizer"] = st.SGD(learning_rate=0.1, momentum=0.9)
    parts = list(zip(np.split(x, workers), np.split(y, workers), strict=True))
    expected = wrapper(**options).fit(model, parts, epochs=1)
    fitted = master(**options).fit(model, frame_of(spark, x, y, sizes=[4] * workers), epochs=1)
    np.testing.assert_allclose(fitted.flat_parameters, expected.flat_parameters, atol=1e-6)
    np.testing.assert_allclose(fitted.state.updater_state, expected.state.updater_state, atol=1e-6)
    wait_until(lambda: leftovers(spark) <= before, 20)
